//! The pool on the simulator, whose `read` and `write` stand in for kernels.

use std::thread;

use gdr_window::{
    Gpu, KIB, MIB, Route,
    pool::{Error, Piece},
    sim::{Call, Sim},
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

fn open() -> (Sim, Gpu) {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder().sim(&sim).threads(0).open().unwrap();
    (sim, gpu)
}

fn contents(sim: &Sim, piece: &Piece) -> Vec<u8> {
    let mut bytes = vec![0xee; piece.len() as usize];
    sim.read(piece.device_ptr(), &mut bytes).unwrap();
    bytes
}

#[test]
fn a_thousand_leased_flags_share_one_allocation_and_a_few_slots() {
    let (sim, gpu) = open();
    let pool = gpu.pool().build().unwrap();
    let flags: Vec<_> = (0..1000).map(|_| pool.alloc(4).unwrap()).collect();
    let leases: Vec<_> = flags.iter().map(|flag| flag.lease(..).unwrap()).collect();
    for (value, lease) in (1..).zip(&leases) {
        lease.publish_u32(0, value).unwrap();
    }
    for (value, flag) in (1u32..).zip(&flags) {
        assert_eq!(flag.device_ptr() % 512, 0);
        assert_eq!(contents(&sim, flag), value.to_le_bytes());
    }
    assert_eq!(sim.counts().allocated, 2 * MIB);
    assert!(
        sim.counts().pins <= 8,
        "they lie in eight pages: {:?}",
        sim.counts()
    );
    assert_eq!((pool.usage().pieces, pool.usage().used), (1000, 512_000));
    drop((pool, flags, leases));
    assert_eq!((sim.counts().allocated, sim.counts().pinned), (0, 0));
    gpu.close().unwrap();
}

#[test]
fn copies_and_leases_stop_at_the_piece() {
    let (sim, gpu) = open();
    let pool = gpu.pool().alignment(8).build().unwrap();
    let piece = pool.alloc(40).unwrap();
    let neighbour = pool.alloc(40).unwrap();
    assert_eq!(neighbour.device_ptr(), piece.device_ptr() + 40);
    let refusals = [
        piece.write_at(39, &[1, 1]),
        piece.read_at(u64::MAX, &mut [0]),
        piece.lease(..41).map(drop),
        piece.lease(32..).unwrap().store_u64(8, 1),
    ];
    for refusal in refusals {
        assert!(
            matches!(refusal, Err(gdr_window::Error::OutOfBounds { .. })),
            "{refusal:?}"
        );
    }
    assert_eq!(contents(&sim, &neighbour), [0; 40]);
}

#[test]
fn a_stray_byte_at_any_edge_of_a_guard_is_found() {
    let (sim, gpu) = open();
    let pool = gpu.pool().build().unwrap();
    for stray in [-512, -1, 1001, 1512] {
        let piece = pool.alloc_guarded(1001).unwrap();
        piece.write_at(0, &[9; 1001]).unwrap();
        piece.check().unwrap();
        sim.write(piece.device_ptr().wrapping_add_signed(stray), &[0])
            .unwrap();
        for error in [piece.check().unwrap_err(), piece.free().unwrap_err()] {
            assert!(
                matches!(error, Error::Overrun { offset, damaged: 1, len: 1001, .. } if offset == stray)
            );
            assert!(
                error.to_string().contains("1 pieces use 2.0 KiB"),
                "{error}"
            );
        }
    }
    assert_eq!((pool.usage().overruns, pool.usage().pieces), (4, 0));
    drop(pool);
    gpu.close().unwrap();
}

#[test]
fn damage_that_a_drop_finds_is_reported_at_close() {
    let (sim, gpu) = open();
    let piece = gpu.pool().build().unwrap().alloc_guarded(64).unwrap();
    sim.write(piece.device_ptr(), &[0xff; 72]).unwrap();
    drop(piece);
    let message = gpu.close().unwrap_err().to_string();
    assert!(
        message.contains("8 guard bytes") && message.contains("offset 64"),
        "{message}"
    );
}

#[test]
fn a_leased_piece_is_not_handed_out_again() {
    let (_, gpu) = open();
    let pool = gpu.pool().build().unwrap();
    let piece = pool.alloc(8).unwrap();
    let address = piece.device_ptr();
    let lease = piece.lease(..).unwrap();
    assert!(matches!(
        piece.free(),
        Err(Error::Gpu {
            cause: gdr_window::Error::InUse { count: 1, .. },
            ..
        })
    ));
    assert_ne!(pool.alloc(8).unwrap().device_ptr(), address);
    drop(lease);
    assert_eq!(pool.alloc(8).unwrap().device_ptr(), address);
}

#[test]
fn the_cap_holds_and_its_error_gives_usage_and_peak() {
    let (_, gpu) = open();
    let pool = gpu.pool().cap(4 * KIB).build().unwrap();
    let mut pieces: Vec<_> = (0..8).map(|_| pool.alloc(1).unwrap()).collect();
    pieces.truncate(7);
    let error = pool.alloc(513).unwrap_err();
    assert!(matches!(
        error,
        Error::Full {
            requested: 513,
            needed: 1024,
            cap: 4096,
            ..
        }
    ));
    assert!(
        error
            .to_string()
            .contains("7 pieces use 3.5 KiB of the pool's 4.0 KiB, peak 4.0 KiB"),
        "{error}"
    );
    assert_eq!(pool.alloc(512).unwrap().len(), 512);
}

#[test]
fn empty_buffers_make_way_and_one_is_kept() {
    let (sim, gpu) = open();
    let pool = gpu.pool().cap(6 * MIB).build().unwrap();
    drop([(); 3].map(|()| pool.alloc(2 * MIB).unwrap()));
    assert_eq!(sim.counts().allocated, 2 * MIB);
    drop(pool.alloc(8).unwrap());
    assert_eq!(sim.calls(Call::Alloc), 3);
    drop(pool.alloc(6 * MIB).unwrap());
    assert_eq!(
        (sim.counts().allocated, pool.usage().peak_used),
        (0, 6 * MIB)
    );
}

#[test]
fn bad_settings_and_failures_leave_nothing_behind() {
    let (sim, gpu) = open();
    for alignment in [0, 4, 24, 128 * KIB] {
        assert!(
            gpu.pool()
                .alignment(alignment)
                .build()
                .unwrap_err()
                .to_string()
                .contains("power of two")
        );
    }
    assert!(
        gpu.pool()
            .cap(511)
            .build()
            .unwrap_err()
            .to_string()
            .contains("at least the alignment")
    );

    let pool = Gpu::builder()
        .sim(&sim)
        .route(Route::Engine)
        .open()
        .unwrap()
        .pool()
        .build()
        .unwrap();
    let error = pool.alloc_guarded(u64::MAX).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Gpu {
                cause: gdr_window::Error::OutOfMemory { .. },
                ..
            }
        ),
        "{error}"
    );
    for (call, skip) in [(Call::Alloc, 0), (Call::Copy, 0), (Call::Copy, 2)] {
        sim.fail(call, skip, 1);
        assert!(matches!(pool.alloc_guarded(8), Err(Error::Gpu { .. })));
        assert_eq!((pool.usage().used, pool.usage().overruns), (0, 0));
    }
    pool.alloc_guarded(8).unwrap().free().unwrap();
}

#[test]
fn threads_never_get_the_same_bytes() {
    let (sim, gpu) = open();
    let pool = gpu.pool().build().unwrap();
    thread::scope(|scope| {
        for mark in 1..=4 {
            let sim = &sim;
            let pool = &pool;
            scope.spawn(move || {
                for _ in 0..200 {
                    let piece = pool.alloc_guarded(700).unwrap();
                    piece.write_at(0, &[mark; 700]).unwrap();
                    thread::yield_now();
                    assert_eq!(contents(sim, &piece), [mark; 700]);
                    piece.free().unwrap();
                }
            });
        }
    });
    assert_eq!(pool.usage().used, 0);
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn pieces_are_aligned_zeroed_and_apart(
        shift in 3..=16u32,
        steps in prop::collection::vec((prop_oneof![1..3000u64, 1..300_000u64], any::<bool>(), 0..40usize), 60),
    ) {
        let (sim, gpu) = open();
        let pool = gpu.pool().alignment(1 << shift).cap(3 * MIB).build().unwrap();
        let mut live: Vec<(Piece, u8)> = Vec::new();
        for (mark, (len, guarded, victim)) in (1..).zip(steps) {
            if victim < live.len() {
                live.swap_remove(victim).0.free().unwrap();
            }
            let piece = match if guarded { pool.alloc_guarded(len) } else { pool.alloc(len) } {
                Err(Error::Full { .. }) => continue,
                piece => piece.unwrap(),
            };
            prop_assert_eq!(piece.device_ptr() % (1 << shift), 0);
            prop_assert!(contents(&sim, &piece).iter().all(|&byte| byte == 0));
            prop_assert!(len > 3000 || piece.device_ptr() >> 16 == (piece.device_ptr() + len - 1) >> 16);
            prop_assert!(sim.counts().allocated <= 3 * MIB);
            piece.write_at(0, &vec![mark; len as usize]).unwrap();
            live.push((piece, mark));
        }
        for (piece, mark) in live {
            prop_assert!(contents(&sim, &piece).iter().all(|&byte| byte == mark));
            piece.free().unwrap();
        }
        prop_assert_eq!(pool.usage().used, 0);
    }
}

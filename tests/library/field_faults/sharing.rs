//! Sharing a machine's GPUs, and one GPU's aperture and memory.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use gdr_window::{Error, GIB, Gpu, MIB, Route, sim::Sim};

use crate::support::{
    cuda::{self, Context},
    doubles::{Doubles, count, gdrcopy},
    kit::{Forked, PAGE, STAGED, eventually, refused, round_trip, windowed},
};

/// Uses a GPU by both routes, closes it, and returns the GPUs whose contexts were ever retained.
fn contexts_after_using(device: u32) -> Vec<u32> {
    let gpu = Gpu::builder().device(device).threads(2).open().unwrap();
    let buffer = gpu.alloc(STAGED).unwrap();
    for route in [Route::Window, Route::Engine] {
        round_trip(&buffer, route, 0, STAGED);
    }
    drop(buffer);
    gpu.close().unwrap();
    (0..8)
        .filter(|gpu| count(&format!("total_retains.{gpu}")) > 0)
        .collect()
}

#[test]
fn under_mps_only_the_chosen_gpu_s_primary_context_is_touched() {
    gdrcopy()
        .knob("gpus", 4)
        .run_cleanly(|| assert_eq!(contexts_after_using(2), [2]));
}

#[test]
fn cuda_visible_devices_is_honoured() {
    gdrcopy()
        .knob("gpus", 4)
        .env("CUDA_VISIBLE_DEVICES", "3,1")
        .run_cleanly(|| {
            refused(
                Gpu::builder().device(2).open(),
                &["CUDA sees 2", "CUDA_VISIBLE_DEVICES"],
            );
            assert_eq!(contexts_after_using(0), [3]);
        });
}

#[test]
fn the_caller_s_context_on_another_gpu_stays_current() {
    gdrcopy().knob("gpus", 3).run_cleanly(|| {
        let _context = Context::of(0);
        let theirs = cuda::current_context();
        assert_eq!(
            (contexts_after_using(1), cuda::current_context()),
            (vec![0, 1], theirs)
        );
        assert_eq!(count("total_retains.0"), 1);
    });
}

#[test]
fn two_processes_on_one_aperture_both_finish() {
    Doubles::none().run(|| {
        let ledger = tempfile::NamedTempFile::new().unwrap();
        // The first leases half the aperture, and stays until the second has finished. Both open
        // before that, so the second has to shrink. It learns that from a refusal or from reading
        // the free space, whichever comes first.
        let work = |mut peer: &UnixStream, first: bool| {
            let sim = Sim::builder()
                .pinnable(4 * MIB)
                .shared_aperture(ledger.path())
                .build()
                .unwrap();
            let gpu = Gpu::builder()
                .sim(&sim)
                .budget(4 * MIB)
                .idle_timeout(Some(Duration::from_millis(100)));
            let gpu = gpu.open().unwrap();
            let buffer = gpu.alloc(24 * MIB).unwrap();
            let mut meet = || {
                peer.write_all(&[0])
                    .and_then(|()| peer.read_exact(&mut [0]))
                    .unwrap()
            };
            meet();
            let leased = first.then(|| buffer.lease(..2 * MIB).unwrap());
            meet();
            assert!(first || gpu.bar1().unwrap().pinnable <= 2 * MIB);
            meet();
            (0..3).for_each(|_| round_trip(&buffer, Route::Window, 0, 24 * MIB));
            if !first {
                let stats = gpu.stats();
                assert!(
                    stats.budget == 4 * MIB && stats.limit <= 2 * MIB,
                    "{stats:?}"
                );
                assert!(sim.counts().peak_pinned <= 2 * MIB);
            }
            meet();
            drop(leased);
        };
        let (one, other) = UnixStream::pair().unwrap();
        let children = [
            Forked::run(|| work(&one, true)),
            Forked::run(|| work(&other, false)),
        ];
        assert_eq!(children.map(Forked::succeeded), [true; 2]);
    });
}

#[test]
fn idle_slots_are_given_back_and_leased_ones_stay() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim)
        .idle_timeout(Some(Duration::from_millis(20)))
        .open()
        .unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    let lease = buffer.lease(0..8).unwrap();
    buffer.fill(..4 * MIB, 1).unwrap();
    eventually("only the lease's page was pinned", || {
        sim.counts().pinned == PAGE
    });
    assert_eq!(lease.load_u32(0).unwrap(), 0x0101_0101);
    drop(lease);
    eventually("nothing was pinned", || sim.counts().pinned == 0);
}

#[test]
fn trim_gives_slots_back_at_once() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim).open().unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    let _lease = buffer.lease(0..8).unwrap();
    buffer.leases(MIB..).next().unwrap().unwrap();
    assert!(sim.counts().pinned > PAGE);
    gpu.trim();
    assert_eq!(sim.counts().pinned, PAGE);
}

#[test]
fn a_full_bar_error_has_our_statistics_and_names_other_processes() {
    let sim = Sim::new().unwrap();
    let buffer = windowed(&sim).open().unwrap().alloc(GIB).unwrap();
    let _lease = buffer.lease(0..8).unwrap();
    sim.set_tenant(220 * MIB);
    let words = [
        "other processes hold",
        "of 256.0 MiB",
        "64.0 KiB leased",
        "1.0 GiB allocated",
    ];
    let error = refused(buffer.write_at(PAGE - 3, &[1; 8]), &words);
    assert!(
        matches!(error, Error::Partial { done: 3, len: 8, cause, .. } if matches!(*cause, Error::BarFull { .. }))
    );
}

#[test]
fn an_out_of_memory_error_has_our_statistics_and_names_other_processes() {
    gdrcopy().run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().open().unwrap();
        let _ours = gpu.alloc(6 * GIB).unwrap();
        refused(
            gpu.alloc(11 * GIB),
            &[
                "10.0 GiB free of 16.0 GiB",
                "drop a buffer",
                "6.0 GiB allocated",
            ],
        );
        let _theirs = cuda::Plain::new(8 * GIB);
        refused(
            gpu.alloc(3 * GIB),
            &[
                "other processes or libraries hold 8.0 GiB",
                "6.0 GiB allocated",
            ],
        );
    });
}

//! The window's promises, on the simulator: the budget, leases, eviction, shrinking, read-ahead.

use std::{thread, time::Duration};

use gdr_window::{Buffer, Error, GIB, Gpu, GpuBuilder, KIB, MIB, Route, sim::Sim};

use crate::support::{
    effort::scaled,
    kit::{PAGE, eventually},
};

fn open(settings: impl FnOnce(GpuBuilder) -> GpuBuilder) -> (Sim, Gpu) {
    let sim = Sim::new().unwrap();
    let gpu = settings(
        Gpu::builder()
            .sim(&sim)
            .route(Route::Window)
            .idle_timeout(None),
    )
    .open()
    .unwrap();
    (sim, gpu)
}

/// Writes and reads through the window, and checks both against the simulator's own view.
fn round_trip(sim: &Sim, buffer: &Buffer) {
    let period: Vec<u8> = (0..65_537_u32)
        .map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    let mut bytes = period.repeat(buffer.len() as usize / period.len() + 1);
    bytes.truncate(buffer.len() as usize);
    let take = |bytes: &mut [u8]| {
        assert!(
            bytes
                .chunks(period.len())
                .all(|part| period.starts_with(part))
        );
        bytes.fill(0);
    };
    buffer.write_at(0, &bytes).unwrap();
    take(&mut bytes);
    sim.read(buffer.device_ptr(), &mut bytes).unwrap();
    take(&mut bytes);
    buffer.read_at(0, &mut bytes).unwrap();
    take(&mut bytes);
}

#[test]
fn buffers_past_the_aperture_round_trip_even_with_an_impossible_budget() {
    for budget in [220 * MIB, 4 * GIB] {
        let (sim, gpu) = open(|gpu| gpu.budget(budget));
        for len in scaled(vec![221 * MIB], vec![221 * MIB, GIB]) {
            round_trip(&sim, &gpu.alloc(len).unwrap());
        }
        assert!(sim.counts().peak_pinned <= 220 * MIB && gpu.stats().peak_mapped <= 220 * MIB);
        assert_eq!((sim.counts().pinned, gpu.stats().engine_bytes), (0, 0));
    }
}

#[test]
fn budgets_are_whole_pages_and_the_default_leaves_headroom() {
    assert_eq!(open(|gpu| gpu).1.stats().budget, 188 * MIB);
    assert_eq!(
        open(|gpu| gpu.budget(3 * PAGE - 1)).1.stats().budget,
        2 * PAGE
    );
    let refused = Gpu::builder()
        .sim(&Sim::new().unwrap())
        .budget(PAGE - 1)
        .open()
        .unwrap_err();
    assert!(
        matches!(
            refused,
            Error::BudgetTooSmall {
                budget: 65_535,
                page: PAGE,
                ..
            }
        ),
        "{refused}"
    );
}

#[test]
fn handles_to_one_gpu_share_one_budget() {
    let (sim, first) = open(|gpu| gpu.budget(MIB));
    let second = Gpu::builder()
        .sim(&sim)
        .route(Route::Window)
        .open()
        .unwrap();
    let buffers = [&first, &second].map(|gpu| gpu.alloc(8 * MIB).unwrap());
    thread::scope(|scope| {
        for buffer in &buffers {
            _ = scope.spawn(|| round_trip(&sim, buffer));
        }
    });
    assert!(sim.counts().peak_pinned <= MIB);
    let refused = Gpu::builder().sim(&sim).budget(2 * MIB).open().unwrap_err();
    assert!(
        refused
            .to_string()
            .contains("open with a budget of 1.0 MiB"),
        "{refused}"
    );
}

#[test]
fn a_long_scan_leaves_slots_in_steady_use_alone() {
    let (_, gpu) = open(|gpu| gpu.budget(4 * MIB));
    let hot = gpu.alloc(64 * MIB).unwrap();
    let scanned = gpu.alloc(64 * MIB).unwrap();
    let touch = || (0..24).for_each(|index| hot.write_at(index * MIB, &[1; 8]).unwrap());
    touch();
    touch();
    let scans: [&dyn Fn(); 4] = [
        &|| scanned.fill(.., 1).unwrap(),
        &|| {
            (0..64 * MIB)
                .step_by(16 << 10)
                .for_each(|offset| scanned.fill(offset..offset + 16 * KIB, 2).unwrap())
        },
        &|| {
            (0..64 * MIB)
                .step_by(256 << 10)
                .for_each(|offset| scanned.write_at(offset, &[3]).unwrap())
        },
        &|| scanned.leases(..).for_each(|lease| drop(lease.unwrap())),
    ];
    for scan in scans {
        scan();
        let misses = gpu.stats().misses;
        touch();
        assert_eq!(gpu.stats().misses, misses);
    }
}

#[test]
fn nothing_is_unmapped_where_the_buffer_fits() {
    let sim = Sim::builder().pinnable(32 * GIB).build().unwrap();
    let gpu = Gpu::builder()
        .sim(&sim)
        .route(Route::Window)
        .open()
        .unwrap();
    let buffer = gpu.alloc(8 * GIB).unwrap();
    buffer.fill(..40 * MIB, 1).unwrap();
    // More scattered offsets than there may be slots.
    (0..8 * GIB)
        .step_by(1 << 20)
        .for_each(|offset| buffer.write_at(offset, &[1]).unwrap());
    let _leases = [0, 7 * GIB].map(|offset| buffer.lease(offset..offset + 64).unwrap());
    assert_eq!(gpu.stats().unmaps, 0);
}

#[test]
fn a_small_lease_holds_only_its_pages_and_never_moves() {
    let (sim, gpu) = open(|gpu| gpu.budget(8 * MIB));
    let buffer = gpu.alloc(32 * MIB).unwrap();
    buffer.fill(.., 0).unwrap();
    let lease = buffer
        .lease(32 * MIB - PAGE - 1..32 * MIB - PAGE + 1)
        .unwrap();
    let address = || lease.views().next().unwrap().as_mut_ptr();
    let before = address();
    round_trip(&sim, &buffer);
    gpu.trim();
    assert_eq!((sim.counts().pinned, address()), (2 * PAGE, before));
}

#[test]
fn leases_cannot_starve_copies_and_waiting_ends() {
    let (sim, gpu) = open(|gpu| gpu.budget(16 * PAGE).timeout(Duration::from_millis(20)));
    let buffer = gpu.alloc(8 * MIB).unwrap();
    let leases: Vec<_> = (0..)
        .map_while(|index| {
            buffer
                .try_lease(index * 2 * PAGE..index * 2 * PAGE + 1)
                .ok()
        })
        .collect();
    assert_eq!(leases.len(), 12);
    round_trip(&sim, &buffer);
    let refused = buffer.lease(4 * MIB..4 * MIB + 1).unwrap_err();
    assert!(
        matches!(&refused, Error::Leased { requested: PAGE, waited, stats, .. } if stats.leased == 12 * PAGE && waited.as_millis() >= 20)
    );
    // A page that is leased already costs nothing more.
    buffer.try_lease(8..16).unwrap();
}

#[test]
fn a_waiting_lease_gets_the_room_that_another_gives_up() {
    let (_, gpu) = open(|gpu| gpu.budget(PAGE).timeout(Duration::from_secs(60)));
    let buffer = gpu.alloc(MIB).unwrap();
    let first = buffer.lease(0..1).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| buffer.lease(PAGE..PAGE + 1).unwrap().offset());
        thread::sleep(Duration::from_millis(20));
        assert!(!waiter.is_finished());
        drop(first);
        assert_eq!(waiter.join().unwrap(), PAGE);
    });
}

#[test]
fn the_longest_lease_works_at_any_offset_and_a_longer_one_is_refused() {
    let (_, gpu) = open(|gpu| gpu.budget(4 * MIB));
    let buffer = gpu.alloc(GIB).unwrap();
    let max = gpu.max_lease_len();
    for offset in [0, 1, PAGE - 1] {
        assert_eq!(buffer.lease(offset..offset + max).unwrap().len(), max);
    }
    assert!(
        matches!(buffer.lease(..=max), Err(Error::LeaseTooLong { len, max: told, .. }) if (len, told) == (max + 1, max))
    );
}

#[test]
fn overlapping_leases_share_slots_and_bytes() {
    let (sim, gpu) = open(|gpu| gpu.budget(4 * MIB));
    let buffer = gpu.alloc(GIB).unwrap();
    let inner = buffer.lease(2 * PAGE..2 * PAGE + 16).unwrap();
    let outer = buffer.lease(PAGE..4 * PAGE).unwrap();
    assert_eq!((sim.counts().pinned, outer.views().count()), (3 * PAGE, 3));
    outer.write_at(PAGE - 2, &[1, 2, 3, 4, 5, 6]).unwrap();
    assert_eq!(inner.load_u32(0).unwrap(), 0x0605_0403);
    inner.publish_u64(8, u64::MAX - 1).unwrap();
    assert_eq!(outer.load_u64(PAGE + 8).unwrap(), u64::MAX - 1);
    assert!(matches!(
        inner.store_u64(4, 0),
        Err(Error::Misaligned {
            offset: 4,
            width: 8,
            ..
        })
    ));
    assert!(matches!(
        inner.store_u32(16, 0),
        Err(Error::OutOfBounds {
            offset: 16,
            len: 4,
            size: 16,
            ..
        })
    ));
}

#[test]
fn the_window_shrinks_for_a_tenant_or_fragments_and_grows_back() {
    let (sim, gpu) = open(|gpu| gpu.budget(32 * MIB));
    let buffer = gpu.alloc(48 * MIB).unwrap();
    sim.set_tenant(220 * MIB - PAGE);
    round_trip(&sim, &buffer);
    assert_eq!((sim.counts().peak_pinned, gpu.stats().limit), (PAGE, PAGE));
    sim.set_tenant(0);
    sim.set_largest_pin(Some(3 * PAGE));
    round_trip(&sim, &buffer);
    sim.set_largest_pin(None);
    eventually("the window grew back", || {
        buffer.fill(.., 0).is_ok() && gpu.stats().limit == 32 * MIB
    });
}

#[test]
fn the_next_pieces_are_mapped_while_one_is_in_use() {
    let (_, gpu) = open(|gpu| gpu.budget(8 * MIB).threads(1));
    let buffer = gpu.alloc(64 * MIB).unwrap();
    for (index, lease) in buffer.leases(..).enumerate() {
        assert_eq!(lease.unwrap().len(), MIB);
        // Two threads map ahead and can finish out of order, so no slot may still be under way.
        eventually("the next slot was mapped ahead", || {
            let stats = gpu.stats();
            stats.maps >= 64.min(index as u64 + 2) && stats.maps - stats.unmaps == stats.slots
        });
    }
    let stats = gpu.stats();
    assert_eq!((stats.misses, stats.maps, stats.maps_ahead), (1, 64, 63));
}

#[test]
fn zero_threads_still_slide() {
    let (sim, gpu) = open(|gpu| gpu.budget(MIB).threads(0));
    round_trip(&sim, &gpu.alloc(8 * MIB).unwrap());
    assert_eq!(gpu.stats().maps_ahead, 0);
}

#[test]
fn a_budget_can_be_lowered_while_nothing_is_leased() {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder()
        .sim(&sim)
        .route(Route::Window)
        .idle_timeout(None)
        .open()
        .unwrap();
    let buffer = gpu.alloc(64 * MIB).unwrap();
    let default = gpu.stats().budget;
    buffer.fill(.., 1).unwrap();
    let lease = buffer.lease(..8).unwrap();
    gpu.lower_budget(2 * default).unwrap();
    assert!(matches!(
        gpu.lower_budget(4 * MIB),
        Err(Error::InUse { count: 1, .. })
    ));
    assert!(matches!(
        gpu.lower_budget(1),
        Err(Error::BudgetTooSmall { .. })
    ));
    assert_eq!(gpu.stats().budget, default);

    drop(lease);
    gpu.lower_budget(4 * MIB + 1).unwrap();
    assert!(matches!(
        buffer.lease(..4 * MIB),
        Err(Error::LeaseTooLong { .. })
    ));
    Gpu::builder().sim(&sim).budget(4 * MIB).open().unwrap();
    // A default budget would grow back at its next reading of BAR1, which is due by now.
    thread::sleep(Duration::from_millis(250));
    for start in (0..64).map(|index| index * MIB) {
        buffer.fill(start..start + MIB, 2).unwrap();
        assert!(sim.counts().pinned <= 4 * MIB && gpu.stats().budget == 4 * MIB);
    }
}

#[test]
fn a_budget_that_is_lowered_beside_copies_holds_from_then_on() {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder()
        .sim(&sim)
        .budget(16 * MIB)
        .route(Route::Window)
        .threads(2)
        .open()
        .unwrap();
    let buffer = gpu.alloc(24 * MIB).unwrap();
    thread::scope(|scope| {
        let copier = scope.spawn(|| (1..=8).for_each(|byte| buffer.fill(.., byte).unwrap()));
        for budget in [8 * MIB, 2 * MIB, MIB / 2, MIB / 16] {
            while let Err(error) = gpu.lower_budget(budget) {
                assert!(matches!(error, Error::InUse { .. }), "{error}");
            }
            for _ in 0..10 {
                assert!(sim.counts().pinned <= budget);
                thread::sleep(Duration::from_millis(1));
            }
        }
        copier.join().unwrap();
    });
    let mut bytes = vec![0; 24 * MIB as usize];
    sim.read(buffer.device_ptr(), &mut bytes).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 8));
}

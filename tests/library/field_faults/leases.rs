//! Leases in a crowded window, and figures at the ends of their ranges.

use std::{
    io::{Read, Seek, SeekFrom, Write},
    ops::Bound::{Excluded, Unbounded},
    thread,
    time::Duration,
};

use gdr_window::{Error, GIB, Gpu, Limit, MIB, Route, sim::Sim};
use rustix::process::Resource;

use crate::support::{
    doubles::{Doubles, count, gdrcopy},
    kit::{PAGE, limit, refused, round_trip, sound_nic, windowed},
};

#[test]
fn leases_that_run_out_of_slots_blame_the_limit_that_caps_them() {
    for (files, most, limit_met, remedy) in [
        (1024, 384, Limit::OpenFiles, "raise `ulimit -n`"),
        (8192, 3072, Limit::SlotCount, "`Pool`"),
    ] {
        Doubles::none().run(|| {
            limit(Resource::Nofile, files);
            let sim = Sim::builder()
                .pinnable(GIB)
                .page_size(PAGE)
                .build()
                .unwrap();
            let buffer = windowed(&sim)
                .budget(512 * MIB)
                .open()
                .unwrap()
                .alloc(GIB)
                .unwrap();
            let lease = |index: u64| buffer.lease(2 * index * PAGE..=2 * index * PAGE);
            let _held: Vec<_> = (0..most).map(|index| lease(index).unwrap()).collect();
            let error = refused(lease(most), &[remedy]);
            assert!(
                matches!(error, Error::Leased { limit, .. } if limit == limit_met),
                "{error}"
            );
            assert!(!error.to_string().contains("raise the budget"), "{error}");
        });
    }
}

/// With gdrcopy, a pin keeps all of every earlier pin that it overlaps, even after that one has
/// gone.
#[test]
fn a_chain_of_overlapping_contiguous_leases_keeps_to_the_budget() {
    gdrcopy().knob("overlapping_pins", 1).run_cleanly(|| {
        let gpu = Gpu::builder()
            .budget(32 * PAGE)
            .threads(0)
            .timeout(Duration::ZERO)
            .open()
            .unwrap();
        let buffer = gpu.alloc(64 * MIB).unwrap();
        let mut held = buffer.lease_contiguous(..4 * PAGE).unwrap();
        for step in 1..100 {
            let start = 3 * step * PAGE;
            held.store_u64(3 * PAGE, step).unwrap();
            held = buffer.lease_contiguous(start..start + 4 * PAGE).unwrap();
            assert_eq!(held.load_u64(0).unwrap(), step);
            assert!(
                count("pinned_bytes") <= gpu.stats().mapped,
                "in step {step}"
            );
        }
        assert!(count("peak_pinned_bytes") <= 32 * PAGE);
    });
}

#[test]
fn a_lease_over_more_small_slots_than_leases_may_hold() {
    Doubles::none().run(|| {
        limit(Resource::Nofile, 64);
        let buffer = windowed(&Sim::new().unwrap())
            .open()
            .unwrap()
            .alloc(GIB)
            .unwrap();
        (0..32).for_each(|index| buffer.write_at(2 * index * PAGE, &[index as u8]).unwrap());
        assert_eq!(
            buffer
                .try_lease(..64 * PAGE)
                .unwrap()
                .load_u32(62 * PAGE)
                .unwrap(),
            31
        );
    });
}

#[test]
fn a_lone_lease_that_the_driver_cuts_short_blames_the_bar() {
    let sim = Sim::builder().pinnable(4 * MIB).build().unwrap();
    let gpu = windowed(&sim)
        .budget(64 * MIB)
        .timeout(Duration::from_millis(20))
        .open()
        .unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    assert!(matches!(
        refused(buffer.lease(..5 * MIB), &["0 B pinnable"]),
        Error::BarFull { .. }
    ));
    assert_eq!(gpu.stats().leased, 0);
    buffer.lease(..4 * MIB).unwrap();
}

#[test]
fn a_full_bar_is_reported_only_when_every_idle_slot_has_gone() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim).open().unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    let nic = buffer.register(.., sound_nic()).unwrap();
    (0..1000).for_each(|index| drop(nic.lease(index * PAGE..=index * PAGE).unwrap()));
    let slots = gpu.stats().slots;
    let before = gpu.stats().refusals;
    sim.set_tenant(220 * MIB - 2 * PAGE);
    nic.lease(GIB - 2 * PAGE..).unwrap();
    assert!(
        slots > 400 && gpu.stats().refusals - before < 20,
        "{}",
        gpu.stats()
    );
}

#[test]
fn a_wait_for_leases_ends_with_figures_or_with_the_lease() {
    let sim = Sim::new().unwrap();
    let open = |timeout| {
        windowed(&sim)
            .budget(PAGE)
            .timeout(timeout)
            .open()
            .unwrap()
            .alloc(MIB)
            .unwrap()
    };
    let hasty = open(Duration::from_millis(20));
    let patient = open(Duration::MAX);
    let lease = patient.lease(0..8).unwrap();
    for error in [
        hasty.lease(0..8).unwrap_err(),
        hasty.write_at(0, &[1]).unwrap_err(),
    ] {
        let waited_out = |waited| waited >= Duration::from_millis(20);
        assert!(
            matches!(error, Error::Leased { waited, stats, .. } if waited_out(waited) && stats.leased == PAGE)
        );
    }
    hasty.write_via(Route::Auto, 0, &[1]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| patient.lease(PAGE..PAGE + 8).unwrap());
        scope.spawn(|| patient.write_at(2 * PAGE, &[1]).unwrap());
        thread::sleep(Duration::from_millis(20));
        drop(lease);
    });
}

#[test]
fn the_largest_settings_and_offsets_overflow_nothing() {
    let sim = Sim::builder().memory(1 << 42).build().unwrap();
    let gpu = windowed(&sim)
        .budget(u64::MAX)
        .timeout(Duration::MAX)
        .idle_timeout(Some(Duration::MAX));
    let gpu = gpu
        .write_crossover(u64::MAX)
        .read_crossover(u64::MAX)
        .map_after(0)
        .open()
        .unwrap();
    assert!(matches!(
        gpu.alloc(u64::MAX),
        Err(Error::OutOfMemory { .. })
    ));
    assert!(matches!(
        gpu.alloc_host(usize::MAX),
        Err(Error::PageLock { .. })
    ));
    let buffer = gpu.alloc(1 << 42).unwrap();
    for route in [Route::Window, Route::Auto] {
        round_trip(&buffer, route, (1 << 42) - MIB, MIB);
    }

    let lease = buffer.lease(0..8).unwrap();
    let calls = [
        buffer.write_at(u64::MAX, &[1]),
        buffer.write_batch(&[(0, &[1]), (u64::MAX, &[1])]),
        buffer.fill(..=u64::MAX, 1),
        buffer.copy_from(u64::MAX, &buffer, 0..1),
        buffer.lease((Excluded(u64::MAX), Unbounded)).map(drop),
        buffer.leases(1..u64::MAX).next().unwrap().map(drop),
        lease.store_u64(u64::MAX - 7, 1),
        lease.views().next().unwrap().write_at(u64::MAX, &[1]),
    ];
    assert!(
        calls
            .iter()
            .all(|call| matches!(call, Err(Error::OutOfBounds { .. }))),
        "{calls:?}"
    );
    assert_eq!(lease.load_u64(0).unwrap(), 0);

    let mut cursor = buffer.cursor();
    cursor.seek(SeekFrom::Start(u64::MAX)).unwrap();
    assert!(cursor.write(&[1]).is_err() && cursor.seek(SeekFrom::Current(1)).is_err());
    assert_eq!(cursor.read(&mut [0]).unwrap(), 0);
}

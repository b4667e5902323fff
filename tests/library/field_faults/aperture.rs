//! The aperture's size, and alignment.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
    time::Duration,
};

use gdr_window::{
    Error, Gpu, MIB, Route,
    nic::Registration,
    sim::{Call, Sim},
};
use rustix::process::Resource;

use crate::support::{
    doubles::{self, count, gdrcopy},
    kit::{
        PAGE, eventually, limit, pattern, read, refused, registrar, round_trip, sound_nic, windowed,
    },
};

#[test]
fn a_221_mib_buffer_on_a_256_mib_bar() {
    gdrcopy().run_cleanly(|| {
        // The doubles' aperture cannot be read, so the window learns its size from refusals.
        let gpu = Gpu::builder()
            .budget(256 * MIB)
            .idle_timeout(None)
            .open()
            .unwrap();
        round_trip(
            &gpu.alloc(231_735_296).unwrap(),
            Route::Window,
            0,
            231_735_296,
        );
        assert!(count("refused_pins") > 0 && count("peak_pinned_bytes") <= 220 * MIB);
        assert_eq!(
            count("calls.gdr_map"),
            count("calls.gdr_pin_buffer") - count("refused_pins")
        );
    });
}

#[test]
fn a_full_bar_reported_by_a_pin_as_enomem_or_einval() {
    // Only the proprietary kernel module, which exports no dma-buf, says EINVAL for a full BAR1.
    for (errno, is_proprietary) in [
        (libc::ENOMEM, false),
        (libc::ENOMEM, true),
        (libc::EINVAL, true),
    ] {
        let machine = gdrcopy().knob("no_dma_buf_export", is_proprietary.into());
        machine.run_cleanly(|| {
            let gpu = Gpu::builder().threads(0).timeout(Duration::from_millis(20)).open().unwrap();
            let buffer = gpu.alloc(8 * MIB).unwrap();
            round_trip(&buffer, Route::Window, 0, MIB);
            doubles::fail("gdr_pin_buffer", 1, errno.into());
            round_trip(&buffer, Route::Window, MIB, MIB);
            assert!(gpu.stats().refusals == 1 && gpu.stats().evictions > 0);

            doubles::fail("gdr_pin_buffer", 1, errno.into());
            doubles::set("times.gdr_pin_buffer", -1);
            let error = refused(buffer.lease(7 * MIB..), &["cannot pin 65536 bytes", "gdr_pin_buffer"]);
            assert!(
                matches!(error, Error::BarFull { stats, .. } if stats.mapped == 0 && stats.refusals < 40)
            );
        });
    }
}

#[test]
fn einval_from_the_open_kernel_module_evicts_nothing_and_does_not_blame_bar1() {
    gdrcopy().run_cleanly(|| {
        let gpu = Gpu::builder().threads(0).idle_timeout(None).open().unwrap();
        let buffer = gpu.alloc(8 * MIB).unwrap();
        round_trip(&buffer, Route::Window, 0, MIB);
        doubles::fail("gdr_pin_buffer", 1, libc::EINVAL.into());
        let error = refused(
            buffer.lease(7 * MIB..),
            &["gdr_pin_buffer", "Invalid argument"],
        );
        assert!(matches!(error, Error::Call { .. }), "{error}");
        assert_eq!(
            (
                gpu.stats().refusals,
                gpu.stats().evictions,
                gpu.stats().mapped
            ),
            (0, 0, MIB)
        );
    });
}

#[test]
fn a_full_bar_reported_by_a_nic_as_efault() {
    let gpu = windowed(&Sim::new().unwrap()).open().unwrap();
    let failures = Arc::new(AtomicI32::new(0));
    let left = failures.clone();
    let nic = registrar(move |piece| match left.fetch_sub(1, Relaxed) {
        1.. => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        _ => Ok(Registration::new(piece.address(), 1, 2, ())),
    });
    let range = gpu.alloc(8 * MIB).unwrap().register(.., nic).unwrap();
    range.lease(0..MIB).unwrap();
    failures.store(1, Relaxed);
    range.lease(MIB..2 * MIB).unwrap();
    assert_eq!((gpu.stats().refusals, gpu.stats().evictions), (1, 1));
    failures.store(i32::MAX, Relaxed);
    refused(
        range.lease(2 * MIB..3 * MIB),
        &["cannot pin 1048576 bytes", "of 256.0 MiB", "0 B mapped"],
    );
}

#[test]
fn a_geforce_card_is_unsupported_and_auto_still_copies() {
    let check = |gpu: Gpu| {
        let buffer = gpu.alloc(2 * MIB).unwrap();
        assert!(matches!(
            refused(buffer.lease(0..8), &["unsupported"]),
            Error::NoWindow { .. }
        ));
        for len in [8, 2 * MIB] {
            round_trip(&buffer, Route::Auto, 0, len);
        }
        assert_eq!(gpu.stats().refusals, 0);
    };
    check(
        Gpu::builder()
            .sim(&Sim::builder().can_pin(false).build().unwrap())
            .open()
            .unwrap(),
    );
    gdrcopy().knob("geforce", 1).run_cleanly(|| {
        check(Gpu::builder().open().unwrap());
        assert_eq!(count("calls.gdr_pin_buffer"), 0);
    });
}

#[test]
fn another_program_takes_bar1_during_a_scan() {
    let sim = Sim::builder().pinnable(8 * MIB).build().unwrap();
    let gpu = windowed(&sim).budget(8 * MIB).open().unwrap();
    let buffer = gpu.alloc(32 * MIB).unwrap();
    let bytes = pattern(1, 32 * MIB);
    for lease in buffer.leases(..) {
        let lease = lease.unwrap();
        lease
            .write_at(0, &bytes[lease.offset() as usize..][..lease.len() as usize])
            .unwrap();
        sim.set_tenant(lease.offset().min(8 * MIB - PAGE));
    }
    assert!(read(&buffer, Route::Window, 0, 32 * MIB) == bytes);
    assert!(gpu.stats().refusals > 0 && gpu.stats().limit == PAGE);

    sim.set_tenant(0);
    eventually("the window grew back", || {
        buffer.fill(..MIB, 0).unwrap();
        gpu.stats().limit == 8 * MIB
    });
}

#[test]
fn the_default_budget_leaves_headroom_and_no_probe_fills_the_aperture() {
    for (tenant, budget) in [(0, 188 * MIB), (152 * MIB, 50 * MIB)] {
        let sim = Sim::new().unwrap();
        sim.set_tenant(tenant);
        assert_eq!(
            (
                windowed(&sim).open().unwrap().stats().budget,
                sim.calls(Call::Pin)
            ),
            (budget, 0)
        );
    }
    gdrcopy().run_cleanly(|| {
        Gpu::builder().open().unwrap().close().unwrap();
        assert_eq!(count("peak_pinned_bytes"), PAGE);
    });
}

/// The double aborts on a pin that overlaps a live one with another extent.
#[test]
fn a_pin_never_overlaps_an_older_one() {
    gdrcopy().run_cleanly(|| {
        let gpu = Gpu::builder().budget(4 * MIB).open().unwrap();
        let buffer = gpu.alloc(16 * MIB).unwrap();
        let small = buffer.lease(3 * PAGE..3 * PAGE + 8).unwrap();
        let large = buffer.lease(PAGE + 1..MIB).unwrap();
        round_trip(&buffer, Route::Window, 0, 16 * MIB);
        drop(large);
        let _later = buffer.lease(16 * MIB - 8..).unwrap();
        gpu.trim();
        assert_eq!(
            (count("pinned_bytes"), small.views().count()),
            (2 * PAGE, 1)
        );
    });
}

#[test]
fn the_count_of_slots_is_capped() {
    let sim = Sim::builder().pinnable(1024 * MIB).build().unwrap();
    let gpu = windowed(&sim).threads(0).open().unwrap();
    let range = gpu.alloc(4096 * MIB).unwrap();
    let range = range.register(.., sound_nic()).unwrap();
    (0..5000).for_each(|index| drop(range.lease(2 * index * PAGE..=2 * index * PAGE).unwrap()));
    assert!(sim.counts().pins <= 4096 && gpu.stats().evictions > 0 && gpu.stats().refusals == 0);
}

#[test]
fn slots_stay_within_the_descriptor_limit() {
    gdrcopy()
        .knob("gdr_dma_buf", 1)
        .knob("race_micros", 0)
        .run_cleanly(|| {
            limit(Resource::Nofile, 64);
            let gpu = Gpu::builder()
                .route(Route::Window)
                .idle_timeout(None)
                .open()
                .unwrap();
            let buffer = gpu.alloc(1024 * MIB).unwrap();
            let scatter =
                || (0..100).for_each(|index| round_trip(&buffer, Route::Window, index * MIB, 8));
            scatter();
            assert_eq!((count("pins"), gpu.stats().refusals), (32, 0));

            // The application takes all but a few of the descriptors.
            gpu.trim();
            let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            files.truncate(files.len() - 4);
            scatter();
            assert!(gpu.stats().refusals > 0);
        });
}

#[test]
fn two_bytes_at_offset_65535_take_two_pages() {
    let sim = Sim::new().unwrap();
    let buffer = windowed(&sim).open().unwrap().alloc(1024 * MIB).unwrap();
    buffer.write_at(65_535, &[1, 2]).unwrap();
    assert_eq!(
        (sim.counts().pinned, read(&buffer, Route::Engine, 65_534, 4)),
        (2 * PAGE, vec![0, 1, 2, 0])
    );
    let _lease = buffer.lease(4 * PAGE - 1..4 * PAGE + 1).unwrap();
    assert_eq!(sim.counts().pinned, 4 * PAGE);
}

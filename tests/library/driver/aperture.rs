//! Small apertures and special platforms, as the kernel driver has them.

use gdr_window::{Backend, Error, GIB, Gpu, MIB, Route, probe::Card};

use crate::support::{
    doubles::{self, BRANCHES, Doubles, Setup, count, driver},
    kit::{PAGE, eventually, pattern, read, refused, round_trip},
};

#[test]
fn the_default_budget_leaves_headroom_and_a_given_one_leaves_32_mib() {
    driver().run_cleanly(|| {
        for (builder, least_free) in [
            (Gpu::builder(), 64 * MIB),
            (Gpu::builder().budget(GIB), 32 * MIB),
        ] {
            let gpu = builder.idle_timeout(None).open().unwrap();
            let buffer = gpu.alloc(300 * MIB).unwrap();
            let bar1 = gpu.bar1().unwrap();
            assert_eq!(
                [bar1.total, bar1.free, bar1.pinnable],
                [256 * MIB, 252 * MIB, 220 * MIB]
            );
            (0..300).for_each(|index| drop(buffer.lease(index * MIB..(index + 1) * MIB).unwrap()));
            assert_eq!(
                (gpu.bar1().unwrap().free, count("rm_refused_maps")),
                (least_free, 0)
            );
        }
    });
}

#[test]
fn on_a_fragmented_bar1_no_map_is_refused_or_split() {
    for branch in BRANCHES {
        Doubles::new(Setup::Driver(branch))
            .knob("bar1_largest_run", 3 * PAGE as i64)
            .run_cleanly(|| {
                let gpu = Gpu::builder().budget(32 * MIB).open().unwrap();
                let buffer = gpu.alloc(48 * MIB).unwrap();
                let bytes = pattern(1, 8 * MIB);
                round_trip(&buffer, Route::Window, 0, 48 * MIB);
                buffer
                    .lease_contiguous(5..5 + 8 * MIB)
                    .unwrap()
                    .write_at(0, &bytes)
                    .unwrap();
                assert!(read(&buffer, Route::Engine, 5, 8 * MIB) == bytes);
                assert_eq!([count("rm_refused_maps"), count("rm_split_maps")], [0, 0]);
            });
    }
}

#[test]
fn a_full_bar1_is_seen_without_asking_the_driver_to_refuse() {
    driver().run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        let buffer = gpu.alloc(16 * MIB).unwrap();
        doubles::set("tenant_bytes", 251 << 20);
        round_trip(&buffer, Route::Window, 0, 16 * MIB);
        gpu.trim();
        doubles::set("tenant_bytes", 252 << 20);
        let error = refused(
            buffer.try_lease(..8),
            &["BAR1 has 0 B free", "other processes hold"],
        );
        assert!(matches!(error, Error::BarFull { .. }) && count("rm_refused_maps") == 0);
    });
}

#[test]
fn a_refusal_by_the_driver_shrinks_the_window() {
    driver().run_cleanly(|| {
        let gpu = Gpu::builder().threads(0).open().unwrap();
        // Slots grow to 32 MiB where mapping is slow, so this takes three of them on any host.
        let buffer = gpu.alloc(96 * MIB).unwrap();
        doubles::fail("rm_map", 3, 0x51);
        round_trip(&buffer, Route::Window, 0, 96 * MIB);
        assert_eq!(gpu.stats().refusals, 1);
    });
}

#[test]
fn a_default_budget_gives_way_to_another_program_and_grows_when_that_leaves() {
    driver().knob("tenant_bytes", 152 << 20).run_cleanly(|| {
        let gpu = Gpu::builder().idle_timeout(None).open().unwrap();
        let buffer = gpu.alloc(GIB).unwrap();
        assert_eq!(gpu.stats().budget, 50 * MIB);
        doubles::set("tenant_bytes", 0);
        eventually("a long lease was granted", || {
            buffer.try_lease(..140 * MIB).is_ok()
        });
        assert_eq!(
            (gpu.stats().budget, gpu.stats().mapped),
            (188 * MIB, 140 * MIB)
        );
        doubles::set("tenant_bytes", 100 << 20);
        eventually("the headroom came back", || {
            gpu.bar1().unwrap().free >= 64 * MIB
        });
    });
}

#[test]
fn grace_hopper_never_slides() {
    driver().knob("bar1_bytes", 0).run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        let buffer = gpu.alloc(15 * GIB).unwrap();
        (0..15 * GIB)
            .step_by(8 << 20)
            .for_each(|offset| round_trip(&buffer, Route::Window, offset, 8));
        assert_eq!((gpu.stats().unmaps, gpu.bar1()), (0, None));
        buffer
            .lease_contiguous(..)
            .unwrap()
            .store_u32(15 * GIB - 4, 1)
            .unwrap();
        let card = Card::of(0).unwrap();
        assert!(
            card.default_budget == gpu.stats().budget
                && card.bar1.unwrap_err().contains("coherent link")
        );
    });
}

#[test]
fn a_large_aperture_is_spent_in_2_mib_pages() {
    driver().knob("bar1_bytes", 32 << 30).run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        let _lease = gpu.alloc(GIB).unwrap().lease(..8).unwrap();
        assert_eq!(
            [
                gpu.page_size(),
                gpu.stats().mapped,
                count("rm_mapped_bytes")
            ],
            [2 * MIB; 3]
        );
    });
}

#[test]
fn under_wsl2_memory_is_allocated_without_the_rdma_flag() {
    driver().knob("wsl2", 1).run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        round_trip(&gpu.alloc(MIB).unwrap(), Route::Auto, 0, MIB);
    });
}

#[test]
fn a_driver_that_maps_the_wrong_page_is_not_used() {
    driver().knob("rm_wrong_page", 1).run_cleanly(|| {
        refused(
            Gpu::builder().backend(Backend::Driver).open(),
            &["different bytes"],
        );
        let gpu = Gpu::builder().map_after(1).open().unwrap();
        round_trip(&gpu.alloc(MIB).unwrap(), Route::Auto, 0, 8);
    });
}

#[test]
fn the_gpu_is_found_by_its_pci_address() {
    driver()
        .knob("gpus", 4)
        .env("CUDA_VISIBLE_DEVICES", "3,1")
        .run_cleanly(|| {
            for device in 0..2 {
                let gpu = Gpu::builder().device(device).open().unwrap();
                round_trip(&gpu.alloc(MIB).unwrap(), Route::Window, 0, MIB);
            }
        });
}

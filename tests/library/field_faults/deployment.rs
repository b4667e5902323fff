//! Processes, containers, library versions and limits.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use gdr_window::{Backend, Error, GIB, Gpu, MIB, Route, sim::Sim};
use rustix::process::Resource;

use crate::support::{
    cuda::{Context, Plain, adopt},
    doubles::{self, Doubles, Setup, count, gdrcopy},
    effort::scaled,
    kit::{Forked, PAGE, STAGED, limit, refused, round_trip, windowed},
};

/// Opens the GPU, and slides a window of gdrcopy's over a buffer.
fn slide_with_gdrcopy() {
    let gpu = Gpu::builder().budget(MIB).open().unwrap();
    let buffer = gpu.alloc(4 * MIB).unwrap();
    assert_eq!(buffer.backend().unwrap(), Backend::Gdrcopy);
    round_trip(&buffer, Route::Window, 1, 3 * MIB);
}

#[test]
fn a_forked_child_cannot_use_its_parent_s_simulator() {
    Doubles::none().run(|| {
        let sim = Sim::new().unwrap();
        let buffer = windowed(&sim).open().unwrap().alloc(MIB).unwrap();
        let child = Forked::run(|| {
            assert!(matches!(windowed(&sim).open(), Err(Error::Forked)));
            assert!(matches!(
                sim.write(buffer.device_ptr(), &[1]),
                Err(Error::Forked)
            ));
            let own = windowed(&Sim::new().unwrap()).open().unwrap();
            round_trip(&own.alloc(8).unwrap(), Route::Window, 0, 8);
        });
        assert!(child.succeeded());
    });
}

#[test]
fn a_child_opens_a_gpu_whatever_another_thread_was_doing_at_the_fork() {
    Doubles::none().time_limit(100).run(|| {
        let use_a_gpu = || {
            let gpu = windowed(&Sim::new().unwrap()).open().unwrap();
            round_trip(&gpu.alloc(8).unwrap(), Route::Window, 0, 8);
        };
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    use_a_gpu();
                }
            });
            let succeeded = (0..scaled(50, 200)).all(|_| Forked::run(use_a_gpu).succeeded());
            stop.store(true, Relaxed);
            assert!(succeeded);
        });
    });
}

#[test]
fn growing_host_buffers_leave_a_bounded_amount_page_locked() {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder().sim(&sim).open().unwrap();
    (1..=200).for_each(|step| assert_eq!(gpu.alloc_host(step << 16).unwrap().len(), step << 16));
    assert!(
        sim.counts().page_locked <= 4 * 200 * PAGE,
        "{:?}",
        sim.counts()
    );
}

/// The double lingers in each call, and aborts when a second thread comes in.
#[test]
fn two_threads_in_libgdrapi_take_turns_even_on_two_gpus() {
    gdrcopy()
        .knob("gpus", 2)
        .knob("race_micros", 200)
        .run_cleanly(|| {
            let work = |device| {
                let gpu = Gpu::builder()
                    .device(device)
                    .budget(4 * PAGE)
                    .open()
                    .unwrap();
                round_trip(&gpu.alloc(MIB).unwrap(), Route::Window, 0, MIB);
            };
            thread::scope(|scope| {
                for device in [0, 1, 0, 1] {
                    drop(scope.spawn(move || work(device)));
                }
            });
            assert!(count("calls.gdr_pin_buffer") > 64);
        });
}

#[test]
fn a_container_without_the_library_or_the_device_node() {
    for (doubles, cause) in [
        (Doubles::new(Setup::CudaOnly), "libgdrapi"),
        (gdrcopy().knob("gdr_open_fails", 1), "/dev/gdrdrv"),
    ] {
        doubles.run_cleanly(|| {
            refused(Gpu::builder().backend(Backend::Gdrcopy).open(), &[cause]);
            let buffer = Gpu::builder().open().unwrap().alloc(MIB).unwrap();
            refused(buffer.backend(), &["gdrcopy: ", cause, "driver: "]);
            round_trip(&buffer, Route::Auto, 0, MIB);
        });
    }
}

#[test]
fn no_libcuda_or_no_device() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("broken-libcuda");
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(folder.join("libcuda.so.1"), ""))
        .unwrap();
    for (doubles, cause) in [
        (
            Doubles::none().env("LD_LIBRARY_PATH", folder.to_str().unwrap()),
            "libcuda.so.1",
        ),
        (gdrcopy().knob("no_device", 1), "CUDA_ERROR_NO_DEVICE"),
    ] {
        doubles.run(|| {
            assert!(matches!(
                refused(Gpu::builder().open(), &[cause]),
                Error::NoGpu { .. }
            ))
        });
    }
}

#[test]
fn libgdrapi_2_3_without_gdr_get_info_v2() {
    Doubles::new(Setup::Gdrapi23).run_cleanly(slide_with_gdrcopy);
}

#[test]
fn the_dma_buf_mode_is_never_asked_for_its_driver_version() {
    gdrcopy().knob("gdr_dma_buf", 1).run_cleanly(|| {
        slide_with_gdrcopy();
        assert_eq!(count("calls.gdr_driver_get_version"), 0);
    });
}

#[test]
fn the_dma_buf_mode_s_cuda_codes_are_not_read_as_errnos() {
    gdrcopy().knob("gdr_dma_buf", 1).run_cleanly(|| {
        let buffer = Gpu::builder().open().unwrap().alloc(MIB).unwrap();
        doubles::fail("gdr_pin_buffer", 1, 1);
        refused(buffer.lease(0..8), &["CUDA error 1"]);
        doubles::fail("gdr_pin_buffer", 1, 2);
        buffer.lease(0..8).unwrap();
    });
}

#[test]
fn page_locking_fails_on_a_machine_with_plenty_of_memory() {
    for lockable in [MIB, 0] {
        gdrcopy()
            .knob("host_lock_limit", lockable as i64)
            .run_cleanly(|| {
                let gpu = Gpu::builder().open().unwrap();
                round_trip(&gpu.alloc(40 * MIB).unwrap(), Route::Auto, 0, 40 * MIB);
                let stats = gpu.stats();
                assert!(
                    stats.staging <= lockable && (stats.staging > 0) == (lockable > 0),
                    "{stats}"
                );
                assert!(stats.to_string().contains("page-locking failed"));
                assert!(matches!(
                    refused(gpu.alloc_host(4 << 30), &["page-locking"]),
                    Error::PageLock { .. }
                ));
            });
    }
}

#[test]
fn cuda_cannot_start_under_a_small_address_space_limit() {
    gdrcopy().run(|| {
        limit(Resource::As, 4 * GIB);
        refused(Gpu::builder().open(), &["cuInit", "ulimit -v 4194304"]);
    });
}

#[test]
fn the_simulator_runs_under_an_address_space_limit() {
    Doubles::none().run(|| {
        let status = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = status.split(' ').next().unwrap().parse().unwrap();
        limit(
            Resource::As,
            pages * rustix::param::page_size() as u64 + 48 * MIB,
        );
        let gpu = windowed(&Sim::new().unwrap()).threads(0).open().unwrap();
        let buffer = gpu.alloc(16 * GIB).unwrap();
        // The budget is larger than the addresses that are left, so the window must shrink.
        buffer.fill(15 * GIB..15 * GIB + 64 * MIB, 7).unwrap();
        assert!(gpu.stats().refusals > 0);
        refused(buffer.lease(..100 * MIB), &["ulimit -v"]);
        gpu.trim();
        round_trip(&buffer, Route::Window, 16 * GIB - 8, 8);
    });
}

/// The double aborts on any call that would spoil the capture.
#[test]
fn engine_copies_while_another_thread_captures_a_graph() {
    gdrcopy().run_cleanly(|| {
        let buffer = Gpu::builder()
            .threads(2)
            .open()
            .unwrap()
            .alloc(STAGED)
            .unwrap();
        doubles::set("global_capture", 1);
        for len in [8, 2 * MIB, STAGED] {
            round_trip(&buffer, Route::Engine, 0, len);
        }
        doubles::set("global_capture", 0);
    });
}

/// The double aborts on any call that would wait for the kernel.
#[test]
fn allocating_adopting_copying_and_dropping_while_a_kernel_spins() {
    gdrcopy().run_cleanly(|| {
        let _context = Context::of(0);
        let theirs = Plain::new(STAGED);
        doubles::set("kernel_spinning", 1);
        let gpu = Gpu::builder().budget(MIB).threads(2).open().unwrap();
        for buffer in [
            gpu.alloc(STAGED).unwrap(),
            adopt(&gpu, theirs.0, STAGED).unwrap(),
        ] {
            for route in [Route::Window, Route::Engine, Route::Auto] {
                for len in [8, 4 * MIB, STAGED] {
                    round_trip(&buffer, route, 0, len);
                }
            }
            buffer
                .fill(.., 0)
                .and(buffer.copy_from(0, &buffer, MIB..2 * MIB))
                .and(buffer.flush())
                .unwrap();
            buffer.lease(0..4).unwrap().publish_u32(0, 1).unwrap();
        }
        (1..=20).for_each(|step| drop(gpu.alloc_host(step << 16).unwrap()));
        gpu.trim();
        doubles::set("kernel_spinning", 0);
        gpu.close().unwrap();
    });
}

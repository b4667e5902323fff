//! Scattered copies where only the doubles can show it: old drivers, failures and counted calls.

use gdr_window::{
    Gpu, KIB, MIB, Route,
    strided::{self, Array, Layout},
};

use crate::{
    scatter::{
        strides,
        tables::{self, LEN, round_trip, shuffled},
    },
    scenarios::{
        on_gpu,
        queued_work::LongKernel,
        scatter::{uses_kernel, withdraw_launches},
    },
    support::{
        cuda::{self, Segments},
        doubles::{self, count, driver},
        kit::refused,
    },
};

#[test]
fn each_driver_gets_only_the_calls_that_it_has() {
    for (version, batch_calls) in [(12_000, [0, 0]), (12_080, [1, 0]), (13_000, [0, 1])] {
        driver().knob("driver_version", version).run_cleanly(|| {
            let gpu = Gpu::builder().threads(2).open().unwrap();
            let buffer = gpu.alloc(LEN).unwrap();
            assert!(uses_kernel(&gpu, &buffer));
            tables::check_random(&buffer, &mut vec![0; LEN as usize], 5, 0);
            strides::check_random(&buffer, 20_000, 20, 0);
            let made = |call| count(&format!("calls.{call}")).min(1);
            assert_eq!(
                ["cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"].map(made),
                batch_calls
            );
        });
    }
}

#[test]
fn an_old_driver_loads_the_kernel_into_a_context_in_use_only_when_asked() {
    driver().knob("driver_version", 12_000).run_cleanly(|| {
        on_gpu(|gpu| {
            let buffer = gpu.alloc(2 * MIB).unwrap();
            assert!(!uses_kernel(gpu, &buffer));
            assert_eq!(count("calls.cuCtxSynchronize"), 0);
            gpu.load_kernel().unwrap();
            assert!(uses_kernel(gpu, &buffer));
        });
    });
}

#[test]
fn the_other_routes_load_and_launch_nothing() {
    driver().run_cleanly(|| {
        for route in [Route::Engine, Route::Window] {
            let gpu = Gpu::builder().route(route).open().unwrap();
            assert!(!uses_kernel(&gpu, &gpu.alloc(2 * MIB).unwrap()));
        }
        assert_eq!(
            count("calls.cuLinkCreate_v2") + count("calls.cuLaunchKernel"),
            0
        );
    });
}

#[test]
fn a_launch_of_which_only_some_blocks_start_is_withdrawn_too() {
    driver().knob("room_for_blocks", 3).run_cleanly(|| {
        withdraw_launches(false, LongKernel::launch);
        withdraw_launches(true, LongKernel::launch);
    });
}

#[test]
fn a_driver_that_cannot_compile_is_asked_once_and_the_engine_does_the_work() {
    const NO_COMPILER: i64 = 221;
    driver().run_cleanly(|| {
        doubles::fail("cuLinkAddData_v2", 1, NO_COMPILER);
        doubles::set("times.cuLinkAddData_v2", -1);
        let gpu = Gpu::builder().open().unwrap();
        assert!(!uses_kernel(&gpu, &gpu.alloc(2 * MIB).unwrap()));
        assert_eq!(count("calls.cuLinkAddData_v2"), 1);
        refused(gpu.load_kernel(), &["cuLinkAddData_v2", "221"]);
    });
}

#[test]
fn long_rows_in_page_locked_memory_are_not_staged() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            let buffer = gpu.alloc(4 * MIB).unwrap();
            let host = gpu.alloc_host(2 << 20).unwrap();
            buffer.write_rows(&host, &shuffled(64, 32 * KIB)).unwrap();
            assert_eq!(
                (gpu.stats().staging, count("calls.cuMemcpyBatchAsync_v2")),
                (0, 1)
            );

            let pair = |(block, bytes): (u64, _)| {
                let layout = Layout::row_major(1, &[32 * KIB]);
                let to = Layout {
                    offset: block * 64 * KIB,
                    ..layout.clone()
                };
                (Array::device(&buffer, to), Array::host(bytes, layout))
            };
            strided::copy((0..).zip(host.chunks(32 << 10)).map(pair)).unwrap();
            assert_eq!(
                (gpu.stats().staging, count("calls.cuMemcpyBatchAsync_v2")),
                (0, 2)
            );
        });
    });
}

#[test]
fn a_batch_call_that_is_refused_becomes_a_loop() {
    const INVALID_VALUE: i64 = 1;
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            doubles::fail("cuMemcpyBatchAsync_v2", 1, INVALID_VALUE);
            round_trip(
                &gpu.alloc(MIB).unwrap(),
                &mut [0; 512 << 10],
                &shuffled(16, 32 * KIB),
            );
            assert!(count("calls.cuMemcpyHtoDAsync_v2") > 1);
        });
    });
}

#[test]
fn a_batch_fails_only_if_one_of_its_rows_is_in_freed_memory() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            let segments = Segments::new(3);
            let buffer = cuda::adopt(gpu, segments.start, 6 * MIB).unwrap();
            segments.replace(1);
            let mut rows = [0, 1, 4, 5].map(|mib| tables::row(0, mib * MIB, 8));
            buffer.write_rows(&[1; 8], &rows).unwrap();
            rows[3].buffer_offset = 3 * MIB;
            refused(buffer.write_rows(&[2; 8], &rows), &["freed"]);
            assert_eq!(cuda::download(segments.start, 1), [1]);
        });
    });
}

#[test]
fn a_batch_in_a_context_that_has_failed_gives_its_error() {
    driver().time_limit(20).run(|| {
        let gpu = Gpu::builder().open().unwrap();
        let buffer = gpu.alloc(2 * MIB).unwrap();
        assert!(uses_kernel(&gpu, &buffer));
        doubles::set("context_error", 700);
        refused(
            buffer.write_rows(&vec![0; 1 << 20], &shuffled(4096, 256)),
            &["700"],
        );
    });
}

//! Memory that waits for queued work before it is freed, where only the doubles can show it.

use std::{thread, time::Duration};

use gdr_window::{Error, Gpu, MIB};

use crate::{
    scenarios::queued_work::LongKernel,
    support::{
        cuda::Context,
        doubles::{count, driver},
        kit::{eventually, refused},
    },
};

#[test]
fn an_allocation_waits_for_pending_frees_and_then_names_the_explicit_call() {
    driver().knob("memory_bytes", 100 << 20).run_cleanly(|| {
        let _context = Context::of(0);
        let patient = Gpu::builder()
            .timeout(Duration::from_secs(100))
            .open()
            .unwrap();
        let hasty = Gpu::builder()
            .timeout(Duration::from_millis(20))
            .open()
            .unwrap();
        let kernel = LongKernel::launch();
        _ = hasty.alloc(64 * MIB).unwrap().device_ptr();
        let error = refused(
            hasty.alloc(64 * MIB),
            &["64.0 MiB of dropped buffers", "Buffer::free_now"],
        );
        assert!(matches!(error, Error::OutOfMemory { .. }));

        let tries = count("calls.cuMemCreate");
        thread::scope(|scope| {
            let waiter = scope.spawn(|| patient.alloc(64 * MIB));
            eventually("the allocation found no room", || {
                count("calls.cuMemCreate") > tries + 1
            });
            drop(kernel);
            waiter.join().unwrap().unwrap();
        });
    });
}

#[test]
fn before_driver_555_a_thread_waits_for_the_whole_context() {
    driver().knob("driver_version", 12_040).run(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().open().unwrap();
        _ = gpu.alloc(MIB).unwrap().device_ptr();
        eventually("the memory was freed", || gpu.stats().allocated == 0);
        assert_eq!(
            (count("calls.cuCtxSynchronize"), count("device_bytes")),
            (1, 0)
        );
    });
}

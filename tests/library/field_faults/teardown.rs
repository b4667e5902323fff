//! The order of teardown, and what happens when a step of it fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gdr_window::{
    Error, Gpu, MIB, Route,
    sim::{Call, Counts, Sim},
};

use crate::{
    scenarios::{field_faults, on_gpu},
    support::{
        cuda::{self, Context},
        doubles::{self, count, gdrcopy},
        kit::{eventually, refused, round_trip, windowed},
    },
};

// The double aborts on a close with a pin left, an unpin under a mapping, and a free under a pin.

#[test]
fn gdr_close_waits_for_the_last_lease() {
    gdrcopy().run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        let lease = gpu.alloc(MIB).unwrap().lease(0..8).unwrap();
        assert!(matches!(gpu.close(), Err(Error::InUse { count: 1, .. })));
        lease.store_u64(0, 7).unwrap();
        assert_eq!(
            (lease.load_u64(0).unwrap(), count("calls.gdr_close")),
            (7, 0)
        );
    });
}

#[test]
fn gdr_close_comes_last_in_unwinding() {
    gdrcopy().run_cleanly(|| {
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let mut leases = Vec::new();
            let buffer = Gpu::builder().open().unwrap().alloc(512 * MIB).unwrap();
            leases.extend(buffer.leases(..).take(2).map(Result::unwrap));
            panic!("with {} leases and read-ahead under way", leases.len());
        }));
        assert!(unwound.is_err() && count("calls.gdr_close") == 1);
    });
}

#[test]
fn gdr_close_never_comes_after_mem_forget() {
    gdrcopy().run(|| {
        field_faults::forgotten_leases_and_swaps_keep_what_they_use();
        assert_eq!((count("mappings"), count("calls.gdr_close")), (1, 0));
    });
}

#[test]
fn a_failed_step_stops_no_later_one_and_close_returns_it() {
    // Each call, and what its failure may leave behind.
    let steps: [(&str, &[&str]); 7] = [
        ("gdr_unmap", &["mappings"]),
        ("gdr_unpin_buffer", &[]),
        ("cuMemAddressFree", &["reservations"]),
        ("cuMemRelease", &["handles", "device_bytes"]),
        ("cuMemFreeHost", &["host_locked_bytes"]),
        ("cuStreamDestroy_v2", &["streams"]),
        ("gdr_close", &["gdr_connections"]),
    ];
    for (call, kept) in steps {
        gdrcopy().run(|| {
            let gpu = Gpu::builder().threads(0).open().unwrap();
            let buffer = gpu.alloc(4 * MIB).unwrap();
            round_trip(&buffer, Route::Window, 0, 4 * MIB);
            doubles::fail(call, 1, 5);
            drop(buffer);
            refused(gpu.close(), &[call]);
            let left = doubles::left();
            assert!(
                left.iter().all(|(name, _)| kept.contains(&name.as_str())),
                "{call} left {left:?}"
            );
        });
    }
}

#[test]
fn close_returns_the_first_of_many_failures() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim).open().unwrap();
    let buffer = gpu.alloc(MIB).unwrap();
    buffer.fill(.., 1).unwrap();
    for call in [Call::Unmap, Call::Unpin, Call::Free] {
        sim.fail(call, 0, u64::MAX);
    }
    drop(buffer);
    refused(gpu.close(), &["simulated unmap"]);
    assert!(matches!(
        sim.counts(),
        Counts {
            allocated: 0,
            pins: 0,
            mappings: 0,
            ..
        }
    ));
}

/// The double aborts if memory goes under a copy that nobody has waited for.
#[test]
fn memory_outlasts_queued_work_on_request() {
    for driver_version in [12000, 13000] {
        gdrcopy()
            .knob("driver_version", driver_version)
            .run_cleanly(|| {
                on_gpu(|gpu| {
                    let buffer = gpu.alloc(MIB).unwrap();
                    let stream = gpu.create_stream().unwrap();
                    cuda::call(
                        "cuMemsetD8Async",
                        &[buffer.device_ptr(), 1, MIB, cuda::address(stream.as_raw())],
                    );
                    buffer.free_after_kernels();
                });
                eventually("the memory was freed", || doubles::left().is_empty());
            });
    }
}

#[test]
fn a_drop_does_not_wait_for_the_kernel_that_its_memory_outlasts() {
    gdrcopy().run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().open().unwrap();
        let before = count("segments");
        doubles::set("kernel_spinning", 1);
        (0..3).for_each(|_| gpu.alloc(MIB).unwrap().free_after_kernels());
        let queries = count("calls.cuEventQuery");
        eventually("the kernel was looked at again", || {
            count("calls.cuEventQuery") > queries + 3
        });
        assert_eq!(
            (count("segments"), gpu.stats().allocated),
            (before + 3, 3 * MIB)
        );
        doubles::set("kernel_spinning", 0);
        let next = gpu.alloc(1).unwrap();
        assert_eq!((count("segments"), gpu.stats().allocated), (before + 1, 1));
        drop(next);
        drop((gpu, _context));
        eventually("the memory was freed", || doubles::left().is_empty());
    });
}

//! Kinds of memory, bad input, and swaps.

use gdr_window::{Error, Gpu, MIB, Route, Stream, sim::Sim};

use crate::{
    scenarios::{field_faults, on_gpu},
    support::{
        cuda::{COMPRESSIBLE, Context, Plain, RDMA_CAPABLE, Segments, adopt},
        doubles::{self, Doubles, Setup, count, gdrcopy},
        kit::{refused, round_trip, windowed},
    },
};

#[test]
fn memory_freed_and_a_new_allocation_made_at_the_same_address() {
    for body in [
        field_faults::plain_memory_freed_and_allocated_again,
        field_faults::a_segment_freed_and_mapped_again,
    ] {
        // The one broken rule is the test's own: it frees memory that has a slot.
        gdrcopy().knob("count_violations", 1).run(|| {
            body();
            assert_eq!((count("violations"), count("pins")), (1, 0));
        });
    }
}

#[test]
fn plain_memory_with_no_back_end_goes_by_the_engine() {
    Doubles::new(Setup::CudaOnly).run_cleanly(|| {
        on_gpu(|gpu| {
            let block = Plain::new(4 * MIB);
            let tensor = adopt(gpu, block.0 + 300_001, MIB).unwrap();
            refused(tensor.lease(0..1), &["gdrcopy: ", "driver: ", "Gpu::alloc"]);
            for len in [8, MIB] {
                round_trip(&tensor, Route::Auto, 0, len);
            }
        });
    });
}

#[test]
fn a_buffer_dropped_while_its_slots_are_cached() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim).budget(2 * MIB).open().unwrap();
    let buffer = gpu.alloc(64 * MIB).unwrap();
    buffer.fill(..4 * MIB, 1).unwrap();
    // This leaves read-ahead at work.
    buffer.leases(8 * MIB..).next().unwrap().unwrap();
    assert!(sim.counts().pinned > 0);
    drop(buffer);
    assert_eq!(
        (
            sim.counts().pinned,
            sim.counts().allocated,
            gpu.stats().mapped
        ),
        (0, 0, 0)
    );
}

#[test]
fn another_gpu_s_memory_is_refused() {
    gdrcopy().knob("gpus", 2).run_cleanly(|| {
        let _context = Context::of(1);
        let gpu = Gpu::builder().open().unwrap();
        refused(
            adopt(&gpu, Plain::new(64).0, 64),
            &["belongs to GPU 1, not GPU 0"],
        );
    });
}

#[test]
fn a_dropped_swap_keeps_both_sides_until_its_copy_ends() {
    // The double runs a copy only when it is waited for, and aborts if its memory went first.
    gdrcopy().run_cleanly(|| {
        let gpu = Gpu::builder().open().unwrap();
        let buffer = gpu.alloc(MIB).unwrap();
        doubles::set("kernel_spinning", 1);
        let swap = buffer
            .swap_out(0, gpu.alloc_host(4096).unwrap(), Stream::DEFAULT)
            .unwrap();
        assert!(!swap.is_done().unwrap());
        drop((swap, buffer));
        gpu.trim();
        assert!(count("pending") > 0 && count("device_bytes") > 0);
        doubles::set("kernel_spinning", 0);
        gpu.trim();
        assert_eq!((count("pending"), count("device_bytes")), (0, 0));
        gpu.close().unwrap();
    });
}

#[test]
fn a_wait_that_fails_leaves_no_copy_running() {
    gdrcopy().run_cleanly(|| {
        let buffer = Gpu::builder().open().unwrap().alloc(MIB).unwrap();
        doubles::fail("cuStreamSynchronize", 1, 999);
        assert!(matches!(
            buffer.write_via(Route::Engine, 0, &[1; 64]),
            Err(Error::Call { .. })
        ));
        assert_eq!(count("pending"), 0);
        round_trip(&buffer, Route::Engine, 0, 64);
    });
}

#[test]
fn a_flush_covers_another_buffer_s_revocable_slots_without_reading_them() {
    gdrcopy()
        .knob("gdr_not_persistent", 1)
        .knob("free_while_pinned", 1)
        .run_cleanly(|| {
            let _context = Context::of(0);
            let gpu = Gpu::builder().threads(0).open().unwrap();
            let memory = Plain::new(2 * MIB);
            let written = adopt(&gpu, memory.0, MIB).unwrap();
            let others = [0, MIB].map(|len| gpu.alloc(len).unwrap());
            written.write_via(Route::Window, 0, &[1]).unwrap();
            drop(memory);
            for other in &others {
                other.flush().unwrap();
            }
            assert_eq!(gpu.stats().engine_bytes, 2);
            // The slot goes without a flush, which one more read makes up for.
            drop(written);
            for other in &others {
                other.flush().unwrap();
            }
            assert_eq!(gpu.stats().engine_bytes, 3);
        });
}

#[test]
fn gdrcopy_maps_no_compressible_memory() {
    gdrcopy().run_cleanly(|| {
        on_gpu(|gpu| {
            let memory = Segments::with(1, 2 * MIB, 0, COMPRESSIBLE | RDMA_CAPABLE);
            refused(
                adopt(gpu, memory.start, MIB).unwrap().lease(..8),
                &["gdrcopy: the memory is compressed"],
            );
        });
    });
}

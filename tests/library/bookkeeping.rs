//! What the library allocates: nothing on a hit, and no more than in step with the job.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use gdr_window::{GIB, MIB, Route, sim::Sim};

use crate::support::kit::windowed;

thread_local! {
    /// The bytes that this thread has ever allocated, and those less what it has freed.
    static HEAP: Cell<(u64, i64)> = const { Cell::new((0, 0)) };
}

/// The allocator of the whole test program. It counts by thread, so other tests do not show.
struct Counting;

fn count(allocated: usize, freed: usize) {
    let (total, live) = HEAP.get();
    HEAP.set((
        total + allocated as u64,
        live + allocated as i64 - freed as i64,
    ));
}

// SAFETY: the system's allocator does the work, and the counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size, layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_hit_allocates_nothing() {
    for route in [Route::Window, Route::Auto] {
        let gpu = windowed(&Sim::new().unwrap()).route(route).open().unwrap();
        let buffer = gpu.alloc(GIB).unwrap();
        buffer.write_via(Route::Window, 0, &[0; 200_000]).unwrap();
        let lease = buffer.lease(MIB..2 * MIB).unwrap();
        let stats = gpu.stats();
        let mut out = [0; 512];
        let before = HEAP.get();
        assert!(before.0 > 0);
        for offset in (0..100_000).step_by(1000) {
            buffer
                .write_at(offset, &[1; 4096])
                .and(buffer.read_at(offset, &mut out))
                .unwrap();
            buffer
                .fill(offset..offset + 100, 2)
                .and(buffer.flush())
                .unwrap();
            buffer
                .write_batch(&[(offset, &[3; 8]), (7, &[4; 8])])
                .unwrap();
            buffer.read_batch(&mut [(offset, &mut out)]).unwrap();
            lease
                .write_at(offset, &out)
                .and(lease.read_at(offset, &mut out))
                .unwrap();
            lease
                .publish_u64(offset, lease.load_u64(0).unwrap())
                .unwrap();
        }
        assert_eq!(HEAP.get(), before);
        assert_eq!(
            (gpu.stats().misses, gpu.stats().engine_bytes),
            (stats.misses, 0)
        );
    }
}

/// Scans `count` buffers on this thread alone. Returns the slots mapped, the bytes allocated on
/// the way, and those held at the end. The cost of opening the GPU, which is fixed, is left out.
fn scan(count: usize, len: u64) -> [u64; 3] {
    // In a budget this small, the size of a slot does not follow the time that it takes to make.
    let gpu = windowed(&Sim::builder().memory(40 * GIB).build().unwrap())
        .budget(32 * MIB)
        .threads(0)
        .open()
        .unwrap();
    let before = HEAP.get();
    let buffers: Vec<_> = (0..count).map(|_| gpu.alloc(len).unwrap()).collect();
    buffers
        .iter()
        .flat_map(|buffer| buffer.leases(..))
        .for_each(|lease| drop(lease.unwrap()));
    let after = HEAP.get();
    [
        gpu.stats().maps,
        after.0 - before.0,
        (after.1 - before.1) as u64,
    ]
}

#[test]
fn bookkeeping_grows_no_faster_than_the_job() {
    for (usual, tenfold) in [
        (scan(1, 4 * GIB), scan(1, 40 * GIB)),
        (scan(100, 16 * MIB), scan(1000, 16 * MIB)),
    ] {
        println!("maps, bytes allocated and bytes held: {usual:?}, and at ten times {tenfold:?}");
        // Tables that double in size can be a little ahead.
        assert!(
            usual
                .iter()
                .zip(tenfold)
                .all(|(usual, tenfold)| tenfold <= 11 * usual)
        );
        assert!(tenfold[2] < 8 * MIB);
    }
}

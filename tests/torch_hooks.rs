//! The PyTorch allocation hooks, against the double of libcuda.
#![cfg(feature = "capi")]

#[path = "support/doubles.rs"]
mod doubles;

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr::null_mut,
};

use doubles::{Doubles, Setup};
use gdr_window::{Error, Gpu, MIB, Route};

unsafe extern "C" {
    safe fn gdrw_torch_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void;
    fn gdrw_torch_free(pointer: *mut c_void, size: usize, device: c_int, stream: *mut c_void);
    safe fn gdrw_last_error() -> *const c_char;
}

fn free(pointer: *mut c_void) {
    // SAFETY: the default stream is always live.
    unsafe { gdrw_torch_free(pointer, 0, 0, null_mut()) }
}

fn last_error() -> String {
    // SAFETY: the text is never null, and is copied before the next call.
    unsafe { CStr::from_ptr(gdrw_last_error()) }
        .to_string_lossy()
        .into_owned()
}

#[test]
fn their_memory_has_a_window_and_they_set_no_budget() {
    Doubles::new(Setup::Gdrapi26).knob("gpus", 2).run(|| {
        let blocks = [(); 2].map(|()| gdrw_torch_alloc(3 << 20, 1, null_mut()));
        assert_eq!(
            (
                doubles::count("total_retains.0"),
                doubles::count("total_retains.1")
            ),
            (0, 1)
        );

        let gpu = Gpu::builder()
            .device(1)
            .budget(MIB)
            .route(Route::Window)
            .open()
            .unwrap();
        // SAFETY: the block is freed only while no call on the buffer runs.
        let buffer = unsafe { gpu.adopt_raw(blocks[0].addr() as u64, 3 * MIB) }.unwrap();
        buffer.fill(.., 7).unwrap();
        let mut last = [0];
        buffer
            .read_via(Route::Engine, 3 * MIB - 1, &mut last)
            .unwrap();
        assert_eq!(last, [7]);

        gpu.trim();
        let waits = doubles::count("calls.cuStreamSynchronize");
        blocks.into_iter().for_each(free);
        assert_eq!(doubles::count("calls.cuStreamSynchronize"), waits + 2);
        assert!(matches!(buffer.fill(.., 0), Err(Error::Freed { .. })));
        drop((buffer, gpu));
        doubles::assert_clean();
    });
}

#[test]
fn a_failure_gives_null_and_a_text() {
    Doubles::new(Setup::CudaOnly).run(|| {
        for (size, device, words) in [
            (1, -1, "negative"),
            (1, 5, "cannot open GPU 5"),
            (usize::MAX, 0, "fits"),
        ] {
            assert!(gdrw_torch_alloc(size, device, null_mut()).is_null());
            assert!(last_error().contains(words), "{}", last_error());
        }
        let block = gdrw_torch_alloc(1, 0, null_mut());
        free(block);
        free(block);
        assert!(last_error().contains("is not from gdrw_torch_alloc"));
        doubles::assert_clean();
    });
}

//! Makes `pthread_cancel` wait until a call from C has returned.
//!
//! libc cancels a thread by unwinding it from a cancellation point, such as `open` or `nanosleep`. Through Rust's
//! frames that aborts the process, or leaves behind a lock or a slot that others then wait for.
#![allow(unsafe_code)]

use std::{ffi::c_int, marker::PhantomData};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// While this lives, the thread is not cancelled. A request takes effect at the next cancellation point after it.
pub struct Uncancellable {
    before: c_int,
    _this_thread: PhantomData<*const ()>,
}

impl Uncancellable {
    /// Disables cancellation of this thread.
    #[inline]
    pub fn begin() -> Self {
        let mut before = 0;
        // SAFETY: the call changes only this thread's state, and stores the old one.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut before) };
        Self {
            before,
            _this_thread: PhantomData,
        }
    }
}

impl Drop for Uncancellable {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `begin`. The call is no cancellation point.
        unsafe { pthread_setcancelstate(self.before, &mut 0) };
    }
}

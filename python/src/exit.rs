//! Lets the interpreter exit while a daemon thread is inside one of our calls.
//!
//! Up to Python 3.13, a thread that wants the GIL back during the exit is ended by `pthread_exit`.
//! That unwinds its stack, which aborts the process at the first Rust frame. PyO3 guards the calls
//! in which we take the GIL ourselves. But any Python code that we call may give it up too, such as
//! a file's `flush` or a tensor's methods.
//!
//! So each thread that comes here gets a cleanup handler that puts it to sleep for good instead, as
//! Python 3.14 does. glibc runs a handler once the unwinding has passed its record. A record that
//! is not on the stack counts as passed from the start, so this one runs before any frame is
//! unwound.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr, thread,
};

/// Room for libc's `_pthread_cleanup_buffer`.
type Record = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        record: *mut Record,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(record: *mut Record, runs_handler: c_int);
}

extern "C" fn sleep_if_python_is_exiting(_: *mut c_void) {
    // SAFETY: the call needs no GIL, and works at any time.
    if unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
        loop {
            thread::park();
        }
    }
}

struct CleanupHandler(*mut Record);

impl CleanupHandler {
    fn push() -> Self {
        let record = Box::into_raw(Box::default());
        // SAFETY: the record lives until this thread has popped it.
        unsafe { _pthread_cleanup_push(record, sleep_if_python_is_exiting, ptr::null_mut()) };
        Self(record)
    }
}

impl Drop for CleanupHandler {
    fn drop(&mut self) {
        // SAFETY: the thread is ending, so it has no later handler left, and nothing else uses the
        // record.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Makes it safe for this thread to run Python code from here on.
#[inline]
pub fn protect_this_thread() {
    thread_local!(static HANDLER: CleanupHandler = CleanupHandler::push());
    _ = HANDLER.try_with(|_| ());
}

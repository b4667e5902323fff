//! Keeps the program's signals off the threads that we start.
//!
//! The kernel gives a signal to any thread that does not block it. A program that blocks one in all of its own
//! threads, to read it with `sigwait` or `signalfd`, would die if a thread of ours took it.
#![allow(unsafe_code)]

use std::{
    io,
    marker::PhantomData,
    mem, ptr,
    thread::{self, JoinHandle},
};

/// The signals that a thread causes by its own instructions. Blocked, they would kill the process without
/// running the program's handler, which may be able to mend the fault.
const SYNCHRONOUS: [libc::c_int; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
];

/// Blocks signals on this thread until it is dropped. A thread that is started meanwhile inherits the mask, and
/// keeps it. This is async-signal-safe.
pub struct BlockedSignals {
    before: libc::sigset_t,
    _this_thread: PhantomData<*const ()>,
}

impl BlockedSignals {
    /// Blocks every signal.
    pub fn all() -> Self {
        Self::all_but(&[])
    }

    /// Blocks every signal but those of the thread's own faults.
    pub(crate) fn asynchronous() -> Self {
        Self::all_but(&SYNCHRONOUS)
    }

    fn all_but(spared: &[libc::c_int]) -> Self {
        // SAFETY: a signal set is plain integers, and the calls touch only the two sets and this thread's mask.
        unsafe {
            let mut blocked = mem::zeroed();
            let mut before = mem::zeroed();
            libc::sigfillset(&raw mut blocked);
            for &signal in spared {
                libc::sigdelset(&raw mut blocked, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut before);
            Self {
                before,
                _this_thread: PhantomData,
            }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the call changes only this thread's mask.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.before, ptr::null_mut())
        };
    }
}

/// Starts a thread that blocks every asynchronous signal from its first instruction on.
///
/// # Errors
///
/// The system refuses another thread.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    stack_size: usize,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let _blocked = BlockedSignals::asynchronous();
    thread::Builder::new()
        .name(name.into())
        .stack_size(stack_size)
        .spawn(body)
}

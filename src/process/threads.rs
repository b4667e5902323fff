//! Threads in someone else's process: their signal masks, their cancellation, and a fence on all of
//! them.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    marker::PhantomData,
    mem, ptr,
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::thread::{MembarrierCommand, membarrier};

/// The signals that a thread causes by its own instructions. Blocked, they would kill the process
/// without running the program's handler, which may be able to mend the fault.
const SYNCHRONOUS: [c_int; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
];

/// Blocks signals on this thread until it is dropped. A thread that is started meanwhile inherits
/// the mask, and keeps it. This is async-signal-safe.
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

    fn all_but(spared: &[c_int]) -> Self {
        // SAFETY: a signal set is plain integers, and the calls touch only the two sets and this
        // thread's mask.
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
/// The kernel gives a signal to any thread that does not block it. A program that blocks one in all
/// of its own threads, to read it with `sigwait` or `signalfd`, would die if a thread of ours took
/// it.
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

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// While this lives, the thread is not cancelled. A request takes effect at the next cancellation
/// point after it.
///
/// libc cancels a thread by unwinding it from a cancellation point, such as `open` or `nanosleep`.
/// Through Rust's frames that aborts the process, or leaves behind a lock or a slot that others
/// then wait for.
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

/// Interrupts each CPU that is running a thread of this process, and has it run a full fence. That
/// also drains its write-combining buffers. A thread that is not running was fenced when it left
/// its CPU.
pub fn fence_all_threads() {
    let fence = || membarrier(MembarrierCommand::PrivateExpedited);
    // The kernel refuses until the process has registered.
    let fenced = fence().or_else(|_| {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| fence())
    });
    if fenced.is_err() {
        // A sandbox may forbid the call. No CPU keeps a store to itself for this long.
        thread::sleep(Duration::from_millis(1));
    }
}

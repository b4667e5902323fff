//! Lets an unmap wait for the copies that are still using its mapping.
//!
//! Each thread publishes the handle that it copies through, as a hazard pointer. A fence or a locked
//! instruction would show in the time of a small copy, so the unmap pays for both sides, with `membarrier`.

use std::{
    ptr,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        compiler_fence, fence,
    },
};

use gdr_window::guest::fence_all_threads;

use crate::wait_while;

/// Further threads copy by a slower path.
const MAX_THREADS: usize = 1024;

#[repr(align(64))]
struct Hazard {
    is_taken: AtomicBool,
    /// Zero between copies.
    handle: AtomicUsize,
}

static HAZARDS: [Hazard; MAX_THREADS] = [const {
    Hazard {
        is_taken: AtomicBool::new(false),
        handle: AtomicUsize::new(0),
    }
}; MAX_THREADS];
/// No hazard from this one on has ever been taken.
static USED: AtomicUsize = AtomicUsize::new(0);

/// A thread's hazard, which it gives back when it ends.
struct Own(Option<&'static Hazard>);

impl Own {
    fn take() -> Self {
        let index = HAZARDS
            .iter()
            .position(|hazard| !hazard.is_taken.swap(true, SeqCst));
        index.inspect(|index| _ = USED.fetch_max(index + 1, SeqCst));
        fence(SeqCst);
        Self(index.map(|index| &HAZARDS[index]))
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        self.0
            .inspect(|hazard| hazard.is_taken.store(false, SeqCst));
    }
}

thread_local!(static OWN: Own = Own::take());

/// While this lives, [`wait_for_copies`] of its handle does not return.
pub struct Protection(&'static Hazard);

impl Protection {
    /// Returns `None` if the thread has no hazard, or a signal handler has interrupted its copy.
    #[inline(always)]
    pub fn new(handle: usize) -> Option<Self> {
        let hazard = OWN
            .try_with(|own| own.0)
            .ok()?
            .filter(|hazard| hazard.handle.load(Relaxed) == 0)?;
        hazard.handle.store(handle, Relaxed);
        compiler_fence(SeqCst);
        Some(Self(hazard))
    }
}

impl Drop for Protection {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.handle.store(0, Release);
    }
}

/// Waits for the copies that have found a handle's mapping. The caller has made sure that no more can.
pub fn wait_for_copies(handle: usize) {
    fence(SeqCst);
    let own = OWN
        .try_with(|own| own.0)
        .ok()
        .flatten()
        .map_or(ptr::null(), ptr::from_ref);
    let used = &HAZARDS[..USED.load(SeqCst)];
    let others = || {
        used.iter()
            .filter(|&hazard| !ptr::eq(hazard, own) && hazard.is_taken.load(SeqCst))
    };
    if others().next().is_some() {
        fence_all_threads();
        wait_while(|| others().any(|hazard| hazard.handle.load(Acquire) == handle));
    }
}

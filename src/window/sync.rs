//! The synchronisation types of the window: loom's when model checking, else the standard ones.

#[cfg(all(test, gdr_loom))]
pub(super) use loom::sync::{Condvar, Mutex, MutexGuard, atomic};
#[cfg(not(all(test, gdr_loom)))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard, atomic};

/// How many copies of each hold counter there are, so that threads do not share cache lines.
pub(super) const SHARDS: usize = if cfg!(all(test, gdr_loom)) { 1 } else { 32 };

/// Stands between a `SeqCst` write and a `SeqCst` read that must not pass it. The language
/// promises that order by itself; loom models it only for fences.
#[inline]
pub(super) fn store_then_load() {
    #[cfg(all(test, gdr_loom))]
    atomic::fence(atomic::Ordering::SeqCst);
}

/// Pauses before trying again. Under loom, that is to let the other threads run.
pub(super) fn sleep(_time: std::time::Duration) {
    #[cfg(all(test, gdr_loom))]
    loom::thread::yield_now();
    #[cfg(not(all(test, gdr_loom)))]
    std::thread::sleep(_time);
}

/// This thread's shard.
#[inline]
pub(super) fn shard() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SHARD: usize = NEXT.fetch_add(1, Relaxed));
    SHARD.with(|shard| shard % SHARDS)
}

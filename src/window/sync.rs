//! The synchronisation types of the window: loom's when model checking, else the standard ones.

use std::{
    sync::PoisonError,
    time::{Duration, Instant},
};

#[cfg(all(test, gdr_loom))]
pub(super) use loom::sync::{Condvar, Mutex, MutexGuard, atomic};
#[cfg(not(all(test, gdr_loom)))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard, atomic};

#[cfg(not(all(test, gdr_loom)))]
pub(super) use crate::process::Deferral;

/// A model's threads share one set of thread-local variables, so a real deferral on one thread
/// would hold back the wakers of another. This one defers nothing.
#[cfg(all(test, gdr_loom))]
pub(super) struct Deferral;

#[cfg(all(test, gdr_loom))]
impl Deferral {
    pub fn new() -> Self {
        Self
    }

    pub fn is_due(&self) -> bool {
        false
    }

    pub fn run_due(&self) {}
}

/// How many copies of each guard counter there are, so that threads do not share cache lines.
pub(super) const SHARDS: usize = if cfg!(all(test, gdr_loom)) { 1 } else { 32 };

/// A period after which the window acts by itself. A model must not depend on the clock, so under
/// loom it never ends.
pub(super) const fn period(millis: u64) -> Duration {
    if cfg!(all(test, gdr_loom)) {
        Duration::from_secs(3600)
    } else {
        Duration::from_millis(millis)
    }
}

/// Stands between a `SeqCst` write and a `SeqCst` read that must not pass it. The language
/// promises that order by itself; loom models it only for fences.
#[inline]
pub(super) fn store_then_load() {
    #[cfg(all(test, gdr_loom))]
    atomic::fence(atomic::Ordering::SeqCst);
}

/// Pauses before trying again. Under loom, that is to let the other threads run.
pub(super) fn sleep(_time: Duration) {
    #[cfg(all(test, gdr_loom))]
    loom::thread::yield_now();
    #[cfg(not(all(test, gdr_loom)))]
    std::thread::sleep(_time);
}

/// No user code runs under the window's locks, so poison says nothing about their data.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a signal, or until the deadline if there is one.
pub(super) fn wait<'a, T>(
    signal: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
) -> MutexGuard<'a, T> {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        Some(time) => {
            signal
                .wait_timeout(guard, time)
                .unwrap_or_else(PoisonError::into_inner)
                .0
        }
        None => signal.wait(guard).unwrap_or_else(PoisonError::into_inner),
    }
}

/// Returns the earlier of two deadlines, where `None` means never.
pub(super) fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}

/// This thread's shard.
#[inline]
pub(super) fn shard() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SHARD: usize = NEXT.fetch_add(1, Relaxed));
    SHARD.with(|shard| shard % SHARDS)
}

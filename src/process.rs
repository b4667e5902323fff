//! The process: forks, limits, locks, and failures that `Drop` cannot return.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result};

/// How many forks separate this process from the one that first used the library.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is safe after a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.0 == GENERATION.load(Relaxed) { Ok(()) } else { Err(Error::Forked) }
    }
}

/// A value that a forked child must neither use nor drop: its mappings, threads and driver
/// objects are the parent's. Every public handle keeps its state in one.
pub(crate) struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    generation: ForkGeneration,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: ForkGeneration::current() }
    }

    /// The value, unless this is a forked child. `Deref` is for reading plain figures.
    #[inline]
    pub(crate) fn get(&self) -> Result<&T> {
        self.generation.check().map(|()| &*self.value)
    }

    pub(crate) fn into_inner(self) -> Result<T> {
        self.generation.check()?;
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so the value is taken once.
        Ok(unsafe { ManuallyDrop::take(&mut this.value) })
    }
}

impl<T: Clone> Clone for ProcessLocal<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), generation: self.generation }
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessLocal<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.generation.check().is_ok() {
            // SAFETY: this is the value's last use, and `into_inner` does not lead here.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// Locks a mutex. No user code runs under our locks, so poison says nothing about their data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Emits a `tracing` event. A subscriber is user code: call this with no lock held. Its panic is
/// kept in, since it may come in a drop, on one of our threads, or while others wait for a slot.
#[inline]
pub(crate) fn report(event: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(event));
}

/// Blames a failure to get memory on `ulimit -v`, if there is such a limit.
pub(crate) fn address_space_error(operation: String) -> Option<Error> {
    getrlimit(Resource::As).current.map(|limit| Error::AddressSpace { operation, limit })
}

/// Keeps the first failure of a teardown step for `Gpu::close`.
#[derive(Default)]
pub(crate) struct TeardownErrors(Mutex<Option<Error>>);

impl TeardownErrors {
    pub(crate) fn record(&self, result: Result<()>) {
        if let Err(error) = result {
            report(|| tracing::warn!(%error, "teardown step failed"));
            lock(&self.0).get_or_insert(error);
        }
    }

    pub(crate) fn take(&self) -> Result<()> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}

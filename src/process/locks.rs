//! Mutexes under which no user code runs.
//!
//! A `tracing` subscriber or the drop of a memory's owner may call back into this library. If such
//! code falls due while its thread holds a lock from [`lock`], it runs when the last one is
//! released. A [`Deferral`] does the same for anything else that other calls wait for.

use std::{
    cell::{Cell, RefCell},
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, MutexGuard, PoisonError},
};

use derive_more::{Deref, DerefMut};

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
    static HAS_DEFERRED: Cell<bool> = const { Cell::new(false) };
    static DEFERRED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// Counts as one lock that this thread holds, so user code waits until it is dropped.
pub(crate) struct Deferral(PhantomData<*const ()>);

impl Deferral {
    pub fn new() -> Self {
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        Self(PhantomData)
    }

    /// Whether user code is waiting for this deferral alone.
    pub fn is_due(&self) -> bool {
        LOCKS_HELD.get() == 1 && HAS_DEFERRED.get()
    }

    /// Runs the user code that is waiting for this deferral alone.
    pub fn run_due(&self) {
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
        if LOCKS_HELD.get() == 0 && HAS_DEFERRED.replace(false) {
            DEFERRED
                .try_with(RefCell::take)
                .into_iter()
                .flatten()
                .for_each(run_user_code);
        }
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        self.run_due();
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
    }
}

/// Fields drop in order, so the mutex is released before deferred code runs.
#[derive(Deref, DerefMut)]
pub(crate) struct Guard<'a, T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    guard: MutexGuard<'a, T>,
    _deferral: Deferral,
}

/// Locks a mutex. No user code runs under it, so poison says nothing about its data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Guard<'_, T> {
    let guard = mutex.lock().unwrap_or_else(PoisonError::into_inner);
    Guard {
        guard,
        _deferral: Deferral::new(),
    }
}

/// Runs code that may reach the user's, as soon as this thread holds no lock. A panic is caught,
/// since this may be in a drop, on one of our threads, or while others wait for a slot.
#[inline]
pub(crate) fn run_user_code(code: impl FnOnce() + 'static) {
    // A thread that is exiting may have lost its storage, and then nothing can be deferred.
    if LOCKS_HELD.get() == 0 || DEFERRED.try_with(|_| ()).is_err() {
        _ = catch_unwind(AssertUnwindSafe(code));
    } else {
        DEFERRED.with_borrow_mut(|deferred| deferred.push(Box::new(code)));
        HAS_DEFERRED.set(true);
    }
}

/// Emits a `tracing` event, whose subscriber is user code.
#[inline]
pub(crate) fn report(event: impl FnOnce() + 'static) {
    run_user_code(event);
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn user_code_waits_for_the_last_lock_and_may_take_it() {
        static OUTER: Mutex<()> = Mutex::new(());
        let ran = Rc::new(Cell::new(false));
        let inner = Mutex::new(());
        let flag = ran.clone();
        let outer = lock(&OUTER);
        run_user_code(move || {
            drop(lock(&OUTER));
            flag.set(true);
        });
        drop(lock(&inner));
        assert!(!ran.get());
        drop(outer);
        assert!(ran.get());
    }
}

//! An outcome that the endpoint's thread sets once, and that any threads or tasks wait for.

use std::{
    mem,
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError},
    task::{Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use crate::{
    process::run_user_code,
    rdma::error::{Error, Result},
};

/// How long a thread polls before it sleeps. Waking one takes as long as a small request.
pub(super) const SPIN: Duration = Duration::from_micros(200);

/// Polls until `is_done`, for a moment or until `timeout`.
pub(super) fn spin(timeout: Duration, is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() && started.elapsed() < SPIN.min(timeout) {
        thread::yield_now();
    }
}

/// The tasks that are waiting for one thing.
#[derive(Default)]
pub(super) struct Wakers(Vec<Waker>);

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub fn wake(self) {
        for waker in self.0 {
            run_user_code(|| waker.wake());
        }
    }
}

pub(in crate::rdma) struct Completion<T> {
    outcome: OnceLock<Result<T, Arc<Error>>>,
    wakers: Mutex<Wakers>,
    is_set: Condvar,
}

impl<T> Completion<T> {
    pub fn get(&self) -> Option<Result<&T>> {
        let outcome = self.outcome.get()?.as_ref();
        Some(outcome.map_err(|cause| Error::Request {
            cause: cause.clone(),
        }))
    }

    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Returns `None` if `timeout` has passed first.
    pub fn wait(&self, timeout: Duration) -> Option<Result<&T>> {
        spin(timeout, || self.is_done());
        if !self.is_done() && !timeout.is_zero() {
            let wakers = self.wakers.lock().unwrap_or_else(PoisonError::into_inner);
            drop(
                self.is_set
                    .wait_timeout_while(wakers, timeout, |_| !self.is_done()),
            );
        }
        self.get()
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Result<&T>> {
        let mut wakers = self.wakers.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = self.get();
        if outcome.is_none() {
            wakers.add(waker);
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    fn set(&self, outcome: Result<T, Arc<Error>>) {
        _ = self.outcome.set(outcome);
        let wakers = mem::take(&mut *self.wakers.lock().unwrap_or_else(PoisonError::into_inner));
        self.is_set.notify_all();
        wakers.wake();
    }
}

/// The duty to set a completion. If it is dropped unkept, the endpoint's thread has ended.
pub(in crate::rdma) struct Promise<T>(Arc<Completion<T>>);

impl<T> Promise<T> {
    pub fn new() -> (Self, Arc<Completion<T>>) {
        let completion = Arc::new(Completion {
            outcome: OnceLock::new(),
            wakers: Mutex::default(),
            is_set: Condvar::new(),
        });
        (Self(completion.clone()), completion)
    }

    pub fn keep(self, outcome: Result<T, Arc<Error>>) {
        self.0.set(outcome);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if !self.0.is_done() {
            self.0.set(Err(Error::EndpointClosed.into()));
        }
    }
}

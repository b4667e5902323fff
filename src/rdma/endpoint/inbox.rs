//! The notifications that an endpoint's program has yet to take.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    completion::{SPIN, Wakers, spin},
    contact::Contact,
};
use crate::rdma::{
    error::{Error, Result},
    limits,
};

/// A message, and the connection on which it came.
pub(super) type Delivery = (Arc<Contact>, Vec<u8>);

#[derive(Default)]
struct State {
    queue: VecDeque<Delivery>,
    /// The number and the bytes of the messages that are queued, or have a place reserved.
    count: usize,
    bytes: usize,
    wakers: Wakers,
    last_delivery: Option<Instant>,
    is_closed: bool,
}

impl State {
    fn has_news(&self) -> bool {
        !self.queue.is_empty() || self.is_closed
    }

    fn release(&mut self, message: &[u8]) {
        self.count -= 1;
        self.bytes -= message.len();
    }

    fn take(&mut self) -> Result<Option<Delivery>> {
        match self.queue.pop_front() {
            None if self.is_closed => Err(Error::EndpointClosed),
            taken => Ok(taken.inspect(|(_, message)| self.release(message))),
        }
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
    has_news: Condvar,
}

impl Inbox {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn announce(&self, mut state: MutexGuard<State>) {
        let wakers = mem::take(&mut state.wakers);
        drop(state);
        self.has_news.notify_all();
        wakers.wake();
    }

    /// Keeps a place for a message, unless the inbox is full. So a request whose bytes have moved
    /// always has room for its notification.
    pub fn reserve(self: &Arc<Self>, message: Vec<u8>) -> Option<Reservation> {
        let mut state = self.state();
        if state.count == limits::NOTIFICATIONS
            || state.bytes + message.len() > limits::NOTIFICATION_BYTES
        {
            return None;
        }
        state.count += 1;
        state.bytes += message.len();
        Some(Reservation {
            inbox: self.clone(),
            message: Some(message),
        })
    }

    /// Returns `None` if `timeout` has passed first.
    pub fn next(&self, timeout: Duration) -> Result<Option<Delivery>> {
        let last_delivery = self.state().last_delivery;
        if last_delivery.is_some_and(|at| at.elapsed() < 10 * SPIN) {
            spin(timeout, || self.state().has_news());
        }
        let waited = self
            .has_news
            .wait_timeout_while(self.state(), timeout, |state| !state.has_news());
        waited.unwrap_or_else(PoisonError::into_inner).0.take()
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Result<Delivery>> {
        let mut state = self.state();
        let taken = state.take().transpose();
        if taken.is_none() {
            state.wakers.add(waker);
        }
        taken.map_or(Poll::Pending, Poll::Ready)
    }

    /// What is queued can still be taken.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        self.announce(state);
    }
}

/// A message with its place in the inbox. Dropping it gives the place back.
pub(super) struct Reservation {
    inbox: Arc<Inbox>,
    message: Option<Vec<u8>>,
}

impl Reservation {
    pub fn deliver(mut self, from: &Arc<Contact>) {
        let mut state = self.inbox.state();
        state
            .queue
            .extend(self.message.take().map(|message| (from.clone(), message)));
        state.last_delivery = Some(Instant::now());
        self.inbox.announce(state);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(message) = &self.message {
            self.inbox.state().release(message);
        }
    }
}

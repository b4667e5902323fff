//! Requests for leases that do not block, and the thread that wakes them.
//!
//! A [`Waker`] is user code, so it is cloned, woken and dropped only with the lock released.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    LeasedSlots, Region, Shape, TableGuard, Window,
    lease::Progress,
    lease_plan::Wanted,
    mapping::Attempt,
    queue::{Ahead, GraceEnded, Need, Wakeup},
    sync::{self, earlier},
    table::Table,
};
use crate::{error::Result, process::run_user_code};

/// A request for a lease that is polled. Dropping it gives up its place in the queue. Its region
/// must outlive it, and a thread must be running [`Window::wake_requests`].
pub(crate) struct QueuedLease<K> {
    window: Arc<Window>,
    wanted: Wanted,
    attempt: Attempt,
    /// When the pause after a refusal ends. A poll before then does not ask the driver again.
    paused_until: Instant,
    _kind: PhantomData<K>,
}

impl<K> QueuedLease<K> {
    pub(crate) fn new(
        window: &Arc<Window>,
        region: &Region<K>,
        span: &Range<u64>,
        shape: Shape,
        timeout: Duration,
    ) -> Result<Self> {
        let (wanted, attempt) = (window.wanted(region, span, shape)?, Attempt::new(window, timeout));
        Ok(Self { window: window.clone(), wanted, attempt, paused_until: Instant::now(), _kind: PhantomData })
    }

    /// Has `waker` woken after `time`. The request holds nobody back meanwhile.
    pub(crate) fn wake_after(&mut self, time: Duration, waker: &Waker) {
        let (window, waker) = (self.window.clone(), waker.clone());
        let mut table = window.lock();
        table.queue.join(&mut self.attempt.ticket, Need::Nothing);
        self.set_wakeup(table, waker, Some(Instant::now() + time));
    }

    /// Stores the waker of a request that is in the queue, and releases the lock.
    fn set_wakeup(&self, mut table: TableGuard, waker: Waker, at: Option<Instant>) {
        let waiter = self.attempt.ticket.and_then(|ticket| table.queue.waiters.get_mut(&ticket));
        let wakeup = Wakeup { waker, wanted: self.wanted.clone(), at };
        let _previous = waiter.map(|waiter| waiter.wakeup.replace(wakeup));
        self.window.notify_queue(&table);
        drop(table);
    }

    /// Returns the lease or its error. If it is too early for either, `waker` is woken later.
    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Result<LeasedSlots<K>>> {
        let (window, own_waker) = (self.window.clone(), waker.clone());
        loop {
            let pause = self.paused_until.saturating_duration_since(Instant::now());
            if !pause.is_zero() {
                self.wake_after(pause, waker);
                return Poll::Pending;
            }
            let mut table = window.lock();
            let waiter = self.attempt.ticket.and_then(|ticket| table.queue.waiters.get_mut(&ticket));
            let _previous = waiter.and_then(|waiter| waiter.wakeup.take());
            let (table, progress) = window.advance(table, &self.wanted, &mut self.attempt);
            match progress {
                Progress::Queued(deadline) => {
                    self.set_wakeup(table, own_waker, deadline);
                    return Poll::Pending;
                }
                Progress::Refused(pause) => {
                    drop(table);
                    self.paused_until = Instant::now() + pause;
                }
                Progress::Done(grant) => {
                    drop(table);
                    return Poll::Ready(grant.map(|grant| window.hand_out(&self.wanted, grant)));
                }
            }
        }
    }
}

impl<K> Drop for QueuedLease<K> {
    fn drop(&mut self) {
        if let Some(ticket) = self.attempt.ticket {
            let mut table = self.window.lock();
            let _waiter = table.queue.waiters.remove(&ticket);
            self.window.notify_queue(&table);
            drop(table);
        }
    }
}

impl Table {
    /// Moves the wakers of the requests whose turn or time has come to `due`. Returns when the next
    /// one falls due if nothing changes.
    fn take_due_wakers(&mut self, due: &mut Vec<Waker>, now: Instant) -> Result<Option<Instant>, GraceEnded> {
        // Planning reads the rest of the table, so the waiters are taken out of it meanwhile.
        let mut waiters = std::mem::take(&mut self.queue.waiters);
        let (mut ahead, mut next) = (Ahead::new(&self.budget), None);
        let scanned = waiters.values_mut().try_for_each(|waiter| {
            let mut has_turn = false;
            if let (Need::Lease(user, cost), Some(wakeup)) = (&mut waiter.need, &waiter.wakeup)
                && let Some(room) = ahead.room(&self.budget, *user)
            {
                // Other leases may have come to share its pages, or stopped sharing them.
                *cost =
                    self.plan_lease(&wakeup.wanted, None, self.budget.limits.budget).err().unwrap_or(*cost);
                has_turn = cost.fits(room);
            }
            ahead.add(waiter, &self.budget, now)?;
            match waiter.wakeup.take_if(|wakeup| has_turn || wakeup.at.is_some_and(|at| at <= now)) {
                Some(wakeup) => due.push(wakeup.waker),
                None => {
                    next = earlier(
                        next,
                        waiter.wakeup.as_ref().and_then(|wakeup| earlier(wakeup.at, ahead.changes_at)),
                    )
                }
            }
            Ok(())
        });
        self.queue.waiters = waiters;
        scanned.map(|()| next)
    }
}

impl Window {
    /// Wakes polled requests until `stop`. With none waiting, it sleeps.
    pub(crate) fn wake_requests(&self) {
        let mut table = self.lock();
        while !table.stopping {
            let mut due = Vec::new();
            let next = table.take_due_wakers(&mut due, Instant::now());
            if next.is_err() {
                table.start_lease_epoch();
            }
            if !due.is_empty() {
                drop(table);
                due.into_iter().for_each(|waker| run_user_code(|| waker.wake()));
                table = self.lock();
            } else if let Ok(next) = next {
                table = sync::wait(&self.queue_changed, table, next);
            }
        }
    }
}

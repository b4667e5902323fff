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
    budget::Amount,
    lease::{LeaseAttempt, Progress},
    queue::{Need, Wakeup},
    sync::{self, Deferral, earlier},
};
use crate::{error::Result, process::run_user_code, range};

/// A request for a lease that is polled. Dropping it gives up its place in the queue. Its region
/// must outlive it, and a thread must be running [`wake_requests`].
pub(crate) struct QueuedLease<K> {
    window: Arc<Window>,
    lease: LeaseAttempt,
    /// When the pause after a refusal ends. A poll before then does not ask the driver again.
    paused_until: Instant,
    _kind: PhantomData<K>,
}

impl<K> QueuedLease<K> {
    pub fn new(
        window: &Arc<Window>,
        region: &Region<K>,
        span: &Range<u64>,
        shape: Shape,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            window: window.clone(),
            lease: LeaseAttempt::new(window, region, span, shape, timeout)?,
            paused_until: Instant::now(),
            _kind: PhantomData,
        })
    }

    /// Has `waker` woken after `time`. The request holds nobody back meanwhile.
    pub fn wake_after(&mut self, time: Duration, waker: &Waker) {
        let window = self.window.clone();
        let waker = waker.clone();
        let mut table = window.lock();
        self.lease
            .attempt
            .join_queue(&window, &mut table, Need::Nothing);
        self.set_wakeup(table, waker, Some(Instant::now() + time));
    }

    /// Stores the waker of a request that is in the queue, and releases the lock.
    fn set_wakeup(&self, mut table: TableGuard, waker: Waker, at: Option<Instant>) {
        let plain_cost = Amount::one_slot(range::len(&range::cover(
            &self.lease.wanted.span,
            self.window.page(),
        )));
        let wakeup = Wakeup {
            waker,
            wanted: self.lease.wanted.clone(),
            plain_cost,
            at,
        };
        let next_timer = table.queue.next_timer();
        let _previous = self
            .lease
            .attempt
            .ticket
            .map(|ticket| table.queue.replace_wakeup(ticket, Some(wakeup)));
        if table.queue.next_timer() != next_timer {
            self.window.notify_queue(&table);
        }
        drop(table);
    }

    /// Returns the lease or its error. If it is too early for either, `waker` is woken later.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<LeasedSlots<K>>> {
        let window = self.window.clone();
        let own_waker = waker.clone();
        loop {
            let pause = self.paused_until.saturating_duration_since(Instant::now());
            if !pause.is_zero() {
                self.wake_after(pause, waker);
                return Poll::Pending;
            }
            let _deferral = Deferral::new();
            let mut table = window.lock();
            let _previous = self
                .lease
                .attempt
                .ticket
                .map(|ticket| table.queue.replace_wakeup(ticket, None));
            let (table, progress) = self.lease.advance(&window, table);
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
                    return Poll::Ready(grant.map(|grant| self.lease.hand_out(&window, grant)));
                }
            }
        }
    }
}

impl<K> Drop for QueuedLease<K> {
    fn drop(&mut self) {
        if self.lease.attempt.ticket.is_some() {
            let mut table = self.window.lock();
            let _wakeup = self.lease.attempt.leave_queue(&self.window, &mut table);
            drop(table);
        }
    }
}

/// Wakes polled requests until `stop`. With none waiting, it sleeps.
pub(crate) fn wake_requests(window: &Window) {
    let mut table = window.lock();
    while !table.stopping {
        // A request may be waiting for a shrunken window to grow back.
        let regrow_at = table.budget.regrow_at().filter(|_| !table.queue.is_empty());
        if regrow_at.is_some_and(|at| at <= Instant::now()) {
            table = window.regrow_if_due(table);
            continue;
        }
        // Planning reads the rest of the table, so the queue is taken out of it meanwhile.
        let mut queue = std::mem::take(&mut table.queue);
        let mut due = Vec::new();
        let next = queue.take_due_wakers(
            &table.budget,
            Instant::now(),
            |wanted| wanted.least_cost(&table),
            &mut due,
        );
        table.queue = queue;
        if next.is_err() {
            table.start_lease_epoch();
        }
        if !due.is_empty() {
            drop(table);
            for waker in due {
                run_user_code(|| waker.wake());
            }
            table = window.lock();
        } else if let Ok(next) = next {
            table = sync::wait(&window.queue_changed, table, earlier(next, regrow_at));
        }
    }
}

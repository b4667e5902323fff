//! The progress of one request for slots: its place in the queue, and its answer to the driver's
//! refusals.

use std::time::{Duration, Instant};

use super::{
    TableGuard, Window,
    queue::{Need, Ticket, Wakeup},
    sync::earlier,
    table::Table,
};
use crate::{
    backend::Shortage,
    error::{Error, Limit, Result},
    range::floor,
};

/// How often to ask again when the driver refuses the least that would do and nothing is left to
/// evict. The pauses double from a millisecond, so they add up to two seconds: long enough for
/// another process to give its idle slots back.
const FULL_BAR_RETRIES: u32 = 11;
/// A bound on one request's refusals of any kind, should other threads keep refilling the window.
const MAX_REFUSALS: u32 = 256;

/// The progress of one copy's or one lease's request for slots.
pub(super) struct Attempt {
    started: Instant,
    timeout: Duration,
    /// Its place in the wait queue, once it has had to wait.
    pub ticket: Option<Ticket>,
    /// The largest slot to ask the driver for. Each refusal halves it.
    pub max_slot: u64,
    /// Whether a lease may get nested slots. It shares instead once the driver has refused one.
    pub may_nest: bool,
    refusals: u32,
    full_bar_retries: u32,
    /// Whether it has had to map or wait.
    pub missed: bool,
}

impl Attempt {
    pub fn new(window: &Window, timeout: Duration) -> Self {
        Self {
            started: Instant::now(),
            timeout,
            ticket: None,
            max_slot: window.budget(),
            may_nest: true,
            refusals: 0,
            full_bar_retries: 0,
            missed: false,
        }
    }

    fn expires(&self) -> Option<Instant> {
        self.started.checked_add(self.timeout)
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }

    /// Shrinks the window and the request after a refusal. Returns how long to pause before the
    /// next try, or the error if trying again cannot help.
    pub fn back_off<'a>(
        &mut self,
        window: &'a Window,
        table: TableGuard<'a>,
        refusal: Refusal,
    ) -> (TableGuard<'a>, Result<Duration>) {
        let is_full = refusal.bytes <= refusal.least && refusal.nothing_to_evict;
        self.refusals += 1;
        self.full_bar_retries += u32::from(is_full);
        self.max_slot = floor(refusal.bytes / 2, window.page()).max(refusal.least);
        let table = window.shrink(table, &refusal, self.refusals);
        let is_over =
            is_full && (self.full_bar_retries > FULL_BAR_RETRIES || self.time_left().is_zero());
        if is_over || self.refusals > MAX_REFUSALS {
            let stats = Box::new(table.stats(&window.fast_path));
            let Shortage { limit, cause } = refusal.shortage;
            drop(table);
            let error = Error::BarFull {
                requested: refusal.least,
                cause,
                limit,
                bar1: window.bar1(),
                stats,
            };
            return (window.lock(), Err(error));
        }
        let pause = if is_full {
            Duration::from_millis(1 << (self.full_bar_retries - 1))
        } else {
            Duration::ZERO
        };
        (table, Ok(pause.min(self.time_left())))
    }

    /// For a request that leases block, returns when it must look again if nothing wakes it. It
    /// fails if the request's time is up.
    pub fn next_look(
        &self,
        window: &Window,
        table: &Table,
        requested: u64,
        limit: Limit,
    ) -> Result<Option<Instant>> {
        if self.time_left().is_zero() {
            return Err(Error::Leased {
                requested,
                waited: self.started.elapsed(),
                reason: limit.lease_reason(),
                limit,
                stats: Box::new(table.stats(&window.fast_path)),
            });
        }
        Ok(earlier(self.expires(), table.budget.regrow_at()))
    }

    /// Puts a request in the wait queue, or records what it needs now.
    pub fn join_queue(&mut self, window: &Window, table: &mut Table, need: Need) {
        let expires = self.expires();
        if table.queue.join(&mut self.ticket, need, expires) {
            window.notify_queue(table);
        }
    }

    /// Takes a request out of the wait queue, if it is there. Returns its wake-up, for the caller
    /// to drop outside the lock.
    pub fn leave_queue(&mut self, window: &Window, table: &mut Table) -> Option<Wakeup> {
        let ticket = self.ticket.take()?;
        // If many threads time out together, each must not wake all of the others.
        if !table.queue.has_expired(ticket, Instant::now()) {
            window.notify_queue(table);
        }
        table.queue.leave(ticket)
    }

    /// Counts a request that has its slots as a hit or a miss.
    pub fn count_request(&self, window: &Window, table: &mut Table) {
        if self.missed {
            table.counts.misses += 1;
        } else {
            window.fast_path.count_hit(0);
        }
    }
}

/// A slot that the driver had no room for.
pub(super) struct Refusal {
    pub bytes: u64,
    /// The smallest slot that would serve the request.
    pub least: u64,
    pub shortage: Shortage,
    /// Whether the window had no other slot that it could give up.
    pub nothing_to_evict: bool,
}

impl Refusal {
    pub fn new(table: &Table, bytes: u64, least: u64, shortage: Shortage) -> Self {
        Self {
            bytes,
            least,
            shortage,
            nothing_to_evict: table.evictable.is_empty() && table.in_flight == 0,
        }
    }
}

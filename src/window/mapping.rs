//! Maps and unmaps slots outside the lock, and handles the driver's refusals.
//!
//! Other threads wait for a slot that is being mapped or unmapped as they would for a lock. So
//! whoever calls `map` or `unmap` holds a [`Deferral`](crate::process::Deferral), and the events
//! reach a subscriber only afterwards.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    SlotId, TableGuard, Window,
    queue::{Need, Ticket, Wakeup},
    region::RawRegion,
    space::Claim,
    sync::{atomic::Ordering::Relaxed, earlier},
    table::{ClosedSlot, Table},
};
use crate::{
    backend::{MapError, Shortage},
    error::{Error, Limit, Result},
    process::report,
    range::{self, floor},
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
    pub(super) ticket: Option<Ticket>,
    /// The largest slot to ask the driver for. Each refusal halves it.
    pub(super) max_slot: u64,
    /// Whether a lease may get nested slots. It shares instead once the driver has refused one.
    pub(super) may_nest: bool,
    refusals: u32,
    full_bar_retries: u32,
    /// Whether it has had to map or wait.
    pub(super) missed: bool,
}

impl Attempt {
    pub(super) fn new(window: &Window, timeout: Duration) -> Self {
        let (started, max_slot) = (Instant::now(), window.budget());
        Self {
            started,
            timeout,
            ticket: None,
            max_slot,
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
}

/// A slot that the driver had no room for.
pub(super) struct Refusal {
    pub(super) bytes: u64,
    /// The smallest slot that would serve the request.
    pub(super) least: u64,
    pub(super) shortage: Shortage,
    /// Whether the window had no other slot that it could give up.
    pub(super) nothing_to_evict: bool,
}

impl Refusal {
    pub(super) fn new(table: &Table, bytes: u64, least: u64, shortage: Shortage) -> Self {
        Self {
            bytes,
            least,
            shortage,
            nothing_to_evict: table.evictable.is_empty() && table.in_flight == 0,
        }
    }
}

impl Window {
    /// Maps a reserved slot, with the lock released meanwhile. On failure the reservation is removed.
    pub(super) fn map<'a>(
        &'a self,
        table: TableGuard<'a>,
        region: &RawRegion,
        id: SlotId,
        pages: &Range<u64>,
        ahead: bool,
    ) -> (TableGuard<'a>, Result<(), MapError>) {
        let map = table.regions.get(&region.id).map(|state| state.map.clone());
        let (leased, is_leased) = (
            table.budget.leased_bytes(),
            table.entries.get(&id).is_some_and(|slot| slot.leases > 0),
        );
        let claim = Claim {
            bytes: range::len(pages),
            leased,
            is_leased,
            mapped: table.budget.mapped,
        };
        drop(table);
        let (started, address, bytes, kind) =
            (Instant::now(), pages.start, range::len(pages), region.user);
        let mapped = match map {
            Some(map) => self.config.space.map(claim, || map(pages.clone())),
            None => Err(Error::invalid("buffer", "it is being dropped").into()),
        };
        let took = started.elapsed();
        if mapped.is_ok() {
            self.record_slot_cost(bytes, took);
            report(move || tracing::debug!(address, bytes, ahead, ?kind, "map"));
        }
        let mut table = self.lock();
        let had_no_idle_slot = table.evictable.is_empty();
        let mapped = mapped.map(|slot| {
            table.record_map_time(region, took);
            table.install(&self.fast_path, id, slot, ahead);
        });
        if mapped.is_err() {
            table.remove(id);
        }
        self.slots_changed.notify_all();
        self.start_idle_timer(&table, had_no_idle_slot);
        (table, mapped)
    }

    /// Unmapping a slot costs about what mapping it did.
    fn record_slot_cost(&self, bytes: u64, map_time: Duration) {
        let (cost, known) = (2 * map_time.as_nanos() as u64, self.slot_cost.load(Relaxed));
        if bytes == self.page() {
            self.slot_cost.store(
                if known == 0 {
                    cost
                } else {
                    (3 * known + cost.min(4 * known)) / 4
                },
                Relaxed,
            );
        }
    }

    /// Waits for the copies through closed slots to end, and unmaps the slots with the lock released.
    /// The caller has the lock again before anyone else can take the space.
    pub(super) fn unmap<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        closed: Vec<ClosedSlot>,
    ) -> TableGuard<'a> {
        if closed.is_empty() {
            return table;
        }
        let ids: Vec<_> = closed.iter().map(|closed| closed.id).collect();
        for &id in &ids {
            while self.fast_path.is_guarded(id) {
                table = self.wait_for_slots(table);
            }
        }
        drop(table);
        for ClosedSlot { id, slot } in closed {
            let range = self.fast_path.info(id).range;
            drop(slot);
            report(move || {
                tracing::debug!(address = range.start, bytes = range::len(&range), "evict")
            });
        }
        let mut table = self.lock();
        table.counts.unmaps += ids.len() as u64;
        ids.into_iter().for_each(|id| table.remove(id));
        self.slots_changed.notify_all();
        table
    }

    /// Lowers the limit after the `nth` refusal of one request.
    pub(super) fn shrink<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        refusal: &Refusal,
        nth: u32,
    ) -> TableGuard<'a> {
        table.counts.refusals += 1;
        table.budget.shrink(
            refusal.bytes,
            refusal.bytes <= refusal.least,
            nth,
            Instant::now(),
        );
        // Waiters must now look again when the window is due to grow back.
        self.notify_queue(&table);
        let (refused, limit, cause) = (
            refusal.bytes,
            table.budget.limit,
            refusal.shortage.cause.clone(),
        );
        drop(table);
        report(move || tracing::info!(refused, limit, cause, "shrink"));
        self.lock()
    }

    /// Shrinks the window and the request after a refusal. Returns how long to pause before the next
    /// try, or the error if trying again cannot help.
    pub(super) fn back_off<'a>(
        &'a self,
        table: TableGuard<'a>,
        attempt: &mut Attempt,
        refusal: Refusal,
    ) -> (TableGuard<'a>, Result<Duration>) {
        let is_full = refusal.bytes <= refusal.least && refusal.nothing_to_evict;
        attempt.refusals += 1;
        attempt.full_bar_retries += u32::from(is_full);
        attempt.max_slot = floor(refusal.bytes / 2, self.page()).max(refusal.least);
        let table = self.shrink(table, &refusal, attempt.refusals);
        let is_over = is_full
            && (attempt.full_bar_retries > FULL_BAR_RETRIES || attempt.time_left().is_zero());
        if is_over || attempt.refusals > MAX_REFUSALS {
            let (stats, Shortage { limit, cause }) =
                (Box::new(table.stats(&self.fast_path)), refusal.shortage);
            drop(table);
            let error = Error::BarFull {
                requested: refusal.least,
                cause,
                limit,
                bar1: self.bar1(),
                stats,
            };
            return (self.lock(), Err(error));
        }
        let pause = if is_full {
            Duration::from_millis(1 << (attempt.full_bar_retries - 1))
        } else {
            Duration::ZERO
        };
        (table, Ok(pause.min(attempt.time_left())))
    }

    /// For a request that leases block, returns when it must look again if nothing wakes it. It
    /// fails if the request's time is up.
    pub(super) fn next_look(
        &self,
        table: &Table,
        attempt: &Attempt,
        requested: u64,
        limit: Limit,
    ) -> Result<Option<Instant>> {
        if attempt.time_left().is_zero() {
            let (waited, stats) = (
                attempt.started.elapsed(),
                Box::new(table.stats(&self.fast_path)),
            );
            return Err(Error::Leased {
                requested,
                waited,
                reason: limit.lease_reason(),
                limit,
                stats,
            });
        }
        Ok(earlier(attempt.expires(), table.budget.regrow_at()))
    }

    /// Puts a request in the wait queue, or records what it needs now.
    pub(super) fn join_queue(&self, table: &mut Table, attempt: &mut Attempt, need: Need) {
        let expires = attempt.expires();
        if table.queue.join(&mut attempt.ticket, need, expires) {
            self.notify_queue(table);
        }
    }

    /// Takes a request out of the wait queue, if it is there. Returns its wake-up, for the caller to drop outside
    /// the lock.
    pub(super) fn leave_queue(&self, table: &mut Table, attempt: &mut Attempt) -> Option<Wakeup> {
        let ticket = attempt.ticket.take()?;
        // If many threads time out together, each must not wake all of the others.
        if !table.queue.has_expired(ticket, Instant::now()) {
            self.notify_queue(table);
        }
        table.queue.leave(ticket)
    }

    /// Counts a request that has its slots as a hit or a miss.
    pub(super) fn count_request(&self, table: &mut Table, attempt: &Attempt) {
        if attempt.missed {
            table.counts.misses += 1;
        } else {
            self.fast_path.count_hit(0);
        }
    }

    /// Reads the free space at once, for a caller that cannot wait for the limit to grow back.
    pub(crate) fn regrow_now(&self) {
        let mut table = self.lock();
        table.budget.hasten_regrow(Instant::now());
        drop(self.regrow_if_due(table));
    }

    pub(super) fn regrow_if_due<'a>(&'a self, mut table: TableGuard<'a>) -> TableGuard<'a> {
        if table.budget.regrow_at().is_none() || !table.budget.take_regrow_turn(Instant::now()) {
            return table;
        }
        let demand = table.take_demand();
        drop(table);
        let reading = self.config.space.read(demand);
        report(move || tracing::debug!(limit = reading.map(|reading| reading.now), "regrow"));
        let mut table = self.lock();
        table.budget.regrow(reading);
        self.budget.store(table.budget.limits.budget, Relaxed);
        self.notify_queue(&table);
        table
    }
}

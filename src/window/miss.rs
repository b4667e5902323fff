//! Carries plans out: undoes and makes slots outside the lock, waits, and meets refusals.

use std::{
    ops::Range,
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use super::{
    Window,
    budget::REGROW_AFTER,
    plan::{Purpose, Request, Step},
    region::Region,
    sync::{self, MutexGuard, atomic::Ordering::Relaxed},
    table::{Table, Victim},
};
use crate::{
    backend::MapError,
    error::{Error, Result},
    process::report,
    range::{self, cover, floor},
};

/// How often to ask again when the driver refuses the least that would do and nothing is left to
/// evict. The pauses double from a millisecond, so they add up to two seconds: long enough for
/// another process to give its idle slots back.
pub(super) const LAST_TRIES: u32 = 11;
/// A bound on one request's refusals of any kind, should other threads keep refilling the window.
const MAX_REFUSALS: u32 = 256;

type Guard<'a> = MutexGuard<'a, Table>;

/// One request's clock and refusals.
struct Effort {
    started: Instant,
    timeout: Duration,
    refusals: u32,
    last_tries: u32,
}

impl Effort {
    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }
}

impl Window {
    pub(super) fn request<'a>(
        &self,
        region: &'a Arc<Region>,
        purpose: Purpose,
        need: &Range<u64>,
        span: &Range<u64>,
    ) -> Request<'a> {
        let page = self.page();
        let (need, span) = (cover(need, page), cover(span, page));
        Request { region, purpose, need, span, ceiling: self.budget(), claimed: 0 }
    }

    /// Returns, with the lock held, the cell of a resident slot that serves the request. A request
    /// for a lease has its lease.
    pub(super) fn obtain(&self, mut request: Request, timeout: Duration) -> Result<(Guard<'_>, usize)> {
        let mut effort = Effort { started: Instant::now(), timeout, refusals: 0, last_tries: 0 };
        let mut waited = false;
        let mut table = self.lock();
        loop {
            table = self.regrow_if_due(table);
            match table.plan(&self.cells, &request) {
                Step::Use(cell) => {
                    if request.purpose.leases() {
                        table.add_lease(cell);
                    }
                    if waited {
                        table.counts.misses += 1;
                    } else {
                        self.cells.count_hit(0);
                    }
                    return Ok((table, cell));
                }
                Step::Make(cell, extent) => {
                    let made;
                    (table, made) = self.make(table, &request, cell, &extent);
                    match made {
                        Ok(()) => {
                            table.counts.misses += 1;
                            return Ok((table, cell));
                        }
                        Err(MapError::Failed(error)) => return Err(error),
                        Err(MapError::Full(cause)) => {
                            table =
                                self.back_off(table, &mut request, &mut effort, range::len(&extent), cause)?;
                        }
                    }
                }
                Step::Undo(victims) => table = self.undo(table, victims),
                Step::Wait => table = self.wait(table),
                Step::Blocked(reason) => table = self.wait_for_leases(table, &request, &effort, reason)?,
            }
            waited = true;
        }
    }

    /// Makes a reserved slot, with the lock released meanwhile.
    pub(super) fn make<'a>(
        &'a self,
        mut table: Guard<'a>,
        request: &Request,
        cell: usize,
        extent: &Range<u64>,
    ) -> (Guard<'a>, Result<(), MapError>) {
        if request.purpose.leases() {
            table.add_lease(cell);
        }
        let source = table.tenants.get(&request.region.id).map(|tenant| tenant.source.clone());
        drop(table);
        let (started, bytes, ahead) = (Instant::now(), range::len(extent), request.purpose == Purpose::Ahead);
        let made = match source {
            Some(source) => source.make(extent.clone()),
            None => Err(Error::invalid("buffer", "it is being dropped").into()),
        };
        let took = started.elapsed();
        if made.is_ok() {
            self.note_cost(bytes, took);
            report(
                || tracing::debug!(address = extent.start, bytes, ahead, kind = ?request.region.kind, "map"),
            );
        }
        let mut table = self.lock();
        let had_none = table.queues.is_empty();
        let made = match made {
            Ok(slot) => {
                table.note_making(request.region, took);
                table.install(&self.cells, cell, slot, ahead);
                Ok(())
            }
            Err(refusal) => {
                table.remove(cell);
                Err(refusal)
            }
        };
        self.changed.notify_all();
        self.watch_idle(had_none);
        (table, made)
    }

    /// Undoing a slot costs about what making it did.
    fn note_cost(&self, bytes: u64, making: Duration) {
        let (cost, known) = (2 * making.as_nanos() as u64, self.slot_cost.load(Relaxed));
        if bytes == self.page() {
            self.slot_cost
                .store(if known == 0 { cost } else { (3 * known + cost.min(4 * known)) / 4 }, Relaxed);
        }
    }

    /// Waits for the victims' copies to end, and undoes them with the lock released. The caller
    /// has the lock again before anyone else can take the space.
    pub(super) fn undo<'a>(&'a self, mut table: Guard<'a>, victims: Vec<Victim>) -> Guard<'a> {
        let cells: Vec<_> = victims.iter().map(|victim| victim.cell).collect();
        for &cell in &cells {
            while self.cells.is_held(cell) {
                table = self.wait(table);
            }
        }
        drop(table);
        for Victim { cell, slot } in victims {
            let range = self.cells.place(cell).range;
            drop(slot);
            report(|| tracing::debug!(address = range.start, bytes = range::len(&range), "evict"));
        }
        let mut table = self.lock();
        table.counts.unmaps += cells.len() as u64;
        cells.into_iter().for_each(|cell| table.remove(cell));
        self.changed.notify_all();
        table
    }

    pub(super) fn shrink<'a>(
        &'a self,
        mut table: Guard<'a>,
        refused: u64,
        least: bool,
        nth: u32,
        cause: &str,
    ) -> Guard<'a> {
        table.counts.refusals += 1;
        table.budget.shrink(refused, least, nth, Instant::now());
        let limit = table.budget.limit;
        drop(table);
        report(|| tracing::info!(refused, limit, cause, "shrink"));
        self.lock()
    }

    /// After a refusal: shrinks the window and the request, and gives up when that cannot help.
    fn back_off<'a>(
        &'a self,
        table: Guard<'a>,
        request: &mut Request,
        effort: &mut Effort,
        refused: u64,
        cause: String,
    ) -> Result<Guard<'a>> {
        let requested = range::len(&request.need);
        let hopeless = refused == requested && table.queues.is_empty() && table.in_flight == 0;
        effort.refusals += 1;
        effort.last_tries += u32::from(hopeless);
        request.ceiling = floor(refused / 2, self.page());
        let table = self.shrink(table, refused, refused == requested, effort.refusals, &cause);
        let exhausted = hopeless && (effort.last_tries > LAST_TRIES || effort.time_left().is_zero());
        if exhausted || effort.refusals > MAX_REFUSALS {
            let stats = Box::new(table.stats(&self.cells));
            drop(table);
            return Err(Error::BarFull { requested, cause, bar1: (self.config.bar1)(), stats });
        }
        if !hopeless {
            return Ok(table);
        }
        drop(table);
        sync::sleep(effort.time_left().min(Duration::from_millis(1 << (effort.last_tries - 1))));
        Ok(self.lock())
    }

    fn wait_for_leases<'a>(
        &'a self,
        table: Guard<'a>,
        request: &Request,
        effort: &Effort,
        reason: &'static str,
    ) -> Result<Guard<'a>> {
        let left = effort.time_left();
        if left.is_zero() {
            let wanted = if request.purpose == Purpose::Lease { &request.span } else { &request.need };
            let stats = Box::new(table.stats(&self.cells));
            return Err(Error::Leased {
                requested: range::len(wanted),
                waited: effort.started.elapsed(),
                reason,
                stats,
            });
        }
        let nap = if table.budget.is_shrunk() { left.min(REGROW_AFTER) } else { left };
        Ok(self.changed.wait_timeout(table, nap).unwrap_or_else(PoisonError::into_inner).0)
    }

    pub(super) fn regrow_if_due<'a>(&'a self, mut table: Guard<'a>) -> Guard<'a> {
        if !table.budget.claim_regrow(Instant::now()) {
            return table;
        }
        drop(table);
        let spare = self.config.spare();
        report(|| tracing::debug!(spare, "regrow"));
        let mut table = self.lock();
        table.budget.regrow(spare);
        table
    }
}

//! Work off the copying threads: mapping slots ahead of streams, and giving slots back that are idle,
//! over freed memory, or past this process's share.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Region, TableGuard, Window,
    budget::Amount,
    copy_plan::{Miss, Step},
    mapping::Refusal,
    region::RawRegion,
    sync::{self, Deferral, earlier},
    table::{ReadAhead, Room, Table},
};
use crate::{backend::MapError, process::run_user_code, range};

/// How far ahead of a stream slots are mapped, in slots of the largest size that it may have.
const DEPTH: u64 = 4;
/// How many streams are served at once. Read-ahead is a hint, so the oldest is dropped.
const MAX_STREAMS: usize = 16;
/// How often memory that its owner may free is looked at.
const WATCH_PERIOD: Duration = sync::period(100);

impl Window {
    /// Asks for the slots from `from` onward, of a stream over `span`, to be mapped in the background.
    pub(crate) fn read_ahead<K>(&self, region: &Region<K>, from: u64, span: &Range<u64>) {
        self.request_read_ahead(&region.raw, from, span);
    }

    /// Where the slot that a stream would now get for `at` ends.
    pub(crate) fn stream_slot_end<K>(&self, region: &Region<K>, at: u64) -> u64 {
        self.lock().stream_slot_at(&region.raw, at).end
    }

    /// How many of a stream's slots can be resident together, beside the leases.
    pub(crate) fn stream_slots_that_fit<K>(&self, region: &Region<K>) -> u64 {
        let table = self.lock();
        table.budget.unleased() / table.stream_slot_size(&region.raw)
    }

    pub(super) fn request_read_ahead(&self, region: &Arc<RawRegion>, from: u64, span: &Range<u64>) {
        if from >= span.end || !region.cached {
            return;
        }
        let mut table = self.lock();
        let slot = table
            .budget
            .max_stream_slot(table.evictable.protected_bytes());
        table
            .read_ahead
            .retain(|older| older.region.id != region.id || older.span.start != span.start);
        if table.read_ahead.len() == MAX_STREAMS {
            table.read_ahead.pop_front();
        }
        let wanted = from..span.end.min(from + DEPTH * slot);
        table.read_ahead.push_back(ReadAhead {
            region: region.clone(),
            wanted,
            span: span.clone(),
        });
        drop(table);
        self.background_work.notify_all();
    }

    /// Wakes the thread that gives idle slots back, if it has just got its first slot to watch.
    pub(super) fn start_idle_timer(&self, table: &Table, had_no_idle_slot: bool) {
        let gives_back = self.config.idle_timeout.is_some() || self.config.space.is_shared();
        if had_no_idle_slot && !table.evictable.is_empty() && gives_back {
            self.background_work.notify_all();
        }
    }

    /// Unmaps every slot that has no lease.
    pub(crate) fn trim(&self) {
        let (_deferral, mut table) = (Deferral::new(), self.lock());
        table.read_ahead.clear();
        // Let a slot that is being mapped ahead arrive, but do not chase threads that keep copying.
        let settled = table.counts.maps + table.counts.unmaps + table.in_flight as u64;
        while table.in_flight > 0 && table.counts.maps + table.counts.unmaps < settled {
            table = self.wait_for_slots(table);
        }
        let slots = table.evictable.slots().collect();
        let closed = table.close_all(&self.fast_path, slots);
        drop(self.unmap(table, closed));
    }

    /// Ends `run_background` and `wake_requests`.
    pub(crate) fn stop(&self) {
        self.lock().stopping = true;
        self.background_work.notify_all();
        self.queue_changed.notify_all();
    }

    /// The body of a background thread. Only one of them `sweeps`, which is to give slots back. With
    /// nothing to map, no unleased slot and no memory to watch, it never wakes.
    pub(crate) fn run_background(&self, sweeps: bool) {
        let (deferral, mut table) = (Deferral::new(), self.lock());
        let (mut last_sweep, mut watch_at) = (Instant::now(), Instant::now());
        let is_due = |time: Option<Instant>| time.is_some_and(|at| at <= Instant::now());
        while !table.stopping {
            let has_idle_slot = sweeps && !table.evictable.is_empty();
            // A slot goes after one to two periods without use.
            let timeout = self.config.idle_timeout.filter(|_| has_idle_slot);
            let next_sweep = timeout.and_then(|timeout| last_sweep.checked_add(timeout / 2));
            let next_share = table
                .budget
                .regrow_at()
                .filter(|_| has_idle_slot && self.config.space.is_shared());
            let next_watch = (sweeps && !table.watched.is_empty()).then_some(watch_at);
            table = if deferral.is_due() {
                self.run_deferred(table, &deferral)
            } else if is_due(next_watch) {
                drop(table);
                let started = Instant::now();
                // With very many buffers it looks less often, so that looking takes a hundredth of a CPU.
                let looking = if self.release_freed() {
                    Duration::ZERO
                } else {
                    started.elapsed()
                };
                watch_at = Instant::now() + (100 * looking).clamp(WATCH_PERIOD, 10 * WATCH_PERIOD);
                self.lock()
            } else if !table.read_ahead.is_empty() {
                self.advance_read_ahead(table)
            } else if is_due(next_sweep) {
                last_sweep = Instant::now();
                self.sweep(table)
            } else if is_due(next_share) {
                self.keep_to_share(table)
            } else {
                sync::wait(
                    &self.background_work,
                    table,
                    earlier(next_sweep, earlier(next_share, next_watch)),
                )
            };
        }
    }

    /// Reads this process's share, and evicts down to it. A window whose copies all hit would not otherwise.
    fn keep_to_share<'a>(&'a self, table: TableGuard<'a>) -> TableGuard<'a> {
        let mut table = self.regrow_if_due(table);
        if table.budget.mapped > table.budget.limit
            && let Room::Evict(closed) =
                table.make_room(&self.fast_path, Amount::one_slot(0), &[], true)
        {
            return self.unmap(table, closed);
        }
        table
    }

    fn sweep<'a>(&'a self, mut table: TableGuard<'a>) -> TableGuard<'a> {
        let idle = table
            .evictable
            .slots()
            .filter(|&id| !self.fast_path.take_touched(id))
            .collect();
        let closed = table.close_all(&self.fast_path, idle);
        self.unmap(table, closed)
    }

    /// Advances the oldest read-ahead request by one step. It stays queued while the lock is
    /// released, so that a newer request, `trim` or the region's removal can replace or cancel it.
    fn advance_read_ahead<'a>(&'a self, table: TableGuard<'a>) -> TableGuard<'a> {
        let mut table = self.regrow_if_due(table);
        let Some(mut request) = table.read_ahead.pop_front() else {
            return table;
        };
        let (region, span) = (request.region.clone(), request.span.clone());
        let slot_end = |at: u64| {
            table
                .overlapping(&region, &(at..at + 1))
                .map(|(_, entry)| entry.range.end)
                .max()
        };
        while !request.wanted.is_empty()
            && let Some(end) = slot_end(request.wanted.start)
        {
            request.wanted.start = end;
        }
        if request.wanted.is_empty() {
            return table;
        }
        let at = request.wanted.start;
        let miss = Miss {
            region: &region,
            at,
            span: &span,
            is_read_ahead: true,
            max_slot: self.budget(),
        };
        match table.plan_copy(&self.fast_path, &miss) {
            Step::Unmap(closed) => {
                table.read_ahead.push_front(request);
                self.unmap(table, closed)
            }
            Step::Map(id, pages) => {
                table.read_ahead.push_back(request);
                let (mut table, mapped) = self.map(table, &region, id, &pages, true);
                let Err(error) = mapped else { return table };
                // The stream will meet a lasting failure itself, and report it.
                table
                    .read_ahead
                    .retain(|request| request.region.id != region.id);
                if let MapError::Refused(shortage) = error {
                    let refusal = Refusal::new(&table, range::len(&pages), 0, shortage);
                    return self.shrink(table, &refusal, 1);
                }
                // The error may be a registrar's own, whose drop is user code and so is deferred.
                run_user_code(|| drop(error));
                table
            }
            // Another thread may be about to free the space.
            Step::Wait if table.in_flight > 0 => {
                table.read_ahead.push_back(request);
                self.wait_for_slots(table)
            }
            Step::Use(_) | Step::Wait | Step::Blocked(_) => table,
        }
    }
}

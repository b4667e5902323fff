//! Work off the copying threads: making slots ahead of streams, and giving idle ones back.

use std::{
    ops::Range,
    sync::{Arc, PoisonError},
    time::Instant,
};

use super::{
    Window,
    plan::{Purpose, Step},
    region::Region,
    sync::MutexGuard,
    table::{Ahead, Table},
};
use crate::{backend::MapError, range};

/// How far ahead of a stream slots are made, in slots of the largest size that it may have.
const DEPTH: u64 = 4;
/// How many streams are served at once. Read-ahead is a hint, so the oldest is dropped.
const MAX_STREAMS: usize = 16;

type Guard<'a> = MutexGuard<'a, Table>;

impl Window {
    /// Asks for the slots from `from` onward, of a stream over `span`, to be made in the background.
    pub(crate) fn read_ahead(&self, region: &Arc<Region>, from: u64, span: &Range<u64>) {
        if from >= span.end || !region.cached {
            return;
        }
        let mut table = self.lock();
        let slot = table.budget.stream_slot(table.queues.steady_bytes());
        table.ahead.retain(|older| older.region.id != region.id || older.span.start != span.start);
        if table.ahead.len() == MAX_STREAMS {
            table.ahead.pop_front();
        }
        let wanted = from..span.end.min(from + DEPTH * slot);
        table.ahead.push_back(Ahead { region: region.clone(), wanted, span: span.clone() });
        drop(table);
        self.chores.notify_all();
    }

    /// Starts the idle clock if a slot has just joined an empty queue.
    pub(super) fn watch_idle(&self, had_none: bool) {
        if had_none && self.config.idle_timeout.is_some() {
            self.chores.notify_all();
        }
    }

    /// Undoes every slot that has no lease.
    pub(crate) fn trim(&self) {
        let mut table = self.lock();
        table.ahead.clear();
        // Let a slot that is being made ahead arrive, but do not chase threads that keep copying.
        let settled = table.counts.maps + table.counts.unmaps + table.in_flight as u64;
        while table.in_flight > 0 && table.counts.maps + table.counts.unmaps < settled {
            table = self.wait(table);
        }
        let slots = table.queues.slots().collect();
        let victims = table.condemn_all(&self.cells, slots);
        drop(self.undo(table, victims));
    }

    /// Ends `serve`.
    pub(crate) fn stop(&self) {
        self.lock().stopping = true;
        self.chores.notify_all();
    }

    /// An upkeep thread, of which only one `sweeps` for idle slots. With nothing to make and no
    /// unleased slot to watch, it never wakes.
    pub(crate) fn serve(&self, sweeps: bool) {
        let mut table = self.lock();
        let mut last_sweep = Instant::now();
        while !table.stopping {
            // A slot goes after one to two periods without use.
            let period = self
                .config
                .idle_timeout
                .filter(|_| sweeps && !table.queues.is_empty())
                .map(|timeout| timeout / 2);
            let sweep_in = period.map(|period| period.saturating_sub(last_sweep.elapsed()));
            table = match sweep_in {
                _ if !table.ahead.is_empty() => self.step_ahead(table),
                None => self.chores.wait(table).unwrap_or_else(PoisonError::into_inner),
                Some(left) if left.is_zero() => {
                    last_sweep = Instant::now();
                    self.sweep(table)
                }
                Some(left) => self.chores.wait_timeout(table, left).unwrap_or_else(PoisonError::into_inner).0,
            };
        }
    }

    fn sweep<'a>(&'a self, mut table: Guard<'a>) -> Guard<'a> {
        let idle = table.queues.slots().filter(|&cell| !self.cells.take_touched(cell)).collect();
        let victims = table.condemn_all(&self.cells, idle);
        self.undo(table, victims)
    }

    /// Takes one step for the first wish. It stays queued while the lock is released, so that a
    /// newer wish, `trim` or the region's removal can replace or cancel it.
    fn step_ahead<'a>(&'a self, table: Guard<'a>) -> Guard<'a> {
        let mut table = self.regrow_if_due(table);
        let Some(mut wish) = table.ahead.pop_front() else { return table };
        for (_, entry) in table.overlapping(&wish.region, &wish.wanted.clone()) {
            if entry.range.contains(&wish.wanted.start) {
                wish.wanted.start = entry.range.end;
            }
        }
        if wish.wanted.is_empty() {
            return table;
        }
        let (region, at) = (wish.region.clone(), wish.wanted.start);
        let request = self.request(&region, Purpose::Ahead, &(at..at + 1), &wish.span);
        match table.plan(&self.cells, &request) {
            Step::Undo(victims) => {
                table.ahead.push_front(wish);
                self.undo(table, victims)
            }
            Step::Make(cell, extent) => {
                table.ahead.push_back(wish);
                let (mut table, made) = self.make(table, &request, cell, &extent);
                let Err(refusal) = made else { return table };
                // The stream will meet a lasting failure itself, and report it.
                table.ahead.retain(|wish| wish.region.id != region.id);
                match refusal {
                    MapError::Full(cause) => self.shrink(table, range::len(&extent), false, 1, &cause),
                    MapError::Failed(_) => table,
                }
            }
            // The space may be on its way back, by another thread's hand.
            Step::Wait if table.in_flight > 0 => {
                table.ahead.push_back(wish);
                self.wait(table)
            }
            Step::Use(_) | Step::Wait | Step::Blocked(_) => table,
        }
    }
}

//! The window: one budget, shared by the slots of every buffer on a GPU.
//!
//! It knows a slot only as a [`Slot`](crate::backend::Slot) that a [`Source`] made, so CPU
//! mappings and NIC registrations are the same to it. One mutex guards the [`Table`]. No driver
//! call, user callback or copy runs under it, and a hit does not take it.
//!
//! A slot is in use in two ways. A [`Hold`] lasts for one bounded copy, so an evictor may close a
//! held slot and wait for it. A [`Claim`] lasts as long as the user likes, so nobody waits for one
//! without a deadline. A thread that has a `Hold` must not call anything here but `hit`.
#![forbid(unsafe_code)]

mod background;
mod budget;
mod eviction;
mod fast_path;
mod lease;
mod miss;
#[cfg(all(test, gdr_loom))]
mod model;
mod plan;
mod region;
mod sync;
mod table;

use std::{
    ops::Range,
    sync::{Arc, PoisonError},
    time::Duration,
};

use self::{
    budget::Budget,
    fast_path::FastPath,
    plan::Purpose,
    sync::{
        Condvar, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    table::{Table, Tenant},
};
pub(crate) use self::{
    budget::QUICK_SLOT,
    fast_path::Place,
    lease::Claim,
    region::{Kind, Layout, Region},
};
use crate::{
    backend::Source,
    error::Result,
    range,
    stats::{Bar1, Stats},
};

/// How a window is set up.
pub(crate) struct Config {
    /// A power of two.
    pub(crate) page: u64,
    /// A multiple of `page`, and not zero.
    pub(crate) budget: u64,
    /// From 1 to 65,535.
    pub(crate) max_slots: usize,
    /// How long an unleased slot may go unused.
    pub(crate) idle_timeout: Option<Duration>,
    /// Whether growing back must leave others their headroom.
    pub(crate) keep_headroom: bool,
    /// Reads the aperture's present state.
    pub(crate) bar1: Box<dyn Fn() -> Option<Bar1> + Send + Sync>,
}

impl Config {
    /// How much more the driver could give now, if it tells.
    fn spare(&self) -> Option<u64> {
        (self.bar1)().map(|bar1| if self.keep_headroom { bar1.spare() } else { bar1.pinnable })
    }
}

pub(crate) struct Window {
    config: Config,
    cells: FastPath,
    table: Mutex<Table>,
    /// Signals that a slot was made or undone, or that a lease or a hold on a closed slot ended.
    changed: Condvar,
    /// Wakes the upkeep threads.
    chores: Condvar,
    /// What making and undoing a one-page slot has cost lately, in nanoseconds.
    slot_cost: AtomicU64,
}

/// Keeps a slot resident for one copy.
pub(crate) struct SlotGuard<'a> {
    window: &'a Window,
    cell: usize,
    shard: usize,
    place: Place,
}

impl SlotGuard<'_> {
    #[inline]
    pub(crate) fn place(&self) -> &Place {
        &self.place
    }
}

impl Drop for SlotGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.window.cells.leave(self.cell, self.shard) {
            // Taking the lock ensures that the evictor has either not looked yet or is asleep.
            drop(self.window.lock());
            self.window.changed.notify_all();
        }
    }
}

impl Window {
    pub(crate) fn new(config: Config) -> Self {
        let mut budget = Budget::new(config.budget, config.page, config.max_slots);
        budget.regrow(config.spare());
        let cells = config.max_slots.min((config.budget / config.page) as usize);
        Self {
            cells: FastPath::new(cells),
            table: Mutex::new(Table::new(budget, cells)),
            changed: Condvar::new(),
            chores: Condvar::new(),
            slot_cost: AtomicU64::new(0),
            config,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, table: MutexGuard<'a, Table>) -> MutexGuard<'a, Table> {
        self.changed.wait(table).unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn page(&self) -> u64 {
        self.config.page
    }

    pub(crate) fn budget(&self) -> u64 {
        self.config.budget
    }

    pub(crate) fn stats(&self) -> Stats {
        self.lock().stats(&self.cells)
    }

    /// What making and undoing a one-page slot has cost lately. Zero until one has been made.
    pub(crate) fn slot_cost(&self) -> Duration {
        Duration::from_nanos(self.slot_cost.load(Relaxed))
    }

    /// How many one-page slots can be resident together, or `None` if every region fits.
    pub(crate) fn capacity(&self) -> Option<u64> {
        let table = self.lock();
        let slots = (table.budget.limit / self.page()).min(self.config.max_slots as u64);
        (!table.budget.is_roomy()).then_some(slots)
    }

    pub(crate) fn add_region(&self, layout: Layout, source: Arc<dyn Source>) -> Arc<Region> {
        let mut table = self.lock();
        table.last_region += 1;
        let region = Region::new(table.last_region, layout, self.page());
        table.budget.demand += range::len(&region.range);
        table.tenants.insert(region.id, Tenant { source, front: 0..0, making: Duration::ZERO });
        Arc::new(region)
    }

    /// Undoes every slot of a region that has no lease left, and then drops its source.
    pub(crate) fn remove_region(&self, region: &Region) {
        let mut table = self.lock();
        let Some(tenant) = table.tenants.remove(&region.id) else { return };
        table.budget.demand -= range::len(&region.range);
        table.ahead.retain(|ahead| ahead.region.id != region.id);
        loop {
            let unleased = table.overlapping(region, &region.range).filter(|(_, entry)| entry.leases == 0);
            let slots: Vec<_> = unleased.map(|(cell, _)| cell).collect();
            if slots.is_empty() {
                break;
            }
            let victims = table.condemn_all(&self.cells, slots);
            table = if victims.is_empty() { self.wait(table) } else { self.undo(table, victims) };
        }
        drop(table);
        drop(tenant);
    }

    #[inline]
    fn enter(&self, region: &Region, cell: usize) -> (SlotGuard<'_>, bool) {
        let shard = sync::shard();
        let open = self.cells.enter(cell, shard, region.id);
        (SlotGuard { window: self, cell, shard, place: self.cells.place(cell) }, open)
    }

    /// Holds the slot with `at` if it is resident, without counting that as a use.
    #[inline]
    pub(crate) fn peek(&self, region: &Region, at: u64) -> Option<SlotGuard<'_>> {
        let (hold, open) = self.enter(region, region.lookup(at)?);
        (open && hold.place.range.contains(&at)).then_some(hold)
    }

    /// Holds the slot with `at`, for a transfer over `span`, if it is resident. Takes no lock.
    #[inline]
    pub(crate) fn hit(&self, region: &Region, at: u64, span: &Range<u64>) -> Option<SlotGuard<'_>> {
        let hold = self.peek(region, at)?;
        self.cells.count_hit(hold.shard);
        self.note_use(hold.cell, &hold.place, at, span);
        Some(hold)
    }

    #[inline]
    fn note_use(&self, cell: usize, place: &Place, at: u64, span: &Range<u64>) {
        let visit = range::intersect(span, &place.range);
        let counts = at == visit.start && range::len(span) <= self.config.budget / 2;
        self.cells.note_use(cell, counts.then_some(visit));
    }

    /// Holds the slot with `at`, making it if need be. Waits for leases or space up to `timeout`.
    #[inline]
    pub(crate) fn hold(
        &self,
        region: &Arc<Region>,
        at: u64,
        span: &Range<u64>,
        timeout: Duration,
    ) -> Result<SlotGuard<'_>> {
        if let Some(hold) = self.hit(region, at, span) {
            return Ok(hold);
        }
        let request = self.request(region, Purpose::Copy, &(at..at + 1), span);
        // Slots are closed only under the lock, so this one is open.
        let (table, cell) = self.obtain(request, timeout)?;
        let (hold, _) = self.enter(region, cell);
        drop(table);
        self.note_use(cell, &hold.place, at, span);
        Ok(hold)
    }

    /// Holds any resident slot of a region. `None` means that every slot which the region had at
    /// the call has been undone.
    pub(crate) fn hold_any(&self, region: &Region) -> Option<SlotGuard<'_>> {
        let mut table = self.lock();
        loop {
            table.overlapping(region, &region.range).next()?;
            let resident = table.overlapping(region, &region.range).find(|(_, entry)| entry.is_resident());
            match resident.map(|(cell, _)| cell) {
                Some(cell) => return Some(self.enter(region, cell).0),
                None => table = self.wait(table),
            }
        }
    }
}

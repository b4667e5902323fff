//! The window: one budget, shared by the slots of every buffer on a GPU.
//!
//! It knows a slot only as a [`Slot`](crate::backend::Slot) that a [`Source`] has mapped, so CPU
//! mappings and NIC registrations are managed alike. One mutex guards the [`Table`]. No driver call,
//! user code or copy runs under it, and a copy that finds its slot resident does not take it.
//!
//! A slot can be in use in two ways. A [`SlotGuard`] lasts for one bounded copy, so an evictor may
//! close a guarded slot and wait for the copy. A [`LeasedSlots`] lasts as long as the user likes, so
//! whoever waits for one does so in a fair queue and with a deadline.
#![forbid(unsafe_code)]

mod accounting;
mod background;
mod budget;
mod copy_plan;
mod eviction;
mod fast_path;
mod guard;
mod lease;
mod lease_plan;
mod mapping;
#[cfg(all(test, gdr_loom))]
mod model;
mod queue;
mod region;
mod space;
mod sync;
mod table;
mod waking;
mod watch;

use std::{
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use self::{
    budget::Budget,
    fast_path::FastPath,
    space::Demand,
    sync::{
        Condvar, Deferral, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    table::{RegionState, Table},
};
pub(crate) use self::{
    budget::{Limits, MIN_STREAM_SLOT},
    fast_path::SlotInfo,
    guard::{FlushSlot, SlotGuard},
    lease::LeasedSlots,
    lease_plan::Shape,
    region::{Layout, Region},
    space::{Peers, Space},
    waking::QueuedLease,
    watch::FindFreed,
};
use crate::{
    backend::{Kind, Source},
    error::{Error, Result},
    range,
    stats::{Bar1, Stats},
};

/// The index of a slot in the table and in the fast path. It is reused once the slot is unmapped.
type SlotId = usize;

type TableGuard<'a> = MutexGuard<'a, Table>;

/// How a window is set up.
pub(crate) struct Config {
    pub(crate) limits: Limits,
    /// How long an unleased slot may go unused.
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) space: Space,
}

pub(crate) struct Window {
    config: Config,
    /// A copy of the table's budget, for reading without the lock.
    budget: std::sync::atomic::AtomicU64,
    fast_path: FastPath,
    table: Mutex<Table>,
    /// Signals that a slot was mapped or unmapped, or that a copy through a closed slot has ended.
    slots_changed: Condvar,
    /// Signals that a request in the wait queue may be able to proceed.
    queue_changed: Condvar,
    /// Wakes the background threads.
    background_work: Condvar,
    /// What mapping and unmapping a one-page slot has cost lately, in nanoseconds.
    slot_cost: AtomicU64,
}

impl Window {
    pub(crate) fn new(config: Config) -> Self {
        let mut budget = Budget::new(config.limits, config.space.is_shared());
        budget.regrow(config.space.read(Demand {
            max_budget: config.limits.max_budget,
            ..Demand::default()
        }));
        Self {
            budget: budget.limits.budget.into(),
            fast_path: FastPath::new(budget.slot_ids()),
            table: Mutex::new(Table::new(budget)),
            slots_changed: Condvar::new(),
            queue_changed: Condvar::new(),
            background_work: Condvar::new(),
            slot_cost: AtomicU64::new(0),
            config,
        }
    }

    fn lock(&self) -> TableGuard<'_> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for another thread's driver call or copy, which always ends.
    fn wait_for_slots<'a>(&self, table: TableGuard<'a>) -> TableGuard<'a> {
        sync::wait(&self.slots_changed, table, None)
    }

    /// Runs the user code that this thread has deferred, with the lock released.
    fn run_deferred<'a>(&'a self, table: TableGuard<'a>, deferral: &Deferral) -> TableGuard<'a> {
        drop(table);
        deferral.run_due();
        self.lock()
    }

    /// Waits until a queued request should look again. That may take long, so deferred code runs first.
    fn wait_in_queue<'a>(
        &'a self,
        table: TableGuard<'a>,
        deadline: Option<Instant>,
        deferral: &Deferral,
    ) -> TableGuard<'a> {
        if deferral.is_due() {
            return self.run_deferred(table, deferral);
        }
        sync::wait(&self.queue_changed, table, deadline)
    }

    fn notify_queue(&self, table: &Table) {
        if !table.queue.is_empty() {
            self.queue_changed.notify_all();
        }
    }

    #[inline]
    pub(crate) fn page(&self) -> u64 {
        self.config.limits.page
    }

    #[inline]
    pub(crate) fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    /// Keeps the budget at or below `bytes`, which are whole pages.
    pub(crate) fn lower_budget(&self, bytes: u64) -> Result<()> {
        if bytes < self.budget() {
            self.trim();
        }
        let mut table = self.lock();
        let is_in_use = table.budget.leased_bytes() > 0
            || !table.queue.is_empty()
            || table.budget.mapped > bytes;
        if bytes < table.budget.limits.budget && is_in_use {
            let count = table.entries.len().max(1);
            return Err(Error::InUse {
                operation: "lower the budget",
                count,
                users: "slots of leases or copies",
            });
        }
        table.budget.cap(bytes);
        self.budget.store(table.budget.limits.budget, Relaxed);
        Ok(())
    }

    /// The aperture now, if the driver tells.
    pub(crate) fn bar1(&self) -> Option<Bar1> {
        let mapped = self.lock().budget.mapped;
        self.config.space.bar1(mapped)
    }

    /// Whether other windows hold space that they would give up for a lease.
    pub(crate) fn others_can_give_way(&self) -> bool {
        self.config.space.others_can_give_way()
    }

    pub(crate) fn stats(&self) -> Stats {
        self.lock().stats(&self.fast_path)
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn leased_by_nics(&self) -> u64 {
        self.lock().budget.leased[crate::backend::User::Nic].bytes
    }

    /// What mapping and unmapping a one-page slot has cost lately. Zero until one has been mapped.
    pub(crate) fn slot_cost(&self) -> Duration {
        Duration::from_nanos(self.slot_cost.load(Relaxed))
    }

    /// How many one-page slots can be resident together, or `None` if every region fits.
    pub(crate) fn capacity(&self) -> Option<u64> {
        let table = self.regrow_if_due(self.lock());
        // A share grows only once it is in use.
        let bytes = if self.config.space.is_shared() {
            self.budget()
        } else {
            table.budget.limit
        };
        let slots = (bytes / self.page()).min(self.config.limits.max_slots);
        (!table.budget.everything_fits()).then_some(slots)
    }

    pub(crate) fn add_region<K: Kind>(
        &self,
        layout: Layout,
        source: Arc<dyn Source<K>>,
    ) -> Region<K> {
        let mut table = self.lock();
        table.last_region += 1;
        let region = Region::new(table.last_region, layout, &*source, self.page());
        table.budget.region_bytes += range::len(&region.raw.range);
        table.regions.insert(
            region.raw.id,
            RegionState::new(Arc::new(move |pages| source.map(pages))),
        );
        region
    }

    /// Unmaps every slot of a region, and then drops its source. No lease or request may be left.
    pub(crate) fn remove_region<K>(&self, region: &Region<K>) {
        let (region, _deferral, mut table) = (&*region.raw, Deferral::new(), self.lock());
        table
            .read_ahead
            .retain(|request| request.region.id != region.id);
        loop {
            let slots = table
                .overlapping(region, &region.range)
                .filter(|(_, entry)| entry.leases == 0);
            let slots: Vec<_> = slots.map(|(id, _)| id).collect();
            if slots.is_empty() {
                break;
            }
            let closed = table.close_all(&self.fast_path, slots);
            table = if closed.is_empty() {
                self.wait_for_slots(table)
            } else {
                self.unmap(table, closed)
            };
        }
        let (removed, watch) = (
            table.regions.remove(&region.id),
            table.watched.remove(&region.id),
        );
        if removed.is_some() {
            table.budget.region_bytes -= range::len(&region.range);
        }
        // The source may own a registrar, whose drop is user code.
        drop(table);
        if let Some(watch) = watch {
            watch.end();
        }
        drop(removed);
    }
}

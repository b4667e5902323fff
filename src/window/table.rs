//! The slot table: everything that the window's lock guards.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use super::{
    budget::{Budget, slot_worth},
    eviction::Queues,
    fast_path::{FastPath, Place},
    region::{Kind, Region},
};
use crate::{
    backend::{Slot, Source},
    range,
    stats::Stats,
};

/// A slot, in any phase of its life.
pub(super) struct Entry {
    pub(super) region: Arc<Region>,
    pub(super) range: Range<u64>,
    pub(super) leases: u64,
    /// `None` while a thread is making or undoing it outside the lock.
    slot: Option<Box<dyn Slot>>,
}

impl Entry {
    pub(super) fn is_resident(&self) -> bool {
        self.slot.is_some()
    }
}

/// A slot that is closed to new users. It counts against the budget until it is removed.
pub(super) struct Victim {
    pub(super) cell: usize,
    pub(super) slot: Box<dyn Slot>,
}

/// An open region.
pub(super) struct Tenant {
    pub(super) source: Arc<dyn Source>,
    /// The last slot made, by which a run of small accesses is seen to be sequential.
    pub(super) front: Range<u64>,
    /// How long its slots take to make. It follows a fall at once, and a rise by doubling.
    pub(super) making: Duration,
}

/// A wish that `wanted` become resident in the background, for a stream over `span`.
pub(super) struct Ahead {
    pub(super) region: Arc<Region>,
    pub(super) wanted: Range<u64>,
    pub(super) span: Range<u64>,
}

pub(super) struct Table {
    pub(super) budget: Budget,
    pub(super) queues: Queues,
    pub(super) tenants: HashMap<u64, Tenant>,
    /// Slots being made or undone.
    pub(super) in_flight: usize,
    /// The event counters. The other figures are filled in when they are asked for.
    pub(super) counts: Stats,
    pub(super) ahead: VecDeque<Ahead>,
    pub(super) stopping: bool,
    pub(super) last_region: u64,
    entries: BTreeMap<usize, Entry>,
    /// From a region and a slot's start to its cell.
    index: BTreeMap<(u64, u64), usize>,
    free_cells: Vec<usize>,
}

impl Table {
    pub(super) fn new(budget: Budget, cells: usize) -> Self {
        Self {
            budget,
            queues: Queues::new(cells),
            tenants: HashMap::new(),
            in_flight: 0,
            counts: Stats::default(),
            ahead: VecDeque::new(),
            stopping: false,
            last_region: 0,
            entries: BTreeMap::new(),
            index: BTreeMap::new(),
            free_cells: (0..cells).rev().collect(),
        }
    }

    pub(super) fn stats(&self, cells: &FastPath) -> Stats {
        Stats {
            budget: self.budget.bytes,
            limit: self.budget.limit,
            mapped: self.budget.held,
            leased: self.budget.leased(),
            slots: self.entries.len() as u64,
            hits: cells.hits(),
            ..self.counts
        }
    }

    /// The size of the slots of a stream over `region`.
    pub(super) fn stream_slot(&self, region: &Region) -> u64 {
        let most = self.budget.stream_slot(self.queues.steady_bytes());
        let tenant = self.tenants.get(&region.id).filter(|_| region.kind == Kind::Cpu);
        tenant.map_or(most, |tenant| most.min(slot_worth(tenant.making).max(self.budget.grain())))
    }

    pub(super) fn note_making(&mut self, region: &Region, took: Duration) {
        if let Some(tenant) = self.tenants.get_mut(&region.id) {
            tenant.making = if tenant.making.is_zero() { took } else { took.min(2 * tenant.making) };
        }
    }

    pub(super) fn has_free_cell(&self) -> bool {
        !self.free_cells.is_empty()
    }

    fn slots(&self, region: &Region, starts: Range<u64>) -> impl DoubleEndedIterator<Item = (usize, &Entry)> {
        let keys = (region.id, starts.start)..(region.id, starts.end);
        self.index.range(keys).filter_map(|(_, cell)| Some((*cell, self.entries.get(cell)?)))
    }

    /// The region's slots that touch `range`, in order.
    pub(super) fn overlapping(
        &self,
        region: &Region,
        range: &Range<u64>,
    ) -> impl Iterator<Item = (usize, &Entry)> {
        let before = self.slots(region, 0..range.start).next_back();
        before
            .filter(|(_, entry)| entry.range.end > range.start)
            .into_iter()
            .chain(self.slots(region, range.clone()))
    }

    /// The range around `at`, which no slot holds, that a new slot may take.
    pub(super) fn gap(&self, region: &Region, at: u64) -> Range<u64> {
        let start = self.slots(region, 0..at).next_back().map_or(0, |(_, entry)| entry.range.end);
        let end = self.slots(region, at..u64::MAX).next().map_or(u64::MAX, |(_, entry)| entry.range.start);
        range::intersect(&(start..end), &region.segment(at))
    }

    /// Sets a cell and budget aside for a slot that the caller will now make.
    pub(super) fn reserve(&mut self, region: &Arc<Region>, range: Range<u64>) -> Option<usize> {
        let cell = self.free_cells.pop()?;
        self.budget.held += range::len(&range);
        self.in_flight += 1;
        self.index.insert((region.id, range.start), cell);
        self.entries.insert(cell, Entry { region: region.clone(), range, leases: 0, slot: None });
        Some(cell)
    }

    /// Makes a reserved slot resident.
    pub(super) fn install(&mut self, cells: &FastPath, cell: usize, slot: Box<dyn Slot>, ahead: bool) {
        let Some(entry) = self.entries.get_mut(&cell) else { return };
        cells.open(
            cell,
            entry.region.id,
            &Place { range: entry.range.clone(), translation: slot.translation() },
            ahead,
        );
        entry.region.record(&entry.range, Some(cell));
        entry.slot = Some(slot);
        if entry.leases == 0 {
            self.queues.push(cell, range::len(&entry.range));
        }
        if let Some(tenant) = self.tenants.get_mut(&entry.region.id) {
            tenant.front = entry.range.clone();
        }
        self.in_flight -= 1;
        self.counts.maps += 1;
        self.counts.maps_ahead += u64::from(ahead);
        self.counts.peak_mapped = self.counts.peak_mapped.max(self.budget.held);
    }

    /// Closes a slot, if it is resident and has no lease.
    pub(super) fn condemn(&mut self, cells: &FastPath, cell: usize) -> Option<Victim> {
        let entry = self.entries.get_mut(&cell).filter(|entry| entry.leases == 0)?;
        let slot = entry.slot.take()?;
        entry.region.record(&entry.range, None);
        cells.close(cell);
        self.queues.remove(cell);
        self.in_flight += 1;
        Some(Victim { cell, slot })
    }

    pub(super) fn condemn_all(&mut self, cells: &FastPath, which: Vec<usize>) -> Vec<Victim> {
        which.into_iter().filter_map(|cell| self.condemn(cells, cell)).collect()
    }

    /// Returns the cell and budget of a slot that was undone, or could not be made.
    pub(super) fn remove(&mut self, cell: usize) {
        let Some(entry) = self.entries.remove(&cell) else { return };
        if entry.leases > 0 {
            self.budget.refund_lease(entry.region.kind, range::len(&entry.range));
        }
        self.index.remove(&(entry.region.id, entry.range.start));
        self.budget.held -= range::len(&entry.range);
        self.in_flight -= 1;
        self.free_cells.push(cell);
    }

    pub(super) fn add_lease(&mut self, cell: usize) {
        let Some(entry) = self.entries.get_mut(&cell) else { return };
        entry.leases += 1;
        if entry.leases == 1 {
            self.queues.remove(cell);
            self.budget.charge_lease(entry.region.kind, range::len(&entry.range));
        }
    }

    /// Drops a lease. Returns the slot if its region wants it undone at once.
    pub(super) fn drop_lease(&mut self, cells: &FastPath, cell: usize) -> Option<Victim> {
        let entry = self.entries.get_mut(&cell)?;
        entry.leases -= 1;
        if entry.leases > 0 {
            return None;
        }
        self.budget.refund_lease(entry.region.kind, range::len(&entry.range));
        if !entry.region.cached {
            return self.condemn(cells, cell);
        }
        cells.note_use(cell, None);
        self.queues.push(cell, range::len(&entry.range));
        None
    }
}

//! Counts the leases on each slot, and charges leased slots to the budget.
//!
//! A *nested* slot lets a small lease outlive a larger one without keeping the larger one's slot.
//! While a larger leased slot covers it, it is charged to an allowance of its own. So a lease inside
//! another takes nothing from the leases' share.

use super::{
    SlotId,
    budget::{Amount, Budget},
    fast_path::FastPath,
    table::{ClosedSlot, Entry, Table},
};
use crate::range::{self, contains};

impl Entry {
    /// Adds the slot to the budget's totals of leased slots, if it has a lease.
    fn charge(&self, budget: &mut Budget) {
        self.each_total(budget, |total| *total += self.size());
    }

    /// Undoes `charge`.
    pub(super) fn uncharge(&self, budget: &mut Budget) {
        self.each_total(budget, |total| *total -= self.size());
    }

    fn each_total(&self, budget: &mut Budget, update: impl Fn(&mut Amount)) {
        if self.is_nested {
            return update(&mut budget.nested);
        }
        if self.leases > 0 {
            update(&mut budget.leased[self.region.user]);
        }
        if self.long_leases > 0 {
            update(&mut budget.long_leased[self.region.user]);
        }
    }
}

impl Table {
    /// Changes a slot's leases, and keeps the budget's totals true.
    fn recount(&mut self, id: SlotId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.uncharge(&mut self.budget);
            change(entry);
            entry.charge(&mut self.budget);
        }
    }

    /// Whether a larger slot that is charged to the leases' share holds all of this one.
    pub(super) fn is_covered(&self, entry: &Entry) -> bool {
        self.overlapping(&entry.region, &entry.range)
            .any(|(_, other)| {
                let is_larger = other.range != entry.range && contains(&other.range, &entry.range);
                is_larger && other.leases > 0 && !other.is_nested
            })
    }

    pub(super) fn add_lease(&mut self, id: SlotId, is_nested: bool) {
        self.evictable.remove(id);
        self.recount(id, |entry| {
            entry.leases += 1;
            entry.is_nested |= is_nested;
        });
    }

    /// Drops a lease that was taken in `epoch`. Returns the slot if it is to be unmapped at once.
    pub(super) fn drop_lease(
        &mut self,
        fast_path: &FastPath,
        id: SlotId,
        epoch: u64,
    ) -> Option<ClosedSlot> {
        let is_long_lived = epoch < self.lease_epoch;
        self.recount(id, |entry| {
            entry.leases -= 1;
            entry.long_leases -= u64::from(is_long_lived);
            entry.is_nested &= entry.leases > 0;
        });
        let entry = self.entries.get(&id).filter(|entry| entry.leases == 0)?;
        let (bytes, is_cached) = (range::len(&entry.range), entry.region.cached);
        if self.budget.nested.slots > 0 {
            let inside = self.overlapping(&entry.region, &entry.range);
            let uncovered = inside.filter(|(_, inner)| inner.is_nested && !self.is_covered(inner));
            for inner in uncovered.map(|(inner, _)| inner).collect::<Vec<_>>() {
                self.recount(inner, |entry| entry.is_nested = false);
            }
        }
        if !is_cached {
            return self.close(fast_path, id);
        }
        fast_path.record_use(id, None);
        self.evictable.push(id, bytes);
        None
    }

    /// Counts every lease that is alive now as long-lived.
    pub(super) fn start_lease_epoch(&mut self) {
        self.lease_epoch += 1;
        self.budget.long_leased = self.budget.leased;
        self.entries
            .values_mut()
            .for_each(|entry| entry.long_leases = entry.leases);
        self.queue.double_grace();
    }
}

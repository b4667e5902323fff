//! Decides the next step towards a resident slot for a copy. It runs under the lock, and calls no
//! driver. A copy's slot never overlaps another.

use std::{ops::Range, sync::Arc};

use super::{
    SlotId,
    budget::Amount,
    fast_path::FastPath,
    region::RawRegion,
    table::{ClosedSlot, Room, Table},
};
use crate::{
    error::Limit,
    range::{self, cover, floor, intersect},
};

/// A page that is to become resident.
pub(super) struct Miss<'a> {
    pub region: &'a Arc<RawRegion>,
    /// A device address in that page.
    pub at: u64,
    /// The whole copy, which a new slot covers as far as it can.
    pub span: &'a Range<u64>,
    /// Read-ahead takes nothing that is in use.
    pub is_read_ahead: bool,
    pub max_slot: u64,
}

impl Miss<'_> {
    pub fn plan(&self, table: &mut Table, fast_path: &FastPath) -> Step {
        let page = table.budget.limits.page;
        let at = floor(self.at, page);
        if let Some(id) = self.region.lookup(at) {
            return Step::Use(id);
        }
        if table.urgent_leases > 0
            || table
                .overlapping(self.region, &(at..at + 1))
                .next()
                .is_some()
        {
            return Step::Wait;
        }
        let trim = |slot: Range<u64>, most: u64| {
            if range::len(&slot) <= most {
                slot
            } else {
                at..slot.end.min(at + most.max(page))
            }
        };
        let mut slot = trim(self.preferred_slot(table, at), self.max_slot);
        match table.make_room(
            fast_path,
            Amount::one_slot(range::len(&slot)),
            &[],
            !self.is_read_ahead,
        ) {
            Room::Enough => {}
            Room::Evict(closed) => return Step::Unmap(closed),
            Room::Lacking if table.in_flight > 0 || self.is_read_ahead => return Step::Wait,
            // Only leased slots are left. Take what the limit leaves, or else one page.
            Room::Lacking => {
                slot = trim(slot, table.budget.limit.saturating_sub(table.budget.mapped))
            }
        }
        match table.reserve(self.region, slot.clone(), Vec::new()) {
            Some(id) => Step::Map(id, slot),
            None => Step::Blocked(
                table
                    .budget
                    .limit_on_copy(&table.budget.leased)
                    .unwrap_or(Limit::Budget),
            ),
        }
    }

    /// Returns the slot that would serve best around the page at `at`, between its neighbours.
    fn preferred_slot(&self, table: &Table, at: u64) -> Range<u64> {
        let grid = table.scan_slot_at(self.region, at);
        if self.is_read_ahead {
            let rest = at..cover(self.span, table.budget.limits.page).end;
            return table.clip(self.region, at, &intersect(&grid, &rest));
        }
        let mut wanted = intersect(&grid, &cover(self.span, table.budget.min_copy_slot()));
        // Small accesses that run off the end of the last slot get one twice as long.
        let last = table
            .regions
            .get(&self.region.id)
            .map(|state| &state.last_mapped);
        if let Some(last) = last.filter(|last| last.end == at) {
            wanted.end = wanted
                .end
                .max(at + range::len(&grid).min(2 * range::len(last)));
        }
        table.clip(self.region, at, &wanted)
    }
}

pub(super) enum Step {
    /// This resident slot serves.
    Use(SlotId),
    /// This slot is reserved, and the caller must map it.
    Map(SlotId, Range<u64>),
    /// Unmap these slots and ask again.
    Unmap(Vec<ClosedSlot>),
    /// Another thread is mapping or unmapping a slot that matters.
    Wait,
    /// Only a dropped lease can help.
    Blocked(Limit),
}

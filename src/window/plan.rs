//! Decides the next step towards having an address resident. Runs under the lock; calls no driver.

use std::{ops::Range, sync::Arc};

use super::{
    fast_path::FastPath,
    region::Region,
    table::{Entry, Table, Victim},
};
use crate::range::{self, cover, floor, intersect};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A copy, which holds the slot briefly.
    Copy,
    /// Read-ahead, which neither waits nor takes anything that is in use.
    Ahead,
    /// A lease of the whole span, in as few slots as possible.
    Lease,
    /// A lease of the next piece of a stream.
    Piece,
}

impl Purpose {
    pub(super) fn leases(self) -> bool {
        matches!(self, Self::Lease | Self::Piece)
    }
}

pub(super) struct Request<'a> {
    pub(super) region: &'a Arc<Region>,
    pub(super) purpose: Purpose,
    /// The pages that one slot must cover.
    pub(super) need: Range<u64>,
    /// The pages of the whole transfer or lease, which a new slot covers as far as it can.
    pub(super) span: Range<u64>,
    /// The largest slot to ask for. Each refusal halves it.
    pub(super) ceiling: u64,
    /// The bytes of the slots that this lease has already.
    pub(super) claimed: u64,
}

pub(super) enum Step {
    /// This resident slot serves.
    Use(usize),
    /// This cell and range are reserved: make the slot.
    Make(usize, Range<u64>),
    /// Undo these slots and ask again.
    Undo(Vec<Victim>),
    /// Another thread is making or undoing a slot that matters.
    Wait,
    /// Only a dropped lease can help.
    Blocked(&'static str),
}

const NO_SHARE: &str = "leases hold all of the budget that they may";
const NO_BUDGET: &str = "leases hold the whole budget";
const OVERLAP: &str = "the range must be one slot, and a live lease holds part of it";

impl Table {
    pub(super) fn plan(&mut self, cells: &FastPath, request: &Request) -> Step {
        let room = self.budget.lease_room(request.region.kind, request.claimed);
        let Some(slack) = room.checked_sub(self.lease_cost(request)) else {
            return Step::Blocked(NO_SHARE);
        };
        let mut in_the_way = Vec::new();
        for (cell, entry) in self.overlapping(request.region, &request.need) {
            if !entry.is_resident() {
                return Step::Wait;
            }
            if self.serves(entry, request, room, slack) {
                return Step::Use(cell);
            }
            if entry.leases > 0 {
                return Step::Blocked(OVERLAP);
            }
            in_the_way.push(cell);
        }
        if !in_the_way.is_empty() {
            return Step::Undo(self.condemn_all(cells, in_the_way));
        }
        let most = if request.purpose.leases() { room.min(request.ceiling) } else { request.ceiling };
        let extent = trim(self.extent(request), &request.need, most);
        self.make_room(cells, request, extent)
    }

    /// The bytes that must newly come under lease for the request to succeed.
    fn lease_cost(&self, request: &Request) -> u64 {
        let wanted = match request.purpose {
            Purpose::Copy | Purpose::Ahead => return 0,
            Purpose::Lease => request.need.start..request.span.end,
            Purpose::Piece => request.need.clone(),
        };
        let leased = self.overlapping(request.region, &wanted).filter(|(_, entry)| entry.leases > 0);
        range::len(&wanted)
            - leased.map(|(_, entry)| range::len(&intersect(&entry.range, &wanted))).sum::<u64>()
    }

    /// Whether a resident slot will do. A lease does not tie up pages beyond its own, unless
    /// everything fits anyway and it can afford them.
    fn serves(&self, entry: &Entry, request: &Request, room: u64, slack: u64) -> bool {
        if intersect(&entry.range, &request.need) != request.need {
            return false;
        }
        if !request.purpose.leases() || entry.leases > 0 {
            return true;
        }
        let size = range::len(&entry.range);
        let beyond = size - range::len(&intersect(&entry.range, &request.span));
        size <= room && (beyond == 0 || (self.budget.is_roomy() && beyond <= slack))
    }

    /// The slot that the request would like, among its neighbours.
    fn extent(&self, request: &Request) -> Range<u64> {
        let at = request.need.start;
        let slot = self.stream_slot(request.region);
        // Streams cut on a grid, so that threads and read-ahead agree on the slots.
        let grid = at - (at - floor(request.region.range.start, self.budget.grain())) % slot;
        let on_grid = |span: &Range<u64>| intersect(&(grid..grid + slot), span);
        let wanted = match request.purpose {
            Purpose::Lease => at..request.span.end,
            Purpose::Piece | Purpose::Ahead => on_grid(&(at..request.span.end)),
            Purpose::Copy => {
                let mut wanted = on_grid(&cover(&request.span, self.budget.grain()));
                // Small accesses that run off the end of the last slot get one twice as long.
                if let Some(tenant) =
                    self.tenants.get(&request.region.id).filter(|tenant| tenant.front.end == at)
                {
                    wanted.end = wanted.end.max(at + slot.min(2 * range::len(&tenant.front)));
                }
                wanted
            }
        };
        intersect(&wanted, &self.gap(request.region, at))
    }

    fn make_room(&mut self, cells: &FastPath, request: &Request, mut extent: Range<u64>) -> Step {
        let urgent = request.purpose != Purpose::Ahead;
        let limit = self.budget.limit;
        let mut excess = (self.budget.held + range::len(&extent)).saturating_sub(limit);
        if excess > 0 || !self.has_free_cell() {
            let mut victims = Vec::new();
            while (excess > 0 || victims.is_empty())
                && let Some(cell) = self.queues.victim(cells, limit, urgent)
                && let Some(victim) = self.condemn(cells, cell)
            {
                excess = excess.saturating_sub(range::len(&cells.place(cell).range));
                victims.push(victim);
            }
            self.counts.evictions += victims.len() as u64;
            if !victims.is_empty() {
                return Step::Undo(victims);
            }
            if self.in_flight > 0 || !urgent {
                return Step::Wait;
            }
            // Only leased slots are left. Take what the limit leaves, or else the bare need.
            extent = trim(extent, &request.need, limit.saturating_sub(self.budget.held));
            if self.budget.held + range::len(&extent) > self.budget.bytes {
                return Step::Blocked(NO_BUDGET);
            }
        }
        match self.reserve(request.region, extent.clone()) {
            Some(cell) => Step::Make(cell, extent),
            None => Step::Blocked(NO_BUDGET),
        }
    }
}

/// Cuts `extent` down to `most` bytes, but never below `need`.
fn trim(extent: Range<u64>, need: &Range<u64>, most: u64) -> Range<u64> {
    if range::len(&extent) <= most {
        return extent;
    }
    need.start..extent.end.min(need.start + most).max(need.end)
}

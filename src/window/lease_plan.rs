//! Chooses the slots of a lease. It runs under the lock, changes nothing and calls no driver.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use super::{
    SlotId,
    budget::Amount,
    region::RawRegion,
    table::{Entry, Table},
};
use crate::{
    backend::Overlap,
    range::{self, contains, cover, hull, intersect},
};

/// A lease of up to this size, or of up to two pages, gets a nested slot inside a larger leased one
/// where it can. Otherwise it would keep all of that slot after the larger lease has gone.
const SMALL_LEASE: u64 = 1 << 20;
/// An unleased slot of at least this size is worth keeping under a lease's own slot.
const WORTH_KEEPING: u64 = 1 << 20;

/// How a lease's range is laid over slots.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    /// All of the range, in as many slots as it takes. It shares the slots of other leases.
    Scattered,
    /// All of the range in one slot, which may overlap others.
    Contiguous,
    /// One slot of a scan over the range: the slot that holds this device address.
    Next(u64),
}

impl Shape {
    pub(super) fn is_scan(self) -> bool {
        matches!(self, Self::Next(_))
    }
}

/// What a lease asks for.
#[derive(Clone)]
pub(super) struct Wanted {
    pub region: Arc<RawRegion>,
    /// Device addresses within the region.
    pub span: Range<u64>,
    pub shape: Shape,
}

impl Wanted {
    /// Returns a plan that costs no more than `room`. If there is none, it returns the least that
    /// the lease could cost. New slots are at most `max_slot` long, where the shape allows that.
    pub fn plan(
        &self,
        table: &Table,
        room: Option<Amount>,
        max_slot: u64,
        may_nest: bool,
    ) -> Result<LeasePlan, Amount> {
        let Some(room) = room else {
            return Err(self.least_cost(table));
        };
        let max_slot = if self.shape.is_scan() {
            max_slot.min(room.bytes)
        } else {
            max_slot
        };
        let plan = self.plan_for(table, Goal::FewMaps, max_slot, may_nest);
        if plan.cost.fits(room) {
            return Ok(plan);
        }
        let cheapest = self.plan_for(table, Goal::LowCost, max_slot, may_nest);
        if cheapest.cost.fits(room) {
            Ok(cheapest)
        } else {
            Err(self.cost_to_wait_for(table, &cheapest))
        }
    }

    /// Returns the least that a lease could cost now.
    pub fn least_cost(&self, table: &Table) -> Amount {
        self.cost_to_wait_for(
            table,
            &self.plan_for(table, Goal::LowCost, table.budget.limits.budget, false),
        )
    }

    fn cost_to_wait_for(&self, table: &Table, plan: &LeasePlan) -> Amount {
        match self.shape {
            // A scan's slot shrinks to whatever room there is.
            Shape::Next(_) => Amount {
                bytes: plan.cost.bytes.min(table.budget.limits.page),
                ..plan.cost
            },
            _ => plan.cost,
        }
    }

    fn plan_for(&self, table: &Table, goal: Goal, max_slot: u64, may_nest: bool) -> LeasePlan {
        let region = &*self.region;
        let page = table.budget.limits.page;
        let pages = cover(&self.span, page);
        let may_nest = may_nest
            && region.overlap == Overlap::Independent
            && range::len(&pages) <= SMALL_LEASE.max(2 * page);
        let mut planner = Planner {
            table,
            region,
            pages,
            goal,
            may_nest,
            plan: LeasePlan::default(),
        };
        match self.shape {
            Shape::Scattered => planner.scattered(max_slot),
            Shape::Contiguous => planner.contiguous(),
            Shape::Next(at) => planner.next(at, max_slot),
        }
        planner.plan
    }
}

/// One slot of a planned lease.
pub(super) struct Part {
    /// The pages that the lease reaches through it. For a new slot, these are the slot's pages.
    pub pages: Range<u64>,
    /// A resident slot, or `None` for a new one.
    pub slot: Option<SlotId>,
    /// As in [`Entry`], for a new slot.
    pub inner_extent_edges: Vec<u64>,
    /// Whether it becomes a nested slot.
    pub is_nested: bool,
}

#[derive(Default)]
pub(super) struct LeasePlan {
    /// In order of address.
    pub parts: Vec<Part>,
    /// What is newly charged to the leases' share.
    pub cost: Amount,
    /// What is newly charged to the allowance for nested slots.
    pub nested: Amount,
    /// What is to be mapped.
    pub new: Amount,
    /// Unleased slots that must be unmapped first.
    pub displaced: Vec<SlotId>,
    /// Whether another thread is mapping or unmapping a slot in the way.
    pub must_wait: bool,
}

/// What a plan tries to save.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// Driver calls: it reuses resident slots where that ties up no more than it should.
    FewMaps,
    /// The leases' share of the budget: it reuses every leased slot, and no other.
    LowCost,
}

struct Planner<'a> {
    table: &'a Table,
    region: &'a RawRegion,
    /// The whole pages of the lease's range.
    pages: Range<u64>,
    goal: Goal,
    may_nest: bool,
    plan: LeasePlan,
}

impl<'a> Planner<'a> {
    fn page(&self) -> u64 {
        self.table.budget.limits.page
    }

    /// Whether the lease may use this slot.
    fn accepts(&self, entry: &Entry) -> bool {
        if entry.leases > 0 {
            return true;
        }
        let is_within_bounds = contains(&self.pages, &entry.range)
            || self.table.budget.lease_may_hold_excess(self.region.user);
        self.goal == Goal::FewMaps && is_within_bounds && !self.table.is_covered(entry)
    }

    /// Whether the lease should reach `pages` through a nested slot rather than share this leased
    /// one.
    fn should_nest(&self, entry: &Entry, pages: &Range<u64>) -> bool {
        let budget = &self.table.budget;
        let nested = self.plan.nested + Amount::one_slot(range::len(pages));
        self.may_nest
            && !entry.is_nested
            && !contains(&self.pages, &entry.range)
            && 2 * range::len(pages) <= range::len(&entry.range)
            && nested.fits(budget.nested_room())
            && !budget.lease_may_hold_excess(self.region.user)
    }

    /// Returns the slots over `pages` that the lease may use, ordered by their start.
    fn candidates(&mut self, pages: &Range<u64>) -> Vec<(SlotId, &'a Entry)> {
        let mut slots: Vec<_> = self.table.overlapping(self.region, pages).collect();
        self.plan.must_wait |= slots.iter().any(|(_, entry)| !entry.is_resident());
        slots.retain(|(_, entry)| self.accepts(entry));
        slots.sort_unstable_by_key(|(_, entry)| entry.range.start);
        slots
    }

    /// Picks the slot that reaches furthest. Among equals it prefers the smallest, then a leased
    /// one.
    fn best(
        &self,
        slots: impl Iterator<Item = (SlotId, &'a Entry)>,
    ) -> Option<(SlotId, &'a Entry)> {
        slots.max_by_key(|(_, entry)| {
            (
                entry.range.end.min(self.pages.end),
                Reverse(range::len(&entry.range)),
                entry.leases > 0,
            )
        })
    }

    fn reuse(&mut self, (id, entry): (SlotId, &Entry), from: u64) {
        let pages = from..entry.range.end.min(self.pages.end);
        if entry.leases == 0 {
            self.plan.cost += entry.size();
        } else if self.should_nest(entry, &pages) {
            return self.nest(pages);
        }
        self.plan.parts.push(Part {
            pages,
            slot: Some(id),
            inner_extent_edges: Vec::new(),
            is_nested: false,
        });
    }

    fn nest(&mut self, pages: Range<u64>) {
        let mut overlapping = self.table.overlapping(self.region, &pages);
        let slot = overlapping
            .find(|(_, entry)| entry.range == pages && entry.leases == 0)
            .map(|(id, _)| id);
        if slot.is_none() {
            self.make_way(&pages);
        }
        self.plan.nested += Amount::one_slot(range::len(&pages));
        self.plan.parts.push(Part {
            pages,
            slot,
            inner_extent_edges: Vec::new(),
            is_nested: true,
        });
    }

    fn create(&mut self, pages: Range<u64>, inner_extent_edges: Vec<u64>) {
        self.make_way(&pages);
        self.plan.cost += Amount::one_slot(range::len(&pages));
        self.plan.parts.push(Part {
            pages,
            slot: None,
            inner_extent_edges,
            is_nested: false,
        });
    }

    /// Plans to map a new slot, in place of the unleased slots there.
    fn make_way(&mut self, pages: &Range<u64>) {
        let may_keep =
            self.region.overlap == Overlap::Independent && self.table.budget.everything_fits();
        for (id, entry) in self.table.overlapping(self.region, pages) {
            self.plan.must_wait |= !entry.is_resident();
            let keep = may_keep
                && range::len(&entry.range) >= WORTH_KEEPING
                && !contains(&self.pages, &entry.range);
            if entry.leases == 0 && !keep {
                self.plan.displaced.push(id);
            }
        }
        self.plan.new += Amount::one_slot(range::len(pages));
    }

    fn scattered(&mut self, max_slot: u64) {
        let mut at = self.pages.start;
        let end = self.pages.end;
        let mut slots = self.candidates(&(at..end)).into_iter().peekable();
        while at < end {
            let started =
                std::iter::from_fn(|| slots.next_if(|(_, entry)| entry.range.start <= at));
            match self.best(started).filter(|(_, entry)| entry.range.end > at) {
                Some(slot) => self.reuse(slot, at),
                None => {
                    let next_slot = slots.peek().map_or(end, |(_, entry)| entry.range.start);
                    self.create(
                        at..next_slot
                            .min(self.region.slot_bounds(at).end)
                            .min(at + max_slot),
                        Vec::new(),
                    );
                }
            }
            at = self.plan.parts.last().map_or(end, |part| part.pages.end);
        }
    }

    fn next(&mut self, at: u64, max_slot: u64) {
        let at = range::floor(at, self.page());
        let slots = self.candidates(&(at..at + 1));
        if let Some(slot) = self.best(slots.into_iter()) {
            return self.reuse(slot, at);
        }
        let allowed = at..self.pages.end.min(at + max_slot.max(self.page()));
        let wanted = intersect(&self.table.scan_slot_at(self.region, at), &allowed);
        self.create(self.table.clip(self.region, at, &wanted), Vec::new());
    }

    fn contiguous(&mut self) {
        let pages = self.pages.clone();
        let slots = self.candidates(&pages);
        if let Some(slot) = self.best(
            slots
                .into_iter()
                .filter(|(_, entry)| contains(&entry.range, &pages)),
        ) {
            return self.reuse(slot, pages.start);
        }
        if self.region.overlap == Overlap::Independent {
            return self.create(pages, Vec::new());
        }
        // The new slot will keep the whole of each BAR1 extent that it shares with a leased slot,
        // even after that slot has gone. Widening it to those extents makes the budget count them.
        let leased = self
            .table
            .overlapping(self.region, &pages)
            .filter(|(_, entry)| entry.leases > 0);
        let mut widened = pages.clone();
        let mut edges = Vec::new();
        for (_, entry) in leased {
            let own = [
                &[entry.range.start][..],
                &entry.inner_extent_edges,
                &[entry.range.end],
            ]
            .concat();
            for extent in own
                .windows(2)
                .filter(|extent| extent[0] < pages.end && pages.start < extent[1])
            {
                widened = hull(&widened, &(extent[0]..extent[1]));
                edges.extend_from_slice(extent);
            }
        }
        edges.retain(|&edge| widened.start < edge && edge < widened.end);
        edges.sort_unstable();
        edges.dedup();
        self.create(widened, edges);
    }
}

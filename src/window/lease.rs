//! Grants leases. A lease gets all of its slots or none, so two waiting leases never block each other.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Region, SlotId, TableGuard, Window,
    budget::Amount,
    fast_path::SlotInfo,
    lease_plan::{LeasePlan, Part, Shape, Wanted},
    mapping::{Attempt, Refusal},
    queue::{Ahead, Need, Ticket},
    sync::{Deferral, earlier},
    table::{Room, Table},
};
use crate::{
    backend::{MapError, User},
    error::{Error, Limit, Result},
    range::{self, cover},
};

/// After a lease has cleared room this often, only for copies to refill it, copies wait for the lease.
const ROUNDS_BEFORE_URGENT: u32 = 3;

/// One slot of a lease.
pub(crate) struct LeasedSlot {
    id: SlotId,
    /// The part of the slot that the lease uses.
    pub(crate) info: SlotInfo,
}

/// Keeps slots of one kind resident until it is dropped. Their region must outlive it.
pub(crate) struct LeasedSlots<K> {
    window: Arc<Window>,
    grant: Grant,
    _kind: PhantomData<K>,
}

impl<K> LeasedSlots<K> {
    /// The slots in order of address. Their ranges adjoin, and do not overlap.
    #[inline]
    pub(crate) fn slots(&self) -> &[LeasedSlot] {
        &self.grant.slots
    }
}

impl<K> Drop for LeasedSlots<K> {
    fn drop(&mut self) {
        let _deferral = Deferral::new();
        let ids = self.grant.slots.iter().map(|slot| slot.id);
        drop(
            self.window
                .release(self.window.lock(), ids, self.grant.epoch),
        );
    }
}

/// Slots that have been leased in the table.
pub(super) struct Grant {
    slots: Vec<LeasedSlot>,
    epoch: u64,
}

/// How far a request for a lease has come.
pub(super) enum Progress {
    Done(Result<Grant>),
    /// It waits in the queue, and must look again at this time if nothing wakes it before.
    Queued(Option<Instant>),
    /// The driver had no room, and it must try again after this pause.
    Refused(Duration),
}

impl Table {
    /// Works out what the waiters ahead of a request leave for it.
    fn ahead_of(&mut self, ticket: Option<Ticket>, user: User) -> Ahead {
        while !self.queue.is_empty() {
            match self
                .queue
                .ahead_of(ticket, user, &self.budget, Instant::now())
            {
                Ok(ahead) => return ahead,
                Err(_) => self.start_lease_epoch(),
            }
        }
        Ahead::new(&self.budget)
    }
}

impl Window {
    /// The most bytes, in whole pages, that one lease can hold.
    fn lease_cap(&self) -> u64 {
        self.config.limits.lease_pages(self.budget()).0 * self.page()
    }

    /// The longest lease that fits wherever it starts; or one page, if a lease may hold only one.
    pub(crate) fn max_lease_len(&self) -> u64 {
        (self.lease_cap() - self.page()).max(self.page())
    }

    /// Describes a lease, or refuses one that could never be granted.
    pub(super) fn wanted<K>(
        &self,
        region: &Region<K>,
        span: &Range<u64>,
        shape: Shape,
    ) -> Result<Wanted> {
        if self.budget() < self.config.limits.max_budget && range::len(span) > self.max_lease_len()
        {
            // The budget may be due to grow.
            drop(self.regrow_if_due(self.lock()));
        }
        let fits = cover(span, self.page()).start + self.lease_cap() - span.start;
        // As a rule, whether a lease is too long does not depend on where it starts. A program that sets the
        // reserve counts on every page.
        let longest = if self.config.limits.copy_reserve.is_some() {
            fits
        } else {
            self.max_lease_len().min(fits)
        };
        let in_budget = (longest, Limit::Budget);
        let in_one_slot = (
            region
                .raw
                .contiguous_bounds(span.start)
                .end
                .saturating_sub(span.start),
            Limit::Allocation,
        );
        let (len, (max, limit)) = match shape {
            Shape::Next(_) => (0, in_budget),
            Shape::Contiguous if in_one_slot.0 < in_budget.0 => (range::len(span), in_one_slot),
            _ => (range::len(span), in_budget),
        };
        if len > max {
            return Err(Error::LeaseTooLong { len, max, limit });
        }
        Ok(Wanted {
            region: region.raw.clone(),
            span: span.clone(),
            shape,
        })
    }

    /// Leases a range of device addresses. It waits up to `timeout` for its turn and for BAR1 space.
    pub(crate) fn lease<K>(
        self: &Arc<Self>,
        region: &Region<K>,
        span: &Range<u64>,
        shape: Shape,
        timeout: Duration,
    ) -> Result<LeasedSlots<K>> {
        let wanted = self.wanted(region, span, shape)?;
        let (deferral, mut attempt, mut table) =
            (Deferral::new(), Attempt::new(self, timeout), self.lock());
        loop {
            table = match self.advance(table, &wanted, &mut attempt) {
                (table, Progress::Queued(deadline)) => {
                    self.wait_in_queue(table, deadline, &deferral)
                }
                (table, Progress::Refused(pause)) => self.pause(table, pause),
                (table, Progress::Done(grant)) => {
                    drop(table);
                    return grant.map(|grant| self.hand_out(&wanted, grant));
                }
            };
        }
    }

    /// Makes the owned lease. A stream's next slots are then mapped in the background.
    pub(super) fn hand_out<K>(self: &Arc<Self>, wanted: &Wanted, grant: Grant) -> LeasedSlots<K> {
        for LeasedSlot { id, info } in &grant.slots {
            let at = info.range.start.max(wanted.span.start);
            self.record_use(*id, &self.fast_path.info(*id).range, at, &wanted.span);
        }
        if let (Shape::Next(_), Some(slot)) = (wanted.shape, grant.slots.last()) {
            self.request_read_ahead(&wanted.region, slot.info.range.end, &wanted.span);
        }
        LeasedSlots {
            window: self.clone(),
            grant,
            _kind: PhantomData,
        }
    }

    /// Takes a request as far as it can go without waiting for a lease or for BAR1 space. It may
    /// call the driver, and wait for other threads' driver calls and copies.
    pub(super) fn advance<'a>(
        &'a self,
        table: TableGuard<'a>,
        wanted: &Wanted,
        attempt: &mut Attempt,
    ) -> (TableGuard<'a>, Progress) {
        if wanted.span.is_empty() {
            return (
                table,
                Progress::Done(Ok(Grant {
                    slots: Vec::new(),
                    epoch: 0,
                })),
            );
        }
        let (mut table, progress) = match self.clear_room(table, wanted, attempt) {
            (table, Ok((plan, room))) => self.commit(table, wanted, attempt, plan, room),
            (table, Err(progress)) => (table, progress),
        };
        if let Progress::Done(grant) = &progress {
            self.leave_queue(&mut table, attempt);
            if grant.is_ok() {
                self.count_request(&mut table, attempt);
            }
        }
        (table, progress)
    }

    /// Unmaps and waits until a plan can be carried out at once. Returns that plan, with the room
    /// for leases that it was made for.
    fn clear_room<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        wanted: &Wanted,
        attempt: &mut Attempt,
    ) -> (TableGuard<'a>, Result<(LeasePlan, Amount), Progress>) {
        let (user, is_stream) = (wanted.region.user, matches!(wanted.shape, Shape::Next(_)));
        let (mut rounds, mut urgent) = (0, false);
        let outcome = loop {
            table = self.regrow_if_due(table);
            let ahead = table.ahead_of(attempt.ticket, user);
            let room = ahead.room(&table.budget, user);
            let mut plan = match table.plan_lease(wanted, room, attempt.max_slot, attempt.may_nest)
            {
                Ok(plan) => plan,
                Err(cost) => break Err(self.enqueue(&mut table, wanted, attempt, cost, &ahead)),
            };
            let cleared = if plan.must_wait {
                Room::Lacking
            } else if plan.displaced.is_empty() {
                let reused: Vec<_> = plan.parts.iter().filter_map(|part| part.slot).collect();
                table.make_room(&self.fast_path, plan.new, &reused, true)
            } else {
                Room::Evict(table.close_all(&self.fast_path, std::mem::take(&mut plan.displaced)))
            };
            if !urgent && !is_stream && rounds == ROUNDS_BEFORE_URGENT {
                urgent = true;
                table.urgent_leases += 1;
            }
            table = match cleared {
                Room::Evict(closed) => self.unmap(table, closed),
                Room::Lacking if table.in_flight > 0 => self.wait_for_slots(table),
                // With only leased slots left, it is for the driver to say whether there is room.
                Room::Enough | Room::Lacking => break Ok((plan, room.unwrap_or_default())),
            };
            (rounds, attempt.missed) = (rounds + 1, true);
        };
        if urgent {
            table.urgent_leases -= 1;
            self.slots_changed.notify_all();
        }
        (table, outcome)
    }

    /// Queues a request that has no room, unless its time is up.
    fn enqueue(
        &self,
        table: &mut Table,
        wanted: &Wanted,
        attempt: &mut Attempt,
        cost: Amount,
        ahead: &Ahead,
    ) -> Progress {
        let (user, is_stream) = (wanted.region.user, matches!(wanted.shape, Shape::Next(_)));
        let requested = if is_stream {
            self.page()
        } else {
            range::len(&cover(&wanted.span, self.page()))
        };
        table.record_lease_demand(cost.bytes);
        match self.next_look(
            table,
            attempt,
            requested,
            table.budget.limit_on_lease(user, cost),
        ) {
            Ok(deadline) => {
                attempt.missed = true;
                self.join_queue(table, attempt, Need::Lease(user, cost));
                Progress::Queued(earlier(deadline, ahead.changes_at))
            }
            Err(error) => Progress::Done(Err(error)),
        }
    }

    /// Leases every slot of a plan in one step, and then maps the new ones.
    fn commit<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        wanted: &Wanted,
        attempt: &mut Attempt,
        plan: LeasePlan,
        room: Amount,
    ) -> (TableGuard<'a>, Progress) {
        if attempt.ticket.is_some() {
            // It keeps its place in case the driver refuses, but its room is now counted as leased.
            self.join_queue(&mut table, attempt, Need::Nothing);
        }
        let (epoch, mut failure) = (table.lease_epoch, None);
        let (mut parts, mut unmapped) = (Vec::new(), Vec::new());
        for Part {
            pages,
            slot,
            inner_extent_edges,
            is_nested,
        } in plan.parts
        {
            // The leases' share lies within the budget, so the reservation does not fail.
            let Some(id) =
                slot.or_else(|| table.reserve(&wanted.region, pages.clone(), inner_extent_edges))
            else {
                failure = Some((
                    0,
                    Error::invalid("lease", "it does not fit the budget").into(),
                ));
                break;
            };
            table.add_lease(id, is_nested);
            unmapped.push(slot.is_none());
            parts.push((id, pages));
        }

        table.record_lease_demand(0);
        let mut resident = Vec::new();
        for ((id, pages), is_new) in parts.into_iter().zip(unmapped) {
            if is_new && failure.is_some() {
                table.remove(id);
                continue;
            }
            if is_new {
                let mapped;
                (table, mapped) = self.map(table, &wanted.region, id, &pages, false);
                attempt.missed = true;
                if let Err(error) = mapped {
                    failure = Some((range::len(&pages), error));
                    continue;
                }
            }
            resident.push(LeasedSlot {
                id,
                info: SlotInfo {
                    range: pages,
                    ..self.fast_path.info(id)
                },
            });
        }

        let Some((bytes, error)) = failure else {
            return (
                table,
                Progress::Done(Ok(Grant {
                    slots: resident,
                    epoch,
                })),
            );
        };
        let least = match wanted.shape {
            Shape::Contiguous => bytes,
            Shape::Next(_) => self.page(),
            // Smaller slots than this would be more than leases may hold.
            Shape::Scattered => (range::len(&wanted.span) / room.slots.max(1))
                .max(1)
                .next_multiple_of(self.page()),
        };
        let refusal = match error {
            MapError::Refused(shortage) => Ok(Refusal::new(&table, bytes, least, shortage)),
            MapError::Failed(error) => Err(error),
        };
        let table = self.release(table, resident.iter().map(|slot| slot.id), epoch);
        match refusal {
            // Sharing the larger slots takes less BAR1 space, and perhaps none.
            Ok(refusal) if plan.nested.slots > 0 => {
                attempt.may_nest = false;
                (
                    self.shrink(table, &refusal, 1),
                    Progress::Refused(Duration::ZERO),
                )
            }
            Ok(refusal) => match self.back_off(table, attempt, refusal) {
                (table, Ok(pause)) => (table, Progress::Refused(pause)),
                (table, Err(error)) => (table, Progress::Done(Err(error))),
            },
            Err(error) => (table, Progress::Done(Err(error))),
        }
    }

    /// Drops one lease on each of these slots, and unmaps those that their region does not cache.
    fn release<'a>(
        &'a self,
        mut table: TableGuard<'a>,
        ids: impl Iterator<Item = SlotId>,
        epoch: u64,
    ) -> TableGuard<'a> {
        let had_no_idle_slot = table.evictable.is_empty();
        let closed = ids
            .filter_map(|id| table.drop_lease(&self.fast_path, id, epoch))
            .collect();
        self.notify_queue(&table);
        self.start_idle_timer(&table, had_no_idle_slot);
        self.unmap(table, closed)
    }
}

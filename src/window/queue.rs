//! The order in which waiting requests are served. No driver, no lock, and no clock of its own.
//!
//! Requests are served first come, first served: a later lease may take only room that no earlier
//! waiter needs. Alone, that rule would stop every lease behind a request that cannot be served, and
//! would deadlock a thread that holds one lease while it asks for another. So a waiter holds others
//! back only for a *grace period*. The leases that outlast it count as *long-lived*, and the waiter
//! steps aside while those alone leave it no room. When enough of them have ended it holds the queue
//! again, for twice as long, so leases of any bounded duration cannot starve it.

use std::{
    collections::BTreeMap,
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    budget::{Amount, Budget, Leased},
    lease_plan::Wanted,
    sync::{self, earlier},
};
use crate::backend::User;

/// A waiter's first grace period.
const GRACE: Duration = sync::period(50);

/// A place in the queue. Earlier arrivals have lower tickets.
pub(super) type Ticket = u64;

/// What a waiter is waiting for.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// This much of a user's share for leases.
    Lease(User, Amount),
    /// One page for a copy. Leases can take the last page only in a budget of one or two.
    Copy,
    /// Nothing from the queue at present, so it holds nobody back.
    Nothing,
}

/// How to wake a waiter that does not block a thread.
pub(super) struct Wakeup {
    pub(super) waker: Waker,
    /// Its request, so that its cost can follow what other leases come to hold.
    pub(super) wanted: Wanted,
    /// When to wake it even if its turn has not come.
    pub(super) at: Option<Instant>,
}

pub(super) struct Waiter {
    pub(super) need: Need,
    pub(super) wakeup: Option<Wakeup>,
    grace: Duration,
    /// When the running grace period ends, and whether the waiter had room when it began.
    grace_ends: Option<(Instant, bool)>,
}

#[derive(Default)]
pub(super) struct WaitQueue {
    pub(super) waiters: BTreeMap<Ticket, Waiter>,
    last_ticket: Ticket,
}

impl WaitQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Records what a request needs. It keeps its place if it has a ticket, and joins the end if not.
    pub(super) fn join(&mut self, ticket: &mut Option<Ticket>, need: Need) -> &mut Waiter {
        let ticket = *ticket.get_or_insert_with(|| {
            self.last_ticket += 1;
            self.last_ticket
        });
        let waiter = self.waiters.entry(ticket).or_insert(Waiter {
            need,
            wakeup: None,
            grace: GRACE,
            grace_ends: None,
        });
        waiter.need = need;
        waiter
    }

    /// Works out what the waiters ahead of a request leave for it. One with no ticket is behind all.
    pub(super) fn ahead_of(
        &mut self,
        ticket: Option<Ticket>,
        budget: &Budget,
        now: Instant,
    ) -> Result<Ahead, GraceEnded> {
        let mut ahead = Ahead::new(budget);
        let mut earlier = self.waiters.range_mut(..ticket.unwrap_or(Ticket::MAX));
        earlier.try_for_each(|(_, waiter)| ahead.add(waiter, budget, now)).map(|()| ahead)
    }
}

/// A waiter's grace period has ended. The caller must count the live leases as long-lived, and ask
/// again.
#[derive(Debug)]
pub(super) struct GraceEnded;

/// The combined effect of some waiters on the requests behind them.
pub(super) struct Ahead {
    /// What leases hold, together with what is set aside for those waiters.
    set_aside: Leased,
    /// For each user, whether one of those waiters is still short of room.
    blocked: [bool; 2],
    /// When the first of their grace periods ends.
    pub(super) changes_at: Option<Instant>,
}

impl Ahead {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { set_aside: budget.leased, blocked: [false; 2], changes_at: None }
    }

    /// Returns the room that is left for a later lease. With `None` it must wait even if it would
    /// cost nothing, since sharing a slot keeps that slot leased.
    pub(super) fn room(&self, budget: &Budget, user: User) -> Option<Amount> {
        (!self.blocked[user as usize]).then(|| budget.lease_room(&self.set_aside, user))
    }

    /// Adds the next waiter in the queue.
    pub(super) fn add(
        &mut self,
        waiter: &mut Waiter,
        budget: &Budget,
        now: Instant,
    ) -> Result<(), GraceEnded> {
        let has_room_beside = |leased: &Leased| match waiter.need {
            Need::Lease(user, cost) => {
                !self.blocked[user as usize] && cost.fits(budget.lease_room(leased, user))
            }
            Need::Copy => budget.limit_on_copy(leased).is_none(),
            Need::Nothing => false,
        };
        let has_room = has_room_beside(&self.set_aside);
        if !has_room && !has_room_beside(&budget.long_leased) {
            waiter.grace_ends = None;
            return Ok(());
        }
        let running = waiter.grace_ends.filter(|&(_, had_room)| had_room == has_room);
        let (ends, _) = *waiter.grace_ends.insert(running.unwrap_or((now + waiter.grace, has_room)));
        if now >= ends {
            (waiter.grace, waiter.grace_ends) = (2 * waiter.grace, None);
            if !has_room {
                return Err(GraceEnded);
            }
            // Its turn came and it did not take it, so it holds nobody back until it asks again.
            waiter.need = Need::Nothing;
            waiter.wakeup.iter_mut().for_each(|wakeup| wakeup.at = Some(now));
            return Ok(());
        }
        self.changes_at = earlier(self.changes_at, Some(ends));
        match waiter.need {
            Need::Lease(user, cost) if has_room => self.set_aside[user] += cost,
            Need::Lease(user, mut cost) => {
                // The other user may go on, but only within what this waiter will leave it.
                cost += budget.long_leased[user];
                self.set_aside[user] = self.set_aside[user].max(cost);
                self.blocked[user as usize] = true;
            }
            Need::Copy | Need::Nothing => self.blocked = [true; 2],
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::budget::tests::small_budget, *};

    /// A queue in which one CPU lease of `bytes` waits while CPU leases hold 10 of their 48 pages.
    fn one_waiter(bytes: u64) -> (WaitQueue, Budget, Instant) {
        let (mut queue, mut budget) = (WaitQueue::default(), small_budget());
        budget.leased[User::Cpu] += Amount::one_slot(10);
        queue.join(&mut None, Need::Lease(User::Cpu, Amount::one_slot(bytes)));
        (queue, budget, Instant::now())
    }

    fn room(queue: &mut WaitQueue, budget: &Budget, now: Instant) -> [Option<u64>; 2] {
        let ahead = queue.ahead_of(None, budget, now).unwrap();
        [User::Cpu, User::Nic].map(|user| ahead.room(budget, user).map(|room| room.bytes))
    }

    #[test]
    fn later_requests_get_only_what_a_waiter_does_not_need() {
        let (mut queue, budget, now) = one_waiter(45);
        assert_eq!(room(&mut queue, &budget, now), [None, Some(11)]);
        let (mut queue, budget, now) = one_waiter(30);
        assert_eq!(room(&mut queue, &budget, now), [Some(8), Some(16)]);
    }

    #[test]
    fn a_waiter_steps_aside_for_long_leases_and_then_holds_the_queue_for_twice_as_long() {
        let (mut queue, mut budget, start) = one_waiter(45);
        assert_eq!(queue.ahead_of(None, &budget, start).unwrap().changes_at, Some(start + GRACE));
        assert!(queue.ahead_of(None, &budget, start + GRACE).is_err());
        budget.long_leased = budget.leased;
        assert_eq!(room(&mut queue, &budget, start + 100 * GRACE)[0], Some(38));

        // The long-lived lease ends, but a newer one is in the way.
        budget.long_leased = Leased::default();
        let later = start + 200 * GRACE;
        assert_eq!(room(&mut queue, &budget, later)[0], None);
        assert_eq!(queue.ahead_of(None, &budget, later).unwrap().changes_at, Some(later + 2 * GRACE));
    }

    #[test]
    fn a_waiter_that_does_not_take_its_turn_loses_it() {
        let (mut queue, budget, start) = one_waiter(38);
        assert_eq!(room(&mut queue, &budget, start)[0], Some(0));
        assert_eq!(room(&mut queue, &budget, start + GRACE)[0], Some(38));
    }
}

//! The order in which waiting requests are served. No driver, no lock, and no clock of its own.
//!
//! Requests are served first come, first served: a later lease may take only room that no earlier
//! waiter needs. Alone, that rule would stop every lease behind a request that cannot be served,
//! and would deadlock a thread that holds one lease while it asks for another. So a waiter holds
//! others back only for a *grace period*. The leases that outlast it count as *long-lived*, and the
//! waiter steps aside while those alone leave it no room. When enough of them have ended it holds
//! the queue again. Grace periods double each time that one runs out, until the oldest waiter has
//! been served, so leases of any bounded duration cannot starve it.

use std::{
    collections::{BTreeMap, BTreeSet},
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
#[derive(Clone, Copy, PartialEq)]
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
    pub waker: Waker,
    /// Its request, so that its cost can follow what other leases come to hold.
    pub wanted: Wanted,
    /// What it would cost as one slot of its own pages.
    pub plain_cost: Amount,
    /// When to wake it even if its turn has not come.
    pub at: Option<Instant>,
}

struct Waiter {
    need: Need,
    wakeup: Option<Wakeup>,
    /// When its time is up. A polled request may stay in the queue after that, but holds nobody
    /// back.
    expires: Option<Instant>,
    grace: Duration,
    /// When the running grace period ends, and whether the waiter had room when it began.
    grace_ends: Option<(Instant, bool)>,
}

impl Waiter {
    fn has_expired(&self, now: Instant) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }

    fn need_at(&self, now: Instant) -> Need {
        if self.has_expired(now) {
            Need::Nothing
        } else {
            self.need
        }
    }

    /// Whether other leases make a polled request cost more than its own pages. Then the end of any
    /// of them may give it room, even while it has stepped aside.
    fn may_get_cheaper(&self) -> bool {
        matches!((self.need, &self.wakeup), (Need::Lease(_, cost), Some(wakeup)) if !cost.fits(wakeup.plain_cost))
    }
}

#[derive(Default)]
pub(super) struct WaitQueue {
    waiters: BTreeMap<Ticket, Waiter>,
    /// The waiters that may hold others back. A walk drops those that it finds to need nothing, so
    /// that each is passed over only once, however many have run out of time.
    contenders: BTreeSet<Ticket>,
    /// The wake-ups that have a time, in order of that time.
    timers: BTreeSet<(Instant, Ticket)>,
    last_ticket: Ticket,
    /// For each user, the highest ticket that has needed its share. No walk need go further.
    last_of_user: [Ticket; 2],
    /// The waiters below this ticket have all stepped aside, so a walk starts here.
    first_active: Ticket,
    /// The long-lived leases and the window's limit for which `first_active` holds.
    stepped_aside_for: (Leased, u64),
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Records what a request needs. It keeps its place if it has a ticket, and joins the end if
    /// not. Returns whether it needed something else before, which may let those behind it go.
    pub fn join(
        &mut self,
        ticket: &mut Option<Ticket>,
        need: Need,
        expires: Option<Instant>,
    ) -> bool {
        let ticket = *ticket.get_or_insert_with(|| {
            self.last_ticket += 1;
            self.last_ticket
        });
        for user in [User::Cpu, User::Nic] {
            if need == Need::Copy || matches!(need, Need::Lease(own, _) if own == user) {
                self.last_of_user[user as usize] = self.last_of_user[user as usize].max(ticket);
            }
        }
        let new = Waiter {
            need,
            wakeup: None,
            expires,
            grace: GRACE,
            grace_ends: None,
        };
        let has_changed =
            std::mem::replace(&mut self.waiters.entry(ticket).or_insert(new).need, need) != need;
        self.contenders.insert(ticket);
        if has_changed {
            self.first_active = self.first_active.min(ticket);
        }
        has_changed
    }

    /// Removes a waiter, and returns its wake-up for the caller to drop outside the lock.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Wakeup> {
        let wakeup = self.replace_wakeup(ticket, None);
        self.waiters.remove(&ticket);
        self.contenders.remove(&ticket);
        wakeup
    }

    /// Whether a waiter's time is up. Then its leaving changes nothing for the others.
    pub fn has_expired(&self, ticket: Ticket, now: Instant) -> bool {
        self.waiters
            .get(&ticket)
            .is_some_and(|waiter| waiter.has_expired(now))
    }

    /// Returns the first waiter from a ticket on that needs something.
    fn next_contender(&mut self, from: Ticket, now: Instant) -> Option<Ticket> {
        while let Some(&ticket) = self.contenders.range(from..).next() {
            if self
                .waiters
                .get(&ticket)
                .is_some_and(|waiter| waiter.need_at(now) != Need::Nothing)
            {
                return Some(ticket);
            }
            self.contenders.remove(&ticket);
        }
        None
    }

    /// Sets how a waiter is woken, and returns the wake-up that is left over.
    pub fn replace_wakeup(&mut self, ticket: Ticket, wakeup: Option<Wakeup>) -> Option<Wakeup> {
        let Some(waiter) = self.waiters.get_mut(&ticket) else {
            return wakeup;
        };
        let timer = |wakeup: &Option<Wakeup>| Some((wakeup.as_ref()?.at?, ticket));
        if let Some(timer) = timer(&waiter.wakeup) {
            self.timers.remove(&timer);
        }
        self.timers.extend(timer(&wakeup));
        let previous = std::mem::replace(&mut waiter.wakeup, wakeup);
        if waiter.may_get_cheaper() {
            self.first_active = self.first_active.min(ticket);
        }
        previous
    }

    /// The time of the earliest wake-up that has one.
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Starts the grace periods anew, twice as long, once the live leases count as long-lived.
    pub fn double_grace(&mut self) {
        self.first_active = 0;
        for waiter in self
            .waiters
            .values_mut()
            .filter(|waiter| waiter.need != Need::Nothing)
        {
            waiter.grace = waiter.grace.saturating_mul(2);
            waiter.grace_ends.take_if(|&mut (_, had_room)| !had_room);
        }
    }

    /// Works out what the waiters ahead of a user's request leave for it. One with no ticket is
    /// behind all.
    pub fn ahead_of(
        &mut self,
        ticket: Option<Ticket>,
        user: User,
        budget: &Budget,
        now: Instant,
    ) -> Result<Ahead, GraceEnded> {
        let is_ahead = |other, _: &mut Waiter, ahead: &Ahead| {
            other < ticket.unwrap_or(Ticket::MAX) && !ahead.blocked[user as usize]
        };
        self.walk(budget, now, is_ahead)
    }

    /// Moves the wakers of the polled requests whose turn or time has come to `due`. Returns when
    /// the next one falls due if nothing changes. `cost` tells what a request would cost now.
    pub fn take_due_wakers(
        &mut self,
        budget: &Budget,
        now: Instant,
        cost: impl Fn(&Wanted) -> Amount,
        due: &mut Vec<Waker>,
    ) -> Result<Option<Instant>, GraceEnded> {
        let mut tickets: Vec<_> = self
            .timers
            .range(..=(now, Ticket::MAX))
            .map(|&(_, ticket)| ticket)
            .collect();
        let walked = self.walk(budget, now, |ticket, waiter, ahead| {
            if let (Need::Lease(user, known), Some(wakeup)) = (&mut waiter.need, &waiter.wakeup)
                && let Some(room) = ahead.room(budget, *user)
            {
                // Other leases may have come to share its pages, or stopped sharing them.
                *known = cost(&wakeup.wanted);
                tickets.extend(known.fits(room).then_some(ticket));
            }
            true
        });
        let wakeups = tickets
            .into_iter()
            .filter_map(|ticket| self.replace_wakeup(ticket, None));
        due.extend(wakeups.map(|wakeup| wakeup.waker));
        walked.map(|ahead| earlier(ahead.changes_at, self.next_timer()))
    }

    /// Adds up the waiters in order, while `visit` accepts the next one. It passes over those at
    /// the front that have stepped aside and those at the back that cannot be served yet, so that a
    /// long queue costs little more than a short one.
    fn walk(
        &mut self,
        budget: &Budget,
        now: Instant,
        mut visit: impl FnMut(Ticket, &mut Waiter, &Ahead) -> bool,
    ) -> Result<Ahead, GraceEnded> {
        if self.stepped_aside_for != (budget.long_leased, budget.limit) {
            self.first_active = 0;
            self.stepped_aside_for = (budget.long_leased, budget.limit);
        }
        // A later waiter's period must be no shorter than the oldest one's. Otherwise it would keep
        // declaring new leases long-lived, and the oldest waiter would never come back.
        let oldest = self
            .next_contender(0, now)
            .and_then(|ticket| self.waiters.get(&ticket));
        let mut ahead = Ahead::new(budget);
        let least_grace = oldest.map_or(GRACE, |waiter| waiter.grace);
        let mut can_pass_over = true;
        let mut from = self.first_active;
        while let Some(ticket) = self.next_contender(from, now)
            && let Some(waiter) = self.waiters.get_mut(&ticket)
        {
            from = ticket + 1;
            let is_settled = |user: usize| ahead.blocked[user] || ticket > self.last_of_user[user];
            if (is_settled(0) && is_settled(1)) || !visit(ticket, waiter, &ahead) {
                break;
            }
            ahead.add(waiter, least_grace, budget, now)?;
            can_pass_over &= ahead.changes_at.is_none() && !waiter.may_get_cheaper();
            if can_pass_over {
                self.first_active = ticket + 1;
            }
        }
        Ok(ahead)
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
    /// When the first of them stops holding others back. It is `None` if all have stepped aside.
    pub changes_at: Option<Instant>,
}

impl Ahead {
    pub fn new(budget: &Budget) -> Self {
        Self {
            set_aside: budget.leased,
            blocked: [false; 2],
            changes_at: None,
        }
    }

    /// Returns the room that is left for a later lease. With `None` it must wait even if it would
    /// cost nothing, since sharing a slot keeps that slot leased.
    pub fn room(&self, budget: &Budget, user: User) -> Option<Amount> {
        (!self.blocked[user as usize]).then(|| budget.lease_room(&self.set_aside, user))
    }

    /// Adds the next waiter in the queue.
    fn add(
        &mut self,
        waiter: &mut Waiter,
        least_grace: Duration,
        budget: &Budget,
        now: Instant,
    ) -> Result<(), GraceEnded> {
        let has_room_beside = |leased: &Leased| match waiter.need_at(now) {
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
        // A polled request cannot miss its turn before it has been woken.
        let is_unwoken = has_room && waiter.wakeup.is_some();
        let running = waiter
            .grace_ends
            .filter(|&(_, had_room)| had_room == has_room && !is_unwoken);
        let fresh = (now + waiter.grace.max(least_grace), has_room);
        let (ends, _) = *waiter.grace_ends.insert(running.unwrap_or(fresh));
        if now >= ends {
            if !has_room {
                return Err(GraceEnded);
            }
            // Its turn came and it did not take it, so it holds nobody back until it asks again.
            waiter.need = Need::Nothing;
            waiter.grace = 2 * waiter.grace;
            waiter.grace_ends = None;
            return Ok(());
        }
        self.changes_at = earlier(self.changes_at, earlier(Some(ends), waiter.expires));
        match waiter.need {
            Need::Lease(user, cost) if has_room => self.set_aside[user] += cost,
            Need::Lease(user, cost) => {
                // The other user may go on, but only within what this waiter will leave it.
                self.set_aside[user] = self.set_aside[user].max(cost + budget.long_leased[user]);
                self.blocked[user as usize] = true;
            }
            Need::Copy | Need::Nothing => self.blocked = [true; 2],
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

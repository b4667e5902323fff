//! The budget's arithmetic: what is mapped, what leases may take, shrinking and growing back.
//!
//! The *budget* is never exceeded. The *limit* is the part of it that the driver seems able to
//! give: the window evicts to stay under it, but still asks the driver when nothing is left to
//! evict.

use std::{
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use derive_more::{Add, AddAssign, SubAssign};

use super::{space::Reading, sync};
use crate::{backend::User, error::Limit, range::floor};

/// How long a shrunken window, or one that shares BAR1 with other processes, waits before it reads
/// the free space again.
const REGROW_AFTER: Duration = sync::period(200);

/// Past this size a scan's slots get no cheaper for each byte.
const MAX_SCAN_SLOT: u64 = 32 << 20;

/// The size of a CPU scan's slots where they are quick to map. Threads that write to one fresh
/// slot slow each other down, so it is as small as the background threads can keep up with.
pub(crate) const MIN_SCAN_SLOT: u64 = 4 << 20;

/// Returns a slot size large enough to amortise the mapping time: at the speed of the link, such a
/// slot takes up to twice as long to fill as to map.
pub(super) fn amortising_slot_size(map_time: Duration) -> u64 {
    let bytes = map_time.as_micros().min(1 << 20) as u64 * (64 << 10);
    1 << bytes.clamp(MIN_SCAN_SLOT, MAX_SCAN_SLOT).ilog2()
}

/// The bounds of a window.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// A power of two.
    pub page: u64,
    /// A multiple of `page`, and not zero. It falls only while no lease is held or waited for.
    pub budget: u64,
    /// What `budget` may grow to, as other programs give BAR1 back.
    pub max_budget: u64,
    /// The bytes that leases leave to copies, in place of their usual shares.
    pub copy_reserve: Option<u64>,
    /// From 1 to 65,535.
    pub max_slots: u64,
    /// What sets `max_slots`.
    pub slot_limit: Limit,
    /// The size of the GPU's memory.
    pub memory: u64,
}

/// Of `whole` pages or slots, returns how many the leases of one user, and of both, may hold. The
/// CPU and the NIC each leave an eighth to the other, and together they leave an eighth to copies.
fn lease_shares(whole: u64) -> (u64, u64) {
    let reserve = (whole / 8).max(1);
    match whole {
        0..=2 => (whole.min(1), whole),
        _ => (whole - 2 * reserve, whole - reserve),
    }
}

impl Limits {
    /// Of a window of `bytes`, returns how many pages the leases of one user, and of both, may
    /// hold.
    pub(super) fn lease_pages(&self, bytes: u64) -> (u64, u64) {
        let pages = bytes / self.page;
        let Some(reserve) = self.copy_reserve else {
            return lease_shares(pages);
        };
        let leasable = pages - reserve.div_ceil(self.page).min(pages / 2);
        (leasable, leasable)
    }

    /// The same for the count of slots.
    fn lease_slots(&self) -> (u64, u64) {
        if self.copy_reserve == Some(0) {
            (self.max_slots, self.max_slots)
        } else {
            lease_shares(self.max_slots)
        }
    }
}

/// An amount of the two resources that slots use up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Add, AddAssign, SubAssign)]
pub(super) struct Amount {
    pub bytes: u64,
    pub slots: u64,
}

impl Amount {
    pub fn one_slot(bytes: u64) -> Self {
        Self { bytes, slots: 1 }
    }

    pub fn fits(self, room: Self) -> bool {
        self.bytes <= room.bytes && self.slots <= room.slots
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.max(other.bytes),
            slots: self.slots.max(other.slots),
        }
    }
}

/// What the leases of each user hold.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Leased([Amount; 2]);

impl Leased {
    pub fn total(&self) -> Amount {
        self.0[0] + self.0[1]
    }
}

impl Index<User> for Leased {
    type Output = Amount;

    fn index(&self, user: User) -> &Amount {
        &self.0[user as usize]
    }
}

impl IndexMut<User> for Leased {
    fn index_mut(&mut self, user: User) -> &mut Amount {
        &mut self.0[user as usize]
    }
}

pub(super) struct Budget {
    pub limits: Limits,
    pub limit: u64,
    /// The bytes of every slot, including those being mapped or unmapped.
    pub mapped: u64,
    /// The size of all regions together.
    pub region_bytes: u64,
    /// The leased slots that lie within larger leased ones.
    pub nested: Amount,
    /// The other slots that have at least one lease.
    pub leased: Leased,
    /// The part of `leased` that is under leases which have outlasted a waiter's grace period.
    pub long_leased: Leased,
    /// The largest slot that the driver seems able to give.
    largest: u64,
    /// Whether other processes may come to want a part of the limit.
    is_shared: bool,
    regrow_at: Instant,
}

impl Budget {
    pub fn new(limits: Limits, is_shared: bool) -> Self {
        Self {
            limits,
            limit: limits.budget,
            mapped: 0,
            region_bytes: 0,
            nested: Amount::default(),
            leased: Leased::default(),
            long_leased: Leased::default(),
            largest: limits.budget,
            is_shared,
            regrow_at: Instant::now(),
        }
    }

    /// The bytes of all slots that have a lease.
    pub fn leased_bytes(&self) -> u64 {
        self.leased.total().bytes + self.nested.bytes
    }

    /// How many slots can exist at once.
    pub fn slot_ids(&self) -> usize {
        self.limits
            .max_slots
            .min(self.limits.max_budget / self.limits.page) as usize
    }

    /// Rounds down to whole pages, but to no less than one.
    fn whole_pages(&self, bytes: u64) -> u64 {
        floor(bytes, self.limits.page).max(self.limits.page)
    }

    /// Whether every region fits at once, so that nothing need ever be evicted.
    pub fn everything_fits(&self) -> bool {
        self.region_bytes <= self.limit
    }

    /// The smallest slot for a copy. Where everything fits, it is large enough that the number
    /// of slots does not force an eviction either.
    pub fn min_copy_slot(&self) -> u64 {
        let share = if self.everything_fits() {
            self.region_bytes * 2 / self.limits.max_slots
        } else {
            0
        };
        share
            .next_power_of_two()
            .clamp(self.limits.page, self.largest)
    }

    /// The largest slot for a scan: eight of them fit beside the protected slots.
    pub fn max_scan_slot(&self, protected: u64) -> u64 {
        let space = self.limit.saturating_sub(protected).max(self.limit / 4);
        self.whole_pages((space / 8).min(MAX_SCAN_SLOT).min(self.largest))
            .max(self.min_copy_slot())
    }

    /// The part of the limit that no lease holds.
    pub fn unleased(&self) -> u64 {
        self.limit.saturating_sub(self.leased_bytes())
    }

    /// The largest slot for a sliding mapping. Raw accesses guard no slot, so the threads that make
    /// them need many slots to keep from evicting each other's, however little the leases have
    /// left.
    pub fn max_sliding_slot(&self) -> u64 {
        self.whole_pages(self.unleased() / 16)
            .max(self.min_copy_slot())
    }

    fn room_within(&self, bytes: u64, leased: &Leased, user: User) -> Amount {
        let page = self.limits.page;
        let total = leased.total();
        let room = |(one, both): (u64, u64), own: u64, all: u64| {
            one.saturating_sub(own).min(both.saturating_sub(all))
        };
        Amount {
            bytes: room(
                self.limits.lease_pages(bytes),
                leased[user].bytes / page,
                total.bytes / page,
            ) * page,
            slots: room(self.limits.lease_slots(), leased[user].slots, total.slots),
        }
    }

    /// Returns how much more a user's leases may hold beside `leased`. A lone lease is measured
    /// against the budget, so that the driver decides and not a stale limit.
    pub fn lease_room(&self, leased: &Leased, user: User) -> Amount {
        let whole = if leased.total().slots == 0 {
            self.limits.budget
        } else {
            self.limit
        };
        self.room_within(whole, leased, user)
    }

    /// Returns how much more nested slots may hold. They have a sixteenth of the window, which is
    /// half of what leases leave to copies, and they never take the other half.
    pub fn nested_room(&self) -> Amount {
        let page = self.limits.page;
        let leased = self.leased.total();
        let room = |whole: u64, leased: u64, nested: u64| {
            (whole / 16)
                .min((whole - whole / 16).saturating_sub(leased))
                .saturating_sub(nested)
        };
        Amount {
            bytes: room(
                self.limit / page,
                leased.bytes / page,
                self.nested.bytes / page,
            ) * page,
            slots: room(self.limits.max_slots, leased.slots, self.nested.slots),
        }
    }

    /// Returns the limit that keeps a lease of this cost from being granted now.
    pub fn limit_on_lease(&self, user: User, cost: Amount) -> Limit {
        let in_budget = self.room_within(self.limits.budget, &self.leased, user);
        if cost.fits(self.lease_room(&self.leased, user)) {
            Limit::EarlierRequest
        } else if cost.bytes > in_budget.bytes {
            Limit::Budget
        } else if cost.slots > in_budget.slots {
            self.limits.slot_limit
        } else {
            Limit::Bar1
        }
    }

    /// Returns the limit that leaves a copy not one page beside `leased`, if there is one.
    pub fn limit_on_copy(&self, leased: &Leased) -> Option<Limit> {
        let Amount { bytes, slots } = leased.total();
        if bytes >= self.limits.budget {
            return Some(Limit::Budget);
        }
        (slots >= self.limits.max_slots).then_some(self.limits.slot_limit)
    }

    /// Whether a lease may hold a resident slot that reaches beyond its own pages. That is so where
    /// nobody can come to need the room, and where leases are about to run out of slots instead.
    pub fn lease_may_hold_excess(&self, user: User) -> bool {
        let Limits {
            memory, max_slots, ..
        } = self.limits;
        let few_slots_left = self.lease_room(&self.leased, user).slots <= max_slots / 8;
        self.everything_fits() && (self.limit >= memory || few_slots_left)
    }

    /// Lowers the limit after the driver has refused `refused` bytes, for the `nth` time in one
    /// request. The first refusals show how much there is. Later ones, of the `least` that would
    /// do, give back half each, so that they end soon.
    pub fn shrink(&mut self, refused: u64, least: bool, nth: u32, now: Instant) {
        let keep = if nth > 2 && least {
            self.mapped / 2
        } else {
            self.mapped
        };
        self.limit = self.limit.min(self.whole_pages(keep.max(refused / 2)));
        if nth > 1 {
            self.largest = self.largest.min(self.whole_pages(refused / 2));
        }
        // A reading also tells other processes what we need, so refusals must not keep putting it
        // off.
        if !self.is_shared {
            self.regrow_at = now + REGROW_AFTER;
        }
    }

    /// Keeps the budget at or below `bytes` from now on.
    pub fn cap(&mut self, bytes: u64) {
        let Limits {
            budget, max_budget, ..
        } = &mut self.limits;
        for figure in [budget, max_budget, &mut self.limit, &mut self.largest] {
            *figure = bytes.min(*figure);
        }
    }

    /// When the window is to read the free space again. `None` if nothing could come of that.
    pub fn regrow_at(&self) -> Option<Instant> {
        (self.is_shared || self.limit.min(self.largest) < self.limits.max_budget)
            .then_some(self.regrow_at)
    }

    /// Makes the next reading due at `now`.
    pub fn hasten_regrow(&mut self, now: Instant) {
        self.regrow_at = now;
    }

    /// Whether the caller should read the free space and call `regrow`. It says so once a period.
    pub fn take_regrow_turn(&mut self, now: Instant) -> bool {
        let due = self.regrow_at().is_some_and(|at| now >= at);
        if due {
            self.regrow_at = now + REGROW_AFTER;
        }
        due
    }

    /// Sets the limit from a reading of BAR1, if the driver gave one.
    pub fn regrow(&mut self, reading: Option<Reading>) {
        let Limits {
            budget, max_budget, ..
        } = self.limits;
        let Reading { alone, now } = reading.unwrap_or(Reading {
            alone: budget,
            now: budget,
        });
        self.limits.budget = self.whole_pages(alone).clamp(budget, max_budget);
        self.limit = self.whole_pages(now).min(self.limits.budget);
        self.largest = self.limits.budget;
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A budget of 64 pages of one byte, in up to 32 slots.
    pub(in crate::window) fn small_budget() -> Budget {
        Budget::new(
            Limits {
                page: 1,
                budget: 64,
                max_budget: 80,
                copy_reserve: None,
                max_slots: 32,
                slot_limit: Limit::OpenFiles,
                memory: 1 << 20,
            },
            false,
        )
    }

    #[test]
    fn leases_leave_room_for_the_other_user_and_for_copies() {
        let mut budget = small_budget();
        let room = |budget: &Budget, user| budget.lease_room(&budget.leased, user).bytes;
        assert_eq!(room(&budget, User::Cpu), 48);
        budget.leased[User::Cpu] += Amount::one_slot(48);
        assert_eq!((room(&budget, User::Cpu), room(&budget, User::Nic)), (0, 8));
        assert_eq!([1, 2, 3].map(lease_shares), [(1, 1), (1, 2), (1, 2)]);
    }

    #[test]
    fn a_blocked_lease_is_told_the_limit_that_blocks_it() {
        let mut budget = small_budget();
        budget.leased[User::Cpu] += Amount {
            bytes: 23,
            slots: 23,
        };
        budget.limit = 40;
        let limit = |bytes, slots| budget.limit_on_lease(User::Cpu, Amount { bytes, slots });
        let expected = [
            Limit::EarlierRequest,
            Limit::OpenFiles,
            Limit::Bar1,
            Limit::Budget,
        ];
        assert_eq!(
            [limit(1, 1), limit(2, 2), limit(25, 1), limit(26, 1)],
            expected
        );
    }

    #[test]
    fn a_refusal_shrinks_to_what_is_mapped_until_free_space_is_read_again() {
        let mut budget = small_budget();
        let now = Instant::now();
        budget.mapped = 24;
        budget.shrink(8, false, 1, now);
        assert_eq!((budget.limit, budget.max_scan_slot(0)), (24, 3));
        assert!(!budget.take_regrow_turn(now));
        assert!(budget.take_regrow_turn(now + REGROW_AFTER));
        let mut regrow = |alone, now| {
            budget.regrow(Some(Reading { alone, now }));
            (budget.limits.budget, budget.limit)
        };
        assert_eq!(
            [regrow(50, 40), regrow(64, 1000), regrow(1000, 70)],
            [(64, 40), (64, 64), (80, 70)]
        );
    }
}

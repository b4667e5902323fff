//! The budget's arithmetic: what is held, what leases may take, shrinking and growing back.
//!
//! The *budget* is law. The *limit* is the part of it that the driver seems able to give: the
//! window evicts to stay under it, but still asks the driver when nothing is left to evict.

use std::time::{Duration, Instant};

use super::region::Kind;
use crate::range::floor;

/// How long a shrunken window waits before it looks at the free space again. A model must not
/// depend on the clock, so there it never does.
pub(super) const REGROW_AFTER: Duration =
    if cfg!(all(test, gdr_loom)) { Duration::from_secs(3600) } else { Duration::from_millis(200) };

/// Past this size a stream's slots get no cheaper for each byte.
const STREAM_SLOT: u64 = 32 << 20;

/// The size of a CPU stream's slots where they are quick to make. Threads that write to one fresh
/// slot slow each other down, so it is as small as the upkeep threads can keep up with.
pub(crate) const QUICK_SLOT: u64 = 4 << 20;

/// The slot that is worth making where one takes this long: one that takes a few times as
/// long to fill at the speed of the link.
pub(super) fn slot_worth(making: Duration) -> u64 {
    let bytes = (making.as_micros().min(1 << 20) as u64 * (128 << 10)).clamp(QUICK_SLOT, STREAM_SLOT);
    1 << bytes.ilog2()
}

/// Of `whole` pages or slots, how many the leases of one kind, and of both, may hold. Each kind
/// leaves an eighth to the other, and together they leave an eighth to copies.
fn lease_shares(whole: u64) -> (u64, u64) {
    let reserve = (whole / 8).max(1);
    match whole {
        0..=2 => (whole.min(1), whole),
        _ => (whole - 2 * reserve, whole - reserve),
    }
}

/// What the leases of each kind hold.
#[derive(Default)]
struct Leased([u64; 2]);

impl Leased {
    fn total(&self) -> u64 {
        self.0[0] + self.0[1]
    }

    fn room(&self, kind: Kind, whole: u64) -> u64 {
        let (one, both) = lease_shares(whole);
        one.saturating_sub(self.0[kind as usize]).min(both.saturating_sub(self.total()))
    }
}

/// The most whole pages, in bytes, that one lease can hold.
pub(super) fn lease_cap(budget: u64, page: u64) -> u64 {
    lease_shares(budget / page).0 * page
}

pub(super) struct Budget {
    pub(super) page: u64,
    pub(super) bytes: u64,
    pub(super) limit: u64,
    /// Every slot, including those being made or undone.
    pub(super) held: u64,
    /// The size of all regions together.
    pub(super) demand: u64,
    max_slots: u64,
    /// The largest slot that the driver seems able to give.
    largest: u64,
    leased_pages: Leased,
    leased_slots: Leased,
    regrow_at: Instant,
}

impl Budget {
    pub(super) fn new(bytes: u64, page: u64, max_slots: usize) -> Self {
        Self {
            page,
            bytes,
            limit: bytes,
            held: 0,
            demand: 0,
            max_slots: max_slots as u64,
            largest: bytes,
            leased_pages: Leased::default(),
            leased_slots: Leased::default(),
            regrow_at: Instant::now(),
        }
    }

    fn pages(&self, bytes: u64) -> u64 {
        floor(bytes, self.page).max(self.page)
    }

    /// Whether every region fits at once, so that nothing need ever be evicted.
    pub(super) fn is_roomy(&self) -> bool {
        self.demand <= self.limit
    }

    /// The smallest slot for a copy. Where everything fits, it is large enough that the number
    /// of slots does not force an eviction either.
    pub(super) fn grain(&self) -> u64 {
        let share = if self.is_roomy() { self.demand * 2 / self.max_slots } else { 0 };
        share.next_power_of_two().clamp(self.page, self.largest)
    }

    /// The most for a stream's slot: eight of them fit beside the slots in steady use.
    pub(super) fn stream_slot(&self, steady: u64) -> u64 {
        let space = self.limit.saturating_sub(steady).max(self.limit / 4);
        self.pages((space / 8).min(STREAM_SLOT).min(self.largest)).max(self.grain())
    }

    pub(super) fn leased(&self) -> u64 {
        self.leased_pages.total() * self.page
    }

    /// How many more bytes leases of this kind may hold. A lone lease, which has `claimed` bytes
    /// so far, is measured against the budget, so that the driver decides and not a stale limit.
    pub(super) fn lease_room(&self, kind: Kind, claimed: u64) -> u64 {
        if self.leased_slots.room(kind, self.max_slots) == 0 {
            return 0;
        }
        let whole = if self.leased() <= claimed { self.bytes } else { self.limit };
        self.leased_pages.room(kind, whole / self.page) * self.page
    }

    pub(super) fn charge_lease(&mut self, kind: Kind, bytes: u64) {
        self.leased_pages.0[kind as usize] += bytes / self.page;
        self.leased_slots.0[kind as usize] += 1;
    }

    pub(super) fn refund_lease(&mut self, kind: Kind, bytes: u64) {
        self.leased_pages.0[kind as usize] -= bytes / self.page;
        self.leased_slots.0[kind as usize] -= 1;
    }

    /// The driver had no room for `refused` bytes, for the `nth` time in one request. The first
    /// refusals show how much there is. Later ones, of the `least` that would do, give back half
    /// each, so that they end soon.
    pub(super) fn shrink(&mut self, refused: u64, least: bool, nth: u32, now: Instant) {
        let keep = if nth > 2 && least { self.held / 2 } else { self.held };
        self.limit = self.limit.min(self.pages(keep.max(refused / 2)));
        if nth > 1 {
            self.largest = self.largest.min(self.pages(refused / 2));
        }
        self.regrow_at = now + REGROW_AFTER;
    }

    pub(super) fn is_shrunk(&self) -> bool {
        self.limit < self.bytes || self.largest < self.bytes
    }

    /// Whether the caller should read the free space and call `regrow`. Says so once a period.
    pub(super) fn claim_regrow(&mut self, now: Instant) -> bool {
        let due = self.is_shrunk() && now >= self.regrow_at;
        if due {
            self.regrow_at = now + REGROW_AFTER;
        }
        due
    }

    /// Sets the limit from how much more the driver could give, if it tells.
    pub(super) fn regrow(&mut self, spare: Option<u64>) {
        self.limit = spare.map_or(self.bytes, |spare| self.pages(self.held + spare).min(self.bytes));
        self.largest = self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_leave_room_for_the_other_kind_and_for_copies() {
        let mut budget = Budget::new(64, 1, 64);
        assert_eq!(budget.lease_room(Kind::Cpu, 0), 48);
        budget.charge_lease(Kind::Cpu, 48);
        assert_eq!((budget.lease_room(Kind::Cpu, 0), budget.lease_room(Kind::Nic, 0)), (0, 8));
        assert_eq!([1, 2, 3].map(lease_shares), [(1, 1), (1, 2), (1, 2)]);
    }

    #[test]
    fn a_refusal_shrinks_to_what_is_held_until_free_space_is_read_again() {
        let (mut budget, now) = (Budget::new(64, 1, 64), Instant::now());
        budget.held = 24;
        budget.shrink(8, false, 1, now);
        assert_eq!((budget.limit, budget.stream_slot(0)), (24, 3));
        assert!(!budget.claim_regrow(now));
        assert!(budget.claim_regrow(now + REGROW_AFTER));
        budget.regrow(Some(16));
        assert_eq!(budget.limit, 40);
        budget.regrow(Some(1000));
        assert_eq!(budget.limit, 64);
    }
}

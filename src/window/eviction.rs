//! Which slot to evict. No driver, no lock, no clock.
//!
//! A new slot joins the *fresh* queue. If it has been reused by the time it reaches the front, it
//! moves to the *steady* queue, which gives up slots only while it holds more than its share or
//! nothing else is left. A scan reuses nothing, so it recycles its own slots.

use std::collections::BTreeMap;

/// A slot made ahead counts as abandoned once this many others have been queued after it.
const PATIENCE: u64 = 64;

/// What the policy asks about a slot.
pub(super) trait Usage {
    /// Whether it was reused since the last call.
    fn take_reused(&self, slot: usize) -> bool;
    /// Whether it was made ahead of a stream that has yet to reach it.
    fn is_awaited(&self, slot: usize) -> bool;
    /// Whether a copy is using it now.
    fn is_busy(&self, slot: usize) -> bool;
}

#[derive(Clone, Copy)]
struct Ticket {
    turn: u64,
    steady: bool,
    bytes: u64,
}

/// The resident slots that no lease holds, in the order in which they would go.
pub(super) struct Queues {
    fresh: BTreeMap<u64, usize>,
    steady: BTreeMap<u64, usize>,
    steady_bytes: u64,
    tickets: Vec<Option<Ticket>>,
    turn: u64,
}

impl Queues {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            fresh: BTreeMap::new(),
            steady: BTreeMap::new(),
            steady_bytes: 0,
            tickets: vec![None; slots],
            turn: 0,
        }
    }

    pub(super) fn steady_bytes(&self) -> u64 {
        self.steady_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.steady.is_empty()
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = usize> {
        self.fresh.values().chain(self.steady.values()).copied()
    }

    pub(super) fn push(&mut self, slot: usize, bytes: u64) {
        self.enqueue(slot, bytes, false);
    }

    fn enqueue(&mut self, slot: usize, bytes: u64, steady: bool) {
        self.turn += 1;
        self.tickets[slot] = Some(Ticket { turn: self.turn, steady, bytes });
        if steady {
            self.steady_bytes += bytes;
            self.steady.insert(self.turn, slot);
        } else {
            self.fresh.insert(self.turn, slot);
        }
    }

    /// Takes a slot out, if it is queued, and returns its size.
    pub(super) fn remove(&mut self, slot: usize) -> u64 {
        let Some(ticket) = self.tickets[slot].take() else { return 0 };
        if ticket.steady {
            self.steady_bytes -= ticket.bytes;
            self.steady.remove(&ticket.turn);
        } else {
            self.fresh.remove(&ticket.turn);
        }
        ticket.bytes
    }

    fn promote(&mut self, slot: usize) {
        let bytes = self.remove(slot);
        self.enqueue(slot, bytes, true);
    }

    /// The next slot to go from a window of `limit` bytes. Only an `urgent` need takes one that
    /// is awaited, busy, or within the steady share.
    pub(super) fn victim(&mut self, usage: &impl Usage, limit: u64, urgent: bool) -> Option<usize> {
        if let Some(slot) = self.spent(usage) {
            return Some(slot);
        }
        let crowded = self.steady_bytes > limit - limit / 4 || self.steady.len() > self.tickets.len() * 3 / 4;
        if crowded && let Some(slot) = self.least_steady(usage).filter(|&slot| !usage.is_busy(slot)) {
            return Some(slot);
        }
        if !urgent {
            return None;
        }
        let newest_idle = self.fresh.values().rev().find(|&&slot| !usage.is_busy(slot));
        newest_idle.or(self.fresh.values().next()).copied().or_else(|| self.least_steady(usage))
    }

    /// The oldest fresh slot that has served its purpose. Promotes the reused ones on the way.
    fn spent(&mut self, usage: &impl Usage) -> Option<usize> {
        let mut from = 0;
        while let Some((&turn, &slot)) = self.fresh.range(from..).next() {
            from = turn + 1;
            let awaited = usage.is_awaited(slot) && self.turn - turn < PATIENCE;
            if usage.take_reused(slot) {
                self.promote(slot);
            } else if !awaited && !usage.is_busy(slot) {
                return Some(slot);
            }
        }
        None
    }

    /// Second chance: each slot that was reused goes to the back, once.
    fn least_steady(&mut self, usage: &impl Usage) -> Option<usize> {
        for _ in 0..self.steady.len() {
            let slot = *self.steady.values().next()?;
            if !usage.take_reused(slot) {
                break;
            }
            self.promote(slot);
        }
        self.steady.values().next().copied()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::HashSet};

    use super::*;

    #[derive(Default)]
    struct Marks {
        reused: RefCell<HashSet<usize>>,
        awaited: Vec<usize>,
        busy: Vec<usize>,
    }

    impl Usage for Marks {
        fn take_reused(&self, slot: usize) -> bool {
            self.reused.borrow_mut().remove(&slot)
        }
        fn is_awaited(&self, slot: usize) -> bool {
            self.awaited.contains(&slot)
        }
        fn is_busy(&self, slot: usize) -> bool {
            self.busy.contains(&slot)
        }
    }

    fn four_slots() -> Queues {
        let mut queues = Queues::new(16);
        (0..4).for_each(|slot| queues.push(slot, 1));
        queues
    }

    #[test]
    fn a_scan_recycles_its_own_slots() {
        let (mut queues, marks) = (four_slots(), Marks::default());
        marks.reused.borrow_mut().extend([0, 2]);
        for _ in 0..1000 {
            let slot = queues.victim(&marks, 4, true).unwrap();
            assert!(slot == 1 || slot == 3);
            queues.remove(slot);
            queues.push(slot, 1);
        }
    }

    #[test]
    fn steady_slots_yield_past_their_share_and_the_unused_go_first() {
        let (mut queues, marks) = (four_slots(), Marks::default());
        marks.reused.borrow_mut().extend(0..4);
        assert_eq!(queues.victim(&marks, 8, false), None);
        marks.reused.borrow_mut().extend([0, 1]);
        assert_eq!(queues.victim(&marks, 4, false), Some(2));
    }

    #[test]
    fn only_an_urgent_need_takes_an_awaited_or_busy_slot() {
        let mut queues = four_slots();
        let marks = Marks { busy: vec![0, 1], awaited: vec![2, 3], ..Marks::default() };
        assert_eq!(queues.victim(&marks, 4, false), None);
        assert_eq!(queues.victim(&marks, 4, true), Some(3));
        queues.remove(2);
        queues.remove(3);
        assert_eq!(queues.victim(&marks, 4, true), Some(0));
    }
}

//! Which slot to evict: a segmented LRU. No driver, no lock, no clock.
//!
//! A new slot joins the *probation* queue. If it has been reused by the time it reaches the front,
//! it moves to the *protected* queue, which gives up slots only while it holds more than its share
//! or nothing else is left. A scan reuses nothing, so it recycles its own slots.

use std::collections::BTreeMap;

/// A slot mapped ahead counts as abandoned once this many others have been queued after it.
const PREFETCH_LIFETIME: u64 = 64;

/// What the policy asks about a slot.
pub(super) trait Usage {
    /// Whether it was reused since the last call.
    fn take_reused(&self, slot: usize) -> bool;
    /// Whether it was mapped ahead of a scan that has yet to reach it.
    fn is_prefetched(&self, slot: usize) -> bool;
    /// Whether a copy is using it now.
    fn is_busy(&self, slot: usize) -> bool;
}

#[derive(Clone, Copy)]
struct Position {
    sequence: u64,
    protected: bool,
    bytes: u64,
}

/// The resident slots that no lease holds, in the order in which they would go.
#[derive(Default)]
pub(super) struct EvictionOrder {
    probation: BTreeMap<u64, usize>,
    protected: BTreeMap<u64, usize>,
    protected_bytes: u64,
    positions: Vec<Option<Position>>,
    sequence: u64,
}

impl EvictionOrder {
    pub fn new(slots: usize) -> Self {
        Self {
            positions: vec![None; slots],
            ..Self::default()
        }
    }

    pub fn protected_bytes(&self) -> u64 {
        self.protected_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.probation.is_empty() && self.protected.is_empty()
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.probation
            .values()
            .chain(self.protected.values())
            .copied()
    }

    pub fn push(&mut self, slot: usize, bytes: u64) {
        self.enqueue(slot, bytes, false);
    }

    fn enqueue(&mut self, slot: usize, bytes: u64, protected: bool) {
        self.sequence += 1;
        self.positions[slot] = Some(Position {
            sequence: self.sequence,
            protected,
            bytes,
        });
        if protected {
            self.protected_bytes += bytes;
            self.protected.insert(self.sequence, slot);
        } else {
            self.probation.insert(self.sequence, slot);
        }
    }

    /// Takes a slot out, if it is queued, and returns its size.
    pub fn remove(&mut self, slot: usize) -> Option<u64> {
        let position = self.positions[slot].take()?;
        if position.protected {
            self.protected_bytes -= position.bytes;
            self.protected.remove(&position.sequence);
        } else {
            self.probation.remove(&position.sequence);
        }
        Some(position.bytes)
    }

    fn promote(&mut self, slot: usize) {
        let bytes = self.remove(slot).unwrap_or(0);
        self.enqueue(slot, bytes, true);
    }

    /// The next slot to go from a window of `limit` bytes. Only an `urgent` need takes one that
    /// is prefetched, busy, or within the protected share.
    pub fn next_victim(&mut self, usage: &impl Usage, limit: u64, urgent: bool) -> Option<usize> {
        if let Some(slot) = self.oldest_unwanted(usage) {
            return Some(slot);
        }
        let crowded = self.protected_bytes > limit - limit / 4
            || self.protected.len() > self.positions.len() * 3 / 4;
        if crowded
            && let Some(slot) = self
                .oldest_protected(usage)
                .filter(|&slot| !usage.is_busy(slot))
        {
            return Some(slot);
        }
        if !urgent {
            return None;
        }
        let newest_idle = self
            .probation
            .values()
            .rev()
            .find(|&&slot| !usage.is_busy(slot));
        newest_idle
            .or(self.probation.values().next())
            .copied()
            .or_else(|| self.oldest_protected(usage))
    }

    /// Returns the oldest slot on probation that nothing is about to use. It promotes the reused
    /// ones that it passes.
    fn oldest_unwanted(&mut self, usage: &impl Usage) -> Option<usize> {
        let mut from = 0;
        while let Some((&sequence, &slot)) = self.probation.range(from..).next() {
            from = sequence + 1;
            let prefetched =
                usage.is_prefetched(slot) && self.sequence - sequence < PREFETCH_LIFETIME;
            if usage.take_reused(slot) {
                self.promote(slot);
            } else if !prefetched && !usage.is_busy(slot) {
                return Some(slot);
            }
        }
        None
    }

    /// Returns the oldest protected slot. Each one that was reused first goes to the back, once.
    fn oldest_protected(&mut self, usage: &impl Usage) -> Option<usize> {
        for _ in 0..self.protected.len() {
            let slot = *self.protected.values().next()?;
            if !usage.take_reused(slot) {
                break;
            }
            self.promote(slot);
        }
        self.protected.values().next().copied()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::HashSet};

    use super::*;

    #[derive(Default)]
    struct Marks {
        reused: RefCell<HashSet<usize>>,
        prefetched: Vec<usize>,
        busy: Vec<usize>,
    }

    impl Usage for Marks {
        fn take_reused(&self, slot: usize) -> bool {
            self.reused.borrow_mut().remove(&slot)
        }
        fn is_prefetched(&self, slot: usize) -> bool {
            self.prefetched.contains(&slot)
        }
        fn is_busy(&self, slot: usize) -> bool {
            self.busy.contains(&slot)
        }
    }

    fn four_slots() -> EvictionOrder {
        let mut order = EvictionOrder::new(16);
        for slot in 0..4 {
            order.push(slot, 1);
        }
        order
    }

    #[test]
    fn a_scan_recycles_its_own_slots() {
        let mut order = four_slots();
        let marks = Marks::default();
        marks.reused.borrow_mut().extend([0, 2]);
        for _ in 0..1000 {
            let slot = order.next_victim(&marks, 4, true).unwrap();
            assert!(slot == 1 || slot == 3);
            order.remove(slot);
            order.push(slot, 1);
        }
    }

    #[test]
    fn protected_slots_yield_past_their_share_and_the_unused_go_first() {
        let mut order = four_slots();
        let marks = Marks::default();
        marks.reused.borrow_mut().extend(0..4);
        assert_eq!(order.next_victim(&marks, 8, false), None);
        marks.reused.borrow_mut().extend([0, 1]);
        assert_eq!(order.next_victim(&marks, 4, false), Some(2));
    }

    #[test]
    fn only_an_urgent_need_takes_a_prefetched_or_busy_slot() {
        let mut order = four_slots();
        let marks = Marks {
            busy: vec![0, 1],
            prefetched: vec![2, 3],
            ..Marks::default()
        };
        assert_eq!(order.next_victim(&marks, 4, false), None);
        assert_eq!(order.next_victim(&marks, 4, true), Some(3));
        order.remove(2);
        order.remove(3);
        assert_eq!(order.next_victim(&marks, 4, true), Some(0));
    }
}

//! Admits only as many faulting threads as the window can serve.
//!
//! A raw access guards no slot. If more threads want slots than there are, each one's is evicted
//! before it has used it. So a thread that keeps faulting is served only during its turn. The
//! others sleep in their handlers meanwhile, and get their turns in the order in which they came.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

/// How long a turn lasts. It must far outlast mapping a thread's slots again, which each turn may
/// start with.
const TURN: Duration = Duration::from_millis(5);
/// A copy needs two slots at once. The third lets it move on without evicting a slot that is in
/// use.
const SLOTS_PER_THREAD: u64 = 3;
/// A thread that has not been served for this long needs no turn for its next fault, which may be
/// its only one.
const QUIET: Duration = Duration::from_millis(50);

struct Turn {
    thread: i32,
    ends: Instant,
    /// Whether the thread has been woken in this turn.
    has_begun: bool,
}

struct Waiting<F> {
    thread: i32,
    needs_turn: bool,
    fault: F,
}

/// The faults that have not been begun, and the threads that have their turn.
pub(super) struct Turns<F> {
    /// The oldest comes first.
    waiting: VecDeque<Waiting<F>>,
    running: Vec<Turn>,
    last_served: HashMap<i32, Instant>,
    /// How many slots the window could hold at the last fault.
    slots: u64,
}

impl<F> Default for Turns<F> {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            last_served: HashMap::new(),
            slots: 0,
        }
    }
}

impl<F> Turns<F> {
    pub(super) fn push(&mut self, thread: i32, fault: F, now: Instant) {
        self.last_served
            .retain(|_, &mut served| now - served < QUIET);
        self.waiting.push_back(Waiting {
            thread,
            needs_turn: self.last_served.contains_key(&thread),
            fault,
        });
    }

    /// Takes the oldest fault that may be served now. One whose slot another thread has brought in
    /// meanwhile evicts nothing, and so needs no turn.
    pub(super) fn pop(&mut self, now: Instant, is_resident: impl Fn(&F) -> bool) -> Option<F> {
        self.running.retain(|turn| turn.ends > now);
        let has_room = (self.running.len() as u64) < (self.slots / SLOTS_PER_THREAD).max(1);
        let lacks_turn = |waiting: &Waiting<F>| {
            let has_turn = self
                .running
                .iter()
                .any(|turn| turn.thread == waiting.thread);
            waiting.needs_turn && !has_turn && !is_resident(&waiting.fault)
        };
        let index = self
            .waiting
            .iter()
            .position(|waiting| has_room || !lacks_turn(waiting))?;
        let waiting = self.waiting.remove(index)?;
        if has_room && lacks_turn(&waiting) {
            self.running.push(Turn {
                thread: waiting.thread,
                ends: now + TURN,
                has_begun: false,
            });
        }
        Some(waiting.fault)
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns when the next turn ends, if any fault is waiting for that.
    pub(super) fn next_change(&self) -> Option<Instant> {
        self.running
            .iter()
            .map(|turn| turn.ends)
            .min()
            .filter(|_| self.has_waiting())
    }

    /// Records that a thread's fault has been served, and how many slots the window can hold. A
    /// turn counts from its first, however long that took to map.
    pub(super) fn record_served(&mut self, thread: i32, slots: u64, now: Instant) {
        self.slots = slots;
        self.last_served.insert(thread, now);
        if let Some(turn) = self
            .running
            .iter_mut()
            .find(|turn| turn.thread == thread && !turn.has_begun)
        {
            *turn = Turn {
                thread,
                ends: now + TURN,
                has_begun: true,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    /// Has some threads fault, and returns those that may be served.
    fn fault(turns: &mut Turns<i32>, threads: &[i32], now: Instant) -> Vec<i32> {
        threads
            .iter()
            .for_each(|&thread| turns.push(thread, thread, now));
        let served = Vec::from_iter(iter::from_fn(|| turns.pop(now, |_| false)));
        served
            .iter()
            .for_each(|&thread| turns.record_served(thread, 2 * SLOTS_PER_THREAD, now));
        served
    }

    #[test]
    fn threads_that_keep_faulting_take_turns_and_others_do_not_wait() {
        let mut turns = Turns::default();
        let start = Instant::now();
        assert_eq!(fault(&mut turns, &[1, 2, 3, 4, 5], start), [1, 2, 3, 4, 5]);
        assert_eq!(fault(&mut turns, &[1, 2, 3, 4, 5], start), [1, 2]);
        assert_eq!(fault(&mut turns, &[2, 6], start + TURN / 2), [2, 6]);
        assert_eq!(turns.next_change(), Some(start + TURN));
        assert_eq!(fault(&mut turns, &[1, 2, 6], start + TURN), [3, 4]);
        assert_eq!(turns.pop(start + TURN, |&thread| thread == 6), Some(6));
        assert_eq!(fault(&mut turns, &[], start + 2 * TURN), [5, 1]);
        assert_eq!(
            fault(&mut turns, &[3, 4, 6], start + 2 * QUIET),
            [2, 3, 4, 6]
        );
        assert_eq!(turns.next_change(), None);
    }
}

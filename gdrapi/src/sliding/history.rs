//! Sees when a thread keeps faulting without getting anywhere, and says what will get it further.
//!
//! A slot can be evicted again before the thread that faulted has run, and one instruction can need
//! several slots at once. Both show as faults with the same registers.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// Two operands that each cross a page boundary.
const MAX_ADDRESSES: usize = 4;
/// How long slots are held after a thread's first repeated fault. It doubles with each further one.
const FIRST_HOLD: Duration = Duration::from_micros(100);
const MAX_DOUBLINGS: u32 = 7;
/// A fault that comes this long after the last is a new one, as in a loop that polls a flag.
const FORGET_AFTER: Duration = Duration::from_secs(1);
/// How many threads are remembered before those that have stopped faulting are forgotten.
const MAX_THREADS: usize = 1024;

struct Instruction {
    registers: u64,
    addresses: Vec<usize>,
    repeats: u32,
    last_fault: Instant,
}

/// The instruction at which each thread last faulted.
#[derive(Default)]
pub(super) struct History(HashMap<i32, Instruction>);

impl History {
    /// Records a fault. Returns the addresses to make resident, this one last, and for how long to
    /// hold them once the thread has been woken.
    pub(super) fn record(
        &mut self,
        thread: i32,
        registers: u64,
        address: usize,
    ) -> (Vec<usize>, Duration) {
        let is_recent = |instruction: &Instruction| instruction.last_fault.elapsed() < FORGET_AFTER;
        if self.0.len() > MAX_THREADS {
            self.0.retain(|_, instruction| is_recent(instruction));
        }
        let same = self
            .0
            .remove(&thread)
            .filter(|last| last.registers == registers && is_recent(last));
        let (mut addresses, mut repeats) =
            same.map_or((Vec::new(), 0), |last| (last.addresses, last.repeats));
        if let Some(index) = addresses.iter().position(|&other| other == address) {
            addresses.remove(index);
            repeats += 1;
        } else if addresses.len() == MAX_ADDRESSES {
            addresses.remove(0);
        }
        addresses.push(address);
        self.0.insert(
            thread,
            Instruction {
                registers,
                addresses: addresses.clone(),
                repeats,
                last_fault: Instant::now(),
            },
        );
        let hold = repeats.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            FIRST_HOLD * (1 << doublings.min(MAX_DOUBLINGS))
        });
        (addresses, hold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instruction_gets_all_its_addresses_and_for_longer_each_time_that_it_loses_one() {
        let mut history = History::default();
        let mut fault = |thread, registers, address| {
            let (addresses, hold) = history.record(thread, registers, address);
            (addresses, hold.as_micros())
        };
        assert_eq!(
            [fault(1, 7, 10), fault(1, 7, 20), fault(2, 7, 10)],
            [(vec![10], 0), (vec![10, 20], 0), (vec![10], 0)]
        );
        assert_eq!(
            [fault(1, 7, 10), fault(1, 7, 10), fault(1, 8, 10)],
            [(vec![20, 10], 100), (vec![20, 10], 200), (vec![10], 0)]
        );
    }
}

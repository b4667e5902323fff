//! What copies have cost on this GPU, and which pages they went to. The auto route decides by
//! these.

use std::{ops::Range, sync::Mutex, time::Duration};

use crate::{process::lock, running_median::RunningMedian};

/// The bounds of one thread's crossovers. Up to the first, a resident slot wins on any card.
pub(crate) const WRITE_CROSSOVER: Range<u64> = 16 << 10..512 << 10;
pub(crate) const READ_CROSSOVER: Range<u64> = 1 << 10..512 << 10;

/// Copies up to this size are faster through a slot even on the first store to its pages, so a
/// sequential run of them counts as repeated use.
pub(crate) const SEQUENTIAL: u64 = 64 << 10;

/// What one more run of a batch costs in a resident slot. A read waits for the bus.
const WINDOW_WRITE_NANOS: u64 = 30;
const WINDOW_READ_NANOS: u64 = 700;

/// Engine copies up to this size show its latency, and those of sixteen times it show its rate.
const LATENCY_BOUND: u64 = 4 << 10;
/// Pages whose use is tracked at one time.
const TRACKED: usize = 4096;

fn picos_per_byte(time: Duration, bytes: u64) -> u64 {
    time.as_nanos() as u64 * 1000 / bytes
}

#[derive(Clone, Copy, Default)]
struct PageUses {
    page: u64,
    uses: u64,
    last: u64,
}

/// Recent small copies that found no slot.
#[derive(Default)]
struct RecentMisses {
    pages: Vec<PageUses>,
    clock: u64,
    /// Where the last one ended, and how many have followed each other so.
    next: u64,
    streak: u64,
}

pub(crate) struct Costs {
    engine_nanos: RunningMedian,
    /// Picoseconds for each byte.
    engine_rate: RunningMedian,
    write_rate: RunningMedian,
    read_rate: RunningMedian,
    misses: Mutex<RecentMisses>,
}

impl Costs {
    /// Starts from an H100's figures.
    pub fn new() -> Self {
        let misses = RecentMisses {
            pages: vec![PageUses::default(); TRACKED],
            ..RecentMisses::default()
        };
        Self {
            engine_nanos: RunningMedian::new(7000),
            engine_rate: RunningMedian::new(90),
            write_rate: RunningMedian::new(90),
            read_rate: RunningMedian::new(1200),
            misses: Mutex::new(misses),
        }
    }

    pub fn record_engine_copy(&self, bytes: u64, time: Duration) {
        if bytes <= LATENCY_BOUND {
            self.engine_nanos.sample(time.as_nanos() as u64);
        } else if (16 * LATENCY_BOUND..=WRITE_CROSSOVER.end).contains(&bytes) {
            let moving = time.saturating_sub(Duration::from_nanos(self.engine_nanos.get()));
            self.engine_rate.sample(picos_per_byte(moving, bytes));
        }
    }

    pub fn record_window_copy(&self, read: bool, bytes: u64, time: Duration) {
        let rate = if read {
            &self.read_rate
        } else {
            &self.write_rate
        };
        rate.sample(picos_per_byte(time, bytes));
    }

    /// The size up to which a resident slot beats the engine.
    pub fn crossover(&self, read: bool) -> u64 {
        let (rate, bounds) = if read {
            (&self.read_rate, READ_CROSSOVER)
        } else {
            (&self.write_rate, WRITE_CROSSOVER)
        };
        let slower_by = rate.get().saturating_sub(self.engine_rate.get()).max(1);
        (self.engine_nanos.get() * 1000 / slower_by).clamp(bounds.start, bounds.end)
    }

    /// About how long one thread takes over a batch whose runs are all in resident slots.
    pub fn window_batch(&self, read: bool, runs: u64, bytes: u64) -> Duration {
        let (per_run, rate) = if read {
            (WINDOW_READ_NANOS, &self.read_rate)
        } else {
            (WINDOW_WRITE_NANOS, &self.write_rate)
        };
        Duration::from_nanos(runs * per_run + bytes.saturating_mul(rate.get()) / 1000)
    }

    /// How many small engine copies take this long together.
    pub fn engine_copies_in(&self, time: Duration) -> u64 {
        time.as_nanos() as u64 / self.engine_nanos.get()
    }

    /// After how many engine copies a slot that costs `slot` would have paid for itself.
    pub fn break_even(&self, slot: Duration) -> u64 {
        if slot.is_zero() {
            8
        } else {
            self.engine_copies_in(slot).clamp(4, 4096)
        }
    }

    /// Records a small copy that found no slot. Returns how often its page has been used lately,
    /// or how long its sequential run is. A page that is not used again within `memory` pages
    /// of such copies starts afresh, since its slot would have been evicted too.
    pub fn record_miss(&self, span: &Range<u64>, page: u64, memory: u64) -> u64 {
        let misses = &mut *lock(&self.misses);
        let len = span.end - span.start;
        misses.clock += len.div_ceil(page);
        misses.streak = if span.start == misses.next && len <= SEQUENTIAL {
            misses.streak + 1
        } else {
            1
        };
        misses.next = span.end;
        let page = span.start / page;
        let uses = &mut misses.pages[page as usize % TRACKED];
        let recent = uses.page == page && misses.clock - uses.last <= memory;
        *uses = PageUses {
            page,
            uses: if recent { uses.uses + 1 } else { 1 },
            last: misses.clock,
        };
        uses.uses.max(misses.streak)
    }

    /// Forgets a page's uses, once mapping it has been tried.
    pub fn forget_misses(&self, at: u64, page: u64) {
        let mut misses = lock(&self.misses);
        misses.streak = 0;
        misses.pages[(at / page) as usize % TRACKED].uses = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    #[test]
    fn crossovers_follow_the_costs_seen() {
        let costs = Costs::new();
        assert_eq!(
            (costs.crossover(false), costs.crossover(true)),
            (512 << 10, 6306)
        );
        for _ in 0..200 {
            costs.record_engine_copy(8, 20 * MICRO);
            costs.record_window_copy(false, 100_000, 50 * MICRO);
        }
        assert_eq!(
            (costs.crossover(false), costs.crossover(true)),
            (48_780, 18_018)
        );
    }

    #[test]
    fn one_outlier_moves_little() {
        let costs = Costs::new();
        costs.record_window_copy(true, 4096, Duration::from_secs(1));
        assert!(costs.crossover(true) > 5800);
    }

    #[test]
    fn dearer_slots_need_more_uses() {
        assert_eq!(
            [45, 2031].map(|micros| Costs::new().break_even(micros * MICRO)),
            [6, 290]
        );
    }

    #[test]
    fn a_page_stays_warm_only_while_it_is_used_often() {
        let costs = Costs::new();
        let touch = |page: u64| costs.record_miss(&(page * 100..page * 100 + 8), 100, 2);
        assert_eq!([1, 2, 1, 1, 3, 4, 1].map(touch), [1, 1, 2, 3, 1, 1, 1]);
    }
}

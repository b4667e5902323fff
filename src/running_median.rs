//! An estimate of a cost that threads keep measuring.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A running median. It moves a sixteenth of itself towards each sample, so outliers count little.
pub(crate) struct RunningMedian(AtomicU64);

impl RunningMedian {
    pub fn new(prior: u64) -> Self {
        Self(prior.into())
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn sample(&self, value: u64) {
        let old = self.get();
        self.0.store(
            value.clamp(old - old / 16, old + old / 16 + 1).max(1),
            Relaxed,
        );
    }
}

//! Keeps the host rings of all of an endpoint's connections within one limit.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{MIB, rdma::memory::MIN_RING_LEN};

/// A ring gets its least length even when all of this is taken.
const TOTAL: u64 = 16 * MIB;

/// Holds how many bytes are taken. Each direction of each connection has a clone.
#[derive(Clone, Default)]
pub(crate) struct RingAllowance(Arc<AtomicU64>);

/// The right to a ring of `len` bytes, until it is dropped.
pub(super) struct Share {
    pub len: u64,
    taken: Arc<AtomicU64>,
}

impl RingAllowance {
    /// Takes up to `most` bytes. A ring gets no more than half of what is free, so that peers which
    /// hang leave some for the others.
    pub(super) fn take(&self, most: u64) -> Share {
        let free = TOTAL.saturating_sub(self.0.load(Relaxed));
        let len = most.min(self.fair_len()).min(free / 2).max(MIN_RING_LEN);
        self.0.fetch_add(len, Relaxed);
        Share {
            len,
            taken: self.0.clone(),
        }
    }

    /// Returns how long each ring could be if all shared the total equally. It estimates their
    /// number from this allowance's clones: a lender holds one, and its ring's `Share` another.
    pub(super) fn fair_len(&self) -> u64 {
        (TOTAL / (Arc::strong_count(&self.0) as u64 / 2).max(1)).max(MIN_RING_LEN)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.len, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rings_of_the_most_connections_stay_within_24_mib() {
        let allowance = RingAllowance::default();
        // Each one comes alone, and keeps what it got.
        let held =
            Vec::from_iter((0..2 * 256).map(|_| (allowance.clone(), allowance.take(8 * MIB))));
        assert_eq!(held[0].1.len, 8 * MIB);
        assert!(held.iter().map(|(_, share)| share.len).sum::<u64>() <= 24 * MIB);
        drop(held);
        assert_eq!(allowance.take(8 * MIB).len, 8 * MIB);
    }
}

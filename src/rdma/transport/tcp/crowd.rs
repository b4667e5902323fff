//! Counts the links that are sending, so that together they do not keep too many threads busy.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static SENDING: AtomicU64 = AtomicU64::new(0);

/// Up to this many links may each use all of their sockets for one write.
const UNCROWDED: u64 = 4;

/// Counts one link as sending, until it is dropped.
pub(super) struct Sending(());

impl Sending {
    pub fn begin() -> Self {
        SENDING.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        SENDING.fetch_sub(1, Relaxed);
    }
}

/// Returns over how many of a link's sockets a write should be spread. With more busy threads than
/// cores, more pieces only add wake-ups.
pub(super) fn spread(sockets: u64) -> u64 {
    (UNCROWDED * sockets / SENDING.load(Relaxed).max(1)).clamp(1, sockets)
}

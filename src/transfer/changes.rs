//! Tells cursors whether the bytes that they have read ahead are still current.

use std::sync::{
    Arc,
    atomic::{
        AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

#[derive(Default)]
pub(crate) struct ChangeTracker {
    /// Odd while a cursor holds bytes read ahead. A change then makes it even.
    version: AtomicU64,
    /// How many ranges of the buffer are open to a NIC, which writes without telling us.
    nic_ranges: Arc<AtomicU64>,
}

impl ChangeTracker {
    /// Records that the buffer's bytes may have changed.
    #[inline]
    pub(crate) fn record(&self) {
        let version = self.version.load(SeqCst);
        if version % 2 == 1 {
            _ = self.version.compare_exchange(version, version + 1, SeqCst, Relaxed);
        }
    }

    /// Returns a version that holds until the next change.
    pub(crate) fn watch(&self) -> u64 {
        self.version.fetch_or(1, SeqCst) | 1
    }

    #[inline]
    pub(crate) fn is_unchanged_since(&self, version: u64) -> bool {
        self.version.load(SeqCst) == version
    }

    /// Records that a NIC may write to the buffer until the result is dropped.
    pub(crate) fn open_to_a_nic(&self) -> OpenToNic {
        self.nic_ranges.fetch_add(1, SeqCst);
        self.record();
        OpenToNic(self.nic_ranges.clone())
    }

    pub(super) fn is_open_to_a_nic(&self) -> bool {
        self.nic_ranges.load(SeqCst) > 0
    }
}

pub(crate) struct OpenToNic(Arc<AtomicU64>);

impl Drop for OpenToNic {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

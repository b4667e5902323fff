//! A range that slots are cut from, and its table from page to slot.

use std::{ops::Range, sync::OnceLock};

use super::sync::atomic::{
    AtomicU16,
    Ordering::{Acquire, Release},
};
use crate::range;

/// Pages for each piece of the table. Pieces are allocated on first use.
const LEAF: usize = if cfg!(all(test, gdr_loom)) { 8 } else { 1024 };

/// Who uses a region's slots. Each kind's leases leave room for the other's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Cpu,
    Nic,
}

/// What the window needs to know about a new region.
pub(crate) struct Layout {
    pub(crate) kind: Kind,
    /// The device addresses to be reached.
    pub(crate) range: Range<u64>,
    /// Page-aligned addresses that no slot may cross.
    pub(crate) cuts: Vec<u64>,
    /// Whether a slot stays resident once its last lease is dropped.
    pub(crate) cached: bool,
}

/// One buffer as one kind of user reaches it. Its slots never overlap.
pub(crate) struct Region {
    pub(super) id: u64,
    pub(super) kind: Kind,
    pub(super) cached: bool,
    /// The whole pages of the region.
    pub(super) range: Range<u64>,
    cuts: Vec<u64>,
    page_shift: u32,
    /// For each page, one more than the index of the cell that holds it, or zero.
    table: Box<[OnceLock<Box<[AtomicU16]>>]>,
}

impl Region {
    pub(super) fn new(id: u64, layout: Layout, page: u64) -> Self {
        let Layout { kind, range, mut cuts, cached } = layout;
        let range = range::cover(&range, page);
        cuts.sort_unstable();
        let leaves = ((range::len(&range) / page) as usize).div_ceil(LEAF);
        let table = (0..leaves).map(|_| OnceLock::new()).collect();
        let region = Self { id, kind, cached, range, cuts, page_shift: page.ilog2(), table };
        // loom cannot see the ordering that `OnceLock` gives.
        #[cfg(all(test, gdr_loom))]
        region.record(&region.range, None);
        region
    }

    /// The widest range around `at` that one slot may cover.
    pub(super) fn segment(&self, at: u64) -> Range<u64> {
        let next = self.cuts.partition_point(|&cut| cut <= at);
        let start = next.checked_sub(1).map_or(0, |previous| self.cuts[previous]);
        let end = self.cuts.get(next).copied().unwrap_or(u64::MAX);
        range::intersect(&(start..end), &self.range)
    }

    #[inline]
    fn page(&self, at: u64) -> usize {
        (at.wrapping_sub(self.range.start) >> self.page_shift) as usize
    }

    /// The cell that held `at` a moment ago.
    #[inline]
    pub(super) fn lookup(&self, at: u64) -> Option<usize> {
        let page = self.page(at);
        usize::from(self.table.get(page / LEAF)?.get()?[page % LEAF].load(Acquire)).checked_sub(1)
    }

    /// Whether `at` was resident a moment ago.
    pub(crate) fn is_resident(&self, at: u64) -> bool {
        self.lookup(at).is_some()
    }

    pub(super) fn record(&self, range: &Range<u64>, cell: Option<usize>) {
        let entry = cell.map_or(0, |cell| cell as u16 + 1);
        for page in self.page(range.start)..self.page(range.end) {
            let leaf = self.table[page / LEAF].get_or_init(|| (0..LEAF).map(|_| AtomicU16::new(0)).collect());
            leaf[page % LEAF].store(entry, Release);
        }
    }
}

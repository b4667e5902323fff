//! The host addresses of the sliding mappings, in a form that a signal handler can search.
//!
//! It is a table with one bit for each page. So a search takes the same few loads however many
//! mappings there are or were, and its answer is one atomic load, which cannot be torn.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr,
    sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst},
};

/// No host has smaller pages.
const PAGE: usize = 4096;
/// A leaf covers 4 GiB, with 128 KiB.
const LEAF_WORDS: usize = 1 << 14;
/// Linux maps nothing above 2^48 unless it is asked to.
const LEAVES: usize = (1 << 48) / (PAGE * 64 * LEAF_WORDS);

/// An array that is allocated on first use, and never freed.
struct LazyArray<T, const N: usize>(AtomicPtr<T>);

impl<T, const N: usize> Default for LazyArray<T, N> {
    fn default() -> Self {
        Self(AtomicPtr::default())
    }
}

impl<T: Default, const N: usize> LazyArray<T, N> {
    #[inline]
    fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: the pointer is null, or that of `N` elements which are never freed.
        unsafe { self.0.load(SeqCst).cast::<[T; N]>().as_ref() }?.get(index)
    }

    fn get_or_allocate(&self, index: usize) -> Option<&T> {
        if self.0.load(SeqCst).is_null() {
            // If threads race here, the loser's is never used.
            let new = Vec::from_iter((0..N).map(|_| T::default())).leak();
            _ = self
                .0
                .compare_exchange(ptr::null_mut(), new.as_mut_ptr(), SeqCst, SeqCst);
        }
        self.get(index)
    }
}

static TABLE: LazyArray<LazyArray<AtomicU64, LEAF_WORDS>, LEAVES> =
    LazyArray(AtomicPtr::new(ptr::null_mut()));

/// Whether an address is in a sliding mapping. It is async-signal-safe.
#[inline]
pub fn is_served(address: usize) -> bool {
    let page = address / PAGE;
    let word = TABLE
        .get(page / 64 / LEAF_WORDS)
        .and_then(|leaf| leaf.get(page / 64 % LEAF_WORDS));
    word.is_some_and(|word| word.load(SeqCst) >> (page % 64) & 1 == 1)
}

/// Forgets every range. It is async-signal-safe.
pub(super) fn clear() {
    TABLE.0.store(ptr::null_mut(), SeqCst);
}

/// Makes `is_served` true of whole pages until it is dropped.
pub(super) struct ServedRange {
    pages: Range<usize>,
}

impl ServedRange {
    pub(super) fn new(addresses: Range<usize>) -> Self {
        let range = Self {
            pages: addresses.start / PAGE..addresses.end.div_ceil(PAGE),
        };
        range
            .words()
            .for_each(|(word, bits)| _ = word.fetch_or(bits, SeqCst));
        range
    }

    /// Returns each word of the table that the pages touch, with their bits in it.
    fn words(&self) -> impl Iterator<Item = (&'static AtomicU64, u64)> {
        let Range { start, end } = self.pages;
        (start / 64..end.div_ceil(64)).filter_map(move |index| {
            let below = start.saturating_sub(64 * index);
            let above = (64 * index + 64).saturating_sub(end);
            let word = TABLE
                .get_or_allocate(index / LEAF_WORDS)?
                .get_or_allocate(index % LEAF_WORDS)?;
            Some((word, u64::MAX << below & u64::MAX >> above))
        })
    }
}

impl Drop for ServedRange {
    fn drop(&mut self) {
        self.words()
            .for_each(|(word, bits)| _ = word.fetch_and(!bits, SeqCst));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_range_serves_its_own_pages_across_words_and_leaves() {
        let leaf = PAGE * 64 * LEAF_WORDS;
        for pages in [1, 63, 64, 65, 200] {
            let addresses = leaf - 3 * PAGE..leaf + (pages - 1) * PAGE - 2 * PAGE;
            let neighbour = ServedRange::new(addresses.end + PAGE..addresses.end + 2 * PAGE);
            let range = ServedRange::new(addresses.clone());
            let edges = [
                addresses.start - 1,
                addresses.start,
                addresses.end - 1,
                addresses.end,
            ];
            assert_eq!(edges.map(is_served), [false, true, true, false], "{pages}");
            drop(range);
            assert!(!edges.into_iter().any(is_served) && is_served(addresses.end + PAGE));
            drop(neighbour);
        }
        assert!(!is_served(usize::MAX));
    }

    /// The start of one range with the end of the other would take in the gap.
    #[test]
    fn the_gap_between_two_ranges_that_take_turns_is_never_served() {
        let [low, gap, high] = [0, 1, 2].map(|page| (1 << 40) + page * PAGE);
        thread::scope(|scope| {
            let turns = scope.spawn(|| {
                for start in [low, high].into_iter().cycle().take(200_000) {
                    drop(ServedRange::new(start..start + PAGE));
                }
            });
            while !turns.is_finished() {
                assert!(!is_served(gap));
            }
        });
    }
}

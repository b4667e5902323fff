//! A best-fit allocator of ranges, in which every operation takes logarithmic time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::range;

/// The free ranges of some arenas, each numbered by the caller. Ranges that adjoin in one arena
/// merge.
#[derive(Default)]
pub(crate) struct FreeList {
    page: u64,
    /// From an arena and a range's start to its end.
    ends: BTreeMap<(u64, u64), u64>,
    /// Each range's length, arena and start.
    by_len: BTreeSet<(u64, u64, u64)>,
    /// The same, by the length of the range's longest part within one page.
    by_len_in_page: BTreeSet<(u64, u64, u64)>,
}

impl FreeList {
    pub fn new(page: u64) -> Self {
        Self {
            page,
            ..Self::default()
        }
    }

    /// The parts of a range in its first page and in its second. No later part is longer.
    fn parts_in_pages(&self, free: &Range<u64>) -> [Range<u64>; 2] {
        let second = range::floor(free.start, self.page) + self.page;
        [free.start..second, second..second + self.page].map(|page| range::intersect(&page, free))
    }

    /// A range's keys in `by_len` and in `by_len_in_page`.
    fn keys(&self, arena: u64, free: &Range<u64>) -> [(u64, u64, u64); 2] {
        let [first, second] = self.parts_in_pages(free).map(|part| range::len(&part));
        [range::len(free), first.max(second)].map(|len| (len, arena, free.start))
    }

    fn insert(&mut self, arena: u64, free: Range<u64>) {
        if !free.is_empty() {
            let [len, len_in_page] = self.keys(arena, &free);
            self.ends.insert((arena, free.start), free.end);
            self.by_len.insert(len);
            self.by_len_in_page.insert(len_in_page);
        }
    }

    /// Removes the free range that begins at `start`, if there is one.
    pub fn remove(&mut self, arena: u64, start: u64) -> Option<Range<u64>> {
        let free = start..self.ends.remove(&(arena, start))?;
        let [len, len_in_page] = self.keys(arena, &free);
        self.by_len.remove(&len);
        self.by_len_in_page.remove(&len_in_page);
        Some(free)
    }

    /// Takes `len` bytes, which must not be zero, and returns their arena and range. They lie
    /// within one page if they fit one.
    pub fn take(&mut self, len: u64) -> Option<(u64, Range<u64>)> {
        let candidates = if len <= self.page {
            &self.by_len_in_page
        } else {
            &self.by_len
        };
        let &(_, arena, start) = candidates.range((len, 0, 0)..).next()?;
        let free = self.remove(arena, start)?;
        let in_page = self
            .parts_in_pages(&free)
            .into_iter()
            .find(|part| range::len(part) >= len);
        let start = in_page.map_or(start, |part| part.start);
        self.insert(arena, free.start..start);
        self.insert(arena, start + len..free.end);
        Some((arena, start..start + len))
    }

    /// Frees a range, and returns the free range that it has become part of.
    pub fn free(&mut self, arena: u64, freed: Range<u64>) -> Range<u64> {
        let before = self
            .ends
            .range((arena, 0)..(arena, freed.start))
            .next_back();
        let before = before
            .filter(|(_, end)| **end == freed.start)
            .map(|(&(_, start), _)| start);
        let start = before
            .and_then(|start| self.remove(arena, start))
            .map_or(freed.start, |before| before.start);
        let end = self
            .remove(arena, freed.end)
            .map_or(freed.end, |after| after.end);
        self.insert(arena, start..end);
        start..end
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGE: u64 = 16;
    const ARENA: u64 = 100;

    proptest! {
        #![proptest_config(crate::seeded(9))]

        #[test]
        fn it_takes_only_free_bytes_and_fails_only_where_none_fit(steps in prop::collection::vec((1..40_u64, 0..12_usize), 60)) {
            let mut list = FreeList::new(PAGE);
            let mut taken = Vec::<(u64, Range<u64>)>::new();
            for arena in 0..2 { _ = list.free(arena, 0..ARENA); }
            for (len, victim) in steps {
                if victim < taken.len() {
                    let (arena, range) = taken.swap_remove(victim);
                    list.free(arena, range);
                }
                let fits = |arena: u64, range: &Range<u64>| {
                    let overlaps = |(other, used): &(u64, Range<u64>)| *other == arena && !range::intersect(used, range).is_empty();
                    let in_one_page = range.start / PAGE == (range.end - 1) / PAGE;
                    range.end <= ARENA && !taken.iter().any(overlaps) && (len > PAGE || in_one_page)
                };
                match list.take(len) {
                    Some((arena, range)) => {
                        prop_assert!(range::len(&range) == len && fits(arena, &range));
                        taken.push((arena, range));
                    }
                    None => prop_assert!(!(0..2 * ARENA).any(|at| fits(at / ARENA, &(at % ARENA..at % ARENA + len)))),
                }
            }
            for (arena, range) in taken { _ = list.free(arena, range); }
            prop_assert_eq!([0, 1].map(|arena| list.remove(arena, 0)), [Some(0..ARENA), Some(0..ARENA)]);
        }
    }
}

//! An index of ranges that may overlap.

use std::{collections::BTreeMap, iter, ops::Range};

use crate::range;

/// Finds the ranges that overlap a given one.
///
/// Ranges are grouped by the power of two of their length and sorted by their start. Within a
/// group, only those that start shortly before a query can reach into it, so one long range does
/// not make queries scan all the short ones.
pub(crate) struct IntervalIndex<T> {
    /// From a group, a start and a value to the range's end.
    ends: BTreeMap<(u32, u64, T), u64>,
}

impl<T> Default for IntervalIndex<T> {
    fn default() -> Self {
        Self {
            ends: BTreeMap::new(),
        }
    }
}

/// `T::default()` must be the least value, as it is for unsigned integers.
impl<T: Copy + Default + Ord> IntervalIndex<T> {
    fn key(range: &Range<u64>, value: T) -> (u32, u64, T) {
        (range::len(range).max(1).ilog2(), range.start, value)
    }

    pub fn insert(&mut self, range: &Range<u64>, value: T) {
        self.ends.insert(Self::key(range, value), range.end);
    }

    pub fn remove(&mut self, range: &Range<u64>, value: T) {
        self.ends.remove(&Self::key(range, value));
    }

    /// Returns the values whose ranges share a byte with `query`, in no particular order.
    pub fn overlapping(&self, query: &Range<u64>) -> impl Iterator<Item = T> + use<'_, T> {
        let Range { start, end } = *query;
        let group_from = |least| {
            self.ends
                .range((least, 0, T::default())..)
                .next()
                .map(|(key, _)| key.0)
        };
        iter::successors(group_from(0), move |group| group_from(group + 1)).flat_map(move |group| {
            let lowest = start.saturating_sub(u64::MAX >> (63 - group));
            let candidates = self
                .ends
                .range((group, lowest, T::default())..(group, end, T::default()));
            candidates
                .filter(move |(key, last)| key.1.max(start) < end.min(**last))
                .map(|(key, _)| key.2)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_range() -> impl Strategy<Value = Range<u64>> {
        (0..300_u64, prop_oneof![0..4_u64, 0..200_u64]).prop_map(|(start, len)| start..start + len)
    }

    proptest! {
        #![proptest_config(crate::seeded(9))]

        #[test]
        fn a_query_finds_what_a_scan_finds(ranges in prop::collection::vec(any_range(), 0..40), query in any_range()) {
            let mut index = IntervalIndex::default();
            for (value, range) in ranges.iter().enumerate() { index.insert(range, value); }
            for (value, range) in ranges.iter().enumerate().step_by(3) { index.remove(range, value); }
            let overlaps = |&value: &usize| value % 3 != 0 && !range::intersect(&ranges[value], &query).is_empty();
            let mut found: Vec<_> = index.overlapping(&query).collect();
            found.sort_unstable();
            prop_assert_eq!(found, (0..ranges.len()).filter(overlaps).collect::<Vec<_>>());
        }
    }
}

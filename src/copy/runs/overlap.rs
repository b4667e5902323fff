//! Finding and removing the bytes that two runs of a list both write.

use std::{collections::BinaryHeap, ops::Range};

use super::{RUNS_PER_THREAD, Run, RunList};
use crate::range;

/// A long list is searched in this many buckets, each for an equal stretch of addresses.
const BUCKETS: usize = 128;
/// The threads deal it into those in this many shares.
const SHARES: usize = 32;
/// A bitmap is faster than sorting while it has no more bits than this for each range.
const BITS_PER_RANGE: u64 = 1024;

/// Marks each unit of `2^shift` bytes in `hull` that the ranges cover, and says whether any is
/// marked twice.
fn overlap_in_bitmap(ranges: &[Range<u64>], hull: &Range<u64>, shift: u32) -> bool {
    let mut words = vec![0_u64; (range::len(hull) >> shift).div_ceil(64) as usize];
    for range in ranges {
        let mut bit = (range.start - hull.start) >> shift;
        let end = (range.end - hull.start) >> shift;
        while bit < end {
            let count = (end - bit).min(64 - bit % 64);
            let mask = u64::MAX >> (64 - count) << (bit % 64);
            let word = &mut words[bit as usize / 64];
            if *word & mask != 0 {
                return true;
            }
            *word |= mask;
            bit += count;
        }
    }
    false
}

/// Says whether any two ranges overlap, and returns their hull. None of them is empty.
fn overlap_and_hull(mut ranges: Vec<Range<u64>>) -> (bool, Range<u64>) {
    let mut hull = ranges.first().cloned().unwrap_or_default();
    let origin = hull.start;
    let mut edges = 0;
    for range in &ranges {
        hull = range::hull(&hull, range);
        edges |= range.start.wrapping_sub(origin) | range.end.wrapping_sub(origin);
    }
    // Blocks of one size start and end at multiples of it, and so need one bit each.
    let shift = edges.trailing_zeros().min(63);
    if range::len(&hull) >> shift <= BITS_PER_RANGE * ranges.len() as u64 {
        return (overlap_in_bitmap(&ranges, &hull, shift), hull);
    }
    ranges.sort_unstable_by_key(|range| range.start);
    let overlaps = ranges.windows(2).any(|pair| pair[0].end > pair[1].start);
    (overlaps, hull)
}

/// Deals the destinations of some runs into the buckets in which they start.
fn deal(list: &RunList, indices: Range<usize>) -> Vec<Vec<Range<u64>>> {
    let whole = if list.is_read {
        &list.summary.on_host
    } else {
        &list.summary.on_device
    };
    let stretch = (range::len(whole) / BUCKETS as u64 + 1).next_power_of_two();
    let mut buckets = vec![Vec::new(); BUCKETS];
    let used = &mut buckets[..range::len(whole).div_ceil(stretch) as usize];
    let likely = indices.len() / used.len() * 5 / 4;
    used.iter_mut().for_each(|bucket| bucket.reserve(likely));
    for run in indices
        .map(|index| list.get(index))
        .filter(|run| run.len > 0)
    {
        let destination = run.destination(list.is_read);
        let bucket = (destination.start - whole.start) >> stretch.ilog2();
        buckets[bucket as usize].push(destination);
    }
    buckets
}

/// Whether any two destinations overlap.
pub(super) fn exists(list: &RunList) -> bool {
    if list.count < 2 * RUNS_PER_THREAD {
        let destinations = list.iter().map(|run| run.destination(list.is_read));
        return overlap_and_hull(destinations.collect()).0;
    }
    let shares = SHARES.min(list.count / RUNS_PER_THREAD);
    let team = list.team.at_most(shares);
    let first_of = |share| list.count * share / shares;
    let dealt = team.map(shares, |share| {
        deal(list, first_of(share)..first_of(share + 1))
    });
    let searched = team.map(BUCKETS, |bucket| {
        overlap_and_hull(Vec::from_iter(dealt.iter().map(|share| &share[bucket][..])).concat())
    });
    let (overlaps, mut hulls): (Vec<_>, Vec<_>) = searched.into_iter().unzip();
    // A run may reach from its own bucket into later ones.
    hulls.retain(|hull| !hull.is_empty());
    overlaps.contains(&true) || overlap_and_hull(hulls).0
}

/// Whether any two of these ranges overlap. None of them is empty.
#[cfg(feature = "rdma")]
pub(crate) fn any_overlap(ranges: Vec<Range<u64>>) -> bool {
    overlap_and_hull(ranges).0
}

/// Returns the parts of the runs that no later run overwrites, in the order of their destinations.
pub(super) fn remove(list: &RunList) -> Vec<Run> {
    let destination = |index| list.get(index).destination(list.is_read);
    survivors(list.count, destination, |index, offsets| {
        list.get(index).part(offsets)
    })
}

/// Does that for any `count` writes. `part` gets the number of one, and offsets within it.
pub(crate) fn survivors<T>(
    count: usize,
    destination: impl Fn(usize) -> Range<u64>,
    part: impl Fn(usize, Range<u64>) -> T,
) -> Vec<T> {
    let mut starts = Vec::from_iter((0..count).map(|index| (destination(index).start, index)));
    starts.sort_unstable();
    let mut starts = starts.into_iter().peekable();
    // The sweep has come to `at`. Of the runs that start at or before it, the latest is on top.
    let mut at = 0;
    let mut begun = BinaryHeap::new();
    let mut parts = Vec::new();
    loop {
        while let Some((_, index)) = starts.next_if(|&(start, _)| start <= at) {
            begun.push(index);
        }
        while begun.peek().is_some_and(|&top| destination(top).end <= at) {
            begun.pop();
        }
        let next_start = starts.peek().map(|&(start, _)| start);
        at = match (begun.peek(), next_start) {
            (Some(&latest), _) => {
                let Range { start, end } = destination(latest);
                let end = end.min(next_start.unwrap_or(end));
                parts.push(part(latest, at - start..end - start));
                end
            }
            (None, Some(start)) => start,
            (None, None) => return parts,
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(25))]

        #[test]
        fn bitmaps_and_sorting_find_what_a_search_of_all_pairs_finds(
            origin in 0..1000_u64,
            unit in prop_oneof![Just(1_u64), Just(24), Just(4096)],
            spread in prop_oneof![Just(1_u64), Just(1 << 20)],
            places in vec((0..600_u64, prop_oneof![1..3_u64, 1..200_u64]), 0..8),
        ) {
            let range = |&(start, len): &(u64, u64)| {
                let start = origin + (start / 300 * spread + start) * unit;
                start..start + len * unit
            };
            let ranges = Vec::from_iter(places.iter().map(range));
            let meets_earlier = |last: usize| {
                let meets = |other| !range::intersect(other, &ranges[last]).is_empty();
                ranges[..last].iter().any(meets)
            };
            prop_assert_eq!(overlap_and_hull(ranges.clone()).0, (0..ranges.len()).any(meets_earlier));
        }
    }
}

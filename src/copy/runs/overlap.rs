//! Finding and removing the bytes that two runs of a list both write.

use std::{collections::BinaryHeap, ops::Range};

use super::{RUNS_PER_THREAD, Run, RunList};
use crate::range;

/// A long list is sorted in this many buckets, each for an equal stretch of addresses.
const BUCKETS: usize = 128;
/// The threads deal it into those in this many shares.
const SHARES: usize = 32;

/// Sorts ranges, and says whether any two overlap.
fn sort_and_test(ranges: &mut [Range<u64>]) -> bool {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).any(|pair| pair[0].end > pair[1].start)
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
        return sort_and_test(&mut Vec::from_iter(destinations));
    }
    let shares = SHARES.min(list.count / RUNS_PER_THREAD);
    let team = list.team.at_most(shares);
    let first_of = |share| list.count * share / shares;
    let dealt = team.map(shares, |share| {
        deal(list, first_of(share)..first_of(share + 1))
    });
    // Each bucket gives the hull of its ranges, unless two of them overlap.
    let hulls = team.map(BUCKETS, |bucket| {
        let mut ranges = Vec::from_iter(dealt.iter().map(|share| &share[bucket][..])).concat();
        let overlaps = sort_and_test(&mut ranges);
        let ends = ranges.first().zip(ranges.last());
        (!overlaps).then(|| ends.map(|(first, last)| first.start..last.end))
    });
    // A run may reach from its own bucket into later ones.
    let hulls: Option<Vec<_>> = hulls.into_iter().collect();
    hulls.is_none_or(|hulls| sort_and_test(&mut Vec::from_iter(hulls.into_iter().flatten())))
}

/// Returns the parts of the runs that no later run overwrites, in the order of their destinations.
pub(super) fn remove(list: &RunList) -> Vec<Run> {
    let destination = |index| list.get(index).destination(list.is_read);
    let mut starts = Vec::from_iter((0..list.count).map(|index| (destination(index).start, index)));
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
                parts.push(list.get(latest).part(at - start..end - start));
                end
            }
            (None, Some(start)) => start,
            (None, None) => return parts,
        };
    }
}

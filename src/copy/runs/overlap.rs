//! Finding and removing the bytes that two runs of a list both write.

use std::{
    collections::BinaryHeap,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Run, RunList};
use crate::{copy::Workers, process::lock, range};

/// How many runs are worth a thread of their own.
const RUNS_PER_THREAD: usize = 4096;
/// A long list is sorted in this many buckets, each for an equal stretch of addresses.
const BUCKETS: usize = 64;
/// The bucket of empty runs, which nobody sorts.
const NO_BUCKET: u8 = u8::MAX;

/// Sorts ranges, and says whether any two overlap.
fn sort_and_test(ranges: &mut [Range<u64>]) -> bool {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).any(|pair| pair[0].end > pair[1].start)
}

/// Returns the bucket in which each run's destination starts.
fn assign_buckets(list: &RunList, workers: &Workers, threads: usize) -> Vec<u8> {
    let whole = if list.is_read {
        &list.summary.on_host
    } else {
        &list.summary.on_device
    };
    let shift = (range::len(whole) / BUCKETS as u64 + 1)
        .next_power_of_two()
        .ilog2();
    let mut buckets = vec![0; list.count];
    let shares = Mutex::new(buckets.chunks_mut(RUNS_PER_THREAD).enumerate());
    let next_share = || lock(&shares).next();
    workers.run(threads - 1, &|| {
        while let Some((share, buckets)) = next_share() {
            for (index, bucket) in (share * RUNS_PER_THREAD..).zip(buckets) {
                let destination = list.get(index).destination(list.is_read);
                *bucket = if destination.is_empty() {
                    NO_BUCKET
                } else {
                    ((destination.start - whole.start) >> shift) as u8
                };
            }
        }
    });
    buckets
}

/// Whether any two destinations overlap.
pub(super) fn exists(list: &RunList, workers: &Workers, threads: usize) -> bool {
    let destination = |run: Run| run.destination(list.is_read);
    let threads = threads.min(list.count / RUNS_PER_THREAD);
    if threads < 2 {
        return sort_and_test(&mut Vec::from_iter(list.iter().map(destination)));
    }
    let buckets = assign_buckets(list, workers, threads);
    let next_bucket = AtomicUsize::new(0);
    let is_found = AtomicBool::new(false);
    let hulls = Mutex::new(Vec::new());
    workers.run(threads - 1, &|| {
        let mut ranges = Vec::new();
        while let bucket @ ..BUCKETS = next_bucket.fetch_add(1, Relaxed) {
            let members = memchr::memchr_iter(bucket as u8, &buckets);
            ranges.clear();
            ranges.extend(members.map(|index| destination(list.get(index))));
            is_found.fetch_or(sort_and_test(&mut ranges), Relaxed);
            if let (Some(first), Some(last)) = (ranges.first(), ranges.last()) {
                lock(&hulls).push(first.start..last.end);
            }
        }
    });
    // A run may reach from its own bucket into later ones.
    is_found.into_inner() || sort_and_test(&mut lock(&hulls))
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

//! The host side of a batch, which is a list of runs.

mod chunk;
mod overlap;
mod summary;

use std::{ops::Range, ptr, slice};

#[cfg(feature = "rdma")]
pub(crate) use self::overlap::{any_overlap, survivors};
pub(crate) use self::{chunk::RunsChunk, summary::Summary};
use super::{HostData, Team};
use crate::{error::Result, range};

/// A long list has a summary for each group of this many runs.
const GROUP: usize = 128;
/// How many runs are worth a thread of their own.
const RUNS_PER_THREAD: usize = 32 * GROUP;

/// Bytes that lie side by side both on the host and on the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Run {
    pub host: u64,
    pub address: u64,
    pub len: u64,
}

impl Run {
    pub fn span(&self) -> Range<u64> {
        self.address..self.address + self.len
    }

    fn on_host(&self) -> Range<u64> {
        self.host..self.host + self.len
    }

    fn destination(&self, is_read: bool) -> Range<u64> {
        if is_read { self.on_host() } else { self.span() }
    }

    fn adjoins_on_device(&self, next: &Self) -> bool {
        next.address == self.span().end
    }

    fn adjoins_on_host(&self, next: &Self) -> bool {
        next.host == self.on_host().end
    }

    /// Returns its bytes at these offsets.
    fn part(&self, offsets: Range<u64>) -> Self {
        Self {
            host: self.host + offsets.start,
            address: self.address + offsets.start,
            len: range::len(&offsets),
        }
    }

    /// # Safety
    ///
    /// The run must not be empty. Its host bytes must be valid for `'a`, and for a read nothing
    /// else may use them meanwhile.
    pub unsafe fn data<'a>(&self, is_read: bool) -> HostData<'a> {
        let start = ptr::with_exposed_provenance_mut(self.host as usize);
        let len = self.len as usize;
        // SAFETY: the caller's promise.
        unsafe {
            if is_read {
                HostData::Read(slice::from_raw_parts_mut(start, len))
            } else {
                HostData::Write(slice::from_raw_parts(start, len))
            }
        }
    }
}

/// Returns the summary of each group of a long list, and that of all its runs. It fails with the
/// first error of `get`.
#[inline]
fn summarise(
    team: Team,
    is_read: bool,
    count: usize,
    get: impl Fn(usize) -> Result<Run> + Sync,
) -> Result<(Vec<Summary>, Summary)> {
    let of_runs = |mut indices: Range<usize>| {
        indices.try_fold(Summary::default(), |summary, index| {
            Ok(summary.then(Summary::of_run(get(index)?), is_read))
        })
    };
    if count < RUNS_PER_THREAD {
        return Ok((Vec::new(), of_runs(0..count)?));
    }
    let shares = team.map(count.div_ceil(RUNS_PER_THREAD), |share| {
        let firsts = share * RUNS_PER_THREAD..count.min((share + 1) * RUNS_PER_THREAD);
        let groups = firsts
            .step_by(GROUP)
            .map(|first| of_runs(first..count.min(first + GROUP)));
        groups.collect::<Result<Vec<_>>>()
    });
    let groups = shares.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let join = |summary: Summary, group: &Summary| summary.then(group.clone(), is_read);
    let whole = groups.iter().fold(Summary::default(), join);
    Ok((groups, whole))
}

enum Store<'a> {
    /// The caller's own list, which is not copied.
    Borrowed(&'a (dyn Fn(usize) -> Run + Sync)),
    Owned(Vec<Run>),
}

/// Runs in one direction, which take effect as if in order. Their host bytes are borrowed for `'a`.
pub(crate) struct RunList<'a> {
    store: Store<'a>,
    count: usize,
    is_read: bool,
    groups: Vec<Summary>,
    summary: Summary,
    team: Team<'a>,
}

impl<'a> RunList<'a> {
    /// Lists the runs that `get` gives for the numbers below `count`. It calls `check` for each
    /// number first, and fails with its first error.
    ///
    /// # Safety
    ///
    /// `get` must always give the same run for a number. Once that is checked, its host bytes must
    /// be borrowed for `'a`: as by `&mut` for a read, and else as by `&`.
    #[inline]
    pub unsafe fn new(
        team: Team<'a>,
        is_read: bool,
        count: usize,
        check: impl Fn(usize) -> Result<()> + Sync,
        get: &'a (impl Fn(usize) -> Run + Sync),
    ) -> Result<Self> {
        let checked = |index| check(index).map(|()| get(index));
        let (groups, summary) = summarise(team, is_read, count, checked)?;
        Ok(Self {
            store: Store::Borrowed(get),
            count,
            is_read,
            groups,
            summary,
            team,
        })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_read(&self) -> bool {
        self.is_read
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    #[inline]
    pub fn get(&self, index: usize) -> Run {
        assert!(index < self.count);
        match &self.store {
            Store::Borrowed(get) => get(index),
            Store::Owned(runs) => runs[index],
        }
    }

    /// Returns the runs that are not empty.
    pub fn iter(&self) -> impl Iterator<Item = Run> {
        let runs = (0..self.count).map(|index| self.get(index));
        runs.filter(|run| run.len > 0)
    }

    /// Returns a run's device addresses and host bytes, unless it is empty.
    #[inline]
    pub fn data(&mut self, index: usize) -> Option<(Range<u64>, HostData<'_>)> {
        let run = self.get(index);
        // SAFETY: the list borrows the bytes, and the result borrows the whole list.
        (run.len > 0).then(|| (run.span(), unsafe { run.data(self.is_read) }))
    }

    /// Whether all of the host bytes are in ranges for which `test` holds.
    pub fn is_all_in(&self, test: impl Fn(&Range<u64>) -> bool) -> bool {
        test(&self.summary.on_host) || self.iter().all(|run| test(&run.on_host()))
    }

    /// Replaces the runs with parts of them.
    fn replace(&mut self, runs: Vec<Run>) {
        let summarised = summarise(self.team, self.is_read, runs.len(), |index| Ok(runs[index]));
        (self.groups, self.summary) = summarised.unwrap_or_default();
        self.count = runs.len();
        self.store = Store::Owned(runs);
    }

    /// Keeps only the runs with these numbers.
    pub fn select(&mut self, indices: impl IntoIterator<Item = usize>) {
        self.replace(indices.into_iter().map(|index| self.get(index)).collect());
    }

    /// Cuts out every byte that a later run overwrites, so that order no longer matters. Returns
    /// whether there was one, in which case the runs have lost their order.
    pub fn make_disjoint(&mut self) -> bool {
        let overlaps = self.summary.may_overlap && overlap::exists(self);
        if overlaps {
            self.replace(overlap::remove(self));
        }
        self.summary.may_overlap = false;
        overlaps
    }

    /// Puts disjoint runs in the order of their device addresses.
    pub fn sort_by_address(&mut self) {
        assert!(!self.summary.may_overlap);
        let mut runs = Vec::from_iter(self.iter());
        runs.sort_unstable_by_key(|run| run.address);
        self.replace(runs);
        self.summary.may_overlap = false;
    }
}

//! The host side of a batch: a list of runs, and the chunks in which threads pack it.

mod overlap;

use std::{ops::Range, ptr, slice};

use super::{HostData, HostSide, Workers};
use crate::{
    device::scatter::Rect,
    error::Result,
    range::{self, hull},
};

/// Bytes that lie side by side both on the host and on the GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Run {
    pub host: u64,
    pub address: u64,
    pub len: u64,
}

impl Run {
    pub fn span(&self) -> Range<u64> {
        self.address..self.address + self.len
    }

    fn destination(&self, is_read: bool) -> Range<u64> {
        let start = if is_read { self.host } else { self.address };
        start..start + self.len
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

/// What one pass over a list has found. Empty runs do not count.
#[derive(Clone, Default)]
pub(crate) struct Summary {
    pub runs: u64,
    pub bytes: u64,
    /// How many runs do not start on the GPU where the one before ends.
    pub spans: u64,
    /// From the lowest to the highest byte on each side.
    pub on_device: Range<u64>,
    on_host: Range<u64>,
    /// Whether some destination does not lie above the one before, so that two may overlap.
    may_overlap: bool,
}

impl Summary {
    #[inline]
    fn of(is_read: bool, runs: impl Iterator<Item = Result<Run>>) -> Result<Self> {
        let mut summary = Self::default();
        let mut last: Option<Run> = None;
        for run in runs {
            let run = run?;
            if run.len == 0 {
                continue;
            }
            let on_host = run.destination(true);
            if let Some(last) = last {
                summary.spans += u64::from(run.address != last.span().end);
                summary.may_overlap |=
                    run.destination(is_read).start < last.destination(is_read).end;
                summary.on_device = hull(&summary.on_device, &run.span());
                summary.on_host = hull(&summary.on_host, &on_host);
            } else {
                summary.spans = 1;
                summary.on_device = run.span();
                summary.on_host = on_host;
            }
            summary.runs += 1;
            summary.bytes += run.len;
            last = Some(run);
        }
        Ok(summary)
    }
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
    summary: Summary,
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
        is_read: bool,
        count: usize,
        check: impl Fn(usize) -> Result<()>,
        get: &'a (impl Fn(usize) -> Run + Sync),
    ) -> Result<Self> {
        let runs = (0..count).map(|index| check(index).map(|()| get(index)));
        Ok(Self {
            store: Store::Borrowed(get),
            count,
            is_read,
            summary: Summary::of(is_read, runs)?,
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
        test(&self.summary.on_host) || self.iter().all(|run| test(&run.destination(true)))
    }

    /// Replaces the runs with parts of them.
    fn replace(&mut self, runs: Vec<Run>) {
        self.summary = Summary::of(self.is_read, runs.iter().copied().map(Ok)).unwrap_or_default();
        self.count = runs.len();
        self.store = Store::Owned(runs);
    }

    /// Keeps only the runs with these numbers.
    pub fn select(&mut self, indices: impl IntoIterator<Item = usize>) {
        self.replace(indices.into_iter().map(|index| self.get(index)).collect());
    }

    /// Cuts out every byte that a later run overwrites, so that order no longer matters. Returns
    /// whether the runs are as they were. If not, they have lost their order.
    pub fn make_disjoint(&mut self, workers: &Workers, threads: usize) -> bool {
        let overlaps = self.summary.may_overlap && overlap::exists(self, workers, threads);
        if overlaps {
            self.replace(overlap::remove(self));
        }
        self.summary.may_overlap = false;
        !overlaps
    }

    /// Puts disjoint runs in the order of their device addresses.
    pub fn sort_by_address(&mut self) {
        assert!(!self.summary.may_overlap);
        let mut runs = Vec::from_iter(self.iter());
        runs.sort_unstable_by_key(|run| run.address);
        self.replace(runs);
        self.summary.may_overlap = false;
    }

    /// Returns all of a disjoint list as one chunk. What is split off that has at most `max_runs`.
    pub fn as_chunk(&mut self, max_runs: usize) -> RunsChunk<'_> {
        assert!(!self.summary.may_overlap);
        RunsChunk {
            first: 0,
            skipped: 0,
            len: self.summary.bytes,
            max_runs,
            list: self,
        }
    }
}

/// Consecutive bytes of a disjoint list, which no other chunk has.
pub(crate) struct RunsChunk<'a> {
    list: &'a RunList<'a>,
    /// The run in which it starts, and how much of that lies before it.
    first: usize,
    skipped: u64,
    len: u64,
    max_runs: usize,
}

impl RunsChunk<'_> {
    pub fn is_read(&self) -> bool {
        self.list.is_read
    }

    /// Returns its runs, with those joined for which `follows` holds.
    fn runs(&self, follows: impl Fn(&Run, &Run) -> bool) -> impl Iterator<Item = Run> {
        let mut left = self.len;
        let mut skipped = self.skipped;
        let mut runs = (self.first..self.list.count)
            .map_while(move |index| {
                let run = (left > 0).then(|| self.list.get(index))?;
                let part = run.part(skipped..run.len.min(skipped + left));
                left -= part.len;
                skipped = 0;
                Some(part)
            })
            .filter(|run| run.len > 0)
            .peekable();
        std::iter::from_fn(move || {
            let mut run = runs.next()?;
            while let Some(next) = runs.next_if(|next| follows(&run, next)) {
                run.len += next.len;
            }
            Some(run)
        })
    }

    /// Returns what the GPU must copy if the chunk is packed at the host address `staged`.
    pub fn packed_rects(&self, mut staged: u64) -> Vec<Rect> {
        let runs = self.runs(|run, next| next.address == run.span().end);
        runs.map(|run| {
            staged += run.len;
            Rect::of_run(run.address, staged - run.len, run.len as u32)
        })
        .collect()
    }

    /// Returns what the GPU must copy if the chunk is not packed.
    pub fn direct_rects(&self) -> Vec<Rect> {
        let runs = self
            .runs(|run, next| next.address == run.span().end && next.host == run.host + run.len);
        runs.map(|run| Rect::of_run(run.address, run.host, run.len as u32))
            .collect()
    }

    /// Packs the chunk into `staged` for a write, or unpacks it for a read. The two have the same
    /// length.
    pub fn stage(&mut self, mut staged: &mut [u8]) {
        for run in self.runs(|run, next| next.host == run.host + run.len) {
            let part = staged.split_off_mut(..run.len as usize).unwrap_or_default();
            // SAFETY: the list borrows the bytes. Its destinations are disjoint, and this chunk
            // alone has these.
            unsafe { run.data(self.is_read()) }.copy_staged_unfenced(part);
        }
        super::store_fence();
    }
}

impl HostSide for RunsChunk<'_> {
    fn len(&self) -> u64 {
        self.len
    }

    fn take_chunk(&mut self, _: u64, size: u64) -> Self {
        let mut chunk = Self { len: 0, ..*self };
        let size = size.min(self.len);
        let mut runs = 0;
        while chunk.len < size && runs < self.max_runs {
            let rest = self.list.get(self.first).len - self.skipped;
            let taken = rest.min(size - chunk.len);
            chunk.len += taken;
            runs += usize::from(taken > 0);
            if taken == rest {
                self.first += 1;
                self.skipped = 0;
            } else {
                self.skipped += taken;
            }
        }
        self.len -= chunk.len;
        chunk
    }
}

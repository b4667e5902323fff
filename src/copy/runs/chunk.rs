//! The chunks in which threads pack a list of runs.

use super::{GROUP, Run, RunList};
use crate::{
    copy::{HostData, HostSide, copy_cached, host::store_non_temporal, store_fence},
    device::scatter::{INLINED_BELOW, Rect},
    range,
};

/// In a shorter run, too much is in partial lines for non-temporal stores to gain.
const NON_TEMPORAL_FROM: usize = 1024;
/// A chunk of this size does not stay in a core's own cache, from which the GPU reads slowly. So it
/// is packed with ordinary stores, which leave it in the shared cache.
const CACHED_FROM: usize = 1536 << 10;
/// A batch of up to this size stays in the cache wherever the CPU is the next to read it.
const SHORT_BATCH: u64 = 512 << 10;
/// A run is cut at a multiple of this. So a run of an odd length misaligns no later chunk.
const CUT_UNIT: u64 = 64;

/// Consecutive bytes of a disjoint list, which no other chunk has.
pub(crate) struct RunsChunk<'a> {
    list: &'a RunList<'a>,
    /// The run in which it starts, and how much of that lies before it.
    first: usize,
    skipped: u64,
    len: u64,
    /// No fewer than the runs that it has.
    runs: usize,
    max_runs: usize,
}

impl<'a> RunsChunk<'a> {
    /// Returns all of a disjoint list. Each chunk that is taken from it has at most `max_runs`.
    pub fn new(list: &'a mut RunList, max_runs: usize) -> Self {
        assert!(!list.summary.may_overlap);
        Self {
            first: 0,
            skipped: 0,
            len: list.summary.bytes,
            runs: list.count,
            max_runs,
            list,
        }
    }

    pub fn is_read(&self) -> bool {
        self.list.is_read
    }

    /// Visits its runs, with those joined for which `follows` holds.
    #[inline]
    fn for_each_run(&self, follows: impl Fn(&Run, &Run) -> bool, mut visit: impl FnMut(Run)) {
        let first = self.list.get(self.first);
        let mut joined = first.part(self.skipped..first.len.min(self.skipped + self.len));
        let mut left = self.len - joined.len;
        let mut index = self.first;
        while left > 0 {
            index += 1;
            let mut run = self.list.get(index);
            run.len = run.len.min(left);
            left -= run.len;
            if follows(&joined, &run) || run.len == 0 {
                joined.len += run.len;
                continue;
            }
            if joined.len > 0 {
                visit(joined);
            }
            joined = run;
        }
        visit(joined);
    }

    /// Returns what the GPU must copy if the chunk is packed at the host address `staged`.
    pub fn packed_rects(&self, mut staged: u64) -> Vec<Rect> {
        let mut rects = Vec::with_capacity(self.runs);
        self.for_each_run(Run::adjoins_on_device, |run| {
            rects.push(Rect::of_run(run.address, staged, run.len as u32));
            staged += run.len;
        });
        rects
    }

    /// Returns what the GPU must copy if the chunk is not packed.
    pub fn direct_rects(&self) -> Vec<Rect> {
        let mut rects = Vec::with_capacity(self.runs);
        self.for_each_run(
            |run, next| run.adjoins_on_device(next) && run.adjoins_on_host(next),
            |run| rects.push(Rect::of_run(run.address, run.host, run.len as u32)),
        );
        rects
    }

    /// Packs the chunk into `staged` for a write, or unpacks it for a read. The two have the same
    /// length.
    pub fn stage(&mut self, mut staged: &mut [u8]) {
        let is_short = self.list.summary.bytes <= SHORT_BATCH;
        let cached_below = match (self.is_read(), is_short) {
            (true, true) => usize::MAX,
            (false, true) => INLINED_BELOW,
            (false, false) if staged.len() >= CACHED_FROM => usize::MAX,
            (_, false) => 0,
        };
        self.for_each_run(Run::adjoins_on_host, |run| {
            let part = staged.split_off_mut(..run.len as usize).unwrap_or_default();
            // SAFETY: the list borrows the bytes. Its destinations are disjoint, and this chunk
            // alone has these.
            let (dst, src) = match unsafe { run.data(self.is_read()) } {
                HostData::Read(out) => (out, &*part),
                HostData::Write(bytes) => (part, bytes),
                HostData::Fill { byte, .. } => return part.fill(byte),
            };
            if dst.len() < NON_TEMPORAL_FROM {
                dst.copy_from_slice(src);
            } else if dst.len() < cached_below {
                copy_cached(dst, src);
            } else {
                store_non_temporal(dst, src);
            }
        });
        store_fence();
    }
}

impl HostSide for RunsChunk<'_> {
    fn len(&self) -> u64 {
        self.len
    }

    /// The threads take turns at this, so it steps over whole groups of runs where it can.
    fn take_chunk(&mut self, _: u64, size: u64) -> Self {
        let mut chunk = Self {
            len: 0,
            runs: 0,
            ..*self
        };
        let size = size.min(self.len);
        while chunk.len < size && chunk.runs < self.max_runs {
            let room = size - chunk.len;
            if self.skipped == 0
                && self.first.is_multiple_of(GROUP)
                && let Some(group) = self.list.groups.get(self.first / GROUP)
                && group.bytes <= room
                && chunk.runs + group.runs as usize <= self.max_runs
            {
                chunk.len += group.bytes;
                chunk.runs += group.runs as usize;
                self.first += GROUP;
                continue;
            }
            let rest = self.list.get(self.first).len - self.skipped;
            chunk.runs += usize::from(rest > 0);
            if rest > room {
                let part = range::floor(room, CUT_UNIT);
                chunk.len += part;
                self.skipped += part;
                break;
            }
            chunk.len += rest;
            self.first += 1;
            self.skipped = 0;
        }
        self.len -= chunk.len;
        chunk
    }
}

//! Scattered copies: lists of runs, and strided arrays.
//!
//! Threads pack the bytes into staging buffers, as for a contiguous copy. For each chunk, either
//! the engine or our kernel then moves its rectangles. The destinations never overlap, so nothing
//! needs an order, and the engine can do again whatever a withdrawn launch may have done.

mod kernel;
mod launcher;
mod strided;
mod submitter;
mod workload;

use std::{slice, time::Duration};

pub(crate) use self::{kernel::Kernel, submitter::Submitter};
use self::{
    strided::StridedChunk,
    workload::{EngineCosts, Workload},
};
use super::{
    Engine,
    pipeline::Stageable,
    staging::{CHUNK, STAGING_BUFFERS},
};
use crate::{
    copy::{HostSide, RunList, RunsChunk, Shortfall, Strided, Summary},
    device::{
        OwnedStream,
        scatter::{INLINED_BELOW, MAX_RECTS, Rect},
    },
    error::{Error, Result},
    range,
};

/// The most bytes and rectangles in a chunk. The rest of it holds the kernel's table, in which long
/// rectangles take several entries.
const CHUNK_BYTES: u64 = (CHUNK - MAX_RECTS * size_of::<Rect>()) as u64;
const CHUNK_RECTS: usize = MAX_RECTS / 4 * 3;

/// From this mean length, runs in page-locked memory gain nothing by being packed.
const DIRECT_FROM: u64 = 16 << 10;
/// The most runs and bytes in one call for those. The engine works on one call's while the driver
/// prepares the next.
const DIRECT_RUNS: usize = 256;
const DIRECT_BYTES: u64 = 1 << 30;

/// About how many bytes one thread packs in a nanosecond.
const PACKED_PER_NANO: u64 = 8;

/// Whether a write is too short to gain by packing. The driver copies a short run into its own
/// commands, from any memory.
fn is_faster_unpacked(runs: u64, mean_len: u64) -> bool {
    match mean_len {
        ..=2048 => runs < 4,
        _ => runs <= 8 && mean_len < INLINED_BELOW as u64,
    }
}

/// A host side that is scattered over the GPU.
trait Packable: HostSide {
    fn is_read(&self) -> bool;
    /// Returns what the GPU must copy if this is packed at the host address `staged`.
    fn packed_rects(&self, staged: u64) -> Vec<Rect>;
    /// Packs this into `staged` for a write, or unpacks it for a read.
    fn stage(&mut self, staged: &mut [u8]);
}

impl Packable for RunsChunk<'_> {
    fn is_read(&self) -> bool {
        self.is_read()
    }

    fn packed_rects(&self, staged: u64) -> Vec<Rect> {
        self.packed_rects(staged)
    }

    fn stage(&mut self, staged: &mut [u8]) {
        self.stage(staged);
    }
}

/// A scattered host side on its way through the pipeline, whose addresses count its bytes.
struct Packed<'a, P> {
    data: P,
    engine: Engine<'a>,
}

impl<P: Packable> HostSide for Packed<'_, P> {
    fn len(&self) -> u64 {
        self.data.len()
    }

    fn take_chunk(&mut self, at: u64, size: u64) -> Self {
        Self {
            data: self.data.take_chunk(at, size.min(CHUNK_BYTES)),
            engine: self.engine,
        }
    }
}

impl<P: Packable> Stageable for Packed<'_, P> {
    const UNSTAGED_CHUNK: u64 = CHUNK_BYTES;

    fn is_read(&self) -> bool {
        self.data.is_read()
    }

    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall> {
        self.data.stage(staged);
        Ok(())
    }

    unsafe fn submit(
        &self,
        stream: &OwnedStream,
        chunk: *mut [u8],
        _: u64,
        len: u64,
    ) -> Result<bool> {
        let is_read = self.is_read();
        let rects = self.data.packed_rects(chunk.expose_provenance() as u64);
        let len = len as usize;
        // SAFETY: the chunk is the caller's alone, and the rectangles lie in its first `len` bytes.
        unsafe {
            let room = slice::from_raw_parts_mut(chunk.cast::<u8>().add(len), chunk.len() - len);
            self.engine.submit_chunk(stream, is_read, &rects, room)
        }
    }

    fn copy_unstaged(&mut self, stream: &OwnedStream, _: u64) -> Result<(), Shortfall> {
        let is_read = self.is_read();
        let mut pageable = vec![0; self.len() as usize];
        if !is_read {
            self.data.stage(&mut pageable);
        }
        let rects = self
            .data
            .packed_rects(pageable.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: the wait comes before the vector is used again, whatever the first call said.
        unsafe { stream.submit_rects(is_read, &rects, false) }.and(stream.wait())?;
        if is_read {
            self.data.stage(&mut pageable);
        }
        Ok(())
    }
}

impl Engine<'_> {
    /// Returns the engine for memory that the kernel may touch only if `is_admitted` says so.
    pub(crate) fn with_kernel_if(self, is_admitted: impl FnOnce() -> bool) -> Self {
        Self {
            kernel: self.kernel.filter(|_| is_admitted()),
            ..self
        }
    }

    /// Whether the kernel is the better choice and is loaded, as it now may be.
    fn will_use_kernel(&self, workload: &Workload, costs: EngineCosts) -> bool {
        self.kernel.is_some_and(|kernel| {
            kernel.prepare_for(workload, costs);
            kernel.suits(workload, costs)
        })
    }

    /// Has the kernel copy a packed chunk and returns `true`, or else queues it for the engine. A
    /// launch is not awaited for longer than the engine would take.
    ///
    /// # Safety
    ///
    /// The rectangles' host sides and `room` must be in a staging buffer that nothing else uses
    /// until the stream has come this far, and their device sides must be checked.
    unsafe fn submit_chunk(
        &self,
        stream: &OwnedStream,
        is_read: bool,
        rects: &[Rect],
        room: &mut [u8],
    ) -> Result<bool> {
        let submitter = &self.staging.submitter;
        let workload = Workload::of_rects(is_read, rects);
        let costs = submitter.costs();
        let patience = Duration::from_nanos(workload.by_engine(costs));
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(kernel) = self.kernel
                && kernel.suits(&workload, costs)
                && !submitter.wants_sample(&workload)
                && kernel.copy(is_read, rects, room, patience)
            {
                return Ok(true);
            }
            submitter.submit(stream, is_read, rects).map(|()| false)
        }
    }

    fn copy_packed(&self, data: impl Packable, workload: &Workload) -> Result<()> {
        if let Some(kernel) = self.kernel {
            kernel.prepare_for(workload, self.staging.submitter.costs());
        }
        let engine = *self;
        self.copy_staged(0, Packed { data, engine }, STAGING_BUFFERS)
    }

    /// Gives the driver the runs as they are.
    fn copy_direct(&self, runs: &mut RunList, is_page_locked: bool) -> Result<()> {
        let mut rest = RunsChunk::new(runs, DIRECT_RUNS);
        self.staging.count_bytes(rest.len());
        let taken = self.staging.take(false)?;
        let stream = &taken.stream;
        let mut done = Ok(());
        self.staging.device.with_context(&mut || {
            let mut queued = Ok(());
            while rest.len() > 0 && queued.is_ok() {
                let rects = rest.take_chunk(0, DIRECT_BYTES).direct_rects();
                // SAFETY: the list borrows the host bytes, and the stream is waited for below.
                queued = unsafe { stream.submit_rects(rest.is_read(), &rects, is_page_locked) };
            }
            done = queued.and(stream.wait());
        });
        self.staging.give_back(taken);
        done
    }

    /// Whether `copy_runs` would take less than `rival`. Where only the kernel would, this may
    /// load it.
    pub(crate) fn beats(&self, summary: &Summary, rival: Duration) -> bool {
        let workload = Workload::of_runs(summary.spans, summary.bytes);
        let beats_with = |on_gpu: u64| {
            let rival = rival.as_nanos() as u64;
            let threads = || {
                self.threads_and_chunk_size(summary.bytes, STAGING_BUFFERS)
                    .0
            };
            on_gpu < rival && on_gpu + summary.bytes / PACKED_PER_NANO / (threads() as u64) < rival
        };
        let costs = self.staging.submitter.costs();
        beats_with(workload.by_engine(costs))
            || (beats_with(workload.by_kernel()) && self.will_use_kernel(&workload, costs))
    }

    /// Copies checked runs as if in order, and waits until they are done.
    pub(crate) fn copy_runs(&self, mut runs: RunList) -> Result<()> {
        let is_in_order = !runs.make_disjoint();
        let summary = runs.summary();
        let workload = Workload::of_runs(summary.spans, summary.bytes);
        let device = &self.staging.device;
        let Some(mean_len) = summary.bytes.checked_div(summary.runs) else {
            return Ok(());
        };
        let copied = if !runs.is_read() && is_faster_unpacked(summary.runs, mean_len) {
            self.copy_direct(&mut runs, false)
        } else if mean_len >= DIRECT_FROM
            && runs.is_all_in(|host| device.is_page_locked(host.start, range::len(host)))
            && !self.will_use_kernel(&workload, self.staging.submitter.typical_costs())
        {
            self.copy_direct(&mut runs, true)
        } else {
            self.copy_packed(RunsChunk::new(&mut runs, CHUNK_RECTS), &workload)
        };
        copied.map_err(|error| error.with_progress_if(is_in_order))
    }

    /// Makes checked copies to the GPU from the host, or the reverse, and waits until they are
    /// done.
    ///
    /// # Safety
    ///
    /// The host sides must be borrowed during the call. No two runs may have destinations that
    /// overlap.
    pub(crate) unsafe fn copy_strided<'a>(
        &self,
        is_read: bool,
        copies: impl DoubleEndedIterator<Item = &'a Strided>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let data = unsafe { StridedChunk::new(is_read, copies) };
        let workload = data.workload();
        self.copy_packed(data, &workload)
            .map_err(Error::without_progress)
    }
}

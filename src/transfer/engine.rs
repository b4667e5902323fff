//! The engine route: the GPU's copy engine, fed through page-locked rings.
#![allow(unsafe_code)]

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    GpuHandle,
    data::{Chunks, HostData},
    staging::{CHUNK, STAGING_BUFFERS, StagingBuffer, StagingStream},
};
use crate::{
    copy::VolatileSlice,
    device::{CopyOp, OwnedStream},
    error::Result,
};

/// From this size, threads and rings beat the driver's own staging of pageable memory even when
/// the threads have to be woken from a deep sleep, which takes some 200 µs.
pub(super) const STAGING_THRESHOLD: u64 = 6 << 20;
/// The least that one thread takes of a bulk transfer.
const LEAST_CHUNK: u64 = 256 << 10;
/// How much is handed to the driver at a time where there is no ring.
const UNSTAGED_CHUNK: u64 = 32 << 20;

/// Small copies that share one stream and one wait.
pub(super) struct CopyBatch<'s, 'd> {
    handle: &'s GpuHandle,
    lane: Option<StagingStream>,
    /// Reads that land side by side in the ring's first chunk.
    reads: Vec<&'d mut [u8]>,
    staged: usize,
    /// From the lowest to the highest address that is queued.
    queued: Option<Range<u64>>,
}

impl<'s, 'd> CopyBatch<'s, 'd> {
    pub(super) fn new(handle: &'s GpuHandle) -> Self {
        Self { handle, lane: None, reads: Vec::new(), staged: 0, queued: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queued.is_none()
    }

    /// Whether a queued copy may touch `span`.
    pub(super) fn touches(&self, span: &Range<u64>) -> bool {
        self.queued.as_ref().is_some_and(|queued| queued.start < span.end && span.start < queued.end)
    }

    /// Queues a copy of a checked range. It is done once `finish` has succeeded.
    pub(super) fn push(&mut self, at: u64, mut data: HostData<'d>) -> Result<()> {
        let len = data.len();
        let lane = match &mut self.lane {
            Some(lane) => lane,
            none => none
                .insert(self.handle.gpu.staging.lane(data.is_read() && self.handle.settings.page_locking)?),
        };
        let queued = self.queued.get_or_insert(at..at);
        *queued = queued.start.min(at)..queued.end.max(at + len);
        self.handle.gpu.engine_bytes.fetch_add(len, Relaxed);
        // The driver finishes a read into pageable memory before it returns, and more slowly.
        let ring = lane
            .ring
            .as_ref()
            .filter(|ring| len <= LEAST_CHUNK && self.staged + len as usize <= ring.chunk_len());
        let op = match (ring, data) {
            (Some(ring), HostData::Read(out)) => {
                let staged_at = ring.chunk(0).wrapping_add(self.staged);
                self.staged += out.len();
                self.reads.push(out);
                CopyOp::Read(staged_at)
            }
            (_, other) => {
                data = other;
                data.op()
            }
        };
        // SAFETY: the host side is our ring, or is borrowed for `'d`. `finish` or `Drop` waits for
        // the stream before either is let go, and this type is never leaked.
        unsafe { lane.stream.submit(op, at, len) }
    }

    /// Waits for what is queued.
    pub(super) fn finish(&mut self) -> Result<()> {
        let (Some(lane), Some(_)) = (&self.lane, self.queued.take()) else { return Ok(()) };
        let waited = lane.stream.wait();
        self.staged = 0;
        let mut staged_at = lane.ring.as_ref().map_or(std::ptr::null_mut(), |ring| ring.chunk(0));
        for out in self.reads.drain(..).filter(|_| waited.is_ok()) {
            // SAFETY: `push` put this read here in the ring, and the stream is idle.
            out.copy_from_slice(unsafe { std::slice::from_raw_parts(staged_at, out.len()) });
            staged_at = staged_at.wrapping_add(out.len());
        }
        waited
    }
}

impl Drop for CopyBatch<'_, '_> {
    /// Copies are still queued only after a failure, which has been reported.
    fn drop(&mut self) {
        _ = self.finish();
        if let Some(lane) = self.lane.take() {
            self.handle.gpu.staging.give_back(lane);
        }
    }
}

/// One thread's part in a bulk transfer: two chunks take turns in the ring.
struct DoubleBuffer<'l, 'd> {
    stream: &'l OwnedStream,
    ring: &'l StagingBuffer,
    /// What each half of the ring is being used for.
    in_flight: [Option<(u64, HostData<'d>)>; 2],
}

impl<'d> DoubleBuffer<'_, 'd> {
    /// Waits for one half of the ring, and delivers it if it was a read.
    fn complete(&mut self, half: usize) -> Result<()> {
        let Some((_, data)) = &mut self.in_flight[half] else { return Ok(()) };
        self.ring.events[half].wait()?;
        if let HostData::Read(out) = data {
            // SAFETY: the chunk is at least this long, and the engine has finished with it.
            out.copy_from_slice(unsafe { std::slice::from_raw_parts(self.ring.chunk(half), out.len()) });
        }
        self.in_flight[half] = None;
        Ok(())
    }

    /// Starts a chunk in a half that has landed.
    fn submit(&mut self, half: usize, at: u64, data: HostData<'d>) -> Result<()> {
        let (chunk, len) = (self.ring.chunk(half), data.len());
        let op = match self.in_flight[half].insert((at, data)) {
            (_, HostData::Write(bytes)) => {
                // The engine reads slowly from a core's own cache. A full chunk pushes itself out of
                // that; a smaller one is streamed past it.
                if bytes.len() < CHUNK {
                    // SAFETY: the chunk is at least this long, and the engine is not using it.
                    HostData::Write(bytes)
                        .copy(unsafe { VolatileSlice::new(chunk.expose_provenance() as u64, len) });
                } else {
                    // SAFETY: as above.
                    unsafe { std::slice::from_raw_parts_mut(chunk, bytes.len()) }.copy_from_slice(bytes);
                }
                CopyOp::Write(chunk)
            }
            _ => CopyOp::Read(chunk),
        };
        // SAFETY: the chunk is not touched again before `land`, and `relay` leaves the ring idle.
        unsafe { self.stream.submit(op, at, len) }?;
        self.stream.record(&self.ring.events[half])
    }

    fn run(&mut self, chunks: &Chunks<'d>, size: u64) -> Result<()> {
        let mut half = 0;
        loop {
            self.complete(half)?;
            let Some((at, data)) = chunks.next(size) else { return self.complete(half ^ 1) };
            self.submit(half, at, data)?;
            half ^= 1;
        }
    }
}

/// Takes chunks through a ring until none is left, and leaves the ring idle.
fn stage_chunks(stream: &OwnedStream, ring: &StagingBuffer, chunks: &Chunks, size: u64) {
    let mut stage_chunks = DoubleBuffer { stream, ring, in_flight: [None, None] };
    if let Err(error) = stage_chunks.run(chunks, size.min(ring.chunk_len() as u64)) {
        _ = stream.wait();
        chunks.fail(
            stage_chunks.in_flight.iter().flatten().map(|(at, _)| *at).min().unwrap_or(u64::MAX),
            error,
        );
    }
}

impl GpuHandle {
    /// Copies a checked range, and waits until it is done.
    pub(super) fn copy_by_engine(&self, at: u64, data: HostData) -> Result<()> {
        let len = data.len();
        let pageable =
            len >= STAGING_THRESHOLD && data.host().is_some_and(|host| !self.gpu.device.is_page_locked(host));
        if !pageable {
            let mut queued = CopyBatch::new(self);
            return queued.push(at, data).and_then(|()| queued.finish());
        }
        self.gpu.engine_bytes.fetch_add(len, Relaxed);
        let (staging, locking) = (&self.gpu.staging, self.settings.page_locking);
        let most = if locking { STAGING_BUFFERS } else { 1 };
        let threads = (len / LEAST_CHUNK).min(most.min(self.settings.threads + 1) as u64);
        let size = (len / threads / 2).next_power_of_two().clamp(LEAST_CHUNK, CHUNK as u64);
        let chunks = Chunks::new(at, data);
        // The engine is a few percent faster on one stream than on one for each thread.
        let shared_stream = staging.lane(false)?;
        self.gpu.workers.run(threads as usize - 1, &|| {
            // A thread that gets no ring leaves the work to those that did, or to the loop below.
            let Ok(lane) = staging.lane(locking) else { return };
            if let Some(ring) = &lane.ring {
                // With the context current throughout, the calls need not each push it.
                self.gpu
                    .device
                    .with_context(&mut || stage_chunks(&shared_stream.stream, ring, &chunks, size));
            }
            staging.give_back(lane);
        });
        while let Some((at, mut chunk)) = chunks.next(UNSTAGED_CHUNK) {
            // SAFETY: the chunk is borrowed for the length of the call.
            if let Err(error) = unsafe { shared_stream.stream.run(chunk.op(), at, chunk.len()) } {
                chunks.fail(at, error);
            }
        }
        staging.give_back(shared_stream);
        chunks.finish()
    }

    /// Copies between two checked ranges of device memory that do not overlap.
    pub(super) fn copy_within_device(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.gpu.engine_bytes.fetch_add(len, Relaxed);
        let lane = self.gpu.staging.lane(false)?;
        // SAFETY: no host memory takes part.
        let done = unsafe { lane.stream.run(CopyOp::CopyFrom(from), to, len) };
        self.gpu.staging.give_back(lane);
        done
    }
}

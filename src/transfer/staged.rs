//! Bulk transfers by the engine, which several threads feed through the staging buffers.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::{
    GpuHandle, HostData,
    chunks::{Chunks, HostSide, Shortfall},
    staging::{CHUNK, STAGING_BUFFERS, StagingBuffer},
};
use crate::{
    copy::VolatileSlice,
    device::{CopyOp, OwnedStream},
    error::{Error, Result},
};

/// The least that one thread takes of a bulk transfer.
pub(super) const LEAST_CHUNK: u64 = 256 << 10;

/// A host side whose chunks can pass through a staging buffer.
pub(super) trait Stageable: HostSide {
    /// How much is handed to `copy_unstaged` at a time.
    const UNSTAGED_CHUNK: u64;

    /// Whether the bytes come from the GPU.
    fn is_read(&self) -> bool;
    /// Fills `staged` for a write, or empties it for a read. The two have the same length.
    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall>;
    /// Copies the chunk at the device address `at` with no staging buffer, and waits for that.
    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall>;
}

impl Stageable for HostData<'_> {
    const UNSTAGED_CHUNK: u64 = 32 << 20;

    fn is_read(&self) -> bool {
        self.is_read()
    }

    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall> {
        match self {
            Self::Read(out) => out.copy_from_slice(staged),
            // The engine reads slowly from a core's own cache. A full chunk is too large to stay
            // there, and a smaller one is written with streaming stores, which bypass the cache.
            Self::Write(bytes) if bytes.len() >= CHUNK => staged.copy_from_slice(bytes),
            _ => {
                let address = staged.as_mut_ptr().expose_provenance() as u64;
                // SAFETY: `staged` is valid for its length, and is borrowed until the copy has ended.
                self.reborrow().copy(unsafe { VolatileSlice::new(address, staged.len() as u64) });
            }
        }
        Ok(())
    }

    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall> {
        // SAFETY: the chunk is borrowed for the length of the call.
        Ok(unsafe { stream.run(self.op(), at, self.len()) }?)
    }
}

/// One thread's part in a bulk transfer. It fills or empties one chunk while the engine works on the other.
struct DoubleBuffer<'a, H> {
    stream: &'a OwnedStream,
    buffer: &'a StagingBuffer,
    chunks: &'a Chunks<H>,
    /// Which part of the transfer each chunk is carrying.
    in_flight: [Option<(u64, H)>; 2],
}

impl<H: Stageable> DoubleBuffer<'_, H> {
    /// Moves bytes between the host side and one chunk, and returns how many have moved.
    ///
    /// # Safety
    ///
    /// The engine must not be using that chunk.
    unsafe fn stage(&self, half: usize, at: u64, data: &mut H) -> u64 {
        // SAFETY: `run` takes no more than a chunk holds, and this thread alone has the staging buffer.
        let staged = unsafe { std::slice::from_raw_parts_mut(self.buffer.chunk(half), data.len() as usize) };
        self.chunks.record(at, data.len(), data.stage(staged))
    }

    /// Waits for one chunk's copy, and moves its bytes to the host side if it was a read.
    fn complete(&mut self, half: usize) -> Result<()> {
        if self.in_flight[half].is_some() {
            self.buffer.events[half].wait()?;
        }
        if let Some((at, mut data)) = self.in_flight[half].take().filter(|(_, data)| data.is_read()) {
            // SAFETY: the engine has finished with the chunk.
            unsafe { self.stage(half, at, &mut data) };
        }
        Ok(())
    }

    /// Starts a copy through a chunk whose last copy has completed.
    fn submit(&mut self, half: usize, at: u64, mut data: H) -> Result<()> {
        let chunk = self.buffer.chunk(half);
        let (op, len) = if data.is_read() {
            (CopyOp::Read(chunk), data.len())
        } else {
            // SAFETY: the chunk's last copy has completed.
            (CopyOp::Write(chunk), unsafe { self.stage(half, at, &mut data) })
        };
        if len == 0 {
            return Ok(());
        }
        self.in_flight[half] = Some((at, data));
        // SAFETY: the chunk is not touched again before `complete`, and `copy_all` leaves it idle.
        unsafe { self.stream.submit(op, at, len) }?;
        self.stream.record(&self.buffer.events[half])
    }

    fn run(&mut self, size: u64) -> Result<()> {
        let (size, mut half) = (size.min(self.buffer.chunk_len() as u64), 0);
        loop {
            self.complete(half)?;
            let Some((at, data)) = self.chunks.next(size) else { return self.complete(half ^ 1) };
            self.submit(half, at, data)?;
            half ^= 1;
        }
    }

    /// Copies parts of the transfer until none is left, and leaves the staging buffer idle.
    fn copy_all(mut self, size: u64) {
        if let Err(error) = self.run(size) {
            _ = self.stream.wait();
            let lowest = self.in_flight.iter().flatten().map(|(at, _)| *at).min();
            self.chunks.fail(lowest.unwrap_or(u64::MAX), error);
        }
    }
}

impl GpuHandle {
    /// Returns how many threads stage a transfer of `len` bytes, and how much each takes at a time.
    fn threads_and_chunk_size(&self, len: u64, max_threads: usize) -> (usize, u64) {
        let most = if self.settings.page_locking { max_threads.min(STAGING_BUFFERS) } else { 1 };
        let threads = (len / LEAST_CHUNK).clamp(1, most.min(self.settings.threads + 1) as u64);
        (threads as usize, (len / threads / 2).next_power_of_two().clamp(LEAST_CHUNK, CHUNK as u64))
    }

    /// Does the host copies of a bulk transfer, and leaves the engine out.
    pub(crate) fn stage_only(&self, data: HostData) -> Result<()> {
        let (len, staging) = (data.len(), &self.gpu.staging);
        let ((threads, size), chunks) =
            (self.threads_and_chunk_size(len, STAGING_BUFFERS), Chunks::new(0, data));
        self.gpu.workers.run(threads - 1, &|| {
            let Ok(staging_stream) = staging.take(self.settings.page_locking) else { return };
            if let Some(buffer) = &staging_stream.buffer {
                let double = DoubleBuffer {
                    stream: &staging_stream.stream,
                    buffer,
                    chunks: &chunks,
                    in_flight: [None, None],
                };
                let mut half = 0;
                while let Some((at, mut data)) = chunks.next(size.min(buffer.chunk_len() as u64)) {
                    // SAFETY: the staging buffer was idle, and nothing is submitted.
                    unsafe { double.stage(half, at, &mut data) };
                    half ^= 1;
                }
            }
            staging.give_back(staging_stream);
        });
        let cause = "no staging buffer could be had".into();
        chunks.next(1).map_or(Ok(()), |_| Err(Error::PageLock { requested: 2 * CHUNK as u64, cause }))
    }

    /// Copies a checked range with up to `max_threads` threads, and waits until it is done. One thread
    /// takes the chunks in order.
    pub(super) fn copy_staged<H: Stageable>(&self, at: u64, data: H, max_threads: usize) -> Result<()> {
        let (len, staging, locking) = (data.len(), &self.gpu.staging, self.settings.page_locking);
        self.gpu.engine_bytes.fetch_add(len, Relaxed);
        let (threads, size) = self.threads_and_chunk_size(len, max_threads);
        let chunks = &Chunks::new(at, data);
        // The engine is a few percent faster on one stream than on one for each thread.
        let shared_stream = staging.take(false)?;
        let stream = &shared_stream.stream;
        let copy_part = || {
            // A thread that gets no staging buffer leaves the work to those that did, or to the loop below.
            let Ok(staging_stream) = staging.take(locking) else { return };
            if let Some(buffer) = &staging_stream.buffer {
                // With the context current throughout, the calls need not each push it.
                self.gpu.device.with_context(&mut || {
                    DoubleBuffer { stream, buffer, chunks, in_flight: [None, None] }.copy_all(size);
                });
            }
            staging.give_back(staging_stream);
        };
        // Other transfers may hold all the staging buffers, so each chunk without one is followed by a new try.
        loop {
            self.gpu.workers.run(threads - 1, &copy_part);
            let Some((at, mut chunk)) = chunks.next(H::UNSTAGED_CHUNK) else { break };
            chunks.record(at, chunk.len(), chunk.copy_unstaged(stream, at));
        }
        staging.give_back(shared_stream);
        chunks.finish()
    }
}

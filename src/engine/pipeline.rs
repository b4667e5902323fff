//! How one thread feeds the engine through its staging buffers.
#![allow(unsafe_code)]

use std::ptr;

use super::staging::{CHUNK, Rotation, StagingBuffer, StagingStream};
use crate::{
    copy::{Chunks, HostData, HostSide, Shortfall, copy_cached},
    device::{CopyOp, OwnedStream},
    error::Result,
};

/// A host side whose chunks can pass through a staging buffer.
pub(crate) trait Stageable: HostSide {
    /// How much is handed to `copy_unstaged` at a time.
    const UNSTAGED_CHUNK: u64;

    /// Whether the bytes come from the GPU.
    fn is_read(&self) -> bool;
    /// Fills `staged` for a write, or empties it for a read. The two have the same length.
    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall>;
    /// Has the GPU copy the first `len` bytes of a staging chunk, to or from the device address
    /// `at`. Returns whether that is done already. Otherwise it is once the stream has come this
    /// far.
    ///
    /// # Safety
    ///
    /// Nothing else may use the chunk until then, even if the call fails.
    unsafe fn submit(
        &self,
        stream: &OwnedStream,
        chunk: *mut [u8],
        at: u64,
        len: u64,
    ) -> Result<bool> {
        let op = if self.is_read() {
            CopyOp::Read(chunk.cast())
        } else {
            CopyOp::Write(chunk.cast())
        };
        // SAFETY: the caller's promise.
        unsafe { stream.submit(op, at, len) }.map(|()| false)
    }
    /// Copies the chunk at the device address `at` with no staging buffer, and waits for that.
    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall>;
    /// Which cold staging buffers a thread asks for in this copy. If it gets none, it takes any one
    /// buffer.
    fn rotation(&self) -> Rotation {
        Rotation::default()
    }
}

impl Stageable for HostData<'_> {
    const UNSTAGED_CHUNK: u64 = 32 << 20;

    fn is_read(&self) -> bool {
        self.is_read()
    }

    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall> {
        match self {
            // A full chunk is too large to stay in a core's own cache, from which the engine reads
            // slowly. With ordinary stores it stays in the shared cache, which is faster to read
            // than memory.
            Self::Write(bytes) if bytes.len() >= CHUNK => copy_cached(staged, bytes),
            _ => self.reborrow().copy_staged(staged),
        }
        Ok(())
    }

    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall> {
        // SAFETY: the chunk is borrowed for the length of the call.
        Ok(unsafe { stream.run(self.op(), at, self.len()) }?)
    }
}

/// One thread's part in a copy. It fills or empties one chunk while the engine works on the others.
pub(super) struct Pipeline<'a, H> {
    pub(super) stream: &'a OwnedStream,
    /// The staging chunks, which are used in turn. There is at least one.
    pub(super) stages: Vec<Stage<'a, H>>,
    pub(super) chunks: &'a Chunks<H>,
}

/// One chunk of a staging buffer.
pub(super) struct Stage<'a, H> {
    buffer: &'a StagingBuffer,
    half: usize,
    /// The part of the copy that the engine has been given for it.
    in_flight: Option<(u64, H)>,
}

impl<'a, H: Stageable> Stage<'a, H> {
    /// Returns the chunks of those streams that have a staging buffer.
    pub(super) fn all_of(taken: &'a [StagingStream]) -> Vec<Self> {
        let buffers = taken.iter().filter_map(|taken| taken.buffer.as_ref());
        buffers
            .flat_map(|buffer| {
                [0, 1].map(|half| Self {
                    buffer,
                    half,
                    in_flight: None,
                })
            })
            .collect()
    }

    /// Takes the next part of the copy, of up to `size` bytes, that fits this chunk.
    pub(super) fn next(&self, chunks: &Chunks<H>, size: u64) -> Option<(u64, H)> {
        chunks.next(size.min(self.buffer.chunk_len() as u64))
    }

    /// Moves bytes between the host side and this chunk, and returns how many have moved.
    ///
    /// # Safety
    ///
    /// The engine must not be using the chunk, and `data` must have come from `next`.
    pub(super) unsafe fn copy(&self, chunks: &Chunks<H>, at: u64, data: &mut H) -> u64 {
        let start = self.buffer.chunk(self.half);
        // SAFETY: `next` takes no more than a chunk holds, and this thread alone has the staging
        // buffer.
        let staged = unsafe { std::slice::from_raw_parts_mut(start, data.len() as usize) };
        chunks.record(at, data.len(), data.stage(staged))
    }

    /// Waits for this chunk's copy, and moves its bytes to the host side if it was a read.
    fn complete(&mut self, chunks: &Chunks<H>) -> Result<()> {
        if self.in_flight.is_some() {
            self.buffer.events[self.half].wait()?;
        }
        // SAFETY: that copy has ended.
        unsafe { self.finish(chunks) };
        Ok(())
    }

    /// # Safety
    ///
    /// The GPU must have finished with the chunk.
    unsafe fn finish(&mut self, chunks: &Chunks<H>) {
        if let Some((at, mut data)) = self.in_flight.take().filter(|(_, data)| data.is_read()) {
            // SAFETY: the caller's promise, and `start` got the data from `next`.
            unsafe { self.copy(chunks, at, &mut data) };
        }
    }

    /// Completes this chunk's last part, and starts its next. Returns whether any part was left.
    fn start(&mut self, stream: &OwnedStream, chunks: &Chunks<H>, size: u64) -> Result<bool> {
        self.complete(chunks)?;
        let Some((at, mut data)) = self.next(chunks, size) else {
            return Ok(false);
        };
        let len = if data.is_read() {
            data.len()
        } else {
            // SAFETY: the chunk's last copy has completed.
            unsafe { self.copy(chunks, at, &mut data) }
        };
        if len > 0 {
            let chunk = ptr::slice_from_raw_parts_mut(
                self.buffer.chunk(self.half),
                self.buffer.chunk_len(),
            );
            let (_, data) = self.in_flight.insert((at, data));
            // SAFETY: the chunk is not touched again before `complete`, and `copy_all` leaves it
            // idle.
            if unsafe { data.submit(stream, chunk, at, len) }? {
                // SAFETY: the copy has ended.
                unsafe { self.finish(chunks) };
            } else {
                stream.record(&self.buffer.events[self.half])?;
            }
        }
        Ok(true)
    }
}

impl<H: Stageable> Pipeline<'_, H> {
    fn run(&mut self, size: u64) -> Result<()> {
        while self.stages[0].start(self.stream, self.chunks, size)? {
            self.stages.rotate_left(1);
        }
        self.stages
            .iter_mut()
            .try_for_each(|stage| stage.complete(self.chunks))
    }

    /// Copies parts of the copy until none is left, and leaves the staging buffers idle.
    pub(super) fn copy_all(&mut self, size: u64) {
        if let Err(error) = self.run(size) {
            _ = self.stream.wait();
            let lowest = self
                .stages
                .iter()
                .filter_map(|stage| Some(stage.in_flight.as_ref()?.0))
                .min();
            self.chunks.fail(lowest.unwrap_or(u64::MAX), error);
        }
    }
}

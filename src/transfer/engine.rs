//! The engine route: the GPU's copy engine, fed through page-locked staging buffers.
#![allow(unsafe_code)]

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    GpuHandle,
    data::HostData,
    staged::LEAST_CHUNK,
    staging::{STAGING_BUFFERS, StagingStream},
};
use crate::{device::CopyOp, error::Result, range::hull};

/// From this size, pageable memory is copied in chunks even if it cannot be split.
pub(super) const STAGING_THRESHOLD: u64 = 6 << 20;

/// Small copies that share one stream and one wait.
pub(super) struct CopyBatch<'s, 'd> {
    handle: &'s GpuHandle,
    staging_stream: Option<StagingStream>,
    /// Reads that are staged side by side in the staging buffer's first chunk.
    reads: Vec<&'d mut [u8]>,
    staged: usize,
    /// From the lowest to the highest address that is queued.
    queued: Option<Range<u64>>,
}

impl<'s, 'd> CopyBatch<'s, 'd> {
    pub(super) fn new(handle: &'s GpuHandle) -> Self {
        Self {
            handle,
            staging_stream: None,
            reads: Vec::new(),
            staged: 0,
            queued: None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queued.is_none()
    }

    /// Whether a queued copy may touch `span`.
    pub(super) fn touches(&self, span: &Range<u64>) -> bool {
        self.queued
            .as_ref()
            .is_some_and(|queued| queued.start < span.end && span.start < queued.end)
    }

    /// Queues a copy of a checked range. It is done once `finish` has succeeded.
    pub(super) fn push(&mut self, at: u64, mut data: HostData<'d>) -> Result<()> {
        let len = data.len();
        let staging_stream = match &mut self.staging_stream {
            Some(staging_stream) => staging_stream,
            none => none.insert(
                self.handle
                    .gpu
                    .staging
                    .take(data.is_read() && self.handle.settings.page_locking)?,
            ),
        };
        let queued = self.queued.get_or_insert(at..at);
        *queued = hull(queued, &(at..at + len));
        self.handle.gpu.engine_bytes.fetch_add(len, Relaxed);
        // The driver finishes a read into pageable memory before it returns, and more slowly.
        let buffer = staging_stream.buffer.as_ref().filter(|buffer| {
            len <= LEAST_CHUNK && self.staged + len as usize <= buffer.chunk_len()
        });
        let op = match (buffer, data) {
            (Some(buffer), HostData::Read(out)) => {
                let staged_at = buffer.chunk(0).wrapping_add(self.staged);
                self.staged += out.len();
                self.reads.push(out);
                CopyOp::Read(staged_at)
            }
            (_, other) => {
                data = other;
                data.op()
            }
        };
        // SAFETY: the host side is our staging buffer, or is borrowed for `'d`. `finish` or `Drop` waits for
        // the stream before either is let go, and this type is never leaked.
        unsafe { staging_stream.stream.submit(op, at, len) }
    }

    /// Waits for what is queued.
    pub(super) fn finish(&mut self) -> Result<()> {
        let (Some(staging_stream), Some(_)) = (&self.staging_stream, self.queued.take()) else {
            return Ok(());
        };
        let waited = staging_stream.stream.wait();
        self.staged = 0;
        let mut staged_at = staging_stream
            .buffer
            .as_ref()
            .map_or(std::ptr::null_mut(), |buffer| buffer.chunk(0));
        for out in self.reads.drain(..).filter(|_| waited.is_ok()) {
            // SAFETY: `push` put this read here in the staging buffer, and the stream is idle.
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
        if let Some(staging_stream) = self.staging_stream.take() {
            self.handle.gpu.staging.give_back(staging_stream);
        }
    }
}

impl GpuHandle {
    /// Whether this copy goes in chunks, through any staging buffers. Otherwise the driver gets it whole.
    pub(super) fn stages(&self, data: &HostData) -> bool {
        (data.len() >= STAGING_THRESHOLD || self.splits(data.len()))
            && data
                .host()
                .is_some_and(|host| !self.gpu.device.is_page_locked(host))
    }

    /// Copies a checked range, and waits until it is done.
    pub(super) fn copy_by_engine(&self, at: u64, data: HostData) -> Result<()> {
        if !self.stages(&data) {
            let mut queued = CopyBatch::new(self);
            queued.push(at, data).and_then(|()| queued.finish())
        } else if self.splits(data.len()) {
            self.copy_split(at, data)
        } else {
            self.copy_staged(at, data, STAGING_BUFFERS)
        }
    }

    /// Copies between two checked ranges of device memory that do not overlap.
    pub(super) fn copy_within_device(&self, to: u64, from: u64, len: u64) -> Result<()> {
        // SAFETY: no host memory takes part.
        unsafe { self.run_copy(CopyOp::CopyFrom(from), to, len) }
    }

    /// Hands one copy straight to the engine, and waits for it.
    ///
    /// # Safety
    ///
    /// The host side, if any, must be valid for `len` bytes during the call.
    unsafe fn run_copy(&self, op: CopyOp, address: u64, len: u64) -> Result<()> {
        self.gpu.engine_bytes.fetch_add(len, Relaxed);
        let staging_stream = self.gpu.staging.take(false)?;
        // SAFETY: the caller's promise.
        let done = unsafe { staging_stream.stream.run(op, address, len) };
        self.gpu.staging.give_back(staging_stream);
        done
    }
}

#[cfg(feature = "rdma")]
impl super::BufferState {
    /// Copies between `offset` and page-locked memory to which no reference may be made, because a
    /// peer can write to it.
    ///
    /// # Safety
    ///
    /// The host side must be valid for `len` bytes during the call.
    pub(crate) unsafe fn copy_raw(&self, op: CopyOp, offset: u64, len: u64) -> Result<()> {
        let span = crate::range::locate("copy", &self.range, offset, len)?;
        if span.is_empty() {
            return Ok(());
        }
        self.prepare(&span)?;
        // SAFETY: the caller's promise.
        unsafe { self.handle.run_copy(op, span.start, len) }
    }
}

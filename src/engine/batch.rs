//! Queues small copies on one stream, so that they share one wait.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{Engine, LEAST_CHUNK, staging::StagingStream};
use crate::{copy::HostData, device::CopyOp, error::Result, range::hull};

/// Small copies that share one stream and one wait.
pub(crate) struct CopyBatch<'s, 'd> {
    engine: Engine<'s>,
    staging_stream: Option<StagingStream>,
    /// Reads that are staged side by side in the staging buffer's first chunk.
    reads: Vec<&'d mut [u8]>,
    staged: usize,
    /// From the lowest to the highest address that is queued.
    queued: Option<Range<u64>>,
}

impl<'s, 'd> CopyBatch<'s, 'd> {
    pub(crate) fn new(engine: Engine<'s>) -> Self {
        Self {
            engine,
            staging_stream: None,
            reads: Vec::new(),
            staged: 0,
            queued: None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queued.is_none()
    }

    /// Whether a queued copy may touch `span`.
    pub(crate) fn touches(&self, span: &Range<u64>) -> bool {
        self.queued
            .as_ref()
            .is_some_and(|queued| queued.start < span.end && span.start < queued.end)
    }

    /// Queues a copy of a checked range. It is done once `finish` has succeeded.
    pub(crate) fn push(&mut self, at: u64, mut data: HostData<'d>) -> Result<()> {
        let len = data.len();
        let staging_stream = match &mut self.staging_stream {
            Some(staging_stream) => staging_stream,
            none => none.insert(
                self.engine
                    .staging
                    .take(data.is_read() && self.engine.page_locking)?,
            ),
        };
        let queued = self.queued.get_or_insert(at..at);
        *queued = hull(queued, &(at..at + len));
        self.engine.staging.count_bytes(len);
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
        // SAFETY: the host side is our staging buffer, or is borrowed for `'d`. `finish` or `Drop`
        // waits for the stream before either is let go, and this type is never leaked.
        unsafe { staging_stream.stream.submit(op, at, len) }
    }

    /// Waits for what is queued.
    pub(crate) fn finish(&mut self) -> Result<()> {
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
            self.engine.staging.give_back(staging_stream);
        }
    }
}

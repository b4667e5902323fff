//! Owned streams and events.

use std::sync::Arc;

use super::{CopyOp, Device, RawEvent, RawStream, scatter::Rect};
use crate::error::Result;

/// A stream of our own, which never waits for the caller's kernels.
pub(crate) struct OwnedStream {
    device: Arc<dyn Device>,
    raw: RawStream,
}

impl OwnedStream {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self {
            raw: device.create_stream()?,
            device: device.clone(),
        })
    }

    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// # Safety
    ///
    /// As for [`Device::submit`], apart from the stream.
    pub unsafe fn submit(&self, op: CopyOp, address: u64, len: u64) -> Result<()> {
        // SAFETY: we own the stream, and the caller answers for the memory.
        unsafe { self.device.submit(self.raw, op, address, len) }
    }

    /// # Safety
    ///
    /// As for [`Device::submit_rects`], apart from the stream.
    pub unsafe fn submit_rects(
        &self,
        is_read: bool,
        rects: &[Rect],
        is_page_locked: bool,
    ) -> Result<()> {
        // SAFETY: we own the stream, and the caller answers for the memory.
        unsafe {
            self.device
                .submit_rects(self.raw, is_read, rects, is_page_locked)
        }
    }

    /// Does one copy and waits for it.
    ///
    /// # Safety
    ///
    /// Both sides of the copy must be valid for the length of the call.
    pub unsafe fn run(&self, op: CopyOp, address: u64, len: u64) -> Result<()> {
        // SAFETY: the copy has ended on return, since the wait happens whatever `submit` said.
        unsafe { self.submit(op, address, len) }.and(self.wait())
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: we own the stream.
        unsafe { event.record(self.raw) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: we own the stream.
        unsafe { self.device.is_idle(self.raw) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: we own the stream.
        unsafe { self.device.wait_stream(self.raw) }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: we own the stream, and this is its last use.
        self.device
            .teardown()
            .record(unsafe { self.device.destroy_stream(self.raw) });
    }
}

/// A point in a stream.
pub(crate) struct Event {
    device: Arc<dyn Device>,
    raw: RawEvent,
}

impl Event {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self {
            raw: device.create_event()?,
            device: device.clone(),
        })
    }

    pub(super) fn raw(&self) -> RawEvent {
        self.raw
    }

    /// # Safety
    ///
    /// The stream must be live.
    pub unsafe fn record(&self, stream: RawStream) -> Result<()> {
        // SAFETY: we own the event, and the caller answers for the stream.
        unsafe { self.device.record(self.raw, stream) }
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: we own the event.
        unsafe { self.device.poll_event(self.raw, false) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: we own the event.
        unsafe { self.device.poll_event(self.raw, true) }.map(drop)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event, and this is its last use.
        self.device
            .teardown()
            .record(unsafe { self.device.destroy_event(self.raw) });
    }
}

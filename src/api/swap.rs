//! Page-locked host buffers, and copies in order with the work of the caller's streams.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::{buffer::Buffer, stream::Stream};
use crate::{
    device::{CopyOp, Event, HostBlock},
    error::{Rejected, Result},
    process::ProcessLocal,
    range,
    state::{BufferState, GpuHandle, PendingCopy},
};

struct HostBufferState {
    /// `None` if the buffer is empty.
    block: Option<HostBlock>,
    len: usize,
    handle: Arc<GpuHandle>,
}

impl Drop for HostBufferState {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.handle.gpu.host_memory.give_back(block);
        }
    }
}

/// Page-locked host memory, used as a byte slice. From [`Gpu::alloc_host`](crate::Gpu::alloc_host).
///
/// Freeing such memory waits for every kernel on the GPU. So a dropped buffer is kept for the next
/// `alloc_host` of between half its size and its size, until the GPU closes; [`free`](Self::free)
/// does not keep it. A request that has outgrown a kept block locks twice that block's size, so a
/// buffer that keeps growing locks at most four times its last size in all.
///
/// In a forked child it is empty.
#[derive(derive_more::Debug)]
#[debug("HostBuffer({} bytes)", self.len())]
pub struct HostBuffer {
    locked: ProcessLocal<HostBufferState>,
}

impl HostBuffer {
    pub(super) fn new(handle: &Arc<GpuHandle>, len: usize) -> Result<Self> {
        let block = (len > 0)
            .then(|| handle.gpu.host_memory.take(len))
            .transpose()?;
        let mut buffer = Self {
            locked: ProcessLocal::new(HostBufferState {
                block,
                len,
                handle: handle.clone(),
            }),
        };
        buffer.fill(0);
        Ok(buffer)
    }

    /// Returns the memory to the system now, which waits for every kernel on the GPU.
    pub fn free(self) {
        if let Ok(mut locked) = self.locked.into_inner() {
            locked.block = None;
        }
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let block = self
            .locked
            .get()
            .ok()
            .and_then(|locked| locked.block.as_ref());
        block.map_or(&[], |block| &block.bytes()[..self.locked.len])
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len();
        self.locked
            .block
            .as_mut()
            .filter(|_| len > 0)
            .map_or(&mut [], |block| &mut block.bytes_mut()[..len])
    }
}

struct SwapState {
    /// Its ID among its buffer's pending swaps.
    id: u64,
    done: Arc<Event>,
    host: HostBuffer,
    state: Arc<BufferState>,
}

impl Drop for SwapState {
    fn drop(&mut self) {
        if let Some(block) = self.host.locked.block.take() {
            let copy = PendingCopy {
                done: self.done.clone(),
                host: block,
                _memory: self.state.memory.clone(),
            };
            self.state.gpu().host_memory.keep_until_done(copy);
        }
    }
}

/// A copy that is queued on a stream. It owns the host buffer, and keeps the device memory alive,
/// until the copy has ended. Dropping it neither waits nor cancels the copy.
#[derive(derive_more::Debug)]
#[must_use = "wait for the swap to get its host buffer back"]
#[debug("Swap")]
pub struct Swap {
    swapping: ProcessLocal<SwapState>,
}

impl Swap {
    pub(super) fn queue(
        buffer: &Buffer,
        verb: &'static str,
        offset: u64,
        host: HostBuffer,
        stream: Stream,
        op: fn(*mut u8) -> CopyOp,
    ) -> Result<Swap, Rejected<HostBuffer>> {
        let queue = || {
            let state = buffer.state.get()?;
            let len = host.locked.get()?.len as u64;
            let span = range::locate(verb, &state.range, offset, len)?;
            let device = &state.gpu().device;
            state.check_live(&span)?;
            stream.refuse_if_capturing(&**device)?;
            let done = Arc::new(Event::new(device)?);
            // SAFETY: the stream is live. The swap takes the host block and shares the device
            // memory until `done`, and leaks both if it is forgotten. If `done` cannot be recorded,
            // the copy is waited for here.
            unsafe {
                let submit = |block: &HostBlock| {
                    device.submit(stream.raw, op(block.as_ptr()), span.start, len)
                };
                host.locked.block.as_ref().map_or(Ok(()), submit)?;
                done.record(stream.raw)
                    .inspect_err(|_| _ = device.wait_stream(stream.raw))?;
            }
            state.gpu().staging.count_bytes(len);
            Ok((state.swaps.add(span, done.clone()), done))
        };
        match queue() {
            Ok((id, done)) => Ok(Swap {
                swapping: ProcessLocal::new(SwapState {
                    id,
                    done,
                    host,
                    state: Arc::clone(&buffer.state),
                }),
            }),
            Err(error) => Err(Rejected { error, value: host }),
        }
    }

    /// Whether the copy has ended.
    ///
    /// # Errors
    ///
    /// The stream's work failed.
    pub fn is_done(&self) -> Result<bool> {
        self.swapping.get()?.done.is_done()
    }

    /// Waits for the copy, and gives the host buffer back.
    ///
    /// # Errors
    ///
    /// The stream's work failed. The swap comes back with the error.
    pub fn wait(mut self) -> Result<HostBuffer, Rejected<Self>> {
        if let Err(error) = self
            .swapping
            .get()
            .and_then(|swapping| swapping.done.wait())
        {
            return Err(Rejected { error, value: self });
        }
        self.swapping.state.swaps.forget([self.swapping.id]);
        let HostBufferState { block, len, handle } = &mut *self.swapping.host.locked;
        Ok(HostBuffer {
            locked: ProcessLocal::new(HostBufferState {
                block: block.take(),
                len: *len,
                handle: handle.clone(),
            }),
        })
    }
}

//! Passes device memory to or from a socket's thread, one page-locked chunk after another.
//!
//! A thread can wait for its peer for long while it holds a staging buffer. So these buffers are
//! apart from those of other copies, and a thread that finds none free goes on without one.
#![allow(unsafe_code)]

use std::{ops::Range, slice, sync::Arc};

use super::staging::{Staging, StagingBuffer};
use crate::{
    device::{CopyOp, Device, OwnedStream},
    error::Error,
    range,
    stats::Stats,
};

/// With shorter chunks, the threads spend much of their time waiting for the engine.
const CHUNK: usize = 1 << 20;
/// Each buffer has two chunks, which makes 48 MiB in all.
const BUFFERS: usize = 24;

pub(crate) struct Relay(Staging);

fn chunks(span: &Range<u64>, len: usize) -> impl Iterator<Item = Range<u64>> {
    span.clone()
        .step_by(len)
        .map(move |start| start..span.end.min(start + len as u64))
}

/// One thread's staging buffer. The engine works on one chunk while the thread has the other.
struct DoubleBuffer<'a> {
    stream: &'a OwnedStream,
    buffer: &'a StagingBuffer,
}

impl DoubleBuffer<'_> {
    /// Starts a copy between `span` and a chunk.
    ///
    /// # Safety
    ///
    /// `span` must fit the chunk, and nothing may use the chunk until the copy has ended.
    unsafe fn submit(&self, half: usize, is_read: bool, span: &Range<u64>) -> Result<(), Error> {
        let chunk = self.buffer.chunk(half);
        let op = if is_read {
            CopyOp::Read(chunk)
        } else {
            CopyOp::Write(chunk)
        };
        // SAFETY: the caller's promise.
        unsafe { self.stream.submit(op, span.start, range::len(span)) }?;
        self.stream.record(&self.buffer.events[half])
    }

    fn read<E: From<Error>>(
        &self,
        span: &Range<u64>,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut ahead = chunks(span, self.buffer.chunk_len()).zip([0, 1].into_iter().cycle());
        let mut submit_next = || {
            // SAFETY: `sink` has finished with this half, and gets it again only after its event.
            ahead.next().map_or(Ok(()), |(part, half)| unsafe {
                self.submit(half, true, &part)
            })
        };
        submit_next()?;
        for (part, half) in chunks(span, self.buffer.chunk_len()).zip([0, 1].into_iter().cycle()) {
            submit_next()?;
            self.buffer.events[half].wait()?;
            // SAFETY: the part fits the chunk, and its copy has ended.
            sink(unsafe {
                slice::from_raw_parts(self.buffer.chunk(half), range::len(&part) as usize)
            })?;
        }
        Ok(())
    }

    fn write<E: From<Error>>(
        &self,
        span: &Range<u64>,
        mut source: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        for (index, part) in chunks(span, self.buffer.chunk_len()).enumerate() {
            let half = index % 2;
            if index >= 2 {
                self.buffer.events[half].wait()?;
            }
            // SAFETY: the part fits the chunk, whose last copy has ended.
            source(unsafe {
                slice::from_raw_parts_mut(self.buffer.chunk(half), range::len(&part) as usize)
            })?;
            // SAFETY: this half is used again only after its event.
            unsafe { self.submit(half, false, &part) }?;
        }
        Ok(())
    }
}

impl Relay {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self(Staging::with_buffers(device, CHUNK, BUFFERS))
    }

    pub fn report(&self, stats: &mut Stats) {
        self.0.report(stats);
    }

    /// Runs `copy` with a staging buffer, and waits for the engine. `None` means that no buffer
    /// could be had.
    fn with_buffer<E: From<Error>>(
        &self,
        span: &Range<u64>,
        copy: impl FnOnce(DoubleBuffer) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let taken = self.0.take(true).ok()?;
        let done = taken.buffer.as_ref().map(|buffer| {
            self.0.count_bytes(range::len(span));
            let copied = copy(DoubleBuffer {
                stream: &taken.stream,
                buffer,
            });
            copied.and(taken.stream.wait().map_err(E::from))
        });
        self.0.give_back(taken);
        done
    }

    /// Gives `sink` a checked range, in chunks of a multiple of 128 KiB but for the last. `None`
    /// means that no staging buffer is free, and that nothing was done.
    pub fn read<E: From<Error>>(
        &self,
        span: &Range<u64>,
        sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        self.with_buffer(span, |buffer| buffer.read(span, sink))
    }

    /// Lends `work` one chunk, whose length is a multiple of 128 KiB. `None` means that no staging
    /// buffer is free.
    pub fn with_chunk<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let taken = self.0.take(true).ok()?;
        let done = taken.buffer.as_ref().map(|buffer| {
            // SAFETY: the buffer was idle, and is ours alone until it is given back.
            work(unsafe { slice::from_raw_parts_mut(buffer.chunk(0), buffer.chunk_len()) })
        });
        self.0.give_back(taken);
        done
    }

    /// Has `source` fill a checked range as `read` empties one.
    pub fn write<E: From<Error>>(
        &self,
        span: &Range<u64>,
        source: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        self.with_buffer(span, |buffer| buffer.write(span, source))
    }
}

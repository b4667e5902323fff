//! Copies by the GPU's copy engine, on streams of our own.
//!
//! The engine reaches only page-locked host memory, so pageable memory and files pass through
//! staging buffers.
//!
//! - A copy of page-locked memory, or of under 1 MiB, goes straight to the driver.
//! - From 1 MiB, until there is 4 MiB for every thread, the caller alone calls the driver, and the
//!   threads `split` each chunk's host copy.
//! - In a longer copy, or a file's, up to 14 threads each feed the engine through a staging buffer
//!   of their own, so that none waits for another.
//!
//! The engine runs at about half its speed on memory that a core holds in its own cache. So split
//! writes use non-temporal stores, and split reads take turns among several staging buffers.
//! Pushing the lines out with `cldemote` or `clflushopt` instead costs each thread up to half its
//! speed. Chunks of 4 MiB are slightly faster than those of 2 MiB, but need twice the page-locked
//! memory, and more streams gain nothing.
#![allow(unsafe_code)]

mod direct_io;
mod file;
mod pipeline;
#[cfg(feature = "rdma")]
mod relay;
mod scatter;
mod split;
mod staging;

use std::slice;

#[cfg(feature = "rdma")]
pub(crate) use self::relay::Relay;
pub(crate) use self::{
    file::{Direction, FileRange},
    scatter::Kernel,
    staging::Staging,
};
use self::{
    pipeline::{Pipeline, Stage, Stageable},
    split::SplitData,
    staging::{CHUNK, STAGING_BUFFERS},
};
use crate::{
    copy::{Chunks, HostData, Team},
    device::CopyOp,
    error::{Error, Result},
};

/// From this size, pageable memory is copied in chunks even if it cannot be split.
const STAGING_THRESHOLD: u64 = 6 << 20;

/// The least that one thread takes of a bulk copy.
const LEAST_CHUNK: u64 = 256 << 10;

/// Below this, a copy that has to wake the workers is slower than the driver's own staging.
const SMALLEST_SPLIT: u64 = 1 << 20;

/// A GPU's copy engine, as one handle's settings use it.
#[derive(Clone, Copy)]
pub(crate) struct Engine<'a> {
    pub(crate) staging: &'a Staging,
    pub(crate) team: Team<'a>,
    pub(crate) page_locking: bool,
    /// It is `None` for a handle that must launch nothing.
    pub(crate) kernel: Option<&'a Kernel>,
}

impl Engine<'_> {
    /// Whether this copy goes in chunks, through any staging buffers. Otherwise the driver gets it
    /// whole.
    fn stages(&self, data: &HostData) -> bool {
        (data.len() >= STAGING_THRESHOLD || self.splits(data.len()))
            && data.host().is_some_and(|host| {
                !self
                    .staging
                    .device
                    .is_page_locked(host.as_ptr() as u64, data.len())
            })
    }

    /// Copies a checked range, and waits until it is done.
    pub(crate) fn copy(&self, at: u64, data: HostData) -> Result<()> {
        if !self.stages(&data) {
            self.copy_whole(at, data)
        } else if self.splits(data.len()) {
            self.copy_staged(at, SplitData::new(data, self), 1)
        } else {
            self.copy_staged(at, data, STAGING_BUFFERS)
        }
    }

    /// Gives the driver a copy in one piece, and waits for it.
    fn copy_whole(&self, at: u64, mut data: HostData) -> Result<()> {
        let len = data.len();
        // The driver is slower at a read into pageable memory than into a staging buffer.
        let is_short_read = data.is_read() && len <= LEAST_CHUNK && self.page_locking;
        let taken = self.staging.take(is_short_read)?;
        self.staging.count_bytes(len);
        let buffer = taken.buffer.as_ref();
        let done = match (
            buffer.filter(|buffer| len <= buffer.chunk_len() as u64),
            &mut data,
        ) {
            // SAFETY: the chunk is ours alone and has room, and is read once the copy has ended.
            (Some(buffer), HostData::Read(out)) => unsafe {
                let staged = buffer.chunk(0);
                let done = taken.stream.run(CopyOp::Read(staged), at, len);
                done.map(|()| out.copy_from_slice(slice::from_raw_parts(staged, out.len())))
            },
            // SAFETY: the host side is borrowed for the length of the call.
            _ => unsafe { taken.stream.run(data.op(), at, len) },
        };
        self.staging.give_back(taken);
        done
    }

    /// Copies between two checked ranges of device memory that do not overlap.
    pub(crate) fn copy_within_device(&self, to: u64, from: u64, len: u64) -> Result<()> {
        // SAFETY: no host memory takes part.
        unsafe { self.run_copy(CopyOp::CopyFrom(from), to, len) }
    }

    /// Hands one copy straight to the engine, and waits for it.
    ///
    /// # Safety
    ///
    /// The host side, if any, must be valid for `len` bytes during the call.
    pub(crate) unsafe fn run_copy(&self, op: CopyOp, address: u64, len: u64) -> Result<()> {
        self.staging.count_bytes(len);
        let staging_stream = self.staging.take(false)?;
        // SAFETY: the caller's promise.
        let done = unsafe { staging_stream.stream.run(op, address, len) };
        self.staging.give_back(staging_stream);
        done
    }

    /// Whether a copy from pageable memory is split. A longer one has two full chunks for every
    /// thread, and is faster if each feeds the engine.
    fn splits(&self, len: u64) -> bool {
        let threads = STAGING_BUFFERS.min(self.team.threads);
        threads > 1
            && self.page_locking
            && (SMALLEST_SPLIT..(threads * 2 * CHUNK) as u64).contains(&len)
    }

    /// Returns how many threads stage a copy of `len` bytes, and how much each takes at a time.
    fn threads_and_chunk_size(&self, len: u64, max_threads: usize) -> (usize, u64) {
        let most = if self.page_locking {
            max_threads.min(STAGING_BUFFERS)
        } else {
            1
        };
        let threads = (len / LEAST_CHUNK).clamp(1, most.min(self.team.threads) as u64);
        let size = (len / threads / 2).next_power_of_two();
        (threads as usize, size.clamp(LEAST_CHUNK, CHUNK as u64))
    }

    /// Does the host's half of a bulk copy, and leaves the engine out.
    pub(crate) fn stage_only(&self, data: HostData) -> Result<()> {
        let len = data.len();
        let staging = self.staging;
        let (threads, size) = self.threads_and_chunk_size(len, STAGING_BUFFERS);
        let chunks = Chunks::new(0, data);
        self.team.run(threads, &|| {
            let taken = Vec::from_iter(staging.take(self.page_locking));
            for stage in Stage::all_of(&taken).iter().cycle() {
                let Some((at, mut data)) = stage.next(&chunks, size) else {
                    break;
                };
                // SAFETY: the staging buffer was idle, and nothing is submitted.
                unsafe { stage.copy(&chunks, at, &mut data) };
            }
            for taken in taken {
                staging.give_back(taken);
            }
        });
        if chunks.next(1).is_none() {
            return Ok(());
        }
        Err(Error::PageLock {
            requested: 2 * CHUNK as u64,
            cause: "no staging buffer could be had".into(),
        })
    }

    /// Copies a checked range with up to `max_threads` threads, and waits until it is done. One
    /// thread takes the chunks in order.
    pub(crate) fn copy_staged<H: Stageable>(
        &self,
        at: u64,
        data: H,
        max_threads: usize,
    ) -> Result<()> {
        let len = data.len();
        let staging = self.staging;
        self.staging.count_bytes(len);
        let (threads, size) = self.threads_and_chunk_size(len, max_threads);
        let rotation = data.rotation();
        let chunks = &Chunks::new(at, data);
        // The engine is a few percent faster on one stream than on one for each thread.
        let shared_stream = staging.take(false)?;
        let stream = &shared_stream.stream;
        let copy_part = || {
            let mut taken = staging.take_cold(rotation);
            if taken.is_empty() {
                taken.extend(staging.take(self.page_locking));
            }
            let mut pipeline = Pipeline {
                stream,
                stages: Stage::all_of(&taken),
                chunks,
            };
            // A thread that gets no staging buffer leaves the work to those that did, or to the
            // loop below.
            if !pipeline.stages.is_empty() {
                // With the context current throughout, the calls need not each push it.
                self.staging
                    .device
                    .with_context(&mut || pipeline.copy_all(size));
            }
            drop(pipeline);
            for taken in taken {
                staging.give_back(taken);
            }
        };
        // Other copies may hold all the staging buffers, so each chunk without one is followed by a
        // new try.
        loop {
            self.team.run(threads, &copy_part);
            let Some((at, mut chunk)) = chunks.next(H::UNSTAGED_CHUNK) else {
                break;
            };
            chunks.record(at, chunk.len(), chunk.copy_unstaged(stream, at));
        }
        staging.give_back(shared_stream);
        chunks.finish()
    }
}

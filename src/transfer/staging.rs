//! What the engine route keeps between transfers: streams, and page-locked host memory.
//!
//! Freeing page-locked memory waits for every kernel on the GPU, and holds up other threads' CUDA
//! calls while it does. So blocks are reused, and freed only when the GPU is closed.

use std::sync::{Arc, Mutex};

use crate::{
    device::{Device, Event, HostBlock, Memory, OwnedStream},
    error::Result,
    process::{lock, report},
    stats::Stats,
};

/// Smaller chunks spend their time on the driver's lock.
pub(super) const CHUNK: usize = 2 << 20;
/// Below this, a ring is no faster than the driver's own staging.
const SMALLEST_CHUNK: usize = 128 << 10;
/// Rings of two chunks each: 56 MiB in all.
pub(super) const STAGING_BUFFERS: usize = 14;

/// Two page-locked chunks, so that one can be filled while the engine works on the other.
pub(super) struct StagingBuffer {
    block: HostBlock,
    pub(super) events: [Event; 2],
}

impl StagingBuffer {
    pub(super) fn chunk_len(&self) -> usize {
        self.block.len() / 2
    }

    pub(super) fn chunk(&self, half: usize) -> *mut u8 {
        self.block.as_ptr().wrapping_add(half * self.chunk_len())
    }
}

/// An idle stream, with a ring if one could be had.
pub(super) struct StagingStream {
    pub(super) stream: OwnedStream,
    pub(super) ring: Option<StagingBuffer>,
}

/// A copy on a caller's stream whose handle was dropped. It owns both sides until it ends.
pub(crate) struct PendingCopy {
    pub(crate) done: Arc<Event>,
    pub(crate) host: HostBlock,
    pub(crate) _memory: Arc<Memory>,
}

#[derive(Default)]
struct Pool {
    staged: Vec<StagingStream>,
    bare: Vec<StagingStream>,
    rings: usize,
    ring_bytes: u64,
    failures: u32,
    spare_blocks: Vec<HostBlock>,
}

pub(crate) struct Staging {
    device: Arc<dyn Device>,
    pool: Mutex<Pool>,
    pending: Mutex<Vec<PendingCopy>>,
}

impl Staging {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        Self { device, pool: Mutex::default(), pending: Mutex::default() }
    }

    pub(super) fn count(&self, stats: &mut Stats) {
        let pool = lock(&self.pool);
        (stats.staging, stats.page_lock_failures) = (pool.ring_bytes, pool.failures.into());
    }

    /// A stream, with a ring if one is wanted and can be had.
    pub(super) fn lane(&self, with_ring: bool) -> Result<StagingStream> {
        let mut pool = lock(&self.pool);
        let idle = if with_ring { pool.staged.pop() } else { None }.or_else(|| pool.bare.pop());
        drop(pool);
        let mut lane = match idle {
            Some(lane) => lane,
            None => StagingStream { stream: OwnedStream::new(&self.device)?, ring: None },
        };
        if with_ring && lane.ring.is_none() {
            lane.ring = self.ring()?;
        }
        Ok(lane)
    }

    /// Takes back a lane whose stream is idle.
    pub(super) fn give_back(&self, lane: StagingStream) {
        let mut pool = lock(&self.pool);
        if lane.ring.is_some() { &mut pool.staged } else { &mut pool.bare }.push(lane);
    }

    /// A new ring. Each failure to page-lock quarters the chunks from then on, down to none.
    fn ring(&self) -> Result<Option<StagingBuffer>> {
        loop {
            let mut pool = lock(&self.pool);
            let chunk = CHUNK >> (2 * pool.failures.min(8));
            if pool.rings == STAGING_BUFFERS || chunk < SMALLEST_CHUNK {
                return Ok(None);
            }
            let events = [Event::new(&self.device)?, Event::new(&self.device)?];
            match self.device.clone().alloc_page_locked(2 * chunk) {
                Ok(block) => {
                    pool.rings += 1;
                    pool.ring_bytes += block.len() as u64;
                    return Ok(Some(StagingBuffer { block, events }));
                }
                Err(error) => {
                    pool.failures += 1;
                    drop(pool);
                    report(|| tracing::warn!(%error, chunk, "fallback: smaller staging chunks, or none"));
                }
            }
        }
    }

    /// At least `len` page-locked bytes for a user: a spare block that wastes under half, or a new one.
    pub(crate) fn block(&self, len: usize) -> Result<HostBlock> {
        self.reap();
        let mut pool = lock(&self.pool);
        let fits = pool
            .spare_blocks
            .iter()
            .enumerate()
            .filter(|(_, block)| block.len() >= len && block.len() / 2 <= len);
        match fits.min_by_key(|(_, block)| block.len()) {
            Some((index, _)) => Ok(pool.spare_blocks.swap_remove(index)),
            None => {
                drop(pool);
                self.device.clone().alloc_page_locked(len)
            }
        }
    }

    pub(crate) fn recycle(&self, block: HostBlock) {
        lock(&self.pool).spare_blocks.push(block);
    }

    pub(crate) fn abandon(&self, copy: PendingCopy) {
        let mut pending = lock(&self.pending);
        pending.push(copy);
        // Asking after every flight on each new one would make a long queue quadratic.
        if pending.len().is_power_of_two() {
            drop(pending);
            self.reap();
        }
    }

    /// Lets go of what finished flights own.
    pub(crate) fn reap(&self) {
        let finished: Vec<_> =
            lock(&self.pending).extract_if(.., |copy| copy.done.is_done().unwrap_or(false)).collect();
        finished.into_iter().for_each(|copy| self.recycle(copy.host));
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let pending = std::mem::take(&mut *lock(&self.pending));
        pending.iter().for_each(|copy| self.device.teardown().record(copy.done.wait()));
    }
}

//! The engine route: the GPU's copy engine, fed through page-locked rings.
#![allow(unsafe_code)]

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    Session,
    data::{Chunks, Data},
    staging::{CHUNK, Lane, RINGS, Ring},
};
use crate::{
    copy::Span,
    device::{Op, Queue},
    error::Result,
};

/// From this size, threads and rings beat the driver's own staging of pageable memory even when
/// the threads have to be woken from a deep sleep, which takes some 200 µs.
pub(super) const BULK: u64 = 6 << 20;
/// The least that one thread takes of a bulk transfer.
const LEAST_CHUNK: u64 = 256 << 10;
/// How much is handed to the driver at a time where there is no ring.
const UNSTAGED_CHUNK: u64 = 32 << 20;

/// Small copies that share one stream and one wait.
pub(super) struct Errands<'s, 'd> {
    session: &'s Session,
    lane: Option<Lane>,
    /// Reads that land side by side in the ring's first chunk.
    reads: Vec<&'d mut [u8]>,
    staged: usize,
    /// From the lowest to the highest address that is queued.
    queued: Option<Range<u64>>,
}

impl<'s, 'd> Errands<'s, 'd> {
    pub(super) fn new(session: &'s Session) -> Self {
        Self { session, lane: None, reads: Vec::new(), staged: 0, queued: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queued.is_none()
    }

    /// Whether a queued copy may touch `span`.
    pub(super) fn touches(&self, span: &Range<u64>) -> bool {
        self.queued.as_ref().is_some_and(|queued| queued.start < span.end && span.start < queued.end)
    }

    /// Queues a copy of a checked range. It is done once `finish` has succeeded.
    pub(super) fn push(&mut self, at: u64, mut data: Data<'d>) -> Result<()> {
        let len = data.len();
        let lane = match &mut self.lane {
            Some(lane) => lane,
            none => none.insert(
                self.session.shared.staging.lane(data.is_read() && self.session.settings.page_locking)?,
            ),
        };
        let queued = self.queued.get_or_insert(at..at);
        *queued = queued.start.min(at)..queued.end.max(at + len);
        self.session.shared.engine_bytes.fetch_add(len, Relaxed);
        // The driver finishes a read into pageable memory before it returns, and more slowly.
        let ring = lane
            .ring
            .as_ref()
            .filter(|ring| len <= LEAST_CHUNK && self.staged + len as usize <= ring.chunk_len());
        let op = match (ring, data) {
            (Some(ring), Data::Read(out)) => {
                let landing = ring.chunk(0).wrapping_add(self.staged);
                self.staged += out.len();
                self.reads.push(out);
                Op::Read(landing)
            }
            (_, other) => {
                data = other;
                data.op()
            }
        };
        // SAFETY: the host side is our ring, or is borrowed for `'d`. `finish` or `Drop` waits for
        // the stream before either is let go, and this type is never leaked.
        unsafe { lane.queue.submit(op, at, len) }
    }

    /// Waits for what is queued.
    pub(super) fn finish(&mut self) -> Result<()> {
        let (Some(lane), Some(_)) = (&self.lane, self.queued.take()) else { return Ok(()) };
        let waited = lane.queue.wait();
        self.staged = 0;
        let mut landing = lane.ring.as_ref().map_or(std::ptr::null_mut(), |ring| ring.chunk(0));
        for out in self.reads.drain(..).filter(|_| waited.is_ok()) {
            // SAFETY: `push` put this read here in the ring, and the stream is idle.
            out.copy_from_slice(unsafe { std::slice::from_raw_parts(landing, out.len()) });
            landing = landing.wrapping_add(out.len());
        }
        waited
    }
}

impl Drop for Errands<'_, '_> {
    /// Copies are still queued only after a failure, which has been reported.
    fn drop(&mut self) {
        _ = self.finish();
        if let Some(lane) = self.lane.take() {
            self.session.shared.staging.give_back(lane);
        }
    }
}

/// One thread's part in a bulk transfer: two chunks take turns in the ring.
struct Relay<'l, 'd> {
    queue: &'l Queue,
    ring: &'l Ring,
    /// What each half of the ring is being used for.
    flying: [Option<(u64, Data<'d>)>; 2],
}

impl<'d> Relay<'_, 'd> {
    /// Waits for one half of the ring, and delivers it if it was a read.
    fn land(&mut self, half: usize) -> Result<()> {
        let Some((_, data)) = &mut self.flying[half] else { return Ok(()) };
        self.ring.events[half].wait()?;
        if let Data::Read(out) = data {
            // SAFETY: the chunk is at least this long, and the engine has finished with it.
            out.copy_from_slice(unsafe { std::slice::from_raw_parts(self.ring.chunk(half), out.len()) });
        }
        self.flying[half] = None;
        Ok(())
    }

    /// Starts a chunk in a half that has landed.
    fn launch(&mut self, half: usize, at: u64, data: Data<'d>) -> Result<()> {
        let (chunk, len) = (self.ring.chunk(half), data.len());
        let op = match self.flying[half].insert((at, data)) {
            (_, Data::Write(bytes)) => {
                // The engine reads slowly from a core's own cache. A full chunk pushes itself out of
                // that; a smaller one is streamed past it.
                if bytes.len() < CHUNK {
                    // SAFETY: the chunk is at least this long, and the engine is not using it.
                    Data::Write(bytes).copy(unsafe { Span::new(chunk.expose_provenance() as u64, len) });
                } else {
                    // SAFETY: as above.
                    unsafe { std::slice::from_raw_parts_mut(chunk, bytes.len()) }.copy_from_slice(bytes);
                }
                Op::Write(chunk)
            }
            _ => Op::Read(chunk),
        };
        // SAFETY: the chunk is not touched again before `land`, and `relay` leaves the ring idle.
        unsafe { self.queue.submit(op, at, len) }?;
        self.queue.record(&self.ring.events[half])
    }

    fn run(&mut self, chunks: &Chunks<'d>, size: u64) -> Result<()> {
        let mut half = 0;
        loop {
            self.land(half)?;
            let Some((at, data)) = chunks.next(size) else { return self.land(half ^ 1) };
            self.launch(half, at, data)?;
            half ^= 1;
        }
    }
}

/// Takes chunks through a ring until none is left, and leaves the ring idle.
fn relay(queue: &Queue, ring: &Ring, chunks: &Chunks, size: u64) {
    let mut relay = Relay { queue, ring, flying: [None, None] };
    if let Err(error) = relay.run(chunks, size.min(ring.chunk_len() as u64)) {
        _ = queue.wait();
        chunks.fail(relay.flying.iter().flatten().map(|(at, _)| *at).min().unwrap_or(u64::MAX), error);
    }
}

impl Session {
    /// Copies a checked range, and waits until it is done.
    pub(super) fn by_engine(&self, at: u64, data: Data) -> Result<()> {
        let len = data.len();
        let pageable =
            len >= BULK && data.host().is_some_and(|host| !self.shared.device.is_page_locked(host));
        if !pageable {
            let mut errands = Errands::new(self);
            return errands.push(at, data).and_then(|()| errands.finish());
        }
        self.shared.engine_bytes.fetch_add(len, Relaxed);
        let (staging, locking) = (&self.shared.staging, self.settings.page_locking);
        let most = if locking { RINGS } else { 1 };
        let threads = (len / LEAST_CHUNK).min(most.min(self.settings.threads + 1) as u64);
        let size = (len / threads / 2).next_power_of_two().clamp(LEAST_CHUNK, CHUNK as u64);
        let chunks = Chunks::new(at, data);
        // The engine is a few percent faster on one stream than on one for each thread.
        let common = staging.lane(false)?;
        self.shared.workers.run(threads as usize - 1, &|| {
            // A thread that gets no ring leaves the work to those that did, or to the loop below.
            let Ok(lane) = staging.lane(locking) else { return };
            if let Some(ring) = &lane.ring {
                // With the context current throughout, the calls need not each push it.
                self.shared.device.shielded(&mut || relay(&common.queue, ring, &chunks, size));
            }
            staging.give_back(lane);
        });
        while let Some((at, mut chunk)) = chunks.next(UNSTAGED_CHUNK) {
            // SAFETY: the chunk is borrowed for the length of the call.
            if let Err(error) = unsafe { common.queue.run(chunk.op(), at, chunk.len()) } {
                chunks.fail(at, error);
            }
        }
        staging.give_back(common);
        chunks.finish()
    }

    /// Copies between two checked ranges of device memory that do not overlap.
    pub(super) fn within_device(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.shared.engine_bytes.fetch_add(len, Relaxed);
        let lane = self.shared.staging.lane(false)?;
        // SAFETY: no host memory takes part.
        let done = unsafe { lane.queue.run(Op::CopyFrom(from), to, len) };
        self.shared.staging.give_back(lane);
        done
    }
}

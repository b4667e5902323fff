//! The window route: CPU loads and stores, slot after slot.

use std::{ops::Range, time::Duration};

use super::mapped;
use crate::{
    backend::Cpu,
    copy::{Chunks, HostData},
    error::{Error, Result},
    range,
    state::GpuHandle,
    window::{MIN_SCAN_SLOT, Region, Window},
};

/// The least and the most bytes in a chunk, which one thread takes at a time. Below the least,
/// waking a thread costs more than it saves; reads are some twenty times slower than writes, so
/// theirs are smaller.
const WRITE_CHUNK: Range<u64> = 256 << 10..MIN_SCAN_SLOT;
const READ_CHUNK: Range<u64> = 32 << 10..256 << 10;
/// Threads that write to one fresh slot slow each other down. So where a write is long enough for
/// the largest chunks, each thread takes a whole slot instead. Slots larger than this are shared,
/// because a small window holds too few of them.
const LARGEST_UNSHARED_SLOT: u64 = 2 * MIN_SCAN_SLOT;
/// This many writers fill the link even on fresh slots and slow cores. More only slow the
/// background threads down.
const WRITERS: usize = 14;
/// Chunks for each thread, so that they finish together.
const CHUNKS_PER_THREAD: u64 = 4;

/// One copy through the window.
struct SlidingCopy<'a> {
    window: &'a Window,
    region: &'a Region<Cpu>,
    span: &'a Range<u64>,
    timeout: Duration,
}

impl SlidingCopy<'_> {
    /// Copies the part that starts at `at`. A failure says where.
    fn part(&self, mut at: u64, mut data: HostData) -> Result<(), (u64, Error)> {
        let &Self {
            window,
            region,
            span,
            timeout,
        } = self;
        let end = at + data.len();
        while at < end {
            let guard = window
                .acquire(region, at, span, timeout)
                .map_err(|error| (at, error))?;
            let slot = &guard.info().range;
            let entering = at == slot.start.max(span.start);
            if entering
                && span.end > slot.end + window.page()
                && !(region.is_resident(slot.end) && region.is_resident(span.end - 1))
            {
                window.read_ahead(region, slot.end, span);
            }
            let memory = mapped::guarded(&guard, &(at..end));
            data.take(memory.len() as u64).copy(memory);
            at += memory.len() as u64;
        }
        Ok(())
    }
}

/// Copies `span`, a checked range of the buffer whose CPU region is given.
pub(crate) fn slide(
    handle: &GpuHandle,
    region: &Region<Cpu>,
    span: &Range<u64>,
    data: HostData,
    timeout: Duration,
) -> Result<()> {
    let slide = SlidingCopy {
        window: &handle.gpu.window,
        region,
        span,
        timeout,
    };
    let (chunk, most_threads) = if data.is_read() {
        (READ_CHUNK, usize::MAX)
    } else {
        (WRITE_CHUNK, WRITERS)
    };
    let most_threads = most_threads.min(handle.settings.threads + 1);
    let threads = (data.len() / chunk.start).min(most_threads as u64);
    if threads < 2 {
        let done = slide.part(span.start, data);
        return done.map_err(|(at, error)| error.after(at - span.start, range::len(span)));
    }
    let size =
        (1 << (data.len() / threads / CHUNKS_PER_THREAD).ilog2()).clamp(chunk.start, chunk.end);
    let chunks = Chunks::new(span.start, data);
    let rest_of_slot = |at| LARGEST_UNSHARED_SLOT.min(slide.window.scan_slot_end(region, at) - at);
    let is_long_write = size == WRITE_CHUNK.end;
    let next = || {
        if is_long_write {
            chunks.next_by(|at, rest| rest.take(rest_of_slot(at)))
        } else {
            chunks.next(size)
        }
    };
    handle.gpu.workers.run(threads as usize - 1, &|| {
        while let Some((at, chunk)) = next() {
            if let Err((at, error)) = slide.part(at, chunk) {
                chunks.fail(at, error);
            }
        }
    });
    chunks.finish()
}

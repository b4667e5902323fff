//! Copies by the engine of up to 4 MiB for each thread, in which the threads split each chunk's
//! host copy.
//!
//! At these sizes, threads that each fed the engine would spend their time on the driver's lock. So
//! only the caller calls the driver, and the workers only move bytes.

use crossbeam::queue::ArrayQueue;

use super::{
    Engine,
    pipeline::Stageable,
    staging::{CHUNK, Rotation},
};
use crate::{
    copy::{HostData, HostSide, Shortfall, Team},
    device::OwnedStream,
    error::Result,
};

/// For most copies, more threads than this gain little, and users need their cores.
const THREADS: usize = 8;
/// From this size, a read spends most of its time emptying chunks, so it gets `READ_THREADS`.
const READ_THREADS_FROM: u64 = 8 << 20;
/// On a slow host, it takes this many threads to empty chunks as fast as the engine fills them.
const READ_THREADS: usize = 12;
/// How much of a chunk a thread takes at a time.
const PIECE: usize = 64 << 10;

/// Host memory whose chunks several threads move to or from the staging buffer.
pub(super) struct SplitData<'a> {
    data: HostData<'a>,
    team: Team<'a>,
}

impl<'a> SplitData<'a> {
    pub(super) fn new(data: HostData<'a>, engine: &Engine<'a>) -> Self {
        let is_long_read = data.is_read() && data.len() >= READ_THREADS_FROM;
        let most = if is_long_read { READ_THREADS } else { THREADS };
        Self {
            data,
            team: engine.team.at_most(most),
        }
    }
}

impl HostSide for SplitData<'_> {
    fn len(&self) -> u64 {
        self.data.len()
    }

    fn take_chunk(&mut self, at: u64, size: u64) -> Self {
        Self {
            data: self.data.take_chunk(at, size),
            ..*self
        }
    }
}

impl Stageable for SplitData<'_> {
    const UNSTAGED_CHUNK: u64 = HostData::UNSTAGED_CHUNK;

    fn is_read(&self) -> bool {
        self.data.is_read()
    }

    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall> {
        let mut rest = self.data.reborrow();
        let pieces = ArrayQueue::new(staged.len().div_ceil(PIECE));
        for staged in staged.chunks_mut(PIECE) {
            assert!(
                pieces.push((rest.take(PIECE as u64), staged)).is_ok(),
                "the queue has room for each piece"
            );
        }
        self.team.run(pieces.len(), &|| {
            while let Some((data, staged)) = pieces.pop() {
                data.copy_staged(staged);
            }
        });
        Ok(())
    }

    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall> {
        self.data.copy_unstaged(stream, at)
    }

    /// Emptying a chunk leaves it in the threads' caches, until each has read about a buffer's
    /// worth more. So reads take turns among one buffer for each thread. `THREADS` buffers are
    /// enough for `READ_THREADS` too, because a read of that size uses every byte of its buffers,
    /// so more is read before each is reused.
    fn rotation(&self) -> Rotation {
        let needed = if self.is_read() {
            (self.len() as usize).div_ceil(2 * CHUNK)
        } else {
            0
        };
        let buffers = self.team.threads.min(THREADS);
        Rotation {
            buffers,
            held: needed.min(buffers),
        }
    }
}

//! One small buffer of a pool, and its guards.

use std::{
    array, io,
    ops::{Range, RangeBounds},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use derive_more::Deref;

use super::{
    Error,
    heap::{Heap, Suballocation},
};
use crate::{
    Buffer, Lease, Result,
    process::{ProcessLocal, lock},
    range,
};

const GUARD: usize = 512;

/// Returns the bytes of the guard at an address. No byte is 0 or 0xff, and no two neighbours are
/// equal, so that a stray fill shows.
fn pattern(address: u64) -> [u8; GUARD] {
    array::from_fn(|index| 1 + ((address + index as u64) % 251) as u8)
}

/// A piece's range, which goes back to the heap on drop.
struct PieceState {
    suballocation: Suballocation,
    len: u64,
    /// Whether there are guards that the drop must check.
    guarded: bool,
    /// Whether kernels may have its address, so that its range must outlast them.
    outlasts_kernels: AtomicBool,
    /// Whether the user has said that no kernel uses it any more.
    is_freed_now: bool,
    heap: Arc<Mutex<Heap>>,
}

impl PieceState {
    /// The piece's offsets in its buffer.
    fn span(&self) -> Range<u64> {
        self.suballocation.offset..self.suballocation.offset + self.len
    }

    /// The offsets of the two guards in the buffer.
    fn guards(&self) -> [u64; 2] {
        [self.suballocation.offset - GUARD as u64, self.span().end]
    }

    fn failed(&self, cause: crate::Error) -> Error {
        Error::Gpu {
            cause,
            usage: lock(&self.heap).usage,
        }
    }

    fn prepare(&mut self, guarded: bool) -> Result<()> {
        let buffer = &self.suballocation.buffer;
        buffer.fill(self.span(), 0)?;
        if guarded {
            self.guards()
                .into_iter()
                .try_for_each(|at| buffer.write_at(at, &pattern(buffer.address() + at)))?;
        }
        self.guarded = guarded;
        Ok(())
    }

    fn check(&self) -> Result<(), Error> {
        if !self.guarded {
            return Ok(());
        }
        let Suballocation {
            buffer,
            offset: start,
            ..
        } = &self.suballocation;
        let mut damaged = Vec::new();
        for at in self.guards() {
            let mut found = [0; GUARD];
            buffer
                .read_at(at, &mut found)
                .map_err(|cause| self.failed(cause))?;
            let pairs = found.into_iter().zip(pattern(buffer.address() + at));
            damaged.extend(
                (at..)
                    .zip(pairs)
                    .filter(|(_, (found, wanted))| found != wanted)
                    .map(|(at, _)| at),
            );
        }
        damaged.first().map_or(Ok(()), |&first| {
            Err(Error::Overrun {
                address: buffer.address() + start,
                len: self.len,
                offset: first.cast_signed() - start.cast_signed(),
                damaged: damaged.len() as u64,
                usage: lock(&self.heap).usage,
            })
        })
    }

    /// Checks the guards for the last time.
    fn check_last(&mut self) -> Result<(), Error> {
        let checked = self.check();
        self.guarded = false;
        if let Err(Error::Overrun { .. }) = checked {
            lock(&self.heap).usage.overruns += 1;
        }
        checked
    }
}

impl Drop for PieceState {
    fn drop(&mut self) {
        let checked = self.check_last().map_err(|error| crate::Error::Call {
            call: "checking the guards of a dropped piece",
            cause: io::Error::other(error),
            remedy: "free pieces with `Piece::free` to learn of this at once",
        });
        let state = &self.suballocation.buffer.state;
        let gpu = state.gpu();
        gpu.device.teardown().record(checked);
        let keep = || gpu.pending_frees.keep(&gpu.device, &state.memory, 0);
        let is_given_out =
            self.outlasts_kernels.load(Relaxed) || state.outlasts_kernels.load(Relaxed);
        let work = (is_given_out && !self.is_freed_now).then(keep).flatten();
        lock(&self.heap).give_back(&self.suballocation, work);
    }
}

/// A small buffer from a [`Pool`](super::Pool). Offsets count from the piece's start.
///
/// Dropping it frees it, once its leases have gone too. If its address was given out, its range is
/// reused only after the work that is then queued on the GPU, [as with a buffer](Buffer#dropping).
/// [`free_now`](Self::free_now) frees it at once. Damaged guards that a drop finds are counted in
/// [`Usage::overruns`](super::Usage::overruns), and reported by [`Gpu::close`](crate::Gpu::close).
#[derive(derive_more::Debug)]
#[debug("Piece({} bytes at {:#x})", self.len(), self.buffer().address() + self.offset())]
pub struct Piece {
    state: ProcessLocal<Arc<PieceState>>,
}

impl Piece {
    pub(super) fn new(heap: &Arc<Mutex<Heap>>, len: u64, guarded: bool) -> Result<Self, Error> {
        let take = || lock(heap).take(len, if guarded { GUARD as u64 } else { 0 });
        let lacks_room =
            |taken: &_| matches!(taken, Err(Error::Full { .. })) && lock(heap).has_retired();
        let mut suballocation = take();
        if lacks_room(&suballocation) {
            let handle = lock(heap).gpu.handle.clone();
            suballocation =
                handle
                    .gpu
                    .pending_frees
                    .retry(handle.settings.timeout, take, lacks_room);
        }

        let mut state = PieceState {
            suballocation: suballocation?,
            len,
            guarded: false,
            outlasts_kernels: false.into(),
            is_freed_now: false,
            heap: heap.clone(),
        };
        state
            .prepare(guarded)
            .map_err(|cause| state.failed(cause))?;
        Ok(Self {
            state: ProcessLocal::new(Arc::new(state)),
        })
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        self.state.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device address of its first byte, for kernels and CUDA calls.
    pub fn device_ptr(&self) -> u64 {
        self.state.outlasts_kernels.store(true, Relaxed);
        self.buffer().address() + self.offset()
    }

    /// The buffer that it shares with other pieces, for [`Buffer::flush`], [`Buffer::wait_for`]
    /// and [`Buffer::register`]. The piece starts at [`offset`](Self::offset) in it.
    pub fn buffer(&self) -> &Buffer {
        &self.state.suballocation.buffer
    }

    /// Where it starts in its [`buffer`](Self::buffer).
    pub fn offset(&self) -> u64 {
        self.state.suballocation.offset
    }

    /// Copies `bytes` to the GPU.
    ///
    /// # Errors
    ///
    /// As for [`Buffer::write_at`], within the piece.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let span = range::locate("write", &self.state.span(), offset, bytes.len() as u64)?;
        self.buffer().write_at(span.start, bytes)
    }

    /// Fills `out` from the GPU.
    ///
    /// # Errors
    ///
    /// As for [`Buffer::read_at`], within the piece.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let span = range::locate("read", &self.state.span(), offset, out.len() as u64)?;
        self.buffer().read_at(span.start, out)
    }

    /// Keeps a range resident until the lease is dropped. Pieces in one GPU page share a slot.
    ///
    /// # Errors
    ///
    /// As for [`Buffer::lease`], within the piece.
    pub fn lease(&self, range: impl RangeBounds<u64>) -> Result<PieceLease> {
        let lease = self
            .buffer()
            .lease(range::resolve("lease", &self.state.span(), range)?)?;
        Ok(PieceLease {
            lease,
            _piece: self.state.clone(),
        })
    }

    /// Checks the guards, if it has any. It sees what a read would: wait for your kernels first.
    ///
    /// # Errors
    ///
    /// [`Error::Overrun`], or the guards cannot be read.
    pub fn check(&self) -> Result<(), Error> {
        self.state.get().map_err(Error::without_usage)?.check()
    }

    /// Frees it as a drop does, and reports what a drop can only log.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check); the piece is freed all the same. If leases of it live, the
    /// cause is [`InUse`](crate::Error::InUse), and it is checked and freed with the last of them.
    pub fn free(self) -> Result<(), Error> {
        self.into_state()?.check_last()
    }

    /// [`free`](Self::free) that lets its range be reused at once. No kernel that is queued or
    /// running may use it.
    ///
    /// # Errors
    ///
    /// As for `free`.
    pub fn free_now(self) -> Result<(), Error> {
        let mut state = self.into_state()?;
        state.is_freed_now = true;
        state.check_last()
    }

    fn into_state(self) -> Result<PieceState, Error> {
        let state = Arc::try_unwrap(self.state.into_inner().map_err(Error::without_usage)?);
        let in_use = |state: Arc<PieceState>| {
            let count = Arc::strong_count(&state) - 1;
            state.failed(crate::Error::InUse {
                operation: "free the piece",
                count,
                users: "leases",
            })
        };
        state.map_err(in_use)
    }
}

/// A [`Lease`] that also keeps its [`Piece`] from being handed out again. Its
/// [`offset`](Lease::offset) counts from the start of [`Piece::buffer`].
#[derive(derive_more::Debug, Deref)]
#[debug("{lease:?}")]
pub struct PieceLease {
    #[deref]
    lease: Lease,
    _piece: ProcessLocal<Arc<PieceState>>,
}

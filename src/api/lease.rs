//! Ranges that stay resident for the CPU.

use std::{
    fmt,
    iter::FusedIterator,
    ops::{Range, RangeBounds},
    sync::Arc,
    time::Duration,
};

use crate::{
    copy::{VolatileSlice, full_fence, store_fence},
    error::{Error, Result},
    process::{ForkGeneration, ProcessLocal},
    range,
    transfer::{BufferState, HostData, mapped},
    window::{Claim, Region},
};

/// Fields drop in order, so the slots are released while the buffer lives.
struct Held {
    claims: Vec<Claim>,
    span: Range<u64>,
    state: Arc<BufferState>,
}

impl Held {
    /// The mapped pieces of a checked range of the lease.
    #[inline]
    fn pieces(&self, span: Range<u64>) -> impl Iterator<Item = VolatileSlice<'_>> {
        let first = self.claims.partition_point(|claim| claim.place().range.end <= span.start);
        self.claims[first..]
            .iter()
            .map(move |claim| mapped::claimed(claim, &span))
            .take_while(|piece| piece.len() > 0)
    }

    #[inline]
    fn copy(&self, offset: u64, mut data: HostData) -> Result<()> {
        let span = range::locate(data.verb(), &self.span, offset, data.len())?;
        self.pieces(span).for_each(|piece| data.take(piece.len() as u64).copy(piece));
        Ok(())
    }

    #[inline]
    fn word(&self, operation: &'static str, offset: u64, width: u64) -> Result<VolatileSlice<'_>> {
        let span = range::locate(operation, &self.span, offset, width)?;
        let address = span.start;
        self.pieces(span).next().filter(|_| address % width == 0).ok_or(Error::Misaligned {
            offset,
            address,
            width,
        })
    }
}

/// Keeps a range of a buffer mapped, and the buffer alive, until it is dropped.
///
/// Using it takes no lock and no CUDA call, from any thread. Offsets count from the lease's start.
/// Every store is fenced before its call returns.
///
/// # Errors
///
/// Each access fails if it is out of bounds, or is made in a forked child. A word's device address
/// must be a multiple of its size.
pub struct Lease {
    held: ProcessLocal<Held>,
}

impl Lease {
    pub(super) fn new(
        state: &Arc<BufferState>,
        range: impl RangeBounds<u64>,
        timeout: Duration,
    ) -> Result<Self> {
        let span = range::resolve("lease", &state.range, range)?;
        let region = &state.cpu()?.region;
        state.prepare(&span)?;
        let claims = state
            .gpu()
            .window
            .lease(region, &span, timeout)
            .map_err(|error| state.gpu().with_stats(error))?;
        Ok(Self::holding(state, claims, span))
    }

    fn holding(state: &Arc<BufferState>, claims: Vec<Claim>, span: Range<u64>) -> Self {
        state.note_change();
        Self { held: ProcessLocal::new(Held { claims, span, state: state.clone() }) }
    }

    /// Where it starts in its buffer.
    pub fn offset(&self) -> u64 {
        self.held.span.start - self.held.state.range.start
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        range::len(&self.held.span)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies `bytes` to the GPU, on this thread. See [the errors](Self#errors).
    #[inline]
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.held.get()?.copy(offset, HostData::Write(bytes))
    }

    /// Fills `out` from the GPU, on this thread. Past a few KiB,
    /// [`Buffer::read_at`](crate::Buffer::read_at) is faster. See [the errors](Self#errors).
    #[inline]
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.held.get()?.copy(offset, HostData::Read(out))
    }

    #[inline]
    fn load(&self, offset: u64, width: u64) -> Result<u64> {
        let word = self.held.get()?.word("load", offset, width)?;
        full_fence();
        Ok(word.load(width as usize))
    }

    #[inline]
    fn store(&self, offset: u64, width: u64, value: u64, after_flush: bool) -> Result<()> {
        let word = self.held.get()?.word("store", offset, width)?;
        if after_flush {
            word.flush();
        }
        word.store(width as usize, value);
        store_fence();
        Ok(())
    }

    /// One 32-bit load. See [the errors](Self#errors).
    #[inline]
    pub fn load_u32(&self, offset: u64) -> Result<u32> {
        self.load(offset, 4).map(|value| value as u32)
    }

    /// One 64-bit load. See [the errors](Self#errors).
    #[inline]
    pub fn load_u64(&self, offset: u64) -> Result<u64> {
        self.load(offset, 8)
    }

    /// One 32-bit store. See [the errors](Self#errors).
    #[inline]
    pub fn store_u32(&self, offset: u64, value: u32) -> Result<()> {
        self.store(offset, 4, value.into(), false)
    }

    /// One 64-bit store. See [the errors](Self#errors).
    #[inline]
    pub fn store_u64(&self, offset: u64, value: u64) -> Result<()> {
        self.store(offset, 8, value, false)
    }

    /// [Flushes](Self::flush), then makes one 32-bit store. A kernel that sees the flag sees every
    /// write that had returned. See [the errors](Self#errors).
    #[inline]
    pub fn publish_u32(&self, offset: u64, value: u32) -> Result<()> {
        self.store(offset, 4, value.into(), true)
    }

    /// [`publish_u32`](Self::publish_u32) for a 64-bit flag.
    #[inline]
    pub fn publish_u64(&self, offset: u64, value: u64) -> Result<()> {
        self.store(offset, 8, value, true)
    }

    /// Returns once every finished write to this GPU, through any buffer or lease, is visible to
    /// running kernels and NICs. It also fences this thread's stores through [`View::as_mut_ptr`].
    /// See [the errors](Self#errors).
    #[inline]
    pub fn flush(&self) -> Result<()> {
        let held = self.held.get()?;
        match held.pieces(held.span.clone()).next() {
            Some(piece) => piece.flush(),
            None => held.state.flush()?,
        }
        Ok(())
    }

    /// The lease in pieces that are each contiguous in host memory, in order; none in a forked
    /// child. A lease within one GPU page is one piece, and so is each from
    /// [`Buffer::leases`](crate::Buffer::leases).
    ///
    /// A view cannot outlive its lease:
    ///
    /// ```compile_fail,E0505
    /// # fn demo(buffer: &gdr_window::Buffer) -> gdr_window::Result<()> {
    /// let lease = buffer.lease(0..64)?;
    /// let view = lease.views().next().unwrap();
    /// drop(lease);
    /// view.write_at(0, b"too late")
    /// # }
    /// ```
    pub fn views(&self) -> impl Iterator<Item = View<'_>> {
        let generation = ForkGeneration::current();
        self.held
            .get()
            .into_iter()
            .flat_map(|held| held.pieces(held.span.clone()))
            .map(move |span| View { span, generation })
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("offset", &self.offset()).field("len", &self.len()).finish()
    }
}

/// A piece of a [`Lease`] that is contiguous in host memory. The GPU may change it at any time,
/// so it is no slice: bytes are copied in and out.
#[derive(Clone, Copy)]
pub struct View<'a> {
    span: VolatileSlice<'a>,
    generation: ForkGeneration,
}

impl View<'_> {
    /// Its length in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.span.len() as u64
    }

    /// Its address, for code that makes its own stores, such as `pread`. The memory is
    /// write-combined: make no reference to it, keep accesses aligned, and call [`Lease::flush`] on
    /// the thread that wrote. A NIC cannot use this address; see [`nic`](crate::nic).
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.span.as_ptr()
    }

    fn copy(&self, offset: u64, data: HostData) -> Result<()> {
        self.generation.check()?;
        range::locate(data.verb(), &(0..self.len()), offset, data.len())?;
        data.copy(self.span.skip(offset as usize));
        Ok(())
    }

    /// As [`Lease::write_at`], from the view's start.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.copy(offset, HostData::Write(bytes))
    }

    /// As [`Lease::read_at`], from the view's start.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.copy(offset, HostData::Read(out))
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A walk over a range, slot by slot, that ends at its first error.
#[derive(Debug)]
pub(super) struct Walk {
    span: Range<u64>,
    at: u64,
    error: Option<Error>,
}

impl Walk {
    pub(super) fn new(span: Result<Range<u64>>) -> Self {
        match span {
            Ok(span) => Self { at: span.start, span, error: None },
            Err(error) => Self { span: 0..0, at: 0, error: Some(error) },
        }
    }

    /// Leases the next slot. `open` gives the buffer and its region, or why they cannot be used.
    /// Without `wait`, a lack of room does not end the walk.
    pub(super) fn step<'a>(
        &mut self,
        wait: bool,
        open: impl FnOnce() -> Result<(&'a BufferState, &'a Arc<Region>)>,
    ) -> Option<Result<(Claim, Range<u64>)>> {
        if self.at == self.span.end {
            return self.error.take().map(Err);
        }
        let rest = self.at..self.span.end;
        let piece = open().and_then(|(state, region)| {
            state.check_live(&(rest.start..rest.start + 1))?;
            let timeout = if wait { state.handle.settings.timeout } else { Duration::ZERO };
            let claim = state.gpu().window.lease_next(region, rest.start, &self.span, timeout);
            let claim = claim.map_err(|error| state.gpu().with_stats(error))?;
            let piece = range::intersect(&rest, &claim.place().range);
            state.prepare(&piece).map(|()| (claim, piece))
        });
        self.at = match &piece {
            Ok((_, piece)) => piece.end,
            Err(Error::Leased { .. } | Error::BarFull { .. }) if !wait => rest.start,
            Err(_) => rest.end,
        };
        Some(piece)
    }
}

/// The pieces of a range, each leased in turn. From [`Buffer::leases`](crate::Buffer::leases).
#[must_use = "nothing is leased until the iterator is used"]
pub struct Leases<'a> {
    state: &'a ProcessLocal<Arc<BufferState>>,
    walk: Walk,
}

impl<'a> Leases<'a> {
    pub(super) fn new(state: &'a ProcessLocal<Arc<BufferState>>, range: impl RangeBounds<u64>) -> Self {
        Self { state, walk: Walk::new(range::resolve("lease", &state.range, range)) }
    }
}

impl Iterator for Leases<'_> {
    type Item = Result<Lease>;

    fn next(&mut self) -> Option<Self::Item> {
        let piece = self.walk.step(true, || Ok((self.state.get()?, &self.state.cpu()?.region)))?;
        Some(piece.map(|(claim, span)| Lease::holding(self.state, vec![claim], span)))
    }
}

impl FusedIterator for Leases<'_> {}

impl fmt::Debug for Leases<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.walk.fmt(f)
    }
}

//! Ranges that stay resident for the CPU.

pub(crate) mod core;
mod wait;

use std::{
    iter::FusedIterator,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use derive_more::Deref;

use self::core::{Leasable, LeaseCore, LeaseIter, Request};
pub use self::wait::Awaited;
use crate::{
    copy::{HostData, VolatileSlice, full_fence, store_fence},
    error::{Error, Result},
    process::{ForkGeneration, ProcessLocal},
    range, route,
    state::BufferState,
};

/// Keeps a range of a buffer mapped, and the buffer alive, until it is dropped.
///
/// An access takes no lock and no CUDA call, from any thread. Offsets count from the lease's start.
/// Every store is fenced before its call returns.
///
/// # Errors
///
/// Each access fails if it is out of bounds, or is made in a forked child. A word's device address
/// must be a multiple of its size.
#[derive(derive_more::Debug)]
#[debug("Lease({} bytes at offset {})", self.len(), self.offset())]
pub struct Lease {
    core: ProcessLocal<LeaseCore<BufferState>>,
}

impl Lease {
    pub(super) fn new(core: LeaseCore<BufferState>) -> Self {
        Self {
            core: ProcessLocal::new(core),
        }
    }

    /// Where it starts in its buffer.
    pub fn offset(&self) -> u64 {
        self.core.offset()
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        range::len(&self.core.span)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns its device addresses.
    #[cfg(feature = "rdma")]
    pub(crate) fn addresses(&self) -> &std::ops::Range<u64> {
        &self.core.span
    }

    /// Checks that the adopted memory under the lease is still what was adopted, by one CUDA call
    /// of about 50 ns. This is for memory whose owner may replace it behind your back, as a
    /// framework can.
    ///
    /// # Errors
    ///
    /// [`Error::Freed`]; or this is a forked child.
    #[inline]
    pub fn check_memory(&self) -> Result<()> {
        let core = self.core.get()?;
        core.parent.check_live_or_release(&core.span)
    }

    /// Copies `bytes` to the GPU, on this thread. See [the errors](Self#errors).
    #[inline]
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.core.get()?.copy(offset, HostData::Write(bytes))
    }

    /// Fills `out` from the GPU, on this thread. Past a few KiB,
    /// [`Buffer::read_at`](crate::Buffer::read_at) is faster. See [the errors](Self#errors).
    #[inline]
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.core.get()?.copy(offset, HostData::Read(out))
    }

    #[inline]
    fn load(&self, offset: u64, width: u64) -> Result<u64> {
        let word = self.core.get()?.word("load", offset, width)?;
        full_fence();
        Ok(word.load(width as usize))
    }

    #[inline]
    fn store(&self, offset: u64, width: u64, value: u64, after_flush: bool) -> Result<()> {
        let word = self.core.get()?.word("store", offset, width)?;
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

    /// Waits until the 32-bit word at `offset` equals `value`, as set by a kernel. Later reads see
    /// what that kernel wrote before a system-scope fence and the flag.
    ///
    /// For its first 60 ms the wait keeps a core busy, and answers within microseconds. After that
    /// it sleeps between polls, for a hundredth of the time waited so far and at most 10 ms. The
    /// flag must keep its value until it has been seen; for a counter, use
    /// [`wait_at_least_u32`](Self::wait_at_least_u32).
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], with the last value read. [`Error::ContextFailed`], once CUDA has found
    /// that a kernel has crashed in the GPU's primary context. Or those [of any
    /// access](Self#errors).
    pub fn wait_u32(&self, offset: u64, value: u32, timeout: Duration) -> Result<()> {
        self.wait_since(offset, Awaited::U32(value), Instant::now(), timeout)
            .map(drop)
    }

    /// [`wait_u32`](Self::wait_u32) for a 64-bit flag.
    pub fn wait_u64(&self, offset: u64, value: u64, timeout: Duration) -> Result<()> {
        self.wait_since(offset, Awaited::U64(value), Instant::now(), timeout)
            .map(drop)
    }

    /// Waits as [`wait_u32`](Self::wait_u32) does, until a 32-bit counter has reached or passed
    /// `value`. Returns the counter.
    ///
    /// The counter may wrap around. It has reached `value` if it is less than 2^31 ahead of it,
    /// modulo 2^32.
    pub fn wait_at_least_u32(&self, offset: u64, value: u32, timeout: Duration) -> Result<u32> {
        self.wait_since(offset, Awaited::AtLeastU32(value), Instant::now(), timeout)
            .map(|found| found as u32)
    }

    /// [`wait_at_least_u32`](Self::wait_at_least_u32) for a 64-bit counter, which may be less than
    /// 2^63 ahead.
    pub fn wait_at_least_u64(&self, offset: u64, value: u64, timeout: Duration) -> Result<u64> {
        self.wait_since(offset, Awaited::AtLeastU64(value), Instant::now(), timeout)
    }

    /// Goes on with a wait that began at `started`, from which `timeout` counts too. Returns the
    /// word.
    ///
    /// This is for a caller that waits in steps, to look for Ctrl-C between them. If each step were
    /// a new wait, it would keep a core busy all the time. See [`wait_u32`](Self::wait_u32) for the
    /// pauses and the errors.
    pub fn wait_since(
        &self,
        offset: u64,
        awaited: Awaited,
        started: Instant,
        timeout: Duration,
    ) -> Result<u64> {
        let context = &self.core.get()?.parent.gpu().context_watch;
        wait::poll(
            |width| self.load(offset, width),
            context,
            offset,
            awaited,
            started,
            timeout,
        )
    }

    /// Returns once every finished write to this GPU, through any buffer or lease, is visible to
    /// running kernels and NICs. It also fences this thread's stores through [`View::as_mut_ptr`].
    /// See [the errors](Self#errors).
    #[inline]
    pub fn flush(&self) -> Result<()> {
        let core = self.core.get()?;
        match core.parts(core.span.clone()).next() {
            Some(piece) => piece.flush(),
            None => route::flush(&core.parent)?,
        }
        Ok(())
    }

    /// The lease in pieces that are each contiguous in host memory, in order; none in a forked
    /// child. A lease within one GPU page is one piece, and so is a [`ContiguousLease`] and each
    /// lease from [`Buffer::leases`](crate::Buffer::leases).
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
        self.core
            .get()
            .into_iter()
            .flat_map(|core| core.parts(core.span.clone()))
            .map(move |memory| View { memory, generation })
    }
}

/// A [`Lease`] that is contiguous in host memory. From
/// [`Buffer::lease_contiguous`](crate::Buffer::lease_contiguous).
#[derive(Debug, Deref)]
pub struct ContiguousLease(pub(super) Lease);

impl ContiguousLease {
    /// The address of its first byte, from which all its bytes follow. The rules of
    /// [`View::as_mut_ptr`] apply. It is null if the lease is empty, and in a forked child.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.views()
            .next()
            .map_or(std::ptr::null_mut(), |view| view.as_mut_ptr())
    }
}

impl From<ContiguousLease> for Lease {
    fn from(lease: ContiguousLease) -> Self {
        lease.0
    }
}

/// A piece of a [`Lease`] that is contiguous in host memory. The GPU may change it at any time,
/// so it is no slice: bytes are copied in and out.
#[derive(Clone, Copy, derive_more::Debug)]
#[debug("View({} bytes)", self.len())]
pub struct View<'a> {
    memory: VolatileSlice<'a>,
    generation: ForkGeneration,
}

impl View<'_> {
    /// Its length in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.memory.len() as u64
    }

    /// Its address, for code that makes its own stores, such as `pread`. The memory is
    /// write-combined: make no reference to it, keep accesses aligned, and call [`Lease::flush`] on
    /// the thread that wrote. A NIC cannot use this address; see [`nic`](crate::nic).
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    fn copy(&self, offset: u64, data: HostData) -> Result<()> {
        self.generation.check()?;
        range::locate(data.verb(), &(0..self.len()), offset, data.len())?;
        data.copy(self.memory.skip(offset as usize));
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

/// The pieces of a range, each leased in turn. From [`Buffer::leases`](crate::Buffer::leases).
#[derive(Debug)]
#[must_use = "nothing is leased until the iterator is used"]
pub struct Leases<'a>(pub(super) LeaseIter<'a, BufferState>);

impl Leases<'_> {
    /// Makes it keep its buffer alive in place of borrowing it.
    pub fn into_owned(self) -> Leases<'static> {
        Leases(self.0.into_owned())
    }
}

impl Iterator for Leases<'_> {
    type Item = Result<Lease>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next(true)?.map(Lease::new))
    }
}

impl FusedIterator for Leases<'_> {}

type PollFn<L> = Box<dyn FnMut(&Waker) -> Poll<Result<L>> + Send + Sync>;

/// A lease that is waited for without blocking. It is a [`Future`] that needs no particular
/// runtime.
///
/// It joins the same fair queue as the blocking calls when it is first polled, and fails as they
/// do, with [`Error::Leased`] once the [timeout](crate::GpuBuilder::timeout) has passed since its
/// creation. Dropping it cancels it. It keeps its buffer alive until then, or until it is ready.
///
/// A poll never waits for another lease, a swap or BAR1 space. It may unmap and map slots, which
/// takes tens of microseconds with the `driver` back end and as long as your registrar takes for a
/// NIC. Wakers are called on a thread that the library starts for a GPU's first request.
///
/// ```
/// # async fn demo(buffer: &gdr_window::Buffer) -> gdr_window::Result<()> {
/// let lease = buffer.request_lease(0..4096).await?;
/// lease.publish_u32(0, 1)
/// # }
/// ```
///
/// For an event loop of your own, make a [`Waker`] that writes to an eventfd or a pipe, and poll
/// again when that can be read.
#[derive(derive_more::Debug)]
#[must_use = "nothing is leased until the request is polled"]
#[debug("LeaseRequest(pending: {})", poll.is_some())]
pub struct LeaseRequest<L> {
    /// `None` once it has been ready.
    poll: ProcessLocal<Option<PollFn<L>>>,
}

impl<L: 'static> LeaseRequest<L> {
    pub(crate) fn new<P: Leasable>(
        request: Result<Request<P>>,
        wrap: fn(LeaseCore<P>) -> L,
    ) -> Self {
        let mut request = request.map_err(Some);
        let poll = move |waker: &Waker| match &mut request {
            Ok(request) => request.poll(waker).map_ok(wrap),
            Err(error) => Poll::Ready(Err(error.take().unwrap_or_else(finished))),
        };
        Self {
            poll: ProcessLocal::new(Some(Box::new(poll))),
        }
    }
}

fn finished() -> Error {
    Error::invalid(
        "lease request",
        "it has given its result already; make a new request",
    )
}

impl<L> Future for LeaseRequest<L> {
    type Output = Result<L>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<L>> {
        self.poll.get()?;
        let lease = ready!(self.poll.as_mut().ok_or_else(finished)?(context.waker()));
        *self.poll = None;
        Poll::Ready(lease)
    }
}

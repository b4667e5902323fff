//! NIC registrations that slide, under the same budget as CPU mappings.
//!
//! Implement [`Registrar`] over your protection domain (verbs, UCX, libfabric), open a range of a
//! buffer to it with [`Buffer::register`](crate::Buffer::register), and post work with the address
//! and keys of each [`NicLease`]. For 64-bit keys, or to reach your own `fid_mr` or `ucp_mem_h`
//! from a lease, see [`Registration::with_handle`].
//!
//! ```
//! use std::{io, sync::Arc};
//! use gdr_window::{Gpu, nic::{Piece, Registrar, Registration}, sim::Sim};
//!
//! struct Nic;
//!
//! impl Registrar for Nic {
//!     fn register(&self, piece: &Piece) -> io::Result<Registration> {
//!         // Call ibv_reg_dmabuf_mr or ibv_reg_mr here. Dropping the guard must deregister.
//!         let (lkey, rkey, guard) = (1, 2, ());
//!         Ok(Registration::new(piece.address(), lkey, rkey, guard))
//!     }
//! }
//!
//! let gpu = Gpu::builder().sim(&Sim::new()?).open()?;
//! let buffer = gpu.alloc(1 << 30)?;
//! for lease in buffer.register(.., Arc::new(Nic))?.leases(..) {
//!     let lease = lease?;
//!     // Post `lease.address()`, `lease.len()` and `lease.lkey()`, and keep the lease until the
//!     // work has completed.
//! }
//! # Ok::<(), gdr_window::Error>(())
//! ```
//!
//! # Safety of posted work
//!
//! Posting work is `unsafe` in every verbs crate, and this is its contract here: **keep a lease
//! until all work that uses its address has completed, or its queue pair has been stopped.** That
//! includes a peer's reads and writes with its rkey. Once it is dropped, the registration can be
//! deregistered at any moment, and its BAR1 space and keys can come to mean other memory.
//!
//! A CPU [`Lease`](crate::Lease) has no keys, and a NIC cannot use its address:
//!
//! ```compile_fail,E0308
//! fn post(lease: &gdr_window::nic::NicLease) {}
//! # fn demo(buffer: &gdr_window::Buffer) -> gdr_window::Result<()> {
//! post(&buffer.lease(0..64)?);
//! # Ok(()) }
//! ```

mod registrar;

use std::{
    iter::FusedIterator,
    ops::{Range, RangeBounds},
    sync::Arc,
    time::Duration,
};

#[cfg(feature = "rdma")]
pub(crate) use self::registrar::EIO_REMEDY;
use self::registrar::{NicSource, catch_panic};
pub use self::registrar::{Piece, Registrar, Registration};
use super::lease::{
    LeaseRequest,
    core::{Leasable, LeaseCore, LeaseIter, Parent, Request},
};
use crate::{
    backend::Nic,
    copy::HostData,
    error::{Error, Result},
    process::{ProcessLocal, report},
    range, route,
    state::{BufferState, Route},
    window::{Layout, Region, Shape},
};

/// What all handles and leases of one [`NicRange`] share.
struct RangeState {
    region: Region<Nic>,
    source: Arc<NicSource>,
    span: Range<u64>,
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    registrar: Arc<dyn Registrar>,
    buffer: Arc<BufferState>,
}

impl Leasable for RangeState {
    type Kind = Nic;

    fn buffer(&self) -> &BufferState {
        &self.buffer
    }

    fn span(&self) -> &Range<u64> {
        &self.span
    }

    fn region(&self, _: Duration) -> Result<&Region<Nic>> {
        Ok(&self.region)
    }

    /// The NIC must see the CPU's earlier writes.
    fn on_lease(&self, span: &Range<u64>) -> Result<()> {
        route::read_back(&self.buffer, span)
    }
}

impl Drop for RangeState {
    fn drop(&mut self) {
        self.buffer.gpu().window.remove_region(&self.region);
    }
}

/// A range of a buffer that is open to one [`Registrar`]. Offsets count from the range's start.
///
/// It keeps the buffer alive, and clones are handles to the same range. Once they and their leases
/// are dropped, nothing of it is registered.
#[derive(Clone, derive_more::Debug)]
#[debug("NicRange({} bytes)", self.len())]
pub struct NicRange {
    state: Parent<RangeState>,
}

impl NicRange {
    pub(super) fn new(
        buffer: Arc<BufferState>,
        range: impl RangeBounds<u64>,
        registrar: Arc<dyn Registrar>,
    ) -> Result<Self> {
        let span = range::resolve("register", &buffer.range, range)?;
        buffer.check_live(&span)?;
        let layout = Layout {
            range: span.clone(),
            allocation_boundaries: buffer.memory.allocation_boundaries(),
            cuts: Vec::new(),
            cached: catch_panic("the registrar", || registrar.is_cacheable())?,
        };
        let source = Arc::new(NicSource::new(
            buffer.gpu(),
            span.clone(),
            registrar.clone(),
        )?);
        let region = buffer.gpu().window.add_region(layout, source.clone());
        buffer.watch_for_frees(&region, None);
        let state = RangeState {
            region,
            source,
            span,
            registrar,
            buffer,
        };
        Ok(Self {
            state: ProcessLocal::new(Arc::new(state)),
        })
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        range::len(&self.state.span)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is open to this very registrar.
    #[cfg(feature = "rdma")]
    pub(crate) fn is_open_to(&self, registrar: &dyn Registrar) -> bool {
        std::ptr::addr_eq(&*self.state.registrar, registrar)
    }

    /// Returns its buffer, and its offsets in that.
    #[cfg(feature = "rdma")]
    pub(crate) fn buffer_range(&self) -> Result<(super::buffer::Buffer, Range<u64>)> {
        let RangeState { buffer, span, .. } = &**self.state.get()?;
        let offsets = span.start - buffer.range.start..span.end - buffer.range.start;
        let state = ProcessLocal::new(buffer.clone());
        Ok((super::buffer::Buffer { state }, offsets))
    }

    /// Returns the offsets from `offset` to the end of its page, or of the range.
    #[cfg(feature = "rdma")]
    pub(crate) fn rest_of_page(&self, offset: u64) -> Range<u64> {
        let page = self.state.buffer.gpu().window.page();
        let page_end = offset + page - (self.state.span.start + offset) % page;
        offset..page_end.min(self.len())
    }

    /// Returns the device addresses of a lease.
    fn resolve(&self, range: impl RangeBounds<u64>) -> Result<Range<u64>> {
        let span = range::resolve("lease", &self.state.get()?.span, range)?;
        if span.is_empty() {
            Err(Error::invalid(
                "range",
                "a NIC lease needs at least one byte",
            ))
        } else {
            Ok(span)
        }
    }

    fn take_lease(&self, range: impl RangeBounds<u64>, timeout: Duration) -> Result<NicLease> {
        LeaseCore::take(
            &self.state,
            self.resolve(range)?,
            Shape::Contiguous,
            timeout,
        )
        .map(NicLease::new)
    }

    /// Keeps a range registered, as one piece, until the lease is dropped. If other leases leave no
    /// room, it waits its turn for up to the [timeout](crate::GpuBuilder::timeout).
    ///
    /// A lease that partly overlaps a live one is registered anew, together with the rest of the
    /// slots that it overlaps, and both count against the budget.
    ///
    /// # Errors
    ///
    /// The range is empty, out of bounds, longer than
    /// [`Gpu::max_lease_len`](crate::Gpu::max_lease_len) or spans two allocations; the registrar
    /// fails; or the wait ran out.
    pub fn lease(&self, range: impl RangeBounds<u64>) -> Result<NicLease> {
        self.take_lease(range, self.state.timeout())
    }

    /// [`lease`](Self::lease) that waits neither for other leases nor for BAR1.
    ///
    /// # Errors
    ///
    /// As for `lease`.
    pub fn try_lease(&self, range: impl RangeBounds<u64>) -> Result<NicLease> {
        self.take_lease(range, Duration::ZERO)
    }

    /// [`lease`](Self::lease) as a future, for async code and event loops.
    pub fn request_lease(&self, range: impl RangeBounds<u64>) -> LeaseRequest<NicLease> {
        let request = self
            .resolve(range)
            .and_then(|span| Request::new(&self.state, span, Shape::Contiguous));
        LeaseRequest::new(request, NicLease::new)
    }

    /// Leases a range of any length piece by piece, registering the next pieces in the background.
    /// A piece is about an eighth of the budget, at most 32 MiB where the buffers do not all fit.
    ///
    /// An error is the last item.
    pub fn leases(&self, range: impl RangeBounds<u64>) -> NicLeases<'_> {
        NicLeases(LeaseIter::new(&self.state, range))
    }

    /// Makes a NIC's completed writes visible to kernels. A completion alone does not.
    ///
    /// CUDA's own flush does not cover the [PCIe mapping](Piece::dma_buf_over_pcie). So once a
    /// piece of this range has been exported that way, this also reads a scratch page over PCIe,
    /// which needs gdrcopy 2.5 or later. Without that it fails, and the only way to flush is to
    /// have the NIC read a byte of the range, and to wait for that completion too.
    ///
    /// # Errors
    ///
    /// CUDA fails; adopted memory has been freed; or the scratch page cannot be mapped.
    #[doc(alias = "cuFlushGPUDirectRDMAWrites")]
    pub fn flush(&self) -> Result<()> {
        let RangeState {
            buffer,
            span,
            source,
            ..
        } = &**self.state.get()?;
        buffer.check_live(span)?;
        if source.uses_pcie_mapping() {
            route::read_over_pcie(buffer)?;
        }
        if !buffer.gpu().device.flush_peer_writes()? && !span.is_empty() {
            // CUDA orders peer writes by the default path before any work that is submitted after
            // them.
            route::copy(
                buffer,
                Route::Engine,
                span.start - buffer.range.start,
                HostData::Read(&mut [0]),
            )?;
        }
        Ok(())
    }
}

/// Keeps a range registered until it is dropped. Mind [the contract](self#safety-of-posted-work).
///
/// CPU writes made before it was taken are visible to the NIC. For later ones, call
/// [`Buffer::flush`](crate::Buffer::flush) before you post.
#[derive(derive_more::Debug)]
#[debug("NicLease({} bytes at offset {})", self.len(), self.offset())]
pub struct NicLease {
    core: ProcessLocal<LeaseCore<RangeState>>,
}

impl NicLease {
    /// What [`lkey`](Self::lkey) and [`rkey`](Self::rkey) give for a key that has more than 32
    /// bits. A registrar that has such keys must not use this value as a key.
    pub const NO_KEY: u32 = u32::MAX;

    fn new(core: LeaseCore<RangeState>) -> Self {
        Self {
            core: ProcessLocal::new(core),
        }
    }

    /// Where it starts in its [`NicRange`].
    pub fn offset(&self) -> u64 {
        self.core.offset()
    }

    /// Its length in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        range::len(&self.core.span)
    }

    /// Returns the address to use in `ibv_sge.addr`, or as a peer's remote address.
    pub fn address(&self) -> u64 {
        // A NIC lease is never empty, and is always one slot.
        let slot = &self.core.slots.slots()[0];
        slot.info.translation.translate(self.core.span.start)
    }

    /// The key for local work requests, or [`NO_KEY`](Self::NO_KEY) if it has more than 32 bits.
    pub fn lkey(&self) -> u32 {
        self.try_lkey().unwrap_or_else(no_key)
    }

    /// The key for a peer. It opens the lease's whole slot, but nothing outside the [`NicRange`].
    ///
    /// It is [`NO_KEY`](Self::NO_KEY) if the key has more than 32 bits.
    pub fn rkey(&self) -> u32 {
        self.try_rkey().unwrap_or_else(no_key)
    }

    /// [`lkey`](Self::lkey) for code that takes any registrar, but can pass on only 32 bits.
    ///
    /// # Errors
    ///
    /// The key has more than 32 bits.
    pub fn try_lkey(&self) -> Result<u32> {
        narrow("lkey", self.lkey64())
    }

    /// [`rkey`](Self::rkey) for code that takes any registrar, but can pass on only 32 bits.
    ///
    /// # Errors
    ///
    /// The key has more than 32 bits.
    pub fn try_rkey(&self) -> Result<u32> {
        narrow("rkey", self.rkey64())
    }

    /// The whole key for local work requests.
    pub fn lkey64(&self) -> u64 {
        self.core.slots.keys().lkey
    }

    /// The whole key for a peer. It opens what [`rkey`](Self::rkey) does.
    #[doc(alias = "fi_mr_key")]
    pub fn rkey64(&self) -> u64 {
        self.core.slots.keys().rkey
    }

    /// Returns what the registrar gave to [`Registration::with_handle`], or `None` if that is not a
    /// `T` or the registrar used [`Registration::new`].
    ///
    /// All leases of one slot share the handle, so it may cover more bytes than this lease. The
    /// reference cannot outlive the lease:
    ///
    /// ```compile_fail,E0505
    /// # fn demo(lease: gdr_window::nic::NicLease) {
    /// let handle = lease.handle::<String>();
    /// drop(lease);
    /// println!("{handle:?}");
    /// # }
    /// ```
    #[doc(alias("fid_mr", "ucp_mem_h"))]
    pub fn handle<T: 'static>(&self) -> Option<&T> {
        self.core.slots.keys().handle.as_deref()?.downcast_ref()
    }
}

/// Refuses a key that does not fit, since its low half could be the key of other memory.
fn narrow(name: &'static str, key: u64) -> Result<u32> {
    u32::try_from(key).map_err(|_| {
        let bits = key.ilog2() + 1;
        let reason = format!(
            "the registrar's key has {bits} bits, and only 32 fit; ask the lease for its {name}64"
        );
        Error::invalid(name, reason)
    })
}

#[cold]
fn no_key(error: Error) -> u32 {
    let error = error.to_string();
    report(move || tracing::warn!(error, "fallback: NO_KEY stands for a key"));
    NicLease::NO_KEY
}

/// The pieces of a range, each leased in turn. From [`NicRange::leases`].
#[derive(Debug)]
#[must_use = "nothing is leased until the iterator is used"]
pub struct NicLeases<'a>(LeaseIter<'a, RangeState>);

impl NicLeases<'_> {
    /// Like `next`, but gives [`Error::Leased`] or [`Error::BarFull`] at once where `next` would
    /// wait, and can be called again after those. A sender with work in flight uses it to learn
    /// that it should reap a completion and drop that lease first.
    pub fn try_next(&mut self) -> Option<Result<NicLease>> {
        Some(self.0.next(false)?.map(NicLease::new))
    }

    /// Makes it keep its range alive in place of borrowing it.
    pub fn into_owned(self) -> NicLeases<'static> {
        NicLeases(self.0.into_owned())
    }
}

impl Iterator for NicLeases<'_> {
    type Item = Result<NicLease>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next(true)?.map(NicLease::new))
    }
}

impl FusedIterator for NicLeases<'_> {}

//! NIC registrations that slide, under the same budget as CPU mappings.
//!
//! Implement [`Registrar`] over your protection domain (verbs, UCX, libfabric), open a range of a
//! buffer to it with [`Buffer::register`], and post work with the address and keys of each
//! [`NicLease`].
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
//! undone at any moment, and its BAR1 space and keys can come to mean other memory.
//!
//! A CPU [`Lease`](crate::Lease) has no keys, and a NIC cannot use its address:
//!
//! ```compile_fail,E0308
//! fn post(lease: &gdr_window::nic::NicLease) {}
//! # fn demo(buffer: &gdr_window::Buffer) -> gdr_window::Result<()> {
//! post(&buffer.lease(0..64)?);
//! # Ok(()) }
//! ```

use std::{
    fmt, io,
    iter::FusedIterator,
    ops::{Range, RangeBounds},
    os::fd::OwnedFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use super::{buffer::Buffer, lease::Walk};
use crate::{
    backend::{MapError, Slot, Source, Translation},
    device::Device,
    error::{Error, Result},
    process::{ProcessLocal, TeardownErrors},
    range,
    transfer::{BufferState, HostData, Route, seams},
    window::{Claim, Kind, Layout, Region},
};

/// Registers pieces of GPU memory with a NIC.
///
/// It is called from any thread, the library's own included, and from several at once. Neither it
/// nor a guard's drop may call back into the GPU's buffers or leases. A panic in either becomes an
/// error.
pub trait Registrar: Send + Sync + 'static {
    /// Registers exactly the bytes of `piece`.
    ///
    /// # Errors
    ///
    /// Pass the system's error on. `ENOMEM` means that there is no room, so the window shrinks and
    /// tries again. So do `EFAULT` and `EINVAL`, if BAR1 is short or this range has been registered
    /// before. Any other error fails the lease.
    fn register(&self, piece: &Piece) -> io::Result<Registration>;

    /// Whether a registration may stay after its last lease, and be made ahead of its first. Say
    /// `false` if your transport keeps a registration cache of its own. The default is `true`.
    fn is_cacheable(&self) -> bool {
        true
    }
}

/// What a [`Registrar`] is asked to register: bytes within one allocation.
pub struct Piece<'a> {
    device: &'a dyn Device,
    span: Range<u64>,
    address: u64,
}

impl Piece<'_> {
    /// The pointer for `ibv_reg_mr`: a device address, which needs nvidia-peermem. On a simulated
    /// GPU it is a host address, which any NIC takes.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        range::len(&self.span)
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn is_simulated(&self) -> bool {
        self.device.info().simulated
    }

    /// Exports the piece's pages for `ibv_reg_dmabuf_mr`, and returns the descriptor with the
    /// piece's offset in it. The descriptor can be closed once it is registered.
    ///
    /// # Errors
    ///
    /// The GPU or its driver cannot export this memory.
    pub fn dma_buf(&self) -> io::Result<(OwnedFd, u64)> {
        let pages = range::cover(&self.span, rustix::param::page_size() as u64);
        Ok((self.device.export_dma_buf(&pages)?, self.span.start - pages.start))
    }
}

impl fmt::Debug for Piece<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Piece").field("address", &self.address).field("len", &self.len()).finish()
    }
}

/// A registered [`Piece`].
pub struct Registration {
    address: u64,
    keys: u64,
    _guard: Box<dyn Send>,
}

impl Registration {
    /// `address` is what work requests call the piece's first byte. Dropping `guard` must undo the
    /// registration.
    pub fn new(address: u64, lkey: u32, rkey: u32, guard: impl Send + 'static) -> Self {
        Self { address, keys: u64::from(rkey) << 32 | u64::from(lkey), _guard: Box::new(guard) }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("address", &self.address).finish_non_exhaustive()
    }
}

/// Runs the user's code, which may be on one of our threads, and keeps its panic in.
fn contain<T>(call: &'static str, callback: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(callback)).map_err(|_| Error::Call {
        call,
        cause: io::Error::other("it panicked"),
        remedy: "mend the registrar",
    })
}

struct NicSlot {
    translation: Translation,
    registration: Option<Registration>,
    /// On a simulated GPU, the pin and mapping that stand for the NIC's. It goes last.
    _backing: Option<Box<dyn Slot>>,
    teardown: Arc<TeardownErrors>,
}

impl Slot for NicSlot {
    fn translation(&self) -> Translation {
        self.translation
    }
}

impl Drop for NicSlot {
    fn drop(&mut self) {
        self.teardown.record(contain("dropping a registration's guard", || self.registration = None));
    }
}

struct NicSource {
    registrar: Arc<dyn Registrar>,
    device: Arc<dyn Device>,
    span: Range<u64>,
    simulated: Option<Arc<dyn Source>>,
    has_worked: AtomicBool,
}

impl NicSource {
    fn refusal(&self, cause: io::Error, len: u64) -> MapError {
        let full = match cause.raw_os_error() {
            // These are also what a NIC says when it cannot reach GPU memory at all.
            Some(libc::EFAULT | libc::EINVAL) => {
                self.has_worked.load(Relaxed) || self.device.bar1().is_some_and(|bar1| bar1.pinnable < len)
            }
            Some(libc::EMFILE | libc::ENFILE) => true,
            _ => cause.kind() == io::ErrorKind::OutOfMemory,
        };
        if full {
            return MapError::Full(format!("registering with the NIC gave {cause}"));
        }
        let remedy = "a NIC needs dma-buf support or nvidia-peermem to reach GPU memory: see `gdr-window doctor`, or stage through host memory";
        Error::Call { call: "registering with the NIC", cause, remedy }.into()
    }
}

impl Source for NicSource {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let span = range::intersect(&pages, &self.span);
        let backing = self.simulated.as_ref().map(|source| source.make(pages.clone())).transpose()?;
        let address = backing.as_ref().map_or(span.start, |slot| slot.translation().translate(span.start));
        let piece = Piece { device: &*self.device, span, address };
        // Its error is the user's too, with its own `Display` and `Drop`.
        let register =
            || self.registrar.register(&piece).map_err(|cause| self.refusal(cause, range::len(&pages)));
        let registration = contain("the registrar", register)??;
        self.has_worked.store(true, Relaxed);
        let translation = Translation {
            keys: registration.keys,
            ..Translation::new(piece.span.start, registration.address)
        };
        Ok(Box::new(NicSlot {
            translation,
            registration: Some(registration),
            _backing: backing,
            teardown: self.device.teardown().clone(),
        }))
    }
}

struct Opened {
    region: Arc<Region>,
    span: Range<u64>,
    state: Arc<BufferState>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.state.gpu().window.remove_region(&self.region);
        self.state.nic_users.fetch_sub(1, SeqCst);
    }
}

impl Buffer {
    /// Opens a range of the buffer to a NIC. Nothing is registered until it is leased, and no
    /// registration reaches a byte outside the range.
    ///
    /// Ranges that overlap are registered apart, and each counts against the budget.
    ///
    /// # Errors
    ///
    /// The range is out of bounds.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&self, range: impl RangeBounds<u64>, registrar: Arc<dyn Registrar>) -> Result<NicRange> {
        let state = self.state.get()?;
        let (span, gpu) = (range::resolve("register", &state.range, range)?, state.gpu());
        let cached = contain("the registrar", || registrar.is_cacheable())?;
        let simulated = if gpu.device.info().simulated { Some(state.cpu()?.source.clone()) } else { None };
        let source = NicSource {
            registrar,
            device: gpu.device.clone(),
            span: span.clone(),
            simulated,
            has_worked: false.into(),
        };
        let layout = Layout { kind: Kind::Nic, range: span.clone(), cuts: seams(&state.memory), cached };
        let region = gpu.window.add_region(layout, Arc::new(source));
        state.nic_users.fetch_add(1, SeqCst);
        state.note_change();
        Ok(NicRange { opened: ProcessLocal::new(Arc::new(Opened { region, span, state: state.clone() })) })
    }
}

/// A range of a buffer that is open to one [`Registrar`]. Offsets count from the range's start.
///
/// It keeps the buffer alive. Once it and its leases are dropped, nothing of it is registered.
pub struct NicRange {
    opened: ProcessLocal<Arc<Opened>>,
}

impl NicRange {
    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        range::len(&self.opened.span)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn lease_within(&self, range: impl RangeBounds<u64>, timeout: Duration) -> Result<NicLease> {
        let opened = self.opened.get()?;
        let (span, gpu) = (range::resolve("lease", &opened.span, range)?, opened.state.gpu());
        if span.is_empty() {
            return Err(Error::invalid("range", "a NIC lease needs at least one byte"));
        }
        opened.state.prepare(&span)?;
        let claim =
            gpu.window.lease_whole(&opened.region, &span, timeout).map_err(|error| gpu.with_stats(error))?;
        NicLease::new(opened, claim, span)
    }

    /// Keeps a range registered, as one piece, until the lease is dropped. If other leases are in
    /// the way, it waits up to the [timeout](crate::GpuBuilder::timeout).
    ///
    /// # Errors
    ///
    /// The range is empty, out of bounds, longer than
    /// [`Gpu::max_lease_len`](crate::Gpu::max_lease_len) or spans two allocations; the registrar
    /// fails; or the wait ran out.
    pub fn lease(&self, range: impl RangeBounds<u64>) -> Result<NicLease> {
        self.lease_within(range, self.opened.state.handle.settings.timeout)
    }

    /// [`lease`](Self::lease) that waits neither for other leases nor for BAR1.
    ///
    /// # Errors
    ///
    /// As for `lease`.
    pub fn try_lease(&self, range: impl RangeBounds<u64>) -> Result<NicLease> {
        self.lease_within(range, Duration::ZERO)
    }

    /// Leases a range of any length piece by piece, registering the next pieces in the background.
    /// A piece is about an eighth of the budget, at most 32 MiB where the buffers do not all fit.
    ///
    /// An error is the last item.
    pub fn leases(&self, range: impl RangeBounds<u64>) -> NicLeases<'_> {
        NicLeases { opened: &self.opened, walk: Walk::new(range::resolve("lease", &self.opened.span, range)) }
    }

    /// Makes a NIC's completed writes visible to kernels. A completion alone does not.
    ///
    /// # Errors
    ///
    /// CUDA fails.
    #[doc(alias = "cuFlushGPUDirectRDMAWrites")]
    pub fn flush(&self) -> Result<()> {
        let Opened { state, span, .. } = &**self.opened.get()?;
        if !state.gpu().device.flush_peer_writes()? && !span.is_empty() {
            // CUDA orders peer writes before any work that is submitted after them.
            state.copy(Route::Engine, span.start - state.range.start, HostData::Read(&mut [0]))?;
        }
        Ok(())
    }
}

impl fmt::Debug for NicRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NicRange").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Fields drop in order, so the slot is released while its range is open.
struct Held {
    claim: Claim,
    span: Range<u64>,
    opened: Arc<Opened>,
}

/// Keeps a range registered until it is dropped. Mind [the contract](self#safety-of-posted-work).
///
/// CPU writes made before it was taken are visible to the NIC. For later ones, call
/// [`Buffer::flush`] before you post.
pub struct NicLease {
    held: ProcessLocal<Held>,
}

impl NicLease {
    fn new(opened: &Arc<Opened>, claim: Claim, span: Range<u64>) -> Result<Self> {
        opened.state.flush()?;
        Ok(Self { held: ProcessLocal::new(Held { claim, span, opened: opened.clone() }) })
    }

    /// Where it starts in its [`NicRange`].
    pub fn offset(&self) -> u64 {
        self.held.span.start - self.held.opened.span.start
    }

    /// Its length in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        range::len(&self.held.span)
    }

    /// What work requests call its first byte.
    pub fn address(&self) -> u64 {
        self.held.claim.place().translation.translate(self.held.span.start)
    }

    /// The key for local work requests.
    pub fn lkey(&self) -> u32 {
        self.held.claim.place().translation.keys as u32
    }

    /// The key for a peer. It opens the lease's whole slot, but nothing outside the [`NicRange`].
    pub fn rkey(&self) -> u32 {
        (self.held.claim.place().translation.keys >> 32) as u32
    }
}

impl fmt::Debug for NicLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NicLease")
            .field("offset", &self.offset())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// The pieces of a range, each leased in turn. From [`NicRange::leases`].
#[must_use = "nothing is leased until the iterator is used"]
pub struct NicLeases<'a> {
    opened: &'a ProcessLocal<Arc<Opened>>,
    walk: Walk,
}

impl NicLeases<'_> {
    fn step(&mut self, wait: bool) -> Option<Result<NicLease>> {
        let piece = self.walk.step(wait, || Ok((&self.opened.get()?.state, &self.opened.region)))?;
        Some(piece.and_then(|(claim, span)| NicLease::new(self.opened, claim, span)))
    }

    /// Like `next`, but gives [`Error::Leased`] or [`Error::BarFull`] at once where `next` would
    /// wait, and can be called again after those. A sender with work in flight uses it to learn
    /// that it should reap a completion and drop that lease first.
    pub fn try_next(&mut self) -> Option<Result<NicLease>> {
        self.step(false)
    }
}

impl Iterator for NicLeases<'_> {
    type Item = Result<NicLease>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(true)
    }
}

impl FusedIterator for NicLeases<'_> {}

impl fmt::Debug for NicLeases<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.walk.fmt(f)
    }
}

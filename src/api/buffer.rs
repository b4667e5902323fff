//! A range of GPU memory, and the copies to and from it.

use std::{
    ops::RangeBounds,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    batch::{self, Row},
    cursor::Cursor,
    lease::{
        ContiguousLease, Lease, LeaseRequest, Leases,
        core::{Leasable, LeaseCore, LeaseIter, Request},
    },
    nic::{NicRange, Registrar},
    stream::{Stream, StreamWork},
    swap::{HostBuffer, Swap},
};
use crate::{
    backend::Backend,
    copy::HostData,
    device::{CopyOp, Memory},
    engine::Direction,
    error::{Rejected, Result},
    process::ProcessLocal,
    range, route,
    state::{BufferState, GpuHandle, Origin, Route},
    window::Shape,
};

/// GPU memory of any size and alignment. Every method works from any thread.
///
/// Clones are handles to the same buffer.
///
/// # Dropping
///
/// Dropping the last handle unmaps the buffer's slots and frees what it owns, once its leases and
/// swaps have gone too. If [its address](Self::device_ptr) was given out, memory from
/// [`Gpu::alloc`](crate::Gpu::alloc) or from a cudarc slice is freed only after all the work that
/// is then queued on the GPU, as with `cudaFree`. The drop does not wait for that. Beside a kernel
/// that never ends, use [`free_now`](Self::free_now).
///
/// CUDA fails a graph capture if it is asked about all the queued work. So such memory also stays
/// until the process has begun no capture for ten seconds.
///
/// # Errors of a copy
///
/// A range out of bounds is refused before any byte moves, and an empty one succeeds. A copy that
/// fails midway gives [`Error::Partial`](crate::Error::Partial). Only [`Route::Window`] can fail
/// for lack of a window, of BAR1 or of budget.
#[derive(Clone, derive_more::Debug)]
#[debug("Buffer({:#x?})", state.range)]
pub struct Buffer {
    pub(crate) state: ProcessLocal<Arc<BufferState>>,
}

impl Buffer {
    pub(super) fn new(handle: &Arc<GpuHandle>, memory: Memory, origin: Origin) -> Self {
        Self {
            state: ProcessLocal::new(Arc::new(BufferState::new(handle.clone(), memory, origin))),
        }
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        range::len(&self.state.range)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device address of its first byte, for kernels and CUDA calls. From then on, [a
    /// drop](Self#dropping) leaves the memory to the kernels that are still queued.
    #[doc(alias = "CUdeviceptr")]
    pub fn device_ptr(&self) -> u64 {
        *self.state.give_out_address()
    }

    /// Returns the device address for our own use, which no kernel gets.
    pub(crate) fn address(&self) -> u64 {
        self.state.range.start
    }

    /// Makes [the last drop](Self#dropping) keep the owner of adopted memory until all the work
    /// that is then queued on the GPU has ended. This is for an owner whose own drop would not wait
    /// for your kernels.
    pub fn free_after_kernels(&self) {
        self.state.outlasts_kernels.store(true, Relaxed);
    }

    /// Drops this handle, and frees the memory at once. No kernel that is queued or running may use
    /// it.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`](crate::Error::InUse) if a clone, lease, swap or NIC range lives. The memory
    /// then goes with the last of them, as after a drop.
    pub fn free_now(self) -> Result<()> {
        let state = self
            .state
            .into_unshared("free the buffer", "clones, leases, swaps or NIC ranges")?;
        state.outlasts_kernels.store(false, Relaxed);
        Ok(())
    }

    /// Checks that adopted memory is still what was adopted. Every copy, flush and new lease does
    /// this itself.
    ///
    /// # Errors
    ///
    /// [`Error::Freed`](crate::Error::Freed); or this is a forked child.
    pub fn check_memory(&self) -> Result<()> {
        let state = self.state.get()?;
        state.check_live_or_release(&state.range)
    }

    /// The back end that maps it. For adopted memory that has had no slot yet, finding out takes
    /// about a millisecond, and may need one page of BAR1 for a moment.
    ///
    /// # Errors
    ///
    /// [`Error::NoWindow`](crate::Error::NoWindow), with why each was passed over. Any other error,
    /// such as a full BAR1, may pass.
    pub fn backend(&self) -> Result<Backend> {
        Ok(self.state.get()?.cpu(self.state.timeout())?.backend)
    }

    #[inline]
    fn copy(&self, offset: u64, data: HostData) -> Result<()> {
        let state = self.state.get()?;
        route::copy(state, state.handle.settings.route, offset, data).map(drop)
    }

    /// Copies `bytes` to the GPU.
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy).
    #[doc(alias = "gdr_copy_to_mapping")]
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.copy(offset, HostData::Write(bytes))
    }

    /// Fills `out` from the GPU.
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy).
    #[doc(alias = "gdr_copy_from_mapping")]
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.copy(offset, HostData::Read(out))
    }

    /// Sets every byte of a range.
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy).
    #[doc(alias = "memset")]
    pub fn fill(&self, range: impl RangeBounds<u64>, byte: u8) -> Result<()> {
        let span = range::resolve("fill", &self.state.range, range)?;
        self.copy(
            span.start - self.address(),
            HostData::Fill {
                byte,
                len: range::len(&span),
            },
        )
    }

    /// [`write_at`](Self::write_at) by a given route. Returns [`Route::Window`] if every byte went
    /// through BAR1, and else [`Route::Engine`].
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy).
    pub fn write_via(&self, route: Route, offset: u64, bytes: &[u8]) -> Result<Route> {
        route::copy(self.state.get()?, route, offset, HostData::Write(bytes))
    }

    /// [`read_at`](Self::read_at) by a given route. Returns the route that ran, as
    /// [`write_via`](Self::write_via) does.
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy).
    pub fn read_via(&self, route: Route, offset: u64, out: &mut [u8]) -> Result<Route> {
        route::copy(self.state.get()?, route, offset, HostData::Read(out))
    }

    /// Writes many ranges, each an offset and its bytes, as if in order.
    ///
    /// [`Route::Auto`] takes a few small ranges through resident slots. It has worker threads pack
    /// more of them, and the copy engine or [a kernel](crate::Gpu::load_kernel) scatter them.
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy). A range that is out of bounds is named by its
    /// index. Progress counts through the ranges in order. It is not given if they were reordered,
    /// as they may be where they overlap, or by [`Route::Window`].
    pub fn write_batch(&self, ranges: &[(u64, &[u8])]) -> Result<()> {
        batch::write_slices(self.state.get()?, ranges)
    }

    /// Reads many ranges, each an offset and where its bytes go.
    ///
    /// # Errors
    ///
    /// As for [`write_batch`](Self::write_batch).
    pub fn read_batch(&self, ranges: &mut [(u64, &mut [u8])]) -> Result<()> {
        batch::read_slices(self.state.get()?, ranges)
    }

    /// [`write_batch`](Self::write_batch) from one host array, with a row for each range of it.
    ///
    /// ```
    /// # let sim = gdr_window::sim::Sim::new()?;
    /// # let gpu = gdr_window::Gpu::builder().sim(&sim).open()?;
    /// # let cache = gpu.alloc(1 << 20)?;
    /// use gdr_window::Row;
    ///
    /// let blocks = vec![7; 3 * 4096];
    /// let row = |(block, slot): (u64, u64)| Row {
    ///     host_offset: 4096 * block,
    ///     buffer_offset: 4096 * slot,
    ///     len: 4096,
    /// };
    /// cache.write_rows(&blocks, &[(0, 90), (1, 4), (2, 17)].map(row))?;
    /// # Ok::<(), gdr_window::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for `write_batch`. Each row must also lie within `bytes`.
    #[doc(alias = "scatter", alias = "cudaMemcpyBatchAsync")]
    pub fn write_rows(&self, bytes: &[u8], rows: &[Row]) -> Result<()> {
        self.write_rows_via(self.state.handle.settings.route, bytes, rows)
    }

    /// [`read_batch`](Self::read_batch) into one host array. Where rows overlap there, the later
    /// one wins. Bytes of `out` that are in no row stay untouched.
    ///
    /// # Errors
    ///
    /// As for [`write_rows`](Self::write_rows).
    #[doc(alias = "gather")]
    pub fn read_rows(&self, out: &mut [u8], rows: &[Row]) -> Result<()> {
        self.read_rows_via(self.state.handle.settings.route, out, rows)
    }

    /// [`write_rows`](Self::write_rows) by a given route.
    ///
    /// # Errors
    ///
    /// As for `write_rows`.
    pub fn write_rows_via(&self, route: Route, bytes: &[u8], rows: &[Row]) -> Result<()> {
        batch::write_rows(self.state.get()?, route, bytes, rows)
    }

    /// [`read_rows`](Self::read_rows) by a given route.
    ///
    /// # Errors
    ///
    /// As for [`write_rows`](Self::write_rows).
    pub fn read_rows_via(&self, route: Route, out: &mut [u8], rows: &[Row]) -> Result<()> {
        batch::read_rows(self.state.get()?, route, out, rows)
    }

    /// Copies a range of `source` to `offset`, within the GPU, and waits for that.
    ///
    /// # Errors
    ///
    /// Either range is out of bounds, the two overlap, or `source` is on another GPU.
    pub fn copy_from(
        &self,
        offset: u64,
        source: &Self,
        range: impl RangeBounds<u64>,
    ) -> Result<()> {
        let source = source.state.get()?;
        route::copy_from(
            self.state.get()?,
            offset,
            source,
            &range::resolve("copy", &source.range, range)?,
        )
    }

    /// Returns once every finished write to this GPU, through any buffer and from any thread, is
    /// visible to running kernels and NICs.
    ///
    /// # Errors
    ///
    /// Adopted memory has been freed.
    pub fn flush(&self) -> Result<()> {
        route::flush(self.state.get()?)
    }

    /// A `Read + Write + Seek` position in the buffer, starting at 0.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::new(&self.state)
    }

    fn take_lease(
        &self,
        range: impl RangeBounds<u64>,
        shape: Shape,
        timeout: Duration,
    ) -> Result<Lease> {
        let span = range::resolve("lease", &self.state.get()?.range, range)?;
        LeaseCore::take(&self.state, span, shape, timeout).map(Lease::new)
    }

    fn request(&self, range: impl RangeBounds<u64>, shape: Shape) -> Result<Request<BufferState>> {
        Request::new(
            &self.state,
            range::resolve("lease", &self.state.range, range)?,
            shape,
        )
    }

    /// Keeps a range resident until the lease is dropped. If other leases leave no room, it waits
    /// its turn for up to the [timeout](crate::GpuBuilder::timeout).
    ///
    /// Leases that overlap share their slots, so a lease over several pages may be several
    /// [views](Lease::views). For one pointer, use [`lease_contiguous`](Self::lease_contiguous).
    ///
    /// # Errors
    ///
    /// The range is out of bounds or longer than [`Gpu::max_lease_len`](crate::Gpu::max_lease_len);
    /// the buffer has no window; BAR1 is full; or the wait ran out.
    pub fn lease(&self, range: impl RangeBounds<u64>) -> Result<Lease> {
        self.take_lease(range, Shape::Scattered, self.state.timeout())
    }

    /// [`lease`](Self::lease) that waits neither for other leases nor for BAR1. It does not take
    /// room that a waiting request needs.
    ///
    /// # Errors
    ///
    /// As for `lease`.
    pub fn try_lease(&self, range: impl RangeBounds<u64>) -> Result<Lease> {
        self.take_lease(range, Shape::Scattered, Duration::ZERO)
    }

    /// [`lease`](Self::lease) as a future, for async code and event loops.
    pub fn request_lease(&self, range: impl RangeBounds<u64>) -> LeaseRequest<Lease> {
        LeaseRequest::new(self.request(range, Shape::Scattered), Lease::new)
    }

    /// [`lease`](Self::lease) with one pointer for the whole range, whatever was mapped before.
    ///
    /// Two that overlap may each count against the budget. With the `gdrcopy` back end, the later
    /// one also counts the rest of the slots that it overlaps, since the driver keeps those mapped
    /// for it.
    ///
    /// # Errors
    ///
    /// As for `lease`. With the `gdrcopy` back end, the range must also lie in one allocation.
    #[doc(alias = "gdr_pin_buffer", alias = "gdr_map")]
    pub fn lease_contiguous(&self, range: impl RangeBounds<u64>) -> Result<ContiguousLease> {
        self.take_lease(range, Shape::Contiguous, self.state.timeout())
            .map(ContiguousLease)
    }

    /// [`lease_contiguous`](Self::lease_contiguous) that waits neither for other leases nor for
    /// BAR1.
    ///
    /// # Errors
    ///
    /// As for `lease_contiguous`.
    pub fn try_lease_contiguous(&self, range: impl RangeBounds<u64>) -> Result<ContiguousLease> {
        self.take_lease(range, Shape::Contiguous, Duration::ZERO)
            .map(ContiguousLease)
    }

    /// [`lease_contiguous`](Self::lease_contiguous) as a future, for async code and event loops.
    pub fn request_lease_contiguous(
        &self,
        range: impl RangeBounds<u64>,
    ) -> LeaseRequest<ContiguousLease> {
        LeaseRequest::new(self.request(range, Shape::Contiguous), |core| {
            ContiguousLease(Lease::new(core))
        })
    }

    /// Leases a range of any length piece by piece, mapping the next pieces in the background.
    /// Drop each piece before long: those that are kept count against the budget.
    ///
    /// An error, such as a range out of bounds, is the last item.
    pub fn leases(&self, range: impl RangeBounds<u64>) -> Leases<'_> {
        Leases(LeaseIter::new(&self.state, range))
    }

    /// Fills a range of the buffer with the bytes of `file` from `file_offset` on.
    ///
    /// Several threads read straight into the engine's staging buffers, so host memory stays
    /// bounded and no BAR1 is used, whatever the GPU's default route. The file's own position is
    /// neither used nor moved. Any offset and length work with `O_DIRECT` too, and bypass the page
    /// cache.
    ///
    /// ```
    /// # let sim = gdr_window::sim::Sim::new()?;
    /// # let gpu = gdr_window::Gpu::builder().sim(&sim).open()?;
    /// # let path = std::env::current_exe()?;
    /// let file = std::fs::File::open(path)?;
    /// let buffer = gpu.alloc(file.metadata()?.len())?;
    /// buffer.copy_from_file(.., &file, 0)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy). A file that is too short, cannot be read, or has
    /// no offsets, such as a pipe, gives [`Error::Partial`](crate::Error::Partial) with
    /// [`Error::File`](crate::Error::File) as its cause. All that a short file has is copied.
    #[doc(alias = "pread")]
    pub fn copy_from_file(
        &self,
        range: impl RangeBounds<u64>,
        file: impl AsFd,
        file_offset: u64,
    ) -> Result<()> {
        let state = self.state.get()?;
        let span = range::resolve("write", &state.range, range)?;
        route::copy_file(state, Direction::FromFile, &span, file.as_fd(), file_offset)
    }

    /// Writes a range of the buffer to `file` at `file_offset`, in the way that
    /// [`copy_from_file`](Self::copy_from_file) reads. The file grows if need be, and is neither
    /// truncated nor synced.
    ///
    /// With `O_DIRECT`, whole blocks are written directly. A part of a block at either end goes
    /// through the page cache, so the rest of that block stays intact even if others are writing to
    /// it. The flag is cleared for each of those two writes, and is set again before the call
    /// returns.
    ///
    /// # Errors
    ///
    /// As for `copy_from_file`, and the disk may be full. Parts beyond the bytes that the error
    /// counts as done may have been written too. A file that is open for appending is refused.
    #[doc(alias = "pwrite")]
    pub fn copy_to_file(
        &self,
        range: impl RangeBounds<u64>,
        file: impl AsFd,
        file_offset: u64,
    ) -> Result<()> {
        let state = self.state.get()?;
        let span = range::resolve("read", &state.range, range)?;
        route::copy_file(state, Direction::ToFile, &span, file.as_fd(), file_offset)
    }

    /// Waits for the work queued on `stream` so far. After it, reads, leases and NICs see what that
    /// work wrote, and writes cannot disturb it.
    ///
    /// # Errors
    ///
    /// The stream's work failed, or the stream is capturing a graph.
    #[doc(alias = "synchronize")]
    pub fn wait_for<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<()> {
        stream.into().wait(&*self.state.get()?.gpu().device)
    }

    /// Returns the work that is queued on `stream`, or `None` if it is idle. It never blocks. This
    /// is [`wait_for`](Self::wait_for) for a caller that must be able to give up.
    ///
    /// # Errors
    ///
    /// As for `wait_for`.
    pub fn work_on<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<Option<StreamWork<'a>>> {
        stream.into().work(&self.state.get()?.gpu().device)
    }

    /// Queues a copy of all of `host` to `offset`, in order with the stream's other work.
    ///
    /// Later copies and new leases of that range wait for it; leases that exist already do not.
    /// Swaps on different streams are not ordered with each other.
    ///
    /// # Errors
    ///
    /// The range is out of bounds, the stream is capturing a graph, or CUDA refuses. The host
    /// buffer comes back with the error.
    pub fn swap_in<'a>(
        &self,
        offset: u64,
        host: HostBuffer,
        stream: impl Into<Stream<'a>>,
    ) -> Result<Swap, Rejected<HostBuffer>> {
        Swap::queue(self, "swap in", offset, host, stream.into(), |host| {
            CopyOp::Write(host)
        })
    }

    /// Queues a copy from `offset` that fills `host`. Otherwise as [`swap_in`](Self::swap_in).
    ///
    /// # Errors
    ///
    /// As for `swap_in`.
    pub fn swap_out<'a>(
        &self,
        offset: u64,
        host: HostBuffer,
        stream: impl Into<Stream<'a>>,
    ) -> Result<Swap, Rejected<HostBuffer>> {
        Swap::queue(self, "swap out", offset, host, stream.into(), CopyOp::Read)
    }

    /// Opens a range of the buffer to a NIC. Nothing is registered until it is leased, and no
    /// registration reaches a byte outside the range.
    ///
    /// Ranges that overlap are registered apart, and each counts against the budget.
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or its memory has been freed.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(
        &self,
        range: impl RangeBounds<u64>,
        registrar: Arc<dyn Registrar>,
    ) -> Result<NicRange> {
        NicRange::new(self.state.get()?.clone(), range, registrar)
    }
}

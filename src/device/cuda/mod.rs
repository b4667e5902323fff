//! A real GPU, through its primary context.

mod api;
mod capture;
pub(crate) mod export;
mod identity;
pub(crate) mod memory;
mod module;
pub(crate) mod pointer;
mod rects;
mod work;

use std::{
    io,
    ops::Range,
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use self::api::{Api, CAPTURE_IMPLICIT, CudaError, INVALID_VALUE, NOT_READY, Pointer};
pub(crate) use self::{
    api::IpcHandle,
    capture::LONGEST_CAPTURE,
    identity::{Attribute, Identity, cuda_version, visible_gpus},
    pointer::{Block, PIN_UNIT, device_of},
};
use super::{
    Aperture, Caching, CopyOp, Device, DeviceInfo, HostBlock, Memory, QueuedWork, RawEvent,
    RawStream, Segment,
    ledger::Ledger,
    rm::Rm,
    scatter::{Loading, Module, Rect},
};
use crate::{
    error::{Error, Result},
    process::{BlockedSignals, TeardownErrors, address_space_error, lock},
    stats::Bar1,
    unavailable::Unavailable,
};

const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;
const RELAXED_CAPTURE: u32 = 2;
/// The scope of ordering, or of a flush, that covers kernels on the GPU that owns the memory.
const TO_OWNER: i32 = 100;
const HOST_CAN_FLUSH: i32 = 1;

pub(crate) struct Cuda {
    pub identity: Identity,
    /// The kernel driver, or why it cannot be reached.
    pub rm: Result<Arc<Rm>, Unavailable>,
    info: DeviceInfo,
    context: usize,
    /// Whether opening the GPU created the context.
    has_new_context: bool,
    /// A stream with no work, through which the context's state is asked for. It is created on
    /// first use.
    idle_stream: Mutex<Option<RawStream>>,
    teardown: Arc<TeardownErrors>,
}

impl Cuda {
    pub fn open(identity: Identity) -> Result<Arc<Self>> {
        let mut is_active = 1;
        // SAFETY: the handle is a device's, and the call only stores the two figures.
        _ = unsafe {
            identity
                .api
                .cuDevicePrimaryCtxGetState(identity.handle, &mut 0, &mut is_active)
        };
        let mut context = 0;
        // A new context starts a thread, which inherits the mask.
        let blocked = BlockedSignals::asynchronous();
        // SAFETY: the handle is a device's, and `Drop` releases the reference.
        unsafe {
            identity
                .api
                .cuDevicePrimaryCtxRetain(&mut context, identity.handle)
        }?;
        drop(blocked);
        let teardown = Arc::<TeardownErrors>::default();
        let rm = Rm::open(&identity.pci, identity.cuda_version, teardown.clone()).map(Arc::new);
        let info = DeviceInfo::real(&identity, rm.as_ref().ok().and_then(|rm| rm.bar1()));
        Ok(Arc::new(Self {
            identity,
            rm,
            info,
            context,
            has_new_context: is_active == 0,
            idle_stream: Mutex::new(None),
            teardown,
        }))
    }

    /// Runs `work` with our context pushed, and then pops whatever is on top.
    fn pushed<T>(&self, work: impl FnOnce() -> T) -> Result<T, CudaError> {
        let api = self.identity.api;
        // SAFETY: we hold a reference to the context.
        unsafe { api.cuCtxPushCurrent_v2(self.context) }?;
        let result = work();
        // SAFETY: this undoes the push.
        self.teardown
            .record(unsafe { api.cuCtxPopCurrent_v2(&mut 0) });
        Ok(result)
    }

    /// Makes CUDA calls with our context current and in relaxed capture mode, and leaves the thread
    /// as it was.
    #[inline]
    fn call(&self, calls: impl FnOnce(&Api) -> Result<(), CudaError>) -> Result<(), CudaError> {
        let api = self.identity.api;
        let mut current = 0;
        // SAFETY: the call only stores the context.
        unsafe { api.cuCtxGetCurrent(&mut current) }?;
        let calls = || self.with_relaxed_capture_mode(|| calls(api));
        if current == self.context {
            calls()
        } else {
            self.pushed(calls)?
        }
    }

    /// Waits for copies. A wait that fails may not have waited, and the caller is about to let go
    /// of their memory, so it is made once more. Failing twice means that the context's work is
    /// dead.
    fn wait_or_retry(&self, wait: impl Fn(&Api) -> Result<(), CudaError>) -> Result<(), CudaError> {
        self.call(&wait).inspect_err(|_| _ = self.call(&wait))
    }

    /// Runs calls that have nothing to do with any graph. Otherwise CUDA would fail them while a
    /// thread is capturing one, and spoil that capture.
    #[inline]
    fn with_relaxed_capture_mode<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: the call only swaps this thread's mode with `mode`.
        let mut exchange = || unsafe {
            self.identity
                .api
                .cuThreadExchangeStreamCaptureMode(&mut mode)
        };
        let is_relaxed = exchange().is_ok();
        let result = work();
        if is_relaxed {
            self.teardown.record(exchange());
        }
        result
    }

    /// Gives CUDA one copy.
    ///
    /// # Safety
    ///
    /// As for [`Device::submit`].
    #[inline]
    unsafe fn submit_whole(
        &self,
        stream: RawStream,
        op: CopyOp,
        address: u64,
        len: u64,
    ) -> Result<(), CudaError> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe {
            match op {
                CopyOp::Write(src) => api.cuMemcpyHtoDAsync_v2(address, src, len, stream),
                CopyOp::Read(dst) => api.cuMemcpyDtoHAsync_v2(dst, address, len, stream),
                CopyOp::Fill(byte) => api.cuMemsetD8Async(address, byte, len, stream),
                CopyOp::CopyFrom(src) => api.cuMemcpyDtoDAsync_v2(address, src, len, stream),
            }
        })
    }

    /// Runs a teardown step and records its failure, which must not stop the next step.
    fn tear_down(&self, step: impl FnOnce(&Api) -> Result<(), CudaError>) {
        self.teardown.record(self.call(step));
    }

    #[inline]
    fn pointer(&self, attribute: Pointer, address: u64) -> Option<u64> {
        self.identity.api.pointer(attribute, address)
    }

    /// Runs `work` on the handle of the virtual-memory allocation at `address`.
    fn with_handle(
        &self,
        address: u64,
        work: impl FnOnce(u64) -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        let mut handle = 0;
        self.call(|api| {
            // SAFETY: the call only stores the handle.
            unsafe { api.cuMemRetainAllocationHandle(&mut handle, address) }?;
            let done = work(handle);
            // SAFETY: this is the reference just taken, and its use is over.
            self.teardown.record(unsafe { api.cuMemRelease(handle) });
            done
        })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Some(stream) = lock(&self.idle_stream).take() {
            // SAFETY: the stream is ours, and this is its last use.
            self.tear_down(|api| unsafe { api.cuStreamDestroy_v2(stream) });
        }
        // SAFETY: this is the reference that `open` took. All that used it held an `Arc` of us.
        let released = unsafe {
            self.identity
                .api
                .cuDevicePrimaryCtxRelease_v2(self.identity.handle)
        };
        self.teardown.record(released);
    }
}

/// Converts the answer to a query of a stream or an event.
fn is_ready(answer: Result<(), CudaError>) -> Result<bool> {
    match answer {
        Ok(()) => Ok(true),
        Err(error) if error.code == NOT_READY => Ok(false),
        Err(error) => Err(error.into()),
    }
}

struct LockedHost(Arc<Cuda>, usize);

impl Drop for LockedHost {
    fn drop(&mut self) {
        // SAFETY: the address is from `cuMemHostAlloc`, and its block is being dropped.
        self.0.tear_down(|api| unsafe { api.cuMemFreeHost(self.1) });
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn teardown(&self) -> &Arc<TeardownErrors> {
        &self.teardown
    }

    fn bar1(&self) -> Option<Bar1> {
        self.rm.as_ref().ok()?.bar1().filter(|bar1| bar1.total > 0)
    }

    fn ledger(&self) -> Option<Ledger> {
        Ledger::join(self.rm.as_ref().ok()?.open_node().ok()?, Ledger::WINDOWS).ok()
    }

    fn alloc(self: Arc<Self>, len: u64) -> Result<Memory> {
        memory::allocate(&self, len, true)
    }

    fn describe(&self, range: &Range<u64>) -> Result<Vec<Segment>> {
        let segments = pointer::segments(self, range)?;
        for segment in &segments {
            pointer::sync_memops(self, segment.range.start);
        }
        Ok(segments)
    }

    fn describe_around(&self, range: &Range<u64>) -> Result<Vec<Segment>> {
        pointer::segments_around(self, range)
    }

    fn reserved_around(&self, address: u64) -> Option<Range<u64>> {
        let start = self.pointer(Pointer::RangeStart, address)?;
        Some(start..start.checked_add(self.pointer(Pointer::RangeSize, address)?)?)
    }

    fn caching(&self) -> Caching {
        /// The first branch whose mappings on Arm are ordinary uncached memory.
        const ARM_COMBINES_WRITES: u32 = 595;
        if self.info.aperture == Aperture::Coherent
            || self.identity.attribute(Attribute::UsesHostPageTables) != 0
        {
            Caching::Cached
        } else if cfg!(target_arch = "aarch64")
            && self
                .rm
                .as_ref()
                .is_ok_and(|rm| rm.branch < ARM_COMBINES_WRITES)
        {
            Caching::Device
        } else {
            Caching::WriteCombined
        }
    }

    fn allocation_id(&self, address: u64) -> Option<u64> {
        self.pointer(Pointer::BufferId, address)
    }

    fn admits_kernel(&self, address: u64, is_read: bool) -> bool {
        pointer::admits_kernel(self, address, is_read)
    }

    fn with_context(&self, work: &mut dyn FnMut()) {
        if self
            .pushed(|| self.with_relaxed_capture_mode(&mut *work))
            .is_err()
        {
            work();
        }
    }

    fn context_failure(&self) -> Option<String> {
        let queried = self.call(|api| {
            let mut idle_stream = lock(&self.idle_stream);
            let mut stream = idle_stream.unwrap_or_default();
            if idle_stream.is_none() {
                // SAFETY: the call only stores the new stream.
                unsafe { api.cuStreamCreate(&mut stream, NON_BLOCKING) }?;
                *idle_stream = Some(stream);
            }
            // SAFETY: the stream lives as long as we do.
            unsafe { api.cuStreamQuery(stream) }
        });
        queried
            .err()
            .filter(|error| error.is_sticky())
            .map(CudaError::cause)
    }

    fn alloc_page_locked(self: Arc<Self>, len: usize) -> Result<HostBlock> {
        let mut start = std::ptr::null_mut();
        let refuse = |cause| Error::PageLock {
            requested: len as u64,
            cause,
        };
        // SAFETY: the call only stores the new block's address.
        self.call(|api| unsafe { api.cuMemHostAlloc(&mut start, len, 0) })
            .map_err(|error| {
                let limited = address_space_error("map it".into());
                refuse(limited.map_or_else(
                    || error.cause(),
                    |limit| format!("{}: {limit}", error.cause()),
                ))
            })?;
        let start = NonNull::new(start.cast::<u8>())
            .ok_or_else(|| refuse("CUDA gave a null pointer".into()))?;
        Ok(HostBlock {
            start,
            len,
            _owner: Box::new(LockedHost(self, start.as_ptr().expose_provenance())),
        })
    }

    fn is_page_locked(&self, host: u64, len: u64) -> bool {
        pointer::page_locked_len(self, host, len) == Some(len)
    }

    fn export_dma_buf(
        &self,
        range: &Range<u64>,
        mapping: super::DmaBufMapping,
    ) -> io::Result<OwnedFd> {
        export::dma_buf(self, range, mapping)
    }

    fn flush_peer_writes(&self) -> Result<bool> {
        if self.identity.attribute(Attribute::PeerWriteOrdering) >= TO_OWNER {
            return Ok(true);
        }
        if self.identity.attribute(Attribute::FlushOptions) & HOST_CAN_FLUSH == 0 {
            return Ok(false);
        }
        // SAFETY: the call takes no pointer. Target 0 is the current context.
        self.call(|api| unsafe { api.cuFlushGPUDirectRDMAWrites(0, TO_OWNER as u32) })?;
        Ok(true)
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = 0;
        // SAFETY: the call only stores the new stream.
        self.call(|api| unsafe { api.cuStreamCreate(&mut stream, NON_BLOCKING) })?;
        Ok(stream)
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = 0;
        // SAFETY: the call only stores the new event.
        self.call(|api| unsafe { api.cuEventCreate(&mut event, NO_TIMING) })?;
        Ok(event)
    }

    fn queued_work(self: Arc<Self>) -> Option<Arc<dyn QueuedWork>> {
        Some(Arc::new(work::ContextWork::new(self)))
    }

    fn load_module(self: Arc<Self>, when: Loading) -> Result<Option<Box<dyn Module>>> {
        module::load(&self, when)
    }

    unsafe fn submit(&self, stream: RawStream, op: CopyOp, address: u64, len: u64) -> Result<()> {
        let mut done = 0;
        loop {
            let rest = len - done;
            // SAFETY: the caller's promise covers each part of the copy.
            let submit =
                |part| unsafe { self.submit_whole(stream, op.skip(done), address + done, part) };
            let Err(error) = submit(rest) else {
                return Ok(());
            };
            // CUDA refuses a copy that begins in page-locked memory and runs out of that
            // allocation.
            let host = op.skip(done).host().filter(|_| error.code == INVALID_VALUE);
            let part = host
                .and_then(|host| pointer::page_locked_len(self, host, rest))
                .filter(|&part| part < rest);
            let part = part.ok_or(error)?;
            submit(part)?;
            done += part;
        }
    }

    unsafe fn submit_rects(
        &self,
        stream: RawStream,
        is_read: bool,
        rects: &[Rect],
        is_page_locked: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { rects::submit(self, stream, is_read, rects, is_page_locked) }
    }

    unsafe fn wait_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(self.wait_or_retry(|api| unsafe { api.cuStreamSynchronize(stream) })?)
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's promise.
        is_ready(self.call(|api| unsafe { api.cuStreamQuery(stream) }))
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller's promise, and the call only stores the status.
        match self.call(|api| unsafe { api.cuStreamIsCapturing(stream, &mut status) }) {
            Ok(()) => Ok(status != 0),
            Err(error) if error.code == CAPTURE_IMPLICIT => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(self.call(|api| unsafe { api.cuStreamDestroy_v2(stream) })?)
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(self.call(|api| unsafe { api.cuEventRecord(event, stream) })?)
    }

    unsafe fn poll_event(&self, event: RawEvent, wait: bool) -> Result<bool> {
        // SAFETY: the caller's promise.
        is_ready(unsafe {
            if wait {
                self.wait_or_retry(|api| api.cuEventSynchronize(event))
            } else {
                self.call(|api| api.cuEventQuery(event))
            }
        })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(self.call(|api| unsafe { api.cuEventDestroy_v2(event) })?)
    }
}

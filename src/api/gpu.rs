//! An open GPU, from which buffers come.

use std::sync::{Arc, Mutex};

use super::{
    buffer::Buffer,
    builder::GpuBuilder,
    stream::{OwnedStream, Stream, StreamMark},
    swap::HostBuffer,
};
use crate::{
    device::{self, Memory},
    error::{Error, Rejected, Result},
    process::{ProcessLocal, lock, run_user_code},
    state::{GpuHandle, Origin},
    stats::{Bar1, Stats},
};

/// The owner of adopted memory. Its drop is user code, so it must not run under one of our locks.
struct UserOwner<O: 'static>(Mutex<Option<O>>);

impl<O> Drop for UserOwner<O> {
    fn drop(&mut self) {
        let owner = lock(&self.0).take();
        run_user_code(|| drop(owner));
    }
}

/// An open GPU. Clones are handles to the same one, and its buffers keep it open.
///
/// Between open and close, nothing here waits for a kernel unless you name its stream. Closing, by
/// [`close`](Self::close) or the last drop, frees page-locked and scratch memory, and that waits
/// for them all.
#[derive(Clone, derive_more::Debug)]
#[debug("Gpu({})", self.name())]
pub struct Gpu {
    pub(crate) handle: ProcessLocal<Arc<GpuHandle>>,
}

impl Gpu {
    /// Starts from the defaults: GPU 0, and a budget that leaves others some BAR1.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::new()
    }

    /// Allocates a buffer that every back end can map, with unspecified contents. A real GPU
    /// rounds the memory up to 2 MiB.
    ///
    /// If the GPU has too little memory while dropped buffers [wait for kernels](Buffer#dropping),
    /// this waits for them, up to the [timeout](GpuBuilder::timeout). After a graph capture it may
    /// wait ten seconds more.
    ///
    /// # Errors
    ///
    /// The GPU has too little memory, or the process too little address space.
    #[doc(alias = "cudaMalloc")]
    pub fn alloc(&self, len: u64) -> Result<Buffer> {
        let handle = self.handle.get()?;
        handle.gpu.host_memory.release_some_finished();
        handle.gpu.pending_frees.release_finished();
        let alloc = || {
            if len == 0 {
                Ok(Memory::empty())
            } else {
                handle.gpu.device.clone().alloc(len)
            }
        };
        let memory = match alloc() {
            Err(Error::OutOfMemory { total, .. }) if len <= total => {
                // Our slots may be keeping adopted memory that its owner has just freed.
                handle.gpu.window.release_freed();
                let lacks_room = |made: &_| matches!(made, Err(Error::OutOfMemory { .. }));
                handle
                    .gpu
                    .pending_frees
                    .retry(handle.settings.timeout, alloc, lacks_room)
            }
            first => first,
        };
        let memory = memory.map_err(|error| handle.gpu.with_stats(error))?;
        Ok(Buffer::new(handle, memory, Origin::Allocated))
    }

    /// Adopts `len` bytes of device memory at any alignment. They may span the segments of one
    /// virtual-memory reservation.
    ///
    /// Memory from `cudaMalloc`, a stream-ordered pool or `cuMemCreate` has a window as a rule, and
    /// [`Route::Auto`](crate::Route::Auto) copies without one too. [`Buffer::backend`] tells which
    /// case this is.
    ///
    /// A buffer that has had a slot keeps its memory from returning to the GPU. If you free the
    /// memory first, a background thread lets go of it within about 100 ms; so does
    /// [`trim`](Self::trim), at once.
    ///
    /// # Errors
    ///
    /// The range is host or managed memory, another GPU's, or runs past its allocation.
    ///
    /// # Safety
    ///
    /// You must have the right to read and write the memory. It must not be freed during a call on
    /// the buffer, while a lease of it lives, or until a swap's copy has ended. Calls made after it
    /// has been freed fail with [`Error::Freed`].
    #[allow(unsafe_code)]
    pub unsafe fn adopt_raw(&self, device_ptr: u64, len: u64) -> Result<Buffer> {
        Ok(Buffer::new(
            self.handle.get()?,
            self.describe(device_ptr, len)?,
            Origin::Caller,
        ))
    }

    /// [`adopt_raw`](Self::adopt_raw) with an owner that keeps the memory alive, such as a
    /// framework's tensor. The owner is dropped, on any thread, once the buffer and all its clones,
    /// leases, swaps and NIC ranges have gone and no slot is left.
    ///
    /// # Errors
    ///
    /// As for `adopt_raw`. The owner comes back with the error.
    ///
    /// # Safety
    ///
    /// As for `adopt_raw`. An owner may still free or replace its memory between calls, as a tensor
    /// does when it is resized, and later calls then fail with [`Error::Freed`].
    #[allow(unsafe_code)]
    pub unsafe fn adopt_owned<O: Send + 'static>(
        &self,
        device_ptr: u64,
        len: u64,
        owner: O,
    ) -> Result<Buffer, Rejected<O>> {
        match self
            .handle
            .get()
            .and_then(|_| self.describe(device_ptr, len))
        {
            Ok(mut memory) => {
                memory.owner = Some(Box::new(UserOwner(Mutex::new(Some(owner)))));
                Ok(Buffer::new(&self.handle, memory, Origin::Caller))
            }
            Err(error) => Err(Rejected {
                error,
                value: owner,
            }),
        }
    }

    pub(super) fn describe(&self, address: u64, len: u64) -> Result<Memory> {
        let overflow = || Error::NotDeviceMemory {
            address,
            len,
            reason: "the range overflows".into(),
        };
        let range = address..address.checked_add(len).ok_or_else(overflow)?;
        if len == 0 {
            return Ok(Memory::empty());
        }
        Ok(Memory {
            segments: self.handle.get()?.gpu.device.describe(&range)?,
            range,
            owner: None,
            is_adopted: true,
        })
    }

    /// Allocates zeroed, page-locked host memory, which the engine reaches with no staging.
    ///
    /// # Errors
    ///
    /// The memory cannot be page-locked.
    #[doc(alias = "cudaMallocHost")]
    pub fn alloc_host(&self, len: usize) -> Result<HostBuffer> {
        HostBuffer::new(self.handle.get()?, len)
    }

    /// Creates a stream that does not synchronise with the default stream.
    ///
    /// It is for libraries that do not tell their stream, but make one of yours wait for it, as
    /// DLPack's producers do. Give them this one, and then call [`Buffer::wait_for`] with it.
    ///
    /// # Errors
    ///
    /// CUDA refuses.
    #[doc(alias = "cuStreamCreate")]
    pub fn create_stream(&self) -> Result<OwnedStream> {
        let stream = device::OwnedStream::new(&self.handle.get()?.gpu.device)?;
        Ok(OwnedStream(ProcessLocal::new(stream)))
    }

    /// Marks the end of the work that is queued on `stream`, so that an endpoint can follow it. It
    /// never blocks.
    ///
    /// # Errors
    ///
    /// The stream's work failed, or the stream is capturing a graph.
    #[doc(alias = "cuEventRecord")]
    pub fn mark<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<StreamMark> {
        stream.into().mark(&self.handle.get()?.gpu.device)
    }

    /// Loads the kernel with which [`Route::Auto`](crate::Route::Auto) scatters small ranges,
    /// unless it is loaded already. **This waits for every kernel on the GPU,** and holds up all
    /// threads' CUDA calls meanwhile.
    ///
    /// The library loads it by itself where it can tell that nothing is running: when opening the
    /// GPU creates its context, or at a batch that finds the GPU idle. It cannot tell before driver
    /// 555, or once the process has made a CUDA graph. In such a program, or one that keeps the GPU
    /// busy, call this at the start. Without the kernel, batches of small ranges are slower.
    ///
    /// # Errors
    ///
    /// The driver cannot compile or load the kernel.
    pub fn load_kernel(&self) -> Result<()> {
        self.handle.get()?.gpu.kernel.load()
    }

    /// The card's name.
    pub fn name(&self) -> &str {
        &self.handle.gpu.device.info().name
    }

    /// Whether this is a [`Sim`](crate::sim::Sim).
    pub fn is_simulated(&self) -> bool {
        self.handle.gpu.device.info().simulated
    }

    /// The unit in which BAR1 is spent: 64 KiB in an aperture of up to 256 MiB, else 2 MiB.
    pub fn page_size(&self) -> u64 {
        self.handle.gpu.window.page()
    }

    /// The longest range that one lease can hold: about three quarters of the budget.
    ///
    /// In a budget of under four pages this is one page, and a lease must lie within a page.
    pub fn max_lease_len(&self) -> u64 {
        self.handle.gpu.window.max_lease_len()
    }

    /// The aperture now, if the driver tells.
    pub fn bar1(&self) -> Option<Bar1> {
        self.handle.get().ok()?.gpu.window.bar1()
    }

    /// What this process holds and has done on the GPU. All zero in a forked child.
    pub fn stats(&self) -> Stats {
        self.handle
            .get()
            .map_or_else(|_| Stats::default(), |handle| handle.gpu.stats())
    }

    /// Gives every unleased slot back to the driver now, and lets go of adopted memory that has
    /// been freed.
    pub fn trim(&self) {
        if let Ok(handle) = self.handle.get() {
            handle.gpu.window.trim();
            handle.gpu.window.release_freed();
            handle.gpu.host_memory.release_all_finished();
            handle.gpu.pending_frees.release_finished();
        }
    }

    /// Lowers the process's budget on this GPU to `bytes`, rounded down to whole pages, and unmaps
    /// the slots to get there. A budget that is lower already stays, and will not grow past
    /// `bytes`.
    ///
    /// This is for a program that finds the GPU open already.
    ///
    /// # Errors
    ///
    /// `bytes` is under one page. Or the budget would fall while there are leases or copies under
    /// way, which gives [`Error::InUse`].
    pub fn lower_budget(&self, bytes: u64) -> Result<()> {
        self.handle.get()?.gpu.lower_budget(bytes)
    }

    /// Drops this handle, and reports what a plain drop can only log.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] if clones or buffers of this handle live; the GPU then closes with the last
    /// of them. Otherwise the first teardown step that failed since open, in any drop.
    #[doc(alias = "gdr_close")]
    pub fn close(self) -> Result<()> {
        let handle = self
            .handle
            .into_unshared("close the GPU", "buffers or handles")?;
        let teardown = handle.gpu.device.teardown().clone();
        drop(handle);
        teardown.take()
    }
}

#[cfg(feature = "rdma")]
impl Gpu {
    /// The GPU that `buffer` is on.
    pub(crate) fn of(buffer: &Buffer) -> Self {
        Self {
            handle: ProcessLocal::new(buffer.state.handle.clone()),
        }
    }

    pub(crate) fn owns(&self, buffer: &Buffer) -> bool {
        std::ptr::eq(&*self.handle.gpu, buffer.state.gpu())
    }

    /// How many bytes of the budget the leases of NICs hold.
    pub(crate) fn leased_by_nics(&self) -> u64 {
        self.handle.gpu.window.leased_by_nics()
    }
}

//! Opening a GPU, and getting buffers from it.

use std::{
    fmt,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use super::{
    buffer::Buffer,
    environment::{self, MAX_THREADS},
    swap::HostBuffer,
};
use crate::{
    backend::{AllowedLookups, Backend, Seccomp},
    device::{Memory, sim::Sim},
    error::{Error, Rejected, Result},
    process::{ProcessLocal, lock, run_user_code},
    state::{GpuHandle, GpuState, Hardware, Origin, Route, Settings, WindowSettings},
    stats::{Bar1, Stats},
};

/// With the caller that makes sixteen threads, which are enough to fill the link.
const DEFAULT_THREADS: usize = 15;

/// Sets up a [`Gpu`]. Every setting is optional.
#[derive(Clone)]
#[must_use]
pub struct GpuBuilder {
    hardware: Hardware,
    window: WindowSettings,
    threads: Option<usize>,
    settings: Settings,
}

impl GpuBuilder {
    /// The GPU's CUDA number, which follows `CUDA_VISIBLE_DEVICES`. The default is 0.
    pub fn device(mut self, index: u32) -> Self {
        self.hardware = Hardware::Real(index);
        self
    }

    /// Opens a simulated GPU in place of a real one.
    pub fn sim(mut self, sim: &Sim) -> Self {
        self.hardware = Hardware::Simulated(sim.0.clone());
        self
    }

    /// The most BAR1 that this process may hold on the GPU, rounded down to whole pages.
    ///
    /// A budget is a cap, and not a promise. On a small BAR1 all processes share the space fairly, and together
    /// leave 32 MiB of it free. So a process that is alone on an RTX A4000 can have 220 MiB.
    ///
    /// The default leaves more: 64 MiB, or a sixteenth of a larger BAR1; or half of what is free, if little is.
    ///
    /// The environment variable `GDR_WINDOW_BUDGET` stands in for a budget that you do not give, and
    /// caps one that you do. It also caps the sum of all copies of the library in the process.
    pub fn budget(mut self, bytes: u64) -> Self {
        self.window.budget = Some(bytes);
        self
    }

    /// Gives an unleased slot back once it has gone unused for between half this time and all of
    /// it; `None` keeps it. The default is a second where BAR1 is smaller than the GPU's memory,
    /// and `None` elsewhere.
    pub fn idle_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.window.idle_timeout = Some(timeout);
        self
    }

    /// Lets leases and [mappings](crate::mapping) hold all of the budget but this much, in place of three
    /// quarters. At most half of the budget is reserved. With zero, a window copy fails while they hold it all.
    ///
    /// It is for programs that keep many ranges mapped, so it also raises the cap on slots to 16,384, unless
    /// gdrcopy is in use. Like the budget, it belongs to the first handle that opens the GPU.
    pub fn copy_reserve(mut self, bytes: u64) -> Self {
        self.window.copy_reserve = Some(bytes);
        self
    }

    /// Maps with this back end alone. By default each buffer gets the first that takes its memory.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.settings.backend = Some(backend);
        self
    }

    /// With `false`, the `driver` back end never uses seccomp, as with `GDR_WINDOW_SECCOMP=off`. It then maps
    /// only `cuMemCreate` memory with a descriptor handle, such as [`Gpu::alloc`]'s.
    ///
    /// To find other memory in the driver, the back end reads one of libcuda's requests on a short-lived thread,
    /// through a filter which only that thread has. If the process is under a filter already, a short-lived child
    /// process first finds out whether that allows ours.
    pub fn seccomp(mut self, allowed: bool) -> Self {
        self.settings.lookups.seccomp = if allowed { Seccomp::On } else { Seccomp::Off };
        self
    }

    /// The route of copies that do not name one. The default is [`Route::Auto`].
    pub fn route(mut self, route: Route) -> Self {
        self.settings.route = route;
        self
    }

    /// The most worker threads that help a caller with a large copy: up to 256, and by default one
    /// fewer than the CPUs that the process may use, at most 15. They start when first needed. After a copy
    /// they poll for the next one for 200 µs, and then sleep.
    ///
    /// Zero starts no background thread either, so nothing is read ahead and only [`Gpu::trim`] gives idle
    /// slots back. Threads still start to wake a [`LeaseRequest`](crate::LeaseRequest), to notice a crashed
    /// kernel during a wait, and to free [memory that kernels may still use](Buffer#dropping).
    ///
    /// The environment variable `GDR_WINDOW_THREADS` replaces the default, and caps what you give.
    pub fn threads(mut self, workers: usize) -> Self {
        self.threads = Some(workers);
        self
    }

    /// How long a lease or a window copy waits for other leases to be dropped, and an allocation for dropped
    /// buffers to be freed. The default is five seconds. For a full BAR1 it waits this long too, but two seconds
    /// at most.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// With `false`, the engine route locks no host memory, and is as slow as `cuMemcpy`. A copy to or from
    /// a file then uses one thread.
    pub fn page_locking(mut self, allowed: bool) -> Self {
        self.settings.page_locking = allowed;
        self
    }

    /// The longest write that [`Route::Auto`] sends through a resident slot. By default this
    /// follows the costs seen, between 16 and 512 KiB. With worker threads it can reach 4 MiB.
    pub fn write_crossover(mut self, bytes: u64) -> Self {
        self.settings.write_crossover = Some(bytes);
        self
    }

    /// The longest read that [`Route::Auto`] takes from a resident slot. By default this follows
    /// the costs seen, between 1 and 512 KiB.
    pub fn read_crossover(mut self, bytes: u64) -> Self {
        self.settings.read_crossover = Some(bytes);
        self
    }

    /// How many recent small copies to a page make [`Route::Auto`] map it; with 1, the first does. By
    /// default it is mapped once those copies have cost as much as mapping does.
    pub fn map_after(mut self, copies: u32) -> Self {
        self.settings.map_after = Some(copies);
        self
    }

    /// Opens the GPU. It takes a reference to that GPU's primary context and touches no other.
    ///
    /// A process has one window on each GPU. If the GPU is open already, the new handle shares its
    /// budget and idle timeout, and has the other settings to itself.
    ///
    /// # Errors
    ///
    /// There is no such GPU; the budget is under one page; the named back end does not open; the
    /// budget, idle timeout or copy reserve differs from that of a handle that is open; or a `GDR_WINDOW_`
    /// variable has a bad value.
    pub fn open(mut self) -> Result<Gpu> {
        let spare_cpus = || {
            thread::available_parallelism()
                .map_or(0, |cpus| cpus.get() - 1)
                .min(DEFAULT_THREADS)
        };
        if let Some(threads) = self.threads.filter(|&threads| threads > MAX_THREADS) {
            return Err(Error::invalid(
                "thread count",
                format!("{threads} is more than {MAX_THREADS}"),
            ));
        }
        let threads = self
            .threads
            .into_iter()
            .chain(environment::threads()?)
            .min();
        self.settings.threads = threads.unwrap_or_else(spare_cpus);
        self.window.budget_cap = environment::budget()?;
        let (asked, allowed) = (self.settings.lookups.seccomp, environment::lookups()?);
        let seccomp = if asked == Seccomp::Off {
            asked
        } else {
            allowed.seccomp
        };
        self.settings.lookups = AllowedLookups { seccomp, ..allowed };
        if self
            .window
            .idle_timeout
            .flatten()
            .is_some_and(|timeout| timeout < Duration::from_millis(1))
        {
            return Err(Error::invalid(
                "idle timeout",
                "it must be at least a millisecond",
            ));
        }
        let gpu = GpuState::open(&self.hardware, self.window)?;
        self.settings
            .backend
            .map_or(Ok(()), |wanted| gpu.backends.require(wanted))?;
        if threads != Some(0) {
            gpu.start_background_threads();
        }
        Ok(Gpu {
            handle: ProcessLocal::new(Arc::new(GpuHandle {
                gpu,
                settings: self.settings,
            })),
        })
    }
}

impl fmt::Debug for GpuBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuBuilder")
            .field("window", &self.window)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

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
/// [`close`](Self::close) or the last drop, frees page-locked and scratch memory, and that waits for
/// them all.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) handle: ProcessLocal<Arc<GpuHandle>>,
}

impl Gpu {
    /// Starts from the defaults: GPU 0, and a budget that leaves others some BAR1.
    pub fn builder() -> GpuBuilder {
        let settings = Settings {
            route: Route::Auto,
            backend: None,
            lookups: AllowedLookups {
                ipc: false,
                seccomp: Seccomp::On,
            },
            threads: 0,
            timeout: Duration::from_secs(5),
            page_locking: true,
            write_crossover: None,
            read_crossover: None,
            map_after: None,
        };
        GpuBuilder {
            hardware: Hardware::Real(0),
            window: WindowSettings::default(),
            threads: None,
            settings,
        }
    }

    /// Allocates a buffer that every back end can map, with unspecified contents. A real GPU
    /// rounds the memory up to 2 MiB.
    ///
    /// If the GPU has too little memory while dropped buffers [wait for kernels](Buffer#dropping), this waits for
    /// them, up to the [timeout](GpuBuilder::timeout). After a graph capture it may wait ten seconds more.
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
        Ok(Buffer::new(
            handle,
            memory.map_err(|error| handle.gpu.with_stats(error))?,
            Origin::Allocated,
        ))
    }

    /// Adopts `len` bytes of device memory at any alignment. They may span the segments of one
    /// virtual-memory reservation.
    ///
    /// Memory from `cudaMalloc`, a stream-ordered pool or `cuMemCreate` has a window as a rule, and
    /// [`Route::Auto`] copies without one too. [`Buffer::backend`] tells which case this is.
    ///
    /// A buffer that has had a slot keeps its memory from returning to the GPU. If you free the memory
    /// first, a background thread lets go of it within about 100 ms; so does [`trim`](Self::trim), at once.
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

    /// [`adopt_raw`](Self::adopt_raw) with an owner that keeps the memory alive, such as a framework's
    /// tensor. The owner is dropped, on any thread, once the buffer and all its clones, leases, swaps
    /// and NIC ranges have gone and no slot is left.
    ///
    /// # Errors
    ///
    /// As for `adopt_raw`. The owner comes back with the error.
    ///
    /// # Safety
    ///
    /// As for `adopt_raw`. An owner may still free or replace its memory between calls, as a tensor does when it
    /// is resized, and later calls then fail with [`Error::Freed`].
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
            Ok(memory) => {
                let owner = Box::new(UserOwner(Mutex::new(Some(owner))));
                Ok(Buffer::new(
                    &self.handle,
                    Memory {
                        owner: Some(owner),
                        ..memory
                    },
                    Origin::Caller,
                ))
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

    /// The card's name.
    pub fn name(&self) -> &str {
        &self.handle.gpu.device.info().name
    }

    /// Whether this is a [`Sim`].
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

    /// Gives every unleased slot back to the driver now, and lets go of adopted memory that has been freed.
    pub fn trim(&self) {
        if let Ok(handle) = self.handle.get() {
            handle.gpu.window.trim();
            handle.gpu.window.release_freed();
            handle.gpu.host_memory.release_all_finished();
            handle.gpu.pending_frees.release_finished();
        }
    }

    /// Lowers the process's budget on this GPU to `bytes`, rounded down to whole pages, and unmaps the slots
    /// to get there. A budget that is lower already stays, and will not grow past `bytes`.
    ///
    /// This is for a program that finds the GPU open already.
    ///
    /// # Errors
    ///
    /// `bytes` is under one page. Or the budget would fall while there are leases or copies under way, which
    /// gives [`Error::InUse`].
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

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}

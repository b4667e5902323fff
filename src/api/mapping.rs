//! One host pointer for a whole range of device memory, which stays valid even after CUDA has freed
//! that memory. This is how gdrcopy's mappings behave, and the drop-in libgdrapi is built on it.
//! Other programs want a [`Buffer`](crate::Buffer) and its leases.
//!
//! Nothing here makes a CUDA call, except [`Gpu::retain`].
//!
//! ```
//! use gdr_window::{GIB, Gpu, MIB};
//!
//! # let sim = gdr_window::sim::Sim::new()?;
//! let gpu = Gpu::builder().budget(16 * MIB)
//! #   .sim(&sim)
//!     .open()?;
//! let memory = gpu.alloc(GIB)?;
//! // SAFETY: the memory is ours, and nothing frees it meanwhile.
//! let retained = unsafe { gpu.retain(memory.device_ptr(), GIB) }?;
//! assert!(retained.map().is_err()); // it does not fit the budget
//!
//! let mapping = retained.map_sliding()?;
//! mapping.write_at(GIB - 8, &7_u64.to_ne_bytes())?;
//! // SAFETY: the word is in the mapping, and resident during the call.
//! let load = || unsafe { mapping.as_mut_ptr().add(GIB as usize - 8).cast::<u64>().read_volatile() };
//! assert_eq!(mapping.with_resident(&[GIB - 8], load)?, 7);
//! # Ok::<(), gdr_window::Error>(())
//! ```

use std::{ops::Range, sync::Arc, time::Duration};

use super::gpu::Gpu;
pub use crate::device::Caching;
use crate::{
    backend::{Backend, Translation},
    copy::{HostData, VolatileSlice},
    device::{Memory, cuda::PIN_UNIT},
    error::{Error, Limit, Result},
    process::{ProcessLocal, Uncancellable},
    range, route,
    state::{GpuHandle, Mappable, Mirrored},
};

/// Shorter copies are too short for a second thread to help.
const THREADED: u64 = 64 << 10;
/// How often `with_resident` maps its addresses in turn, in the hope of finding them all resident
/// after.
const ROUNDS: usize = 8;
/// How long other windows are given to release space for a mapping.
const GIVING_WAY: Duration = Duration::from_secs(2);

impl Gpu {
    /// Takes a reference to the physical memory behind a range, widened to multiples of 64 KiB. The
    /// memory does not return to the GPU until the result and its mappings are dropped.
    ///
    /// The first and last 64 KiB must each hold some allocated memory. They may also hold other
    /// allocations, or none. A real GPU needs the `driver` back end, and the simulator does not
    /// keep freed memory.
    ///
    /// # Errors
    ///
    /// The range is empty or is not this GPU's device memory, or it [has no
    /// window](Error::NoWindow).
    ///
    /// # Safety
    ///
    /// You must have the right to read and write the bytes that you reach through it. No allocation
    /// in the widened range may be freed during this call.
    #[allow(unsafe_code)]
    #[doc(hidden)]
    pub unsafe fn retain(&self, device_ptr: u64, len: u64) -> Result<Retained> {
        let handle = self.handle.get()?;
        let end = device_ptr
            .checked_add(len)
            .and_then(|end| end.checked_next_multiple_of(PIN_UNIT));
        let refuse = || Error::NotDeviceMemory {
            address: device_ptr,
            len,
            reason: "the range is empty or overflows".into(),
        };
        let range =
            range::floor(device_ptr, PIN_UNIT)..end.filter(|_| len > 0).ok_or_else(refuse)?;
        let segments = handle
            .gpu
            .device
            .describe_around(&(device_ptr..device_ptr + len))?;
        let memory = Memory {
            range,
            segments,
            owner: None,
            is_adopted: false,
        };
        let backend = if self.is_simulated() {
            Backend::Sim
        } else {
            Backend::Driver
        };
        let attached = handle.attach(&memory, Some(backend), Duration::ZERO)?;
        let (_, source) = attached.map_err(|reasons| Error::from(&reasons))?;
        let device = &*handle.gpu.device;
        let memory = Mappable::new(device, &memory, source);
        let state = RetainedState {
            memory,
            caching: device.caching(),
            handle: handle.clone(),
        };
        Ok(Retained(ProcessLocal::new(Arc::new(state))))
    }
}

/// Fields drop in order: the back end's hold on the memory, and then the GPU.
struct RetainedState {
    memory: Mappable,
    caching: Caching,
    handle: Arc<GpuHandle>,
}

/// Physical GPU memory that we keep, from [`Gpu::retain`]. It takes no BAR1 space until it is
/// mapped.
#[derive(derive_more::Debug)]
#[debug("Retained({:#x?})", self.range())]
pub struct Retained(ProcessLocal<Arc<RetainedState>>);

impl Retained {
    /// The device addresses that it had when it was retained, in multiples of 64 KiB.
    pub fn range(&self) -> Range<u64> {
        self.0.memory.range.clone()
    }

    /// How the CPU treats its mappings.
    pub fn caching(&self) -> Caching {
        self.0.caching
    }

    fn mapping(&self, mirrored: Mirrored) -> Mapping {
        Mapping(ProcessLocal::new(MappingState {
            range: self.range(),
            translation: mirrored.mirror().reservation.translation(),
            mirrored,
            retained: Arc::clone(&self.0),
        }))
    }

    /// Maps all of it, and keeps it resident as a lease would. It waits only for other processes,
    /// or other copies of the library, to give up space that they have not leased, and for two
    /// seconds at most.
    ///
    /// Such mappings of the same memory have the same host addresses where they overlap, and that
    /// part counts against the budget once. Dropping a mapping at once unmaps the slots that no
    /// other one uses.
    ///
    /// # Errors
    ///
    /// Those of [`Buffer::try_lease`](crate::Buffer::try_lease).
    pub fn map(&self) -> Result<Mapping> {
        let RetainedState { memory, handle, .. } = &**self.0.get()?;
        let gpu = &handle.gpu;
        let take = |timeout| Mirrored::fixed(gpu, memory, timeout);
        let mut lease = take(Duration::ZERO);
        let waits_for_others = matches!(
            lease,
            Err(Error::Leased {
                limit: Limit::Bar1,
                ..
            } | Error::BarFull {
                limit: Limit::Share,
                ..
            })
        );
        if waits_for_others {
            // Others may have given BAR1 back since the window shrank.
            gpu.window.regrow_now();
            let patience = if gpu.window.others_can_give_way() {
                GIVING_WAY
            } else {
                Duration::ZERO
            };
            lease = take(patience.min(handle.settings.timeout));
        }
        Ok(self.mapping(lease.map_err(|error| gpu.with_stats(error))?))
    }

    /// Reserves host addresses for all of it, whatever the budget. Slots slide beneath them.
    ///
    /// A load or store through the pointer raises `SIGSEGV` where no slot is resident. This library
    /// handles no signal: see [`Mapping::with_resident`]. A store that does not fault is never lost
    /// to an eviction.
    ///
    /// # Errors
    ///
    /// The process has too little address space.
    pub fn map_sliding(&self) -> Result<Mapping> {
        let RetainedState { memory, handle, .. } = &**self.0.get()?;
        Ok(self.mapping(Mirrored::sliding(&handle.gpu, memory)?))
    }
}

/// Fields drop in order: the slots, and then the memory.
struct MappingState {
    mirrored: Mirrored,
    /// A copy of the retained memory's, which saves a load.
    range: Range<u64>,
    translation: Translation,
    retained: Arc<RetainedState>,
}

impl MappingState {
    #[inline(always)]
    fn slides(&self) -> bool {
        matches!(self.mirrored, Mirrored::Sliding(_))
    }

    /// The code for a few bytes is kept short, since it takes only 150 ns on the bus.
    #[inline(always)]
    fn copy(&self, offset: u64, data: HostData) -> Result<()> {
        let span = range::locate(data.verb(), &self.range, offset, data.len())?;
        if self.slides() || data.len() >= THREADED {
            return self.slide(&span, data);
        }
        // SAFETY: the lease keeps all of the range mapped, and this crate makes no reference to it.
        #[allow(unsafe_code)]
        data.copy(unsafe {
            VolatileSlice::new(self.translation.translate(span.start), range::len(&span))
        });
        Ok(())
    }

    #[inline(never)]
    fn slide(&self, span: &Range<u64>, data: HostData) -> Result<()> {
        let _uncancellable = Uncancellable::begin();
        let handle = &self.retained.handle;
        route::slide(
            handle,
            &self.mirrored.mirror().region,
            span,
            data,
            handle.settings.timeout,
        )
        .map_err(|error| handle.gpu.with_stats(error))
    }
}

/// Host addresses for all of some [`Retained`] memory, which it keeps. Offsets count from the start
/// of that. `pthread_cancel` does not take effect within its reads and writes.
///
/// # Errors
///
/// Each access fails if it is out of bounds, or is made in a forked child. In a sliding mapping it
/// can also fail as a copy by [`Route::Window`](crate::Route::Window) can.
#[derive(derive_more::Debug)]
#[debug("Mapping({} bytes, slides: {})", self.len(), self.0.slides())]
pub struct Mapping(ProcessLocal<MappingState>);

impl Mapping {
    /// The address of its first byte. The rules of [`View::as_mut_ptr`](crate::View::as_mut_ptr)
    /// apply. In a forked child every access faults.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(
            self.0.translation.translate(self.0.range.start) as usize
        )
    }

    /// Its length in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        range::len(&self.0.range)
    }

    /// Copies `bytes` to the GPU and fences them. Worker threads help with a large copy. See
    /// [the errors](Self#errors).
    #[inline(always)]
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.get()?.copy(offset, HostData::Write(bytes))
    }

    /// Fills `out` from the GPU. Worker threads help with a large copy. See [the
    /// errors](Self#errors).
    #[inline(always)]
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0.get()?.copy(offset, HostData::Read(out))
    }

    /// Whether the byte at an offset was resident a moment ago.
    pub fn is_resident(&self, offset: u64) -> bool {
        let is_resident = |state: &MappingState| {
            state
                .mirrored
                .mirror()
                .region
                .is_resident(state.range.start + offset)
        };
        offset < self.len() && self.0.get().is_ok_and(is_resident)
    }

    /// How many slots of a sliding mapping can be resident together now. They are shared with the
    /// GPU's other sliding mappings, so threads whose raw accesses need more than this evict each
    /// other's.
    pub fn slots_that_fit(&self) -> Result<u64> {
        let state = self.0.get()?;
        Ok(state
            .retained
            .handle
            .gpu
            .window
            .scan_slots_that_fit(&state.mirrored.mirror().region))
    }

    /// Runs `work` while the bytes at these offsets are resident, as a handler of faults needs.
    /// Afterwards their slots stay until their space is needed. If the window is too small or too
    /// busy to hold them all, only the last is sure to be resident.
    ///
    /// `work` must be brief and must not call this library, since evictions may be waiting for it.
    /// See [the errors](Self#errors).
    pub fn with_resident<T>(&self, offsets: &[u64], work: impl FnOnce() -> T) -> Result<T> {
        let MappingState {
            mirrored,
            range,
            retained,
            ..
        } = self.0.get()?;
        let region = &mirrored.mirror().region;
        let handle = &retained.handle;
        let locate = |&offset: &u64| range::locate("map", range, offset, 1).map(|span| span.start);
        let addresses = offsets.iter().map(locate).collect::<Result<Vec<_>>>()?;
        let window = &handle.gpu.window;
        let acquire = |at| {
            let acquire = |timeout| window.acquire(region, at, range, timeout);
            let acquired = acquire(Duration::ZERO).or_else(|error| match error {
                // Others may give BAR1 back, but only the program itself can close a descriptor.
                Error::BarFull {
                    limit: Limit::OpenFiles,
                    ..
                } => Err(error),
                _ => acquire(handle.settings.timeout),
            });
            acquired.map_err(|error| handle.gpu.with_stats(error))
        };
        let Some((&last, others)) = addresses.split_last() else {
            return Ok(work());
        };
        // A thread must not wait for a slot while it guards another.
        let mut rounds = 1..ROUNDS;
        loop {
            others.iter().try_for_each(|&at| acquire(at).map(drop))?;
            let _last = acquire(last)?;
            let guards: Option<Vec<_>> = others.iter().map(|&at| window.peek(region, at)).collect();
            if guards.is_some() || rounds.next().is_none() {
                return Ok(work());
            }
        }
    }
}

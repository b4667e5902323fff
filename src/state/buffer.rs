//! What all handles and leases of one buffer share, and the checks that come before each access.
//!
//! Finding adopted memory in the driver can take as long as a hundred engine copies. So such a
//! buffer gets its window only when a lease or the window route asks for it, or the auto route
//! would gain.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{GpuHandle, GpuState, gpu::cpu_layout, swaps::PendingSwaps};
use crate::{
    backend::{Backend, Cpu, CpuSource, PassedOver},
    device::{Memory, Segment},
    error::{Error, Result},
    process::report,
    range,
    window::{FindFreed, Region},
};

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// `Gpu::alloc`.
    Allocated,
    /// A cudarc slice, which we have taken. cudarc does not see the kernels that get it from us.
    #[cfg_attr(not(feature = "cudarc"), allow(dead_code))]
    Slice,
    /// The caller, who frees it, and so must wait for the kernels that use it.
    Caller,
}

impl Origin {
    /// Returns how many bytes of a buffer's range count as allocated by us.
    fn allocated(self, range: &Range<u64>) -> u64 {
        if self == Self::Allocated {
            range::len(range)
        } else {
            0
        }
    }
}

/// How the CPU reaches a buffer.
pub(crate) struct CpuAccess {
    pub backend: Backend,
    pub region: Region<Cpu>,
    pub source: Arc<dyn CpuSource>,
}

/// Fields drop in order, after the slots: the back end's hold on the memory, the memory, the GPU.
pub(crate) struct BufferState {
    /// It is set once the back ends have been asked for a window.
    pub cpu: OnceLock<Result<CpuAccess, PassedOver>>,
    /// About how long that takes. It is set when the auto route first needs it.
    pub attach_time: OnceLock<Duration>,
    /// How many copies the auto route has sent by the engine for want of that.
    pub copies_before_attach: AtomicU64,
    pub swaps: PendingSwaps,
    /// Whether the memory must outlast the work that is queued when the buffer goes.
    pub outlasts_kernels: AtomicBool,
    origin: Origin,
    pub range: Range<u64>,
    pub memory: Arc<Memory>,
    pub handle: Arc<GpuHandle>,
}

impl BufferState {
    pub fn new(handle: Arc<GpuHandle>, memory: Memory, origin: Origin) -> Self {
        handle
            .gpu
            .allocated
            .fetch_add(origin.allocated(&memory.range), Relaxed);

        let state = Self {
            cpu: OnceLock::new(),
            attach_time: OnceLock::new(),
            copies_before_attach: AtomicU64::new(0),
            swaps: PendingSwaps::default(),
            outlasts_kernels: AtomicBool::new(false),
            origin,
            range: memory.range.clone(),
            memory: Arc::new(memory),
            handle,
        };
        if origin == Origin::Allocated {
            // This is cheap compared with the allocation. A failure shows when the window is
            // needed.
            _ = state.cpu(Duration::ZERO);
        }
        state
    }

    #[inline]
    pub fn gpu(&self) -> &GpuState {
        &self.handle.gpu
    }

    /// Returns the device address for code whose kernels we do not see. Unless the caller frees the
    /// memory, it then outlasts them.
    pub fn give_out_address(&self) -> &u64 {
        if self.origin != Origin::Caller && !self.outlasts_kernels.load(Relaxed) {
            self.outlasts_kernels.store(true, Relaxed);
        }
        &self.range.start
    }

    /// Checks that the adopted memory under `span` is still what was adopted.
    #[inline]
    pub fn check_live(&self, span: &Range<u64>) -> Result<()> {
        if !self.memory.is_adopted {
            return Ok(());
        }
        let segments = &self.memory.segments;
        let device = &*self.gpu().device;
        let freed = segments[Segment::touched(segments, span)]
            .iter()
            .find(|segment| segment.is_freed(device));
        match freed {
            Some(segment) => Err(Error::Freed {
                address: segment.range.start,
            }),
            None => Ok(()),
        }
    }

    /// Does that check, and lets go of the old memory if it fails. The caller must hold no slot
    /// guard.
    #[inline]
    pub fn check_live_or_release(&self, span: &Range<u64>) -> Result<()> {
        self.check_live(span)
            .inspect_err(|_| _ = self.gpu().window.release_freed())
    }

    /// Whether our kernel may read all of `span`, or else write it.
    pub fn admits_kernel(&self, span: &Range<u64>, is_read: bool) -> bool {
        let segments = &self.memory.segments;
        let device = &self.gpu().device;
        self.origin == Origin::Allocated
            || segments[Segment::touched(segments, span)]
                .iter()
                .all(|segment| device.admits_kernel(segment.range.start, is_read))
    }

    /// Readies a checked range for access: it is live, and earlier swaps on it have ended.
    #[inline]
    pub fn prepare(&self, span: &Range<u64>) -> Result<()> {
        self.check_live_or_release(span)?;
        self.swaps.wait_for(span)
    }

    /// Returns the buffer's window, or the reasons that it has none. The first call may have to
    /// wait for a page of BAR1, up to `timeout`.
    #[inline]
    pub fn cpu(&self, timeout: Duration) -> Result<&CpuAccess> {
        let attached = match self.cpu.get() {
            Some(attached) => attached,
            None => self.attach(timeout)?,
        };
        Ok(attached.as_ref()?)
    }

    /// Returns the buffer's region, if it has a window already. Otherwise it has no slot.
    #[inline]
    pub fn region(&self) -> Option<&Region<Cpu>> {
        Some(&self.cpu.get()?.as_ref().ok()?.region)
    }

    /// Threads that come together each ask the back ends, so that none waits for another's timeout.
    #[cold]
    fn attach(&self, timeout: Duration) -> Result<&Result<CpuAccess, PassedOver>> {
        let gpu = self.gpu();
        let attached = self
            .handle
            .attach(&self.memory, self.handle.settings.backend, timeout)?;
        let mut is_first = false;
        let attached = self.cpu.get_or_init(|| {
            is_first = true;
            attached.map(|(backend, source)| {
                let region = gpu
                    .window
                    .add_region(cpu_layout(&self.memory, gpu.window.page()), source.clone());
                self.watch_for_frees(&region, Some(source.clone()));
                CpuAccess {
                    backend,
                    region,
                    source,
                }
            })
        });
        if is_first && let Err(reasons) = attached {
            let address = self.range.start;
            let reasons = reasons.clone();
            report(move || tracing::info!(address, %reasons, "fallback: no window"));
        }
        Ok(attached)
    }

    /// Has the window unmap a region's slots, and a CPU source let go, where the owner frees the
    /// memory. Until then they keep it from being returned.
    pub fn watch_for_frees<K>(&self, region: &Region<K>, source: Option<Arc<dyn CpuSource>>) {
        if !self.memory.is_adopted {
            return;
        }
        let memory = self.memory.clone();
        let device = self.gpu().device.clone();
        let find_freed: FindFreed = Box::new(move || {
            let is_freed = |segment: &&Segment| segment.is_freed(&*device);
            let freed: Vec<_> = memory
                .segments
                .iter()
                .filter(is_freed)
                .map(|segment| segment.range.clone())
                .collect();
            if let Some(source) = &source {
                for range in &freed {
                    source.release(range);
                }
            }
            freed
        });
        self.gpu().window.watch(region, find_freed);
    }
}

impl Drop for BufferState {
    fn drop(&mut self) {
        if let Some(region) = self.region() {
            self.gpu().window.remove_region(region);
        }
        let allocated = self.origin.allocated(&self.range);
        if self.outlasts_kernels.load(Relaxed) && !self.range.is_empty() {
            self.gpu()
                .pending_frees
                .keep(&self.gpu().device, &self.memory, allocated);
        }
        self.gpu().allocated.fetch_sub(allocated, Relaxed);
        self.gpu().host_memory.release_some_finished();
    }
}

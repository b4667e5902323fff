//! What all handles and leases of one buffer share, and the checks that come before each access.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    GpuHandle, GpuState, attach::CpuAccess, changes::ChangeTracker, pending_frees::PendingFree,
    swaps::PendingSwaps,
};
use crate::{
    backend::PassedOver,
    device::{Memory, Segment},
    error::{Error, Result},
    range,
};

/// Fields drop in order, after the slots: the back end's hold on the memory, the memory, the GPU.
pub(crate) struct BufferState {
    /// It is set once the back ends have been asked for a window.
    pub(super) cpu: OnceLock<Result<CpuAccess, PassedOver>>,
    /// About how long that takes. It is set when the auto route first needs it.
    pub(super) attach_time: OnceLock<Duration>,
    /// How many copies the auto route has sent by the engine for want of that.
    pub(super) copies_before_attach: AtomicU64,
    pub(crate) swaps: PendingSwaps,
    pub(crate) changes: ChangeTracker,
    /// Whether the memory must outlast the work that is queued when the buffer goes.
    pub(crate) outlasts_kernels: AtomicBool,
    /// The bytes that count as allocated by us.
    allocated: u64,
    pub(crate) range: Range<u64>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) handle: Arc<GpuHandle>,
}

impl BufferState {
    /// `allocated_here` says whether the memory is from `Gpu::alloc`.
    pub(crate) fn new(handle: Arc<GpuHandle>, memory: Memory, allocated_here: bool) -> Self {
        let allocated = if allocated_here { range::len(&memory.range) } else { 0 };
        handle.gpu.allocated.fetch_add(allocated, Relaxed);
        let (range, memory) = (memory.range.clone(), Arc::new(memory));
        let state = Self {
            cpu: OnceLock::new(),
            attach_time: OnceLock::new(),
            copies_before_attach: AtomicU64::new(0),
            swaps: PendingSwaps::default(),
            changes: ChangeTracker::default(),
            outlasts_kernels: AtomicBool::new(false),
            allocated,
            range,
            memory,
            handle,
        };
        if allocated_here {
            // This is cheap compared with the allocation. A failure shows when the window is needed.
            _ = state.cpu(Duration::ZERO);
        }
        state
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &GpuState {
        &self.handle.gpu
    }

    /// Checks that the adopted memory under `span` is still what was adopted.
    #[inline]
    pub(crate) fn check_live(&self, span: &Range<u64>) -> Result<()> {
        if !self.memory.may_be_freed() {
            return Ok(());
        }
        let (segments, device) = (&self.memory.segments, &*self.gpu().device);
        let freed =
            segments[Segment::touched(segments, span)].iter().find(|segment| segment.is_freed(device));
        freed.map_or(Ok(()), |segment| Err(Error::Freed { address: segment.range.start }))
    }

    /// Readies a checked range for access: it is live, and earlier swaps on it have ended.
    #[inline]
    pub(crate) fn prepare(&self, span: &Range<u64>) -> Result<()> {
        self.check_live(span).inspect_err(|_| _ = self.gpu().window.release_freed())?;
        self.swaps.wait_for(span)
    }

    /// Whether a CPU lease, a swap or a NIC could write to `span` without the change being recorded.
    pub(crate) fn may_change_unseen(&self, span: &Range<u64>) -> bool {
        self.changes.is_open_to_a_nic()
            || !self.swaps.is_empty()
            || self.region().is_some_and(|region| self.gpu().window.is_leased(region, span))
    }
}

impl Drop for BufferState {
    fn drop(&mut self) {
        if let Some(region) = self.region() {
            self.gpu().window.remove_region(region);
        }
        if self.outlasts_kernels.load(Relaxed)
            && !self.range.is_empty()
            && let Some(work) = self.gpu().device.clone().queued_work()
        {
            self.gpu().pending_frees.add(PendingFree {
                work,
                _memory: self.memory.clone(),
                allocated: self.allocated,
            });
        }
        self.gpu().allocated.fetch_sub(self.allocated, Relaxed);
        self.gpu().host_memory.release_some_finished();
    }
}

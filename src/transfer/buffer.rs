//! What all handles and leases of one buffer share, and the checks that come before each access.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{GpuHandle, GpuState, changes::ChangeTracker, swaps::PendingSwaps};
use crate::{
    backend::{Backend, Cpu, CpuSource, PassedOver},
    device::{Memory, Segment},
    error::{Error, Result},
    process::report,
    range,
    window::{Layout, Region},
};

/// How the CPU reaches a buffer.
pub(crate) struct CpuAccess {
    pub(crate) backend: Backend,
    pub(crate) region: Region<Cpu>,
    pub(crate) source: Arc<dyn CpuSource>,
    /// How many of the source's unflushed unmaps a later flush has covered.
    pub(super) flushed_unmaps: AtomicU64,
}

/// Fields drop in order, after the slots: the back end's hold on the memory, the memory, the GPU.
pub(crate) struct BufferState {
    cpu: Result<CpuAccess, PassedOver>,
    pub(crate) swaps: PendingSwaps,
    pub(crate) changes: ChangeTracker,
    /// The bytes that count as allocated by us.
    allocated: u64,
    pub(crate) range: Range<u64>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) handle: Arc<GpuHandle>,
}

impl BufferState {
    /// `allocated_here` says whether the memory is from `Gpu::alloc`.
    pub(crate) fn new(handle: Arc<GpuHandle>, memory: Memory, allocated_here: bool) -> Self {
        let gpu = &handle.gpu;
        let cpu = gpu.backends.attach(&memory, handle.settings.backend).map(|(backend, source)| {
            let region = gpu.window.add_region(cpu_layout(&memory, gpu.window.page()), source.clone());
            CpuAccess { backend, region, source, flushed_unmaps: AtomicU64::new(0) }
        });
        if let Err(reasons) = &cpu {
            let (address, reasons) = (memory.range.start, reasons.clone());
            report(move || tracing::info!(address, %reasons, "fallback: no window"));
        }
        let allocated = if allocated_here { range::len(&memory.range) } else { 0 };
        gpu.allocated.fetch_add(allocated, Relaxed);
        let (range, memory) = (memory.range.clone(), Arc::new(memory));
        Self {
            cpu,
            swaps: PendingSwaps::default(),
            changes: ChangeTracker::default(),
            allocated,
            range,
            memory,
            handle,
        }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &GpuState {
        &self.handle.gpu
    }

    /// Returns the buffer's window, or the reasons that it has none.
    #[inline]
    pub(crate) fn cpu(&self) -> Result<&CpuAccess> {
        Ok(self.cpu.as_ref()?)
    }

    #[inline]
    pub(super) fn cpu_if_mapped(&self) -> Option<&CpuAccess> {
        self.cpu.as_ref().ok()
    }

    #[inline]
    pub(super) fn region(&self) -> Option<&Region<Cpu>> {
        self.cpu_if_mapped().map(|cpu| &cpu.region)
    }

    /// Checks that the adopted memory under `span` is still what was adopted.
    #[inline]
    pub(crate) fn check_live(&self, span: &Range<u64>) -> Result<()> {
        if !self.memory.may_be_freed() {
            return Ok(());
        }
        let (segments, device) = (&self.memory.segments, &self.gpu().device);
        let is_freed = |segment: &&Segment| device.allocation_id(segment.range.start) != Some(segment.id);
        let freed = segments[Segment::touched(segments, span)].iter().find(is_freed);
        freed.map_or(Ok(()), |segment| Err(Error::Freed { address: segment.range.start }))
    }

    /// Readies a checked range for access: it is live, and earlier swaps on it have ended.
    #[inline]
    pub(crate) fn prepare(&self, span: &Range<u64>) -> Result<()> {
        self.check_live(span)?;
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
        self.gpu().allocated.fetch_sub(self.allocated, Relaxed);
        self.gpu().host_memory.release_some_finished();
    }
}

/// A page that the buffer only partly covers may hold another adopted buffer too. It gets a slot
/// of its own, since a pin that overlaps a longer one keeps all of that one mapped.
pub(crate) fn cpu_layout(memory: &Memory, page: u64) -> Layout {
    let Range { start, end } = memory.range;
    let cuts = vec![start.next_multiple_of(page), range::floor(end, page)];
    Layout { range: start..end, allocation_boundaries: memory.allocation_boundaries(), cuts, cached: true }
}

//! Gives a buffer its window, when it first needs one.
//!
//! Finding adopted memory in the driver can take as long as a hundred engine copies. So it is put off
//! until a lease or the window route asks for it, or until the auto route would gain by it.

use std::{ops::Range, sync::Arc, time::Duration};

use super::{BufferState, GpuHandle, GpuState};
use crate::{
    backend::{Attached, Backend, Cpu, CpuSource, PassedOver, Prover, SlotCheck, Source},
    device::{Memory, Segment},
    error::Result,
    process::report,
    range,
    window::{FindFreed, Layout, Region},
};

/// How the CPU reaches a buffer.
pub(crate) struct CpuAccess {
    pub(crate) backend: Backend,
    pub(crate) region: Region<Cpu>,
    pub(crate) source: Arc<dyn CpuSource>,
}

/// A page that the buffer only partly covers may hold another adopted buffer too. It gets a slot
/// of its own, since a pin that overlaps a longer one keeps all of that one mapped.
fn cpu_layout(memory: &Memory, page: u64) -> Layout {
    let Range { start, end } = memory.range;
    let cuts = vec![start.next_multiple_of(page), range::floor(end, page)];
    Layout {
        range: start..end,
        allocation_boundaries: memory.allocation_boundaries(),
        cuts,
        cached: true,
    }
}

impl GpuState {
    /// Runs `work` on a region over `memory` that lasts only as long.
    pub(crate) fn with_region<T>(
        &self,
        memory: &Memory,
        source: Arc<dyn Source<Cpu>>,
        work: impl FnOnce(&Region<Cpu>) -> T,
    ) -> T {
        let region = self
            .window
            .add_region(cpu_layout(memory, self.window.page()), source);
        let result = work(&region);
        self.window.remove_region(&region);
        result
    }
}

impl GpuHandle {
    /// Offers memory to the back ends, or to one. A proof may wait up to `timeout` for a page of BAR1.
    pub(crate) fn attach(
        &self,
        memory: &Memory,
        only: Option<Backend>,
        timeout: Duration,
    ) -> Result<Attached> {
        let gpu = &self.gpu;
        let with_slot =
            |scratch: &Memory, source: Arc<dyn CpuSource>, span: &Range<u64>, check: SlotCheck| {
                gpu.with_region(scratch, source, |region| {
                    check(
                        gpu.window
                            .acquire(region, span.start, span, timeout)?
                            .info()
                            .translation,
                    )
                })
            };
        let prover = Prover {
            allowed: self.settings.lookups,
            with_slot: &with_slot,
        };
        gpu.backends
            .attach(memory, only, &prover)
            .map_err(|error| gpu.with_stats(error))
    }
}

impl BufferState {
    /// Returns the buffer's window, or the reasons that it has none. The first call may have to wait for
    /// a page of BAR1, up to `timeout`.
    #[inline]
    pub(crate) fn cpu(&self, timeout: Duration) -> Result<&CpuAccess> {
        let attached = match self.cpu.get() {
            Some(attached) => attached,
            None => self.attach(timeout)?,
        };
        Ok(attached.as_ref()?)
    }

    /// The buffer's window, if it has one already. Otherwise it has no slot.
    #[inline]
    pub(super) fn cpu_if_attached(&self) -> Option<&CpuAccess> {
        self.cpu.get()?.as_ref().ok()
    }

    #[inline]
    pub(crate) fn region(&self) -> Option<&Region<Cpu>> {
        self.cpu_if_attached().map(|cpu| &cpu.region)
    }

    /// Threads that come together each ask the back ends, so that none waits for another's timeout.
    #[cold]
    fn attach(&self, timeout: Duration) -> Result<&Result<CpuAccess, PassedOver>> {
        let (gpu, attached) = (
            self.gpu(),
            self.handle
                .attach(&self.memory, self.handle.settings.backend, timeout)?,
        );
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
            let (address, reasons) = (self.range.start, reasons.clone());
            report(move || tracing::info!(address, %reasons, "fallback: no window"));
        }
        Ok(attached)
    }

    /// Has the window unmap a region's slots, and a CPU source let go, where the owner frees the memory.
    /// Until then they keep it from being returned.
    pub(crate) fn watch_for_frees<K>(
        &self,
        region: &Region<K>,
        source: Option<Arc<dyn CpuSource>>,
    ) {
        if !self.memory.is_adopted {
            return;
        }
        let (memory, device) = (self.memory.clone(), self.gpu().device.clone());
        let find_freed: FindFreed = Box::new(move || {
            let is_freed = |segment: &&Segment| segment.is_freed(&*device);
            let freed: Vec<_> = memory
                .segments
                .iter()
                .filter(is_freed)
                .map(|segment| segment.range.clone())
                .collect();
            source
                .iter()
                .for_each(|source| freed.iter().for_each(|range| source.release(range)));
            freed
        });
        self.gpu().window.watch(region, find_freed);
    }
}

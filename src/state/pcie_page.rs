//! A scratch page that the CPU reads over PCIe, on a platform where it would use a coherent link.
//!
//! There, a NIC that has the PCIe mapping writes by one path, and the CPU signals the GPU by
//! another. CUDA gives no order between the two, and its flush does nothing. A read over PCIe
//! cannot pass the writes, so it does flush them. The page is an ordinary slot of the window.

use std::{
    io,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{GpuState, gpu::cpu_layout};
use crate::{
    backend::{Backend, Cpu},
    device::Memory,
    error::{Error, ErrorKind, Result},
    window::{Region, SlotGuard, Window},
};

struct Scratch {
    window: Arc<Window>,
    region: Region<Cpu>,
    memory: Memory,
}

impl Scratch {
    /// Allocates the page and maps it once. The inner error says why this machine never can.
    fn new(gpu: &GpuState, timeout: Duration) -> Result<Result<Self, String>> {
        if let Err(error) = gpu.backends.require(Backend::Gdrcopy) {
            return Ok(Err(error.to_string()));
        }
        let memory = gpu.device.clone().alloc(1)?;
        let Some(source) = gpu.backends.attach_over_pcie(&memory) else {
            return Ok(Err(
                "gdrcopy is older than 2.5, or cannot pin our memory".into()
            ));
        };
        let layout = cpu_layout(&memory, gpu.window.page());
        let scratch = Self {
            window: gpu.window.clone(),
            region: gpu.window.add_region(layout, source),
            memory,
        };
        match scratch.acquire(timeout).map(drop) {
            Ok(()) => Ok(Ok(scratch)),
            Err(error) if error.kind() == ErrorKind::Call => Ok(Err(error.to_string())),
            Err(error) => Err(error),
        }
    }

    fn acquire(&self, timeout: Duration) -> Result<(SlotGuard<'_>, Range<u64>)> {
        let at = self.memory.range.start;
        let byte = at..at + 1;
        Ok((self.window.acquire(&self.region, at, &byte, timeout)?, byte))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.window.remove_region(&self.region);
    }
}

/// A GPU's page, which is allocated on first use; or the reason that this machine can have none.
#[derive(Default)]
pub(crate) struct PciePage(OnceLock<Result<Scratch, String>>);

impl PciePage {
    /// Guards the page's slot, and returns the device addresses of a byte in it.
    pub fn acquire(
        &self,
        gpu: &GpuState,
        timeout: Duration,
    ) -> Result<(SlotGuard<'_>, Range<u64>)> {
        let scratch = match self.0.get() {
            Some(scratch) => scratch,
            // Mapping can evict a slot and so run a registrar's code, which rules out a lock here.
            // Threads that race each make a page, and the first one stays.
            None => {
                let made = Scratch::new(gpu, timeout)?;
                self.0.get_or_init(|| made)
            }
        };
        let scratch = scratch.as_ref().map_err(|reason| Error::Call {
            call: "flushing a NIC's writes through the PCIe mapping",
            cause: io::Error::other(reason.clone()),
            remedy: "install gdrcopy 2.5 or later, or do without that mapping",
        })?;
        scratch.acquire(timeout)
    }
}

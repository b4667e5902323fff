//! The public handle to the simulator.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{Simulator, join_ledger};
use crate::{
    device::ledger::Ledger,
    error::{Error, Result},
    stats::Bar1,
};

/// A call into the simulated driver, which can be delayed or made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Allocating device memory.
    Alloc,
    /// Freeing it.
    Free,
    /// Taking BAR1 space.
    Pin,
    /// Mapping a pin for the CPU.
    Map,
    /// Unmapping it.
    Unmap,
    /// Returning BAR1 space.
    Unpin,
    /// One piece of work for the copy engine.
    Copy,
    /// Page-locking host memory.
    PageLock,
    /// One launch of the kernel that scatters and gathers.
    Launch,
}

/// What a simulated GPU holds. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Device memory, in whole pages.
    pub allocated: u64,
    /// BAR1 space.
    pub pinned: u64,
    /// The highest that `pinned` has been.
    pub peak_pinned: u64,
    /// The most that all simulators on a [shared aperture](SimBuilder::shared_aperture) have held
    /// together, just after a pin of this one.
    pub peak_pinned_by_all: u64,
    /// Live pins.
    pub pins: u64,
    /// Live CPU mappings.
    pub mappings: u64,
    /// Page-locked host memory.
    pub page_locked: u64,
}

/// Sets up a [`Sim`]. The defaults are those of an RTX A4000.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    pub(super) memory: u64,
    pub(super) pinnable: u64,
    pub(super) page: u64,
    pub(super) can_pin: bool,
    pub(super) pin_cap: bool,
    pub(super) shared: Option<PathBuf>,
}

impl SimBuilder {
    /// The most device memory, and the largest aperture, that can be simulated.
    const MAX: u64 = 1 << 42;

    /// Device memory: 16 GiB by default, and at most 4 TiB. Only what is used takes host memory.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// How much can be pinned under the [cap](Self::pin_cap): 220 MiB by default. BAR1 is 36 MiB
    /// larger, and the driver maps 4 MiB of it for itself.
    pub fn pinnable(mut self, bytes: u64) -> Self {
        self.pinnable = bytes;
        self
    }

    /// Whether pins are capped at 36 MiB less than BAR1, as those of gdrcopy and nvidia-peermem
    /// are. With `false` they can take BAR1 to zero, as the `driver` back end and dma-buf can.
    ///
    /// The default is `true`. It is stricter than a real driver, whose cap is for each process:
    /// here a tenant and the other simulators on a shared aperture count against it too.
    pub fn pin_cap(mut self, capped: bool) -> Self {
        self.pin_cap = capped;
        self
    }

    /// The GPU's page size: a power of two from 64 KiB, the default, to 2 MiB.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page = bytes;
        self
    }

    /// With `false`, the GPU cannot pin at all, like a GeForce card.
    pub fn can_pin(mut self, can_pin: bool) -> Self {
        self.can_pin = can_pin;
        self
    }

    /// Shares the aperture with up to 255 other simulators, in any process, that name this file.
    /// The file is created if need be, and nothing is written to it.
    pub fn shared_aperture(mut self, path: impl Into<PathBuf>) -> Self {
        self.shared = Some(path.into());
        self
    }

    /// Makes the simulated GPU.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the system gives no memory file.
    pub fn build(self) -> Result<Sim> {
        if !self.page.is_power_of_two() || !(64 << 10..=2 << 20).contains(&self.page) {
            return Err(Error::invalid(
                "page size",
                format!("{} is not a power of two from 64 KiB to 2 MiB", self.page),
            ));
        }
        if self.memory < self.page || self.memory.max(self.pinnable) > Self::MAX {
            let reason = format!(
                "{} bytes of memory with {} pinnable; the range is one page to 4 TiB",
                self.memory, self.pinnable
            );
            return Err(Error::invalid("simulator size", reason));
        }
        let shared = self
            .shared
            .as_deref()
            .map(|path| join_ledger(path, Ledger::SIMULATORS))
            .transpose()
            .map_err(|cause| Error::Call {
                call: "sharing the simulated aperture",
                cause,
                remedy: "name a file that this user can write",
            })?;
        Ok(Sim(Arc::new(Simulator::new(self, shared)?)))
    }

    pub(super) fn bar1_size(&self) -> u64 {
        self.pinnable + Bar1::PIN_RESERVE
    }
}

/// A simulated GPU with a small BAR1, for testing without hardware.
///
/// Its memory is a sparse file that is really mapped and unmapped, so a use after eviction faults.
/// Clones are handles to the same GPU. Its speed says nothing about a real one's. A forked child
/// cannot open, read or write an inherited one, and its other methods do nothing there.
///
/// ```
/// use gdr_window::{Gpu, Route, sim::Sim};
///
/// let sim = Sim::new()?;
/// let gpu = Gpu::builder().sim(&sim).route(Route::Window).open()?;
/// let buffer = gpu.alloc(1 << 30)?;
/// sim.set_tenant(219 << 20); // another program takes nearly all of BAR1
/// buffer.fill(0..8 << 20, 7)?;
/// assert!(sim.counts().peak_pinned <= 1 << 20);
/// # Ok::<(), gdr_window::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Sim({:?})", self.0.settings)]
pub struct Sim(pub(crate) Arc<Simulator>);

impl Sim {
    /// A simulated RTX A4000.
    ///
    /// # Errors
    ///
    /// The system gives no memory file.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from an RTX A4000.
    pub fn builder() -> SimBuilder {
        SimBuilder {
            memory: 16 << 30,
            pinnable: Bar1::A4000.pinnable,
            page: 64 << 10,
            can_pin: true,
            pin_cap: true,
            shared: None,
        }
    }

    /// What it holds now.
    pub fn counts(&self) -> Counts {
        self.0.with_state(|state| state.counts).unwrap_or_default()
    }

    /// How often a call has been made, successfully or not.
    pub fn calls(&self, call: Call) -> u64 {
        self.0
            .with_state(|state| state.call_state(call).made)
            .unwrap_or(0)
    }

    /// Lets another program hold this much BAR1. Our pins stay; new ones must fit beside it.
    pub fn set_tenant(&self, bytes: u64) {
        self.0.with_state(|state| state.tenant = bytes);
    }

    /// Fragments the aperture, so that no pin larger than this succeeds. `None` lifts that.
    pub fn set_largest_pin(&self, bytes: Option<u64>) {
        self.0.with_state(|state| state.largest_pin = bytes);
    }

    /// Makes a call take `fixed`, plus `per_mib` for each MiB. Pins, maps, unmaps and unpins take
    /// turns, as under the real driver's lock.
    pub fn set_delay(&self, call: Call, fixed: Duration, per_mib: Duration) {
        self.0
            .with_state(|state| state.call_state(call).delay = (fixed, per_mib));
    }

    /// After `skip` more of these calls, fails the next `times` with an I/O error. This replaces
    /// any earlier plan for the call. A failed free, unmap or unpin still releases what it held.
    pub fn fail(&self, call: Call, skip: u64, times: u64) {
        self.0.with_state(|state| {
            let call = state.call_state(call);
            let first = call.made.saturating_add(skip);
            call.failing = first..first.saturating_add(times);
        });
    }

    /// Reads device memory as a kernel would, past any window.
    ///
    /// # Errors
    ///
    /// The range is not inside one allocation.
    pub fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        self.0.generation.check()?;
        self.0.read(address, out)
    }

    /// Writes device memory as a kernel would, past any window.
    ///
    /// # Errors
    ///
    /// The range is not inside one allocation.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.0.generation.check()?;
        self.0.write(address, bytes)
    }
}

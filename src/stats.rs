//! Figures about the window and the aperture.

use std::fmt;

/// Formats a byte count in binary units.
pub(crate) fn size(bytes: u64) -> impl fmt::Display {
    bytesize::ByteSize(bytes).display().iec()
}

/// What this process holds and has done on one GPU. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The most BAR1 that the process may hold. A default budget grows if other programs leave.
    pub budget: u64,
    /// What the window keeps to now: less than the budget while the driver has less to give, or
    /// other processes take their shares.
    pub limit: u64,
    /// BAR1 held now, by CPU and NIC slots, counting those being mapped or unmapped.
    pub mapped: u64,
    /// The highest that `mapped` has been.
    pub peak_mapped: u64,
    /// The part of `mapped` that is under leases.
    pub leased: u64,
    /// Slots held now.
    pub slots: u64,
    /// Accesses and leases that found their slot resident.
    pub hits: u64,
    /// Accesses and leases that had to map their slot, or wait.
    pub misses: u64,
    /// Slots mapped.
    pub maps: u64,
    /// The part of `maps` that was mapped in the background, ahead of a scan.
    pub maps_ahead: u64,
    /// Slots unmapped, for any reason.
    pub unmaps: u64,
    /// The part of `unmaps` that made room for other slots.
    pub evictions: u64,
    /// Times that BAR1 or a registrar had no space for us, so that the window shrank.
    pub refusals: u64,
    /// GPU memory from `Gpu::alloc` that buffers hold, or that waits for kernels before it is
    /// freed.
    pub allocated: u64,
    /// The part of `allocated` that no buffer holds, and that waits for kernels before it is freed.
    pub pending_free: u64,
    /// Bytes that the GPU copied, with its copy engine or with our kernel.
    pub engine_bytes: u64,
    /// The part of `engine_bytes` that our kernel scattered or gathered.
    pub kernel_bytes: u64,
    /// Page-locked host memory in the engine's staging buffers.
    pub staging: u64,
    /// Times that page-locking failed, so that the engine used smaller chunks or none.
    pub page_lock_failures: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} mapped in {} slots of a {} budget",
            size(self.mapped),
            self.slots,
            size(self.budget)
        )?;
        if self.limit < self.budget {
            write!(f, " (shrunk to {})", size(self.limit))?;
        }
        write!(
            f,
            ", peak {}, {} leased; ",
            size(self.peak_mapped),
            size(self.leased)
        )?;
        write!(f, "{} hits, {} misses, ", self.hits, self.misses)?;
        write!(
            f,
            "{} maps, {} unmaps, {} refusals; ",
            self.maps, self.unmaps, self.refusals
        )?;
        write!(
            f,
            "{} allocated, {} by engine",
            size(self.allocated),
            size(self.engine_bytes)
        )?;
        if self.page_lock_failures > 0 {
            write!(
                f,
                "; page-locking failed, so staging is {}",
                size(self.staging)
            )?;
        }
        Ok(())
    }
}

/// Who chose a budget, which decides how much of BAR1 its window leaves free.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BudgetKind {
    Default,
    /// The program or the administrator gave it.
    Explicit,
}

/// A GPU's BAR1 aperture, as the driver counts it over all processes. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bar1 {
    /// The aperture's size.
    pub total: u64,
    /// What nobody has mapped.
    pub free: u64,
    /// The part of `free` that gdrcopy or nvidia-peermem could pin. The driver caps one process's
    /// pins of those kinds at 36 MiB less than `total`. The `driver` back end and dma-buf can take
    /// all of `free`.
    pub pinnable: u64,
    /// The longest run of free addresses.
    pub(crate) largest_free: u64,
}

impl Bar1 {
    /// By how much the cap on gdrcopy's and nvidia-peermem's pins falls short of the aperture.
    pub(crate) const PIN_RESERVE: u64 = 36 << 20;
    /// What the driver maps for itself on an idle card.
    pub(crate) const DRIVER_OWN: u64 = 4 << 20;

    /// What all windows together leave free, whatever their budgets, since a full BAR1 can lock up
    /// a desktop. It is what a process leaves that pins all that gdrcopy can on an idle card.
    pub(crate) const LEAST_HEADROOM: u64 = Self::PIN_RESERVE - Self::DRIVER_OWN;
    /// How much of that a window may take all the same for its copies, and again for its leases, to
    /// make progress.
    pub(crate) const PROGRESS: u64 = 2 << 20;

    /// An idle RTX A4000's aperture.
    pub(crate) const A4000: Self = Self::idle(256 << 20);

    pub(crate) const fn new(total: u64, free: u64) -> Self {
        let cap = total.saturating_sub(Self::PIN_RESERVE);
        Self {
            total,
            free,
            pinnable: if free < cap { free } else { cap },
            largest_free: free,
        }
    }

    /// An aperture that no process uses.
    pub(crate) const fn idle(total: u64) -> Self {
        Self::new(total, total.saturating_sub(Self::DRIVER_OWN))
    }

    /// Counts `pinned` bytes of this process against the cap on pins.
    pub(crate) fn after_pins(self, pinned: u64) -> Self {
        Self {
            pinnable: self
                .pinnable
                .min(self.total.saturating_sub(Self::PIN_RESERVE + pinned)),
            ..self
        }
    }

    /// Whether a pin of `len` bytes could fail for lack of space. The space may have changed since
    /// the pin, and this process's other pins count against the cap, so this allows a wide margin.
    pub(crate) fn may_refuse(&self, len: u64) -> bool {
        self.largest_free < 2 * (len + Self::PIN_RESERVE)
    }

    /// What default budgets leave free where they can.
    pub(crate) fn headroom(&self) -> u64 {
        (self.total / 16).max(64 << 20)
    }

    /// Returns how much windows may hold together under budgets of this kind, if they hold `held`
    /// now. Where there is little space, default budgets leave half of it, if that is more than any
    /// budget leaves.
    pub(crate) fn usable(&self, kind: BudgetKind, held: u64) -> u64 {
        let space = self.free + held;
        let most = space
            .saturating_sub(Self::LEAST_HEADROOM)
            .max(Self::PROGRESS.min(space / 2));
        match kind {
            BudgetKind::Default => most.min(space - self.headroom().min(space / 2)),
            BudgetKind::Explicit => most,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usable_space_leaves_headroom() {
        let usable = |total: u64, free: u64, held: u64| {
            Bar1::new(total << 20, free << 20).usable(BudgetKind::Default, held << 20) >> 20
        };
        assert_eq!([usable(256, 252, 0), usable(256, 64, 188)], [188; 2]);
        assert_eq!(
            [usable(256, 100, 0), usable(256, 40, 0), usable(256, 0, 20)],
            [50, 8, 2]
        );
        let explicit =
            |free: u64| Bar1::new(256 << 20, free << 20).usable(BudgetKind::Explicit, 0) >> 20;
        assert_eq!([252, 100, 33, 2].map(explicit), [220, 68, 2, 1]);
        assert_eq!(usable(32768, 32768, 0), 30720);
    }

    #[test]
    fn the_36_mib_are_a_cap_on_pins_and_not_a_reserve_of_free_space() {
        let pinnable = |free: u64, own: u64| {
            Bar1::new(256 << 20, free << 20)
                .after_pins(own << 20)
                .pinnable
                >> 20
        };
        assert_eq!(
            [
                pinnable(252, 0),
                pinnable(32, 220),
                pinnable(100, 0),
                pinnable(20, 0)
            ],
            [220, 0, 100, 20]
        );
    }
}

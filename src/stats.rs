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
    /// The most BAR1 that the process may hold.
    pub budget: u64,
    /// What the window keeps to now: less than the budget while the driver has less to give.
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
    /// The part of `maps` that was mapped in the background, ahead of a stream.
    pub maps_ahead: u64,
    /// Slots unmapped, for any reason.
    pub unmaps: u64,
    /// The part of `unmaps` that made room for other slots.
    pub evictions: u64,
    /// Times that the driver or a registrar had no space, so that the window shrank.
    pub refusals: u64,
    /// GPU memory held by buffers from `Gpu::alloc`.
    pub allocated: u64,
    /// Bytes that travelled by the copy engine.
    pub engine_bytes: u64,
    /// Page-locked host memory in the engine's staging buffers.
    pub staging: u64,
    /// Times that page-locking failed, so that the engine used smaller chunks or none.
    pub page_lock_failures: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} mapped in {} slots of a {} budget", size(self.mapped), self.slots, size(self.budget))?;
        if self.limit < self.budget {
            write!(f, " (shrunk to {})", size(self.limit))?;
        }
        write!(f, ", peak {}, {} leased; ", size(self.peak_mapped), size(self.leased))?;
        write!(f, "{} hits, {} misses, ", self.hits, self.misses)?;
        write!(f, "{} maps, {} unmaps, {} refusals; ", self.maps, self.unmaps, self.refusals)?;
        write!(f, "{} allocated, {} by engine", size(self.allocated), size(self.engine_bytes))?;
        if self.page_lock_failures > 0 {
            write!(f, "; page-locking failed, so staging is {}", size(self.staging))?;
        }
        Ok(())
    }
}

/// A GPU's BAR1 aperture, as the driver counts it over all processes. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bar1 {
    /// The aperture's size.
    pub total: u64,
    /// What nobody has mapped.
    pub free: u64,
    /// The part of `free` that the driver lets a process pin.
    pub pinnable: u64,
}

impl Bar1 {
    /// What the driver keeps free for itself. With the 4 MiB that it maps, this is the 36 MiB
    /// that an RTX A4000 never gives.
    pub(crate) const RESERVED: u64 = 32 << 20;

    /// An idle RTX A4000's aperture.
    pub(crate) const A4000: Self = Self::new(256 << 20, 252 << 20);

    pub(crate) const fn new(total: u64, free: u64) -> Self {
        Self { total, free, pinnable: free.saturating_sub(Self::RESERVED) }
    }

    /// Whether a pin of `len` bytes could fail for lack of space. Free space may be fragmented, and
    /// may have changed since the pin, so this allows a wide margin.
    pub(crate) fn may_refuse(&self, len: u64) -> bool {
        self.pinnable < 2 * len + Self::RESERVED
    }

    /// What can be pinned while leaving headroom, since a full BAR1 can lock up a desktop.
    pub(crate) fn spare(&self) -> u64 {
        let headroom = (self.total / 16).max(64 << 20).min(self.free / 2);
        self.pinnable.min(self.free - headroom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_space_leaves_headroom() {
        let spare = |total: u64, free: u64| Bar1::new(total << 20, free << 20).spare() >> 20;
        assert_eq!(spare(256, 252), 188);
        assert_eq!(spare(256, 100), 50);
        assert_eq!(spare(256, 40), 8);
        assert_eq!(spare(256, 20), 0);
        assert_eq!(spare(32768, 32768), 30720);
    }
}

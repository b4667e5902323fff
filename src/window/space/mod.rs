//! How much of BAR1 the window may take now, beside everything else on the GPU.

mod fair_share;
mod peers;

use std::sync::Arc;

use self::peers::Peers;
use crate::{
    backend::{MapError, Slot},
    device::ledger::Ledger,
    stats::Bar1,
};

/// What the window holds, and what it has asked for since the last reading.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub(super) mapped: u64,
    pub(super) leased: u64,
    /// The most that leases have held or waited for together.
    pub(super) peak_leases: u64,
    /// Whether it has had to evict, or been refused.
    pub(super) was_short: bool,
}

/// What the window may hold, from one reading of BAR1.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// What it could hold if no other process's window took a share.
    pub(super) alone: u64,
    pub(super) now: u64,
}

/// A slot that is about to be mapped.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) bytes: u64,
    pub(super) is_leased: bool,
    /// What all the window's leases hold, this slot included if it is leased.
    pub(super) leased: u64,
}

pub(crate) struct Space {
    read_bar1: Box<dyn Fn() -> Option<Bar1> + Send + Sync>,
    /// Whether the driver's cap on pins applies to the window's slots.
    has_pin_cap: bool,
    keeps_headroom: bool,
    peers: Option<Arc<Peers>>,
}

impl Space {
    /// For a budget that the user gave. The window takes whatever the driver gives.
    pub(crate) fn new(
        read_bar1: impl Fn() -> Option<Bar1> + Send + Sync + 'static,
        has_pin_cap: bool,
    ) -> Self {
        Self { read_bar1: Box::new(read_bar1), has_pin_cap, keeps_headroom: false, peers: None }
    }

    /// For a default budget. The window leaves headroom, and shares the rest with the others in `ledger`.
    pub(crate) fn keeping_headroom(self, ledger: Option<Ledger>) -> Self {
        Self { keeps_headroom: true, peers: ledger.map(|ledger| Arc::new(Peers::new(ledger))), ..self }
    }

    /// Whether the window must keep taking readings while it is in use, since others may want a share.
    pub(super) fn is_shared(&self) -> bool {
        self.peers.is_some()
    }

    /// Reads the aperture, for a window that holds `mapped` bytes.
    pub(super) fn bar1(&self, mapped: u64) -> Option<Bar1> {
        (self.read_bar1)().map(|bar1| if self.has_pin_cap { bar1.after_pins(mapped) } else { bar1 })
    }

    /// Takes a reading, if the driver tells. `max_budget` is the most that the budget can ever be.
    pub(super) fn read(&self, demand: Demand, max_budget: u64) -> Option<Reading> {
        let resident_before = self.peers.as_ref().map(|peers| peers.resident());
        let bar1 = self.bar1(demand.mapped)?;
        let available = demand.mapped + if self.has_pin_cap { bar1.pinnable } else { bar1.free };
        let reading = match self.peers.as_ref().zip(resident_before) {
            Some((peers, resident_before)) => peers.share(bar1, resident_before, demand),
            None if self.keeps_headroom => {
                let usable = bar1.usable(demand.mapped).min(available);
                Reading { alone: usable, now: usable }
            }
            None => Reading { alone: max_budget, now: available },
        };
        Some(Reading { now: reading.now.min(available), ..reading })
    }

    /// Maps a slot by `map`, if the other processes' windows leave room for it.
    pub(super) fn map(
        &self,
        claim: Claim,
        map: impl FnOnce() -> Result<Box<dyn Slot>, MapError>,
    ) -> Result<Box<dyn Slot>, MapError> {
        match &self.peers {
            Some(peers) => peers.map(claim, map),
            None => map(),
        }
    }
}

//! How much of BAR1 the window may take now, beside everything else on the GPU.

mod fair_share;
mod peers;

use std::sync::Arc;

pub(crate) use self::peers::Peers;
use crate::{
    backend::{MapError, Shortage, Slot},
    error::Limit,
    stats::{Bar1, BudgetKind, size},
};

/// What the window holds, and what it has asked for since the last reading.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub mapped: u64,
    pub leased: u64,
    /// The most that the window can ever hold.
    pub max_budget: u64,
    /// The most that leases have held or waited for together.
    pub peak_leases: u64,
    /// Whether it has had to evict, or been refused.
    pub was_short: bool,
}

/// What the window may hold, from one reading of BAR1.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// What it could hold if no other process's window took a share.
    pub alone: u64,
    pub now: u64,
}

/// A slot that is about to be mapped.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub bytes: u64,
    pub is_leased: bool,
    /// What all the window's leases hold, this slot included if it is leased.
    pub leased: u64,
    /// What the window holds, this slot included.
    pub mapped: u64,
}

impl Claim {
    /// Whether the window needs the slot to make any progress. Copies can always have a little,
    /// however much the window's leases hold.
    fn is_for_progress(self) -> bool {
        let counted = if self.is_leased {
            self.leased
        } else {
            self.mapped.saturating_sub(self.leased)
        };
        counted <= Bar1::PROGRESS
    }
}

pub(crate) struct Space {
    read_bar1: Box<dyn Fn() -> Option<Bar1> + Send + Sync>,
    /// Whether the driver's cap on pins applies to the window's slots.
    has_pin_cap: bool,
    kind: BudgetKind,
    /// Whether BAR1 is small enough that others may fill it between two readings.
    is_small: bool,
    peers: Option<Arc<Peers>>,
}

impl Space {
    pub fn new(
        read_bar1: impl Fn() -> Option<Bar1> + Send + Sync + 'static,
        has_pin_cap: bool,
        kind: BudgetKind,
        is_small: bool,
        peers: Option<Peers>,
    ) -> Self {
        Self {
            read_bar1: Box::new(read_bar1),
            has_pin_cap,
            kind,
            is_small,
            peers: peers.map(Arc::new),
        }
    }

    /// Whether the window must keep taking readings while it is in use, since others may want a
    /// share.
    pub(super) fn is_shared(&self) -> bool {
        self.peers.is_some()
    }

    /// Whether other windows hold space that they would give up for a lease.
    pub(super) fn others_can_give_way(&self) -> bool {
        self.peers
            .as_ref()
            .is_some_and(|peers| peers.can_give_way())
    }

    /// Reads the aperture, for a window that holds `mapped` bytes.
    pub(super) fn bar1(&self, mapped: u64) -> Option<Bar1> {
        (self.read_bar1)().map(|bar1| {
            if self.has_pin_cap {
                bar1.after_pins(mapped)
            } else {
                bar1
            }
        })
    }

    /// Takes a reading, if the driver tells.
    pub(super) fn read(&self, demand: Demand) -> Option<Reading> {
        let resident_before = self.peers.as_ref().map(|peers| peers.resident());
        let bar1 = self.bar1(demand.mapped)?;
        let available = demand.mapped
            + if self.has_pin_cap {
                bar1.pinnable
            } else {
                bar1.free
            };
        let reading = match self.peers.as_ref().zip(resident_before) {
            Some((peers, resident_before)) => peers.share(bar1, self.kind, resident_before, demand),
            None => {
                let usable = bar1.usable(self.kind, demand.mapped).min(available);
                Reading {
                    alone: usable,
                    now: usable,
                }
            }
        };
        Some(Reading {
            now: reading.now.min(available),
            ..reading
        })
    }

    /// Refuses a slot if taking `more` bytes would leave less than the least headroom. This holds
    /// back the windows that share no ledger too.
    fn check_headroom(&self, claim: Claim, more: u64) -> Result<(), MapError> {
        let Some(bar1) = self.is_small.then(&self.read_bar1).flatten() else {
            return Ok(());
        };
        if bar1.free >= more + Bar1::LEAST_HEADROOM || claim.is_for_progress() {
            return Ok(());
        }
        let cause = format!(
            "it would leave less than {} of BAR1 free",
            size(Bar1::LEAST_HEADROOM)
        );
        Err(MapError::Refused(Shortage {
            limit: Limit::Bar1,
            cause,
        }))
    }

    /// Maps a slot by `map`, if the headroom and the other windows leave room for it.
    pub(super) fn map(
        &self,
        claim: Claim,
        map: impl FnOnce() -> Result<Box<dyn Slot>, MapError>,
    ) -> Result<Box<dyn Slot>, MapError> {
        let map = || {
            self.check_headroom(claim, claim.bytes)?;
            let slot = map()?;
            // Another process may have counted on the same free space.
            if claim.bytes > Bar1::PROGRESS {
                self.check_headroom(claim, 0)?;
            }
            Ok(slot)
        };
        match &self.peers {
            Some(peers) => peers.map(claim, map),
            None => map(),
        }
    }
}

//! The accounting of the simulated BAR1, which several processes may share.

use std::{fs::File, io, path::Path};

use super::{SimBuilder, Simulator, State};
use crate::{device::ledger::Ledger, stats::Bar1};

/// The ledger's column for what a simulator has pinned.
const PINNED: u8 = 0;

/// Joins one of the ledgers on the file of a shared aperture.
pub(super) fn join(path: &Path, first_column: u8) -> io::Result<Ledger> {
    Ledger::join(
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?,
        first_column,
    )
}

impl SimBuilder {
    pub(super) fn bar1_size(&self) -> u64 {
        self.pinnable + Bar1::PIN_RESERVE
    }
}

impl Simulator {
    /// Returns the aperture's figures, and what all simulators on it have pinned.
    pub(super) fn aperture(&self, state: &State) -> (Bar1, u64) {
        let pinned = state.counts.pinned
            + self
                .shared
                .as_ref()
                .map_or(0, |ledger| ledger.sum_of_others(PINNED));
        let (total, used) = (
            self.settings.bar1_size(),
            state.tenant.saturating_add(pinned),
        );
        let free = (total - Bar1::DRIVER_OWN).saturating_sub(used);
        let counted = if self.settings.pin_cap { used } else { 0 };
        let pinnable = free.min(self.settings.pinnable.saturating_sub(counted));
        (
            Bar1 {
                total,
                free,
                pinnable,
                largest_free: free.min(state.largest_pin.unwrap_or(free)),
            },
            pinned,
        )
    }

    /// Takes `len` bytes of the aperture. If it has no room for them, the error is `ENOMEM`.
    pub(super) fn take_space(&self, state: &mut State, len: u64) -> io::Result<()> {
        let mut take = || {
            let (bar1, pinned_by_all) = self.aperture(state);
            if len > bar1.largest_free || (self.settings.pin_cap && len > bar1.pinnable) {
                return Err(io::Error::from_raw_os_error(libc::ENOMEM));
            }
            let counts = &mut state.counts;
            self.shared
                .iter()
                .try_for_each(|ledger| ledger.set(PINNED, counts.pinned, counts.pinned + len))?;
            (counts.pinned, counts.pins) = (counts.pinned + len, counts.pins + 1);
            counts.peak_pinned = counts.peak_pinned.max(counts.pinned);
            counts.peak_pinned_by_all = counts.peak_pinned_by_all.max(pinned_by_all + len);
            Ok(())
        };
        match &self.shared {
            Some(ledger) => ledger.in_turn(take)?,
            None => take(),
        }
    }

    pub(super) fn return_space(&self, state: &mut State, len: u64) -> io::Result<()> {
        let counts = &mut state.counts;
        (counts.pinned, counts.pins) = (counts.pinned - len, counts.pins - 1);
        self.shared
            .iter()
            .try_for_each(|ledger| ledger.set(PINNED, counts.pinned + len, counts.pinned))
    }
}

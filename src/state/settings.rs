//! The settings that a GPU is opened with.

use std::{fmt, time::Duration};

use crate::{
    backend::{AllowedLookups, Backend},
    device::{Aperture, DeviceInfo},
    error::{Error, Result},
    range::floor,
    stats::{Bar1, BudgetKind, size},
};

/// The environment variable in which an administrator sets the budget.
pub(crate) const BUDGET_VARIABLE: &str = "GDR_WINDOW_BUDGET";

/// How a copy travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Whichever is faster for this size, direction and place. Works on any device memory. Only
    /// this route launches [our kernel](crate::Gpu::load_kernel).
    #[default]
    Auto,
    /// CPU loads and stores through BAR1. It never falls back to the engine.
    Window,
    /// The GPU's copy engine, on streams of our own.
    Engine,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Window => "window",
            Self::Engine => "engine",
        })
    }
}

/// The settings that each handle to a GPU has for itself.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub route: Route,
    pub backend: Option<Backend>,
    pub lookups: AllowedLookups,
    /// Worker threads, beside the caller's.
    pub threads: usize,
    pub timeout: Duration,
    pub page_locking: bool,
    pub write_crossover: Option<u64>,
    pub read_crossover: Option<u64>,
    pub map_after: Option<u32>,
}

impl Settings {
    /// Returns the crossover for one direction, if the user has set it.
    #[inline]
    pub fn crossover(&self, is_read: bool) -> Option<u64> {
        if is_read {
            self.read_crossover
        } else {
            self.write_crossover
        }
    }
}

/// The settings that belong to the window, and so to the first handle that opens a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WindowSettings {
    pub budget: Option<u64>,
    /// The administrator's default budget, which also caps the one above.
    pub budget_cap: Option<u64>,
    pub idle_timeout: Option<Option<Duration>>,
    pub copy_reserve: Option<u64>,
}

impl WindowSettings {
    /// The budget that the program or the administrator gave, in whole pages.
    pub(super) fn given_budget(&self, page: u64) -> Result<Option<u64>> {
        if let Some(cap) = self.budget_cap.filter(|&cap| cap < page) {
            let reason = format!(
                "{cap} bytes are less than one GPU page; give at least {}",
                size(page)
            );
            return Err(Error::invalid(BUDGET_VARIABLE, reason));
        }
        match self.budget.into_iter().chain(self.budget_cap).min() {
            Some(budget) if budget < page => Err(Error::BudgetTooSmall { budget, page }),
            // No aperture comes near this bound, which keeps sums of addresses and sizes from
            // overflowing.
            budget => Ok(budget.map(|budget| floor(budget.min(1 << 56), page))),
        }
    }

    /// The budget in whole pages, for a process that is alone beside what `bar1` shows in use. An
    /// aperture that cannot be read is taken to be an A4000's.
    pub fn budget(&self, info: &DeviceInfo, bar1: Option<Bar1>, has_pin_cap: bool) -> Result<u64> {
        let bar1 = bar1.unwrap_or(Bar1::A4000);
        let default = match info.aperture {
            // Nothing need slide, even with all of the memory leased to both the CPU and a NIC.
            Aperture::Coherent => 4 * info.memory,
            _ if has_pin_cap => bar1.usable(BudgetKind::Default, 0).min(bar1.pinnable),
            _ => bar1.usable(BudgetKind::Default, 0),
        };
        Ok(self
            .given_budget(info.page)?
            .unwrap_or(floor(default, info.page).max(info.page)))
    }
}

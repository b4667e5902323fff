//! What depends on the environment or the machine: sliding mode, and the version that we report.

use std::{
    env,
    ffi::c_int,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use gdr_window::probe;

use crate::failure::{Failure, Result};

/// Whether a mapping that does not fit the budget is to slide.
pub fn may_slide() -> Result<bool> {
    let value = env::var_os("GDR_WINDOW_SLIDE").unwrap_or_default();
    let value = value.to_string_lossy();
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "" | "0" | "off" | "false" | "no" => Ok(false),
        _ => Err(Failure::bad_setting(format!(
            "invalid GDR_WINDOW_SLIDE: {value:?} is not 1 or 0"
        ))),
    }
}

pub const MAJOR_VERSION: c_int = 2;

/// Returns the minor version of gdrcopy whose promises we keep on this machine.
///
/// Version 2.5 added `GDR_PIN_FLAG_FORCE_PCIE`. NCCL 2.30 looks only at the runtime's version:
/// where the GPU has a coherent link it sets that flag from 2.5 on, and fails the job if the pin is
/// refused. We cannot make the driver map over PCIe there, so we report 2.4, with which NCCL pins
/// without the flag. Elsewhere every mapping goes over PCIe anyway.
pub fn minor_version() -> c_int {
    /// It is zero until it is known. A forked child would inherit the lock of a `OnceLock`.
    static MINOR: AtomicI32 = AtomicI32::new(0);
    if MINOR.load(Relaxed) == 0 {
        MINOR.store(if probe::may_map_coherently() { 4 } else { 6 }, Relaxed);
    }
    MINOR.load(Relaxed)
}

pub fn can_force_pcie() -> bool {
    minor_version() >= 5
}

//! The version of gdrcopy whose promises we keep on this machine.
//!
//! Version 2.5 added `GDR_PIN_FLAG_FORCE_PCIE`. NCCL 2.30 looks only at the runtime's version: where the GPU has a
//! coherent link it sets that flag from 2.5 on, and fails the job if the pin is refused. We cannot make the driver
//! map over PCIe there, so we report 2.4, with which NCCL pins without the flag. Elsewhere every mapping goes over
//! PCIe anyway.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use gdr_window::probe;

pub const MAJOR: c_int = 2;

pub fn minor() -> c_int {
    /// It is zero until it is known. A forked child would inherit the lock of a `OnceLock`.
    static MINOR: AtomicI32 = AtomicI32::new(0);
    if MINOR.load(Relaxed) == 0 {
        MINOR.store(if probe::may_map_coherently() { 4 } else { 6 }, Relaxed);
    }
    MINOR.load(Relaxed)
}

pub fn can_force_pcie() -> bool {
    minor() >= 5
}

//! Which GPU the benchmarks use.

use gdr_window::{Gpu, GpuBuilder, sim::Sim};

/// The real GPU that `GDR_WINDOW_DEVICE` names.
pub fn device() -> Option<u32> {
    std::env::var("GDR_WINDOW_DEVICE")
        .ok()
        .map(|index| index.trim().parse().expect("GDR_WINDOW_DEVICE is a GPU's number"))
}

/// That GPU, or else the simulator.
pub fn builder() -> GpuBuilder {
    match device() {
        Some(index) => Gpu::builder().device(index),
        None => Gpu::builder().sim(&Sim::new().expect("the simulator starts")),
    }
}

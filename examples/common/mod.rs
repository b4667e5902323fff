//! Lets the examples run on any machine.

use gdr_window::{ErrorKind, Gpu, GpuBuilder, Result, sim::Sim};

/// Opens GPU 0, or the simulator on a machine that has no GPU.
pub fn open(builder: GpuBuilder) -> Result<Gpu> {
    match builder.clone().open() {
        Err(error) if error.kind() == ErrorKind::NoGpu => {
            eprintln!("no GPU here, so this runs on the simulator");
            builder.sim(&Sim::new()?).open()
        }
        opened => opened,
    }
}

//! An application outside the checkout, which chooses its own cudarc version. `.ci/package` runs
//! it.

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, PushKernelArg, sys};
use gdr_window::{Buffer, GIB, Gpu, sim::Sim};

/// Only compiled: the library takes the application's cudarc types.
fn _interop(
    gpu: &Gpu,
    stream: &CudaStream,
    kernel: &CudaFunction,
    slice: CudaSlice<u8>,
) -> gdr_window::Result<()> {
    let buffer: Buffer = gpu.adopt(slice)?;
    stream.launch_builder(kernel).arg(&buffer);
    buffer.wait_for(stream)
}

fn main() -> gdr_window::Result<()> {
    assert_eq!(sys::CUDA_VERSION, 13000);
    let sim = Sim::new()?;
    let buffer = Gpu::builder().sim(&sim).open()?.alloc(8 * GIB)?;
    buffer.write_at(5 * GIB + 3, b"outside")?;
    let mut found = [0; 7];
    sim.read(buffer.device_ptr() + 5 * GIB + 3, &mut found)?;
    assert_eq!(&found, b"outside");
    Ok(())
}

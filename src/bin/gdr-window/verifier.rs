//! A path to device memory that shares nothing with the library's: `cuMemcpy`, or the simulator's.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, result};
use gdr_window::{Buffer, sim::Sim};

use crate::options::Opened;

pub enum Verifier {
    Cuda(Arc<CudaContext>),
    Sim(Sim),
}

fn address(buffer: &Buffer, offset: u64, len: usize) -> Result<u64> {
    ensure!(
        offset + len as u64 <= buffer.len(),
        "{len} bytes at {offset} are outside the buffer"
    );
    Ok(buffer.device_ptr() + offset)
}

impl Verifier {
    /// Makes the GPU's primary context current on this thread, which alone may use the verifier.
    pub fn new(opened: &Opened) -> Result<Self> {
        Ok(match &opened.sim {
            Some(sim) => Self::Sim(sim.clone()),
            None => Self::Cuda(CudaContext::new(opened.index as usize)?),
        })
    }

    /// The context of a real GPU.
    pub fn context(&self) -> Option<&Arc<CudaContext>> {
        if let Self::Cuda(context) = self {
            Some(context)
        } else {
            None
        }
    }

    /// Returns once the bytes are on the GPU; `cuMemcpyHtoD` alone may return before.
    pub fn write(&self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        let address = address(buffer, offset, bytes.len())?;
        match self {
            Self::Sim(sim) => sim.write(address, bytes)?,
            // SAFETY: the range is in the buffer, and the null stream is the default one.
            Self::Cuda(_) => unsafe {
                result::memcpy_htod_sync(address, bytes)?;
                result::stream::synchronize(std::ptr::null_mut())?;
            },
        }
        Ok(())
    }

    pub fn read(&self, buffer: &Buffer, offset: u64, out: &mut [u8]) -> Result<()> {
        let address = address(buffer, offset, out.len())?;
        match self {
            Self::Sim(sim) => sim.read(address, out)?,
            // SAFETY: the range is in the buffer.
            Self::Cuda(_) => unsafe { result::memcpy_dtoh_sync(out, address) }?,
        }
        Ok(())
    }
}

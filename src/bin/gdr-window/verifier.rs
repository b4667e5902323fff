//! Copies to and from device memory that share nothing with the library's: `cuMemcpy`, or the
//! simulator's.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, result};
use gdr_window::{Buffer, Gpu, GpuBuilder, sim::Sim};

use crate::{
    options::Opened,
    pattern::{Pattern, pieces},
};

/// So many bytes on either side of a range are marked, to find a copy that goes past it.
pub const MARGIN: u64 = 4096;
/// It differs with each position, and from every pattern that a command copies.
const MARK: Pattern = Pattern(u64::MAX);

pub enum Verifier {
    Cuda(Arc<CudaContext>),
    Sim(Sim),
}

/// Returns the device address of `len` bytes of a buffer.
pub fn address(buffer: &Buffer, offset: u64, len: usize) -> Result<u64> {
    ensure!(
        offset + len as u64 <= buffer.len(),
        "{len} bytes at {offset} are outside the buffer"
    );
    Ok(buffer.device_ptr() + offset)
}

/// The offsets and lengths of the margins of a range, which starts at `offset` and ends one margin
/// before its buffer does.
fn margins(buffer: &Buffer, offset: u64) -> impl Iterator<Item = (u64, usize)> {
    let before = pieces(offset.saturating_sub(MARGIN)..offset, MARGIN);
    before.chain([(buffer.len() - MARGIN, MARGIN as usize)])
}

impl Verifier {
    /// Makes the GPU's primary context current on this thread. Each thread that uses a
    /// verifier must have made one.
    pub fn new(opened: &Opened) -> Result<Self> {
        Ok(match &opened.sim {
            Some(sim) => Self::Sim(sim.clone()),
            None => Self::Cuda(CudaContext::new(opened.index as usize)?),
        })
    }

    /// The context of a real GPU.
    pub fn context(&self) -> Option<&Arc<CudaContext>> {
        match self {
            Self::Cuda(context) => Some(context),
            Self::Sim(_) => None,
        }
    }

    /// Starts to open a second handle to the same GPU.
    pub fn same_gpu(&self) -> GpuBuilder {
        match self {
            Self::Cuda(context) => Gpu::builder().device(context.ordinal() as u32),
            Self::Sim(sim) => Gpu::builder().sim(sim),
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

    pub fn mark_margins(&self, buffer: &Buffer, offset: u64) -> Result<()> {
        margins(buffer, offset).try_for_each(|(at, len)| {
            let mut bytes = vec![0; len];
            MARK.fill(at, &mut bytes);
            self.write(buffer, at, &bytes)
        })
    }

    pub fn check_margins(&self, buffer: &Buffer, offset: u64) -> Result<()> {
        margins(buffer, offset).try_for_each(|(at, len)| {
            let mut seen = vec![0; len];
            self.read(buffer, at, &mut seen)?;
            MARK.check(at, &seen)
                .context("a byte beside the range has changed; report this fault")
        })
    }
}

//! What CUDA tells about a GPU without making a context on it.

use std::ffi::CStr;

use super::{
    api::{Api, CudaError},
    rects::FIRST_WITH_BATCH_CALL,
};
use crate::error::{Error, Result};

/// The `CUdevice_attribute` values that we ask for.
#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    UsesHostPageTables = 100,
    VirtualMemory = 102,
    PosixHandles = 103,
    RdmaWithVirtualMemory = 110,
    Rdma = 116,
    FlushOptions = 117,
    PeerWriteOrdering = 118,
    DmaBuf = 124,
}

/// A visible GPU.
pub(crate) struct Identity {
    pub(super) api: &'static Api,
    pub(super) handle: i32,
    /// Its number under `CUDA_VISIBLE_DEVICES`.
    pub index: u32,
    pub name: String,
    /// Its PCI address, such as `0000:3B:00.0`, by which the kernel driver knows it.
    pub pci: String,
    pub memory: u64,
    /// The newest CUDA that the driver serves, such as 12040.
    pub cuda_version: u32,
}

fn text(fill: impl FnOnce(*mut u8, i32) -> Result<(), CudaError>) -> Result<String> {
    let mut bytes = [0; 256];
    fill(bytes.as_mut_ptr(), 255)?;
    Ok(CStr::from_bytes_until_nul(&bytes)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned())
}

/// The newest CUDA that the driver serves. This does not initialise CUDA.
pub(crate) fn cuda_version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the call needs no initialisation, and only stores the version.
    unsafe { Api::load()?.cuDriverGetVersion(&mut version) }?;
    Ok(version as u32)
}

/// Returns the PCI addresses of the visible GPUs, or `None` if the program has not initialised
/// CUDA. This does not.
pub(crate) fn visible_gpus() -> Result<Option<Vec<String>>> {
    let mut count = 0;
    // SAFETY: the call only stores the count, or fails for want of initialisation.
    let counted = unsafe { Api::load()?.cuDeviceGetCount(&mut count) };
    counted
        .ok()
        .map(|()| {
            (0..count as u32)
                .map(|index| Ok(Identity::of(index)?.pci))
                .collect()
        })
        .transpose()
}

impl Identity {
    /// How many GPUs are visible; never zero.
    pub fn count() -> Result<u32> {
        let mut count = 0;
        // SAFETY: CUDA is initialised, and the call only stores the count.
        unsafe { Api::get()?.cuDeviceGetCount(&mut count) }?;
        if count > 0 {
            Ok(count as u32)
        } else {
            Err(Error::NoGpu {
                reason: "CUDA sees no device".into(),
            })
        }
    }

    pub fn of(index: u32) -> Result<Self> {
        let api = Api::get()?;
        let count = Self::count()?;
        if index >= count {
            return Err(Error::NoSuchGpu { index, count });
        }
        let mut handle = 0;
        let mut memory = 0;
        // SAFETY: CUDA is initialised, and each call stores no more than its output can hold.
        unsafe {
            api.cuDeviceGet(&mut handle, index as i32)?;
            api.cuDeviceTotalMem_v2(&mut memory, handle)?;
            let name = text(|bytes, len| api.cuDeviceGetName(bytes, len, handle))?;
            let pci = text(|bytes, len| api.cuDeviceGetPCIBusId(bytes, len, handle))?;
            Ok(Self {
                api,
                handle,
                index,
                name,
                pci,
                memory,
                cuda_version: cuda_version()?,
            })
        }
    }

    pub fn has_batch_call(&self) -> bool {
        self.cuda_version >= FIRST_WITH_BATCH_CALL
    }

    /// An attribute's value, or zero if the driver does not know it.
    pub fn attribute(&self, attribute: Attribute) -> i32 {
        let mut value = 0;
        // SAFETY: the call only stores the value.
        unsafe {
            self.api
                .cuDeviceGetAttribute(&mut value, attribute as u32, self.handle)
        }
        .map_or(0, |()| value)
    }
}

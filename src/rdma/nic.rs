//! What a connection needs of a protection domain, and the ways in which a NIC reaches a buffer.

use std::{fmt, io};

use crate::nic::Registrar;

/// How the bytes travel between the NIC and a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Directly, with one dma-buf for each slot.
    DmaBuf,
    /// Directly, with each slot registered by its pointer: nvidia-peermem, or a simulated GPU.
    Pointer,
    /// By the copy engine and a [`Ring`](super::Ring) in GPU memory.
    GpuRing,
    /// By the copy engine and a [`Ring`](super::Ring) in page-locked host memory.
    HostRing,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DmaBuf => "dma-buf",
            Self::Pointer => "pointer",
            Self::GpuRing => "gpu-ring",
            Self::HostRing => "host-ring",
        })
    }
}

pub(super) trait Nic: Registrar {
    /// How the latest slot was registered.
    fn latest_path(&self) -> Option<Path>;

    /// Registers host memory, and returns its lkey, its rkey and a guard that deregisters it.
    ///
    /// # Safety
    ///
    /// The memory must be free for a NIC to change until the guard is dropped.
    #[allow(unsafe_code)]
    unsafe fn register_host(&self, address: u64, len: u64) -> io::Result<(u32, u32, Box<dyn Send>)>;
}

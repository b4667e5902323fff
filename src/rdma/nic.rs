//! What a connection needs of a protection domain, and the paths by which a NIC reaches a buffer.

use std::{fmt, io};

use crate::{Error, nic::Registrar};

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

/// The causes for which each of several paths has failed.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(|(path, cause)| format!("[{path}] {cause}")).collect::<Vec<_>>().join(". "))]
struct Causes(Vec<(&'static str, Error)>);

/// Joins the failures of two paths into one error that names each path with its own cause.
pub(super) fn all_failed(failures: [(&'static str, Error); 2]) -> Error {
    let mut causes = Vec::new();
    for (path, error) in failures {
        match error {
            Error::Call { cause, .. }
                if cause.get_ref().is_some_and(|inner| inner.is::<Causes>()) =>
            {
                if let Ok(Causes(inner)) = cause.downcast() {
                    causes.extend(inner);
                }
            }
            // These are the same on every path, and callers match on them.
            error @ (Error::Forked | Error::Freed { .. }) => return error,
            error => causes.push((path, error)),
        }
    }
    Error::Call {
        call: "every path to the NIC",
        cause: io::Error::other(Causes(causes)),
        remedy: "mend any one of them",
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
    unsafe fn register_host(&self, address: u64, len: u64)
    -> io::Result<(u32, u32, Box<dyn Send>)>;
}

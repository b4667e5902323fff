//! What is told of a transfer and of a connection.

use std::ffi::c_char;

use crate::capi::{arguments::Growable, status::Result};
#[cfg(feature = "rdma")]
use crate::rdma::{ConnectionInfo, Path, Report};

/// The registration path by which the bytes travelled between the NIC and a buffer: a `GDRW_PATH_`
/// value.
pub type gdrw_path = u32;
/// Directly, with one dma-buf for each slot.
pub const GDRW_PATH_DMA_BUF: gdrw_path = 1;
/// Directly, with each slot registered by its pointer: nvidia-peermem, or a simulated GPU.
pub const GDRW_PATH_POINTER: gdrw_path = 2;
/// Through a staging ring in GPU memory.
pub const GDRW_PATH_GPU_RING: gdrw_path = 3;
/// Through a staging ring in page-locked host memory.
pub const GDRW_PATH_HOST_RING: gdrw_path = 4;

#[cfg(feature = "rdma")]
pub(super) fn path(path: Path) -> gdrw_path {
    match path {
        Path::DmaBuf => GDRW_PATH_DMA_BUF,
        Path::Pointer => GDRW_PATH_POINTER,
        Path::GpuRing => GDRW_PATH_GPU_RING,
        Path::HostRing => GDRW_PATH_HOST_RING,
    }
}

/// A finished transfer.
#[repr(C)]
pub struct gdrw_report {
    /// Its length in bytes.
    pub len: u64,
    /// The sender's tag.
    pub tag: u64,
    /// How the bytes travelled on this side.
    pub path: gdrw_path,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it is integers, with no padding.
unsafe impl Growable for gdrw_report {}

/// Runs a transfer, after checking that its report can be stored.
///
/// # Safety
///
/// `out` must be null, or point to `size` writable bytes.
#[cfg(feature = "rdma")]
pub(super) unsafe fn reported(
    out: *mut gdrw_report,
    size: usize,
    transfer: impl FnOnce() -> Result<Report>,
) -> Result<()> {
    if out.is_null() {
        return transfer().map(drop);
    }
    gdrw_report::check_size(size)?;
    let report = transfer()?;
    let report = gdrw_report {
        len: report.len,
        tag: report.tag,
        path: path(report.path),
        reserved: 0,
    };
    // SAFETY: the caller vouches for the bytes.
    unsafe { report.export(out, size) }
}

/// The two ends of a connection. Each string ends with a zero byte.
#[repr(C)]
pub struct gdrw_connection_info {
    /// This side's address and port.
    pub local: [c_char; 64],
    /// The peer's.
    pub peer: [c_char; 64],
    /// The name of this side's RDMA device, such as "mlx5_0".
    pub nic: [c_char; 64],
}

// SAFETY: it is bytes.
unsafe impl Growable for gdrw_connection_info {}

#[cfg(feature = "rdma")]
impl From<&ConnectionInfo> for gdrw_connection_info {
    /// An address has at most 58 bytes, and the kernel keeps a device's name to 63.
    fn from(info: &ConnectionInfo) -> Self {
        let field = |text: &str| {
            let mut field = [0; 64];
            for (to, byte) in field[..63].iter_mut().zip(text.bytes()) {
                *to = byte as c_char;
            }
            field
        };
        Self {
            local: field(&info.local.to_string()),
            peer: field(&info.peer.to_string()),
            nic: field(&info.nic),
        }
    }
}

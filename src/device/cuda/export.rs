//! The calls by which CUDA shares memory with other processes and devices.
//!
//! The memory must not be freed meanwhile: libcuda can crash if another thread unmaps it during an
//! export.

use std::{
    io,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
};

use super::{
    Attribute, Cuda,
    api::{IpcHandle, POSIX_FD},
};
use crate::{device::DmaBufMapping, error::Result, range};

const DMA_BUF: u32 = 1;

/// Returns a descriptor through which the kernel driver can find the exportable allocation at
/// `address`.
pub(crate) fn export_allocation(cuda: &Cuda, address: u64) -> Result<OwnedFd> {
    let mut fd = -1;
    cuda.with_handle(address, |handle| {
        // SAFETY: the handle is live, and this handle type is a descriptor.
        unsafe {
            cuda.identity
                .api
                .cuMemExportToShareableHandle(&mut fd, handle, POSIX_FD, 0)
        }
    })?;
    // SAFETY: a successful export gave us a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Returns the IPC handle of the `cuMemAlloc` allocation at `address`.
pub(crate) fn ipc_handle(cuda: &Cuda, address: u64) -> Result<IpcHandle> {
    let mut handle = IpcHandle::default();
    // SAFETY: the call only stores the handle's 64 bytes.
    cuda.call(|api| unsafe { api.cuIpcGetMemHandle(&mut handle, address) })?;
    Ok(handle)
}

/// Exports whole host pages as a dma-buf.
pub(super) fn dma_buf(
    cuda: &Cuda,
    range: &Range<u64>,
    mapping: DmaBufMapping,
) -> io::Result<OwnedFd> {
    if cuda.identity.attribute(Attribute::DmaBuf) == 0 {
        let reason =
            "this GPU or driver cannot export a dma-buf, which needs the open kernel module";
        return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
    }
    let mut fd = -1;
    // SAFETY: CUDA checks the range, and this handle type is a descriptor.
    cuda.call(|api| unsafe {
        api.cuMemGetHandleForAddressRange(
            &mut fd,
            range.start,
            range::len(range),
            DMA_BUF,
            mapping as u64,
        )
    })
    .map_err(|error| io::Error::other(format!("{}: {}", error.call, error.cause())))?;
    // SAFETY: the export gave us a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

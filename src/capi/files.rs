//! Copies between a buffer and a file.

use std::{ffi::c_int, os::fd::BorrowedFd};

use super::{
    arguments::span,
    buffer::{buffer_of, gdrw_buffer},
    status::{Failure, Result, gdrw_status, run},
};

/// # Safety
///
/// The descriptor must stay open while the result is in use.
unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    if fd < 0 {
        return Err(Failure::invalid(
            "descriptor",
            format!("{fd} is negative; check that the file opened"),
        ));
    }
    // SAFETY: the caller's promise, and it is not -1.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Fills `len` bytes at `offset` with those of a file from `file_offset` on. Several threads read,
/// host memory stays bounded, and the file's own position is neither used nor moved. A file that is
/// too short or cannot be read gives `GDRW_ERROR_FILE`, and `gdrw_last_error_done` says how much
/// was copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_copy_from_file(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    fd: c_int,
    file_offset: u64,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller's descriptor is open during the call.
        Ok(buffer_of(buffer)?.copy_from_file(
            span(offset, len)?,
            unsafe { descriptor(fd) }?,
            file_offset,
        )?)
    })
}

/// Writes `len` bytes at `offset` to a file at `file_offset`, as `gdrw_buffer_copy_from_file`
/// reads. A full disk gives `GDRW_ERROR_FILE`. A descriptor with `O_APPEND` is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_copy_to_file(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    fd: c_int,
    file_offset: u64,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller's descriptor is open during the call.
        Ok(buffer_of(buffer)?.copy_to_file(
            span(offset, len)?,
            unsafe { descriptor(fd) }?,
            file_offset,
        )?)
    })
}

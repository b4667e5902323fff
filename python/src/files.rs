//! The descriptor through which a copy reaches a Python file.
#![allow(unsafe_code)]

use std::{
    mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBool, PyInt},
};

/// Flushes a binary file, and returns its descriptor.
///
/// Having `fileno` is not enough: that of a `GzipFile`, for one, is of the compressed bytes.
fn number_of(file: &Bound<PyAny>) -> PyResult<RawFd> {
    if file.is_instance_of::<PyInt>() && !file.is_instance_of::<PyBool>() {
        return file.extract();
    }
    // A named temporary file wraps a `file`, and a buffered one a `raw` one.
    let inner = file.getattr_opt("file")?.unwrap_or_else(|| file.clone());
    let raw = inner.getattr_opt("raw")?.unwrap_or(inner);
    if !raw.is_instance(&file.py().import("io")?.getattr("FileIO")?)? {
        let name = file.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            r#"{name} is not a plain binary file; pass the result of open(path, "rb") or "wb", or a descriptor"#
        )));
    }
    file.call_method0("flush")?;
    raw.call_method0("fileno")?.extract()
}

/// Whether any process, this one included, has a record lock on the open file.
fn is_locked(descriptor: RawFd) -> bool {
    let mut whole_file = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: the command takes a pointer to a `flock`, and changes nothing else.
    let asked = unsafe { libc::fcntl(descriptor, libc::F_OFD_GETLK, &raw mut whole_file) };
    asked == 0 && i32::from(whole_file.l_type) != libc::F_UNLCK
}

/// A copy uses a duplicate, so that it cannot reach another file if a thread closes this one
/// meanwhile. But closing any descriptor of a file drops the process's `lockf` locks on it, so a
/// locked file is not duplicated.
pub struct Descriptor {
    callers: RawFd,
    duplicate: Option<OwnedFd>,
}

impl Descriptor {
    pub fn of(file: &Bound<PyAny>) -> PyResult<Self> {
        let callers = number_of(file)?;
        if is_locked(callers) {
            return Ok(Self {
                callers,
                duplicate: None,
            });
        }
        let duplicate = file
            .py()
            .import("os")?
            .call_method1("dup", (callers,))?
            .extract()?;
        // SAFETY: `os.dup` has just made this descriptor, and nothing else knows it.
        let duplicate = Some(unsafe { OwnedFd::from_raw_fd(duplicate) });
        Ok(Self { callers, duplicate })
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.duplicate {
            Some(duplicate) => duplicate.as_fd(),
            // SAFETY: a query has shown the caller's descriptor to be open, and one who holds a
            // lock keeps it so.
            None => unsafe { BorrowedFd::borrow_raw(self.callers) },
        }
    }
}

impl Drop for Descriptor {
    /// A lock that was taken during the copy matters more than one descriptor.
    fn drop(&mut self) {
        mem::forget(
            self.duplicate
                .take_if(|duplicate| is_locked(duplicate.as_raw_fd())),
        );
    }
}

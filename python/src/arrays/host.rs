//! Arrays in host memory.
#![allow(unsafe_code)]

use std::{ptr, slice};

use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyBytes};

use super::{
    dlpack::Exported,
    interface,
    layout::{Layout, Role},
    torch::Tensor,
};

/// An export by the buffer protocol. It is boxed since it may point into itself.
pub(super) struct View<'py>(pub(super) Box<ffi::Py_buffer>, pub(super) Python<'py>);

impl Drop for View<'_> {
    fn drop(&mut self) {
        // SAFETY: the export succeeded, this is its one release, and the token shows that we hold the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

/// What keeps an array's memory in place.
#[allow(dead_code, reason = "most of it is only held")]
pub(super) enum Owner<'py> {
    View(View<'py>),
    Object(Bound<'py, PyAny>),
    /// A tensor, and the capsule that keeps its storage.
    Torch(Tensor, Bound<'py, PyAny>),
}

/// As with `os.write`, a thread that changes the array during a copy makes the copied bytes unspecified.
pub struct HostArray<'py> {
    pub layout: Layout,
    pub(super) owner: Owner<'py>,
}

impl<'py> HostArray<'py> {
    pub(super) fn of_dlpack(exported: Exported<'py>) -> Self {
        Self {
            layout: exported.layout,
            owner: Owner::Object(exported.capsule),
        }
    }

    pub(super) fn of_torch(tensor: Tensor, exported: Exported<'py>) -> Self {
        Self {
            layout: exported.layout,
            owner: Owner::Torch(tensor, exported.capsule),
        }
    }

    pub(super) fn of_interface(
        array: &Bound<'py, PyAny>,
        interface: &Bound<'py, PyAny>,
        role: Role,
    ) -> PyResult<Self> {
        let (layout, owner) = interface::read(array, interface, role)?;
        Ok(Self {
            layout,
            owner: Owner::Object(owner),
        })
    }

    /// An empty array may have a null address, which a slice must not have.
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.layout.address.max(1) as usize)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the array's protocol promises this many bytes there, for as long as the owner lives.
        unsafe { slice::from_raw_parts(self.start(), self.layout.nbytes as usize) }
    }

    pub fn bytes_mut(&mut self) -> PyResult<&mut [u8]> {
        let nbytes = self.layout.nbytes;
        if self.layout.is_read_only {
            return Err(PyValueError::new_err(format!(
                "the destination of {nbytes} bytes is read-only; pass a bytearray or a writable array"
            )));
        }
        if let Owner::Torch(tensor, capsule) = &self.owner {
            tensor.raise_version(capsule.py())?;
        }
        // SAFETY: as in `bytes`, and the protocol allows writes.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), nbytes as usize) })
    }
}

/// Returns a `bytes` object of `len` bytes, which `read` fills.
pub fn new_bytes<'py>(
    py: Python<'py>,
    len: u64,
    read: impl FnOnce(&mut [u8]) -> PyResult<()>,
) -> PyResult<Bound<'py, PyBytes>> {
    /// Up to this size it costs little to zero the object first.
    const SMALL: u64 = 1 << 20;
    if len <= SMALL {
        return PyBytes::new_with(py, len as usize, read);
    }
    // `bytes(n)` gets untouched zero pages, which the copy's threads then fault in together.
    let bytes = py
        .get_type::<PyBytes>()
        .call1((len,))?
        .cast_into::<PyBytes>()?;
    // SAFETY: the object is new and has `len` bytes. Python lets its creator fill it until it is shared.
    read(unsafe {
        slice::from_raw_parts_mut(ffi::PyBytes_AsString(bytes.as_ptr()).cast(), len as usize)
    })?;
    Ok(bytes)
}

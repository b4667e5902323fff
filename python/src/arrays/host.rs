//! Arrays in host memory, and Python's buffer protocol, through which most of them come.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    ptr::{self, NonNull},
    slice,
};

use gdr_window::{rdma, strided};
use pyo3::{exceptions::PyValueError, ffi, intern, prelude::*, types::PyBytes};

use super::{
    dlpack::Exported,
    interface,
    layout::{DType, Layout, Strided, holds_objects},
    torch::Tensor,
    watch::Watch,
};

/// An export by the buffer protocol. It is boxed since it may point into itself. PyO3's own type
/// for it refuses scalars and ctypes arrays.
///
/// Its drop needs the GIL. So it is kept only beside the GIL's token, or as a Python object.
#[pyclass(frozen, module = "gdr_window")]
struct View(Box<ffi::Py_buffer>);

// SAFETY: the export never changes, and may be released by any thread that holds the GIL.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the export succeeded, this is its one release, and we hold the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

/// What keeps an array's memory in place.
enum Owner<'py> {
    View(View, Python<'py>),
    Object(Bound<'py, PyAny>),
    /// A tensor, and the capsule that keeps its storage.
    Torch(Tensor, Bound<'py, PyAny>),
}

/// As with `os.write`, a thread that changes the array during a copy makes the copied bytes
/// unspecified.
pub struct HostArray<'py> {
    pub layout: Layout,
    owner: Owner<'py>,
}

impl<'py> HostArray<'py> {
    /// Returns `None` for an object that lacks the protocol, or whose streams it would bypass.
    pub(super) fn of_buffer_protocol(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let py = object.py();
        // SAFETY: the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return Ok(None);
        }
        if !object.is_instance_of::<PyBytes>()
            && object
                .get_type()
                .hasattr(intern!(py, "__cuda_array_interface__"))?
        {
            return Ok(None);
        }
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the call fills in `raw`.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, ffi::PyBUF_RECORDS_RO) }
            != 0
        {
            return Err(PyErr::fetch(py));
        }
        let view = View(raw);
        let raw = &*view.0;
        let axes = |numbers: *mut isize| {
            if numbers.is_null() {
                return None;
            }
            // SAFETY: the shape and the strides have one number for each dimension.
            let numbers = unsafe { slice::from_raw_parts(numbers, raw.ndim as usize) };
            Some(numbers.iter().map(|&number| number as i64).collect())
        };
        let format = if raw.format.is_null() {
            c"B"
        } else {
            // SAFETY: the format is a C string that lives as long as the view.

            unsafe { CStr::from_ptr(raw.format) }
        };
        let strided = Strided {
            address: raw.buf.expose_provenance() as u64,
            shape: axes(raw.shape).unwrap_or_default(),
            strides: axes(raw.strides),
            item_size: raw.itemsize as u64,
            dtype: dtype(object, &format.to_string_lossy(), raw.itemsize as u64)?,
            is_read_only: raw.readonly != 0,
        };
        Ok(Some(Self {
            layout: strided.into_layout()?,
            owner: Owner::View(view, py),
        }))
    }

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
    ) -> PyResult<Self> {
        let (layout, owner) = interface::read(array, interface)?;
        Ok(Self {
            layout,
            owner: Owner::Object(owner),
        })
    }

    /// An empty array may have a null address, which a slice must not have.
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.layout.address.max(1) as usize)
    }

    /// Returns the length of an array that `Array::on_host` has let through.
    fn contiguous_len(&self) -> usize {
        assert!(self.layout.is_contiguous());
        self.layout.nbytes as usize
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the array's protocol promises this many bytes there, for as long as the owner
        // lives.
        unsafe { slice::from_raw_parts(self.start(), self.contiguous_len()) }
    }

    pub fn check_writable(&self) -> PyResult<()> {
        if self.layout.is_read_only {
            return Err(PyValueError::new_err(format!(
                "the destination of {} bytes is read-only; pass a bytearray or a writable array",
                self.layout.nbytes
            )));
        }
        Ok(())
    }

    /// Tells the array's library that its bytes have changed.
    pub fn record_write(&self) -> PyResult<()> {
        match &self.owner {
            Owner::Torch(tensor, capsule) => tensor.raise_version(capsule.py()),
            _ => Ok(()),
        }
    }

    pub fn bytes_mut(&mut self) -> PyResult<&mut [u8]> {
        self.check_writable().and_then(|()| self.record_write())?;
        // SAFETY: as in `bytes`, and the protocol allows writes.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.contiguous_len()) })
    }

    /// Returns it as one side of a copy, in which its bytes are laid out as `elements`. A
    /// destination must have passed `check_writable`.
    pub fn strided(&self, elements: strided::Layout) -> strided::Array<'_> {
        let bytes = ptr::slice_from_raw_parts_mut(self.start(), self.layout.extent as usize);
        // SAFETY: as in `bytes` and `bytes_mut`. The array's elements are all in one allocation.
        unsafe { strided::Array::host_raw(bytes, elements) }
    }

    /// Returns the GPU's number and the stream of any work that may be queued on it.
    pub fn stream(&self) -> PyResult<Option<(u32, usize)>> {
        match &self.owner {
            Owner::Torch(tensor, capsule) => tensor.stream_if_pinned(capsule.py()),
            _ => Ok(None),
        }
    }

    /// Returns a contiguous array as one that an endpoint's threads may keep. A destination must
    /// have passed `check_writable`.
    pub fn into_shared(self) -> PyResult<rdma::Array> {
        let start = NonNull::new(self.start()).unwrap_or(NonNull::dangling());
        let bytes = NonNull::slice_from_raw_parts(start, self.contiguous_len());
        let (owner, watch) = match self.owner {
            Owner::View(view, py) => (Py::new(py, view)?.into_any(), None),
            Owner::Object(object) => (object.unbind(), None),
            Owner::Torch(tensor, capsule) => {
                tensor.forbid_resizing(capsule.py())?;
                let watch = Watch::new(capsule.py(), &tensor)?;
                (capsule.unbind(), Some(watch))
            }
        };
        // SAFETY: as in `bytes` and `bytes_mut`. If another thread drops the owner, PyO3 puts that
        // off until it has the GIL.
        let array = rdma::Array::from(&unsafe { rdma::HostArray::from_raw(bytes, owner) });
        Ok(match watch {
            Some(watch) => array.checked_by(move || watch.is_unchanged()),
            None => array,
        })
    }

    /// Returns a function from an element's indices to its value, if the elements are integers.
    pub fn integers(&self) -> Option<impl Fn(&[u64]) -> i128> {
        let DType::Number(kind @ ("int" | "uint"), size @ 1..=8) = self.layout.dtype else {
            return None;
        };
        let elements = &self.layout.elements;
        let unused_bits = 64 - 8 * size;
        Some(move |indices: &[u64]| {
            let mut offset = elements.offset as i64;
            for ((&index, &len), stride) in
                indices.iter().zip(&elements.shape).zip(&elements.strides)
            {
                assert!(index < len);
                offset += index as i64 * stride;
            }
            let mut bytes = [0; 8];
            // SAFETY: as in `bytes`, since this is one of the array's elements.
            unsafe {
                self.start()
                    .add(offset as usize)
                    .copy_to(bytes.as_mut_ptr(), size as usize)
            };
            let bits = u64::from_le_bytes(bytes);
            match kind {
                "int" => ((bits << unused_bits) as i64 >> unused_bits).into(),
                _ => bits.into(),
            }
        })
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
    // SAFETY: the object is new and has `len` bytes. Python lets its creator fill it until it is
    // shared.
    let out = unsafe {
        slice::from_raw_parts_mut(ffi::PyBytes_AsString(bytes.as_ptr()).cast(), len as usize)
    };
    read(out)?;
    Ok(bytes)
}

/// Reads a format string of the `struct` module.
fn dtype(array: &Bound<PyAny>, format: &str, size: u64) -> PyResult<DType> {
    let kind = match format.trim_start_matches(['@', '=', '<']) {
        "b" | "h" | "i" | "l" | "q" | "n" => "int",
        "B" | "H" | "I" | "L" | "Q" | "N" | "c" => "uint",
        "e" | "f" | "d" => "float",
        "Zf" | "Zd" => "complex",
        "?" => "bool",
        // The names of fields stand between colons.
        _ if format
            .split(':')
            .step_by(2)
            .any(|codes| codes.contains('O')) =>
        {
            return Err(holds_objects());
        }
        _ => return DType::ask(array, format),
    };
    Ok(DType::Number(kind, size))
}

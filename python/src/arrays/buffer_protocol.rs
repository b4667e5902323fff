//! Python's buffer protocol. PyO3's own type for it refuses scalars and ctypes arrays.
#![allow(unsafe_code)]

use std::{ffi::CStr, slice};

use pyo3::{ffi, intern, prelude::*, types::PyBytes};

use super::{
    host::{HostArray, Owner, View},
    layout::{DType, Role, Strided, holds_objects},
};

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

/// Returns `None` for an object that lacks the protocol, or whose streams it would bypass.
pub(super) fn export<'py>(
    object: &Bound<'py, PyAny>,
    role: Role,
) -> PyResult<Option<HostArray<'py>>> {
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
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, ffi::PyBUF_RECORDS_RO) } != 0 {
        return Err(PyErr::fetch(py));
    }
    let view = View(raw, py);
    let raw = &*view.0;
    let axes = |numbers: *mut isize| {
        // SAFETY: the shape and the strides are each null, or have one number for each dimension.
        let numbers = (!numbers.is_null())
            .then(|| unsafe { slice::from_raw_parts(numbers, raw.ndim as usize) });
        numbers.map(|numbers| numbers.iter().map(|&number| number as i64).collect())
    };
    // SAFETY: the format is null, which stands for bytes, or a C string that lives as long as the view.
    let format = if raw.format.is_null() {
        c"B"
    } else {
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
    Ok(Some(HostArray {
        layout: strided.into_layout(role)?,
        owner: Owner::View(view),
    }))
}

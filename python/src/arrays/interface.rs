//! NumPy's array interface, and the CUDA array interface, which extends it.

use pyo3::{IntoPyObjectExt, exceptions::PyTypeError, prelude::*};

use super::layout::{DType, Layout, Strided, has_a_mask, holds_objects};

/// Returns an entry that may be missing or `None`.
fn entry<'py>(interface: &Bound<'py, PyAny>, key: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    interface
        .call_method1("get", (key,))
        .map(|value| Some(value).filter(|value| !value.is_none()))
}

/// Reads a type string, such as `<f4` or `<M8[ns]`. Returns the type and its size in bytes.
fn element(array: &Bound<PyAny>, typestr: &str) -> PyResult<(DType, u64)> {
    let unknown = || {
        PyTypeError::new_err(format!(
            "the array's type string {typestr:?} is not understood"
        ))
    };
    let (code, rest) = typestr.split_at_checked(2).ok_or_else(unknown)?;
    if code.ends_with('O') {
        return Err(holds_objects());
    }
    let count: u32 = rest
        .split('[')
        .next()
        .and_then(|digits| digits.parse().ok())
        .ok_or_else(unknown)?;
    // The count is of characters for Unicode text, and else of bytes.
    let size = u64::from(count) * if code.ends_with('U') { 4 } else { 1 };
    let kind = match code.trim_start_matches(['<', '|', '=']) {
        "i" => "int",
        "u" => "uint",
        "f" if size > 1 => "float",
        "c" => "complex",
        "b" => "bool",
        _ => return Ok((DType::ask(array, typestr)?, size)),
    };
    Ok((DType::Number(kind, size), size))
}

/// Returns the layout, and what keeps the memory.
pub(super) fn read<'py>(
    array: &Bound<'py, PyAny>,
    interface: &Bound<'py, PyAny>,
) -> PyResult<(Layout, Bound<'py, PyAny>)> {
    if entry(interface, "mask")?.is_some() {
        return Err(has_a_mask());
    }
    let data =
        entry(interface, "data")?.and_then(|data| data.extract::<(u64, Bound<PyAny>)>().ok());
    let (address, is_read_only) = data.ok_or_else(|| {
        PyTypeError::new_err(
            "the array's interface gives no address; convert it with `numpy.asarray`",
        )
    })?;
    let (dtype, item_size) = element(array, interface.get_item("typestr")?.extract()?)?;
    let shape = interface.get_item("shape")?.extract()?;
    let strides = entry(interface, "strides")?
        .map(|strides| strides.extract())
        .transpose()?;
    // A NumPy scalar shows a temporary copy of itself, which only this entry keeps.
    let is_read_only = is_read_only.is_truthy()? || entry(interface, "__ref")?.is_some();
    let layout = Strided {
        address,
        shape,
        strides,
        item_size,
        dtype,
        is_read_only,
    }
    .into_layout()?;
    Ok((layout, (array, interface).into_bound_py_any(array.py())?))
}

/// Returns the `CUstream` that may have work on a CUDA array, if there is one.
pub(super) fn stream(interface: &Bound<PyAny>) -> PyResult<Option<usize>> {
    // Older versions cannot name a stream, and their producers use the default one.
    if interface.get_item("version")?.lt(3)? {
        return Ok(Some(0));
    }
    entry(interface, "stream")?
        .map(|stream| stream.extract())
        .transpose()
}

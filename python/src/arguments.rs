//! Checks and converts the arguments that are not arrays.

use std::{fmt::Display, ops::Range, time::Duration};

use gdr_window::Route;
use pyo3::{
    PyTypeInfo,
    exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyDict, PyInt, PyString},
};

use crate::exit;

/// Converts an integer. One that is negative or does not fit raises `E`, with the figures.
#[inline]
pub fn unsigned<T, E: PyTypeInfo>(number: &Bound<PyAny>, what: &str, max: T) -> PyResult<T>
where
    T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr> + Display,
{
    exit::protect_this_thread();
    number.extract().map_err(|error: PyErr| {
        if !error.is_instance_of::<PyOverflowError>(number.py()) {
            return error;
        }
        PyErr::new::<E, _>(format!("{what} must be from 0 to {max}, not {number}"))
    })
}

/// An offset or a length in bytes.
#[derive(Clone, Copy)]
pub struct ByteCount(pub u64);

impl FromPyObject<'_, '_> for ByteCount {
    type Error = PyErr;

    #[inline]
    fn extract(number: Borrowed<PyAny>) -> PyResult<Self> {
        unsigned::<_, PyValueError>(&number, "an offset or a length", u64::MAX).map(Self)
    }
}

/// A number of bytes, which may also be text such as "220M".
pub struct Size(pub u64);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(size: Borrowed<PyAny>) -> PyResult<Self> {
        let Ok(text) = size.cast::<PyString>() else {
            return unsigned::<_, PyValueError>(&size, "a size", u64::MAX).map(Self);
        };
        let text = text.to_str()?;
        let parsed = parse_size::Config::new()
            .with_binary()
            .parse_size(text.trim());
        parsed.map(Self).map_err(|_| {
            PyValueError::new_err(format!("{text:?} is not a size such as 4096, 220M or 1.5G"))
        })
    }
}

/// Returns the offsets of `len` bytes at `offset`, if they lie within `size` bytes.
pub fn range_within(size: u64, offset: u64, len: u64) -> PyResult<Range<u64>> {
    offset
        .checked_add(len)
        .filter(|&end| end <= size)
        .map(|end| offset..end)
        .ok_or_else(|| {
            PyIndexError::new_err(format!(
                "{len} bytes at offset {offset} do not fit: there are only {size} bytes"
            ))
        })
}

pub fn route(name: &str) -> PyResult<Route> {
    let routes = [
        ("auto", Route::Auto),
        ("window", Route::Window),
        ("engine", Route::Engine),
    ];
    let found = routes
        .into_iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    found.map(|(_, route)| route).ok_or_else(|| {
        PyValueError::new_err(format!(
            r#"the route must be "auto", "window" or "engine", not {name:?}"#
        ))
    })
}

/// Converts seconds. `None` and infinity mean no limit.
pub fn timeout(seconds: Option<f64>) -> PyResult<Duration> {
    match seconds.unwrap_or(f64::INFINITY) {
        seconds @ 0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        seconds => Err(PyValueError::new_err(format!(
            "the timeout must be 0 seconds or more, not {seconds}"
        ))),
    }
}

/// Returns the handle of a `torch.Stream`, which may be of any kind of device. Its ID is PyTorch's own.
fn handle_of_torch_stream<'py>(stream: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, device) = (stream.py(), stream.getattr("device")?);
    if device.getattr("type")?.ne("cuda")? {
        return Err(PyTypeError::new_err(format!(
            "this stream is on {device}, and not a CUDA stream; pass one such as torch.cuda.current_stream()"
        )));
    }
    let identity = PyDict::new(py);
    for name in ["stream_id", "device_index", "device_type"] {
        identity.set_item(name, stream.getattr(name)?)?;
    }
    py.import("torch.cuda")?
        .call_method("Stream", (), Some(&identity))?
        .getattr("cuda_stream")
}

/// Returns the `CUstream` of a library's stream object, or of a handle.
pub fn stream_handle(stream: &Bound<PyAny>) -> PyResult<usize> {
    let py = stream.py();
    let handle = if stream.is_instance_of::<PyInt>() {
        stream.clone()
    } else if let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        // The protocol's first drafts had an attribute in place of the method.
        if protocol.is_callable() {
            protocol.call0()?
        } else {
            protocol
        }
        .get_item(1)?
    } else if let Some(handle) = stream.getattr_opt(intern!(py, "cuda_stream"))? {
        handle
    } else if stream.hasattr(intern!(py, "stream_id"))? {
        handle_of_torch_stream(stream)?
    } else if stream.hasattr(intern!(py, "wait_event"))?
        && let Some(handle) = stream.getattr_opt(intern!(py, "ptr"))?
    {
        // Many of CuPy's objects have a `ptr`, but only its streams have that method.
        handle
    } else {
        let name = stream.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "{name} is not a CUDA stream; pass one such as torch.cuda.current_stream(), or its handle"
        )));
    };
    unsigned::<_, PyValueError>(&handle, "a stream's handle", usize::MAX)
}

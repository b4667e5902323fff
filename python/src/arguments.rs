//! Checks and converts the arguments that are neither arrays nor streams.

use std::{fmt::Display, ops::Range, time::Duration};

use gdr_window::Route;
use pyo3::{
    PyTypeInfo,
    exceptions::{PyIndexError, PyOverflowError, PyValueError},
    prelude::*,
    types::PyString,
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
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(PyIndexError::new_err(format!(
            "{len} bytes at offset {offset} do not fit: there are only {size} bytes"
        ))),
    }
}

pub fn route(name: &str) -> PyResult<Route> {
    match name.trim() {
        name if name.eq_ignore_ascii_case("auto") => Ok(Route::Auto),
        name if name.eq_ignore_ascii_case("window") => Ok(Route::Window),
        name if name.eq_ignore_ascii_case("engine") => Ok(Route::Engine),
        _ => Err(PyValueError::new_err(format!(
            r#"the route must be "auto", "window" or "engine", not {name:?}"#
        ))),
    }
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

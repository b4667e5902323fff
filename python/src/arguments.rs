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

/// Returns the one of `choices` that `name` names, in any letter case.
pub fn choice<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let found = choices
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    found.map(|&(_, chosen)| chosen).ok_or_else(|| {
        let mut known = Vec::from_iter(choices.iter().map(|(known, _)| format!("{known:?}")));
        let last = known.pop().unwrap_or_default();
        PyValueError::new_err(format!(
            "the {what} must be {} or {last}, not {name:?}",
            known.join(", ")
        ))
    })
}

pub fn route(name: &str) -> PyResult<Route> {
    let routes = [
        ("auto", Route::Auto),
        ("window", Route::Window),
        ("engine", Route::Engine),
    ];
    choice("route", name, &routes)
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

//! Turns the library's errors into Python's usual exceptions.

use std::io;

use gdr_window::{Error as Cause, ErrorKind, rdma};
use pyo3::{
    exceptions::{
        PyConnectionError, PyEOFError, PyIndexError, PyKeyError, PyMemoryError, PyOSError,
        PyPermissionError, PyRuntimeError, PyTimeoutError, PyValueError,
    },
    prelude::*,
};

pyo3::create_exception!(
    gdr_window,
    Error,
    PyRuntimeError,
    "The GPU or its driver failed or ran short, a request was cancelled or could not be served, or the call was made in a forked child."
);

fn of_kind(cause: &Cause, text: String) -> PyErr {
    if let Cause::File { cause, .. } = cause.reason() {
        return match cause.raw_os_error() {
            Some(errno) => PyOSError::new_err((errno, text)),
            None if cause.kind() == io::ErrorKind::UnexpectedEof => PyEOFError::new_err(text),
            None => PyOSError::new_err(text),
        };
    }
    match cause.kind() {
        ErrorKind::OutOfBounds => PyIndexError::new_err(text),
        ErrorKind::InvalidInput | ErrorKind::TooLong => PyValueError::new_err(text),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(text),
        ErrorKind::TimedOut => PyTimeoutError::new_err(text),
        _ => Error::new_err(text),
    }
}

/// The exception of a copy that stopped midway has the bytes that are done as its attribute `done`.
#[cold]
pub fn exception(error: Cause) -> PyErr {
    let exception = of_kind(&error, error.to_string());
    let Cause::Partial { done, .. } = error else {
        return exception;
    };
    Python::attach(|py| exception.value(py).setattr("done", done))
        .err()
        .unwrap_or(exception)
}

/// Converts a result of the library.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for gdr_window::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

/// A peer that has timed out has lost its connection, so its exception is of both kinds.
fn peer_timeout(py: Python, text: String) -> PyResult<PyErr> {
    let class = py
        .import("gdr_window._errors")?
        .getattr("PeerTimeoutError")?;
    class.call1((text,)).map(PyErr::from_value)
}

#[cold]
fn network_exception(error: rdma::Error) -> PyErr {
    use rdma::Error::*;
    let text = error.to_string();
    match error.reason() {
        Gpu(cause) => of_kind(cause, text),
        NotExposed { .. } => PyKeyError::new_err(text),
        RowOutOfBounds { .. } => PyIndexError::new_err(text),
        LengthsDiffer { .. } | EndpointClosed => PyValueError::new_err(text),
        ReadOnly { .. } | WrongKey { .. } => PyPermissionError::new_err(text),
        TimedOut { .. } | Unresponsive { .. } => {
            Python::attach(|py| peer_timeout(py, text).unwrap_or_else(|error| error))
        }
        Listen { cause, .. } => PyOSError::new_err((cause.raw_os_error(), text)),
        KeyFile { .. } | NoDevice { .. } | Call { .. } => PyOSError::new_err(text),
        Cancelled | Replaced | Unserved { .. } => Error::new_err(text),
        _ => PyConnectionError::new_err(text),
    }
}

impl<T> OrRaise<T> for rdma::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(network_exception)
    }
}

/// The error for an adopted array that no longer has its memory. `noun` is its library's word for
/// it.
pub fn moved(noun: &str, address: u64) -> PyErr {
    Error::new_err(format!(
        "the {noun} has been resized or moved, and the memory at {address:#x} is no longer its own; adopt it again"
    ))
}

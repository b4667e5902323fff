//! Waiting for a CUDA stream, in a way that Ctrl-C can end.
#![allow(unsafe_code)]

use std::time::Duration;

use gdr_window::{Buffer, Stream};
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// How often a long wait looks for Ctrl-C.
pub const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// Waits for the work that a `CUstream` has now. It releases the GIL unless the stream is idle.
#[inline]
pub fn wait_for(py: Python, buffer: &Buffer, handle: usize) -> PyResult<()> {
    // SAFETY: whoever names a stream keeps it alive during the call, as with every CUDA binding.
    let stream = unsafe { Stream::from_raw(std::ptr::with_exposed_provenance_mut(handle)) };
    let Some(mut work) = buffer.work_on(stream).or_raise()? else {
        return Ok(());
    };
    while !py.detach(|| work.wait(SIGNAL_PERIOD)).or_raise()? {
        py.check_signals()?;
    }
    Ok(())
}

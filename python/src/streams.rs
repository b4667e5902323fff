//! CUDA streams: finding the handle of a library's stream object, and a wait that Ctrl-C can end.
#![allow(unsafe_code)]

use std::time::Duration;

use gdr_window::{Buffer, Gpu, Stream, StreamMark};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyDict, PyInt},
};

use crate::{arguments::unsigned, errors::OrRaise};

/// How often a long wait looks for Ctrl-C.
pub const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

fn borrow<'a>(handle: usize) -> Stream<'a> {
    // SAFETY: whoever names a stream keeps it alive during the call, as with every CUDA binding.
    unsafe { Stream::from_raw(std::ptr::with_exposed_provenance_mut(handle)) }
}

/// Marks the end of the work that a `CUstream` has now.
pub fn mark(gpu: &Gpu, handle: usize) -> PyResult<StreamMark> {
    gpu.mark(borrow(handle)).or_raise()
}

/// Waits for the work that a `CUstream` has now. It releases the GIL unless the stream is idle.
#[inline]
pub fn wait_for(py: Python, buffer: &Buffer, handle: usize) -> PyResult<()> {
    let Some(mut work) = buffer.work_on(borrow(handle)).or_raise()? else {
        return Ok(());
    };
    while !py.detach(|| work.wait(SIGNAL_PERIOD)).or_raise()? {
        py.check_signals()?;
    }
    Ok(())
}

/// Returns the handle of a `torch.Stream`, which may be of any kind of device. Its ID is PyTorch's
/// own.
fn handle_of_torch_stream<'py>(stream: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = stream.py();
    let device = stream.getattr("device")?;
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
        let version_and_handle = if protocol.is_callable() {
            protocol.call0()?
        } else {
            protocol
        };
        version_and_handle.get_item(1)?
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

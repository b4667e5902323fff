//! Gives a buffer to array libraries, as one dimension of `uint8`.
#![allow(unsafe_code)]

use std::sync::Arc;

use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDataType, DLDevice},
    metadata::Fixed,
    python::ExportRequest,
};
use pyo3::{
    exceptions::{PyAttributeError, PyBufferError},
    prelude::*,
    types::PyDict,
};

use crate::memory::Memory;

const SIMULATED: &str =
    "a simulated GPU's memory cannot be given to an array library; use `read` or `copy`";

/// What an exported tensor holds. Its library may drop that on any thread.
struct TensorOwner(Option<Arc<Memory>>);

impl Drop for TensorOwner {
    fn drop(&mut self) {
        // An adopted array would otherwise stay until the next call into this module.
        if let Some(adopted) = self.0.take().filter(|memory| memory.producer.is_some()) {
            Python::try_attach(|_| drop(adopted));
        }
    }
}

pub fn dlpack_device(memory: &Memory) -> PyResult<DLDevice> {
    memory
        .index
        .map(|index| DLDevice::cuda(index as i32))
        .ok_or_else(|| PyBufferError::new_err(SIMULATED))
}

fn tensor<M: ManagedTensorBase>(
    py: Python,
    memory: &Arc<Memory>,
    flags: DlpackFlags,
) -> PyResult<Managed<M>> {
    let refuse = |error: &dyn ToString| PyBufferError::new_err(error.to_string());
    let prepared = Fixed::new([memory.buffer.len()], [1])
        .prepare_as::<M>()
        .map_err(|error| refuse(&error))?;
    let address = memory.export_address(py)? as usize;
    let mut tensor = prepared.initialize(Box::new(TensorOwner(Some(memory.clone()))));
    tensor
        .set_data(std::ptr::without_provenance_mut(address))
        .set_device(dlpack_device(memory)?)
        .set_dtype(DLDataType::of::<u8>())
        .set_flags(flags)
        .map_err(|error| refuse(&error))?;
    // SAFETY: the tensor describes the buffer's bytes, and owns a handle that keeps them.
    Ok(unsafe { tensor.finish() })
}

/// The consumer's stream needs no waiting, since our writes have ended when their calls return.
pub fn dlpack<'py>(
    py: Python<'py>,
    memory: &Arc<Memory>,
    request: &ExportRequest<'py>,
) -> PyResult<Py<PyAny>> {
    let flags = if memory.is_read_only {
        DlpackFlags::READ_ONLY
    } else {
        DlpackFlags::empty()
    };
    let device = dlpack_device(memory)?;
    request.export_zero_copy(
        py,
        device,
        flags,
        || tensor(py, memory, flags),
        || tensor(py, memory, flags),
    )
}

pub fn cuda_array_interface<'py>(py: Python<'py>, memory: &Memory) -> PyResult<Bound<'py, PyDict>> {
    // Libraries test for the interface with `hasattr`.
    memory
        .index
        .ok_or_else(|| PyAttributeError::new_err(SIMULATED))?;
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("data", (memory.export_address(py)?, memory.is_read_only))?;
    interface.set_item("shape", (memory.buffer.len(),))?;
    interface.set_item("typestr", "|u1")?;
    interface.set_item("strides", py.None())?;
    interface.set_item("stream", py.None())?;
    Ok(interface)
}

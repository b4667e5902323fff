//! What a Python buffer, its leases and the arrays exported from it share.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use gdr_window::Buffer;
use pyo3::{PyTraverseError, PyVisit, exceptions::PyValueError, prelude::*};

use crate::{
    arrays::{Adopted, Producer, Tensor, Watch, follow_consumers},
    errors::OrRaise,
    streams,
};

/// Keeps a tensor's storage during a call, even if another thread gives the tensor a new one.
#[must_use]
pub struct Held<'py>(Option<Bound<'py, PyAny>>);

pub struct Memory {
    pub buffer: Buffer,
    /// The GPU's CUDA number. A simulated one has none.
    pub index: Option<u32>,
    pub is_read_only: bool,
    /// It is `None` for memory from `Gpu.alloc`.
    pub producer: Option<Producer>,
    /// The buffer's reference to the array or its capsule, which is here for the garbage collector.
    owner: Option<Arc<Py<PyAny>>>,
    /// Whether its address has been given out, so that any library may have kernels queued on it.
    is_given_out: AtomicBool,
    /// The storage of an adopted tensor, once an exported array needs it.
    exported_storage: OnceLock<Py<PyAny>>,
}

impl Memory {
    pub fn allocated(buffer: Buffer, index: Option<u32>) -> Self {
        Self {
            buffer,
            index,
            is_read_only: false,
            producer: None,
            owner: None,
            is_given_out: AtomicBool::new(false),
            exported_storage: OnceLock::new(),
        }
    }

    pub fn adopted(array: Adopted) -> Self {
        Self {
            is_read_only: array.layout.is_read_only,
            producer: Some(array.producer),
            owner: Some(array.owner),
            ..Self::allocated(array.buffer, Some(array.index))
        }
    }

    #[inline]
    fn tensor(&self) -> Option<&Tensor> {
        match &self.producer {
            Some(Producer::Torch(tensor)) => Some(tensor),
            _ => None,
        }
    }

    /// Checks that the memory is still the array's.
    #[inline]
    pub fn hold<'py>(&self, py: Python<'py>) -> PyResult<Held<'py>> {
        self.tensor()
            .map(|tensor| tensor.storage(py))
            .transpose()
            .map(Held)
    }

    /// Does that check, and returns what repeats it on any thread, if the memory is a tensor's.
    pub fn watch(&self, py: Python) -> PyResult<Option<Watch>> {
        self.tensor()
            .map(|tensor| Watch::new(py, tensor))
            .transpose()
    }

    #[inline]
    pub fn check_writable(&self) -> PyResult<()> {
        if self.is_read_only {
            return Err(PyValueError::new_err(format!(
                "the GPU array of {} bytes is read-only, as all of JAX's are; fill a buffer from `Gpu.alloc`, \
                 and pass that to `from_dlpack`",
                self.buffer.len()
            )));
        }
        Ok(())
    }

    /// Tells the array's library that its bytes have changed.
    #[inline]
    pub fn record_write(&self, py: Python) -> PyResult<()> {
        self.tensor()
            .map_or(Ok(()), |tensor| tensor.raise_version(py))
    }

    /// Waits for the current stream of each library that may have queued work on the memory.
    #[inline]
    pub fn wait(&self, py: Python) -> PyResult<()> {
        self.follow(py, |_, stream| streams::wait_for(py, &self.buffer, stream))
    }

    /// Gives `follow` each of those streams, after its GPU's number.
    #[inline]
    pub fn follow(
        &self,
        py: Python,
        mut follow: impl FnMut(u32, usize) -> PyResult<()>,
    ) -> PyResult<()> {
        let Some(index) = self.index else {
            return Ok(());
        };
        if let Some(producer) = &self.producer {
            producer.follow(py, &self.buffer, index, |stream| follow(index, stream))?;
        }
        if self.is_given_out.load(Relaxed) {
            follow_consumers(py, index, |stream| follow(index, stream))
        } else {
            Ok(())
        }
    }

    /// Readies the memory for a copy from it. The check comes last, since other threads run during
    /// the wait.
    #[inline]
    pub fn for_reading<'py>(&self, py: Python<'py>, wait: bool) -> PyResult<Held<'py>> {
        if wait {
            self.wait(py)?;
        }
        self.hold(py)
    }

    /// Readies the memory for a copy to it.
    #[inline]
    pub fn for_writing<'py>(&self, py: Python<'py>, wait: bool) -> PyResult<Held<'py>> {
        self.check_writable()?;
        let held = self.for_reading(py, wait)?;
        self.record_write(py).map(|()| held)
    }

    /// Returns the device address for code whose kernels we do not see.
    pub fn give_out_address(&self, py: Python) -> PyResult<u64> {
        self.give_out_held(&self.hold(py)?)
    }

    fn give_out_held(&self, _: &Held) -> PyResult<u64> {
        self.buffer.check_memory().or_raise()?;
        self.is_given_out.store(true, Relaxed);
        Ok(self.buffer.device_ptr())
    }

    /// Returns the device address for an array that will keep this memory alive.
    pub fn export_address(&self, py: Python) -> PyResult<u64> {
        let held = self.hold(py)?;
        if let Held(Some(storage)) = &held {
            self.exported_storage
                .get_or_init(|| storage.clone().unbind());
        }
        self.give_out_held(&held)
    }
}

/// The one reference to a `Memory` that all its buffers and leases share. It lets the garbage
/// collector free an array that has its own buffer as an attribute.
#[pyclass(frozen, module = "gdr_window")]
pub struct SharedMemory(pub Arc<Memory>);

#[pymethods]
impl SharedMemory {
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        // A call or an exported array keeps the adopted array alive, and the collector sees
        // neither.
        if Arc::strong_count(&self.0) > 1 {
            return Ok(());
        }
        visit.call(self.0.owner.as_deref())?;
        self.0
            .producer
            .as_ref()
            .map_or(Ok(()), |producer| producer.traverse(&visit))
    }
}

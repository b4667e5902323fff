//! What a Python buffer, its leases and the arrays exported from it share.

use gdr_window::Buffer;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    arrays::{Adopted, TorchStorage},
    errors::OrRaise,
};

pub struct Memory {
    pub buffer: Buffer,
    /// The GPU's CUDA number. A simulated one has none.
    pub index: Option<u32>,
    pub is_read_only: bool,
    pub is_adopted: bool,
    storage: Option<TorchStorage>,
}

impl Memory {
    pub fn allocated(buffer: Buffer, index: Option<u32>) -> Self {
        Self { buffer, index, is_read_only: false, is_adopted: false, storage: None }
    }

    pub fn adopted(Adopted { buffer, index, layout, storage }: Adopted) -> Self {
        Self { buffer, index: Some(index), is_read_only: layout.is_read_only, is_adopted: true, storage }
    }

    /// Checks that the memory is still the array's.
    #[inline]
    pub fn for_reading(&self, py: Python) -> PyResult<&Buffer> {
        self.storage.as_ref().map_or(Ok(()), |storage| storage.check(py)).map(|()| &self.buffer)
    }

    /// Checks that as well, and that the array may be changed.
    #[inline]
    pub fn for_writing(&self, py: Python) -> PyResult<&Buffer> {
        if self.is_read_only {
            return Err(PyValueError::new_err(format!(
                "the GPU array of {} bytes is read-only, as all of JAX's are; fill a buffer from `Gpu.alloc`, \
                 and pass that to `from_dlpack`",
                self.buffer.len()
            )));
        }
        self.for_reading(py)
    }

    /// Returns the device address for code whose kernels we do not see. Memory of ours then outlasts them.
    pub fn expose(&self, py: Python) -> PyResult<u64> {
        // An empty read fails in a forked child, and does nothing else.
        self.for_reading(py)?.read_at(0, &mut []).or_raise()?;
        if !self.is_adopted {
            self.buffer.free_after_kernels();
        }
        Ok(self.buffer.device_ptr())
    }
}

//! The memory at either end of a request.

use std::sync::Arc;

use super::{host_array::HostArray, storage::route_for};
use crate::{
    Buffer, Route, Row,
    rdma::error::{Error, Result},
    route,
};

#[derive(Clone, Debug)]
enum Memory {
    Gpu(Buffer),
    Host(HostArray),
}

/// A [`Buffer`] or a [`HostArray`], as an [`Endpoint`](crate::rdma::Endpoint) takes it. It keeps
/// the memory alive, and pins none of it.
#[derive(Clone, derive_more::Debug)]
#[debug("Array({memory:?})")]
pub struct Array {
    memory: Memory,
    is_current: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl From<&Buffer> for Array {
    fn from(buffer: &Buffer) -> Self {
        Self::new(Memory::Gpu(buffer.clone()))
    }
}

impl From<&HostArray> for Array {
    fn from(array: &HostArray) -> Self {
        Self::new(Memory::Host(array.clone()))
    }
}

impl From<&Array> for Array {
    fn from(array: &Array) -> Self {
        array.clone()
    }
}

impl Array {
    fn new(memory: Memory) -> Self {
        Self {
            memory,
            is_current: None,
        }
    }

    /// Has the endpoint's threads call `is_current` before and after each copy. If that gives
    /// `false`, the request fails with [`Error::Replaced`]. It must be quick, and must not block.
    ///
    /// This is for memory that its owner can give up without telling CUDA, as a caching allocator
    /// does.
    #[must_use]
    pub fn checked_by(mut self, is_current: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.is_current = Some(Arc::new(is_current));
        self
    }

    /// Returns its length in bytes.
    pub fn len(&self) -> u64 {
        match &self.memory {
            Memory::Gpu(buffer) => buffer.len(),
            Memory::Host(array) => array.len(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn buffer(&self) -> Option<&Buffer> {
        match &self.memory {
            Memory::Gpu(buffer) => Some(buffer),
            Memory::Host(_) => None,
        }
    }

    /// Returns a number for the GPU or the host that has it, and its address there.
    pub(crate) fn location(&self) -> (usize, u64) {
        match &self.memory {
            Memory::Gpu(Buffer { state, .. }) => {
                (std::ptr::from_ref(state.gpu()).addr(), state.range.start)
            }
            Memory::Host(array) => (0, array.address()),
        }
    }

    pub(super) fn check_current(&self) -> Result<()> {
        match &self.is_current {
            Some(is_current) if !is_current() => Err(Error::Replaced),
            _ => Ok(()),
        }
    }

    /// Checks that all of its memory is still there.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_current()?;
        Ok(self.buffer().map_or(Ok(()), Buffer::check_memory)?)
    }

    pub(super) fn read_rows(&self, rows: &[Row], out: &mut [u8]) -> Result<()> {
        self.check_current()?;
        match (&self.memory, rows) {
            (Memory::Host(array), _) => array.read_rows(rows, out)?,
            (Memory::Gpu(buffer), [row]) => {
                let out = &mut out[row.host_offset as usize..][..row.len as usize];
                buffer.read_via(route_for(buffer), row.buffer_offset, out)?;
            }
            (Memory::Gpu(buffer), _) => buffer.read_rows_via(route_for(buffer), out, rows)?,
        }
        self.check_current()
    }

    /// On return the bytes are visible to kernels, even to those that are running.
    pub(super) fn write_rows(&self, rows: &[Row], bytes: &[u8]) -> Result<()> {
        self.check_current()?;
        match &self.memory {
            Memory::Host(array) => array.write_rows(rows, bytes)?,
            Memory::Gpu(buffer) => write_and_flush(buffer, rows, bytes)?,
        }
        self.check_current()
    }
}

fn write_and_flush(buffer: &Buffer, rows: &[Row], bytes: &[u8]) -> crate::Result<()> {
    let route = route_for(buffer);
    let (taken, last) = match rows {
        [] => return Ok(()),
        [row] => {
            let bytes = &bytes[row.host_offset as usize..][..row.len as usize];
            (buffer.write_via(route, row.buffer_offset, bytes)?, row)
        }
        [.., last] => (
            buffer.write_rows_via(route, bytes, rows).map(|()| route)?,
            last,
        ),
    };
    if taken == Route::Engine {
        return Ok(());
    }
    let start = buffer.state.range.start + last.buffer_offset;
    route::read_back(&buffer.state, &(start..start + last.len))
}

//! Turns arrays into what an endpoint's threads can keep, and marks their streams.

use std::sync::Arc;

use gdr_window::{StreamMark, rdma};
use pyo3::prelude::*;

use crate::{
    arrays::{Array, Role, follow_consumers},
    buffer::Buffer,
    memory::Memory,
    open_gpus, streams,
};

/// The work that a request or an exposure must follow.
#[derive(Default)]
pub struct Marks(pub Vec<StreamMark>);

impl Marks {
    fn add(&mut self, py: Python, index: u32, stream: usize) -> PyResult<()> {
        self.0
            .push(streams::mark(&open_gpus::get(py, index)?, stream)?);
        Ok(())
    }

    /// Marks this thread's current streams on each GPU that is open. Those are all that an exposed
    /// array can be on.
    pub fn add_current_streams(&mut self, py: Python) -> PyResult<()> {
        open_gpus::all(py)
            .into_keys()
            .try_for_each(|index| follow_consumers(py, index, |stream| self.add(py, index, stream)))
    }

    /// Converts a contiguous array, and marks its current stream unless `wait` says not to. With
    /// `is_written`, the network may change it.
    pub fn operand(
        &mut self,
        object: &Bound<PyAny>,
        is_written: bool,
        wait: Option<bool>,
    ) -> PyResult<rdma::Array> {
        let py = object.py();
        let role = if is_written {
            Role::Destination
        } else {
            Role::Source
        };
        let (memory, waits) = match object.cast::<Buffer>() {
            Ok(buffer) => (buffer.get().memory()?, buffer.get().waits(wait)),
            Err(_) => match Array::of(object, role)? {
                Array::Host(array) => {
                    array.layout.check_contiguous(role)?;
                    if is_written {
                        array.check_writable().and_then(|()| array.record_write())?;
                    }
                    if wait != Some(false)
                        && let Some((index, stream)) = array.stream()?
                    {
                        self.add(py, index, stream)?;
                    }
                    return array.into_shared();
                }
                Array::Device(array) => {
                    let adopted = array
                        .adopt_with(py, |adopted, stream| self.add(py, adopted.index, stream))?;
                    adopted.layout.check_contiguous(role)?;
                    (Arc::new(Memory::adopted(adopted)), wait.unwrap_or(true))
                }
            },
        };
        if is_written {
            memory
                .check_writable()
                .and_then(|()| memory.record_write(py))?;
        }
        if waits {
            memory.follow(py, |index, stream| self.add(py, index, stream))?;
        }
        let watch = memory.watch(py)?;
        let array = rdma::Array::from(&memory.buffer);
        Ok(array.checked_by(move || {
            // While this holds the memory, the garbage collector leaves its array alone.
            let _kept = &memory;
            watch.as_ref().is_none_or(|watch| watch.is_unchanged())
        }))
    }
}

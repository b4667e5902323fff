//! The functions `adopt` and `copy`.

use std::sync::Arc;

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use crate::{
    arrays::{Array, DType, HostArray, Layout, Role, tuple},
    buffer::Buffer,
    errors::OrRaise,
    memory::Memory,
};

/// An argument that has been made ready for a copy.
enum Operand<'py> {
    Host(HostArray<'py>),
    /// The flag says whether its copies wait for its stream.
    Device(Arc<Memory>, Layout, bool),
}

impl<'py> Operand<'py> {
    fn of(object: &Bound<'py, PyAny>, role: Role, wait: Option<bool>) -> PyResult<Self> {
        if let Ok(buffer) = object.cast::<Buffer>() {
            let memory = buffer.get().memory()?;
            let nbytes = memory.buffer.len();
            // Only a host array's address is used, and asking for this one would count as giving it
            // out.
            let layout = Layout {
                address: 0,
                nbytes,
                shape: vec![nbytes as i64],
                dtype: DType::BYTE,
                is_read_only: memory.is_read_only,
            };
            return Ok(Self::Device(memory, layout, buffer.get().waits(wait)));
        }
        Ok(match Array::of(object, role)? {
            Array::Host(array) => Self::Host(array),
            Array::Device(array) => {
                let adopted = array.adopt(object.py(), role)?;
                let layout = adopted.layout.clone();
                Self::Device(
                    Arc::new(Memory::adopted(adopted)),
                    layout,
                    wait.unwrap_or(true),
                )
            }
        })
    }

    fn layout(&self) -> &Layout {
        match self {
            Self::Host(array) => &array.layout,
            Self::Device(_, layout, _) => layout,
        }
    }
}

/// Whether an object is plain bytes, as `bytes` and `Buffer` are, and not an array that has `uint8`
/// elements.
fn is_untyped(object: &Bound<PyAny>, layout: &Layout) -> PyResult<bool> {
    Ok(layout.dtype == DType::BYTE
        && layout.shape.len() == 1
        && !object.hasattr(intern!(object.py(), "dtype"))?)
}

/// Refuses a copy that would change what the bytes mean. If `is_typed` is not set, only the sizes
/// must agree.
fn check_match(destination: &Layout, source: &Layout, is_typed: bool) -> PyResult<()> {
    let describe = |layout: &Layout| {
        let shape = tuple(&layout.shape);
        format!(
            "{} of shape {shape} ({} bytes)",
            layout.dtype, layout.nbytes
        )
    };
    let mismatch = |what| {
        format!(
            "cannot copy {} to {}: {what}",
            describe(source),
            describe(destination)
        )
    };
    if is_typed && destination.dtype != source.dtype {
        Err(PyTypeError::new_err(mismatch(
            "the element types differ; convert the source first",
        )))
    } else if destination.nbytes != source.nbytes {
        Err(PyValueError::new_err(mismatch("the sizes differ")))
    } else if is_typed && destination.shape != source.shape {
        Err(PyValueError::new_err(mismatch(
            "the shapes differ; reshape the source first",
        )))
    } else {
        Ok(())
    }
}

/// Return the bytes of a contiguous GPU array as a Buffer, which keeps the array alive.
///
/// It takes an array of PyTorch, CuPy or JAX, or any other with DLPack or the CUDA array interface.
/// A JAX array gives a read-only buffer.
///
/// This waits for the array's current stream, since even a new array may be memory that queued
/// kernels still use, and so does each of the buffer's copies. With `wait=False` neither does. Pass
/// that if you order the work yourself, or if a kernel that never ends is on the stream.
#[pyfunction]
#[pyo3(signature = (array, *, wait=None))]
pub fn adopt(array: &Bound<PyAny>, wait: Option<bool>) -> PyResult<Buffer> {
    match Operand::of(array, Role::Adopted, wait)? {
        Operand::Device(memory, _, wait) => {
            let _held = memory.for_reading(array.py(), wait)?;
            match array.cast::<Buffer>() {
                Ok(buffer) => buffer.get().alias(array.py(), wait),
                Err(_) => Buffer::new(array.py(), memory, wait),
            }
        }
        Operand::Host(array) => Err(PyTypeError::new_err(format!(
            "this array of {} bytes is in host memory, and only one on a GPU can be adopted",
            array.layout.nbytes
        ))),
    }
}

/// Copy `source` to `destination`, and return `destination`. One or both must be on a GPU.
///
/// Both must be contiguous, and have the same shape and element type. If one is plain bytes, such
/// as `bytes` or a Buffer, only the sizes must agree. The copy has ended when the call returns.
///
/// This first waits for each GPU array's current stream, unless `wait` is False. A Buffer waits as
/// in its own copies.
#[pyfunction]
#[pyo3(signature = (destination, source, *, wait=None))]
pub fn copy<'py>(
    destination: &Bound<'py, PyAny>,
    source: &Bound<'py, PyAny>,
    wait: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = destination.py();
    let to = Operand::of(destination, Role::Destination, wait)?;
    let from = Operand::of(source, Role::Source, wait)?;
    let is_typed = !is_untyped(destination, to.layout())? && !is_untyped(source, from.layout())?;
    check_match(to.layout(), from.layout(), is_typed)?;
    let copied = match (to, from) {
        (Operand::Device(to, _, wait), Operand::Host(from)) => {
            let _held = to.for_writing(py, wait)?;
            let bytes = from.bytes();
            py.detach(|| to.buffer.write_at(0, bytes))
        }
        (Operand::Host(mut to), Operand::Device(from, _, wait)) => {
            let out = to.bytes_mut()?;
            let _held = from.for_reading(py, wait)?;
            py.detach(|| from.buffer.read_at(0, out))
        }
        (Operand::Device(to, _, wait_to), Operand::Device(from, _, wait_from)) => {
            let _held = [
                from.for_reading(py, wait_from)?,
                to.for_writing(py, wait_to)?,
            ];
            py.detach(|| to.buffer.copy_from(0, &from.buffer, ..))
        }
        (Operand::Host(_), Operand::Host(_)) => {
            return Err(PyTypeError::new_err(
                "both arrays are in host memory, and one must be on a GPU",
            ));
        }
    };
    copied.or_raise().map(|()| destination.clone())
}

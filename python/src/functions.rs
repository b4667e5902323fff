//! The functions `adopt` and `copy`.

use std::sync::Arc;

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use crate::{
    arrays::{Array, DType, HostArray, Layout, tuple},
    buffer::Buffer,
    errors::OrRaise,
    memory::Memory,
};

/// An argument that has been made ready for a copy.
enum Operand<'py> {
    Host(HostArray<'py>),
    Device(Arc<Memory>, Layout),
}

impl<'py> Operand<'py> {
    fn of(object: &Bound<'py, PyAny>, wait: bool) -> PyResult<Self> {
        if let Ok(buffer) = object.cast::<Buffer>() {
            let memory = buffer.get().memory()?;
            let (address, nbytes, is_read_only) =
                (memory.buffer.device_ptr(), memory.buffer.len(), memory.is_read_only);
            let layout =
                Layout { address, nbytes, shape: vec![nbytes as i64], dtype: DType::BYTE, is_read_only };
            return Ok(Self::Device(memory, layout));
        }
        Ok(match Array::of(object)? {
            Array::Host(array) => Self::Host(array),
            Array::Device(array) => {
                let adopted = array.adopt(wait)?;
                let layout = adopted.layout.clone();
                Self::Device(Arc::new(Memory::adopted(adopted)), layout)
            }
        })
    }

    fn layout(&self) -> &Layout {
        match self {
            Self::Host(array) => &array.layout,
            Self::Device(_, layout) => layout,
        }
    }
}

/// Whether an object is plain bytes, as `bytes` and `Buffer` are, and not an array that has `uint8` elements.
fn is_untyped(object: &Bound<PyAny>, layout: &Layout) -> PyResult<bool> {
    Ok(layout.dtype == DType::BYTE
        && layout.shape.len() == 1
        && !object.hasattr(intern!(object.py(), "dtype"))?)
}

/// Refuses a copy that would change what the bytes mean. If `is_typed` is not set, only the sizes must agree.
fn check_match(destination: &Layout, source: &Layout, is_typed: bool) -> PyResult<()> {
    let describe = |Layout { dtype, shape, nbytes, .. }: &Layout| {
        format!("{dtype} of shape {} ({nbytes} bytes)", tuple(shape))
    };
    let mismatch = |what| format!("cannot copy {} to {}: {what}", describe(source), describe(destination));
    if is_typed && destination.dtype != source.dtype {
        Err(PyTypeError::new_err(mismatch("the element types differ; convert one first")))
    } else if destination.nbytes != source.nbytes {
        Err(PyValueError::new_err(mismatch("the sizes differ")))
    } else if is_typed && destination.shape != source.shape {
        Err(PyValueError::new_err(mismatch("the shapes differ; reshape one first")))
    } else {
        Ok(())
    }
}

/// Return the bytes of a contiguous GPU array as a Buffer, which keeps the array alive.
///
/// It takes an array of PyTorch, CuPy or JAX, or any other with DLPack or the CUDA array interface. A JAX array
/// gives a read-only buffer.
///
/// This first waits for the array's current stream, since even a new array may be memory that queued kernels
/// still use. Pass `wait=False` if you have ordered that yourself, or if a kernel that never ends is there.
#[pyfunction]
#[pyo3(signature = (array, *, wait=true))]
pub fn adopt(array: &Bound<PyAny>, wait: bool) -> PyResult<Buffer> {
    match Operand::of(array, wait)? {
        Operand::Device(memory, _) => Ok(Buffer::new(memory)),
        Operand::Host(array) => Err(PyTypeError::new_err(format!(
            "this array of {} bytes is in host memory, and only one on a GPU can be adopted",
            array.layout.nbytes
        ))),
    }
}

/// Copy `source` to `destination`, and return `destination`. One or both must be on a GPU.
///
/// Both must be contiguous, and have the same shape and element type. If one is plain bytes, such as `bytes`
/// or a Buffer, only the sizes must agree. The copy has ended when the call returns.
///
/// This first waits for each GPU array's current stream, as `adopt` does. A Buffer has no stream.
#[pyfunction]
#[pyo3(signature = (destination, source, *, wait=true))]
pub fn copy<'py>(
    destination: &Bound<'py, PyAny>,
    source: &Bound<'py, PyAny>,
    wait: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, to, from) = (destination.py(), Operand::of(destination, wait)?, Operand::of(source, wait)?);
    let is_typed = !is_untyped(destination, to.layout())? && !is_untyped(source, from.layout())?;
    check_match(to.layout(), from.layout(), is_typed)?;
    let copied = match (to, from) {
        (Operand::Device(to, _), Operand::Host(from)) => {
            let (buffer, bytes) = (to.for_writing(py)?, from.bytes());
            py.detach(|| buffer.write_at(0, bytes))
        }
        (Operand::Host(mut to), Operand::Device(from, _)) => {
            let (out, buffer) = (to.bytes_mut()?, from.for_reading(py)?);
            py.detach(|| buffer.read_at(0, out))
        }
        (Operand::Device(to, _), Operand::Device(from, _)) => {
            let (to, from) = (to.for_writing(py)?, from.for_reading(py)?);
            py.detach(|| to.copy_from(0, from, ..))
        }
        (Operand::Host(_), Operand::Host(_)) => {
            return Err(PyTypeError::new_err("both arrays are in host memory, and one must be on a GPU"));
        }
    };
    copied.or_raise().map(|()| destination.clone())
}

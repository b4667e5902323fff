//! The functions `adopt` and `copy`.

use std::sync::Arc;

use gdr_window::strided;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use crate::{
    arrays::{Array, DType, HostArray, Layout, Role, tuple},
    buffer::Buffer,
    errors::OrRaise,
    memory::{Held, Memory},
    pairs::{Pair, pairs},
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
            // Only a host array's address is used, and asking for this one would count as giving it
            // out.
            let layout = Layout::of_bytes(0, memory.buffer.len(), memory.is_read_only);
            return Ok(Self::Device(memory, layout, buffer.get().waits(wait)));
        }
        Ok(match Array::of(object, role)? {
            Array::Host(array) => Self::Host(array),
            Array::Device(array) => {
                let adopted = array.adopt(object.py())?;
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

    fn check_writable(&self) -> PyResult<()> {
        match self {
            Self::Host(array) => array.check_writable(),
            Self::Device(memory, ..) => memory.check_writable(),
        }
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        match self {
            Self::Device(memory, _, true) => memory.wait(py),
            _ => Ok(()),
        }
    }

    fn hold(&self, py: Python<'py>) -> PyResult<Option<Held<'py>>> {
        match self {
            Self::Host(_) => Ok(None),
            Self::Device(memory, ..) => memory.hold(py).map(Some),
        }
    }

    fn record_write(&self, py: Python) -> PyResult<()> {
        match self {
            Self::Host(array) => array.record_write(),
            Self::Device(memory, ..) => memory.record_write(py),
        }
    }

    fn strided(&self, elements: strided::Layout) -> strided::Array<'_> {
        match self {
            Self::Host(array) => array.strided(elements),
            Self::Device(memory, ..) => strided::Array::device(&memory.buffer, elements),
        }
    }
}

/// Whether an object is plain bytes, as `bytes` and `Buffer` are, and not an array that has `uint8`
/// elements.
fn is_untyped(object: &Bound<PyAny>, layout: &Layout) -> PyResult<bool> {
    Ok(layout.dtype == DType::BYTE
        && layout.elements.shape.len() == 1
        && !object.hasattr(intern!(object.py(), "dtype"))?)
}

/// Refuses a copy that would change what the bytes mean. If `is_typed` is not set, only the sizes
/// must agree.
fn check_match(destination: &Layout, source: &Layout, is_typed: bool) -> PyResult<()> {
    let describe = |layout: &Layout| {
        let shape = tuple(&layout.elements.shape);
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
    } else if is_typed && destination.elements.shape != source.elements.shape {
        Err(PyValueError::new_err(mismatch(
            "the shapes differ; reshape the source first",
        )))
    } else {
        Ok(())
    }
}

/// Returns the layouts of an array and of plain bytes that hold its elements in row-major order.
/// Both get one more axis, which runs through the bytes of an element.
fn bytewise(array: &strided::Layout, plain: &strided::Layout) -> [strided::Layout; 2] {
    let mut array = array.clone();
    array.shape.push(std::mem::replace(&mut array.item_size, 1));
    array.strides.push(1);
    let mut bytes = strided::Layout::row_major(1, &array.shape);
    bytes.offset = plain.offset;
    for stride in &mut bytes.strides {
        *stride = stride.saturating_mul(plain.strides[0]);
    }
    [array, bytes]
}

/// One checked pair of a copy, with the destination first.
struct Operands<'py> {
    sides: [Operand<'py>; 2],
    layouts: [strided::Layout; 2],
}

impl<'py> Operands<'py> {
    fn of(pair: &Pair<'py>, wait: Option<bool>) -> PyResult<Self> {
        let to = Operand::of(&pair.destination, Role::Destination, wait)?;
        let from = Operand::of(&pair.source, Role::Source, wait)?;
        let is_to_untyped = is_untyped(&pair.destination, to.layout())?;
        let is_from_untyped = is_untyped(&pair.source, from.layout())?;
        check_match(
            to.layout(),
            from.layout(),
            !is_to_untyped && !is_from_untyped,
        )?;
        if let (Operand::Host(_), Operand::Host(_)) = (&to, &from) {
            return Err(PyTypeError::new_err(
                "both arrays are in host memory, and one must be on a GPU",
            ));
        }
        to.check_writable()?;
        let [to_elements, from_elements] = [&to, &from].map(|side| &side.layout().elements);
        let layouts = if is_from_untyped {
            bytewise(to_elements, from_elements)
        } else if is_to_untyped {
            let [from, to] = bytewise(from_elements, to_elements);
            [to, from]
        } else {
            [to_elements.clone(), from_elements.clone()]
        };
        Ok(Self {
            sides: [to, from],
            layouts,
        })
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
        Operand::Device(memory, layout, wait) => {
            layout.check_contiguous(Role::Adopted)?;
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
/// Both must have the same shape and element type, and may have any strides. Bytes between the
/// elements stay untouched. If one is plain bytes, such as `bytes` or a Buffer, it holds the
/// other's elements in row-major order, and only the sizes must agree. The copy has ended when the
/// call returns. A strided copy within a GPU passes through host memory, so there your library's
/// own copy is much faster.
///
/// Two lists of arrays, or two dictionaries with the same keys, are copied pair by pair as if in
/// order, but as one batch. Every pair is checked before any byte moves.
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
    let pairs = pairs(destination, source)?;
    let check = |pair| Operands::of(pair, wait).map_err(|error| pair.blame(error));
    let operands: Vec<_> = pairs.iter().map(check).collect::<PyResult<_>>()?;
    let sides = || operands.iter().flat_map(|pair| &pair.sides);
    sides().try_for_each(|side| side.wait(py))?;
    // Other threads run during a wait, so the memory is checked after them all.
    let _held: Vec<_> = sides().map(|side| side.hold(py)).collect::<PyResult<_>>()?;
    let mut arrays = Vec::with_capacity(operands.len());
    for Operands {
        sides: [to, from],
        layouts: [to_elements, from_elements],
    } in &operands
    {
        to.record_write(py)?;
        arrays.push((
            to.strided(to_elements.clone()),
            from.strided(from_elements.clone()),
        ));
    }
    py.detach(|| strided::copy(arrays)).or_raise()?;
    Ok(destination.clone())
}

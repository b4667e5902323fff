//! Converts the table of a batch or a request.

use gdr_window::rdma;
use pyo3::{
    exceptions::{PyMemoryError, PyOverflowError, PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyDict, PyFrozenSet, PySet},
};

use crate::arrays::{Array, Role, tuple};

/// A row of three numbers.
pub trait Row {
    const MEANING: &str;

    fn new(numbers: [u64; 3]) -> Self;
}

impl Row for gdr_window::Row {
    const MEANING: &str = "a host offset, a buffer offset and a length";

    fn new([host_offset, buffer_offset, len]: [u64; 3]) -> Self {
        Self {
            host_offset,
            buffer_offset,
            len,
        }
    }
}

impl Row for rdma::Row {
    const MEANING: &str = "a local offset, a remote offset and a length";

    fn new(numbers: [u64; 3]) -> Self {
        numbers.into()
    }
}

fn out_of_range(index: usize, number: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!(
        "in row {index}, an offset or a length must be from 0 to {}, not {number}",
        u64::MAX
    ))
}

fn of_array<R: Row>(table: &Bound<PyAny>) -> PyResult<Vec<R>> {
    let Array::Host(array) = Array::of(table, Role::Source)? else {
        return Err(PyTypeError::new_err(
            "the ranges are on a GPU; move them to host memory",
        ));
    };
    let layout = &array.layout;
    let count = match layout.elements.shape[..] {
        [0] | [0, 3] => return Ok(Vec::new()),
        [count, 3] => count,
        ref shape => {
            return Err(PyValueError::new_err(format!(
                "the ranges have shape {}, and not (n, 3); each row is {}",
                tuple(shape),
                R::MEANING
            )));
        }
    };
    let integer_at = array.integers().ok_or_else(|| {
        let dtype = &layout.dtype;
        PyTypeError::new_err(format!(
            "the ranges are of {dtype}; use an integer type such as int64, in this machine's byte order"
        ))
    })?;
    let mut rows = Vec::new();
    rows.try_reserve_exact(count as usize)
        .map_err(|_| PyMemoryError::new_err(format!("there is no memory for {count} rows")))?;
    for index in 0..count {
        let number = |column| {
            let number = integer_at(&[index, column]);
            u64::try_from(number).map_err(|_| out_of_range(index as usize, number))
        };
        rows.push(R::new([number(0)?, number(1)?, number(2)?]));
    }
    Ok(rows)
}

/// Whether iterating over an object would give something other than the sequence that was meant.
fn is_set_or_dict(object: &Bound<PyAny>) -> bool {
    object.is_instance_of::<PySet>()
        || object.is_instance_of::<PyFrozenSet>()
        || object.is_instance_of::<PyDict>()
}

fn of_triple<R: Row>(index: usize, triple: &Bound<PyAny>) -> PyResult<R> {
    let describe = |fault: &str| format!("row {index} {fault}; it must be {}", R::MEANING);
    let (Ok(items), false) = (triple.try_iter(), is_set_or_dict(triple)) else {
        return Err(PyTypeError::new_err(describe("is not a sequence")));
    };
    let number = |item: PyResult<Bound<PyAny>>| {
        let item = item?;
        item.extract::<u64>().map_err(|error| {
            if error.is_instance_of::<PyOverflowError>(item.py()) {
                out_of_range(index, &item)
            } else {
                PyTypeError::new_err(describe(&format!("has {item:?}, which is not an integer")))
            }
        })
    };
    let numbers: Vec<_> = items.take(4).map(number).collect::<PyResult<_>>()?;
    let numbers = numbers.try_into();
    numbers
        .map(R::new)
        .map_err(|_| PyValueError::new_err(describe("does not have three numbers")))
}

/// Returns a copy of the rows, which no other thread can change once they have been checked.
pub fn rows<R: Row>(table: &Bound<PyAny>) -> PyResult<Vec<R>> {
    if table.hasattr(intern!(table.py(), "shape"))? {
        return of_array(table);
    }
    if is_set_or_dict(table) {
        return Err(PyTypeError::new_err(
            "ranges in a set or a dictionary have no order as rows; give a list or an array",
        ));
    }
    let triples = table.try_iter()?.enumerate();
    triples
        .map(|(index, triple)| of_triple(index, &triple?))
        .collect()
}

//! The arguments of a request: its parts, and its message.

use std::rc::Rc;

use gdr_window::rdma::Row;
use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyList, PyMapping, PyString, PyTuple},
};

use crate::{
    arrays::{Array, Role},
    rows::rows,
};

pub struct Part<'py> {
    pub name: String,
    pub local: Bound<'py, PyAny>,
    /// With none, the whole array moves.
    pub rows: Option<Rc<Vec<Row>>>,
}

const FORMS: &str = "give a name and an array, a dictionary from names to arrays, or a list of (name, array) or (name, array, ranges)";

fn misshapen(what: &str, object: &Bound<PyAny>) -> PyErr {
    let kind = object
        .get_type()
        .name()
        .map_or(String::new(), |name| name.to_string());
    PyTypeError::new_err(format!("{what} cannot be this {kind}; {FORMS}"))
}

/// Reads one item of a list or a dictionary. One that has no ranges of its own gets `shared`.
fn listed<'py>(item: Bound<'py, PyAny>, shared: &Option<Rc<Vec<Row>>>) -> PyResult<Part<'py>> {
    let is_sequence = item.is_instance_of::<PyTuple>() || item.is_instance_of::<PyList>();
    if !is_sequence || !(2..=3).contains(&item.len()?) {
        return Err(misshapen("a part", &item));
    }
    let name = item.get_item(0)?;
    if !name.is_instance_of::<PyString>() {
        return Err(misshapen("a name", &name));
    }
    let own = item.get_item(2).ok().filter(|ranges| !ranges.is_none());
    Ok(Part {
        name: name.extract()?,
        local: item.get_item(1)?,
        rows: own
            .map(|ranges| rows(&ranges).map(Rc::new))
            .transpose()?
            .or_else(|| shared.clone()),
    })
}

pub fn parts<'py>(
    first: &Bound<'py, PyAny>,
    local: Option<&Bound<'py, PyAny>>,
    ranges: Option<&Bound<'py, PyAny>>,
) -> PyResult<Vec<Part<'py>>> {
    let rows = ranges.map(rows).transpose()?.map(Rc::new);
    match (first.is_instance_of::<PyString>(), local) {
        (true, Some(local)) => Ok(vec![Part {
            name: first.extract()?,
            local: local.clone(),
            rows,
        }]),
        (true, None) => Err(PyTypeError::new_err(format!(
            "the local array is missing; {FORMS}"
        ))),
        (false, Some(_)) => Err(misshapen("a name", first)),
        (false, None) => {
            let items = match first.cast::<PyMapping>() {
                Ok(arrays) => arrays.items()?.try_iter()?,
                Err(_) => first
                    .try_iter()
                    .map_err(|_| misshapen("the parts", first))?,
            };
            items.map(|item| listed(item?, &rows)).collect()
        }
    }
}

/// Returns a copy of a notification's bytes.
pub fn message(message: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    if message.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err(
            "a notification must be bytes, and not str; pass `text.encode()`",
        ));
    }
    Ok(Array::on_host(message, Role::Source)?.bytes().to_vec())
}

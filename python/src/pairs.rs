//! The arguments of `copy`: two arrays, two lists of them or two dictionaries.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyList, PyMapping, PyTuple, PyType},
};

/// A destination and its source.
pub struct Pair<'py> {
    pub destination: Bound<'py, PyAny>,
    pub source: Bound<'py, PyAny>,
    /// Its index or its key, if it is one of many.
    place: Option<Bound<'py, PyAny>>,
}

impl Pair<'_> {
    /// Makes the error of a bad argument say which pair it is about.
    pub fn blame(&self, error: PyErr) -> PyErr {
        let py = self.source.py();
        let kind = error.get_type(py);
        let is_plain =
            kind.is(py.get_type::<PyValueError>()) || kind.is(py.get_type::<PyTypeError>());
        match &self.place {
            Some(place) if is_plain => {
                PyErr::from_type(kind, format!("in pair {place:?}, {}", error.value(py)))
            }
            _ => error,
        }
    }
}

/// Returns the arrays of a list, a tuple or a dictionary's `values()`.
fn listed<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    static VALUES: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let is_list = object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance(VALUES.import(object.py(), "collections.abc", "ValuesView")?)?;
    is_list.then(|| object.try_iter()?.collect()).transpose()
}

fn by_key<'py>(
    destinations: &Bound<'py, PyMapping>,
    sources: &Bound<'py, PyMapping>,
) -> PyResult<Vec<Pair<'py>>> {
    for (one, other, name) in [
        (destinations, sources, "source"),
        (sources, destinations, "destination"),
    ] {
        for key in one.keys()? {
            if !other.contains(&key)? {
                return Err(PyValueError::new_err(format!(
                    "there is no {name} for the key {key:?}; both dictionaries must have the same keys"
                )));
            }
        }
    }
    let pair = |key: Bound<'py, PyAny>| {
        Ok(Pair {
            destination: destinations.get_item(&key)?,
            source: sources.get_item(&key)?,
            place: Some(key),
        })
    };
    destinations.keys()?.into_iter().map(pair).collect()
}

pub fn pairs<'py>(
    destination: &Bound<'py, PyAny>,
    source: &Bound<'py, PyAny>,
) -> PyResult<Vec<Pair<'py>>> {
    if let Ok(destinations) = destination.cast()
        && let Ok(sources) = source.cast()
    {
        return by_key(destinations, sources);
    }
    let lists = (listed(destination)?, listed(source)?);
    let has_list = lists.0.is_some() || lists.1.is_some();
    let (Some(destinations), Some(sources)) = lists else {
        if has_list || destination.is_instance_of::<PyDict>() || source.is_instance_of::<PyDict>() {
            return Err(PyTypeError::new_err(format!(
                "cannot copy from a {} to a {}; give two arrays, two lists of arrays or two dictionaries",
                source.get_type().name()?,
                destination.get_type().name()?
            )));
        }
        return Ok(vec![Pair {
            destination: destination.clone(),
            source: source.clone(),
            place: None,
        }]);
    };
    if destinations.len() != sources.len() {
        return Err(PyValueError::new_err(format!(
            "there are {} destinations and {} sources; give as many of each",
            destinations.len(),
            sources.len()
        )));
    }
    let py = source.py();
    let pair = |(index, (destination, source)): (usize, _)| {
        Ok(Pair {
            destination,
            source,
            place: Some(index.into_pyobject(py)?.into_any()),
        })
    };
    destinations
        .into_iter()
        .zip(sources)
        .enumerate()
        .map(pair)
        .collect()
}

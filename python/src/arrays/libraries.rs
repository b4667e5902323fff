//! What the protocols do not tell of the best-known libraries' arrays. No library is ever imported
//! here.

use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyString},
};

/// Returns a module, if the program has imported it.
pub(super) fn imported<'py>(module: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    MODULES
        .import(module.py(), "sys", "modules")?
        .get_item(module)
}

/// Returns a module, if the program has imported it and `object` is an instance of its `class`.
pub(super) fn module_of<'py>(
    object: &Bound<'py, PyAny>,
    module: &Bound<'py, PyString>,
    class: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(module) = imported(module)? else {
        return Ok(None);
    };
    let is_instance = module
        .getattr_opt(class)?
        .map_or(Ok(false), |class| object.is_instance(&class))?;
    Ok(is_instance.then_some(module))
}

/// Whether an object is an instance of a class in a module that the program has imported.
macro_rules! is_instance {
    ($object:ident, $module:literal, $class:literal) => {{
        let py = $object.py();
        Ok(module_of($object, intern!(py, $module), intern!(py, $class))?.is_some())
    }};
}

/// JAX's arrays are immutable: it shares and caches their values. Its DLPack capsules are too old
/// to say so.
pub(super) fn is_jax_array(array: &Bound<PyAny>) -> PyResult<bool> {
    is_instance!(array, "jax", "Array")
}

pub(super) fn is_masked_array(array: &Bound<PyAny>) -> PyResult<bool> {
    is_instance!(array, "numpy.ma", "MaskedArray")
}

/// Both of CuPy's protocols give the stream of the current GPU, which may not be the array's, and
/// its DLPack rounds strides down to whole elements.
pub(super) fn is_cupy_array(array: &Bound<PyAny>) -> PyResult<bool> {
    is_instance!(array, "cupy", "ndarray")
}

/// Returns the `CUstream` that this thread's CuPy work on a GPU goes to, if the program has
/// imported CuPy.
pub(super) fn cupy_stream(py: Python, index: u32) -> PyResult<Option<usize>> {
    let Some(cuda) = imported(intern!(py, "cupy.cuda"))? else {
        return Ok(None);
    };
    let Some(getter) = cuda.getattr_opt(intern!(py, "get_current_stream"))? else {
        return Ok(None);
    };
    getter
        .call1((index,))?
        .getattr(intern!(py, "ptr"))?
        .extract()
        .map(Some)
}

//! What the protocols do not tell of the best-known libraries' arrays. No library is ever imported here.

use pyo3::{
    exceptions::PyValueError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyString},
};

use super::dlpack::Exported;
use crate::errors::Error;

/// Returns a module, if the program has imported it and `object` is an instance of its `class`.
fn module_of<'py>(
    object: &Bound<'py, PyAny>,
    module: &Bound<'py, PyString>,
    class: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let Some(module) = MODULES.import(object.py(), "sys", "modules")?.get_item(module)? else {
        return Ok(None);
    };
    let is_instance = module.getattr_opt(class)?.map_or(Ok(false), |class| object.is_instance(&class))?;
    Ok(is_instance.then_some(module))
}

/// JAX's arrays are immutable: it shares and caches their values. Its DLPack capsules are too old to say so.
pub(super) fn is_jax_array(array: &Bound<PyAny>) -> PyResult<bool> {
    Ok(module_of(array, intern!(array.py(), "jax"), intern!(array.py(), "Array"))?.is_some())
}

pub(super) fn is_masked_array(array: &Bound<PyAny>) -> PyResult<bool> {
    Ok(module_of(array, intern!(array.py(), "numpy.ma"), intern!(array.py(), "MaskedArray"))?.is_some())
}

/// A CuPy array. Both of its protocols give the stream of the current GPU, which may not be the array's, and
/// its DLPack rounds strides down to whole elements.
pub struct Cupy<'py> {
    module: Bound<'py, PyAny>,
    pub(super) array: Bound<'py, PyAny>,
}

impl<'py> Cupy<'py> {
    pub(super) fn of(array: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let module = module_of(array, intern!(array.py(), "cupy"), intern!(array.py(), "ndarray"))?;
        Ok(module.map(|module| Self { module, array: array.clone() }))
    }

    /// Returns the number of the array's GPU, and the `CUstream` that this thread's work there goes to.
    pub(super) fn gpu_and_stream(&self) -> PyResult<(u32, usize)> {
        let index = self.array.getattr("device")?.getattr("id")?.extract()?;
        let stream = self.module.getattr("cuda")?.call_method1("get_current_stream", (index,))?;
        Ok((index, stream.getattr("ptr")?.extract()?))
    }
}

/// A PyTorch tensor. Its own `__dlpack__` refuses parameters and every GPU but the current one, and
/// ignores a pending negation.
pub struct Torch<'py> {
    module: Bound<'py, PyAny>,
    pub(super) exported: Exported<'py>,
    pub(super) storage: TorchStorage,
}

impl<'py> Torch<'py> {
    pub(super) fn export(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let Some(module) = module_of(tensor, intern!(py, "torch"), intern!(py, "Tensor"))? else {
            return Ok(None);
        };
        for (test, remedy) in
            [(intern!(py, "is_conj"), "resolve_conj"), (intern!(py, "is_neg"), "resolve_neg")]
        {
            if tensor.call_method0(test)?.is_truthy()? {
                let fault = format!(
                    "the tensor's bytes are not its values, since `{test}()` is true; use `{remedy}()`"
                );
                return Err(PyValueError::new_err(fault));
            }
        }
        // Unlike the tensor, an alias of it keeps its storage through `tensor.data = other`.
        let alias = tensor.call_method0(intern!(py, "detach"))?;
        let dlpack = module.getattr(intern!(py, "utils"))?.getattr(intern!(py, "dlpack"))?;
        let exported = Exported::of(dlpack.call_method1(intern!(py, "to_dlpack"), (&alias,))?)?;
        let (layout, storage) = (&exported.layout, alias.call_method0(intern!(py, "untyped_storage"))?);
        let storage = TorchStorage::of(&storage, layout.address + layout.nbytes)?;
        if layout.nbytes > 0 && (storage.start == 0 || !storage.is_in_place(py)?) {
            return Err(PyValueError::new_err(format!(
                "the tensor's storage does not hold its {} bytes",
                layout.nbytes
            )));
        }
        Ok(Some(Self { module, exported, storage }))
    }

    /// Returns the `CUstream` that this thread's work on a GPU goes to.
    pub(super) fn current_stream(&self, index: u32) -> PyResult<usize> {
        let py = self.module.py();
        let stream = self
            .module
            .getattr(intern!(py, "cuda"))?
            .call_method1(intern!(py, "current_stream"), (index,))?;
        stream.getattr(intern!(py, "cuda_stream"))?.extract()
    }
}

/// A tensor's storage. Whoever holds it, `resize_` can move it and hand its old memory to another tensor.
pub struct TorchStorage {
    /// The storage's bound methods.
    data_ptr: Py<PyAny>,
    nbytes: Py<PyAny>,
    /// Where the storage started, and where the tensor ended.
    start: u64,
    end: u64,
}

impl TorchStorage {
    fn of(storage: &Bound<PyAny>, end: u64) -> PyResult<Self> {
        let py = storage.py();
        let (data_ptr, nbytes) =
            (storage.getattr(intern!(py, "data_ptr"))?, storage.getattr(intern!(py, "nbytes"))?);
        Ok(Self {
            start: data_ptr.call0()?.extract()?,
            end,
            data_ptr: data_ptr.unbind(),
            nbytes: nbytes.unbind(),
        })
    }

    #[inline]
    fn is_in_place(&self, py: Python) -> PyResult<bool> {
        let ask = |method: &Py<PyAny>| method.call0(py)?.extract::<u64>(py);
        Ok(ask(&self.data_ptr)? == self.start && self.start + ask(&self.nbytes)? >= self.end)
    }

    #[inline]
    pub fn check(&self, py: Python) -> PyResult<()> {
        if self.is_in_place(py)? {
            return Ok(());
        }
        Err(Error::new_err(format!(
            "the tensor has been resized, and its memory at {:#x} is no longer its own; adopt it again",
            self.start
        )))
    }
}

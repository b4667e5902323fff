//! PyTorch's tensors. Their own `__dlpack__` refuses parameters and every GPU but the current one,
//! and ignores a pending negation. No protocol tells of a tensor's version, or that its memory has
//! been replaced.

use pyo3::{
    exceptions::PyValueError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyTuple},
};

use super::{
    dlpack::Exported,
    layout::Role,
    libraries::{imported, module_of},
};
use crate::errors::moved;

/// Returns the `CUstream` that this thread's work on a GPU goes to. PyTorch's public call takes
/// 5 µs.
pub(super) fn current_stream(py: Python, index: u32) -> PyResult<usize> {
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    GETTER
        .import(py, "torch._C", "_cuda_getCurrentRawStream")?
        .call1((index,))?
        .extract()
}

/// Whether the program has imported PyTorch, and has used a GPU through it.
pub(super) fn uses_cuda(py: Python) -> PyResult<bool> {
    let Some(cuda) = imported(intern!(py, "torch.cuda"))? else {
        return Ok(false);
    };
    cuda.getattr_opt(intern!(py, "is_initialized"))?
        .map_or(Ok(false), |test| test.call0()?.is_truthy())
}

/// Returns a new CPU tensor of `len` bytes.
pub(super) fn new_host_bytes(py: Python<'_>, len: usize) -> PyResult<Bound<'_, PyAny>> {
    let torch = py.import("torch")?;
    let kind = [
        ("dtype", torch.getattr("uint8")?),
        ("device", intern!(py, "cpu").clone().into_any()),
    ];
    torch.call_method("empty", (len,), Some(&kind.into_py_dict(py)?))
}

/// A tensor, and where its bytes were when it was exported. It does not keep the tensor's storage,
/// so that `model.cpu()` frees that.
pub struct Tensor {
    tensor: Py<PyAny>,
    /// Where its storage started, and where its own bytes started and ended.
    storage_start: u64,
    start: u64,
    end: u64,
    /// A tensor from inference mode has no version.
    has_version: bool,
}

impl Tensor {
    /// Returns `None` for an object that is no tensor. The export keeps the storage for as long as
    /// it lives.
    pub(super) fn export<'py>(
        tensor: &Bound<'py, PyAny>,
        role: Role,
    ) -> PyResult<Option<(Self, Exported<'py>)>> {
        let py = tensor.py();
        let Some(module) = module_of(tensor, intern!(py, "torch"), intern!(py, "Tensor"))? else {
            return Ok(None);
        };
        for (test, remedy) in [
            (intern!(py, "is_conj"), "`resolve_conj()`"),
            (intern!(py, "is_neg"), "`resolve_neg()`"),
        ] {
            if tensor.call_method0(test)?.is_truthy()? {
                return Err(PyValueError::new_err(format!(
                    "the tensor's bytes are not its values, since `{test}()` is true; {}",
                    role.advice(remedy)
                )));
            }
        }
        let alias = tensor.call_method0(intern!(py, "detach"))?;
        let dlpack = module
            .getattr(intern!(py, "utils"))?
            .getattr(intern!(py, "dlpack"))?;
        let exported = Exported::of(dlpack.call_method1(intern!(py, "to_dlpack"), (&alias,))?)?;
        let layout = &exported.layout;
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let tensor = Self {
            tensor: tensor.clone().unbind(),
            storage_start: storage.call_method0(intern!(py, "data_ptr"))?.extract()?,
            start: layout.address,
            end: layout.address + layout.extent,
            has_version: !tensor
                .call_method0(intern!(py, "is_inference"))?
                .is_truthy()?,
        };
        if layout.nbytes > 0 && (tensor.storage_start == 0 || !tensor.is_in(&storage)?) {
            return Err(PyValueError::new_err(format!(
                "the tensor's storage does not hold its {} bytes",
                layout.nbytes
            )));
        }
        Ok(Some((tensor, exported)))
    }

    pub(super) fn object(&self) -> &Py<PyAny> {
        &self.tensor
    }

    /// Makes PyTorch refuse to resize a CPU tensor's storage from now on, as it does for any that
    /// NumPy has seen. Freeing that during a copy would crash the process.
    pub(super) fn forbid_resizing(&self, py: Python) -> PyResult<()> {
        let storage = self.storage(py)?;
        if storage
            .call_method0(intern!(py, "resizable"))?
            .is_truthy()?
        {
            new_host_bytes(py, 0)?
                .call_method1("set_", (storage,))?
                .call_method0("numpy")?;
        }
        Ok(())
    }

    /// For a page-locked CPU tensor, returns the current GPU's number and its current stream, on
    /// which a copy with `non_blocking` may be queued.
    pub(super) fn stream_if_pinned(&self, py: Python) -> PyResult<Option<(u32, usize)>> {
        if !uses_cuda(py)?
            || !self
                .tensor
                .call_method0(py, intern!(py, "is_pinned"))?
                .is_truthy(py)?
        {
            return Ok(None);
        }
        let index = py
            .import("torch.cuda")?
            .call_method0("current_device")?
            .extract()?;
        Ok(Some((index, current_stream(py, index)?)))
    }

    /// Returns how many bytes its storage must have.
    pub(super) fn storage_len(&self) -> u64 {
        if self.start == self.end {
            0
        } else {
            self.end - self.storage_start
        }
    }

    /// Whether the tensor still starts where it did, and `storage` still holds its bytes there.
    #[inline]
    fn is_in(&self, storage: &Bound<PyAny>) -> PyResult<bool> {
        let py = storage.py();
        let ask = |object: &Bound<PyAny>, method| object.call_method0(method)?.extract::<u64>();
        Ok(
            ask(self.tensor.bind(py), intern!(py, "data_ptr"))? == self.start
                && ask(storage, intern!(py, "data_ptr"))? == self.storage_start
                && self.storage_start + ask(storage, intern!(py, "nbytes"))? >= self.end,
        )
    }

    /// Checks that the memory is still the tensor's, and returns the storage that keeps it.
    #[inline]
    pub fn storage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let storage = self
            .tensor
            .bind(py)
            .call_method0(intern!(py, "untyped_storage"))?;
        if self.start == self.end || self.is_in(&storage)? {
            return Ok(storage);
        }
        Err(moved("tensor", self.start))
    }

    /// Tells autograd of a change in place, so that `backward` refuses a saved tensor that has
    /// changed.
    #[inline]
    pub fn raise_version(&self, py: Python) -> PyResult<()> {
        /// The function, and whether it takes a tuple of tensors.
        static INCREMENT: PyOnceLock<(Py<PyAny>, bool)> = PyOnceLock::new();
        let (increment, takes_tuple) = INCREMENT.get_or_try_init(py, || {
            // This is three times as fast as the public function. Older releases give it a single
            // tensor.
            let increment = py.import("torch._C")?.getattr("_increment_version")?;
            let takes_tuple = increment.call1((PyTuple::empty(py),)).is_ok();
            PyResult::Ok((increment.unbind(), takes_tuple))
        })?;
        match (self.has_version, takes_tuple) {
            (false, _) => Ok(()),
            (true, true) => increment.call1(py, ((&self.tensor,),)).map(drop),
            (true, false) => increment.call1(py, (&self.tensor,)).map(drop),
        }
    }
}

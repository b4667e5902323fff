//! Finds out whether a tensor still has its memory, on any thread and without the GIL.
//!
//! PyTorch's allocator reuses the memory of a tensor that is resized, and CUDA does not hear of
//! that. Asking the tensor needs the GIL, which a busy program can hold for long. So this reads the
//! few words of PyTorch's own objects that say where the bytes are. No layout is assumed: their
//! places are learnt from a scratch tensor whose figures are known.
#![allow(unsafe_code)]

use std::ptr;

use pyo3::{intern, prelude::*, sync::PyOnceLock, types::PySlice};

use super::torch::{Tensor, new_host_bytes};
use crate::errors::Error;

/// How many words PyTorch's `TensorImpl` and `StorageImpl` have at least.
const TENSOR_WORDS: usize = 22;
const STORAGE_WORDS: usize = 8;

/// The addresses of a tensor's Python object, its `TensorImpl` and its `StorageImpl`.
struct Objects {
    python: usize,
    tensor: usize,
    storage: usize,
}

impl Objects {
    fn of(tensor: &Bound<PyAny>, storage: &Bound<PyAny>) -> PyResult<Self> {
        let inner =
            |object: &Bound<PyAny>| object.getattr(intern!(object.py(), "_cdata"))?.extract();
        Ok(Self {
            python: tensor.as_ptr().expose_provenance(),
            tensor: inner(tensor)?,
            storage: inner(storage)?,
        })
    }
}

/// # Safety
///
/// The object must be allocated, and have more than `index` words.
unsafe fn word(object: usize, index: usize) -> usize {
    // SAFETY: the caller's promise. An aligned word is read whole, whoever is changing it.
    unsafe {
        ptr::with_exposed_provenance::<usize>(object)
            .add(index)
            .read_volatile()
    }
}

/// The index of each word within its object.
struct Places {
    /// In the Python object.
    tensor: usize,
    /// In the `TensorImpl`.
    storage: usize,
    storage_offset: usize,
    /// In the `StorageImpl`.
    data: usize,
    len: usize,
}

impl Places {
    fn learn(py: Python) -> PyResult<Self> {
        const LEN: usize = 4099;
        const OFFSET: usize = 1237;
        let whole = new_host_bytes(py, LEN)?;
        let scratch = whole.get_item(PySlice::new(py, OFFSET as isize, LEN as isize, 1))?;
        let storage = scratch.call_method0("untyped_storage")?;
        let data = storage.call_method0("data_ptr")?.extract()?;
        let python_words = scratch
            .get_type()
            .getattr("__basicsize__")?
            .extract::<usize>()?
            / size_of::<usize>();
        let objects = Objects::of(&scratch, &storage)?;
        let find = |object, words, value| {
            // SAFETY: the scratch tensor keeps each object, which has so many words.
            let found = (0..words).find(|&index| unsafe { word(object, index) } == value);
            found.ok_or_else(|| {
                Error::new_err("an endpoint cannot tell whether a tensor of this PyTorch release has been resized; upgrade gdr_window")
            })
        };
        Ok(Self {
            tensor: find(objects.python, python_words, objects.tensor)?,
            storage: find(objects.tensor, TENSOR_WORDS, objects.storage)?,
            storage_offset: find(objects.tensor, TENSOR_WORDS, OFFSET)?,
            data: find(objects.storage, STORAGE_WORDS, data)?,
            len: find(objects.storage, STORAGE_WORDS, LEN)?,
        })
    }
}

/// What a tensor looked like when its memory was last known to be its own.
pub struct Watch {
    objects: Objects,
    places: &'static Places,
    storage_offset: usize,
    data: usize,
    least_len: usize,
    /// The tensor, its storage, and a weak reference that keeps its `TensorImpl` allocated even if
    /// the tensor is given another.
    _kept: [Py<PyAny>; 3],
}

impl Watch {
    /// Fails if the tensor has lost its memory already.
    pub fn new(py: Python, tensor: &Tensor) -> PyResult<Self> {
        static PLACES: PyOnceLock<Places> = PyOnceLock::new();
        static WEAK_REFERENCE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let places = PLACES.get_or_try_init(py, || Places::learn(py))?;
        let object = tensor.object().bind(py);
        let weak = WEAK_REFERENCE
            .import(py, "torch._C", "_WeakTensorRef")?
            .call1((object,))?;
        let storage = tensor.storage(py)?;
        let objects = Objects::of(object, &storage)?;
        // SAFETY: the tensor and its storage are alive, and the places lie within their objects.
        let (storage_offset, data) = unsafe {
            (
                word(objects.tensor, places.storage_offset),
                word(objects.storage, places.data),
            )
        };
        Ok(Self {
            objects,
            places,
            storage_offset,
            data,
            least_len: tensor.storage_len() as usize,
            _kept: [object.clone(), storage, weak].map(Bound::unbind),
        })
    }

    pub fn is_unchanged(&self) -> bool {
        let Self {
            objects, places, ..
        } = self;
        // SAFETY: `_kept` keeps all three objects allocated, and the places lie within them.
        unsafe {
            word(objects.python, places.tensor) == objects.tensor
                && word(objects.tensor, places.storage) == objects.storage
                && word(objects.tensor, places.storage_offset) == self.storage_offset
                && word(objects.storage, places.data) == self.data
                && word(objects.storage, places.len) >= self.least_len
        }
    }
}

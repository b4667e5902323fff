//! The real GPUs that this process has opened. They stay open until it exits: closing one waits for
//! every kernel, which must not happen in a garbage collection.

use std::{
    collections::BTreeMap,
    ffi::CString,
    sync::{Mutex, MutexGuard, PoisonError},
};

use gdr_window::{Gpu, GpuBuilder};
use pyo3::{exceptions::PyRuntimeWarning, prelude::*};

use crate::errors::OrRaise;

/// Locks the newest handle to each GPU, by its CUDA number. It is locked only while the GIL is
/// held, so a fork never finds it locked.
fn handles(_: Python) -> MutexGuard<'static, BTreeMap<u32, Gpu>> {
    static HANDLES: Mutex<BTreeMap<u32, Gpu>> = Mutex::new(BTreeMap::new());
    HANDLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens a GPU, or opens it again with these settings. The budget of one that is open can only
/// fall.
pub fn open(py: Python, index: u32, builder: GpuBuilder, budget: Option<u64>) -> PyResult<Gpu> {
    let is_open = handles(py).contains_key(&index);
    let builder = builder.device(index);
    let opened = py.detach(|| match budget {
        Some(bytes) if is_open => builder
            .open()
            .and_then(|gpu| gpu.lower_budget(bytes).map(|()| gpu)),
        Some(bytes) => builder.budget(bytes).open(),
        None => builder.open(),
    });
    let gpu = opened.or_raise()?;
    handles(py).insert(index, gpu.clone());
    let actual = gpu.stats().budget;
    if let Some(asked) = budget.filter(|&asked| is_open && asked >= actual + gpu.page_size()) {
        let warning = CString::new(format!(
            "GPU {index} is open already, so its budget stays at {actual} bytes and does not rise to {asked}; \
             give the budget before the first `adopt` or `copy`"
        ))?;
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &warning, 1)?;
    }
    Ok(gpu)
}

/// Returns the newest handle to a GPU, which is opened with the default settings if need be.
pub fn get(py: Python, index: u32) -> PyResult<Gpu> {
    let newest = handles(py).get(&index).cloned();
    newest.map_or_else(|| open(py, index, Gpu::builder(), None), Ok)
}

/// Returns each GPU that is open, with its CUDA number.
pub fn all(py: Python) -> BTreeMap<u32, Gpu> {
    handles(py).clone()
}

//! Arrays on a GPU: adopting their memory, and waiting for their streams.
#![allow(unsafe_code)]

use gdr_window::{Buffer, Stream, probe};
use pyo3::{intern, prelude::*};

use super::{
    dlpack, interface,
    layout::Layout,
    libraries::{self, Cupy, Torch, TorchStorage},
};
use crate::{
    errors::{OrRaise, exception},
    open_gpus,
};

/// An array on a GPU, by the protocol that will give its memory. The numbers are the GPU's.
pub enum DeviceArray<'py> {
    Torch(Torch<'py>, u32),
    Cupy(Cupy<'py>),
    Dlpack(Bound<'py, PyAny>, u32),
    Interface(Bound<'py, PyAny>),
}

/// An array's memory as a buffer, which keeps the array alive.
pub struct Adopted {
    pub buffer: Buffer,
    pub index: u32,
    pub layout: Layout,
    pub storage: Option<TorchStorage>,
}

impl Adopted {
    /// `owner` is the array or its capsule. If another thread drops it, PyO3 puts that off until it has the GIL.
    fn new(index: u32, layout: Layout, owner: &Bound<PyAny>) -> PyResult<Self> {
        let (py, owner) = (owner.py(), owner.clone().unbind());
        let gpu = open_gpus::get(py, index)?;
        // SAFETY: the array's protocol promises that the memory stays for as long as the owner lives.
        // PyTorch can break that promise, so each use checks its storage first.
        let adopted = py.detach(|| unsafe { gpu.adopt_owned(layout.address, layout.nbytes, owner) });
        Ok(Self {
            buffer: adopted.map_err(|rejected| exception(rejected.error))?,
            index,
            layout,
            storage: None,
        })
    }

    fn of_torch(torch: Torch, index: u32, wait: bool) -> PyResult<Self> {
        // Adopting comes first, since it is what names a fork as the cause.
        let adopted = Self::new(index, torch.exported.layout.clone(), &torch.exported.capsule)?;
        if wait {
            wait_for_handle(torch.exported.capsule.py(), &adopted.buffer, torch.current_stream(index)?)?;
        }
        Ok(Self { storage: Some(torch.storage).filter(|_| !adopted.buffer.is_empty()), ..adopted })
    }

    fn of_cupy(cupy: &Cupy, wait: bool) -> PyResult<Self> {
        let (array, (index, stream)) = (&cupy.array, cupy.gpu_and_stream()?);
        let (layout, owner) =
            interface::read(array, &array.getattr(intern!(array.py(), "__cuda_array_interface__"))?)?;
        let adopted = Self::new(index, layout, &owner)?;
        if wait {
            wait_for_handle(array.py(), &adopted.buffer, stream)?;
        }
        Ok(adopted)
    }

    /// The producer makes a new stream of ours wait for its own. Naming the default stream for that would
    /// also wait for unrelated kernels, which may never end.
    fn of_dlpack(array: &Bound<PyAny>, index: u32, wait: bool) -> PyResult<Self> {
        let py = array.py();
        // An immutable array has no value before its work has ended.
        let wait = wait || libraries::is_jax_array(array)?;
        let gpu = open_gpus::get(py, index)?;
        let stream = wait.then(|| py.detach(|| gpu.create_stream())).transpose().or_raise()?;
        let handle = stream.as_ref().map_or(-1, |stream| stream.as_raw().expose_provenance() as isize);
        let exported = dlpack::export(array, Some(handle))?;
        let adopted = Self::new(index, exported.layout, &exported.capsule)?;
        if let Some(stream) = &stream {
            py.detach(|| adopted.buffer.wait_for(stream)).or_raise()?;
        }
        Ok(adopted)
    }

    fn of_interface(array: &Bound<PyAny>, wait: bool) -> PyResult<Self> {
        let interface = array.getattr(intern!(array.py(), "__cuda_array_interface__"))?;
        let (layout, owner) = interface::read(array, &interface)?;
        // An empty array is on no GPU. For any other that CUDA does not know, adopting gives the cause.
        let adopted = Self::new(probe::device_of(layout.address).unwrap_or(0), layout, &owner)?;
        if let Some(handle) = interface::stream(&interface)?.filter(|_| wait) {
            wait_for_handle(array.py(), &adopted.buffer, handle)?;
        }
        Ok(adopted)
    }
}

/// Waits for a `CUstream` that Python code has named, without the GIL.
pub fn wait_for_handle(py: Python, buffer: &Buffer, handle: usize) -> PyResult<()> {
    // SAFETY: whoever names a stream keeps it alive during the call, as with every CUDA binding.
    let stream = unsafe { Stream::from_raw(std::ptr::with_exposed_provenance_mut(handle)) };
    py.detach(|| buffer.wait_for(stream)).or_raise()
}

impl DeviceArray<'_> {
    /// With `wait`, this returns once the work on the array's current stream has ended.
    pub fn adopt(self, wait: bool) -> PyResult<Adopted> {
        match self {
            Self::Torch(torch, index) => Adopted::of_torch(torch, index, wait),
            Self::Cupy(cupy) => Adopted::of_cupy(&cupy, wait),
            Self::Dlpack(array, index) => Adopted::of_dlpack(&array, index, wait),
            Self::Interface(array) => Adopted::of_interface(&array, wait),
        }
    }
}

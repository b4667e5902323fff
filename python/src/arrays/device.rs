//! Arrays on a GPU: adopting their memory, and waiting for their streams.
#![allow(unsafe_code)]

use std::sync::Arc;

use gdr_window::{Buffer, OwnedStream, probe};
use pyo3::{PyTraverseError, PyVisit, intern, prelude::*};

use super::{
    dlpack::{self, Exported},
    interface,
    layout::Layout,
    libraries,
    torch::{self, Tensor},
};
use crate::{
    errors::{OrRaise, exception, moved},
    open_gpus, streams,
};

/// An array on a GPU, by the protocol that will give its memory. The numbers are the GPU's.
pub enum DeviceArray<'py> {
    Torch(Tensor, Layout, u32),
    Cupy(Bound<'py, PyAny>),
    Dlpack(Bound<'py, PyAny>, u32),
    Interface(Bound<'py, PyAny>),
}

/// The array that a buffer was adopted from, by how it tells of the work that is queued on it.
pub enum Producer {
    Torch(Tensor),
    Cupy,
    /// Its value never changes once it has been computed.
    Jax,
    Dlpack(Py<PyAny>),
    Interface(Py<PyAny>),
}

/// An array's memory as a buffer, which keeps the array alive.
pub struct Adopted {
    pub buffer: Buffer,
    /// The buffer's own reference to the array or its capsule.
    pub owner: Arc<Py<PyAny>>,
    pub index: u32,
    pub layout: Layout,
    pub producer: Producer,
}

/// Exports an array by DLPack. The producer makes a new stream of ours wait for its own. Naming the
/// default stream for that would also wait for unrelated kernels, which may never end.
fn export_with_stream<'py>(
    array: &Bound<'py, PyAny>,
    index: u32,
) -> PyResult<(Exported<'py>, OwnedStream)> {
    let gpu = open_gpus::get(array.py(), index)?;
    let stream = array.py().detach(|| gpu.create_stream()).or_raise()?;
    let handle = stream.as_raw().expose_provenance() as isize;
    Ok((dlpack::export(array, Some(handle))?, stream))
}

fn cuda_interface<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    array.getattr(intern!(array.py(), "__cuda_array_interface__"))
}

impl Adopted {
    /// `owner` is the array or its capsule. If another thread drops it, PyO3 puts that off until it
    /// has the GIL.
    fn new(index: u32, layout: Layout, owner: &Bound<PyAny>, producer: Producer) -> PyResult<Self> {
        let py = owner.py();
        let owner = Arc::new(owner.clone().unbind());
        let gpu = open_gpus::get(py, index)?;
        // SAFETY: the array's protocol promises that the memory stays for as long as the owner
        // lives. PyTorch can break that promise, so each use checks the tensor, and holds its
        // storage.
        let adopt = || unsafe { gpu.adopt_owned(layout.address, layout.extent, owner.clone()) };
        let buffer = py
            .detach(adopt)
            .map_err(|rejected| exception(rejected.error))?;
        Ok(Self {
            buffer,
            owner,
            index,
            layout,
            producer,
        })
    }

    fn of_dlpack(
        array: &Bound<PyAny>,
        index: u32,
        follow: impl FnOnce(&Self, usize) -> PyResult<()>,
    ) -> PyResult<Self> {
        if !libraries::is_jax_array(array)? {
            let exported = dlpack::export(array, Some(-1))?;
            return Self::new(
                index,
                exported.layout,
                &exported.capsule,
                Producer::Dlpack(array.clone().unbind()),
            );
        }
        // An immutable array has no value before its work has ended.
        let (exported, stream) = export_with_stream(array, index)?;
        let adopted = Self::new(index, exported.layout, &exported.capsule, Producer::Jax)?;
        follow(&adopted, stream.as_raw().expose_provenance())?;
        Ok(adopted)
    }
}

impl DeviceArray<'_> {
    /// Only for JAX does this wait for any work.
    pub fn adopt(self, py: Python) -> PyResult<Adopted> {
        self.adopt_with(py, |adopted, stream| {
            streams::wait_for(py, &adopted.buffer, stream)
        })
    }

    /// Does that without waiting. `follow` gets the stream that is computing a JAX array's value.
    pub fn adopt_with(
        self,
        py: Python,
        follow: impl FnOnce(&Adopted, usize) -> PyResult<()>,
    ) -> PyResult<Adopted> {
        match self {
            Self::Torch(tensor, layout, index) => {
                let owner = tensor.object().bind(py).clone();
                Adopted::new(index, layout, &owner, Producer::Torch(tensor))
            }
            Self::Cupy(array) => {
                let index = array.getattr("device")?.getattr("id")?.extract()?;
                let (layout, owner) = interface::read(&array, &cuda_interface(&array)?)?;
                Adopted::new(index, layout, &owner, Producer::Cupy)
            }
            Self::Dlpack(array, index) => Adopted::of_dlpack(&array, index, follow),
            Self::Interface(array) => {
                let (layout, owner) = interface::read(&array, &cuda_interface(&array)?)?;
                // An empty array is on no GPU. For any other that CUDA does not know, adopting
                // gives the cause.
                let index = probe::device_of(layout.address).unwrap_or(0);
                Adopted::new(index, layout, &owner, Producer::Interface(array.unbind()))
            }
        }
    }
}

/// Fails if an array's protocol now names other memory than its buffer's.
fn check_unmoved(buffer: &Buffer, layout: &Layout) -> PyResult<()> {
    if buffer.is_empty() || (layout.address == buffer.device_ptr() && layout.extent >= buffer.len())
    {
        return Ok(());
    }
    Err(moved("array", buffer.device_ptr()))
}

impl Producer {
    /// Shows the garbage collector the array, if this holds it.
    pub fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        match self {
            Self::Torch(tensor) => visit.call(tensor.object()),
            Self::Dlpack(array) | Self::Interface(array) => visit.call(array),
            Self::Cupy | Self::Jax => Ok(()),
        }
    }

    /// Gives `follow` the array's current stream. `index` is the GPU's number.
    #[inline]
    pub fn follow(
        &self,
        py: Python,
        buffer: &Buffer,
        index: u32,
        mut follow: impl FnMut(usize) -> PyResult<()>,
    ) -> PyResult<()> {
        match self {
            Self::Torch(_) => follow(torch::current_stream(py, index)?),
            Self::Cupy => libraries::cupy_stream(py, index)?.map_or(Ok(()), follow),
            Self::Jax => Ok(()),
            Self::Dlpack(array) => {
                let (exported, stream) = export_with_stream(array.bind(py), index)?;
                check_unmoved(buffer, &exported.layout)?;
                follow(stream.as_raw().expose_provenance())
            }
            Self::Interface(array) => {
                let interface = cuda_interface(array.bind(py))?;
                check_unmoved(buffer, &interface::read(array.bind(py), &interface)?.0)?;
                interface::stream(&interface)?.map_or(Ok(()), follow)
            }
        }
    }
}

/// Gives `follow` the streams on which a library that was given a buffer's address would queue work
/// from this thread. No protocol tells who has taken it, so these are the current streams of
/// PyTorch and CuPy, or else the default.
pub fn follow_consumers(
    py: Python,
    index: u32,
    mut follow: impl FnMut(usize) -> PyResult<()>,
) -> PyResult<()> {
    let torch = torch::uses_cuda(py)?
        .then(|| torch::current_stream(py, index))
        .transpose()?;
    let cupy = libraries::cupy_stream(py, index)?;
    let first = torch.or(cupy).unwrap_or(0);
    follow(first)?;
    cupy.filter(|&stream| stream != first)
        .map_or(Ok(()), follow)
}

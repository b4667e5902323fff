//! Finds out where an array's bytes are, through whichever protocol it has.

mod device;
mod dlpack;
mod host;
mod interface;
mod layout;
mod libraries;
mod torch;
mod watch;

use pyo3::{exceptions::PyTypeError, intern, prelude::*};

use self::dlpack::Location;
pub use self::{
    device::{Adopted, DeviceArray, Producer, follow_consumers},
    host::{HostArray, new_bytes},
    layout::{DType, Layout, Role, tuple},
    torch::Tensor,
    watch::Watch,
};
use crate::exit;

pub enum Array<'py> {
    Host(HostArray<'py>),
    Device(DeviceArray<'py>),
}

impl<'py> Array<'py> {
    /// This neither opens a GPU nor waits for one.
    pub fn of(object: &Bound<'py, PyAny>, role: Role) -> PyResult<Self> {
        exit::protect_this_thread();
        let py = object.py();
        if libraries::is_masked_array(object)? {
            return Err(layout::has_a_mask());
        }
        // NumPy's buffer protocol lacks some element types, such as bfloat16, that its interface
        // has.
        let refusal = match HostArray::of_buffer_protocol(object) {
            Ok(Some(array)) => return Ok(Self::Host(array)),
            other => other.err(),
        };
        if let Some((tensor, exported)) = Tensor::export(object, role)? {
            return Ok(match exported.location {
                Location::Host => Self::Host(HostArray::of_torch(tensor, exported)),
                Location::Gpu(index) => {
                    Self::Device(DeviceArray::Torch(tensor, exported.layout, index))
                }
            });
        }
        if libraries::is_cupy_array(object)? {
            return Ok(Self::Device(DeviceArray::Cupy(object.clone())));
        }
        if let Some(interface) = object.getattr_opt(intern!(py, "__array_interface__"))? {
            return HostArray::of_interface(object, &interface).map(Self::Host);
        }
        if object.hasattr(intern!(py, "__dlpack__"))? {
            return Ok(match dlpack::location_of(object)? {
                Location::Host => Self::Host(HostArray::of_dlpack(dlpack::export(object, None)?)),
                Location::Gpu(index) => Self::Device(DeviceArray::Dlpack(object.clone(), index)),
            });
        }
        if object.hasattr(intern!(py, "__cuda_array_interface__"))? {
            return Ok(Self::Device(DeviceArray::Interface(object.clone())));
        }
        let name = object.get_type().name()?;
        Err(refusal.unwrap_or_else(|| {
            PyTypeError::new_err(format!(
                "{name} is not an array; pass bytes, or an array of NumPy, PyTorch, CuPy or JAX"
            ))
        }))
    }

    /// Refuses an array that is on a GPU, or is not contiguous.
    pub fn on_host(object: &Bound<'py, PyAny>, role: Role) -> PyResult<HostArray<'py>> {
        match Self::of(object, role)? {
            Self::Host(array) => array.layout.check_contiguous(role).map(|()| array),
            Self::Device(_) => Err(PyTypeError::new_err(
                "this array is on a GPU, and one in host memory is needed; `copy` takes two GPU arrays",
            )),
        }
    }
}

//! Takes arrays by DLPack.
//!
//! A capsule is read but not consumed. It then keeps the array until Python drops it, and the
//! producer's deleter always runs with the GIL.
#![allow(unsafe_code)]

use dlpark::{
    DlpackFlags, TensorRef,
    ffi::{DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned},
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{IntoPyDict, PyCapsule},
};

use super::{
    layout::{DType, Layout, Strided},
    libraries,
};

/// The newest version whose element types we know.
const VERSION: (u32, u32) = (1, 1);

#[derive(Clone, Copy)]
pub(super) enum Location {
    Host,
    Gpu(u32),
}

impl Location {
    fn of(device_type: DLDeviceType, index: i32) -> PyResult<Self> {
        match device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Ok(Self::Host),
            // The library refuses managed memory by name.
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED if index >= 0 => {
                Ok(Self::Gpu(index as u32))
            }
            DLDeviceType(other) => Err(PyValueError::new_err(format!(
                "the array is on DLPack device ({other}, {index}), which is neither the host nor a CUDA GPU"
            ))),
        }
    }
}

pub(super) fn location_of(array: &Bound<PyAny>) -> PyResult<Location> {
    let (device_type, index) = array
        .call_method0(intern!(array.py(), "__dlpack_device__"))?
        .extract()?;
    Location::of(DLDeviceType(device_type), index)
}

pub(super) struct Exported<'py> {
    pub(super) layout: Layout,
    pub(super) location: Location,
    pub(super) capsule: Bound<'py, PyAny>,
}

/// Returns the type and its size in bytes. Those that NumPy lacks get the names of the `ml_dtypes`
/// package.
fn element(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<(DType, u64)> {
    let total_bits = u64::from(bits) * u64::from(lanes);
    if total_bits % 8 != 0 {
        return Err(PyTypeError::new_err(format!(
            "elements of {total_bits} bits are not whole bytes"
        )));
    }
    let number = |kind| DType::Number(kind, total_bits / 8);
    let named = |name: &str| DType::Named(name.into());
    let dtype = match (code, lanes) {
        (DLDataTypeCode::INT, 1) => number("int"),
        (DLDataTypeCode::UINT, 1) => number("uint"),
        (DLDataTypeCode::FLOAT, 1) => number("float"),
        (DLDataTypeCode::COMPLEX, 1) => number("complex"),
        (DLDataTypeCode::BOOL, 1) => number("bool"),
        (DLDataTypeCode::BFLOAT, 1) => named(&format!("bfloat{bits}")),
        (DLDataTypeCode::FLOAT8_E3M4, 1) => named("float8_e3m4"),
        (DLDataTypeCode::FLOAT8_E4M3, 1) => named("float8_e4m3"),
        (DLDataTypeCode::FLOAT8_E4M3B11FNUZ, 1) => named("float8_e4m3b11fnuz"),
        (DLDataTypeCode::FLOAT8_E4M3FN, 1) => named("float8_e4m3fn"),
        (DLDataTypeCode::FLOAT8_E4M3FNUZ, 1) => named("float8_e4m3fnuz"),
        (DLDataTypeCode::FLOAT8_E5M2, 1) => named("float8_e5m2"),
        (DLDataTypeCode::FLOAT8_E5M2FNUZ, 1) => named("float8_e5m2fnuz"),
        (DLDataTypeCode::FLOAT8_E8M0FNU, 1) => named("float8_e8m0fnu"),
        (DLDataTypeCode(code), _) => named(&format!(
            "DLPack type {code} with {lanes} lanes of {bits} bits"
        )),
    };
    Ok((dtype, total_bits / 8))
}

impl<'py> Exported<'py> {
    /// Reads a capsule that nobody else has seen.
    pub(super) fn of(capsule: Bound<'py, PyAny>) -> PyResult<Self> {
        let versioned = Some(c"dltensor_versioned");
        let named = capsule.cast::<PyCapsule>()?;
        let (tensor, flags) = if named.is_valid_checked(versioned) {
            let managed = named
                .pointer_checked(versioned)?
                .cast::<DLManagedTensorVersioned>()
                .as_ptr();
            // SAFETY: a capsule of this name holds a struct that begins with its version.
            let major = unsafe { (*managed).version.major };
            if major != VERSION.0 {
                return Err(PyBufferError::new_err(format!(
                    "the array has DLPack version {major}, and not 1"
                )));
            }
            // SAFETY: in version 1 the struct has this layout, and it lives as long as the capsule.
            unsafe { (&(*managed).dl_tensor, (*managed).flags) }
        } else {
            let managed = named
                .pointer_checked(Some(c"dltensor"))?
                .cast::<DLManagedTensor>();
            // SAFETY: a capsule of this name holds this struct for as long as it lives.
            (unsafe { &managed.as_ref().dl_tensor }, DlpackFlags::empty())
        };
        if flags.contains(DlpackFlags::IS_COPIED) {
            return Err(PyBufferError::new_err(
                "the array has exported a copy in place of its own memory",
            ));
        }
        // SAFETY: DLPack promises that the shape, and any strides, have one number for each
        // dimension.
        let view = unsafe { TensorRef::from_raw(tensor) }
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let (dtype, item_size) = element(tensor.dtype)?;
        let in_bytes = |stride: &i64| stride.saturating_mul(item_size as i64);
        let strided = Strided {
            address: (tensor.data.expose_provenance() as u64).saturating_add(tensor.byte_offset),
            shape: view.shape().to_vec(),
            strides: view
                .strides()
                .map(|strides| strides.iter().map(in_bytes).collect()),
            item_size,
            dtype,
            is_read_only: flags.contains(DlpackFlags::READ_ONLY),
        };
        let location = Location::of(tensor.device.device_type, tensor.device.device_id)?;
        Ok(Self {
            layout: strided.into_layout()?,
            location,
            capsule,
        })
    }
}

/// Asks an array for its memory. A GPU array makes `stream` wait for its own, unless that is -1.
pub(super) fn export<'py>(
    array: &Bound<'py, PyAny>,
    stream: Option<isize>,
) -> PyResult<Exported<'py>> {
    let py = array.py();
    let method = array.getattr(intern!(py, "__dlpack__"))?;
    let oldest = stream.map(|stream| ("stream", stream)).into_py_dict(py)?;
    let newest = oldest.copy()?;
    newest.set_item("max_version", VERSION)?;
    newest.set_item("copy", false)?;
    let capsule = match method.call((), Some(&newest)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => method.call((), Some(&oldest)),
        capsule => capsule,
    };
    let mut exported = Exported::of(capsule?)?;
    exported.layout.is_read_only |= libraries::is_jax_array(array)?;
    Ok(exported)
}

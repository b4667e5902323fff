//! What every protocol tells of an array, once it has been checked.

use std::fmt::Display;

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

/// An array whose elements lie side by side in row-major order.
#[derive(Clone)]
pub struct Layout {
    pub address: u64,
    pub nbytes: u64,
    pub shape: Vec<i64>,
    pub dtype: DType,
    pub is_read_only: bool,
}

/// An element type, in a form that is the same for all protocols.
#[derive(Clone, PartialEq)]
pub enum DType {
    /// A little-endian number, by the first part of NumPy's name for it and its size in bytes.
    Number(&'static str, u64),
    /// Any other type, by its name.
    Named(String),
}

impl DType {
    pub const BYTE: Self = Self::Number("uint", 1);

    /// For a type that its protocol cannot name, such as NumPy's bfloat16. `code` is what the
    /// protocol says.
    pub fn ask(array: &Bound<PyAny>, code: &str) -> PyResult<Self> {
        let Some(dtype) = array.getattr_opt("dtype")? else {
            return Ok(Self::Named(code.into()));
        };
        if dtype
            .getattr_opt("hasobject")?
            .map_or(Ok(false), |flag| flag.is_truthy())?
        {
            return Err(holds_objects());
        }
        Ok(Self::Named(dtype.to_string()))
    }
}

impl Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Number("bool", 1) => f.write_str("bool"),
            Self::Number(kind, size) => write!(f, "{kind}{}", 8 * size),
            Self::Named(name) => f.write_str(name),
        }
    }
}

pub fn holds_objects() -> PyErr {
    PyTypeError::new_err(
        "the array holds Python objects, whose bytes are pointers; use an array of numbers",
    )
}

pub fn has_a_mask() -> PyErr {
    PyValueError::new_err("the array has a mask, which a copy would lose; pass its data alone")
}

/// Formats numbers as Python does a tuple.
pub fn tuple(numbers: &[impl Display]) -> String {
    let numbers: Vec<_> = numbers.iter().map(ToString::to_string).collect();
    format!(
        "({}{})",
        numbers.join(", "),
        if numbers.len() == 1 { "," } else { "" }
    )
}

/// What an array has been passed for.
#[derive(Clone, Copy)]
pub enum Role {
    Source,
    Destination,
    Adopted,
}

impl Role {
    /// Says what to do about an array that `converter` would mend. That returns a copy, so it
    /// serves only for a source: bytes written to the copy would never reach the array.
    pub fn advice(self, converter: &str) -> String {
        match self {
            Self::Source => format!("use {converter}"),
            Self::Destination => {
                "copy into a new contiguous array, and then assign that: `array[...] = new`".into()
            }
            Self::Adopted => "adopt the whole of the array that it is a view of".into(),
        }
    }
}

/// An array as a protocol describes it.
pub struct Strided {
    pub address: u64,
    pub shape: Vec<i64>,
    /// They are in bytes. `None` means that the array is contiguous.
    pub strides: Option<Vec<i64>>,
    pub item_size: u64,
    pub dtype: DType,
    pub is_read_only: bool,
}

impl Strided {
    /// Refuses an array that is not one range of bytes in row-major order.
    pub fn into_layout(self, role: Role) -> PyResult<Layout> {
        let Self {
            address,
            shape,
            strides,
            item_size,
            dtype,
            is_read_only,
        } = self;
        let refuse = |fault: &str| {
            PyValueError::new_err(format!("the array of shape {} {fault}", tuple(&shape)))
        };
        let times = |bytes: i64, &len: &i64| bytes.checked_mul(len).filter(|_| len >= 0);
        let nbytes = i64::try_from(item_size)
            .ok()
            .and_then(|size| shape.iter().try_fold(size, times));
        let nbytes = nbytes.ok_or_else(|| refuse("has an impossible size"))? as u64;
        if let Some(strides) = strides.filter(|_| nbytes > 0) {
            // The stride of an axis of length 1 is never used, so it may be anything.
            let next = |step, (&len, &stride): (&i64, &i64)| {
                (len == 1 || stride == step).then(|| step * len)
            };
            let in_order = shape
                .iter()
                .zip(&strides)
                .rev()
                .try_fold(item_size as i64, next)
                .is_some();
            if !in_order || strides.len() != shape.len() {
                return Err(refuse(&format!(
                    "is not contiguous: its strides are {} bytes; {}",
                    tuple(&strides),
                    role.advice("`.contiguous()` or `ascontiguousarray`")
                )));
            }
        }
        if address == 0 && nbytes > 0 {
            return Err(refuse("has no memory"));
        }
        Ok(Layout {
            address,
            nbytes,
            shape,
            dtype,
            is_read_only,
        })
    }
}

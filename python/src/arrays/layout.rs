//! What every protocol tells of an array, once it has been checked.

use std::fmt::Display;

use gdr_window::strided;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

/// Where an array's elements are.
#[derive(Clone)]
pub struct Layout {
    /// The address of its lowest byte, and the length from there to the end of its highest.
    pub address: u64,
    pub extent: u64,
    /// The bytes of all its elements.
    pub nbytes: u64,
    /// Its offset counts from `address`.
    pub elements: strided::Layout,
    pub dtype: DType,
    pub is_read_only: bool,
}

impl Layout {
    /// Describes plain bytes.
    pub fn of_bytes(address: u64, nbytes: u64, is_read_only: bool) -> Self {
        Self {
            address,
            extent: nbytes,
            nbytes,
            elements: strided::Layout::row_major(1, &[nbytes]),
            dtype: DType::BYTE,
            is_read_only,
        }
    }

    /// Whether it is one range of bytes in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let strided::Layout {
            item_size,
            shape,
            strides,
            ..
        } = &self.elements;
        // The stride of an axis of length 1 is never used, so it may be anything.
        let next = |step: u64, (&len, &stride): (&u64, &i64)| {
            (len == 1 || stride == step as i64).then(|| step * len)
        };
        self.nbytes == 0
            || shape
                .iter()
                .zip(strides)
                .rev()
                .try_fold(*item_size, next)
                .is_some()
    }

    pub fn check_contiguous(&self, role: Role) -> PyResult<()> {
        if self.is_contiguous() {
            return Ok(());
        }
        Err(PyValueError::new_err(format!(
            "the array of shape {} is not contiguous: its strides are {} bytes; {}, or use `copy`, which takes any strides",
            tuple(&self.elements.shape),
            tuple(&self.elements.strides),
            role.advice("`.contiguous()` or `ascontiguousarray`")
        )))
    }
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
    /// Refuses figures that no array can have.
    pub fn into_layout(self) -> PyResult<Layout> {
        let refuse = |fault: &str| {
            PyValueError::new_err(format!("the array of shape {} {fault}", tuple(&self.shape)))
        };
        let impossible_size = || refuse("has an impossible size");
        let shape = self.shape.iter().map(|&len| u64::try_from(len).ok());
        let shape: Vec<_> = shape.collect::<Option<_>>().ok_or_else(impossible_size)?;
        let mut elements = strided::Layout::row_major(self.item_size, &shape);
        let nbytes = elements.byte_len().ok_or_else(impossible_size)?;
        if self.address == 0 && nbytes > 0 {
            return Err(refuse("has no memory"));
        }
        if let Some(strides) = self.strides.filter(|_| nbytes > 0) {
            elements.strides = strides;
        }
        elements.offset = self.address;
        let extent = elements.extent();
        let extent = extent.ok_or_else(|| refuse("has impossible strides"))?;
        elements.offset -= extent.start;
        Ok(Layout {
            address: extent.start,
            extent: extent.end - extent.start,
            nbytes,
            elements,
            dtype: self.dtype,
            is_read_only: self.is_read_only,
        })
    }
}

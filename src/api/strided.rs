//! Copies between arrays with any strides: slices, transposes and channels-last images.
//!
//! ```
//! use gdr_window::strided::{self, Array, Layout};
//!
//! # let sim = gdr_window::sim::Sim::new()?;
//! # let gpu = gdr_window::Gpu::builder().sim(&sim).open()?;
//! let buffer = gpu.alloc(6)?;
//! let by_rows = Layout::row_major(1, &[2, 3]);
//! let by_columns = Layout { strides: vec![1, 2], ..by_rows.clone() };
//! strided::copy([(Array::device(&buffer, by_columns), Array::host(b"abcdef", by_rows))])?;
//!
//! let mut bytes = [0; 6];
//! buffer.read_at(0, &mut bytes)?;
//! assert_eq!(&bytes, b"adbecf");
//! # Ok::<(), gdr_window::Error>(())
//! ```
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range};

use super::buffer::Buffer;
use crate::{
    copy::{Axis, Strided},
    error::{Error, Result},
    range,
    route::{self, ArrayCopy, Sides},
};

/// Where an array's elements are in a buffer, or in host memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The offset in bytes of the element whose indices are all zero.
    pub offset: u64,
    /// The bytes of one element.
    pub item_size: u64,
    /// How many elements there are along each axis.
    pub shape: Vec<u64>,
    /// The bytes from one element to the next along each axis, which may be negative or zero.
    pub strides: Vec<i64>,
}

impl Layout {
    /// Elements that lie side by side from offset zero, with the last index changing fastest.
    pub fn row_major(item_size: u64, shape: &[u64]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut step = item_size;
        for (stride, &len) in strides.iter_mut().zip(shape).rev() {
            *stride = step.try_into().unwrap_or(i64::MAX);
            step = step.saturating_mul(len);
        }
        Self {
            offset: 0,
            item_size,
            shape: shape.into(),
            strides,
        }
    }

    /// The bytes of all its elements, or `None` if they are more than `i64::MAX`.
    pub fn byte_len(&self) -> Option<u64> {
        let times = |bytes: u64, &len| bytes.saturating_mul(len);
        let bytes = self.shape.iter().fold(self.item_size, times);
        (bytes <= i64::MAX as u64).then_some(bytes)
    }

    /// The offsets from its lowest byte to the end of its highest. It is `None` if they do not fit
    /// a `u64`, or there is not one stride for each axis.
    pub fn extent(&self) -> Option<Range<u64>> {
        if self.strides.len() != self.shape.len() {
            return None;
        }
        if self.byte_len()? == 0 {
            return Some(self.offset..self.offset);
        }
        let mut extent = self.offset..self.offset.checked_add(self.item_size)?;
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (len - 1).checked_mul(stride.unsigned_abs())?;
            if stride < 0 {
                extent.start = extent.start.checked_sub(reach)?;
            } else {
                extent.end = extent.end.checked_add(reach)?;
            }
        }
        Some(extent)
    }
}

/// One side of a [`copy`]: memory, and the layout of the elements in it.
#[derive(Debug)]
pub struct Array<'a> {
    /// It is `None` for host memory.
    buffer: Option<&'a Buffer>,
    addresses: Range<u64>,
    layout: Layout,
    is_writable: bool,
    _host: PhantomData<&'a mut [u8]>,
}

impl<'a> Array<'a> {
    /// An array in a buffer.
    pub fn device(buffer: &'a Buffer, layout: Layout) -> Self {
        Self {
            buffer: Some(buffer),
            addresses: buffer.state.range.clone(),
            layout,
            is_writable: true,
            _host: PhantomData,
        }
    }

    /// An array in host memory, which can only be a source.
    pub fn host(bytes: &'a [u8], layout: Layout) -> Self {
        Self {
            is_writable: false,
            // SAFETY: the bytes are borrowed, and are never written.
            ..unsafe { Self::host_raw(std::ptr::from_ref(bytes).cast_mut(), layout) }
        }
    }

    /// An array in host memory.
    pub fn host_mut(bytes: &'a mut [u8], layout: Layout) -> Self {
        // SAFETY: we have the only borrow of the bytes.
        unsafe { Self::host_raw(bytes, layout) }
    }

    /// An array in host memory that may be interleaved with others, as two columns of a table are.
    /// A copy touches only its elements.
    ///
    /// # Safety
    ///
    /// For `'a`, the elements that lie within `bytes` must be readable, and writable if this is a
    /// destination. Nothing outside the copy may write them, or read those of a destination.
    pub unsafe fn host_raw(bytes: *mut [u8], layout: Layout) -> Self {
        let start = bytes.expose_provenance() as u64;
        Self {
            buffer: None,
            addresses: start..start + bytes.len() as u64,
            layout,
            is_writable: true,
            _host: PhantomData,
        }
    }

    /// Checks that the elements are within the memory, and returns the first one's address.
    fn locate(&self, what: &'static str, verb: &'static str) -> Result<u64> {
        let extent = self.layout.extent().ok_or_else(|| {
            let reason = format!(
                "{:?} needs one stride for each axis, and offsets from 0 to 2^63",
                self.layout
            );
            Error::invalid(what, reason)
        })?;
        range::locate(verb, &self.addresses, extent.start, range::len(&extent))?;
        Ok(self.addresses.start + self.layout.offset)
    }
}

/// Checks one pair, and returns its copy unless that is empty.
fn plan<'a>(destination: &Array<'a>, source: &Array<'a>) -> Result<Option<ArrayCopy<'a>>> {
    let refuse = |reason: &str| Err(Error::invalid("destination", reason));
    let sides = match (destination.buffer, source.buffer) {
        (Some(to), None) => Sides::Write(to.state.get()?),
        (None, Some(from)) => Sides::Read(from.state.get()?),
        (Some(to), Some(from)) => Sides::Within(to.state.get()?, from.state.get()?),
        (None, None) => {
            return refuse("it is in host memory like its source, and one must be on a GPU");
        }
    };
    if !destination.is_writable {
        return refuse("it is read-only; use `Array::host_mut`");
    }
    let to = &destination.layout;
    let from = &source.layout;
    if (to.item_size, &to.shape) != (from.item_size, &from.shape) {
        return refuse(&format!(
            "it has {:?} elements of {} bytes, and its source has {:?} of {}",
            to.shape, to.item_size, from.shape, from.item_size
        ));
    }
    let strides = to.strides.iter().zip(&from.strides);
    let axes = to.shape.iter().zip(strides);
    let strided = Strided {
        to: destination.locate("destination", "write")?,
        from: source.locate("source", "read")?,
        width: to.item_size,
        axes: Vec::from_iter(axes.map(|(&len, (&to, &from))| Axis { len, to, from })),
    };
    if to.byte_len() == Some(0) {
        return Ok(None);
    }
    let strided = strided.simplified();
    match strided.overlaps_itself() {
        Some(false) => {
            let copy = ArrayCopy { sides, strided };
            copy.prepare().map(|()| Some(copy))
        }
        Some(true) => refuse(
            "its elements overlap, as in a broadcast array; copy to one in which each has bytes of its own",
        ),
        None => refuse(
            "its strides interleave too many elements to show that none overlap; copy it in parts",
        ),
    }
}

/// Copies each source to its destination, element by element, as if in order. Each pair is a
/// destination and then a source, of which one or both are on a GPU. Bytes between the elements
/// stay untouched. Neighbouring pairs in the same direction go as one batch.
///
/// A copy within a GPU whose two layouts are not the same contiguous one passes through host
/// memory, 32 MiB at a time. If its two arrays may overlap, all of the source is read first.
///
/// # Errors
///
/// Those [of a copy](Buffer#errors-of-a-copy). These are refused before any byte of any pair moves:
/// an array that is out of bounds; shapes or item sizes that differ; a destination whose elements
/// overlap; arrays on two GPUs; and what [`Buffer::copy_from`] refuses, for contiguous arrays. If
/// the strides of a destination interleave its axes, as no slice or transpose does, it may have at
/// most 2²² separate runs of bytes.
pub fn copy<'a>(pairs: impl IntoIterator<Item = (Array<'a>, Array<'a>)>) -> Result<()> {
    let pairs = Vec::from_iter(pairs);
    let mut copies = Vec::with_capacity(pairs.len());
    for (index, (destination, source)) in pairs.iter().enumerate() {
        let planned = plan(destination, source);
        copies.extend(planned.map_err(|error| match error {
            error if pairs.len() == 1 => error,
            Error::Invalid { what, reason } => {
                Error::invalid(what, format!("in pair {index}, {reason}"))
            }
            error => error.in_row(index),
        })?);
    }
    // SAFETY: the arrays borrow their host memory for `'a`.
    let copied = unsafe { route::copy_arrays(&copies) };
    // Only a single range has a front that can be said to be done.
    let is_one_range = matches!(&copies[..], [only] if only.strided.axes.is_empty());
    copied.map_err(|error| error.with_progress_if(is_one_range))
}

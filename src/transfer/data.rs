//! The host side of a copy, and how threads take turns at it.

use std::{ops::Range, sync::Mutex};

use crate::{
    copy::{VolatileSlice, full_fence, store_fence},
    device::CopyOp,
    error::{Error, Result},
    process::lock,
    range::floor,
};

/// Bytes on their way to or from the GPU.
pub(crate) enum HostData<'a> {
    Write(&'a [u8]),
    Read(&'a mut [u8]),
    Fill { byte: u8, len: u64 },
}

impl HostData<'_> {
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Write(bytes) => bytes.len() as u64,
            Self::Read(bytes) => bytes.len() as u64,
            Self::Fill { len, .. } => *len,
        }
    }

    #[inline]
    pub(crate) fn is_read(&self) -> bool {
        matches!(self, Self::Read(_))
    }

    #[inline]
    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::Write(_) => "write",
            Self::Read(_) => "read",
            Self::Fill { .. } => "fill",
        }
    }

    pub(super) fn host(&self) -> Option<&[u8]> {
        match self {
            Self::Write(bytes) => Some(bytes),
            Self::Read(bytes) => Some(bytes),
            Self::Fill { .. } => None,
        }
    }

    /// Splits off up to `most` bytes from the front.
    #[inline]
    pub(crate) fn take(&mut self, most: u64) -> Self {
        let taken = most.min(self.len());
        match self {
            Self::Write(bytes) => Self::Write(bytes.split_off(..taken as usize).unwrap_or_default()),
            Self::Read(bytes) => Self::Read(bytes.split_off_mut(..taken as usize).unwrap_or_default()),
            Self::Fill { byte, len } => {
                *len -= taken;
                Self::Fill { byte: *byte, len: taken }
            }
        }
    }

    pub(super) fn reborrow(&mut self) -> HostData<'_> {
        match self {
            Self::Write(bytes) => HostData::Write(bytes),
            Self::Read(bytes) => HostData::Read(bytes),
            &mut Self::Fill { byte, len } => HostData::Fill { byte, len },
        }
    }

    pub(super) fn op(&mut self) -> CopyOp {
        match self {
            Self::Write(bytes) => CopyOp::Write(bytes.as_ptr()),
            Self::Read(bytes) => CopyOp::Read(bytes.as_mut_ptr()),
            Self::Fill { byte, .. } => CopyOp::Fill(*byte),
        }
    }

    /// Copies through a mapping. Fences are the caller's to make.
    #[inline]
    pub(super) fn copy_unfenced(self, span: VolatileSlice) {
        match self {
            Self::Write(bytes) => span.write(bytes),
            Self::Read(bytes) => span.read(bytes),
            Self::Fill { byte, len } => span.fill(byte, len as usize),
        }
    }

    /// Copies through a mapping, in order with this thread's other copies.
    #[inline]
    pub(crate) fn copy(self, span: VolatileSlice) {
        if self.is_read() {
            full_fence();
            self.copy_unfenced(span);
        } else {
            self.copy_unfenced(span);
            store_fence();
        }
    }
}

/// A transfer that threads take in chunks, from the front.
pub(super) struct Chunks<'a> {
    span: Range<u64>,
    state: Mutex<Progress<'a>>,
}

struct Progress<'a> {
    rest: HostData<'a>,
    /// The lowest address that may not be done, and why.
    failure: Option<(u64, Error)>,
}

impl<'a> Chunks<'a> {
    pub(super) fn new(at: u64, data: HostData<'a>) -> Self {
        Self { span: at..at + data.len(), state: Mutex::new(Progress { rest: data, failure: None }) }
    }

    /// The next chunk and its address. It ends on a multiple of `size`. A thread that takes one
    /// must finish it or call `fail`.
    pub(super) fn next(&self, size: u64) -> Option<(u64, HostData<'a>)> {
        let mut state = lock(&self.state);
        let at = self.span.end - state.rest.len();
        (at < self.span.end && state.failure.is_none())
            .then(|| (at, state.rest.take(floor(at, size) + size - at)))
    }

    /// Stops the transfer. Of this thread's chunks, only what lies before `at` is done.
    pub(super) fn fail(&self, at: u64, error: Error) {
        let mut state = lock(&self.state);
        if state.failure.as_ref().is_none_or(|(lowest, _)| at < *lowest) {
            state.failure = Some((at, error));
        }
    }

    /// The outcome, once every thread has left.
    pub(super) fn finish(self) -> Result<()> {
        let failure = lock(&self.state).failure.take();
        failure.map_or(Ok(()), |(at, error)| {
            Err(error.after(at - self.span.start, self.span.end - self.span.start))
        })
    }
}

//! The host memory of a copy.

use super::{LINE, VolatileSlice, arch, full_fence, store_fence};
use crate::device::CopyOp;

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

    pub(crate) fn host(&self) -> Option<&[u8]> {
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
            Self::Write(bytes) => {
                Self::Write(bytes.split_off(..taken as usize).unwrap_or_default())
            }
            Self::Read(bytes) => {
                Self::Read(bytes.split_off_mut(..taken as usize).unwrap_or_default())
            }
            Self::Fill { byte, len } => {
                *len -= taken;
                Self::Fill {
                    byte: *byte,
                    len: taken,
                }
            }
        }
    }

    pub(crate) fn reborrow(&mut self) -> HostData<'_> {
        match self {
            Self::Write(bytes) => HostData::Write(bytes),
            Self::Read(bytes) => HostData::Read(bytes),
            &mut Self::Fill { byte, len } => HostData::Fill { byte, len },
        }
    }

    pub(crate) fn op(&mut self) -> CopyOp {
        match self {
            Self::Write(bytes) => CopyOp::Write(bytes.as_ptr()),
            Self::Read(bytes) => CopyOp::Read(bytes.as_mut_ptr()),
            Self::Fill { byte, .. } => CopyOp::Fill(*byte),
        }
    }

    /// Fills `staged` for a write, or empties it for a read, with non-temporal stores. The two have
    /// the same length.
    pub(crate) fn copy_staged(self, staged: &mut [u8]) {
        match self {
            Self::Read(out) => copy_non_temporal(out, staged),
            Self::Write(bytes) => copy_non_temporal(staged, bytes),
            Self::Fill { byte, .. } => staged.fill(byte),
        }
    }

    /// Copies through a mapping. Fences are the caller's to make.
    #[inline]
    pub(crate) fn copy_unfenced(self, span: VolatileSlice) {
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

/// Copies with non-temporal stores. These bypass the cache, so the destination is not read first.
/// The two must have the same length.
pub(super) fn copy_non_temporal(dst: &mut [u8], src: &[u8]) {
    store_non_temporal(dst, src);
    store_fence();
}

/// Does that copy, and leaves the fence to the caller.
pub(super) fn store_non_temporal(dst: &mut [u8], src: &[u8]) {
    assert_eq!(dst.len(), src.len());
    let address = dst.as_mut_ptr().expose_provenance() as u64;
    let len = dst.len() as u64;
    // SAFETY: `dst` is writable, and the callers do not use it again until the stores are fenced.
    unsafe { VolatileSlice::new(address, len) }.write(src);
}

/// Copies with ordinary stores, and fetches both sides ahead. On memory that is not in this core's
/// cache, that is faster than `memcpy`. The two must have the same length.
pub(crate) fn copy_cached(dst: &mut [u8], src: &[u8]) {
    assert_eq!(dst.len(), src.len());
    let (dst_lines, dst_rest) = dst.as_chunks_mut::<LINE>();
    let (src_lines, src_rest) = src.as_chunks();
    for (dst, src) in dst_lines.iter_mut().zip(src_lines) {
        arch::prefetch_ahead(dst.as_ptr(), src.as_ptr());
        *dst = *src;
    }
    dst_rest.copy_from_slice(src_rest);
}

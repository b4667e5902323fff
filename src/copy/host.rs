//! Copies between host buffers, which fill and empty the engine's staging buffers.

use super::{LINE, VolatileSlice, arch, store_fence};

/// Copies with streaming stores. These bypass the cache, so the destination is not read first. The two must
/// have the same length.
pub(crate) fn copy_streaming(dst: &mut [u8], src: &[u8]) {
    assert_eq!(dst.len(), src.len());
    let (address, len) = (
        dst.as_mut_ptr().expose_provenance() as u64,
        dst.len() as u64,
    );
    // SAFETY: `dst` is writable, and is borrowed and not otherwise used until the stores are fenced.
    unsafe { VolatileSlice::new(address, len) }.write(src);
    store_fence();
}

/// Copies with ordinary stores, and fetches both sides ahead. On memory that is not in this core's cache,
/// that is faster than `memcpy`. The two must have the same length.
pub(crate) fn copy_cached(dst: &mut [u8], src: &[u8]) {
    assert_eq!(dst.len(), src.len());
    let ((dst_lines, dst_rest), (src_lines, src_rest)) =
        (dst.as_chunks_mut::<LINE>(), src.as_chunks());
    for (dst, src) in dst_lines.iter_mut().zip(src_lines) {
        arch::prefetch_ahead(dst.as_ptr(), src.as_ptr());
        *dst = *src;
    }
    dst_rest.copy_from_slice(src_rest);
}

//! What a careful user would write: gdrcopy's routines where it opens, else a plain loop of
//! non-temporal loads or stores.
#![allow(unsafe_code)]

use std::ops::Range;

use anyhow::Result;
use gdr_window::instruments::BareSlot;

use crate::{bench::Target, pattern::pieces};

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        _mm_mfence, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_load_si256,
        _mm256_stream_si256,
    };

    /// Copies `len` bytes with non-temporal stores if `to_device`, else with such loads.
    ///
    /// # Safety
    ///
    /// The CPU must have AVX2. Both sides must be valid, apart, and used by no other thread.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize, to_device: bool) {
        let device = if to_device { dst.cast_const() } else { src };
        let head = device.align_offset(32).min(len);
        let end = len - (len - head) % 32;
        // SAFETY: every access is below `len`, and the device side of each vector is aligned.
        unsafe {
            _mm_mfence();
            dst.copy_from_nonoverlapping(src, head);
            for at in (head..end).step_by(32) {
                if to_device {
                    _mm256_stream_si256(dst.add(at).cast(), _mm256_loadu_si256(src.add(at).cast()));
                } else {
                    _mm256_storeu_si256(
                        dst.add(at).cast(),
                        _mm256_stream_load_si256(src.add(at).cast()),
                    );
                }
            }
            dst.add(end)
                .copy_from_nonoverlapping(src.add(end), len - end);
            _mm_sfence();
        }
    }
}

/// Writes from the slot's start, and fences. The bytes must fit the slot. A CPU without AVX2 uses
/// the library's own loop.
pub fn write(slot: &BareSlot, bytes: &[u8]) -> Result<()> {
    if slot.gdrcopy_write(bytes)? {
        return Ok(());
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && bytes.len() <= slot.size() {
        // SAFETY: the CPU has AVX2, the bytes fit, and only this thread uses the slot.
        unsafe { avx2::copy(slot.as_mut_ptr(), bytes.as_ptr(), bytes.len(), true) };
        return Ok(());
    }
    Ok(slot.write(bytes)?)
}

pub fn read(slot: &BareSlot, out: &mut [u8]) -> Result<()> {
    if slot.gdrcopy_read(out)? {
        return Ok(());
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && out.len() <= slot.size() {
        // SAFETY: as in `write`.
        unsafe { avx2::copy(out.as_mut_ptr(), slot.as_mut_ptr(), out.len(), false) };
        return Ok(());
    }
    Ok(slot.read(out)?)
}

/// One thread maps a budget's worth of the target's first `len` bytes, hands it to `copy` with its
/// range in those bytes, unmaps it and moves on.
pub fn slide(
    target: &Target,
    len: usize,
    mut copy: impl FnMut(&BareSlot, Range<usize>) -> Result<()>,
) -> Result<()> {
    let lead = target.offset_in_page();
    for (at, piece_len) in pieces(0..lead + len as u64, target.gpu.stats().limit) {
        let start = at.saturating_sub(lead);
        let end = at + piece_len as u64 - lead;
        let slot = BareSlot::new(&target.buffer, target.offset + start, end - start)?;
        copy(&slot, start as usize..end as usize)?;
    }
    Ok(())
}

//! What a careful user would write: gdrcopy's routines where it opens, else a plain streaming loop.
#![allow(unsafe_code)]

use anyhow::Result;
use gdr_window::instruments::BareSlot;

use crate::{fixture::Fixture, pattern::pieces};

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        _mm_mfence, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_load_si256,
        _mm256_stream_si256,
    };

    /// Copies `len` bytes with streaming stores if `to_device`, else with streaming loads.
    ///
    /// # Safety
    ///
    /// The CPU must have AVX2. Both sides must be valid, apart, and used by no other thread.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize, to_device: bool) {
        let head = if to_device {
            dst.align_offset(32)
        } else {
            src.align_offset(32)
        }
        .min(len);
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

fn read(slot: &BareSlot, out: &mut [u8]) -> Result<()> {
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

/// One thread maps a budget's worth, hands it to `copy` with its place in the host bytes, unmaps
/// and moves on.
fn slide(
    fixture: &Fixture,
    offset: u64,
    len: usize,
    mut copy: impl FnMut(&BareSlot, std::ops::Range<usize>) -> Result<()>,
) -> Result<()> {
    let lead = (fixture.buffer.device_ptr() + offset) % fixture.gpu.page_size();
    for piece in pieces(lead + len as u64, fixture.gpu.stats().limit) {
        let (start, end) = (piece.start.max(lead) - lead, piece.end - lead);
        copy(
            &BareSlot::new(&fixture.buffer, offset + start, end - start)?,
            start as usize..end as usize,
        )?;
    }
    Ok(())
}

pub fn naive_write(fixture: &Fixture, offset: u64, bytes: &[u8]) -> Result<()> {
    slide(fixture, offset, bytes.len(), |slot, part| {
        write(slot, &bytes[part])
    })
}

pub fn naive_read(fixture: &Fixture, offset: u64, out: &mut [u8]) -> Result<()> {
    slide(fixture, offset, out.len(), |slot, part| {
        read(slot, &mut out[part])
    })
}

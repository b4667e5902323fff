//! The copy calls. A small write takes 150 ns on the bus, so the usual case is kept to a few
//! instructions.
#![allow(unsafe_code)]

use std::{hint, slice};

use gdr_window::{guest::Uncancellable, mapping::Mapping};

use crate::{
    failure::{Failure, Result},
    handles,
    pins::Pins,
    sliding::{is_served, offset_in},
};

/// How much of a copy between two sliding mappings passes through host memory at a time.
const BOUNCE: usize = 1 << 20;

/// Whether there can be `len` bytes at `host`.
#[inline(always)]
fn is_plausible(host: *const u8, len: usize) -> bool {
    !host.is_null() && isize::try_from(len).is_ok()
}

/// Runs `copy` on the handle's mapping and the offset of `mapped` there, if the copy needs no
/// special care.
#[inline(always)]
fn usual_case(
    handle: usize,
    mapped: usize,
    host: *const u8,
    len: usize,
    copy: impl FnOnce(&Mapping, u64) -> gdr_window::Result<()>,
) -> Option<Result<()>> {
    if !is_plausible(host, len) || is_served(host.addr()) {
        return None;
    }
    handles::with_mapping(handle, |mapping| {
        Some(copy(mapping, offset_in(mapping, mapped)?).map_err(Failure::from))
    })
}

/// Checks any other copy, and runs `copy` on each part of it, with the part's offsets in the
/// mapping and at `host`, and with a buffer of its length.
///
/// gdrcopy does not check that `mapped` is in the handle's own mapping, so any pin's serves. And
/// `host` may be in a sliding mapping. A thread must not fault there while it holds a slot, hence
/// the buffer.
#[cold]
fn unusual_case(
    handle: usize,
    mapped: usize,
    host: *const u8,
    len: usize,
    copy: impl Fn(&Mapping, u64, usize, &mut [u8]) -> gdr_window::Result<()>,
) -> Result<()> {
    let _uncancellable = Uncancellable::begin();
    let found = Pins::get().mapping_at(handle, mapped, len)?;
    if len == 0 {
        return Ok(());
    } else if !is_plausible(host, len) {
        return Err(Failure::invalid(
            "the host pointer is null, or no buffer can have that length",
        ));
    }

    let (mapping, offset) = found.ok_or_else(|| {
        Failure::invalid(format!(
            "{len} bytes at {mapped:#x} are not within one mapping from gdr_map"
        ))
    })?;
    let mut buffer = vec![0; len.min(BOUNCE)];
    for done in (0..len).step_by(BOUNCE) {
        let part = &mut buffer[..BOUNCE.min(len - done)];
        copy(&mapping, offset + done as u64, done, part)?;
    }
    Ok(())
}

/// # Safety
///
/// `host` must be null or have `len` readable bytes.
#[inline(always)]
pub unsafe fn write(handle: usize, mapped: usize, host: *const u8, len: usize) -> Result<()> {
    // SAFETY: the caller's promise. Each case has checked `host`, and keeps within `len`.
    unsafe {
        let write =
            |mapping: &Mapping, offset| mapping.write_at(offset, slice::from_raw_parts(host, len));
        usual_case(handle, mapped, host, len, write).unwrap_or_else(|| {
            unusual_case(
                handle,
                mapped,
                host,
                len,
                |mapping, offset, done, buffer| {
                    buffer
                        .as_mut_ptr()
                        .copy_from_nonoverlapping(host.add(done), buffer.len());
                    mapping.write_at(offset, hint::black_box(buffer))
                },
            )
        })
    }
}

/// # Safety
///
/// `host` must be null or have `len` writable bytes.
#[inline(always)]
pub unsafe fn read(handle: usize, mapped: usize, host: *mut u8, len: usize) -> Result<()> {
    // SAFETY: the caller's promise. Each case has checked `host`, and keeps within `len`. The bytes
    // there are only written.
    unsafe {
        let read = |mapping: &Mapping, offset| {
            mapping.read_at(offset, slice::from_raw_parts_mut(host, len))
        };
        usual_case(handle, mapped, host, len, read).unwrap_or_else(|| {
            unusual_case(
                handle,
                mapped,
                host,
                len,
                |mapping, offset, done, buffer| {
                    mapping.read_at(offset, buffer)?;
                    host.add(done)
                        .copy_from_nonoverlapping(buffer.as_ptr(), buffer.len());
                    Ok(())
                },
            )
        })
    }
}

//! Checking what C passes, and giving results back.

use std::{
    ffi::c_void,
    mem::{self, MaybeUninit},
    ops::Range,
    ptr::{self, NonNull},
    slice,
    time::Duration,
};

use super::status::{Failure, GDRW_ERROR_UNSUPPORTED, Result, gdrw_status, run};

#[inline]
pub(super) fn required<T>(what: &'static str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(what, "it is a null pointer"))
}

/// Stores a result in `out`.
#[inline]
pub(super) fn give<T>(
    out: Option<&mut MaybeUninit<T>>,
    get: impl FnOnce() -> Result<T>,
) -> gdrw_status {
    run(|| {
        required("out", out)?.write(get()?);
        Ok(())
    })
}

/// Stores a new handle in `out`, or null if there is none.
pub(super) fn create_some<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<Option<T>>,
) -> gdrw_status {
    run(|| {
        let out = required("out", out)?.write(ptr::null_mut());
        if let Some(handle) = make()? {
            *out = Box::into_raw(Box::new(handle));
        }
        Ok(())
    })
}

/// Stores a new handle in `out`, or null on failure.
pub(super) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> gdrw_status {
    create_some(out, || make().map(Some))
}

pub(super) fn release<T>(handle: Option<Box<T>>) {
    run(|| {
        drop(handle);
        Ok(())
    });
}

pub(super) fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

pub(super) fn span(offset: u64, len: u64) -> Result<Range<u64>> {
    let overflow = || {
        Failure::invalid(
            "range",
            format!("{len} bytes at offset {offset} overflow 64 bits"),
        )
    };
    Ok(offset..offset.checked_add(len).ok_or_else(overflow)?)
}

/// The start of `len` bytes of host memory, which may be null if there are none.
#[inline]
fn host(start: *mut c_void, len: usize) -> Result<*mut u8> {
    if len == 0 {
        return Ok(NonNull::dangling().as_ptr());
    }
    if len > isize::MAX as usize || start.addr().checked_add(len).is_none() {
        return Err(Failure::invalid(
            "length",
            format!("{len} bytes cannot be in host memory"),
        ));
    }
    required("host memory", NonNull::new(start.cast())).map(NonNull::as_ptr)
}

/// # Safety
///
/// `start` must be null, or point to `len` bytes that do not change during `'a`.
#[inline]
pub(super) unsafe fn source<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    // SAFETY: `host` has checked the pointer and the length, and the caller vouches for the bytes.
    Ok(unsafe { slice::from_raw_parts(host(start.cast_mut(), len)?, len) })
}

/// # Safety
///
/// `start` must be null, or point to `len` bytes that nothing else uses during `'a`.
#[inline]
pub(super) unsafe fn destination<'a>(start: *mut c_void, len: usize) -> Result<&'a mut [u8]> {
    // SAFETY: as in `source`. C may not have initialised the bytes, but copies only store to them.
    Ok(unsafe { slice::from_raw_parts_mut(host(start, len)?, len) })
}

fn check_size(size: usize, least: usize) -> Result<()> {
    if (least..=4096).contains(&size) {
        return Ok(());
    }
    let reason = format!(
        "{size} is not from {least} to 4096; pass `sizeof` the struct, and compile with this library's header"
    );
    Err(Failure::invalid("struct size", reason))
}

/// A struct that later versions may lengthen. Callers pass the size that they were compiled with.
///
/// # Safety
///
/// It must have no padding, and every pattern of bits must be a value of it.
pub(super) unsafe trait Growable: Sized {
    /// Checks the size of a struct that we are to fill. The size of a pointer is a common mistake.
    fn check_size(size: usize) -> Result<()> {
        check_size(size, size_of::<Self>().min(16))
    }

    /// Reads the caller's struct. Every field is zero if it is null.
    ///
    /// # Safety
    ///
    /// `theirs` must be null, or point to `size` bytes.
    unsafe fn import(theirs: *const Self, size: usize) -> Result<Self> {
        if theirs.is_null() {
            // SAFETY: every pattern of bits is a value.
            return Ok(unsafe { mem::zeroed() });
        }
        check_size(size, size_of::<Self>())?;
        // SAFETY: the caller vouches for the bytes.
        let newer = &unsafe { source(theirs.cast(), size) }?[size_of::<Self>()..];
        if newer.iter().any(|&byte| byte != 0) {
            let text = "a field is set that this version of the library lacks; zero it or upgrade";
            return Err(Failure::new(GDRW_ERROR_UNSUPPORTED, text));
        }
        // SAFETY: the bytes are at least a whole struct, and every pattern of bits is a value.
        Ok(unsafe { theirs.read_unaligned() })
    }

    /// Fills as many fields as the caller's struct has. Those that we lack become zero.
    ///
    /// # Safety
    ///
    /// `theirs` must be null, or point to `size` writable bytes.
    unsafe fn export(self, theirs: *mut Self, size: usize) -> Result<()> {
        required("out", NonNull::new(theirs))?;
        Self::check_size(size)?;
        let known = size.min(size_of::<Self>());
        // SAFETY: the caller vouches for `size` bytes, and no more are read than `self` has.
        unsafe {
            theirs.cast::<u8>().write_bytes(0, size);
            theirs
                .cast::<u8>()
                .copy_from((&raw const self).cast(), known);
        }
        Ok(())
    }
}

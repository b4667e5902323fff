//! Checking what C passes, and giving results back.

use std::{
    ffi::{CStr, c_char, c_void},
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
pub(super) fn host(start: *mut c_void, len: usize) -> Result<*mut u8> {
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

/// # Safety
///
/// `start` must be null, or point to bytes that end with a zero and do not change during `'a`.
pub(super) unsafe fn string<'a>(start: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, and the caller vouches for the rest.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) })
}

/// # Safety
///
/// `rows` must be null, or point to `count` rows that do not change during `'a`.
pub(super) unsafe fn table<'a, R: bytemuck::Pod>(rows: *const R, count: usize) -> Result<&'a [R]> {
    if count == 0 {
        return Ok(&[]);
    }
    if rows.is_null() {
        return Err(Failure::invalid("rows", "it is a null pointer"));
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { source(rows.cast(), count.saturating_mul(size_of::<R>())) }?;
    bytemuck::try_cast_slice(bytes)
        .map_err(|_| Failure::invalid("rows", "their address is not a multiple of 8"))
}

/// Checks the bytes of a struct to which only a later version gives a meaning.
pub(super) fn check_unused(bytes: &[u8]) -> Result<()> {
    if bytes.iter().all(|&byte| byte == 0) {
        return Ok(());
    }
    let text = "a field is set that this version of the library lacks; zero it or upgrade";
    Err(Failure::new(GDRW_ERROR_UNSUPPORTED, text))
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
    /// The sizes that it has in older headers, which `import` also takes.
    const OLDER_SIZES: &[usize] = &[];

    /// Checks the size of a struct that we are to fill. The size of a pointer is a common mistake.
    fn check_size(size: usize) -> Result<()> {
        check_size(size, size_of::<Self>().min(16))
    }

    /// Reads the caller's struct. The fields that it lacks are zero, as all are if it is null.
    ///
    /// # Safety
    ///
    /// `theirs` must be null, or point to `size` bytes.
    unsafe fn import(theirs: *const Self, size: usize) -> Result<Self> {
        // SAFETY: every pattern of bits is a value.
        let mut ours: Self = unsafe { mem::zeroed() };
        if theirs.is_null() {
            return Ok(ours);
        }
        if !Self::OLDER_SIZES.contains(&size) {
            check_size(size, size_of::<Self>())?;
        }
        // SAFETY: the caller vouches for the bytes.
        let bytes = unsafe { source(theirs.cast(), size) }?;
        let (known, newer) = bytes.split_at(size.min(size_of::<Self>()));
        check_unused(newer)?;
        // SAFETY: `known` is no longer than `ours`, and every pattern of bits is a value.
        unsafe {
            (&raw mut ours)
                .cast::<u8>()
                .copy_from(known.as_ptr(), known.len());
        }
        Ok(ours)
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

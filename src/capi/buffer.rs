//! Buffers, and the copies to and from them.

use std::{
    ffi::{c_int, c_void},
    mem::{self, MaybeUninit},
    os::fd::BorrowedFd,
};

use super::{
    arguments::{create, destination, give, release, required, source, span},
    gpu::{
        self, GDRW_BACKEND_DRIVER, GDRW_BACKEND_GDRCOPY, GDRW_BACKEND_SIM, gdrw_backend, gdrw_gpu,
        gdrw_route, gpu_of,
    },
    status::{Failure, Result, gdrw_status, run},
};
use crate::{Backend, Buffer, Stream};

/// GPU memory of any size and alignment.
pub struct gdrw_buffer(pub(super) Buffer);

#[inline]
pub(super) fn buffer_of(handle: Option<&gdrw_buffer>) -> Result<&Buffer> {
    Ok(&required("buffer", handle)?.0)
}

/// Allocates a buffer that every back end can map, with unspecified contents. A real GPU rounds the
/// memory up to 2 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_gpu_alloc(
    gpu: Option<&gdrw_gpu>,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_buffer>>,
) -> gdrw_status {
    create(out, || Ok(gdrw_buffer(gpu_of(gpu)?.alloc(len)?)))
}

/// Adopts device memory, which stays yours. Do not free it during a call on the buffer, or while a
/// lease of it lives; later calls give `GDRW_ERROR_FREED`. Memory from `cudaMalloc`, a pool or
/// `cuMemCreate` has a window as a rule, and `GDRW_ROUTE_AUTO` copies with or without one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_gpu_adopt_raw(
    gpu: Option<&gdrw_gpu>,
    device_ptr: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_buffer>>,
) -> gdrw_status {
    create(out, || {
        // SAFETY: the comment above passes the contract on.
        let buffer = unsafe { gpu_of(gpu)?.adopt_raw(device_ptr, len) }?;
        Ok(gdrw_buffer(buffer))
    })
}

/// What keeps adopted memory alive.
struct Owner {
    context: *mut c_void,
    release: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: the caller promises that `release` takes its context on any thread.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the one call that the caller asked for.
        unsafe { (self.release)(self.context) }
    }
}

/// Adopts device memory as `gdrw_gpu_adopt_raw` does, and later calls `release(context)`. That
/// happens once, on any thread, when the buffer and all its clones, leases and NIC ranges have
/// gone. After a failure it is not called. It must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_gpu_adopt_owned(
    gpu: Option<&gdrw_gpu>,
    device_ptr: u64,
    len: u64,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut gdrw_buffer>>,
) -> gdrw_status {
    create(out, || {
        let gpu = gpu_of(gpu)?;
        let owner = Owner {
            context,
            release: required("release", release)?,
        };
        // SAFETY: the comment above passes the contract on.
        unsafe { gpu.adopt_owned(device_ptr, len, owner) }
            .map(gdrw_buffer)
            .map_err(|rejected| {
                mem::forget(rejected.value);
                rejected.error.into()
            })
    })
}

/// Makes another handle to the same buffer. Each handle must be dropped.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_clone(
    buffer: Option<&gdrw_buffer>,
    out: Option<&mut MaybeUninit<*mut gdrw_buffer>>,
) -> gdrw_status {
    create(out, || Ok(gdrw_buffer(buffer_of(buffer)?.clone())))
}

/// Unmaps the buffer's slots and frees what it owns, once its clones and leases have gone too. If
/// its address was given out, memory from `gdrw_gpu_alloc` is freed only after the work that is
/// then queued on the GPU, as with `cudaFree`. This call does not wait for that.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_drop(buffer: Option<Box<gdrw_buffer>>) {
    release(buffer);
}

/// Drops the handle, and frees the memory at once. No kernel that is queued or running may use it.
/// It gives `GDRW_ERROR_IN_USE` if a clone, lease or NIC range lives; the memory then goes as after
/// a drop.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_free_now(buffer: Option<Box<gdrw_buffer>>) -> gdrw_status {
    run(|| Ok(required("buffer", buffer)?.0.free_now()?))
}

/// Its length in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_len(
    buffer: Option<&gdrw_buffer>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(buffer_of(buffer)?.len()))
}

/// The device address of its first byte, for kernels and CUDA calls.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_device_ptr(
    buffer: Option<&gdrw_buffer>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(buffer_of(buffer)?.device_ptr()))
}

/// The back end that maps it. With `GDRW_ERROR_NO_WINDOW`, the text says why each was passed over.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_backend(
    buffer: Option<&gdrw_buffer>,
    out: Option<&mut MaybeUninit<gdrw_backend>>,
) -> gdrw_status {
    give(out, || {
        Ok(match buffer_of(buffer)?.backend()? {
            Backend::Gdrcopy => GDRW_BACKEND_GDRCOPY,
            Backend::Driver => GDRW_BACKEND_DRIVER,
            Backend::Sim => GDRW_BACKEND_SIM,
        })
    })
}

/// Copies to the GPU. A kernel launched afterwards sees the bytes, and so does any read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_write_at(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    bytes: *const c_void,
    len: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the length of its memory.
    run(|| Ok(buffer_of(buffer)?.write_at(offset, unsafe { source(bytes, len) }?)?))
}

/// Copies from the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_read_at(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    out: *mut c_void,
    len: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the length of its memory.
    run(|| Ok(buffer_of(buffer)?.read_at(offset, unsafe { destination(out, len) }?)?))
}

/// `gdrw_buffer_write_at` by a given route.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_write_via(
    buffer: Option<&gdrw_buffer>,
    route: gdrw_route,
    offset: u64,
    bytes: *const c_void,
    len: usize,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller passes the length of its memory.
        buffer_of(buffer)?.write_via(gpu::route(route)?, offset, unsafe { source(bytes, len) }?)?;
        Ok(())
    })
}

/// `gdrw_buffer_read_at` by a given route.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_read_via(
    buffer: Option<&gdrw_buffer>,
    route: gdrw_route,
    offset: u64,
    out: *mut c_void,
    len: usize,
) -> gdrw_status {
    run(|| {
        let buffer = buffer_of(buffer)?;
        let route = gpu::route(route)?;
        // SAFETY: the caller passes the length of its memory.
        buffer.read_via(route, offset, unsafe { destination(out, len) }?)?;
        Ok(())
    })
}

/// Sets every byte of a range.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_fill(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    byte: u8,
) -> gdrw_status {
    run(|| Ok(buffer_of(buffer)?.fill(span(offset, len)?, byte)?))
}

/// Returns once every finished write, from any thread, is visible to running kernels and NICs.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_flush(buffer: Option<&gdrw_buffer>) -> gdrw_status {
    run(|| Ok(buffer_of(buffer)?.flush()?))
}

/// Waits for the work queued so far on a `CUstream` or `cudaStream_t`; null is the default stream.
/// After it, reads, leases and NICs see what that work wrote, and writes cannot disturb it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_wait_for(
    buffer: Option<&gdrw_buffer>,
    stream: *mut c_void,
) -> gdrw_status {
    // SAFETY: the caller's stream lives during the call.
    run(|| Ok(buffer_of(buffer)?.wait_for(unsafe { Stream::from_raw(stream) })?))
}

/// # Safety
///
/// The descriptor must stay open while the result is in use.
unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    if fd < 0 {
        return Err(Failure::invalid(
            "descriptor",
            format!("{fd} is negative; check that the file opened"),
        ));
    }
    // SAFETY: the caller's promise, and it is not -1.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Fills `len` bytes at `offset` with those of a file from `file_offset` on. Several threads read,
/// host memory stays bounded, and the file's own position is neither used nor moved. A file that is
/// too short or cannot be read gives `GDRW_ERROR_FILE`, and `gdrw_last_error_done` says how much
/// was copied. Any offset and length work with `O_DIRECT` too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_copy_from_file(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    fd: c_int,
    file_offset: u64,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller's descriptor is open during the call.
        Ok(buffer_of(buffer)?.copy_from_file(
            span(offset, len)?,
            unsafe { descriptor(fd) }?,
            file_offset,
        )?)
    })
}

/// Writes `len` bytes at `offset` to a file at `file_offset`, as `gdrw_buffer_copy_from_file`
/// reads. A full disk gives `GDRW_ERROR_FILE`. A descriptor with `O_APPEND` is refused. With
/// `O_DIRECT`, a part of a block at either end goes through the page cache, and the flag is cleared
/// for just that write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_copy_to_file(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    fd: c_int,
    file_offset: u64,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller's descriptor is open during the call.
        Ok(buffer_of(buffer)?.copy_to_file(
            span(offset, len)?,
            unsafe { descriptor(fd) }?,
            file_offset,
        )?)
    })
}

//! Ranges that stay resident for the CPU.

use std::{ffi::c_void, mem::MaybeUninit};

use super::{
    arguments::{create, create_some, destination, give, millis, release, required, source, span},
    buffer::{buffer_of, gdrw_buffer},
    status::{Failure, Result, gdrw_status, run, run_brief},
};
use crate::{Lease, Leases, pool::PieceLease};

/// Keeps a range mapped, and its memory alive. Using it takes no lock and no CUDA call. Offsets
/// count from the lease's start, and every store is fenced before its call returns.
pub enum gdrw_lease {
    OfBuffer(Lease),
    OfPiece(PieceLease),
}

#[inline]
pub(super) fn lease_of(handle: Option<&gdrw_lease>) -> Result<&Lease> {
    Ok(match required("lease", handle)? {
        gdrw_lease::OfBuffer(lease) => lease,
        gdrw_lease::OfPiece(lease) => lease,
    })
}

/// Keeps a range resident. If other leases leave no room, it waits its turn for up to `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_lease(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_lease::OfBuffer(
            buffer_of(buffer)?.lease(span(offset, len)?)?,
        ))
    })
}

/// `gdrw_buffer_lease` that waits neither for other leases nor for BAR1.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_try_lease(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_lease::OfBuffer(
            buffer_of(buffer)?.try_lease(span(offset, len)?)?,
        ))
    })
}

/// `gdrw_buffer_lease` with one host address for the whole range, which `gdrw_lease_view` gives.
/// Two such leases that overlap may each count against the budget.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_lease_contiguous(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_lease::OfBuffer(
            buffer_of(buffer)?
                .lease_contiguous(span(offset, len)?)?
                .into(),
        ))
    })
}

/// `gdrw_buffer_lease_contiguous` that waits neither for other leases nor for BAR1.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_try_lease_contiguous(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_lease::OfBuffer(
            buffer_of(buffer)?
                .try_lease_contiguous(span(offset, len)?)?
                .into(),
        ))
    })
}

/// Lets the range be unmapped.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_drop(lease: Option<Box<gdrw_lease>>) {
    release(lease);
}

/// Where it starts in its buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_offset(
    lease: Option<&gdrw_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(lease_of(lease)?.offset()))
}

/// Its length in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_len(
    lease: Option<&gdrw_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(lease_of(lease)?.len()))
}

/// Copies to the GPU, on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_lease_write_at(
    lease: Option<&gdrw_lease>,
    offset: u64,
    bytes: *const c_void,
    len: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the length of its memory.
    run_brief(|| Ok(lease_of(lease)?.write_at(offset, unsafe { source(bytes, len) }?)?))
}

/// Copies from the GPU, on this thread. Past a few KiB, `gdrw_buffer_read_at` is faster.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_lease_read_at(
    lease: Option<&gdrw_lease>,
    offset: u64,
    out: *mut c_void,
    len: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the length of its memory.
    run_brief(|| Ok(lease_of(lease)?.read_at(offset, unsafe { destination(out, len) }?)?))
}

/// One 32-bit load. Its device address must be a multiple of 4.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_load_u32(
    lease: Option<&gdrw_lease>,
    offset: u64,
    out: Option<&mut MaybeUninit<u32>>,
) -> gdrw_status {
    give(out, || Ok(lease_of(lease)?.load_u32(offset)?))
}

/// One 64-bit load. Its device address must be a multiple of 8.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_load_u64(
    lease: Option<&gdrw_lease>,
    offset: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(lease_of(lease)?.load_u64(offset)?))
}

/// One 32-bit store. Its device address must be a multiple of 4.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_store_u32(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u32,
) -> gdrw_status {
    run_brief(|| Ok(lease_of(lease)?.store_u32(offset, value)?))
}

/// One 64-bit store. Its device address must be a multiple of 8.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_store_u64(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u64,
) -> gdrw_status {
    run_brief(|| Ok(lease_of(lease)?.store_u64(offset, value)?))
}

/// Flushes, then makes one 32-bit store. A kernel that sees it sees every write that had returned.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_publish_u32(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u32,
) -> gdrw_status {
    run_brief(|| Ok(lease_of(lease)?.publish_u32(offset, value)?))
}

/// Flushes, then makes one 64-bit store. A kernel that sees it sees every write that had returned.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_publish_u64(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u64,
) -> gdrw_status {
    run_brief(|| Ok(lease_of(lease)?.publish_u64(offset, value)?))
}

/// Waits until the 32-bit word at `offset` equals `value`, or gives `GDRW_ERROR_TIMED_OUT`. If a
/// kernel crashes, it gives `GDRW_ERROR_CONTEXT_FAILED`. It keeps a core busy for 60 ms, and then
/// sleeps between polls. The flag must keep its value until it has been seen.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_wait_u32(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u32,
    timeout_ms: u32,
) -> gdrw_status {
    run(|| Ok(lease_of(lease)?.wait_u32(offset, value, millis(timeout_ms))?))
}

/// `gdrw_lease_wait_u32` for a 64-bit flag.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_wait_u64(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u64,
    timeout_ms: u32,
) -> gdrw_status {
    run(|| Ok(lease_of(lease)?.wait_u64(offset, value, millis(timeout_ms))?))
}

/// Waits as `gdrw_lease_wait_u32` does, until a 32-bit counter has reached or passed `value`. The
/// counter may wrap around: it has reached `value` if it is less than 2^31 ahead. `out` gets the
/// counter.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_wait_at_least_u32(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u32,
    timeout_ms: u32,
    out: Option<&mut MaybeUninit<u32>>,
) -> gdrw_status {
    give(out, || {
        Ok(lease_of(lease)?.wait_at_least_u32(offset, value, millis(timeout_ms))?)
    })
}

/// `gdrw_lease_wait_at_least_u32` for a 64-bit counter, which may be less than 2^63 ahead.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_wait_at_least_u64(
    lease: Option<&gdrw_lease>,
    offset: u64,
    value: u64,
    timeout_ms: u32,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || {
        Ok(lease_of(lease)?.wait_at_least_u64(offset, value, millis(timeout_ms))?)
    })
}

/// Returns once every finished write to this GPU is visible to running kernels and NICs. It also
/// fences this thread's stores through `gdrw_lease_view`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_flush(lease: Option<&gdrw_lease>) -> gdrw_status {
    run(|| Ok(lease_of(lease)?.flush()?))
}

/// The host address of the byte at `offset`, and how many bytes are contiguous from there: all the
/// rest, if the lease is contiguous, within one GPU page or from `gdrw_leases_next`. The memory is
/// write-combined: keep accesses aligned, and call `gdrw_lease_flush` on the thread that wrote. The
/// address is valid until the lease is dropped, and a NIC cannot use it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_view(
    lease: Option<&gdrw_lease>,
    offset: u64,
    out: Option<&mut MaybeUninit<*mut c_void>>,
    out_len: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || {
        let lease = lease_of(lease)?;
        let out_len = required("out_len", out_len)?;
        let mut skip = offset;
        // An empty access fails where any would: in a forked child, or out of bounds.
        lease.write_at(offset, &[])?;
        for view in lease.views() {
            if skip < view.len() {
                out_len.write(view.len() - skip);
                return Ok(view.as_mut_ptr().wrapping_add(skip as usize).cast());
            }
            skip -= view.len();
        }
        Err(Failure::from(crate::Error::OutOfBounds {
            operation: "view",
            offset,
            len: 1,
            size: lease.len(),
            row: None,
        }))
    })
}

/// An iterator over a range of any length, which maps the next pieces in the background. It keeps
/// its buffer alive. Use it from one thread at a time.
pub struct gdrw_leases(Leases<'static>);

/// Starts an iterator. A range out of bounds is reported by the first `gdrw_leases_next`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_leases(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_leases>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_leases(
            buffer_of(buffer)?.leases(span(offset, len)?).into_owned(),
        ))
    })
}

/// Leases the next piece, or gives `GDRW_OK` and null at the end. An error ends the iteration.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_leases_next(
    leases: Option<&mut gdrw_leases>,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create_some(out, || {
        Ok(required("leases", leases)?
            .0
            .next()
            .transpose()?
            .map(gdrw_lease::OfBuffer))
    })
}

/// Ends the iterator. The leases that it gave stay.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_leases_drop(leases: Option<Box<gdrw_leases>>) {
    release(leases);
}

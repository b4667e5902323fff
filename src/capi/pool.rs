//! Small buffers that share allocations and slots.

use std::mem::MaybeUninit;

use super::{
    arguments::{Growable, create, give, release, required, span},
    buffer::gdrw_buffer,
    gpu::{gdrw_gpu, gpu_of},
    lease::gdrw_lease,
    status::{gdrw_status, run},
};
use crate::pool::{Piece, Pool};

/// Packs flags, doorbells and descriptors into a few shared buffers.
pub struct gdrw_pool(Pool);

/// A small buffer from a pool.
pub struct gdrw_piece {
    piece: Piece,
    buffer: gdrw_buffer,
}

impl From<Piece> for gdrw_piece {
    fn from(piece: Piece) -> Self {
        Self {
            buffer: gdrw_buffer(piece.buffer().clone()),
            piece,
        }
    }
}

/// The settings of `gdrw_gpu_pool`. In every field, zero is the default.
#[repr(C)]
pub struct gdrw_pool_options {
    /// What each piece's device address is a multiple of: a power of two from 8 to 65,536. The
    /// default is 512.
    pub alignment: u64,
    /// The most that the pool's buffers may add up to. The default is no cap.
    pub cap: u64,
}

// SAFETY: it is integers of one size.
unsafe impl Growable for gdrw_pool_options {}

/// What a pool holds. Sizes are in bytes.
#[repr(C)]
pub struct gdrw_usage {
    /// Live pieces.
    pub pieces: u64,
    /// What they take, with their guards and padding.
    pub used: u64,
    /// The highest that `used` has been.
    pub peak_used: u64,
    /// What the pool's buffers add up to.
    pub allocated: u64,
    /// Pieces that were freed with a damaged guard.
    pub overruns: u64,
}

// SAFETY: it is integers of one size.
unsafe impl Growable for gdrw_usage {}

/// Makes a pool. Null `options` are all zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_gpu_pool(
    gpu: Option<&gdrw_gpu>,
    options: *const gdrw_pool_options,
    options_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_pool>>,
) -> gdrw_status {
    create(out, || {
        // SAFETY: the caller passes the struct's size.
        let gdrw_pool_options { alignment, cap } =
            unsafe { Growable::import(options, options_size) }?;
        let mut builder = gpu_of(gpu)?.pool();
        if alignment != 0 {
            builder = builder.alignment(alignment);
        }
        if cap != 0 {
            builder = builder.cap(cap);
        }
        Ok(gdrw_pool(builder.build()?))
    })
}

/// Frees the pool's memory, once its pieces have gone too.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_pool_drop(pool: Option<Box<gdrw_pool>>) {
    release(pool);
}

/// Takes the pool's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_pool_usage(
    pool: Option<&gdrw_pool>,
    out: *mut gdrw_usage,
    out_size: usize,
) -> gdrw_status {
    run(|| {
        let usage = required("pool", pool)?.0.usage();
        let usage = gdrw_usage {
            pieces: usage.pieces,
            used: usage.used,
            peak_used: usage.peak_used,
            allocated: usage.allocated,
            overruns: usage.overruns,
        };
        // SAFETY: the caller passes the struct's size.
        unsafe { usage.export(out, out_size) }
    })
}

/// Takes a zeroed piece.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_pool_alloc(
    pool: Option<&gdrw_pool>,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_piece>>,
) -> gdrw_status {
    create(out, || Ok(required("pool", pool)?.0.alloc(len)?.into()))
}

/// `gdrw_pool_alloc` with a 512-byte guard that touches each end of the piece.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_pool_alloc_guarded(
    pool: Option<&gdrw_pool>,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_piece>>,
) -> gdrw_status {
    create(out, || {
        Ok(required("pool", pool)?.0.alloc_guarded(len)?.into())
    })
}

/// The device address of its first byte, for kernels and CUDA calls.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_device_ptr(
    piece: Option<&gdrw_piece>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("piece", piece)?.piece.device_ptr()))
}

/// The buffer that it shares with other pieces, for copies, ordering and NICs. The handle belongs
/// to the piece: do not drop it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_buffer(
    piece: Option<&gdrw_piece>,
    out: Option<&mut MaybeUninit<*const gdrw_buffer>>,
) -> gdrw_status {
    give(out, || Ok(&raw const required("piece", piece)?.buffer))
}

/// Where it starts in that buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_offset(
    piece: Option<&gdrw_piece>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("piece", piece)?.piece.offset()))
}

/// `gdrw_buffer_lease` within the piece, which is not handed out again while the lease lives.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_lease(
    piece: Option<&gdrw_piece>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_lease::OfPiece(
            required("piece", piece)?.piece.lease(span(offset, len)?)?,
        ))
    })
}

/// Gives `GDRW_ERROR_OVERRUN` if it has guards and they are damaged. Wait for your kernels first.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_check(piece: Option<&gdrw_piece>) -> gdrw_status {
    run(|| Ok(required("piece", piece)?.piece.check()?))
}

/// Checks the guards and ends the handle, whatever it returns. With `GDRW_ERROR_IN_USE`, leases of
/// it live: it is freed with the last of them, and `gdrw_gpu_close` reports any damage. If its
/// address was given out, its range is reused only after the work that is then queued on the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_free(piece: Option<Box<gdrw_piece>>) -> gdrw_status {
    run(|| Ok(required("piece", piece)?.piece.free()?))
}

/// `gdrw_piece_free` that lets the range be reused at once. No kernel that is queued or running may
/// use it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_piece_free_now(piece: Option<Box<gdrw_piece>>) -> gdrw_status {
    run(|| Ok(required("piece", piece)?.piece.free_now()?))
}

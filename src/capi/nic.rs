//! NIC leases, over the caller's callbacks.

use std::{
    ffi::{c_int, c_void},
    io,
    mem::MaybeUninit,
    os::fd::{IntoRawFd, OwnedFd},
    ptr,
    sync::{Arc, OnceLock},
};

use super::{
    arguments::{Growable, create, create_some, give, release, required, span},
    buffer::{buffer_of, gdrw_buffer},
    gpu::flag,
    status::{Result, gdrw_status, run},
};
use crate::{
    Error,
    nic::{NicLease, NicLeases, NicRange, Piece, Registrar, Registration},
};

/// What a registrar is asked to register. It lasts until the callback returns.
pub struct gdrw_nic_piece<'a> {
    piece: &'a Piece<'a>,
    /// The lkey and the rkey from `gdrw_nic_piece_set_keys64`.
    keys: OnceLock<(u64, u64)>,
}

/// A registered piece. The library makes this struct, and the registrar fills it. For keys of
/// more than 32 bits, call `gdrw_nic_piece_set_keys64`.
#[repr(C)]
pub struct gdrw_registration {
    /// The value for `ibv_sge.addr` that names the piece's first byte. It starts as the piece's
    /// address.
    pub address: u64,
    /// The key for local work requests.
    pub lkey: u32,
    /// The key for a peer.
    pub rkey: u32,
    /// What `deregister_piece` is given and `gdrw_nic_lease_guard` gives, such as the
    /// `struct ibv_mr *`, the `struct fid_mr *` or the `ucp_mem_h`.
    pub guard: *mut c_void,
}

/// Registers pieces of GPU memory with a NIC. The callbacks run on any thread, the library's own
/// included, and on several at once. They must not throw, or call the GPU's buffers or leases.
#[repr(C)]
pub struct gdrw_registrar {
    /// Passed to the callbacks. It must last until the range, its iterators and its leases are
    /// dropped, or until the staging ring is.
    pub context: *mut c_void,
    /// Registers exactly `len` bytes. `address` is for `ibv_reg_mr`, which needs nvidia-peermem; on
    /// a simulated GPU it is a host address. Returns 0, or an `errno` value of either sign.
    /// `ENOMEM` makes the window shrink and try again; so do `EFAULT` and `EINVAL` if BAR1 may be
    /// the cause.
    pub register_piece: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            piece: *const gdrw_nic_piece,
            address: u64,
            len: u64,
            out: *mut gdrw_registration,
        ) -> c_int,
    >,
    /// Deregisters after one successful `register_piece`.
    pub deregister_piece: Option<unsafe extern "C" fn(context: *mut c_void, guard: *mut c_void)>,
    /// 1 if your transport has a registration cache of its own: each registration then lasts just
    /// as long as its leases.
    pub uncacheable: u32,
    /// Leave it zero.
    pub reserved: u32,
}

// SAFETY: it is integers and nullable pointers, with no padding.
unsafe impl Growable for gdrw_registrar {}

/// A checked `gdrw_registrar`.
pub(super) struct Callbacks {
    context: *mut c_void,
    register: unsafe extern "C" fn(
        *mut c_void,
        *const gdrw_nic_piece,
        u64,
        u64,
        *mut gdrw_registration,
    ) -> c_int,
    deregister: unsafe extern "C" fn(*mut c_void, *mut c_void),
    cacheable: bool,
}

// SAFETY: the caller promises that the callbacks take their context on any threads at once.
unsafe impl Send for Callbacks {}
// SAFETY: as above.
unsafe impl Sync for Callbacks {}

pub(super) struct Guard {
    deregister: unsafe extern "C" fn(*mut c_void, *mut c_void),
    context: *mut c_void,
    guard: *mut c_void,
}

// SAFETY: as for `Callbacks`.
unsafe impl Send for Guard {}
// SAFETY: a shared guard only gives out a copy of its pointer, which the library never follows.
unsafe impl Sync for Guard {}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: this deregisters one piece, once, and the context outlasts every registration.
        unsafe { (self.deregister)(self.context, self.guard) }
    }
}

impl Callbacks {
    /// Registers `len` bytes at `address`, which are host memory if there is no piece.
    pub fn call(
        &self,
        piece: Option<&gdrw_nic_piece>,
        address: u64,
        len: u64,
    ) -> io::Result<(gdrw_registration, Guard)> {
        let mut made = gdrw_registration {
            address,
            lkey: 0,
            rkey: 0,
            guard: ptr::null_mut(),
        };
        let piece = piece.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the piece and `made` outlast the call, and the context outlasts the range or the
        // staging ring.
        match unsafe { (self.register)(self.context, piece, address, len, &mut made) } {
            0 => {
                let guard = Guard {
                    deregister: self.deregister,
                    context: self.context,
                    guard: made.guard,
                };
                Ok((made, guard))
            }
            errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
        }
    }
}

impl Registrar for Callbacks {
    fn register(&self, piece: &Piece) -> io::Result<Registration> {
        let asked = gdrw_nic_piece {
            piece,
            keys: OnceLock::new(),
        };
        let (made, guard) = self.call(Some(&asked), piece.address(), piece.len())?;
        let narrow_keys = (made.lkey.into(), made.rkey.into());
        let (lkey, rkey) = asked.keys.into_inner().unwrap_or(narrow_keys);
        Ok(Registration::with_handle(made.address, lkey, rkey, guard))
    }

    fn is_cacheable(&self) -> bool {
        self.cacheable
    }
}

/// # Safety
///
/// `registrar` must be null, or point to `size` bytes.
pub(super) unsafe fn callbacks(
    registrar: *const gdrw_registrar,
    size: usize,
) -> Result<Arc<Callbacks>> {
    // SAFETY: the caller vouches for the bytes.
    let registrar = unsafe { Growable::import(registrar, size) }?;
    if registrar.reserved != 0 {
        return Err(Error::invalid("registrar", "its reserved field is not zero").into());
    }
    Ok(Arc::new(Callbacks {
        context: registrar.context,
        register: required("register_piece", registrar.register_piece)?,
        deregister: required("deregister_piece", registrar.deregister_piece)?,
        cacheable: !flag("uncacheable", registrar.uncacheable)?,
    }))
}

fn give_dma_buf(
    out_fd: Option<&mut MaybeUninit<c_int>>,
    out_offset: Option<&mut MaybeUninit<u64>>,
    export: impl FnOnce() -> Result<io::Result<(OwnedFd, u64)>>,
) -> gdrw_status {
    give(out_fd, || {
        let out_offset = required("out_offset", out_offset)?;
        let (fd, offset) = export()?.map_err(|cause| Error::Call {
            call: "exporting a dma-buf",
            cause,
            remedy: "register the piece's address instead",
        })?;
        out_offset.write(offset);
        Ok(fd.into_raw_fd())
    })
}

/// Exports the piece's pages for `ibv_reg_dmabuf_mr`: a descriptor, and the piece's offset in it.
/// Close the descriptor once it is registered.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_piece_dma_buf(
    piece: Option<&gdrw_nic_piece>,
    out_fd: Option<&mut MaybeUninit<c_int>>,
    out_offset: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give_dma_buf(out_fd, out_offset, || {
        Ok(required("piece", piece)?.piece.dma_buf())
    })
}

/// `gdrw_nic_piece_dma_buf` with CUDA's PCIe mapping flag, for a coherent platform whose NIC
/// reaches the GPU over PCIe.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_piece_dma_buf_over_pcie(
    piece: Option<&gdrw_nic_piece>,
    out_fd: Option<&mut MaybeUninit<c_int>>,
    out_offset: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give_dma_buf(out_fd, out_offset, || {
        Ok(required("piece", piece)?.piece.dma_buf_over_pcie())
    })
}

/// Gives the piece's registration 64-bit keys, in place of those in its `gdrw_registration`. Call
/// it at most once, from `register_piece`. A staging ring's keys have only 32 bits.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_piece_set_keys64(
    piece: Option<&gdrw_nic_piece>,
    lkey: u64,
    rkey: u64,
) -> gdrw_status {
    run(|| {
        let set = required("piece", piece)?.keys.set((lkey, rkey));
        Ok(set.map_err(|_| Error::invalid("piece", "its keys have been set already"))?)
    })
}

/// A range of a buffer that is open to one registrar. Offsets count from the range's start.
pub struct gdrw_nic_range(pub(super) NicRange);

/// Keeps a range registered. Keep it until all work that uses its address has completed, a peer's
/// included, or the queue pair has been stopped. CPU writes made before it was taken are visible to
/// the NIC; for later ones, call `gdrw_buffer_flush` before you post.
pub struct gdrw_nic_lease(pub(super) NicLease);

/// Opens a range to a NIC. Nothing is registered until it is leased, and nothing outside it ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_register(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    registrar: *const gdrw_registrar,
    registrar_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_range>>,
) -> gdrw_status {
    create(out, || {
        // SAFETY: the caller passes the struct's size.
        let registrar = unsafe { callbacks(registrar, registrar_size) }?;
        Ok(gdrw_nic_range(
            buffer_of(buffer)?.register(span(offset, len)?, registrar)?,
        ))
    })
}

/// Deregisters all of the range, once its iterators and leases have gone too.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_drop(range: Option<Box<gdrw_nic_range>>) {
    release(range);
}

/// Makes a NIC's completed writes visible to kernels. A completion alone does not. After
/// `gdrw_nic_piece_dma_buf_over_pcie`, it fails without gdrcopy 2.5 or later. In that case, have
/// the NIC read a byte of the range instead.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_flush(range: Option<&gdrw_nic_range>) -> gdrw_status {
    run(|| Ok(required("range", range)?.0.flush()?))
}

/// Keeps bytes registered as one piece. If other leases leave no room, it waits its turn for up to
/// `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_lease(
    range: Option<&gdrw_nic_range>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_nic_lease(
            required("range", range)?.0.lease(span(offset, len)?)?,
        ))
    })
}

/// `gdrw_nic_range_lease` that waits neither for other leases nor for BAR1.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_try_lease(
    range: Option<&gdrw_nic_range>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_nic_lease(
            required("range", range)?.0.try_lease(span(offset, len)?)?,
        ))
    })
}

/// Lets the range be deregistered.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_drop(lease: Option<Box<gdrw_nic_lease>>) {
    release(lease);
}

/// Where it starts in its `gdrw_nic_range`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_offset(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.offset()))
}

/// Its length in bytes, which is never zero.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_len(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.len()))
}

/// The address to use in `ibv_sge.addr`, or as a peer's remote address.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_address(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.address()))
}

/// The key for local work requests. One of more than 32 bits gives `GDRW_ERROR_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_lkey(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u32>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.try_lkey()?))
}

/// The key for a peer. It opens the lease's whole slot, but nothing outside the `gdrw_nic_range`.
/// One of more than 32 bits gives `GDRW_ERROR_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_rkey(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u32>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.try_rkey()?))
}

/// The whole key for local work requests.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_lkey64(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.lkey64()))
}

/// The whole key for a peer.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_rkey64(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    give(out, || Ok(required("lease", lease)?.0.rkey64()))
}

/// The `guard` that the registrar gave for the lease's slot, which other leases may share. It is
/// not deregistered while the lease lives.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_guard(
    lease: Option<&gdrw_nic_lease>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> gdrw_status {
    give(out, || {
        let handle = required("lease", lease)?.0.handle::<Guard>();
        let foreign = || Error::invalid("lease", "it is not from a `gdrw_registrar`");
        Ok(handle.ok_or_else(foreign)?.guard)
    })
}

/// An iterator over a range of any length, which registers the next pieces in the background. It
/// keeps its range alive. Use it from one thread at a time.
pub struct gdrw_nic_leases(NicLeases<'static>);

/// Starts an iterator. A range out of bounds is reported by the first `gdrw_nic_leases_next`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_leases(
    range: Option<&gdrw_nic_range>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_leases>>,
) -> gdrw_status {
    create(out, || {
        Ok(gdrw_nic_leases(
            required("range", range)?
                .0
                .leases(span(offset, len)?)
                .into_owned(),
        ))
    })
}

/// Leases the next piece, or gives `GDRW_OK` and null at the end. An error ends the iteration.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_leases_next(
    leases: Option<&mut gdrw_nic_leases>,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease>>,
) -> gdrw_status {
    create_some(out, || {
        Ok(required("leases", leases)?
            .0
            .next()
            .transpose()?
            .map(gdrw_nic_lease))
    })
}

/// Like `gdrw_nic_leases_next`, but gives `GDRW_ERROR_LEASED` or `GDRW_ERROR_BAR_FULL` at once
/// where that would wait. Those do not end the iteration: reap a completion, drop its lease, and
/// call again.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_leases_try_next(
    leases: Option<&mut gdrw_nic_leases>,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease>>,
) -> gdrw_status {
    create_some(out, || {
        Ok(required("leases", leases)?
            .0
            .try_next()
            .transpose()?
            .map(gdrw_nic_lease))
    })
}

/// Ends the iterator. The leases that it gave stay.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_leases_drop(leases: Option<Box<gdrw_nic_leases>>) {
    release(leases);
}

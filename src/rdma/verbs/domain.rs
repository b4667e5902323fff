//! A protection domain, and the memory regions in it.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use libloading::Library;
use rdma_mummy_sys::{
    ibv_access_flags, ibv_alloc_pd, ibv_dealloc_pd, ibv_dereg_mr, ibv_mr, ibv_pd,
    ibv_reg_dmabuf_mr, ibv_reg_mr_iova2,
};
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::{cm::CmId, failed, made};
use crate::{process::PerProcess, rdma::error::Result};

/// `mlx5dv_reg_dmabuf_mr`, which is `ibv_reg_dmabuf_mr` with one more word of flags.
type RegisterMlx5 =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr;
/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`.
const DATA_DIRECT: c_int = 1;

/// A dma-buf, an offset in it, and a length.
pub(super) type DmaBufRange<'a> = (&'a OwnedFd, u64, u64);

enum Owner {
    /// The domain is ours. librdmacm closes a removed device with its last identifier, so this
    /// keeps it open.
    Connection {
        _id: Arc<CmId>,
    },
    Caller {
        _domain: Arc<ProtectionDomain>,
    },
}

pub(super) struct Domain {
    raw: NonNull<ibv_pd>,
    owner: Owner,
}

// SAFETY: every call of libibverbs on a protection domain is thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// A new domain on the identifier's device.
    pub fn new(id: &Arc<CmId>) -> Result<Arc<Self>> {
        // SAFETY: the context is open while the identifier lives.
        let raw = made(unsafe { ibv_alloc_pd(id.context()?.as_ptr()) })
            .map_err(failed("ibv_alloc_pd"))?;
        Ok(Arc::new(Self {
            raw,
            owner: Owner::Connection { _id: id.clone() },
        }))
    }

    pub fn of_caller(domain: Arc<ProtectionDomain>) -> Arc<Self> {
        Arc::new(Self {
            // SAFETY: the pointer is kept beside its owner, and is not freed here.
            raw: unsafe { domain.pd() },
            owner: Owner::Caller { _domain: domain },
        })
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }

    fn region(self: &Arc<Self>, raw: *mut ibv_mr) -> io::Result<Region> {
        let raw = made(raw)?;
        // SAFETY: the region has just been made.
        let &ibv_mr { lkey, rkey, .. } = unsafe { raw.as_ref() };
        Ok(Region {
            raw,
            lkey,
            rkey,
            _domain: self.clone(),
        })
    }

    /// Registers memory by its pointer.
    ///
    /// # Safety
    ///
    /// The memory must be free for a NIC to change while the region lives.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: u64,
        len: u64,
        access: ibv_access_flags,
    ) -> io::Result<Region> {
        // SAFETY: the domain lives, and the caller vouches for the memory.
        let register = |access| unsafe {
            ibv_reg_mr_iova2(
                self.as_ptr(),
                address as *mut c_void,
                len as usize,
                address,
                access,
            )
        };
        let strict = access.0 & !ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
        match self.region(register(access.0)) {
            // rdma-core before version 28 does not know relaxed ordering.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) && strict != access.0 => {
                self.region(register(strict))
            }
            outcome => outcome,
        }
    }

    /// Registers a range of a dma-buf, which work requests will name by `address`.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        (file, offset, len): DmaBufRange,
        address: u64,
        access: ibv_access_flags,
    ) -> io::Result<Region> {
        // SAFETY: the domain lives, the descriptor is open, and the kernel keeps its own reference
        // to the pages.
        self.region(unsafe {
            ibv_reg_dmabuf_mr(
                self.as_ptr(),
                offset,
                len as usize,
                address,
                file.as_raw_fd(),
                access.0 as c_int,
            )
        })
    }

    /// `register_dma_buf` through an mlx5 NIC's data-direct port. It gives `None` if libmlx5 lacks
    /// that call.
    pub fn register_data_direct(
        self: &Arc<Self>,
        (file, offset, len): DmaBufRange,
        address: u64,
        access: ibv_access_flags,
    ) -> Option<io::Result<Region>> {
        static MLX5: PerProcess<OnceLock<Option<(RegisterMlx5, Library)>>> = PerProcess::new();
        // SAFETY: rdma-core's initialisers have no preconditions, the symbol has this type, and the
        // library is never unloaded.
        let load = || unsafe {
            let library = Library::new("libmlx5.so.1").ok()?;
            Some((
                *library.get::<RegisterMlx5>(b"mlx5dv_reg_dmabuf_mr").ok()?,
                library,
            ))
        };
        let (register, _) = MLX5.get().get_or_init(load).as_ref()?;
        let file = file.as_raw_fd();
        let access = access.0 as c_int;
        // SAFETY: as in `register_dma_buf`. The call refuses a domain of another maker's NIC.
        Some(self.region(unsafe {
            register(
                self.as_ptr(),
                offset,
                len as usize,
                address,
                file,
                access,
                DATA_DIRECT,
            )
        }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if let Owner::Connection { .. } = self.owner {
            // SAFETY: we own it, and whatever was made in it has kept it alive. It fails only on a
            // removed NIC.
            unsafe { ibv_dealloc_pd(self.as_ptr()) };
        }
    }
}

/// Registered memory, which is deregistered on drop.
pub(super) struct Region {
    raw: NonNull<ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    _domain: Arc<Domain>,
}

// SAFETY: libibverbs ties no region to a thread.
unsafe impl Send for Region {}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: we own it. This fails only on a removed NIC, whose regions the kernel has
        // released already.
        unsafe { ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

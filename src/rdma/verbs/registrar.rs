//! Registering slots in a protection domain.
#![allow(unsafe_code)]

use std::{
    fmt, io,
    os::fd::AsRawFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sideway::ibverbs::{
    AccessFlags,
    memory_region::{MemoryRegion, RegisterMemoryRegionError, RegisterMemoryRegionErrorKind},
    protection_domain::ProtectionDomain,
};

use crate::{
    Gpu,
    nic::{Piece, Registrar, Registration},
    process::{ProcessLocal, lock, report},
    rdma::{
        nic::{Nic, Path},
        ring::Ring,
    },
};

/// What a registration allows. Your own work requests may always read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing more, which is enough to send from.
    LocalRead,
    /// Your own work requests may write it. A peer can do nothing.
    LocalWrite,
    /// A peer may read it.
    RemoteRead,
    /// A peer, and your own work requests, may write it.
    RemoteWrite,
    /// A peer may read and write it, and your own work requests may write it.
    RemoteReadWrite,
}

impl Access {
    /// Never relaxed ordering: a message must not overtake the writes that it announces.
    fn flags(self) -> AccessFlags {
        match self {
            Self::LocalRead => AccessFlags::none(),
            Self::LocalWrite => AccessFlags::LocalWrite,
            Self::RemoteRead => AccessFlags::RemoteRead,
            Self::RemoteWrite => AccessFlags::LocalWrite | AccessFlags::RemoteWrite,
            Self::RemoteReadWrite => {
                AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead
            }
        }
    }
}

/// A [`Registrar`] on libibverbs. It tries one dma-buf for each slot, and then the slot's pointer,
/// which needs nvidia-peermem. Either way, work requests use the slot's own address.
pub struct Verbs {
    domain: ProcessLocal<Arc<ProtectionDomain>>,
    access: Access,
    /// The NIC's driver has said that it takes no dma-buf.
    lacks_dma_buf: AtomicBool,
    path: Mutex<Option<Path>>,
}

impl Verbs {
    /// Registers in `domain`, which must be that of your queue pairs.
    pub fn new(domain: Arc<ProtectionDomain>, access: Access) -> Self {
        Self {
            domain: ProcessLocal::new(domain),
            access,
            lacks_dma_buf: false.into(),
            path: Mutex::new(None),
        }
    }

    /// How the latest slot was registered: [`Path::DmaBuf`] or [`Path::Pointer`].
    pub fn path(&self) -> Option<Path> {
        self.domain.get().ok().and_then(|_| *lock(&self.path))
    }

    fn by_dma_buf(&self, piece: &Piece) -> io::Result<Arc<MemoryRegion>> {
        if self.lacks_dma_buf.load(Relaxed) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (domain, (file, offset)) = (self.domain.get()?, piece.dma_buf()?);
        let (len, flags) = (piece.len() as usize, self.access.flags());
        // SAFETY: the descriptor is open, and the kernel keeps its own reference to the pages.
        let region = unsafe { domain.reg_dmabuf_mr(offset, len, piece.address(), file.as_raw_fd(), flags) };
        region.map_err(system_error).inspect_err(|error| {
            if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT)) {
                self.lacks_dma_buf.store(true, Relaxed);
            }
        })
    }

    /// # Safety
    ///
    /// The memory must be free for a NIC to change while the region lives.
    unsafe fn by_pointer(&self, address: u64, len: u64) -> io::Result<Arc<MemoryRegion>> {
        let domain = self.domain.get()?;
        // SAFETY: the caller's promise.
        unsafe { domain.reg_mr(address as usize, len as usize, self.access.flags()) }.map_err(system_error)
    }
}

/// The window needs the error's number, to tell a lack of room from a fault.
fn system_error(error: RegisterMemoryRegionError) -> io::Error {
    match error.0 {
        RegisterMemoryRegionErrorKind::Ibverbs(error) => error,
        other => io::Error::other(other),
    }
}

impl Registrar for Verbs {
    fn register(&self, piece: &Piece) -> io::Result<Registration> {
        let (path, region) = match self.by_dma_buf(piece) {
            Ok(region) => (Path::DmaBuf, region),
            // SAFETY: a piece is device memory, to which no reference exists.
            Err(first) => match unsafe { self.by_pointer(piece.address(), piece.len()) } {
                Ok(region) => {
                    if self.path() != Some(Path::Pointer) {
                        report(
                            move || tracing::info!(error = %first, "fallback: no dma-buf, so slots are registered by pointer"),
                        );
                    }
                    (Path::Pointer, region)
                }
                // If dma-buf has worked before or has run out of room, its error names the real cause.
                Err(_) if self.path() == Some(Path::DmaBuf) || first.kind() == io::ErrorKind::OutOfMemory => {
                    return Err(first);
                }
                Err(second) => {
                    let pointer = second.to_string();
                    report(
                        move || tracing::info!(dma_buf = %first, %pointer, "the NIC took the slot neither way"),
                    );
                    return Err(second);
                }
            },
        };
        *lock(&self.path) = Some(path);
        Ok(Registration::new(piece.address(), region.lkey(), region.rkey(), region))
    }
}

impl Nic for Verbs {
    fn latest_path(&self) -> Option<Path> {
        self.path()
    }

    unsafe fn register_host(&self, address: u64, len: u64) -> io::Result<(u32, u32, Box<dyn Send>)> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.by_pointer(address, len) }?;
        Ok((region.lkey(), region.rkey(), Box::new(region)))
    }
}

impl Ring {
    /// A ring of at most `len` bytes: in GPU memory where the NIC can reach that, and else in
    /// page-locked host memory. In GPU memory it takes at most half of [`Gpu::max_lease_len`].
    /// Where room is short it is halved until it fits, so see its [`len`](Self::len).
    ///
    /// # Errors
    ///
    /// `len` is zero, or the NIC can register neither kind of memory.
    pub fn new(gpu: &Gpu, len: u64, verbs: Arc<Verbs>) -> crate::Result<Self> {
        Self::best_available(gpu, len, verbs)
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs").field("access", &self.access).field("path", &self.path()).finish()
    }
}

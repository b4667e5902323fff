//! Allocating device memory, and finding out what a pointer is.

use std::{
    io,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
    sync::Arc,
};

use super::{
    Attribute, Cuda,
    api::{Access, AllocationProperties, CudaError, Location, OUT_OF_MEMORY},
};
use crate::{
    device::{Memory, Segment},
    error::{Error, Result},
    process::{address_space_error, report},
    range,
    stats::size,
    unavailable::Unavailable,
};

const PINNED_ALLOCATION: u32 = 1;
const ON_DEVICE: u32 = 1;
const POSIX_FD: u32 = 1;
const READ_WRITE: u32 = 3;
pub(super) const HOST_MEMORY: u64 = 1;
const DEVICE_MEMORY: u64 = 2;

/// The `CUpointer_attribute` values that we use.
#[derive(Clone, Copy)]
pub(super) enum Pointer {
    MemoryType = 2,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    Ordinal = 9,
    IsRdmaCapable = 15,
}

/// Exportable memory from `cuMemCreate`. Unlike `cuMemFree`, freeing it waits for no kernel.
struct Allocation {
    cuda: Arc<Cuda>,
    len: u64,
    handle: Option<u64>,
    address: Option<u64>,
    mapped: bool,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (cuda, len) = (&self.cuda, self.len);
        if let Some(address) = self.address {
            // SAFETY: we own the mapping and the reservation, and undo them in that order.
            unsafe {
                if self.mapped {
                    cuda.tear_down(|api| api.cuMemUnmap(address, len));
                }
                cuda.tear_down(|api| api.cuMemAddressFree(address, len));
            }
        }
        if let Some(handle) = self.handle {
            // SAFETY: we own this reference to the memory.
            cuda.tear_down(|api| unsafe { api.cuMemRelease(handle) });
        }
    }
}

impl Cuda {
    pub(super) fn allocate(self: Arc<Self>, len: u64) -> Result<Memory> {
        if self.identity.attribute(Attribute::VirtualMemory) == 0 {
            let cause =
                io::Error::new(io::ErrorKind::Unsupported, "this GPU has no virtual memory management");
            return Err(Error::Call {
                call: "cuMemCreate",
                cause,
                remedy: "allocate with cudaMalloc and adopt that",
            });
        }
        if len > self.identity.memory {
            return Err(self.out_of_memory(len));
        }
        let location = Location { kind: ON_DEVICE, id: self.identity.handle };
        let supports = |attribute| self.identity.attribute(attribute) != 0;
        let properties = AllocationProperties {
            kind: PINNED_ALLOCATION,
            handle_types: if supports(Attribute::PosixHandles) { POSIX_FD } else { 0 },
            location,
            win32_metadata: 0,
            compression: 0,
            rdma_capable: supports(Attribute::RdmaWithVirtualMemory).into(),
            reserved: [0; 6],
        };
        let mut allocation =
            Allocation { cuda: self.clone(), len, handle: None, address: None, mapped: false };
        let (mut granule, mut handle, mut address) = (0, 0, 0);
        // SAFETY: each step uses what the one before made, and `allocation` undoes what was done.
        let made = self.call(|api| unsafe {
            api.cuMemGetAllocationGranularity(&mut granule, &properties, 0)?;
            allocation.len = len.next_multiple_of(granule.max(1));
            api.cuMemCreate(&mut handle, allocation.len, &properties, 0)?;
            allocation.handle = Some(handle);
            api.cuMemAddressReserve(&mut address, allocation.len, 0, 0, 0)?;
            allocation.address = Some(address);
            api.cuMemMap(address, allocation.len, 0, handle, 0)?;
            allocation.mapped = true;
            api.cuMemSetAccess(address, allocation.len, &Access { location, flags: READ_WRITE }, 1)
        });
        match made {
            Ok(()) => {
                let range = address..address + len;
                Ok(Memory { segments: self.segments(&range)?, range, owner: Some(Box::new(allocation)) })
            }
            Err(CudaError { code: OUT_OF_MEMORY, .. }) if allocation.handle.is_none() => {
                Err(self.out_of_memory(len))
            }
            Err(error @ CudaError { code: OUT_OF_MEMORY, .. }) => {
                Err(address_space_error(format!("reserve addresses for {}", size(len)))
                    .unwrap_or_else(|| error.into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn out_of_memory(&self, requested: u64) -> Error {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only stores the two figures.
        match self.call(|api| unsafe { api.cuMemGetInfo_v2(&mut free, &mut total) }) {
            Ok(()) => Error::OutOfMemory { requested, free, total, stats: Box::default() },
            Err(error) => error.into(),
        }
    }

    /// A pointer's attribute, or `None` if CUDA does not know the pointer. Needs no context.
    #[inline]
    pub(super) fn pointer(&self, attribute: Pointer, address: u64) -> Option<u64> {
        let mut value = 0;
        // SAFETY: each attribute that we ask for is an integer of at most eight bytes.
        unsafe { self.identity.api.cuPointerGetAttribute(&mut value, attribute as u32, address) }
            .ok()
            .map(|()| value)
    }

    /// The allocations under a range. Only virtual-memory segments can adjoin by design; ordinary
    /// allocations that happen to adjoin are not one range.
    pub(super) fn segments(&self, range: &Range<u64>) -> Result<Vec<Segment>> {
        let refuse =
            |reason: String| Error::NotDeviceMemory { address: range.start, len: range::len(range), reason };
        let mut segments: Vec<Segment> = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let ends = || refuse(format!("its allocation ends after {} bytes", at - range.start));
            let attribute = |which| self.pointer(which, at);
            if at > range.start && !(self.is_virtual(at - 1) && self.is_virtual(at)) {
                return Err(ends());
            }
            if attribute(Pointer::IsManaged).is_some_and(|managed| managed != 0) {
                return Err(refuse("it is managed memory, which migrates and cannot be pinned".into()));
            }
            match attribute(Pointer::MemoryType) {
                Some(DEVICE_MEMORY) => {}
                Some(HOST_MEMORY) => return Err(refuse("it is page-locked host memory".into())),
                _ if at > range.start => return Err(ends()),
                _ => {
                    return Err(refuse(
                        "CUDA does not know it, so it is a host pointer or has been freed".into(),
                    ));
                }
            }
            if let Some(other) =
                attribute(Pointer::Ordinal).filter(|&ordinal| ordinal != u64::from(self.identity.index))
            {
                return Err(refuse(format!("it belongs to GPU {other}, not GPU {}", self.identity.index)));
            }
            let (mut base, mut len) = (0, 0);
            // SAFETY: the call only stores the two figures.
            self.call(|api| unsafe { api.cuMemGetAddressRange_v2(&mut base, &mut len, at) })?;
            if !(base..base + len).contains(&at) {
                return Err(ends());
            }
            let id =
                attribute(Pointer::BufferId).ok_or_else(|| refuse("CUDA gives it no buffer ID".into()))?;
            segments.push(Segment {
                range: base..base + len,
                id,
                pinnable: attribute(Pointer::IsRdmaCapable) == Some(1),
            });
            at = base + len;
        }
        Ok(segments)
    }

    /// Makes CUDA's blocking copies to this allocation finish before they return, so that a NIC
    /// cannot read old bytes. Virtual-memory allocations refuse; they are ordered by streams.
    pub(super) fn sync_memops(&self, address: u64) {
        // SAFETY: the attribute takes a 32-bit flag.
        let set =
            self.call(|api| unsafe { api.cuPointerSetAttribute(&1, Pointer::SyncMemops as u32, address) });
        if let Err(error) = set {
            report(move || tracing::debug!(address, code = error.code, "SYNC_MEMOPS does not apply"));
        }
    }

    /// Runs `work` on the handle of the virtual-memory allocation at `address`.
    fn with_handle(
        &self,
        address: u64,
        work: impl FnOnce(u64) -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        let mut handle = 0;
        self.call(|api| {
            // SAFETY: the call only stores the handle.
            unsafe { api.cuMemRetainAllocationHandle(&mut handle, address) }?;
            let done = work(handle);
            // SAFETY: this is the reference just taken, and its use is over.
            self.teardown.record(unsafe { api.cuMemRelease(handle) }.map_err(Error::from));
            done
        })
    }

    fn is_virtual(&self, address: u64) -> bool {
        self.with_handle(address, |_| Ok(())).is_ok()
    }

    /// Returns a descriptor through which the kernel driver can find the allocation at `address`.
    pub(crate) fn export_allocation(&self, address: u64) -> Result<OwnedFd, Unavailable> {
        let (mut fd, mut is_virtual) = (-1, false);
        let exported = self.with_handle(address, |handle| {
            is_virtual = true;
            // SAFETY: the handle is live, and this handle type is a descriptor.
            unsafe { self.identity.api.cuMemExportToShareableHandle(&mut fd, handle, POSIX_FD, 0) }
        });
        match exported {
            // SAFETY: a successful export gave us a new descriptor.
            Ok(()) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
            Err(error) if is_virtual => Err(Unavailable::NotExportable(error.cause())),
            Err(_) => Err(Unavailable::NotVirtualMemory),
        }
    }
}

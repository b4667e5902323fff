//! Allocating device memory.

use std::{io, ops::Range, sync::Arc};

use super::{
    Attribute, Cuda,
    api::{Access, AllocationProperties, Location, OUT_OF_MEMORY, POSIX_FD},
};
use crate::{
    device::{Device, Memory, cuda::pointer},
    error::{Error, Result},
    process::{address_space_error, report},
    stats::size,
};

const PINNED_ALLOCATION: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

/// Memory from `cuMemAlloc`.
struct PlainAllocation {
    cuda: Arc<Cuda>,
    address: u64,
    id: Option<u64>,
}

impl Drop for PlainAllocation {
    fn drop(&mut self) {
        let Self { cuda, address, id } = self;
        // If the program has reset the context, the memory has gone, and the address may be its own
        // by now.
        if cuda.allocation_id(*address) == *id {
            // SAFETY: we own the allocation.
            cuda.tear_down(|api| unsafe { api.cuMemFree_v2(*address) });
        }
    }
}

/// Memory from `cuMemCreate`. Unlike `cuMemFree`, freeing it waits for no kernel.
struct Allocation {
    cuda: Arc<Cuda>,
    len: u64,
    handle: Option<u64>,
    address: Option<u64>,
    mapped: bool,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let cuda = &self.cuda;
        let len = self.len;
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

/// Allocates with `cuMemCreate`. Memory that is `exportable` can be had as a descriptor.
pub(crate) fn allocate(cuda: &Arc<Cuda>, len: u64, exportable: bool) -> Result<Memory> {
    if cuda.identity.attribute(Attribute::VirtualMemory) == 0 {
        let cause = io::Error::new(
            io::ErrorKind::Unsupported,
            "this GPU has no virtual memory management",
        );
        return Err(Error::Call {
            call: "cuMemCreate",
            cause,
            remedy: "allocate with cudaMalloc and adopt that",
        });
    }
    if len > cuda.identity.memory {
        return Err(out_of_memory(cuda, len));
    }
    let supports = |attribute| cuda.identity.attribute(attribute) != 0;
    let handle_types = if exportable && supports(Attribute::PosixHandles) {
        POSIX_FD
    } else {
        0
    };
    create(
        cuda,
        len,
        handle_types,
        supports(Attribute::RdmaWithVirtualMemory),
    )
}

fn create(cuda: &Arc<Cuda>, len: u64, handle_types: u32, rdma_capable: bool) -> Result<Memory> {
    let location = Location {
        kind: ON_DEVICE,
        id: cuda.identity.handle,
    };
    let properties = AllocationProperties {
        kind: PINNED_ALLOCATION,
        handle_types,
        location,
        rdma_capable: rdma_capable.into(),
        ..Default::default()
    };
    let mut allocation = Allocation {
        cuda: cuda.clone(),
        len,
        handle: None,
        address: None,
        mapped: false,
    };
    let mut granule = 0;
    let mut handle = 0;
    let mut address = 0;
    // SAFETY: each step uses what the one before made, and `allocation` undoes what was done.
    let made = cuda.call(|api| unsafe {
        api.cuMemGetAllocationGranularity(&mut granule, &properties, 0)?;
        allocation.len = len.next_multiple_of(granule.max(1));
        api.cuMemCreate(&mut handle, allocation.len, &properties, 0)?;
        allocation.handle = Some(handle);
        api.cuMemAddressReserve(&mut address, allocation.len, 0, 0, 0)?;
        allocation.address = Some(address);
        api.cuMemMap(address, allocation.len, 0, handle, 0)?;
        allocation.mapped = true;
        api.cuMemSetAccess(
            address,
            allocation.len,
            &Access {
                location,
                flags: READ_WRITE,
            },
            1,
        )
    });
    match made {
        Ok(()) => owned(cuda, address..address + len, allocation),
        // WSL2 says that it supports the RDMA flag, and then denies access to such memory.
        Err(error) if rdma_capable && allocation.mapped => {
            drop(allocation);
            let code = error.code;
            report(move || tracing::warn!(code, "fallback: allocating without the RDMA flag"));
            create(cuda, len, handle_types, false)
        }
        Err(error) if error.code == OUT_OF_MEMORY && allocation.handle.is_none() => {
            Err(out_of_memory(cuda, len))
        }
        Err(error) if error.code == OUT_OF_MEMORY => {
            let operation = format!("reserve addresses for {}", size(len));
            Err(address_space_error(operation).unwrap_or_else(|| error.into()))
        }
        Err(error) => Err(error.into()),
    }
}

fn out_of_memory(cuda: &Cuda, requested: u64) -> Error {
    let mut free = 0;
    let mut total = 0;
    // SAFETY: the call only stores the two figures.
    match cuda.call(|api| unsafe { api.cuMemGetInfo_v2(&mut free, &mut total) }) {
        Ok(()) => Error::OutOfMemory {
            requested,
            free,
            total,
            stats: Box::default(),
        },
        Err(error) => error.into(),
    }
}

/// Allocates with `cuMemAlloc`. Dropping the result waits for every kernel on the GPU.
pub(crate) fn allocate_plain(cuda: &Arc<Cuda>, len: u64) -> Result<Memory> {
    let mut address = 0;
    // SAFETY: the call only stores the address.
    match cuda.call(|api| unsafe { api.cuMemAlloc_v2(&mut address, len) }) {
        Ok(()) => {
            let allocation = PlainAllocation {
                cuda: cuda.clone(),
                address,
                id: cuda.allocation_id(address),
            };
            owned(cuda, address..address + len, allocation)
        }
        Err(error) if error.code == OUT_OF_MEMORY => Err(out_of_memory(cuda, len)),
        Err(error) => Err(error.into()),
    }
}

fn owned(cuda: &Cuda, range: Range<u64>, owner: impl Send + Sync + 'static) -> Result<Memory> {
    Ok(Memory {
        segments: pointer::segments(cuda, &range)?,
        range,
        owner: Some(Box::new(owner)),
        is_adopted: false,
    })
}

//! Memory made with CUDA's own calls, as another library would make it.
#![allow(unsafe_code)]

use std::{marker::PhantomData, mem, sync::Arc};

use anyhow::{Result, ensure};
use cudarc::driver::{
    CudaContext, CudaStream, DriverError, result,
    sys::{self, CUdevice_attribute as Attribute},
};
use derive_more::Deref;
use gdr_window::{Buffer, Error, Gpu, MIB};

use crate::{
    errors::{Skip, skip},
    verifier::address,
};

/// The unit in which `cuMemCreate` allocates.
const GRANULE: u64 = 2 * MIB;

/// A kind of device memory that programs have.
#[derive(Clone, Copy)]
pub enum Kind {
    Malloc,
    Pool,
    Exportable,
    Private,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Malloc, Self::Pool, Self::Exportable, Self::Private];

    pub fn name(self) -> &'static str {
        match self {
            Self::Malloc => "cudaMalloc",
            Self::Pool => "pool",
            Self::Exportable => "exportable cuMemCreate",
            Self::Private => "other cuMemCreate",
        }
    }

    /// Allocates at least `len` bytes of this kind.
    pub fn alloc(self, context: &Arc<CudaContext>, len: u64) -> Result<CudaMemory> {
        let granules = [len.div_ceil(GRANULE) as usize];
        let memory = match self {
            Self::Malloc => CudaMemory::malloc(context, len),
            Self::Pool => CudaMemory::pool(&context.new_stream()?, len),
            Self::Exportable => CudaMemory::virtual_memory(context, &granules, true),
            Self::Private => CudaMemory::virtual_memory(context, &granules, false),
        }?;
        if memory.len < len {
            skip("this GPU's granules are smaller than 2 MiB")
        } else {
            Ok(memory)
        }
    }
}

/// An allocation, whose cleanup steps run in reverse order when it is dropped.
pub struct CudaMemory {
    address: u64,
    pub len: u64,
    cleanup: Vec<Box<dyn FnOnce() -> Result<(), DriverError>>>,
}

/// A buffer that cannot outlive the memory under it.
#[derive(Deref)]
pub struct Adopted<'a>(#[deref] Buffer, PhantomData<&'a ()>);

impl<'a> Adopted<'a> {
    /// Adopts part of a buffer's memory, in any handle of its GPU. No lease or swap of the result
    /// may outlive it.
    pub fn part_of(gpu: &Gpu, buffer: &'a Buffer, offset: u64, len: u64) -> Result<Self> {
        let address = address(buffer, offset, len as usize)?;
        // SAFETY: the range is in the buffer, and the borrow keeps that from being freed.
        Ok(Self(unsafe { gpu.adopt_raw(address, len) }?, PhantomData))
    }
}

fn require(context: &CudaContext, attribute: Attribute, what: &str) -> Result<()> {
    ensure!(
        context.attribute(attribute)? != 0,
        Skip(format!("this GPU has no {what}"))
    );
    Ok(())
}

/// Pool and managed memory take far more addresses than they use, so they fail under `ulimit -v`.
fn or_skip(what: &str, made: Result<u64, DriverError>) -> Result<u64> {
    match made {
        Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => skip(format!(
            "CUDA gives no {what}, as happens under `ulimit -v`"
        )),
        made => Ok(made?),
    }
}

impl CudaMemory {
    fn new(
        address: u64,
        len: u64,
        free: impl FnOnce() -> Result<(), DriverError> + 'static,
    ) -> Self {
        Self {
            address,
            len,
            cleanup: vec![Box::new(free)],
        }
    }

    pub fn malloc(context: &CudaContext, len: u64) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is freed once, by the drop.
        unsafe {
            let address = result::malloc_sync(len as usize)?;
            Ok(Self::new(address, len, move || result::free_sync(address)))
        }
    }

    pub fn pool(stream: &Arc<CudaStream>, len: u64) -> Result<Self> {
        require(
            stream.context(),
            Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            "memory pools",
        )?;
        let stream = stream.clone();
        // SAFETY: the stream lives until the drop, which frees the memory once.
        unsafe {
            let address = or_skip(
                "pool memory",
                result::malloc_async(stream.cu_stream(), len as usize),
            )?;
            stream.synchronize()?;
            Ok(Self::new(address, len, move || {
                result::free_async(address, stream.cu_stream())
            }))
        }
    }

    pub fn managed(context: &CudaContext, len: u64) -> Result<Self> {
        require(
            context,
            Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
            "managed memory",
        )?;
        // SAFETY: the memory is freed once, by the drop.
        unsafe {
            let made =
                result::malloc_managed(len as usize, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL);
            let address = or_skip("managed memory", made)?;
            Ok(Self::new(address, len, move || result::free_sync(address)))
        }
    }

    /// Allocations side by side in one reservation, each of `granules[n]` granules. `exportable`
    /// ones have a descriptor handle and the RDMA flag, and the others have neither.
    pub fn virtual_memory(
        context: &CudaContext,
        granules: &[usize],
        exportable: bool,
    ) -> Result<Self> {
        require(
            context,
            Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            "cuMemCreate",
        )?;
        let rdma = context
            .attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        // SAFETY: all zeroes are valid properties. A location is a kind (1 is a device) and a
        // number in every CUDA version, though the field's name differs. Each call uses what an
        // earlier one made, and each cleanup runs once, in reverse order.
        unsafe {
            let location = mem::transmute::<[i32; 2], sys::CUmemLocation>([1, context.cu_device()]);
            let mut properties: sys::CUmemAllocationProp = mem::zeroed();
            properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = location;
            if exportable {
                properties.requestedHandleTypes =
                    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
                properties.allocFlags.gpuDirectRDMACapable = rdma as u8;
            }
            let mut granule = 0;
            let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            sys::cuMemGetAllocationGranularity(&mut granule, &properties, least).result()?;
            let len = granule * granules.iter().sum::<usize>();
            let mut address = 0;
            sys::cuMemAddressReserve(&mut address, len, 0, 0, 0).result()?;
            let mut whole = Self::new(address, len as u64, move || {
                sys::cuMemAddressFree(address, len).result()
            });

            let mut at = address;
            for len in granules.iter().map(|count| count * granule) {
                let mut handle = 0;
                sys::cuMemCreate(&mut handle, len, &properties, 0).result()?;
                whole
                    .cleanup
                    .push(Box::new(move || sys::cuMemRelease(handle).result()));
                sys::cuMemMap(at, len, 0, handle, 0).result()?;
                whole
                    .cleanup
                    .push(Box::new(move || sys::cuMemUnmap(at, len).result()));
                at += len as u64;
            }
            let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            sys::cuMemSetAccess(address, len, &sys::CUmemAccessDesc { location, flags }, 1)
                .result()?;
            Ok(whole)
        }
    }

    /// Adopts all of it. No lease or swap of the buffer may outlive the result.
    pub fn adopt(&self, gpu: &Gpu) -> Result<Adopted<'_>, Error> {
        // SAFETY: the memory is ours, and the borrow keeps it from being freed.
        Ok(Adopted(
            unsafe { gpu.adopt_raw(self.address, self.len) }?,
            PhantomData,
        ))
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // A context that is broken enough to fail here fails the checks that follow.
        self.cleanup.drain(..).rev().for_each(|step| _ = step());
    }
}

/// Queues a fill of a buffer's range on a stream, past the library. The buffer must outlive it.
pub fn queue_fill(
    stream: &CudaStream,
    buffer: &Buffer,
    offset: u64,
    len: usize,
    byte: u8,
) -> Result<()> {
    let address = address(buffer, offset, len)?;
    // SAFETY: the range is in the buffer, and the stream is live.
    Ok(unsafe { result::memset_d8_async(address, byte, len, stream.cu_stream()) }?)
}

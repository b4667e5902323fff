//! Allocation hooks for PyTorch.
//!
//! They open no window, so they set no budget, and work before or after `gdrw_gpu_open`.
#![allow(
    unused_variables,
    reason = "PyTorch fixes the parameters, and the header shows their names"
)]

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr,
    sync::{Arc, Mutex, Weak},
};

use super::status::{Failure, Result, run};
use crate::{
    device::{
        Device, Memory,
        cuda::{Cuda, Identity},
    },
    process::{PerProcess, lock},
};

struct Block {
    memory: Memory,
    cuda: Arc<Cuda>,
}

#[derive(Default)]
struct Allocator {
    /// What the hooks have allocated, by device address.
    blocks: BTreeMap<u64, Block>,
    /// The GPUs that those blocks keep open, by CUDA number.
    gpus: BTreeMap<u32, Weak<Cuda>>,
}

static ALLOCATOR: PerProcess<Mutex<Allocator>> = PerProcess::new();

fn allocate(len: u64, device: c_int) -> Result<u64> {
    let index = u32::try_from(device)
        .map_err(|_| Failure::invalid("device", format!("{device} is negative")))?;
    let open = lock(ALLOCATOR.get())
        .gpus
        .get(&index)
        .and_then(Weak::upgrade);
    let cuda = open.map_or_else(|| Cuda::open(Identity::of(index)?), Ok)?;
    let block = Block {
        memory: cuda.clone().alloc(len)?,
        cuda,
    };
    let (address, mut allocator) = (block.memory.range.start, lock(ALLOCATOR.get()));
    allocator.gpus.insert(index, Arc::downgrade(&block.cuda));
    allocator.blocks.insert(address, block);
    Ok(address)
}

/// The allocation hook of a `torch.cuda.memory.CUDAPluggableAllocator`. It gives memory that every
/// back end can map, and needs no open handle. Returns null on failure, or if `size` is zero.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_torch_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    let mut address = 0;
    if size > 0 {
        run(|| allocate(size as u64, device).map(|allocated| address = allocated));
    }
    ptr::without_provenance_mut(address as usize)
}

/// The matching free hook. It first waits for `stream`, since PyTorch frees blocks that queued
/// kernels still use. Null does nothing, and an unknown pointer only sets the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_torch_free(
    pointer: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    if pointer.is_null() {
        return;
    }
    run(|| {
        let unknown = || {
            Failure::invalid(
                "pointer",
                format!("{pointer:p} is not from gdrw_torch_alloc in this process"),
            )
        };
        let block = lock(ALLOCATOR.get())
            .blocks
            .remove(&(pointer.addr() as u64))
            .ok_or_else(unknown)?;
        // SAFETY: the caller's stream lives during the call.
        Ok(unsafe { block.cuda.wait_stream(stream.expose_provenance()) }?)
    });
}

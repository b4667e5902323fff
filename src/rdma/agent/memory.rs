//! Memory that a program names by its address alone.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    ptr::{self, NonNull},
    sync::Mutex,
};

use super::{
    error::{Error, Result},
    mappings::{self, Rights},
};
use crate::{
    Gpu,
    device::{cuda, scatter::Loading},
    process::{PerProcess, lock},
    rdma::{Array, HostArray},
};

/// Memory that an [`Agent`](super::Agent) can register. It pins nothing.
#[derive(Debug)]
pub struct Memory {
    pub(super) array: Array,
    pub(super) is_writable: bool,
}

impl<A: Into<Array>> From<A> for Memory {
    fn from(array: A) -> Self {
        Self {
            array: array.into(),
            is_writable: true,
        }
    }
}

impl Memory {
    /// Memory of whichever GPU has this address. Programs do not agree on how NIXL numbers GPUs.
    ///
    /// # Errors
    ///
    /// That GPU cannot be opened, or as for [`Gpu::adopt_raw`].
    ///
    /// # Safety
    ///
    /// As for `Gpu::adopt_raw`.
    pub unsafe fn on_gpu(address: u64, len: u64) -> Result<Self> {
        if len == 0 {
            return Ok((&HostArray::from(Vec::new())).into());
        }
        let gpu = open(cuda::device_of(address)?)?;
        // SAFETY: the caller answers for the memory.
        Ok((&unsafe { gpu.adopt_raw(address, len) }?).into())
    }

    /// Host memory. Where the process may only read some of it, so may its peers.
    ///
    /// # Errors
    ///
    /// The process cannot read all of it.
    ///
    /// # Safety
    ///
    /// As for [`HostArray::from_raw`], until it has been deregistered.
    pub unsafe fn on_host(address: u64, len: u64) -> Result<Self> {
        let rights = mappings::rights(address, len)?;
        if rights == Rights::None {
            let reason = format!(
                "this process cannot read the {len} bytes at {address:#x}; check both figures, and register a GPU's memory as VRAM"
            );
            return Err(Error::invalid("host memory", reason));
        }
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
        let bytes =
            NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), len as usize);
        Ok(Self {
            // SAFETY: the caller answers for the memory. Only writable memory is a destination.
            array: (&unsafe { HostArray::from_raw(bytes, ()) }).into(),
            is_writable: rights == Rights::ReadWrite,
        })
    }

    /// Returns the address by which descriptors name its first byte.
    pub fn address(&self) -> u64 {
        self.array.location().1
    }

    /// Returns a name that is the same each time that this memory is registered, since NIXL refuses
    /// metadata that gives a known range another. Memory that CUDA has freed and allocated again at
    /// the same address has a new one, so a peer's old metadata does not reach it.
    pub(super) fn name(&self) -> String {
        let (space, address) = self.array.location();
        let mut hasher = DefaultHasher::new();
        (space, self.is_writable).hash(&mut hasher);
        for segment in self
            .array
            .buffer()
            .iter()
            .flat_map(|buffer| &buffer.state.memory.segments)
        {
            segment.id.hash(&mut hasher);
        }
        format!("{address:#x}+{:#x}/{:x}", self.array.len(), hasher.finish())
    }
}

/// Returns a GPU that stays open until the process exits, since closing it waits for every kernel.
fn open(index: u32) -> Result<Gpu> {
    static OPEN: PerProcess<Mutex<BTreeMap<u32, Gpu>>> = PerProcess::new();
    if let Some(gpu) = lock(OPEN.get()).get(&index) {
        return Ok(gpu.clone());
    }
    let gpu = Gpu::builder().device(index).open()?;
    // A server registers its cache before it captures graphs, after which this is too late.
    if let Some(kernel) = gpu.handle.engine().kernel {
        kernel.try_load(Loading::IfIdle);
    }
    Ok(lock(OPEN.get()).entry(index).or_insert(gpu).clone())
}

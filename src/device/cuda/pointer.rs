//! Finding out what is behind a device pointer.

use std::ops::Range;

use super::{
    Cuda,
    api::{AllocationProperties, Api, POSIX_FD, Pointer},
};
use crate::{
    device::Segment,
    error::{Error, Result},
    process::report,
    range,
};

const HOST_MEMORY: u64 = 1;
const DEVICE_MEMORY: u64 = 2;
const MAY_READ: u64 = 1;
const MAY_WRITE: u64 = 2;
const UNKNOWN: &str = "CUDA does not know it, so it is a host pointer or has been freed";

/// The device addresses that one of the kernel driver's memory objects backs. Small allocations
/// share a block, and one from a stream-ordered pool may span many.
#[derive(Clone, PartialEq)]
pub(crate) struct Block {
    pub range: Range<u64>,
    pub id: u64,
    /// The whole allocation through which we came to it.
    pub allocation: Range<u64>,
    /// Whether it is from `cuMemCreate`, with a handle that can be exported as a descriptor.
    pub is_exportable: bool,
    /// Whether it is from `cuMemAlloc`, for which CUDA gives IPC handles.
    pub has_ipc_handle: bool,
    /// Whether it is from a stream-ordered pool.
    pub is_pooled: bool,
}

impl Block {
    /// The first address that is both in the block and in its allocation.
    pub fn address(&self) -> u64 {
        self.range.start.max(self.allocation.start)
    }
}

/// The unit in which gdrcopy pins, and in which retained ranges may reach past their allocations.
pub(crate) const PIN_UNIT: u64 = 64 << 10;
/// CUDA aligns every allocation to at least this.
const ALIGNMENT: usize = 256;

/// Returns an allocated address in the pin unit that holds `address`: that address itself if it is
/// allocated, or else the last one that is.
fn allocated_near(api: &Api, address: u64) -> Option<u64> {
    let unit = range::floor(address, PIN_UNIT);
    let others = (0..PIN_UNIT as usize)
        .step_by(ALIGNMENT)
        .rev()
        .map(|offset| unit + offset as u64);
    [address]
        .into_iter()
        .chain(others)
        .find(|&at| api.pointer(Pointer::BufferId, at).is_some())
}

/// Returns the number of the GPU that has memory in the pin unit around `address`. This does not
/// initialise CUDA.
pub(crate) fn device_of(address: u64) -> Result<u32> {
    let api = Api::load()?;
    let ordinal = allocated_near(api, address).and_then(|at| api.pointer(Pointer::Ordinal, at));
    let unknown = || Error::NotDeviceMemory {
        address,
        len: 1,
        reason: UNKNOWN.into(),
    };
    ordinal.map(|ordinal| ordinal as u32).ok_or_else(unknown)
}

/// Returns allocations whose blocks together hold a range. Its first and last pin units must each
/// have an allocation, and the rest of it may be other allocations or gaps in those blocks.
pub(super) fn segments_around(cuda: &Cuda, range: &Range<u64>) -> Result<Vec<Segment>> {
    let refuse = |reason: String| Error::NotDeviceMemory {
        address: range.start,
        len: range::len(range),
        reason,
    };
    let ends = |at: u64| match at - range.start {
        0 => refuse(UNKNOWN.into()),
        len => refuse(format!("the device memory there ends within {len} bytes")),
    };
    let api = cuda.identity.api;
    let mut at = range.start;
    let mut segments = Vec::new();
    while at < range.end {
        let found = allocated_near(api, at).ok_or_else(|| ends(at))?;
        let segment = self::segments(cuda, &(found..found + 1))?.remove(0);
        let last = segment.range.end.min(range.end.next_multiple_of(PIN_UNIT)) - 1;
        at = block_at(cuda, &segment.range, last)
            .ok_or_else(|| ends(at))?
            .range
            .end;
        segments.push(segment);
    }
    allocated_near(api, range.end - 1)
        .map(|_| segments)
        .ok_or_else(|| ends(range.end - 1))
}

/// The allocations under a range. Only virtual-memory segments can adjoin by design; ordinary
/// allocations that happen to adjoin are not one range.
pub(super) fn segments(cuda: &Cuda, range: &Range<u64>) -> Result<Vec<Segment>> {
    let refuse = |reason: String| Error::NotDeviceMemory {
        address: range.start,
        len: range::len(range),
        reason,
    };
    let mut segments: Vec<Segment> = Vec::new();
    let mut at = range.start;
    while at < range.end {
        let ends = || {
            refuse(format!(
                "its allocation ends after {} bytes",
                at - range.start
            ))
        };
        let attribute = |which| cuda.pointer(which, at);
        if at > range.start && !(is_virtual(cuda, at - 1) && is_virtual(cuda, at)) {
            return Err(ends());
        }
        if attribute(Pointer::IsManaged).is_some_and(|managed| managed != 0) {
            return Err(refuse(
                "it is managed memory, which migrates and cannot be pinned".into(),
            ));
        }
        match attribute(Pointer::MemoryType) {
            Some(DEVICE_MEMORY) => {}
            Some(HOST_MEMORY) => return Err(refuse("it is page-locked host memory".into())),
            _ if at > range.start => return Err(ends()),
            _ => return Err(refuse(UNKNOWN.into())),
        }
        if let Some(other) =
            attribute(Pointer::Ordinal).filter(|&ordinal| ordinal != u64::from(cuda.identity.index))
        {
            return Err(refuse(format!(
                "it belongs to GPU {other}, not GPU {}",
                cuda.identity.index
            )));
        }
        let mut base = 0;
        let mut len = 0;
        // SAFETY: the call only stores the two figures.
        cuda.call(|api| unsafe { api.cuMemGetAddressRange_v2(&mut base, &mut len, at) })?;
        if !(base..base + len).contains(&at) {
            return Err(ends());
        }
        let id = attribute(Pointer::BufferId)
            .ok_or_else(|| refuse("CUDA gives it no buffer ID".into()))?;
        segments.push(Segment {
            range: base..base + len,
            id,
            pinnable: attribute(Pointer::IsRdmaCapable) == Some(1),
        });
        at = base + len;
    }
    Ok(segments)
}

/// Returns how many of `len` bytes of host memory lie in the page-locked allocation at their start,
/// if there is one.
pub(super) fn page_locked_len(cuda: &Cuda, start: u64, len: u64) -> Option<u64> {
    if cuda.pointer(Pointer::MemoryType, start)? != HOST_MEMORY {
        return None;
    }
    let id = cuda.pointer(Pointer::BufferId, start);
    let holds = |len: u64| cuda.pointer(Pointer::BufferId, start + len.saturating_sub(1)) == id;
    if holds(len) {
        return Some(len);
    }
    // CUDA gives the extent of registered memory only in device addresses, which may differ from
    // the host's.
    let mut inside = 1;
    let mut outside = len;
    while outside - inside > 1 {
        let middle = inside.midpoint(outside);
        if holds(middle) {
            inside = middle
        } else {
            outside = middle
        }
    }
    Some(inside)
}

/// Makes CUDA's blocking copies to this allocation finish before they return, so that a NIC
/// cannot read old bytes. Virtual-memory allocations refuse; they are ordered by streams.
pub(super) fn sync_memops(cuda: &Cuda, address: u64) {
    // SAFETY: the attribute takes a 32-bit flag.
    let set = cuda
        .call(|api| unsafe { api.cuPointerSetAttribute(&1, Pointer::SyncMemops as u32, address) });
    if let Err(error) = set {
        report(move || tracing::debug!(address, code = error.code, "SYNC_MEMOPS does not apply"));
    }
}

pub(crate) fn belongs_to_a_context(cuda: &Cuda, address: u64) -> bool {
    cuda.pointer(Pointer::Context, address)
        .is_some_and(|context| context != 0)
}

/// Whether the memory is of our context or of none, and our GPU has the access that a copy needs.
pub(super) fn admits_kernel(cuda: &Cuda, address: u64, is_read: bool) -> bool {
    let mut access = None;
    // The flags are those of the current context's GPU.
    _ = cuda.call(|api| {
        access = api.pointer(Pointer::AccessFlags, address);
        Ok(())
    });
    let needed = if is_read { MAY_READ } else { MAY_WRITE };
    let is_ours = |context| context == 0 || context == cuda.context as u64;
    access.is_some_and(|access| access & needed != 0)
        && cuda.pointer(Pointer::Context, address).is_none_or(is_ours)
}

/// Whether the memory at an address is from `cuMemCreate`.
pub(crate) fn is_virtual(cuda: &Cuda, address: u64) -> bool {
    cuda.with_handle(address, |_| Ok(())).is_ok()
}

/// Whether the memory at an address is from `cuMemCreate`, and may be compressed.
pub(crate) fn is_compressible(cuda: &Cuda, address: u64) -> bool {
    let mut properties = AllocationProperties::default();
    // SAFETY: the handle is live, and the call only stores the properties.
    let read = |handle| unsafe {
        cuda.identity
            .api
            .cuMemGetAllocationPropertiesFromHandle(&mut properties, handle)
    };
    cuda.with_handle(address, read).is_ok() && properties.compression != 0
}

/// The block at an address in `allocation`, or `None` if CUDA does not tell.
pub(crate) fn block_at(cuda: &Cuda, allocation: &Range<u64>, address: u64) -> Option<Block> {
    let attribute = |which| cuda.pointer(which, address);
    let is_set = |which, bits: u64| attribute(which).is_some_and(|value| value & bits != 0);
    let is_pooled = is_set(Pointer::Pool, u64::MAX);
    let is_exportable = is_set(Pointer::HandleTypes, POSIX_FD.into()) && !is_pooled;
    // An exportable allocation is a whole object, so it needs none of the newer attributes.
    let (range, id) = if is_exportable {
        (allocation.clone(), attribute(Pointer::BufferId)?)
    } else {
        let start = attribute(Pointer::BlockStart)?;
        (
            start..start.checked_add(attribute(Pointer::BlockSize)?)?,
            attribute(Pointer::BlockId)?,
        )
    };
    let has_ipc_handle = is_set(Pointer::HasIpcHandle, 1);
    let block = Block {
        range,
        id,
        allocation: allocation.clone(),
        is_exportable,
        has_ipc_handle,
        is_pooled,
    };
    block.range.contains(&address).then_some(block)
}

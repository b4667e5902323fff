//! Our own references to libcuda's memory objects, and BAR1 space for them.

use std::{
    fs::File,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    DEVICE, Rm, RmCause, RmError, SUBDEVICE,
    abi::{self, ControlParameters},
    escape,
};
use crate::{range, unavailable::Unavailable};

/// The first branch with today's layout of [`abi::ExportInfo`].
const NEW_EXPORT_INFO: u32 = 545;

/// How RM names a memory object in libcuda's client. libcuda reuses the handles of freed memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Handles {
    pub client: u32,
    pub object: u32,
}

/// What RM says about a memory object.
pub(crate) struct Surface {
    pub size: u64,
    pub is_video_memory: bool,
    pub is_compressed: bool,
}

/// Our reference to one memory object. It keeps the memory from being returned, even once CUDA has
/// freed it.
pub(crate) struct MemoryObject {
    rm: Arc<Rm>,
    parent: u32,
    handle: u32,
}

impl MemoryObject {
    /// Makes a new object by `create`, which gets a parent and a handle. The parent must be of the
    /// same kind as the original's, which only a refusal tells.
    fn new(
        rm: &Arc<Rm>,
        create: impl Fn(u32, u32) -> Result<(), RmError>,
    ) -> Result<Self, RmError> {
        let handle = rm.next_handle.fetch_add(1, Relaxed);
        let under = |parent| {
            create(parent, handle).map(|()| Self {
                rm: rm.clone(),
                parent,
                handle,
            })
        };
        match under(DEVICE) {
            Err(RmError {
                cause: RmCause::Status(abi::INVALID_PARENT),
                ..
            }) => under(SUBDEVICE),
            first => first,
        }
    }

    /// Takes a reference to the memory that CUDA exported as `fd`.
    pub fn import(rm: &Arc<Rm>, fd: &OwnedFd) -> Result<Self, Unavailable> {
        let fd = fd.as_raw_fd();
        // SAFETY: there is no pointer.
        let objects = unsafe {
            if rm.branch < NEW_EXPORT_INFO {
                rm.control(
                    rm.client,
                    abi::OldExportInfo {
                        fd,
                        ..abi::OldExportInfo::zeroed()
                    },
                )?
                .objects
            } else {
                rm.control(
                    rm.client,
                    abi::ExportInfo {
                        fd,
                        ..abi::ExportInfo::zeroed()
                    },
                )?
                .objects
            }
        };
        if objects != 1 {
            return Err(Unavailable::Doubt(
                "CUDA exported the allocation in several pieces".into(),
            ));
        }
        Ok(Self::new(rm, |parent, handle| {
            let mut request = abi::Import {
                fd,
                parent,
                count: 1,
                ..abi::Import::zeroed()
            };
            request.handles[0] = handle;
            // SAFETY: there is no pointer.
            unsafe { rm.control(rm.client, request) }.map(drop)
        })?)
    }

    /// Takes a reference to an object of another client in this process.
    pub fn duplicate(rm: &Arc<Rm>, source: Handles) -> Result<Self, RmError> {
        Self::new(rm, |parent, object| {
            let request = abi::Duplicate {
                client: rm.client,
                parent,
                object,
                source_client: source.client,
                source_object: source.object,
                ..Default::default()
            };
            // SAFETY: there is no pointer.
            unsafe { escape(&rm.control, "RM_DUP_OBJECT", request, |reply| reply.status) }.map(drop)
        })
    }

    pub fn surface(&self) -> Result<Surface, RmError> {
        let mut entries = [
            abi::SURFACE_ATTRIBUTES,
            abi::SURFACE_SIZE_IN_4_KIB,
            abi::SURFACE_ADDRESS_SPACE,
        ]
        .map(|index| abi::InfoEntry { index, value: 0 });
        let query = abi::SurfaceInfo {
            count: entries.len() as u32,
            entries: entries.as_mut_ptr().expose_provenance() as u64,
            ..abi::SurfaceInfo::zeroed()
        };
        // SAFETY: RM reads and writes `count` entries there.
        unsafe { self.rm.control(self.handle, query) }?;
        let [attributes, size, space] = entries.map(|entry| entry.value);
        Ok(Surface {
            size: u64::from(size) << 12,
            is_video_memory: space == abi::VIDEO_MEMORY,
            is_compressed: attributes & abi::COMPRESSED != 0,
        })
    }

    /// Takes BAR1 space for `offsets`, after which `node` can be mapped at file offset 0.
    pub fn pin(
        self: &Arc<Self>,
        offsets: &Range<u64>,
        node: &File,
        read_only: bool,
    ) -> Result<Bar1Mapping, RmError> {
        let request = abi::Map {
            client: self.rm.client,
            device: SUBDEVICE,
            memory: self.handle,
            offset: offsets.start,
            len: range::len(offsets),
            flags: read_only.into(),
            fd: node.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: there is no pointer.
        let reply = unsafe {
            escape(&self.rm.control, "RM_MAP_MEMORY", request, |reply| {
                reply.status
            })
        }?;
        Ok(Bar1Mapping {
            memory: self.clone(),
            token: reply.token,
        })
    }
}

impl Drop for MemoryObject {
    fn drop(&mut self) {
        self.rm.free(self.parent, self.handle);
    }
}

/// BAR1 space. RM does not remove CPU page table entries, so any CPU mapping must go first: one
/// left behind would reach whatever is put there next.
pub(crate) struct Bar1Mapping {
    memory: Arc<MemoryObject>,
    token: u64,
}

impl Drop for Bar1Mapping {
    fn drop(&mut self) {
        let MemoryObject { rm, handle, .. } = &*self.memory;
        let request = abi::Unmap {
            client: rm.client,
            device: SUBDEVICE,
            memory: *handle,
            token: self.token,
            ..Default::default()
        };
        // SAFETY: there is no pointer.
        let unmapped = unsafe {
            escape(&rm.control, "RM_UNMAP_MEMORY", request, |reply| {
                reply.status
            })
        };
        rm.teardown.record(unmapped);
    }
}

//! Finds `cuMemAlloc` memory through the driver's handles in its IPC handle.
//!
//! Asking for the handle makes libcuda share the block with every process, so the user must opt in.

use std::{process, time::Duration};

use super::{AllowedLookups, Driver, KnownClient, Lookup, SCRATCH, doubt};
use crate::{
    backend::AttachError,
    device::{
        Memory,
        cuda::{self, Block, export, memory},
        rm::{Handles, MemoryObject},
    },
    error::Result,
    range,
    unavailable::Unavailable,
};

/// Returns the object that the IPC handle of a block's allocation names.
pub(super) fn parse(handle: &cuda::IpcHandle, block: &Block) -> Result<Handles, AttachError> {
    let is_known_layout = handle.process == process::id()
        && handle.len == range::len(&block.allocation)
        && block.allocation.start.checked_sub(block.range.start) == Some(handle.offset.into())
        && handle.block_id == block.id as u32;
    if !is_known_layout {
        return doubt("this driver gives it an unknown layout");
    }
    Ok(Handles {
        client: handle.client,
        object: handle.object,
    })
}

#[derive(Default)]
pub(super) struct IpcHandle(KnownClient);

impl Lookup for IpcHandle {
    fn name(&self) -> &'static str {
        "the IPC handle"
    }

    fn serves(&self, block: &Block) -> bool {
        block.has_ipc_handle
    }

    fn time(&self, blocks: u32) -> Duration {
        Duration::from_micros(500) * blocks
    }

    fn check_usable(&self, _: &Driver, allowed: AllowedLookups) -> Result<(), AttachError> {
        allowed
            .ipc
            .then_some(())
            .ok_or(Unavailable::IpcNotAllowed.into())
    }

    fn scratch(&self, driver: &Driver) -> Option<Result<Memory>> {
        Some(memory::allocate_plain(&driver.cuda, SCRATCH))
    }

    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError> {
        let find = |block: &&Block| {
            let handle =
                export::ipc_handle(&driver.cuda, block.address()).map_err(Unavailable::declined)?;
            self.0.duplicate(driver, parse(&handle, block)?)
        };
        blocks.iter().map(find).collect()
    }
}

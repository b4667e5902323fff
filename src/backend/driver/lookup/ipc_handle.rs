//! Finds `cuMemAlloc` memory through the driver's handles in its IPC handle.
//!
//! Asking for the handle makes libcuda mark the block as shared, as it does for any user of CUDA IPC.

use std::{process, time::Duration};

use super::{AllowedLookups, Driver, KnownClient, Lookup, doubt};
use crate::{
    backend::AttachError,
    device::{
        Memory,
        cuda::Block,
        rm::{Handles, MemoryObject},
    },
    error::Result,
    range,
    unavailable::Unavailable,
};

/// Small enough to share a block with other allocations.
const SCRATCH: u64 = 8 << 10;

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
        allowed.ipc.then_some(()).ok_or(Unavailable::TurnedOff("GDR_WINDOW_IPC").into())
    }

    fn scratch(&self, driver: &Driver) -> Option<Result<Memory>> {
        Some(driver.cuda.allocate_plain(SCRATCH))
    }

    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError> {
        let find = |block: &&Block| {
            let handle = driver.cuda.ipc_handle(block.address()).map_err(Unavailable::declined)?;
            let is_known_layout = handle.process == process::id()
                && handle.len == range::len(&block.allocation)
                && block.allocation.start.checked_sub(block.range.start) == Some(handle.offset.into())
                && handle.block_id == block.id as u32;
            if !is_known_layout {
                return doubt("this driver gives it an unknown layout");
            }
            self.0.duplicate(driver, Handles { client: handle.client, object: handle.object })
        };
        blocks.iter().map(find).collect()
    }
}

//! Finds `cuMemAlloc` memory through the request by which libcuda would share its block for an IPC
//! handle.
//!
//! A seccomp filter on a short-lived thread shows us that request, and we refuse it, so nothing is
//! shared. libcuda asks again when the program itself wants an IPC handle.

use std::{sync::Mutex, time::Duration};

use super::{AllowedLookups, Driver, KnownClient, Lookup, SCRATCH, doubt, ipc_handle};
use crate::{
    backend::AttachError,
    device::{
        Memory,
        cuda::{Block, export, memory},
        rm::{Handles, MemoryObject, SHARE, Share},
    },
    error::Result,
    process::{lock, seccomp::Verdict},
    unavailable::Unavailable,
};

#[derive(Default)]
pub(super) struct ShareRequest(KnownClient);

/// Returns the object that an ioctl would share, if it is a share request in the known layout.
fn parse(number: u8, bytes: &[u8]) -> Option<Handles> {
    let share: Share = bytemuck::try_pod_read_unaligned(bytes)
        .ok()
        .filter(|_| number == SHARE)?;
    Some(Handles {
        client: share.client,
        object: share.object,
    })
}

impl Lookup for ShareRequest {
    fn name(&self) -> &'static str {
        "the share request"
    }

    fn serves(&self, block: &Block) -> bool {
        block.has_ipc_handle
    }

    fn time(&self, blocks: u32) -> Duration {
        Duration::from_millis(1) + Duration::from_micros(75) * blocks
    }

    fn check_usable(&self, _: &Driver, allowed: AllowedLookups) -> Result<(), AttachError> {
        allowed.check_seccomp()
    }

    fn scratch(&self, driver: &Driver) -> Option<Result<Memory>> {
        Some(memory::allocate_plain(&driver.cuda, SCRATCH))
    }

    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError> {
        // The requests of the call that is under way, each if it could be read.
        let requests = Mutex::new(Vec::new());
        let read_handles = |block: &&Block| {
            let handle = export::ipc_handle(&driver.cuda, block.address());
            let requests = std::mem::take(&mut *lock(&requests));
            match (requests.as_slice(), handle) {
                ([Some(handles)], Err(_)) => Ok(*handles),
                // libcuda asks only once for a block, so the program has shared this one itself.
                // That cannot be so for scratch memory, which comes first.
                ([], Ok(handle)) if self.0.is_known() => ipc_handle::parse(&handle, block),
                ([], Err(error)) => Err(Unavailable::declined(error).into()),
                _ => doubt("this driver shares memory in an unknown way"),
            }
        };
        // Every request is refused, since one that we do not know might share the block too.
        let refuse = |number, bytes: &[u8]| {
            lock(&requests).push(parse(number, bytes));
            Verdict::Refuse
        };
        self.0
            .find_by_watching(driver, blocks, read_handles, refuse)
    }
}

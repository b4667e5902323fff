//! Finds any device memory through the request that libcuda sends to the kernel driver when we
//! export it as a dma-buf. A seccomp filter on a short-lived thread shows us that request.

use std::{ops::Range, sync::Mutex, time::Duration};

use super::{AllowedLookups, Driver, KnownClient, Lookup, SCRATCH, doubt};
use crate::{
    backend::AttachError,
    device::{
        Device, Memory,
        cuda::{Attribute, Block, memory},
        rm::{DmaBufExport, EXPORT_DMA_BUF, Handles, MemoryObject},
    },
    error::Result,
    process::{lock, seccomp::Verdict},
    range,
    unavailable::Unavailable,
};

#[derive(Default)]
pub(super) struct ExportRequest(KnownClient);

/// What libcuda asked the driver to export.
struct Request {
    handles: Handles,
    /// Where the range starts in the object.
    offset: u64,
    len: u64,
}

impl Request {
    /// Reads a request for a new dma-buf of one object, in either of the known layouts.
    fn parse(bytes: &[u8]) -> Option<Self> {
        Self::parse_as::<0>(bytes).or_else(|| Self::parse_as::<4>(bytes))
    }

    fn parse_as<const OPTIONS: usize>(bytes: &[u8]) -> Option<Self> {
        let is_this_layout = bytes.len() == size_of::<DmaBufExport<OPTIONS>>();
        // SAFETY: the bytes are as many as the struct has, and it is plain integers.
        let export = is_this_layout.then(|| unsafe {
            bytes
                .as_ptr()
                .cast::<DmaBufExport<OPTIONS>>()
                .read_unaligned()
        })?;
        let handles = Handles {
            client: export.client,
            object: export.handles[0],
        };
        let is_whole = (
            export.fd,
            export.total_objects,
            export.objects,
            export.first_index,
        ) == (-1, 1, 1, 0);
        is_whole.then_some(Self {
            handles,
            offset: export.offsets[0],
            len: export.total_size,
        })
    }
}

/// The ranges of a block to export, in turn. In a pool that has been fragmented, CUDA turns some
/// down before it asks the driver. It may also fail one afterwards, though its request named the
/// right object.
fn ranges_to_try(block: &Block) -> [Range<u64>; 4] {
    let page = rustix::param::page_size() as u64;
    let Range { start, end } = block.range.clone();
    let own = range::floor(block.address(), page);
    [
        own..own + page,
        start..end,
        start..start + page,
        end - page..end,
    ]
}

impl Lookup for ExportRequest {
    fn name(&self) -> &'static str {
        "the dma-buf export request"
    }

    fn serves(&self, _: &Block) -> bool {
        true
    }

    fn time(&self, blocks: u32) -> Duration {
        Duration::from_millis(1) + Duration::from_micros(75) * blocks
    }

    fn check_usable(&self, driver: &Driver, allowed: AllowedLookups) -> Result<(), AttachError> {
        if driver.cuda.identity.attribute(Attribute::DmaBuf) == 0 {
            return Err(Unavailable::NoDmaBuf.into());
        }
        allowed.check_seccomp()
    }

    fn scratch(&self, driver: &Driver) -> Option<Result<Memory>> {
        Some(memory::allocate(&driver.cuda, SCRATCH, false))
    }

    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError> {
        // The requests of the export that is under way, each if it could be read.
        let requests = Mutex::new(Vec::new());
        let read_handles = |block: &&Block| {
            for range in ranges_to_try(block) {
                drop(
                    driver
                        .cuda
                        .export_dma_buf(&range, crate::device::DmaBufMapping::Default),
                );
                let expected = (range.start - block.range.start, range::len(&range));
                match std::mem::take(&mut *lock(&requests)).pop() {
                    None => {}
                    Some(Some(Request {
                        handles,
                        offset,
                        len,
                    })) if (offset, len) == expected => {
                        return Ok(handles);
                    }
                    Some(_) => return doubt("this driver gives it an unknown layout"),
                }
            }
            doubt("CUDA does not export this memory")
        };
        let read_request = |number, bytes: &[u8]| {
            if number == EXPORT_DMA_BUF {
                lock(&requests).push(Request::parse(bytes));
            }
            Verdict::Allow
        };
        self.0
            .find_by_watching(driver, blocks, read_handles, read_request)
    }
}

//! Slots from the stock NVIDIA driver, for any device memory.

mod lookup;
mod source;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

pub(crate) use self::lookup::{AllowedLookups, Seccomp};
use self::{lookup::Lookups, source::DriverSource};
use super::{AttachError, CpuSource, Mapper, Prover};
use crate::{
    device::{
        Device, Memory, Segment,
        cuda::{Block, Cuda},
        rm::Rm,
    },
    range,
    unavailable::Unavailable,
};

struct Driver {
    rm: Arc<Rm>,
    cuda: Arc<Cuda>,
    /// Held from reading BAR1's free space to taking some of it.
    pinning: Mutex<()>,
}

struct DriverMapper {
    lookups: Lookups,
    driver: Arc<Driver>,
}

pub(super) fn open(cuda: &Arc<Cuda>) -> Result<Arc<dyn Mapper>, Unavailable> {
    let driver = Arc::new(Driver { rm: cuda.rm.clone()?, cuda: cuda.clone(), pinning: Mutex::new(()) });
    Ok(Arc::new(DriverMapper { lookups: Lookups::new(), driver }))
}

impl Driver {
    /// Returns the blocks under some memory in order of address, without those that have been freed.
    fn blocks(&self, memory: &Memory) -> Result<Vec<Block>, Unavailable> {
        let is_live = |segment: &&Segment| !memory.is_adopted || !segment.is_freed(&*self.cuda);
        let mut blocks: Vec<Block> = Vec::new();
        for segment in memory.segments.iter().filter(is_live) {
            let mut rest = range::intersect(&segment.range, &memory.range);
            while !rest.is_empty() {
                let follows =
                    |block: &Block| blocks.last().is_none_or(|last| last.range.end <= block.range.start);
                let is_whole_pages =
                    |block: &Block| range::cover(&block.range, self.cuda.info().page) == block.range;
                let block =
                    self.cuda.block_at(&segment.range, rest.start).filter(follows).filter(is_whole_pages);
                let block = block
                    .ok_or_else(|| Unavailable::Doubt("CUDA gives no usable extent for the memory".into()))?;
                // A graph's allocation keeps its address and its buffer ID when a launch gives it other memory.
                if !(block.is_exportable
                    || block.has_ipc_handle
                    || block.is_pooled
                    || self.cuda.is_virtual(rest.start))
                {
                    return Err(Unavailable::OtherKind);
                }
                rest.start = block.range.end;
                blocks.push(block);
            }
        }
        Ok(blocks)
    }
}

impl Mapper for DriverMapper {
    fn attach(
        self: Arc<Self>,
        memory: &Memory,
        prover: Option<&Prover>,
    ) -> Result<Arc<dyn CpuSource>, AttachError> {
        let blocks = self.driver.blocks(memory)?;
        let objects = self.lookups.find(&self.driver, &blocks, prover)?;
        Ok(Arc::new(DriverSource::new(self.driver.clone(), memory, blocks.into_iter().zip(objects))))
    }

    fn attach_time(&self, memory: &Memory) -> Option<Duration> {
        let first = self.driver.cuda.block_at(&memory.segments.first()?.range, memory.range.start)?;
        let blocks = range::len(&memory.range).div_ceil(range::len(&first.range));
        Some(self.lookups.time(&first, blocks.try_into().unwrap_or(u32::MAX)))
    }
}

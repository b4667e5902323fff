//! Slots from the stock NVIDIA driver, for any device memory.

mod lookup;
mod source;

use std::{
    fs::File,
    sync::{Arc, Mutex, PoisonError, RwLock},
    time::Duration,
};

pub(crate) use self::lookup::{AllowedLookups, Seccomp};
use self::{lookup::Lookups, source::DriverSource};
use super::{AttachError, CpuSource, MapError, Mapper, Prover, Shortage};
use crate::{
    device::{
        Device, Memory, Segment,
        cuda::{Block, Cuda, pointer},
        rm::Rm,
    },
    error::Limit,
    range,
    unavailable::Unavailable,
};

struct Driver {
    rm: Arc<Rm>,
    cuda: Arc<Cuda>,
    /// Held from reading BAR1's free space to taking some of it.
    pinning: Mutex<()>,
    /// A raw access to a sliding mapping cannot return an error, so one descriptor is set aside for
    /// its slots. Whoever has a node open holds this lock, so that no other thread of ours takes
    /// the spare's place.
    spare_descriptor: RwLock<Option<File>>,
}

struct DriverMapper {
    lookups: Lookups,
    driver: Arc<Driver>,
}

pub(super) fn open(cuda: &Arc<Cuda>) -> Result<Arc<dyn Mapper>, Unavailable> {
    let driver = Arc::new(Driver {
        rm: cuda.rm.clone()?,
        cuda: cuda.clone(),
        pinning: Mutex::new(()),
        spare_descriptor: RwLock::new(None),
    });
    Ok(Arc::new(DriverMapper {
        lookups: Lookups::new(),
        driver,
    }))
}

/// Opens a descriptor that holds nothing but its number.
fn open_spare() -> Option<File> {
    File::open("/").ok()
}

impl Driver {
    fn keep_spare_descriptor(&self) {
        let mut spare = self
            .spare_descriptor
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        *spare = spare.take().or_else(open_spare);
    }

    /// Runs `map` on a new descriptor of the GPU's node. A mapping keeps the node open by itself,
    /// so a slot holds no descriptor, and evicting one would free none.
    fn with_node<T>(&self, map: impl FnOnce(&File) -> Result<T, MapError>) -> Result<T, MapError> {
        let open = || {
            let failed =
                |error| MapError::classify("opening the GPU's device node", error, Limit::Bar1);
            self.rm.open_node().map_err(failed)
        };
        let reading = self.spare_descriptor.read();
        match open() {
            Err(MapError::Refused(Shortage {
                limit: Limit::OpenFiles,
                ..
            })) => drop(reading),
            opened => return opened.and_then(|node| map(&node)),
        }
        let mut spare = self
            .spare_descriptor
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let had_spare = spare.take().is_some();
        let mapped = open().and_then(|node| map(&node));
        *spare = had_spare.then(open_spare).flatten();
        mapped
    }

    /// Returns the blocks under some memory in order of address, without those that have been
    /// freed.
    fn blocks(&self, memory: &Memory) -> Result<Vec<Block>, Unavailable> {
        let is_live = |segment: &&Segment| !memory.is_adopted || !segment.is_freed(&*self.cuda);
        let mut blocks: Vec<Block> = Vec::new();
        for segment in memory.segments.iter().filter(is_live) {
            let mut rest = range::intersect(&segment.range, &memory.range);
            while !rest.is_empty() {
                let follows = |block: &Block| {
                    blocks
                        .last()
                        .is_none_or(|last| last.range.end <= block.range.start)
                };
                let is_whole_pages = |block: &Block| {
                    range::cover(&block.range, self.cuda.info().page) == block.range
                };
                let block = pointer::block_at(&self.cuda, &segment.range, rest.start)
                    .filter(follows)
                    .filter(is_whole_pages);
                let block = block.ok_or_else(|| {
                    Unavailable::Doubt("CUDA gives no usable extent for the memory".into())
                })?;
                // A graph's allocation keeps its address and its buffer ID when a launch gives it
                // other memory. It has no context. Memory from another process's IPC handle has
                // one, but on branch 580 CUDA refuses to share or export it before it asks the
                // driver, so no lookup learns its object.
                if !(block.is_exportable
                    || block.has_ipc_handle
                    || block.is_pooled
                    || pointer::is_virtual(&self.cuda, rest.start))
                {
                    let has_context = pointer::belongs_to_a_context(&self.cuda, rest.start);
                    return Err(if has_context {
                        Unavailable::NotExported
                    } else {
                        Unavailable::OtherKind
                    });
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
        Ok(Arc::new(DriverSource::new(
            self.driver.clone(),
            memory,
            blocks.into_iter().zip(objects),
        )))
    }

    fn attach_time(&self, memory: &Memory) -> Option<Duration> {
        let first = pointer::block_at(
            &self.driver.cuda,
            &memory.segments.first()?.range,
            memory.range.start,
        )?;
        let blocks = range::len(&memory.range).div_ceil(range::len(&first.range));
        Some(
            self.lookups
                .time(&first, blocks.try_into().unwrap_or(u32::MAX)),
        )
    }
}

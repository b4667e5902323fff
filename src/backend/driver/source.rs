//! Maps slots over the memory objects of one buffer.

use std::{
    fs::File,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::Driver;
use crate::{
    backend::{
        Backing, Cpu, CpuSource, MapError, Overlap, Shortage, Slot, Source,
        mapping::{Mapping, Placement},
    },
    device::{
        Aperture, Device, Memory,
        cuda::Block,
        rm::{Bar1Mapping, MemoryObject},
    },
    error::{Error, Limit},
    process::lock,
    range,
    stats::size,
};

/// A slot is refused rather than made of more pieces than this, since each is a driver call.
const MAX_PIECES: u64 = 64;

/// A block, and our reference to its memory until its owner frees it.
struct HeldBlock {
    range: Range<u64>,
    id: u64,
    object: Mutex<Option<Arc<MemoryObject>>>,
}

#[derive(Clone)]
pub(super) struct DriverSource {
    driver: Arc<Driver>,
    /// The buffer's whole pages.
    pages: Range<u64>,
    /// In order of address. There is a gap where memory was freed before the buffer's first slot.
    blocks: Arc<[HeldBlock]>,
    placement: Placement,
}

impl DriverSource {
    pub fn new(
        driver: Arc<Driver>,
        memory: &Memory,
        objects: impl Iterator<Item = (Block, MemoryObject)>,
    ) -> Self {
        let hold = |(block, object): (Block, _)| HeldBlock {
            // The ID of an exportable block comes from another of CUDA's counters.
            id: block.id << 1 | u64::from(block.is_exportable),
            range: block.range,
            object: Mutex::new(Some(Arc::new(object))),
        };
        let pages = range::cover(&memory.range, driver.cuda.info().page);
        Self {
            driver,
            pages,
            blocks: objects.map(hold).collect(),
            placement: Placement::Anywhere,
        }
    }

    /// The blocks that end after `at`.
    fn blocks_from(&self, at: u64) -> &[HeldBlock] {
        &self.blocks[self.blocks.partition_point(|block| block.range.end <= at)..]
    }

    /// Returns the most that the next piece of a slot may take, with `rest` of its `whole` bytes to
    /// go.
    ///
    /// Up to branch 560 the driver refuses a mapping that fits no free run of BAR1, and logs an
    /// error. Later branches split it over several runs, and x86 then maps it without
    /// write-combining. So on a small BAR1 we ask only for what fits one run.
    fn longest_piece(&self, rest: u64, whole: u64) -> Result<u64, MapError> {
        let cuda = &self.driver.cuda;
        let page = cuda.info().page;
        let Some(bar1) = self.has_small_bar1().then(|| cuda.bar1()).flatten() else {
            return Ok(rest);
        };
        let run = range::floor(bar1.largest_free, page);
        if rest <= bar1.free && run >= rest.min((whole / MAX_PIECES).max(page)) {
            return Ok(run);
        }
        let cause = format!(
            "BAR1 has {} free, and {} in its longest run",
            size(bar1.free),
            size(run)
        );
        Err(MapError::Refused(Shortage {
            limit: Limit::Bar1,
            cause,
        }))
    }

    fn has_small_bar1(&self) -> bool {
        self.driver.cuda.info().aperture == Aperture::Small
    }

    /// Maps the first piece of `rest`, which is the end of a slot of `whole` bytes. Returns its
    /// length.
    fn add_piece(
        &self,
        mapping: &mut Mapping<Bar1Mapping>,
        node: &File,
        rest: &Range<u64>,
        whole: u64,
    ) -> Result<u64, MapError> {
        let block = self
            .blocks_from(rest.start)
            .first()
            .filter(|block| block.range.start <= rest.start);
        let held = block.and_then(|block| Some((&block.range, lock(&block.object).clone()?)));
        let (block, object) = held.ok_or(Error::Freed {
            address: rest.start,
        })?;
        let turn = self.has_small_bar1().then(|| lock(&self.driver.pinning));
        let longest = self.longest_piece(range::len(rest), whole)?;
        let piece = rest.start..rest.end.min(block.end).min(rest.start + longest);
        let offsets = piece.start - block.start..piece.end - block.start;
        let pin = object
            .pin(
                &offsets,
                node,
                matches!(self.placement, Placement::ReadOnly),
            )
            .map_err(|error| {
                if error.is_out_of_space() {
                    MapError::refused(error.call, &error.into_cause(), Limit::Bar1)
                } else {
                    Error::from(error).into()
                }
            })?;
        drop(turn);
        mapping
            .add(&piece, pin, node, 0)
            .map(|()| range::len(&piece))
    }
}

impl Source<Cpu> for DriverSource {
    fn map(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let mut rest = range::intersect(&pages, &self.pages);
        let mut mapping = Mapping::new(rest.clone(), self.placement.clone());
        let whole = range::len(&rest);
        while !rest.is_empty() {
            rest.start += self
                .driver
                .with_node(|node| self.add_piece(&mut mapping, node, &rest, whole))?;
        }
        Ok(Box::new(mapping))
    }

    fn overlap(&self) -> Overlap {
        self.placement.overlap()
    }

    fn spans_allocations(&self) -> bool {
        true
    }
}

impl CpuSource for DriverSource {
    fn backings(&self, _: &Memory) -> Vec<Backing> {
        self.blocks
            .iter()
            .map(|block| Backing {
                range: block.range.clone(),
                id: block.id,
            })
            .collect()
    }

    fn release(&self, freed: &Range<u64>) {
        let blocks = self
            .blocks_from(freed.start)
            .iter()
            .take_while(|block| block.range.start < freed.end);
        for block in blocks {
            _ = lock(&block.object).take();
        }
    }

    fn placed(&self, placement: Placement) -> Option<Arc<dyn Source<Cpu>>> {
        if placement.slides() {
            self.driver.keep_spare_descriptor();
        }
        Some(Arc::new(Self {
            placement,
            ..self.clone()
        }))
    }
}

//! Which ranges of a pool's buffers are taken.

use std::{ops::Range, sync::Arc};

use range_alloc::RangeAllocator;

use super::{Error, Usage};
use crate::{Buffer, Gpu, MIB, range};

/// The least that a real GPU allocates.
const BLOCK: u64 = 2 * MIB;

struct Block {
    buffer: Arc<Buffer>,
    ranges: RangeAllocator<u64>,
}

impl Block {
    /// Takes `len` bytes, within one page if they fit one, so that their lease costs one.
    fn take(&mut self, len: u64, page: u64) -> Option<Range<u64>> {
        let best = self.ranges.allocate_range(len).ok()?;
        if len > page || range::len(&range::cover(&best, page)) == page {
            return Some(best);
        }
        self.ranges.free_range(best);
        self.ranges.allocate_range_aligned(len, len.next_power_of_two()).ok()
    }
}

/// A taken range of a buffer, and where the piece starts in that buffer.
pub(super) struct Place {
    pub(super) buffer: Arc<Buffer>,
    pub(super) offset: u64,
    taken: Range<u64>,
}

/// Every length taken is a multiple of the alignment, and so every range starts at one.
pub(super) struct Heap {
    blocks: Vec<Block>,
    alignment: u64,
    cap: Option<u64>,
    pub(super) usage: Usage,
    gpu: Gpu,
}

impl Heap {
    pub(super) fn new(gpu: Gpu, alignment: u64, cap: Option<u64>) -> Self {
        Self { blocks: Vec::new(), alignment, cap, usage: Usage::default(), gpu }
    }

    /// Finds room for `len` bytes with `margin` on each side.
    pub(super) fn take(&mut self, len: u64, margin: u64) -> Result<Place, Error> {
        let lead = margin.next_multiple_of(self.alignment);
        let needed = round_up(len.saturating_add(lead + margin).max(1), self.alignment);
        let page = self.gpu.page_size();
        let found =
            self.blocks.iter_mut().find_map(|block| Some((block.take(needed, page)?, block.buffer.clone())));
        let (taken, buffer) = match found {
            Some(found) => found,
            None => (0..needed, self.grow(len, needed)?),
        };
        self.usage.pieces += 1;
        self.usage.used += needed;
        self.usage.peak_used = self.usage.peak_used.max(self.usage.used);
        Ok(Place { buffer, offset: taken.start + lead, taken })
    }

    /// Adds a buffer whose first `needed` bytes are taken.
    fn grow(&mut self, requested: u64, needed: u64) -> Result<Arc<Buffer>, Error> {
        self.shed(0);
        let mut len = round_up(needed, BLOCK);
        if let Some(cap) = self.cap {
            len = len.min(cap - self.usage.allocated);
            if len < needed {
                return Err(Error::Full { requested, needed, cap, usage: self.usage });
            }
        }
        let buffer = Arc::new(self.gpu.alloc(len).map_err(|cause| Error::Gpu { cause, usage: self.usage })?);
        let mut ranges = RangeAllocator::new(0..len);
        _ = ranges.allocate_range(needed);
        self.blocks.push(Block { buffer: buffer.clone(), ranges });
        self.usage.allocated += len;
        Ok(buffer)
    }

    pub(super) fn give_back(&mut self, place: &Place) {
        if let Some(block) = self.blocks.iter_mut().find(|block| Arc::ptr_eq(&block.buffer, &place.buffer)) {
            block.ranges.free_range(place.taken.clone());
        }
        self.usage.pieces -= 1;
        self.usage.used -= range::len(&place.taken);
        self.shed(BLOCK);
    }

    /// Frees the empty buffers, but for `spare` bytes of them.
    fn shed(&mut self, mut spare: u64) {
        self.blocks.retain(|block| {
            !block.ranges.is_empty()
                || spare.checked_sub(block.buffer.len()).inspect(|&left| spare = left).is_some()
        });
        self.usage.allocated = self.blocks.iter().map(|block| block.buffer.len()).sum();
    }
}

/// A length too large to round is left as it is: no GPU has that much.
fn round_up(len: u64, unit: u64) -> u64 {
    len.checked_next_multiple_of(unit).unwrap_or(len)
}

//! Which ranges of a pool's buffers are taken.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::{Error, Usage};
use crate::{Buffer, Gpu, MIB, device::QueuedWork, free_list::FreeList, range};

/// The least that a real GPU allocates.
const BLOCK: u64 = 2 * MIB;

/// A taken range of one of the pool's buffers.
#[derive(Clone)]
pub(super) struct Suballocation {
    pub buffer: Buffer,
    /// Where the piece starts in the buffer.
    pub offset: u64,
    block: u64,
    /// The piece with its guards and padding.
    taken: Range<u64>,
}

/// Every length taken is a multiple of the alignment, and so every range starts at one.
pub(super) struct Heap {
    /// The pool's buffers, numbered from 1 in the order of their allocation.
    blocks: HashMap<u64, Buffer>,
    last_block: u64,
    /// The one empty buffer that is kept for the next piece.
    spare: Option<u64>,
    free: FreeList,
    /// The ranges of dropped pieces, oldest first, each with the queued work that may still use it.
    retired: VecDeque<(Suballocation, Arc<dyn QueuedWork>)>,
    alignment: u64,
    cap: Option<u64>,
    pub usage: Usage,
    pub gpu: Gpu,
}

impl Heap {
    pub fn new(gpu: Gpu, alignment: u64, cap: Option<u64>) -> Self {
        Self {
            blocks: HashMap::new(),
            last_block: 0,
            spare: None,
            free: FreeList::new(gpu.page_size()),
            retired: VecDeque::new(),
            alignment,
            cap,
            usage: Usage::default(),
            gpu,
        }
    }

    /// Finds room for `len` bytes with `margin` on each side. They lie within one page if they fit
    /// one, so that their lease costs one.
    pub fn take(&mut self, len: u64, margin: u64) -> Result<Suballocation, Error> {
        self.reclaim_retired();
        let lead = margin.next_multiple_of(self.alignment);
        let needed = round_up(len.saturating_add(lead + margin).max(1), self.alignment);
        let (block, taken) = match self.free.take(needed) {
            Some(found) => found,
            None => (self.grow(len, needed)?, 0..needed),
        };
        self.spare.take_if(|spare| *spare == block);
        self.usage.pieces += 1;
        self.usage.used += needed;
        self.usage.peak_used = self.usage.peak_used.max(self.usage.used);
        Ok(Suballocation {
            buffer: self.blocks[&block].clone(),
            offset: taken.start + lead,
            block,
            taken,
        })
    }

    /// Adds a buffer whose first `needed` bytes are taken, and returns its number.
    fn grow(&mut self, requested: u64, needed: u64) -> Result<u64, Error> {
        if let Some(spare) = self.spare.take() {
            self.free_block(spare);
        }
        let mut len = round_up(needed, BLOCK);
        if let Some(cap) = self.cap {
            len = len.min(cap - self.usage.allocated);
            if len < needed {
                return Err(Error::Full {
                    requested,
                    needed,
                    cap,
                    usage: self.usage,
                });
            }
        }
        let buffer = self.gpu.alloc(len).map_err(|cause| Error::Gpu {
            cause,
            usage: self.usage,
        })?;
        self.last_block += 1;
        self.blocks.insert(self.last_block, buffer);
        self.free.free(self.last_block, needed..len);
        self.usage.allocated += len;
        Ok(self.last_block)
    }

    /// Takes a piece's range back. If `work` may still use it, it is reused only once that has
    /// ended.
    pub fn give_back(&mut self, suballocation: &Suballocation, work: Option<Arc<dyn QueuedWork>>) {
        self.usage.pieces -= 1;
        match work {
            Some(work) => self.retired.push_back((suballocation.clone(), work)),
            None => self.reclaim(suballocation),
        }
        self.reclaim_retired();
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub fn reclaim_retired(&mut self) {
        while self
            .retired
            .front()
            .is_some_and(|(_, work)| work.has_ended(false))
            && let Some((suballocation, _)) = self.retired.pop_front()
        {
            self.reclaim(&suballocation);
        }
    }

    fn reclaim(&mut self, suballocation: &Suballocation) {
        let Suballocation {
            buffer,
            block,
            taken,
            ..
        } = suballocation;
        self.usage.used -= range::len(taken);
        if self.free.free(*block, taken.clone()) != (0..buffer.len()) {
            return;
        }
        if self.spare.is_none() && buffer.len() <= BLOCK {
            self.spare = Some(*block);
        } else {
            self.free_block(*block);
        }
    }

    /// Frees a buffer that holds no piece.
    fn free_block(&mut self, block: u64) {
        self.free.remove(block, 0);
        self.usage.allocated -= self.blocks.remove(&block).map_or(0, |buffer| buffer.len());
    }
}

/// A length too large to round is left as it is: no GPU has that much.
fn round_up(len: u64, unit: u64) -> u64 {
    len.checked_next_multiple_of(unit).unwrap_or(len)
}

//! Page-locked blocks for users' host buffers.
//!
//! Freeing page-locked memory waits for every kernel on the GPU, and holds up other threads' CUDA
//! calls while it does. So blocks are reused, and freed only when the GPU is closed.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use super::swaps::{QUERIES_PER_CALL, take_finished};
use crate::{
    device::{Device, Event, HostBlock, Memory},
    error::Result,
    process::lock,
};

/// A copy on a caller's stream whose handle was dropped. It owns both sides until it ends.
pub(crate) struct PendingCopy {
    pub done: Arc<Event>,
    pub host: HostBlock,
    pub _memory: Arc<Memory>,
}

pub(crate) struct HostMemory {
    device: Arc<dyn Device>,
    /// Blocks that no buffer uses, by their length and address.
    spare: Mutex<BTreeMap<(usize, usize), HostBlock>>,
    pending: Mutex<VecDeque<PendingCopy>>,
}

impl HostMemory {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            spare: Mutex::default(),
            pending: Mutex::default(),
        }
    }

    /// Returns a block of `len` to `2 * len` bytes, a spare one if possible.
    ///
    /// A request that has outgrown a spare block gets one of twice that block's length, as a `Vec`
    /// would. So the spare blocks of a growing buffer form a geometric series, whatever the number
    /// of calls, and a buffer of a steady size wastes nothing.
    pub fn take(&self, len: usize) -> Result<HostBlock> {
        self.release_some_finished();
        let mut spare = lock(&self.spare);
        let fitting = spare
            .range((len, 0)..=(len.saturating_mul(2), usize::MAX))
            .next()
            .map(|(&key, _)| key);
        if let Some(block) = fitting.and_then(|key| spare.remove(&key)) {
            return Ok(block);
        }
        let outgrown = spare
            .range(..(len, 0))
            .next_back()
            .map_or(0, |(&(shorter, _), _)| shorter);
        drop(spare);
        let alloc = |len| self.device.clone().alloc_page_locked(len);
        if 2 * outgrown > len {
            alloc(2 * outgrown).or_else(|_| alloc(len))
        } else {
            alloc(len)
        }
    }

    pub fn give_back(&self, block: HostBlock) {
        lock(&self.spare).insert((block.len(), block.as_ptr().addr()), block);
    }

    /// Keeps both sides of a copy until it has ended.
    pub fn keep_until_done(&self, copy: PendingCopy) {
        lock(&self.pending).push_back(copy);
        self.release_some_finished();
    }

    /// Releases what finished copies own, in bounded time.
    pub fn release_some_finished(&self) {
        self.release(QUERIES_PER_CALL);
    }

    pub fn release_all_finished(&self) {
        self.release(usize::MAX);
    }

    fn release(&self, queries: usize) {
        let finished = take_finished(&mut lock(&self.pending), queries, |copy| {
            copy.done.is_done().unwrap_or(false)
        });
        for copy in finished {
            self.give_back(copy.host);
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let pending = std::mem::take(&mut *lock(&self.pending));
        for copy in &pending {
            self.device.teardown().record(copy.done.wait());
        }
    }
}

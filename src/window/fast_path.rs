//! What a hit touches: one cell for each slot, and the counts of copies in progress.
//!
//! A copy adds to its count and then reads the cell's owner. An evictor clears the owner and then
//! reads the counts. Both use `SeqCst`, so at least one sees the other: the copy backs off, or
//! the evictor waits. Cells are never freed, so a stale index is harmless.

use std::ops::Range;

use crossbeam::utils::CachePadded;

use super::{
    eviction::Usage,
    sync::{
        self, SHARDS,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};
use crate::backend::Translation;

/// The owner of a cell that holds no usable slot. Regions are numbered from 1.
const CLOSED: u64 = 0;

/// Where a resident slot is, and how to reach it.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) range: Range<u64>,
    pub(crate) translation: Translation,
}

#[derive(Default)]
#[repr(align(64))]
struct Cell {
    owner: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
    address_offset: AtomicU64,
    keys: AtomicU64,
    /// The end of the furthest access. Coming back below it is reuse; a scan never does.
    furthest: AtomicU64,
    reused: AtomicBool,
    /// Made ahead of a stream that has not arrived yet.
    awaited: AtomicBool,
    /// Used since the last sweep for idle slots.
    touched: AtomicBool,
}

/// Stores only a change, so that the line stays shared between threads that hit one slot.
#[inline]
fn set(flag: &AtomicBool, value: bool) {
    if flag.load(Relaxed) != value {
        flag.store(value, Relaxed);
    }
}

struct Shard {
    holds: Box<[AtomicU32]>,
    hits: AtomicU64,
}

pub(super) struct FastPath {
    cells: Box<[Cell]>,
    shards: Box<[CachePadded<Shard>]>,
}

impl FastPath {
    pub(super) fn new(count: usize) -> Self {
        // The spare counters keep two shards' arrays off one cache line.
        let padded = if SHARDS > 1 { count + 32 } else { count };
        let shard =
            || Shard { holds: (0..padded).map(|_| AtomicU32::new(0)).collect(), hits: AtomicU64::new(0) };
        Self {
            cells: (0..count).map(|_| Cell::default()).collect(),
            shards: (0..SHARDS).map(|_| CachePadded::new(shard())).collect(),
        }
    }

    /// Publishes a slot.
    pub(super) fn open(&self, index: usize, region: u64, place: &Place, awaited: bool) {
        let cell = &self.cells[index];
        cell.start.store(place.range.start, Relaxed);
        cell.end.store(place.range.end, Relaxed);
        cell.address_offset.store(place.translation.address_offset, Relaxed);
        cell.keys.store(place.translation.keys, Relaxed);
        cell.furthest.store(0, Relaxed);
        cell.reused.store(false, Relaxed);
        cell.awaited.store(awaited, Relaxed);
        cell.touched.store(true, Relaxed);
        cell.owner.store(region, SeqCst);
    }

    /// Turns new copies away. The slot may be undone once it is no longer held.
    pub(super) fn close(&self, index: usize) {
        self.cells[index].owner.store(CLOSED, SeqCst);
        sync::store_then_load();
    }

    pub(super) fn is_held(&self, index: usize) -> bool {
        self.shards.iter().any(|shard| shard.holds[index].load(SeqCst) > 0)
    }

    /// Adds a hold, and says whether the cell is open for `region`. `leave` must follow either way.
    #[inline]
    pub(super) fn enter(&self, index: usize, shard: usize, region: u64) -> bool {
        self.shards[shard].holds[index].fetch_add(1, SeqCst);
        sync::store_then_load();
        self.cells[index].owner.load(SeqCst) == region
    }

    /// Takes a hold away, and says whether an evictor may be waiting for that.
    #[inline]
    pub(super) fn leave(&self, index: usize, shard: usize) -> bool {
        self.shards[shard].holds[index].fetch_sub(1, SeqCst);
        sync::store_then_load();
        self.cells[index].owner.load(SeqCst) == CLOSED
    }

    /// Meaningful under a hold that found the cell open, or under the window's lock.
    #[inline]
    pub(super) fn place(&self, index: usize) -> Place {
        let cell = &self.cells[index];
        Place {
            range: cell.start.load(Relaxed)..cell.end.load(Relaxed),
            translation: Translation {
                address_offset: cell.address_offset.load(Relaxed),
                keys: cell.keys.load(Relaxed),
            },
        }
    }

    /// Records a use. `visit` is what a transfer touches of the slot, given once for each transfer
    /// that is short enough to be worth keeping.
    #[inline]
    pub(super) fn note_use(&self, index: usize, visit: Option<Range<u64>>) {
        let cell = &self.cells[index];
        set(&cell.touched, true);
        set(&cell.awaited, false);
        if let Some(visit) = visit {
            let furthest = cell.furthest.load(Relaxed);
            if visit.start < furthest {
                set(&cell.reused, true);
            }
            if visit.end > furthest {
                cell.furthest.store(visit.end, Relaxed);
            }
        }
    }

    #[inline]
    pub(super) fn count_hit(&self, shard: usize) {
        self.shards[shard].hits.fetch_add(1, Relaxed);
    }

    pub(super) fn hits(&self) -> u64 {
        self.shards.iter().map(|shard| shard.hits.load(Relaxed)).sum()
    }

    /// Whether the slot was used since the last call.
    pub(super) fn take_touched(&self, index: usize) -> bool {
        self.cells[index].touched.swap(false, Relaxed)
    }
}

impl Usage for FastPath {
    fn take_reused(&self, index: usize) -> bool {
        self.cells[index].reused.swap(false, Relaxed)
    }

    fn is_awaited(&self, index: usize) -> bool {
        self.cells[index].awaited.load(Relaxed)
    }

    fn is_busy(&self, index: usize) -> bool {
        self.is_held(index)
    }
}

//! A watch on memory that its owner may free, so that the window can unmap the slots over it.

use std::{ops::Range, sync::Arc};

use super::{
    region::RawRegion,
    sync::{Mutex, lock},
};

/// Returns the parts of a region that their owner has freed.
pub(crate) type FindFreed = Box<dyn Fn() -> Vec<Range<u64>> + Send>;

/// One watched region. A thread that checks many regions may still have this after the region's
/// removal.
pub(super) struct Watch {
    pub region: Arc<RawRegion>,
    /// It holds the driver's reference to the memory, so it is dropped when the watch ends and no
    /// later. This lock is never held together with the window's.
    find_freed: Mutex<Option<FindFreed>>,
}

impl Watch {
    pub fn new(region: Arc<RawRegion>, find_freed: FindFreed) -> Self {
        Self {
            region,
            find_freed: Mutex::new(Some(find_freed)),
        }
    }

    pub fn find_freed(&self) -> Vec<Range<u64>> {
        lock(&self.find_freed)
            .as_ref()
            .map_or_else(Vec::new, |find_freed| find_freed())
    }

    /// Waits for a check that is under way, and drops all that the checks use.
    pub fn end(&self) {
        *lock(&self.find_freed) = None;
    }
}

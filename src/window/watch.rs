//! Watches memory that its owner may free, and unmaps the slots over it once that has happened.

use std::{
    ops::Range,
    sync::{Arc, PoisonError},
};

use super::{
    Region, Window,
    region::RawRegion,
    sync::{Deferral, Mutex},
};
use crate::range;

/// Returns the parts of a region that their owner has freed.
pub(crate) type FindFreed = Box<dyn Fn() -> Vec<Range<u64>> + Send>;

/// One watched region. A thread that checks many regions may still have this after the region's removal.
pub(super) struct Watch {
    region: Arc<RawRegion>,
    /// It holds the driver's reference to the memory, so it is dropped when the watch ends and no later.
    /// This lock is never held together with the window's.
    find_freed: Mutex<Option<FindFreed>>,
}

impl Watch {
    fn find_freed(&self) -> Vec<Range<u64>> {
        let find_freed = self
            .find_freed
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        find_freed
            .as_ref()
            .map_or_else(Vec::new, |find_freed| find_freed())
    }

    /// Waits for a check that is under way, and drops all that the checks use.
    pub(super) fn end(&self) {
        *self
            .find_freed
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Window {
    /// Has a region's unleased slots unmapped soon after `find_freed` reports their memory.
    pub(crate) fn watch<K>(&self, region: &Region<K>, find_freed: FindFreed) {
        let watch = Watch {
            region: region.raw.clone(),
            find_freed: Mutex::new(Some(find_freed)),
        };
        let mut table = self.lock();
        if table.watched.is_empty() {
            self.background_work.notify_all();
        }
        table.watched.insert(region.raw.id, Arc::new(watch));
    }

    /// Unmaps the unleased slots over watched memory that has been freed. Says whether there is such memory.
    pub(crate) fn release_freed(&self) -> bool {
        let (_deferral, mut any) = (Deferral::new(), false);
        let watched: Vec<_> = self.lock().watched.values().cloned().collect();
        for watch in watched {
            let region = &watch.region;
            for freed in watch.find_freed() {
                any = true;
                let mut table = self.lock();
                let slots = table
                    .overlapping(region, &freed)
                    .map(|(id, _)| id)
                    .collect();
                let closed = table.close_all(&self.fast_path, slots);
                let table = self.unmap(table, closed);
                let is_all_gone =
                    range::contains(&range::cover(&freed, self.page()), &region.range);
                if is_all_gone && table.overlapping(region, &region.range).next().is_none() {
                    // The watch stays listed until it has ended, so that the region's removal waits for that.
                    drop(table);
                    watch.end();
                    self.lock().watched.remove(&region.id);
                }
            }
        }
        any
    }
}

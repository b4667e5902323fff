//! Makes finished writes visible to running kernels and NICs.

use std::{cell::Cell, ops::Range, sync::atomic::Ordering::Relaxed};

use super::{BufferState, HostData, mapped};
use crate::{error::Result, range};

thread_local! {
    /// The device address of this thread's last write, whose slot a flush can find without a lock.
    static LAST_WRITE: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn last_write() -> u64 {
    LAST_WRITE.get()
}

impl BufferState {
    #[inline]
    pub(super) fn record_write(&self, at: u64) {
        LAST_WRITE.set(at);
        self.changes.record();
    }

    /// Returns once every finished write has reached the GPU, or fails if any of the memory has
    /// been freed.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        self.check_live(&self.range)?;
        self.read_back(&self.range)
    }

    /// Pushes every finished write to the GPU with one read, which PCIe does not let pass them.
    /// The caller has checked that `live` has not been freed.
    #[inline]
    pub(crate) fn read_back(&self, live: &Range<u64>) -> Result<()> {
        let (window, Some(cpu)) = (&self.gpu().window, self.cpu_if_attached()) else { return Ok(()) };
        if let Some(guard) = window.peek(&cpu.region, last_write()).or_else(|| window.any_slot(&cpu.region)) {
            let part = range::intersect(&self.range, &guard.info().range);
            if !range::contains(live, &part) {
                self.check_live(&part)?;
            }
            // Writes are fenced when they return, and taking the guard keeps this load behind that.
            mapped::guarded(&guard, &part).read_back();
            return Ok(());
        }
        // No slot is resident. Each was flushed when it was unmapped, unless its memory was revocable.
        let unflushed = cpu.source.unflushed_unmaps();
        if cpu.flushed_unmaps.load(Relaxed) < unflushed {
            self.handle.copy_by_engine(live.start, HostData::Read(&mut [0]))?;
            cpu.flushed_unmaps.fetch_max(unflushed, Relaxed);
        }
        Ok(())
    }
}

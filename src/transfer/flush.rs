//! Makes finished writes visible to running kernels and NICs.

use std::{cell::Cell, ops::Range, sync::atomic::Ordering::Relaxed};

use super::{BufferState, HostData, mapped};
use crate::{
    error::Result,
    range,
    window::{FlushSlot, SlotGuard},
};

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
    }

    /// Returns once every finished write, to any buffer, has reached the GPU, or fails if any of the memory has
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
        match self
            .region()
            .and_then(|region| self.gpu().window.peek(region, last_write()))
        {
            Some(guard) => {
                let part = range::intersect(&self.range, &guard.info().range);
                self.read_through(&guard, &part, live)
            }
            None => self.read_back_by_any_slot(live),
        }
    }

    /// Reads from `part` of one of this buffer's slots.
    #[inline]
    fn read_through(&self, guard: &SlotGuard, part: &Range<u64>, live: &Range<u64>) -> Result<()> {
        if !range::contains(live, part) {
            self.check_live(part)?;
        }
        // Writes are fenced when they return, and taking the guard keeps this load behind that.
        mapped::guarded(guard, part).read_back();
        Ok(())
    }

    fn read_back_by_any_slot(&self, live: &Range<u64>) -> Result<()> {
        let gpu = self.gpu();
        let has_slots = match gpu.window.slot_to_flush(self.region()) {
            FlushSlot::Readable {
                guard,
                at,
                is_revocable: true,
            } => {
                return self.read_through(&guard, &(at..at + 1), live);
            }
            FlushSlot::Readable { guard, at, .. } => {
                mapped::guarded(&guard, &(at..at + 1)).read_back();
                return Ok(());
            }
            FlushSlot::OnlyRevocable => true,
            FlushSlot::NoSlot => false,
        };
        // A slot is flushed when it is unmapped, unless its memory is revocable.
        let unflushed = gpu.backends.unflushed_unmaps();
        if has_slots || gpu.flushed_unmaps.load(Relaxed) < unflushed {
            // The command that starts the engine cannot pass the writes either. An empty buffer has no byte for it.
            let scratch = live
                .is_empty()
                .then(|| gpu.device.clone().alloc(1))
                .transpose()?;
            let at = scratch
                .as_ref()
                .map_or(live.start, |scratch| scratch.range.start);
            self.handle.copy_by_engine(at, HostData::Read(&mut [0]))?;
            gpu.flushed_unmaps.fetch_max(unflushed, Relaxed);
        }
        Ok(())
    }
}

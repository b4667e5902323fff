//! Makes finished writes visible to running kernels and NICs.

use std::{cell::Cell, ops::Range, sync::atomic::Ordering::Relaxed};

use super::mapped;
use crate::{
    copy::{HostData, full_fence},
    error::Result,
    range,
    state::BufferState,
    window::{FlushSlot, SlotGuard},
};

thread_local! {
    /// The device address of this thread's last write, whose slot a flush can find without a lock.
    static LAST_WRITE: Cell<u64> = const { Cell::new(0) };
}

#[inline]
pub(super) fn record_write(at: u64) {
    LAST_WRITE.set(at);
}

pub(super) fn last_write() -> u64 {
    LAST_WRITE.get()
}

/// Returns once every finished write, to any buffer, has reached the GPU, or fails if any of the
/// memory has been freed.
#[inline]
pub(crate) fn flush(buffer: &BufferState) -> Result<()> {
    buffer.check_live(&buffer.range)?;
    read_back(buffer, &buffer.range)
}

/// Pushes every finished write to the GPU with one read, which PCIe does not let pass them.
/// The caller has checked that `live` has not been freed.
#[inline]
pub(crate) fn read_back(buffer: &BufferState, live: &Range<u64>) -> Result<()> {
    match buffer
        .region()
        .and_then(|region| buffer.gpu().window.peek(region, last_write()))
    {
        Some(guard) => {
            let part = range::intersect(&buffer.range, &guard.info().range);
            read_through(buffer, &guard, &part, live)
        }
        None => read_back_by_any_slot(buffer, live),
    }
}

/// Pushes a NIC's completed writes through the PCIe mapping to the GPU, with one read by the same
/// path. It fails if this machine cannot make that read.
pub(crate) fn read_over_pcie(buffer: &BufferState) -> Result<()> {
    let gpu = buffer.gpu();
    let page = gpu.pcie_page.acquire(gpu, buffer.handle.settings.timeout);
    let (guard, byte) = page.map_err(|error| gpu.with_stats(error))?;
    // The read must not start before the load that saw the completion.
    full_fence();
    mapped::guarded(&guard, &byte).read_back();
    Ok(())
}

/// Reads from `part` of one of this buffer's slots.
#[inline]
fn read_through(
    buffer: &BufferState,
    guard: &SlotGuard,
    part: &Range<u64>,
    live: &Range<u64>,
) -> Result<()> {
    if !range::contains(live, part) {
        buffer.check_live(part)?;
    }
    // Writes are fenced when they return, and taking the guard keeps this load behind that.
    mapped::guarded(guard, part).read_back();
    Ok(())
}

fn read_back_by_any_slot(buffer: &BufferState, live: &Range<u64>) -> Result<()> {
    let gpu = buffer.gpu();
    let has_slots = match gpu.window.slot_to_flush(buffer.region()) {
        FlushSlot::Readable {
            guard,
            at,
            is_revocable: true,
        } => {
            return read_through(buffer, &guard, &(at..at + 1), live);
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
        // The command that starts the engine cannot pass the writes either. An empty buffer has no
        // byte for it.
        let scratch = live
            .is_empty()
            .then(|| gpu.device.clone().alloc(1))
            .transpose()?;
        let at = scratch
            .as_ref()
            .map_or(live.start, |scratch| scratch.range.start);
        buffer.handle.engine().copy(at, HostData::Read(&mut [0]))?;
        gpu.flushed_unmaps.fetch_max(unflushed, Relaxed);
    }
    Ok(())
}

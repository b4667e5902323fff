//! Turns a guarded or leased CPU slot into memory that can be copied.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::{
    backend::Cpu,
    copy::VolatileSlice,
    range,
    window::{LeasedSlots, SlotGuard, SlotInfo},
};

/// # Safety
///
/// The slot must be a CPU slot that stays resident for `'a`, and `within` must lie in its buffer.
#[inline]
unsafe fn slice<'a>(slot: &SlotInfo, within: &Range<u64>) -> VolatileSlice<'a> {
    let part = range::intersect(within, &slot.range);
    // SAFETY: a CPU slot maps all of its buffer's bytes in its pages, and this crate makes no
    // reference to them.
    unsafe { VolatileSlice::new(slot.translation.translate(part.start), range::len(&part)) }
}

/// Returns the part of `within`, a checked range of the buffer, that a guarded slot maps.
#[inline]
pub(super) fn guarded<'a>(guard: &'a SlotGuard, within: &Range<u64>) -> VolatileSlice<'a> {
    // SAFETY: the guard keeps the slot resident, and only a CPU region gives guards.
    unsafe { slice(guard.info(), within) }
}

/// Returns the parts of `within`, a checked range of the buffer, that a lease's slots map, in
/// order.
#[inline]
pub(crate) fn leased(
    lease: &LeasedSlots<Cpu>,
    within: Range<u64>,
) -> impl Iterator<Item = VolatileSlice<'_>> {
    let first = lease
        .slots()
        .partition_point(|slot| slot.info.range.end <= within.start);
    // SAFETY: the lease keeps the slots resident, and its type says that they are the CPU's.
    let parts = lease.slots()[first..]
        .iter()
        .map(move |slot| unsafe { slice(&slot.info, &within) });
    parts.take_while(|part| part.len() > 0)
}

//! Turns a held or leased CPU slot into memory that can be copied.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::{
    copy::VolatileSlice,
    range,
    window::{Claim, Place, SlotGuard},
};

/// # Safety
///
/// The place must be that of a CPU slot that stays resident for `'a`, and `within` must lie in
/// the slot's buffer.
#[inline]
unsafe fn span<'a>(place: &Place, within: &Range<u64>) -> VolatileSlice<'a> {
    let part = range::intersect(within, &place.range);
    // SAFETY: a CPU slot maps all of its buffer's bytes in its pages, and this crate makes no
    // reference to them.
    unsafe { VolatileSlice::new(place.translation.translate(part.start), range::len(&part)) }
}

/// The part of `within` that a held slot maps. The hold must be on a buffer's CPU region, and
/// `within` a checked range of that buffer.
#[inline]
pub(super) fn held<'a>(hold: &'a SlotGuard, within: &Range<u64>) -> VolatileSlice<'a> {
    // SAFETY: the hold keeps the slot resident. This module's callers hold only CPU regions.
    unsafe { span(hold.place(), within) }
}

/// The same for a leased slot.
#[inline]
pub(crate) fn claimed<'a>(claim: &'a Claim, within: &Range<u64>) -> VolatileSlice<'a> {
    // SAFETY: the claim keeps the slot resident. Only `Lease` calls this, with CPU claims.
    unsafe { span(claim.place(), within) }
}

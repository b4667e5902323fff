//! Checked range arithmetic.

use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result};

/// The length of a range.
pub(crate) fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Rounds down to a multiple of `unit`.
pub(crate) fn floor(value: u64, unit: u64) -> u64 {
    value - value % unit
}

/// The whole units that a range touches: the start rounded down and the end rounded up.
pub(crate) fn cover(range: &Range<u64>, unit: u64) -> Range<u64> {
    floor(range.start, unit)..range.end.next_multiple_of(unit)
}

/// What two ranges share. Empty if they are apart.
pub(crate) fn intersect(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The shortest range that holds both.
pub(crate) fn hull(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// Whether `outer` holds all of `inner`.
pub(crate) fn contains(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The addresses of `len` bytes that start `offset` bytes into `whole`.
#[inline]
pub(crate) fn locate(
    operation: &'static str,
    whole: &Range<u64>,
    offset: u64,
    len: u64,
) -> Result<Range<u64>> {
    let size = self::len(whole);
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(whole.start + offset..whole.start + end),
        _ => Err(Error::OutOfBounds {
            operation,
            offset,
            len,
            size,
            row: None,
        }),
    }
}

/// The addresses of the offsets `bounds` in `whole`.
pub(crate) fn resolve(
    operation: &'static str,
    whole: &Range<u64>,
    bounds: impl RangeBounds<u64>,
) -> Result<Range<u64>> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len(whole).max(start),
    };
    if end < start {
        return Err(Error::invalid(
            "range",
            format!("it ends at {end}, before its start at {start}"),
        ));
    }
    locate(operation, whole, start, end - start)
}

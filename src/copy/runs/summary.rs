//! What one pass over a list of runs finds out.

use std::ops::Range;

use super::Run;
use crate::range::hull;

/// The figures of consecutive runs. Empty runs do not count.
#[derive(Clone, Default)]
pub(crate) struct Summary {
    pub runs: u64,
    pub bytes: u64,
    /// How many runs do not start on the GPU where the one before ends.
    pub spans: u64,
    /// From the lowest to the highest byte on each side.
    pub on_device: Range<u64>,
    pub(super) on_host: Range<u64>,
    /// Whether some destination does not lie above the one before, so that two may overlap.
    pub(super) may_overlap: bool,
    first: Run,
    last: Run,
}

impl Summary {
    #[inline]
    pub(super) fn of_run(run: Run) -> Self {
        Self {
            runs: u64::from(run.len > 0),
            bytes: run.len,
            spans: u64::from(run.len > 0),
            on_device: run.span(),
            on_host: run.on_host(),
            may_overlap: false,
            first: run,
            last: run,
        }
    }

    /// Returns the summary of these runs followed by those of `next`.
    #[inline]
    pub(super) fn then(self, next: Self, is_read: bool) -> Self {
        if next.runs == 0 {
            return self;
        }
        if self.runs == 0 {
            return next;
        }
        let adjoins = self.last.adjoins_on_device(&next.first);
        let descends = next.first.destination(is_read).start < self.last.destination(is_read).end;
        Self {
            runs: self.runs + next.runs,
            bytes: self.bytes + next.bytes,
            spans: self.spans + next.spans - u64::from(adjoins),
            on_device: hull(&self.on_device, &next.on_device),
            on_host: hull(&self.on_host, &next.on_host),
            may_overlap: self.may_overlap | next.may_overlap | descends,
            first: self.first,
            last: next.last,
        }
    }
}

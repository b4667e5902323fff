//! Many scattered ranges in one call: one fence for those in resident slots, and one wait for
//! those that go by the engine.

use std::ops::Range;

use super::{
    BufferState, HostData, Route,
    engine::{CopyBatch, STAGING_THRESHOLD},
    mapped,
};
use crate::{
    copy::{full_fence, store_fence},
    error::Result,
    range,
    window::SlotGuard,
};

/// Slots that a batch holds at once. Taking or dropping a hold drains the write-combining
/// buffers, as a fence does, so holds are kept for later ranges.
const HELD: usize = 32;

struct Batch<'t, 'd> {
    state: &'t BufferState,
    route: Route,
    holds: [Option<SlotGuard<'t>>; HELD],
    held: usize,
    queued: CopyBatch<'t, 'd>,
}

impl<'d> Batch<'_, 'd> {
    /// Fences what went through the window, and lets its slots go.
    fn release(&mut self) {
        if self.held > 0 {
            store_fence();
            self.holds[..self.held].fill_with(|| None);
            self.held = 0;
        }
    }

    /// Holds a resident slot with all of `span` in it, and returns its place among the holds.
    fn find(&mut self, span: &Range<u64>) -> Option<usize> {
        let covers = |hold: &SlotGuard| range::intersect(&hold.place().range, span) == *span;
        let known = self.holds[..self.held].iter().rposition(|hold| hold.as_ref().is_some_and(covers));
        known.or_else(|| {
            let hold = self.state.gpu().window.hit(self.state.region()?, span.start, span).filter(covers)?;
            if self.held == HELD {
                self.release();
            }
            self.holds[self.held] = Some(hold);
            self.held += 1;
            Some(self.held - 1)
        })
    }

    fn copy(&mut self, span: &Range<u64>, data: HostData<'d>) -> Result<()> {
        let (state, read, len) = (self.state, data.is_read(), data.len());
        let small = self.route != Route::Engine && state.suits_window(read, len);
        if small
            && self.queued.touches(span)
            && state.region().is_some_and(|region| region.is_resident(span.start))
        {
            self.release();
            self.queued.finish()?;
            full_fence();
        }
        if small
            && !self.queued.touches(span)
            && let Some(index) = self.find(span)
            && let Some(hold) = &self.holds[index]
        {
            data.copy_unfenced(mapped::held(hold, span));
            return Ok(());
        }
        self.release();
        if self.route == Route::Window || len >= STAGING_THRESHOLD {
            self.queued.finish()?;
            return state.copy_span(self.route, span, data).map(drop);
        }
        // This range goes by the engine, but later ones may find the slot.
        if let Some(region) = state.region().filter(|region| small && !region.is_resident(span.start)) {
            state.map_if_worthwhile(region, span.start, span);
        }
        self.queued.push(span.start, data)
    }
}

impl BufferState {
    /// Checks the offsets and lengths of a batch before any byte moves, and returns their total.
    pub(crate) fn check_batch(
        &self,
        verb: &'static str,
        mut ranges: impl Iterator<Item = (u64, usize)>,
    ) -> Result<u64> {
        ranges.try_fold(0, |total, (offset, len)| {
            self.prepare(&range::locate(verb, &self.range, offset, len as u64)?)?;
            Ok(total + len as u64)
        })
    }

    /// Copies ranges that `check_batch` has passed, with the effect of doing so in order.
    pub(crate) fn copy_batch<'d>(
        &self,
        total: u64,
        items: impl Iterator<Item = (u64, HostData<'d>)>,
    ) -> Result<()> {
        let route = self.handle.settings.route;
        let mut batch = Batch {
            state: self,
            route,
            holds: [const { None }; HELD],
            held: 0,
            queued: CopyBatch::new(&self.handle),
        };
        let (mut seen, mut done, mut written) = (0, 0, None);
        full_fence();
        let mut items = items.filter(|(_, data)| data.len() > 0);
        let copied: Result<()> = items.try_for_each(|(offset, data)| {
            let span = range::locate(data.verb(), &self.range, offset, data.len())?;
            written = (!data.is_read()).then_some(span.start);
            let in_order = batch.queued.is_empty();
            // What a failing range did counts only if nothing before it is still in doubt.
            batch
                .copy(&span, data)
                .map_err(|error| if in_order { error } else { error.without_progress() })?;
            seen += range::len(&span);
            if batch.queued.is_empty() {
                done = seen;
            }
            Ok(())
        });
        batch.release();
        let copied = copied.and_then(|()| batch.queued.finish());
        drop(batch);
        written.inspect(|&at| self.note_write(at));
        copied.map_err(|error| self.gpu().with_stats(error.after(done, total)))
    }
}

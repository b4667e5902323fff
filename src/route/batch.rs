//! Many scattered ranges in one call: one fence for those in resident slots, and one wait for
//! the small ones that go by the engine.

use std::ops::Range;

use super::{
    auto::{map_if_worthwhile, region_if_worthwhile, suits_window},
    copy_span,
    flush::record_write,
    mapped,
};
use crate::{
    copy::{HostData, full_fence, store_fence},
    engine::{CopyBatch, STAGING_THRESHOLD},
    error::Result,
    range,
    state::{BufferState, Route},
    window::SlotGuard,
};

/// Slots that a batch guards at once. Taking or dropping a guard drains the write-combining
/// buffers, as a fence does, so guards are kept for later ranges.
const MAX_GUARDS: usize = 32;

struct Batch<'t, 'd> {
    buffer: &'t BufferState,
    route: Route,
    guards: [Option<SlotGuard<'t>>; MAX_GUARDS],
    guarded: usize,
    queued: CopyBatch<'t, 'd>,
}

impl<'d> Batch<'_, 'd> {
    /// Fences what went through the window, and lets its slots go.
    fn release(&mut self) {
        if self.guarded > 0 {
            store_fence();
            self.guards[..self.guarded].fill_with(|| None);
            self.guarded = 0;
        }
    }

    /// Guards a resident slot with all of `span` in it, and returns its index among the guards.
    fn find(&mut self, span: &Range<u64>) -> Option<usize> {
        let covers = |guard: &SlotGuard| range::intersect(&guard.info().range, span) == *span;
        let known = self.guards[..self.guarded]
            .iter()
            .rposition(|guard| guard.as_ref().is_some_and(covers));
        known.or_else(|| {
            let guard = self
                .buffer
                .gpu()
                .window
                .hit(self.buffer.region()?, span.start, span)
                .filter(covers)?;
            if self.guarded == MAX_GUARDS {
                self.release();
            }
            self.guards[self.guarded] = Some(guard);
            self.guarded += 1;
            Some(self.guarded - 1)
        })
    }

    fn copy(&mut self, span: &Range<u64>, data: HostData<'d>) -> Result<()> {
        let buffer = self.buffer;
        let read = data.is_read();
        let len = data.len();
        let small = self.route != Route::Engine && suits_window(buffer, read, len);
        if small
            && self.queued.touches(span)
            && buffer
                .region()
                .is_some_and(|region| region.is_resident(span.start))
        {
            self.release();
            self.queued.finish()?;
            full_fence();
        }
        if small
            && !self.queued.touches(span)
            && let Some(index) = self.find(span)
            && let Some(guard) = &self.guards[index]
        {
            data.copy_unfenced(mapped::guarded(guard, span));
            return Ok(());
        }
        self.release();
        if self.route == Route::Window
            || len >= STAGING_THRESHOLD
            || buffer.handle.engine().stages(&data)
        {
            self.queued.finish()?;
            return copy_span(buffer, self.route, span, data).map(drop);
        }
        // This range goes by the engine, but later ones may find the slot.
        if let Some(region) = small.then(|| region_if_worthwhile(buffer, span)).flatten()
            && !region.is_resident(span.start)
        {
            map_if_worthwhile(buffer, region, span.start, span);
        }
        self.queued.push(span.start, data)
    }
}

/// Checks the offsets and lengths of a batch before any byte moves, and returns their total.
pub(crate) fn check_batch(
    buffer: &BufferState,
    verb: &'static str,
    mut ranges: impl Iterator<Item = (u64, usize)>,
) -> Result<u64> {
    ranges.try_fold(0, |total, (offset, len)| {
        buffer.prepare(&range::locate(verb, &buffer.range, offset, len as u64)?)?;
        Ok(total + len as u64)
    })
}

/// Copies ranges that `check_batch` has passed, with the effect of doing so in order.
pub(crate) fn copy_batch<'d>(
    buffer: &BufferState,
    total: u64,
    items: impl Iterator<Item = (u64, HostData<'d>)>,
) -> Result<()> {
    let route = buffer.handle.settings.route;
    let mut batch = Batch {
        buffer,
        route,
        guards: [const { None }; MAX_GUARDS],
        guarded: 0,
        queued: CopyBatch::new(buffer.handle.engine()),
    };
    let mut seen = 0;
    let mut done = 0;
    let mut written = None;
    full_fence();
    let mut items = items.filter(|(_, data)| data.len() > 0);
    let copied: Result<()> = items.try_for_each(|(offset, data)| {
        let span = range::locate(data.verb(), &buffer.range, offset, data.len())?;
        written = (!data.is_read()).then_some(span.start);
        let in_order = batch.queued.is_empty();
        // A failed range's partial progress counts only if every range before it is known to be
        // done.
        batch.copy(&span, data).map_err(|error| {
            if in_order {
                error
            } else {
                error.without_progress()
            }
        })?;
        seen += range::len(&span);
        if batch.queued.is_empty() {
            done = seen;
        }
        Ok(())
    });
    batch.release();
    let copied = copied.and_then(|()| batch.queued.finish());
    drop(batch);
    if let Some(at) = written {
        record_write(at);
    }
    copied.map_err(|error| buffer.gpu().with_stats(error.after(done, total)))
}

//! Many scattered ranges of one buffer in one call.
//!
//! A short batch goes through resident slots where it finds them, with one fence for them all. The
//! rest of it, and all of a long batch, goes to the engine.

use std::ops::Range;

use super::{
    auto::{map_if_worthwhile, region_if_worthwhile, suits_window},
    copy_span,
    flush::record_write,
    mapped,
};
use crate::{
    copy::{HostData, RunList, full_fence, store_fence},
    error::Result,
    range,
    state::{BufferState, Route},
    window::SlotGuard,
};

/// Slots that a batch guards at once. Taking or dropping a guard drains the write-combining
/// buffers, as a fence does, so guards are kept for later ranges.
const MAX_GUARDS: usize = 32;
/// The window route takes a longer batch in the order of its addresses, so that it maps each slot
/// once.
const LONGEST_UNSORTED: usize = 64;

/// The resident slots that a batch has copied through, and not yet fenced.
struct Guards<'a> {
    buffer: &'a BufferState,
    guards: [Option<SlotGuard<'a>>; MAX_GUARDS],
    guarded: usize,
}

impl<'a> Guards<'a> {
    fn new(buffer: &'a BufferState) -> Self {
        full_fence();
        Self {
            buffer,
            guards: [const { None }; MAX_GUARDS],
            guarded: 0,
        }
    }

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
        let covers = |guard: &SlotGuard| range::contains(&guard.info().range, span);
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

    /// Copies a run if it is small and in a resident slot, and says whether it has. If not, it
    /// holds no guard any more.
    #[inline]
    fn try_copy(&mut self, span: &Range<u64>, data: HostData) -> bool {
        if suits_window(self.buffer, data.is_read(), data.len())
            && let Some(index) = self.find(span)
            && let Some(guard) = &self.guards[index]
        {
            data.copy_unfenced(mapped::guarded(guard, span));
            return true;
        }
        self.release();
        false
    }
}

impl Drop for Guards<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

/// Whether it is quicker to ask about each of the buffer's allocations than about each run.
fn is_long(buffer: &BufferState, runs: &RunList) -> bool {
    runs.count() >= buffer.memory.segments.len()
}

/// Readies every run for access. In a long batch that is mostly settled for them all at once.
fn prepare(buffer: &BufferState, runs: &RunList) -> Result<()> {
    let hull = &runs.summary().on_device;
    if is_long(buffer, runs) && buffer.check_live(hull).is_ok() && buffer.swaps.have_ended(hull)? {
        return Ok(());
    }
    runs.iter().try_for_each(|run| buffer.prepare(&run.span()))
}

fn copy_by_engine(buffer: &BufferState, route: Route, runs: RunList) -> Result<()> {
    let admits = |span: &Range<u64>| buffer.admits_kernel(span, runs.is_read());
    let engine = buffer.handle.engine_for(route).with_kernel_if(|| {
        (is_long(buffer, &runs) && admits(&runs.summary().on_device))
            || runs.iter().all(|run| admits(&run.span()))
    });
    engine.copy_runs(runs)
}

fn copy_by_window(buffer: &BufferState, mut runs: RunList) -> Result<()> {
    let total = runs.summary().bytes;
    let is_in_order = runs.count() <= LONGEST_UNSORTED;
    if !is_in_order {
        runs.make_disjoint();
        runs.sort_by_address();
    }
    let mut guards = Guards::new(buffer);
    let mut done = 0;
    for index in 0..runs.count() {
        let Some((span, mut data)) = runs.data(index) else {
            continue;
        };
        if !guards.try_copy(&span, data.reborrow()) {
            copy_span(buffer, Route::Window, &span, data)
                .map_err(|error| error.after(done, total).with_progress_if(is_in_order))?;
        }
        done += range::len(&span);
    }
    Ok(())
}

/// Copies the runs that are in resident slots, and gives the others to the engine.
fn copy_by_both(buffer: &BufferState, mut runs: RunList) -> Result<()> {
    let total = runs.summary().bytes;
    let mut guards = Guards::new(buffer);
    let mut copy_hit = |runs: &mut RunList, index| {
        let run = runs.data(index);
        run.is_none_or(|(span, data)| guards.try_copy(&span, data))
    };
    // Up to the first miss the runs go in order, so nobody need look for overlaps.
    let Some(first_miss) = (0..runs.count()).find(|&index| !copy_hit(&mut runs, index)) else {
        return Ok(());
    };
    runs.select(first_miss..runs.count());
    let done = total - runs.summary().bytes;
    let is_in_order = !runs.make_disjoint();
    let mut misses = Vec::new();
    for index in 0..runs.count() {
        if !copy_hit(&mut runs, index) {
            misses.push(index);
            map_for_later(buffer, runs.is_read(), &runs.get(index).span());
        }
    }
    drop(guards);
    runs.select(misses);
    let copied = copy_by_engine(buffer, Route::Auto, runs);
    copied.map_err(|error| error.with_progress_if(is_in_order).after(done, total))
}

/// Records a run that goes by the engine, and maps its slot if later ones would gain.
fn map_for_later(buffer: &BufferState, is_read: bool, span: &Range<u64>) {
    if suits_window(buffer, is_read, range::len(span))
        && let Some(region) = region_if_worthwhile(buffer, span)
        && !region.is_resident(span.start)
    {
        map_if_worthwhile(buffer, region, span.start, span);
    }
}

/// Whether resident slots would be the faster way. A crossover that the user has set decides that
/// by the runs' mean length.
fn suits_slots(buffer: &BufferState, runs: &RunList) -> bool {
    let summary = runs.summary();
    if let Some(crossover) = buffer.handle.settings.crossover(runs.is_read()) {
        return summary.bytes / summary.runs <= crossover;
    }
    let costs = &buffer.gpu().costs;
    let by_window = costs.window_batch(runs.is_read(), summary.runs, summary.bytes);
    let engine = buffer.handle.engine_for(Route::Auto);
    !engine.beats(summary, by_window)
}

/// Copies runs that are within the buffer, with the effect of doing so in order.
pub(crate) fn copy_batch(buffer: &BufferState, route: Route, runs: RunList) -> Result<()> {
    let summary = runs.summary();
    if summary.runs == 0 {
        return Ok(());
    }
    prepare(buffer, &runs)?;
    if !runs.is_read() {
        record_write(summary.on_device.start);
    }
    let copied = match route {
        Route::Window => copy_by_window(buffer, runs),
        Route::Auto if suits_slots(buffer, &runs) => copy_by_both(buffer, runs),
        Route::Auto | Route::Engine => copy_by_engine(buffer, route, runs),
    };
    copied.map_err(|error| buffer.gpu().with_stats(error))
}

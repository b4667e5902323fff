//! The auto route.
//!
//! A resident slot beats the engine up to a crossover size. A slot that is not resident costs as
//! much as many engine copies, so it is mapped only once that many have gone to its page. Nothing
//! here waits for a lease or for space: the engine is always there.

use std::{
    ops::Range,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{flush::last_write, mapped, window};
use crate::{
    backend::Cpu,
    copy::HostData,
    error::{Error, Result},
    process::report,
    range,
    state::{
        BufferState, GpuState, Route,
        costs::{READ_CROSSOVER, SEQUENTIAL, WRITE_CROSSOVER},
    },
    window::{Region, SlotGuard},
};

/// How many threads make a resident write faster before the engine's own threads catch up.
const USEFUL_THREADS: u64 = 8;

fn report_fallback(error: &Error) {
    let error = error.to_string();
    report(move || tracing::debug!(%error, "fallback: no slot, so auto uses the engine"));
}

/// Whether a resident slot would beat the engine at this copy.
#[inline]
pub(super) fn suits_window(buffer: &BufferState, read: bool, len: u64) -> bool {
    let settings = &buffer.handle.settings;
    let gpu = buffer.gpu();
    let bounds = if read {
        READ_CROSSOVER
    } else {
        WRITE_CROSSOVER
    };
    if let Some(crossover) = settings.crossover(read) {
        return len <= crossover;
    }
    len <= bounds.start
        || match gpu.costs.crossover(read) {
            // One thread keeps up with the engine, so several do at several times the size.
            crossover if !read && crossover == bounds.end => {
                let threads = USEFUL_THREADS.min(settings.threads as u64 + 1);
                len <= crossover.max((threads * crossover).min(gpu.window.budget() / 4))
            }
            crossover => len <= crossover,
        }
}

/// Whether a long run of such writes is faster through slots that are each used once.
pub(crate) fn suits_scan(buffer: &BufferState, len: u64) -> bool {
    len <= SEQUENTIAL && suits_window(buffer, false, len)
}

pub(super) fn copy_auto(
    buffer: &BufferState,
    span: &Range<u64>,
    mut data: HostData,
) -> Result<Route> {
    let mut at = span.start;
    if suits_window(buffer, data.is_read(), data.len())
        && let Some(region) = region_if_worthwhile(buffer, span)
    {
        at = if data.len() > WRITE_CROSSOVER.end {
            slide_if_worthwhile(buffer, region, span, &mut data)
        } else {
            copy_through_slots(buffer, region, span, &mut data)
        };
    }
    if at == span.end {
        return Ok(Route::Window);
    }
    let started = Instant::now();
    buffer
        .handle
        .engine()
        .copy(at, data)
        .map_err(|error| error.after(at - span.start, range::len(span)))?;
    buffer
        .gpu()
        .costs
        .record_engine_copy(span.end - at, started.elapsed());
    Ok(Route::Engine)
}

/// Copies on this thread as far as slots are resident or worth mapping, and returns how far.
fn copy_through_slots(
    buffer: &BufferState,
    region: &Region<Cpu>,
    span: &Range<u64>,
    data: &mut HostData,
) -> u64 {
    let gpu = buffer.gpu();
    let read = data.is_read();
    let mut at = span.start;
    let timed_from = if read {
        READ_CROSSOVER.start
    } else {
        WRITE_CROSSOVER.start
    };
    while at < span.end
        && let Some(guard) = gpu
            .window
            .hit(region, at, span)
            .or_else(|| map_if_worthwhile(buffer, region, at, span))
    {
        let memory = mapped::guarded(&guard, &(at..span.end));
        let bytes = memory.len() as u64;
        let started = (bytes >= timed_from).then(Instant::now);
        data.take(bytes).copy(memory);
        if let Some(started) = started {
            gpu.costs.record_window_copy(read, bytes, started.elapsed());
        }
        at += bytes;
    }
    at
}

/// Copies the whole span through slots with worker threads if that is worthwhile. Returns how
/// far it came.
fn slide_if_worthwhile(
    buffer: &BufferState,
    region: &Region<Cpu>,
    span: &Range<u64>,
    data: &mut HostData,
) -> u64 {
    let resident = region.is_resident(span.start) && region.is_resident(span.end - 1);
    if !resident && !is_worth_mapping(buffer, region, span) {
        return span.start;
    }
    match window::slide(
        &buffer.handle,
        region,
        span,
        data.reborrow(),
        Duration::ZERO,
    ) {
        Ok(()) => span.end,
        Err(error) => {
            report_fallback(&error);
            span.start
        }
    }
}

/// Returns the buffer's region. A buffer that has not needed one yet gets it only once its own
/// small engine copies have cost as much as that will, and this one's page is worth a slot.
#[inline]
pub(super) fn region_if_worthwhile<'a>(
    buffer: &'a BufferState,
    span: &Range<u64>,
) -> Option<&'a Region<Cpu>> {
    if buffer.cpu.get().is_none() {
        attach_if_worthwhile(buffer, span);
    }
    buffer.region()
}

#[cold]
fn attach_if_worthwhile(buffer: &BufferState, span: &Range<u64>) {
    let gpu = buffer.gpu();
    let attach_time = || {
        gpu.backends
            .attach_time(&buffer.memory, buffer.handle.settings.backend)
    };
    let attach_time = *buffer.attach_time.get_or_init(attach_time);
    let copies = buffer.copies_before_attach.fetch_add(1, Relaxed) + 1;
    let has_paid = buffer.handle.settings.map_after.is_some()
        || copies >= gpu.costs.engine_copies_in(attach_time);
    if (attach_time.is_zero() || (miss_pays_for_slot(buffer, span) && has_paid))
        && buffer
            .cpu(Duration::ZERO)
            .inspect_err(report_fallback)
            .is_err()
    {
        buffer.copies_before_attach.store(0, Relaxed);
        gpu.costs.forget_misses(span.start, gpu.window.page());
    }
}

/// Records a copy that found no slot. Says whether the recent ones to its page have cost as much as
/// a slot would.
fn miss_pays_for_slot(buffer: &BufferState, span: &Range<u64>) -> bool {
    let GpuState { window, costs, .. } = buffer.gpu();
    let memory = window
        .capacity()
        .map_or(u64::MAX, |slots| (slots / 2).max(1));
    let needed = match buffer.handle.settings.map_after {
        Some(copies) => copies.into(),
        None => costs.break_even(window.slot_cost()),
    };
    costs.record_miss(span, window.page(), memory) >= needed
}

/// Records a copy that found no slot. Says whether its page is in repeated use, or a scan of
/// small writes has just run off the end of a slot into it.
fn is_worth_mapping(buffer: &BufferState, region: &Region<Cpu>, span: &Range<u64>) -> bool {
    let GpuState { window, costs, .. } = buffer.gpu();
    let is_scanning = span.start.is_multiple_of(window.page())
        && span
            .start
            .checked_sub(last_write())
            .is_some_and(|behind| (1..=SEQUENTIAL).contains(&behind))
        && range::len(span) <= SEQUENTIAL
        && region.is_resident(span.start - 1);
    let worthwhile = miss_pays_for_slot(buffer, span) || is_scanning;
    if worthwhile {
        costs.forget_misses(span.start, window.page());
    }
    worthwhile
}

/// Maps the slot at `at`, for a copy over `span`, if that is worth it.
#[cold]
pub(super) fn map_if_worthwhile<'a>(
    buffer: &'a BufferState,
    region: &Region<Cpu>,
    at: u64,
    span: &Range<u64>,
) -> Option<SlotGuard<'a>> {
    if !is_worth_mapping(buffer, region, &(at..span.end)) {
        return None;
    }
    let guard = buffer
        .gpu()
        .window
        .acquire(region, at, span, Duration::ZERO);
    guard.inspect_err(report_fallback).ok()
}

//! A buffer as transfers see it: its checks, and the order of its copies.

use std::{
    cell::Cell,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
};

use super::{GpuState, HostData, Route, Settings, costs::READ_CROSSOVER, mapped};
use crate::{
    backend::{Access, Backend, Source},
    device::{Event, Memory},
    error::{Error, Result},
    process::{lock, report},
    range,
    window::{Kind, Layout, Region, SlotGuard},
};

thread_local! {
    /// Where this thread last wrote through a window: a slot that `flush` can find without a lock.
    static LAST_WRITE: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn last_write() -> u64 {
    LAST_WRITE.get()
}

/// One opening of a GPU.
pub(crate) struct GpuHandle {
    pub(crate) gpu: Arc<GpuState>,
    pub(crate) settings: Settings,
}

/// How the CPU reaches a buffer.
pub(crate) struct CpuAccess {
    pub(crate) backend: Backend,
    pub(crate) region: Arc<Region>,
    pub(crate) source: Arc<dyn Source>,
}

/// Fields drop in order, after the slots: the back end's hold on the memory, the memory, the GPU.
pub(crate) struct BufferState {
    /// Or why no back end maps the buffer.
    cpu: Result<CpuAccess, String>,
    /// Copies on callers' streams that may not have ended, and whether there are any.
    swaps: Mutex<Vec<(Range<u64>, Arc<Event>)>>,
    swapping: AtomicBool,
    /// Odd while a cursor holds bytes read ahead. A change then makes it even.
    version: AtomicU64,
    /// How many ranges of it are open to a NIC.
    pub(crate) nic_users: AtomicU64,
    /// The bytes that count as allocated by us.
    allocated: u64,
    pub(crate) range: Range<u64>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) handle: Arc<GpuHandle>,
}

impl BufferState {
    pub(crate) fn new(handle: Arc<GpuHandle>, memory: Memory, ours: bool) -> Self {
        let gpu = &handle.gpu;
        let attached = gpu.backends.attach(&memory.segments, handle.settings.backend, Access::ReadWrite);
        let cpu = attached.map(|(backend, source)| {
            let region = gpu.window.add_region(cpu_layout(&memory, gpu.window.page()), source.clone());
            CpuAccess { backend, region, source }
        });
        if let Err(reasons) = &cpu {
            report(|| tracing::info!(address = memory.range.start, reasons, "fallback: no window"));
        }
        let allocated = if ours { range::len(&memory.range) } else { 0 };
        gpu.allocated.fetch_add(allocated, Relaxed);
        let (range, memory) = (memory.range.clone(), Arc::new(memory));
        Self {
            cpu,
            swaps: Mutex::default(),
            swapping: false.into(),
            version: 0.into(),
            nic_users: 0.into(),
            allocated,
            range,
            memory,
            handle,
        }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &GpuState {
        &self.handle.gpu
    }

    #[inline]
    pub(crate) fn cpu(&self) -> Result<&CpuAccess> {
        self.cpu.as_ref().map_err(|reasons| Error::NoWindow { reasons: reasons.clone() })
    }

    #[inline]
    pub(super) fn region(&self) -> Option<&Arc<Region>> {
        self.cpu.as_ref().ok().map(|cpu| &cpu.region)
    }

    /// Checks that adopted memory is still what was adopted.
    #[inline]
    pub(crate) fn check_live(&self, span: &Range<u64>) -> Result<()> {
        if self.memory.owner.is_some() {
            return Ok(());
        }
        let segments = &self.memory.segments[Memory::segment_index(&self.memory.segments, span.start)..];
        let mut touched = segments.iter().take_while(|segment| segment.range.start < span.end);
        let freed =
            touched.find(|segment| self.gpu().device.allocation_id(segment.range.start) != Some(segment.id));
        freed.map_or(Ok(()), |segment| Err(Error::Freed { address: segment.range.start }))
    }

    /// Readies a checked range for access: it is live, and earlier swaps on it have ended.
    #[inline]
    pub(crate) fn prepare(&self, span: &Range<u64>) -> Result<()> {
        self.check_live(span)?;
        if self.swapping.load(Acquire) { self.await_swaps(span) } else { Ok(()) }
    }

    #[cold]
    fn await_swaps(&self, span: &Range<u64>) -> Result<()> {
        let overlaps = |range: &Range<u64>| !range::intersect(range, span).is_empty();
        let earlier: Vec<_> = lock(&self.swaps)
            .iter()
            .filter(|(range, _)| overlaps(range))
            .map(|(_, done)| done.clone())
            .collect();
        earlier.iter().try_for_each(|done| done.wait())?;
        self.track_swap(None);
        Ok(())
    }

    /// Forgets the swaps that have ended, and remembers a new one.
    pub(crate) fn track_swap(&self, new: Option<(Range<u64>, Arc<Event>)>) {
        let mut swaps = lock(&self.swaps);
        // Asking after every swap on each new one would make a long queue quadratic.
        if new.is_none() || swaps.len().is_power_of_two() {
            swaps.retain(|(_, done)| !done.is_done().unwrap_or(false));
        }
        swaps.extend(new);
        self.swapping.store(!swaps.is_empty(), Release);
    }

    /// Tells cursors that what they read ahead may be stale.
    #[inline]
    pub(crate) fn note_change(&self) {
        let version = self.version.load(SeqCst);
        if version % 2 == 1 {
            _ = self.version.compare_exchange(version, version + 1, SeqCst, Relaxed);
        }
    }

    /// A version that holds until the next change.
    pub(crate) fn watch(&self) -> u64 {
        self.version.fetch_or(1, SeqCst) | 1
    }

    #[inline]
    pub(crate) fn is_unchanged_since(&self, version: u64) -> bool {
        self.version.load(SeqCst) == version
    }

    /// Whether a CPU lease, a swap or a NIC could write to `span` without a call to `note_change`.
    pub(crate) fn may_change_unseen(&self, span: &Range<u64>) -> bool {
        self.nic_users.load(SeqCst) > 0
            || self.swapping.load(Acquire)
            || self.region().is_some_and(|region| self.gpu().window.is_leased(region, span))
    }

    /// Copies at an offset, and says which route did it.
    #[inline]
    pub(crate) fn copy(&self, route: Route, offset: u64, data: HostData) -> Result<Route> {
        let span = range::locate(data.verb(), &self.range, offset, data.len())?;
        if span.is_empty() {
            return Ok(if route == Route::Window { route } else { Route::Engine });
        }
        self.prepare(&span)?;
        let writes = !data.is_read();
        let copied = match self.small_hit(route, &span, !writes) {
            Some(hold) => {
                data.copy(mapped::held(&hold, &span));
                Ok(Route::Window)
            }
            None => self.copy_span(route, &span, data).map_err(|error| self.gpu().with_stats(error)),
        };
        if writes {
            self.note_write(span.start);
        }
        copied
    }

    /// The shortest path, for a few bytes within one resident page.
    #[inline]
    fn small_hit(&self, route: Route, span: &Range<u64>, read: bool) -> Option<SlotGuard<'_>> {
        let (window, len) = (&self.gpu().window, range::len(span));
        let tiny = len < READ_CROSSOVER.start && (span.start ^ (span.end - 1)) < window.page();
        let wanted =
            tiny && (route == Route::Window || (route == Route::Auto && self.suits_window(read, len)));
        window.hit(self.region().filter(|_| wanted)?, span.start, span)
    }

    #[inline]
    pub(super) fn note_write(&self, at: u64) {
        LAST_WRITE.set(at);
        self.note_change();
    }

    #[inline(never)]
    pub(super) fn copy_span(&self, route: Route, span: &Range<u64>, data: HostData) -> Result<Route> {
        match route {
            Route::Auto => self.copy_auto(span, data),
            Route::Window => self
                .handle
                .slide(&self.cpu()?.region, span, data, self.handle.settings.timeout)
                .map(|()| route),
            Route::Engine => self.handle.copy_by_engine(span.start, data).map(|()| route),
        }
    }

    /// Copies from another buffer of the same GPU.
    pub(crate) fn copy_from(&self, offset: u64, source: &Self, from: &Range<u64>) -> Result<()> {
        let to = range::locate("copy", &self.range, offset, range::len(from))?;
        if !Arc::ptr_eq(&self.handle.gpu, &source.handle.gpu) {
            return Err(Error::invalid("source", "it is on another GPU; copy through host memory"));
        }
        if !range::intersect(&to, from).is_empty() {
            return Err(Error::invalid("source", "it overlaps the destination; copy through another buffer"));
        }
        if to.is_empty() {
            return Ok(());
        }
        self.prepare(&to).and_then(|()| source.prepare(from))?;
        let copied = self.handle.copy_within_device(to.start, from.start, range::len(from));
        self.note_change();
        copied
    }

    /// Returns once every finished write has reached the GPU. One read through any slot pushes
    /// them all; with no slot resident, each was flushed when it was undone.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        let (window, last) = (&self.gpu().window, LAST_WRITE.get());
        let Some(region) = self.region() else { return Ok(()) };
        if let Some(hold) = window.peek(region, last).or_else(|| window.hold_any(region)) {
            let part = range::intersect(&self.range, &hold.place().range);
            self.check_live(&part)?;
            // Writes are fenced when they return, and taking the hold keeps this load behind that.
            mapped::held(&hold, &part).read_back();
        }
        Ok(())
    }
}

impl Drop for BufferState {
    fn drop(&mut self) {
        if let Some(region) = self.region() {
            self.gpu().window.remove_region(region);
        }
        self.gpu().allocated.fetch_sub(self.allocated, Relaxed);
        self.gpu().staging.reap();
    }
}

/// The seams between allocations, which no slot may cross.
pub(crate) fn seams(memory: &Memory) -> Vec<u64> {
    memory.segments.iter().skip(1).map(|segment| segment.range.start).collect()
}

/// A page that the buffer only partly covers may hold another adopted buffer too. It gets a slot
/// of its own, since a pin that overlaps a longer one keeps all of that one mapped.
pub(crate) fn cpu_layout(memory: &Memory, page: u64) -> Layout {
    let Range { start, end } = memory.range;
    let mut cuts = seams(memory);
    cuts.extend([start.next_multiple_of(page), range::floor(end, page)]);
    Layout { kind: Kind::Cpu, range: start..end, cuts, cached: true }
}

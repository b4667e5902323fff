//! Access past the window, for benchmarks and self-tests. The `gdr-window` command measures its
//! baselines with these. Other programs want [`Buffer`] and its leases.
#![allow(unsafe_code)]

use std::{any::Any, io, marker::PhantomData, ops::Range};

use gdrcopy_sys::{Gdrapi, gdr_mh_t};

use super::{buffer::Buffer, gpu::Gpu};
use crate::{
    backend::{MapError, Placement, Shortage, Slot, gdrcopy::GdrcopySlot},
    copy::{HostData, Routine, VolatileSlice},
    error::{Error, Result},
    process::ProcessLocal,
    range, route,
};

/// Returns the names of the copy routines that this CPU can run, fastest first.
pub fn routines() -> impl Iterator<Item = &'static str> {
    Routine::available().map(|routine| routine.name)
}

/// Does the host's half of a bulk write by the engine: the same threads copy `bytes` into the same
/// staging buffers, and nothing goes to the GPU. It works as a write of 56 MiB or more does,
/// whatever the length.
///
/// # Errors
///
/// [`Error::PageLock`] if there is no staging buffer; or this is a forked child.
pub fn fill_staging(gpu: &Gpu, bytes: &[u8]) -> Result<()> {
    gpu.handle
        .get()?
        .engine()
        .stage_only(HostData::Write(bytes))
}

/// Does the host's half of a bulk read. `out` gets whatever the staging buffers hold.
///
/// # Errors
///
/// Those of [`fill_staging`].
pub fn empty_staging(gpu: &Gpu, out: &mut [u8]) -> Result<()> {
    gpu.handle.get()?.engine().stage_only(HostData::Read(out))
}

/// One mapping straight from the back end, as a program without this library would make it.
///
/// **It does not count against the budget,** so the caller must keep BAR1 from filling.
///
/// # Errors
///
/// Each copy starts at the slot's first byte. It fails if it does not fit, or in a forked child.
#[derive(derive_more::Debug)]
#[debug("BareSlot({span:#x?})")]
pub struct BareSlot<'a> {
    slot: ProcessLocal<Box<dyn Slot>>,
    span: Range<u64>,
    routine: Option<&'static Routine>,
    _buffer: PhantomData<&'a Buffer>,
}

impl<'a> BareSlot<'a> {
    /// Maps the pages of `len` bytes at `offset`, in a buffer from [`Gpu::alloc`].
    ///
    /// # Errors
    ///
    /// The range is empty or out of bounds; the buffer has no window, or was adopted;
    /// or [`Error::BarFull`], at once.
    pub fn new(buffer: &'a Buffer, offset: u64, len: u64) -> Result<Self> {
        let state = buffer.state.get()?;
        let span = range::locate("map", &state.range, offset, len)?;
        let gpu = state.gpu();
        if span.is_empty() || state.memory.segments.len() != 1 || state.memory.is_adopted {
            return Err(Error::invalid(
                "range",
                "a bare slot needs bytes of one allocation that its buffer owns",
            ));
        }
        let pages = range::cover(&span, gpu.window.page());
        let slot = state
            .cpu(state.handle.settings.timeout)?
            .source
            .map(pages.clone())
            .map_err(|error| match error {
                MapError::Refused(Shortage { limit, cause }) => Error::BarFull {
                    requested: range::len(&pages),
                    cause,
                    limit,
                    bar1: gpu.window.bar1(),
                    stats: Box::new(gpu.stats()),
                },
                MapError::Failed(error) => error,
            })?;
        Ok(Self {
            slot: ProcessLocal::new(slot),
            span,
            routine: None,
            _buffer: PhantomData,
        })
    }

    /// Makes `write` and `read` use one of the [`routines`]. Any other name selects the fastest.
    #[must_use]
    pub fn with_routine(mut self, name: &str) -> Self {
        self.routine = Routine::available().find(|routine| routine.name == name);
        self
    }

    /// Returns the slot's memory, after checking that `len` bytes fit.
    fn memory(&self, operation: &'static str, len: usize) -> Result<VolatileSlice<'_>> {
        let start = self.slot.get()?.translation().translate(self.span.start);
        range::locate(operation, &self.span, 0, len as u64)?;
        // SAFETY: the slot maps the span for as long as `self` lives.
        let memory = unsafe { VolatileSlice::new(start, range::len(&self.span)) };
        Ok(self.routine.map_or(memory, |routine| memory.using(routine)))
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        range::len(&self.span) as usize
    }

    /// The address of its first byte. The rules of [`View::as_mut_ptr`](crate::View::as_mut_ptr)
    /// apply.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(
            self.slot.translation().translate(self.span.start) as usize
        )
    }

    /// Writes with this library's routine. See [the errors](Self#errors).
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.memory("write", bytes.len())
            .map(|memory| HostData::Write(bytes).copy(memory))
    }

    /// Reads with this library's routine. See [the errors](Self#errors).
    pub fn read(&self, out: &mut [u8]) -> Result<()> {
        self.memory("read", out.len())
            .map(|memory| HostData::Read(out).copy(memory))
    }

    /// Waits until writes have reached the GPU. See [the errors](Self#errors).
    pub fn flush(&self) -> Result<()> {
        self.memory("flush", 0).map(VolatileSlice::flush)
    }

    /// Runs one of gdrcopy's copy routines, if gdrcopy mapped the slot.
    fn with_gdrcopy(
        &self,
        name: &'static str,
        copy: impl FnOnce(&Gdrapi, gdr_mh_t) -> i32,
    ) -> Result<bool> {
        let slot: &dyn Any = &**self.slot;
        match slot
            .downcast_ref()
            .map(GdrcopySlot::handle)
            .map(|(api, handle)| copy(api, handle))
        {
            None => Ok(false),
            Some(0) => Ok(true),
            Some(errno) => Err(Error::call(name, io::Error::from_raw_os_error(errno))),
        }
    }

    /// Writes with `gdr_copy_to_mapping`. If another back end mapped the slot, it does nothing and
    /// returns `false`. See [the errors](Self#errors).
    pub fn gdrcopy_write(&self, bytes: &[u8]) -> Result<bool> {
        let mapped = self.memory("write", bytes.len())?.as_ptr();
        // SAFETY: the handle is mapped, and the bytes fit.
        self.with_gdrcopy("gdr_copy_to_mapping", |api, handle| unsafe {
            api.gdr_copy_to_mapping(handle, mapped.cast(), bytes.as_ptr().cast(), bytes.len())
        })
    }

    /// Reads with `gdr_copy_from_mapping`. Otherwise as [`gdrcopy_write`](Self::gdrcopy_write).
    pub fn gdrcopy_read(&self, out: &mut [u8]) -> Result<bool> {
        let mapped = self.memory("read", out.len())?.as_ptr();
        // SAFETY: the handle is mapped, and the bytes fit.
        self.with_gdrcopy("gdr_copy_from_mapping", |api, handle| unsafe {
            api.gdr_copy_from_mapping(handle, out.as_mut_ptr().cast(), mapped.cast(), out.len())
        })
    }
}

/// Having a `Drop` makes the borrow last until the slot is unmapped, so that the memory outlives
/// it.
impl Drop for BareSlot<'_> {
    fn drop(&mut self) {}
}

/// Reads through read-only slots that slide within the budget, and unmaps them afterwards.
///
/// The driver spends real BAR1 space on these even where it otherwise keeps all memory mapped. So
/// they show on a large-BAR card what sliding does on a small one.
///
/// # Errors
///
/// Those [of a copy](Buffer#errors-of-a-copy); or the back end has no read-only slots, as gdrcopy
/// has none.
pub fn read_through_read_only_slots(buffer: &Buffer, offset: u64, out: &mut [u8]) -> Result<()> {
    let state = buffer.state.get()?;
    let span = range::locate("read", &state.range, offset, out.len() as u64)?;
    let cpu = state.cpu(state.handle.settings.timeout)?;
    let handle = &state.handle;
    let reasons = format!("{}: it has no read-only mappings", cpu.backend);
    let source = cpu
        .source
        .placed(Placement::ReadOnly)
        .ok_or(Error::NoWindow { reasons })?;
    state.prepare(&span)?;
    let read = |region: &_| {
        route::slide(
            handle,
            region,
            &span,
            HostData::Read(out),
            handle.settings.timeout,
        )
    };
    state.gpu().with_region(&state.memory, source, read)
}

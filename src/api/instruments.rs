//! Hooks for this package's benchmarks and self-test. They are not part of its public interface,
//! and may change in any release.
#![allow(unsafe_code)]

use std::{io, marker::PhantomData, ops::Range};

use super::buffer::Buffer;
use crate::{
    backend::{Access, MapError, Slot},
    copy::{Routine, VolatileSlice},
    error::{Error, Result},
    range,
    transfer::{HostData, cpu_layout},
};

/// The names of the copy routines that this CPU can run, fastest first.
pub fn routines() -> impl Iterator<Item = &'static str> {
    Routine::available().map(|routine| routine.name)
}

/// One slot straight from the back end, outside the budget: what a user without this library
/// would make. The caller keeps the total within the budget.
pub struct BareSlot<'a> {
    slot: Box<dyn Slot>,
    span: Range<u64>,
    routine: Option<&'static Routine>,
    _buffer: PhantomData<&'a Buffer>,
}

impl<'a> BareSlot<'a> {
    /// Maps the pages of `len` bytes at `offset`, in a buffer from `Gpu::alloc`.
    pub fn new(buffer: &'a Buffer, offset: u64, len: u64) -> Result<Self> {
        let state = buffer.state.get()?;
        let span = range::locate("map", &state.range, offset, len)?;
        if span.is_empty() || state.memory.segments.len() != 1 {
            return Err(Error::invalid("range", "a bare slot needs bytes of one allocation"));
        }
        let slot =
            state.cpu()?.source.make(range::cover(&span, state.gpu().window.page())).map_err(|refusal| {
                match refusal {
                    MapError::Full(cause) => Error::call("mapping a bare slot", io::Error::other(cause)),
                    MapError::Failed(error) => error,
                }
            })?;
        Ok(Self { slot, span, routine: None, _buffer: PhantomData })
    }

    /// Makes `write` and `read` use the routine of this name, if there is one.
    #[must_use]
    pub fn with_routine(mut self, name: &str) -> Self {
        self.routine = Routine::available().find(|routine| routine.name == name);
        self
    }

    fn memory(&self) -> VolatileSlice<'_> {
        // SAFETY: the slot maps the span for as long as `self` lives.
        let span = unsafe {
            VolatileSlice::new(self.slot.translation().translate(self.span.start), range::len(&self.span))
        };
        self.routine.map_or(span, |routine| span.using(routine))
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.memory().len()
    }

    /// The address of its first byte.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.memory().as_ptr()
    }

    /// Writes from its start with our routine, as far as fits.
    pub fn write(&self, bytes: &[u8]) {
        HostData::Write(bytes).copy(self.memory());
    }

    /// Reads from its start with our routine, as far as fits.
    pub fn read(&self, out: &mut [u8]) {
        HostData::Read(out).copy(self.memory());
    }

    /// Waits until writes have reached the GPU.
    pub fn flush(&self) {
        self.memory().flush();
    }

    /// Writes with gdrcopy's routine, and says whether gdrcopy made this slot and did so.
    pub fn gdrcopy_write(&self, bytes: &[u8]) -> bool {
        let len = bytes.len().min(self.size());
        // SAFETY: the handle is mapped, and `len` bytes fit on both sides.
        self.slot.gdrcopy().is_some_and(|(api, handle)| unsafe { api.gdr_copy_to_mapping(handle, self.as_mut_ptr().cast(), bytes.as_ptr().cast(), len) } == 0)
    }

    /// Reads with gdrcopy's routine, and says whether gdrcopy made this slot and did so.
    pub fn gdrcopy_read(&self, out: &mut [u8]) -> bool {
        let len = out.len().min(self.size());
        // SAFETY: the handle is mapped, and `len` bytes fit on both sides.
        self.slot.gdrcopy().is_some_and(|(api, handle)| unsafe { api.gdr_copy_from_mapping(handle, out.as_mut_ptr().cast(), self.as_mut_ptr().cast(), len) } == 0)
    }
}

/// Having a `Drop` makes the borrow last until the slot is undone, so that the memory outlives it.
impl Drop for BareSlot<'_> {
    fn drop(&mut self) {}
}

/// Reads through read-only slots that slide within the budget, and undoes them afterwards. The
/// driver spends real BAR1 space on these even where it otherwise keeps all memory mapped.
pub fn read_through_read_only_slots(buffer: &Buffer, offset: u64, out: &mut [u8]) -> Result<()> {
    let state = buffer.state.get()?;
    let (span, gpu) = (range::locate("read", &state.range, offset, out.len() as u64)?, state.gpu());
    let attached = gpu.backends.attach(&state.memory.segments, None, Access::ReadOnly);
    let (_, source) = attached.map_err(|reasons| Error::NoWindow { reasons })?;
    let region = gpu.window.add_region(cpu_layout(&state.memory, gpu.window.page()), source);
    let read = state.handle.slide(&region, &span, HostData::Read(out), state.handle.settings.timeout);
    gpu.window.remove_region(&region);
    read
}

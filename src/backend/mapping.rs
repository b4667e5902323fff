//! A slot that is a file mapping over a pin, as `driver` and `sim` make.

use std::{fs::File, io, ops::Range};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Access, Refusal, Slot, Token};
use crate::{copy::Span, error::Error, process::address_space_error, range};

/// Sorts an error from the system or the driver. Running out of memory, mappings or descriptors
/// is something that an eviction can mend.
pub(super) fn refusal(call: &'static str, error: io::Error) -> Refusal {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Refusal::Full(format!("{call} gave {error}")),
        _ => Error::call(call, error).into(),
    }
}

/// Sends writes through a mapping to the GPU, before the mapping is undone.
///
/// # Safety
///
/// `host` must be the start of a live mapping of device memory.
pub(super) unsafe fn flush(host: u64) {
    // SAFETY: the caller's promise; one byte is read.
    unsafe { Span::new(host, 1) }.flush();
}

/// Its fields drop in order, so the CPU's mapping goes before the pin.
struct Mapping<P> {
    map: MmapRaw,
    _pin: P,
    device: u64,
}

/// Maps `addresses`, which `pin` has put at `offset` in `file`. On failure the pin is dropped.
pub(super) fn map<P: Send + 'static>(
    addresses: &Range<u64>,
    access: Access,
    pin: P,
    file: &File,
    offset: u64,
) -> Result<Box<dyn Slot>, Refusal> {
    let mut options = MmapOptions::new();
    options.len(range::len(addresses) as usize).offset(offset);
    let map = match access {
        Access::ReadWrite => options.map_raw(file),
        Access::ReadOnly => options.map_raw_read_only(file),
    };
    let map = map.map_err(|error| match (refusal("mmap", error), address_space_error("map it".into())) {
        (Refusal::Full(cause), Some(limit)) => Refusal::Full(format!("{cause}: {limit}")),
        (refusal, _) => refusal,
    })?;
    // The driver lets children inherit the mapping, which would outlive our unmap.
    map.advise(Advice::DontFork).map_err(|error| refusal("madvise", error))?;
    Ok(Box::new(Mapping { map, _pin: pin, device: addresses.start }))
}

impl<P> Mapping<P> {
    fn host(&self) -> u64 {
        self.map.as_ptr().expose_provenance() as u64
    }
}

impl<P: Send> Slot for Mapping<P> {
    fn token(&self) -> Token {
        Token::new(self.device, self.host())
    }
}

impl<P> Drop for Mapping<P> {
    fn drop(&mut self) {
        // SAFETY: `map` is dropped only after this.
        unsafe { flush(self.host()) }
    }
}

//! A slot that is a file mapping over a pin, as `driver` and `sim` make.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Access, MapError, Slot, Translation};
use crate::{copy::VolatileSlice, error::Error, process::address_space_error, range};

/// Sorts an error from the system or the driver. Running out of memory, mappings or descriptors
/// is something that an eviction can mend.
pub(super) fn refusal(call: &'static str, error: io::Error) -> MapError {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => MapError::Full(format!("{call} gave {error}")),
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
    unsafe { VolatileSlice::new(host, 1) }.flush();
}

/// Where the next mapping of `len` bytes should go, or zero for anywhere.
///
/// The first store to each page of a fresh mapping makes the CPU set that page's dirty bit, and
/// cores that do so contend for every level of page table that their addresses share. Side by
/// side, sixteen threads each take five times as long over it as one does. A cache line of the top
/// level covers 4 TiB, so slots that far apart share nothing, and a stream's slots take turns
/// among sixteen such zones. It is only a hint: the kernel passes over an address that is in use.
fn next_address(len: usize) -> usize {
    const ZONE: usize = 4 << 40;
    const ZONES: usize = 16;
    /// The zones lie above CUDA's low reservations and below a program's own image and heap.
    const FIRST_ZONE: usize = 2;
    /// Places in each zone, so that a slot which stays does not block its successors.
    const PLACES: usize = 4096;
    /// Smaller slots do not repay the page tables of a place of their own.
    const WORTHWHILE: usize = 1 << 20;
    static TURN: AtomicUsize = AtomicUsize::new(0);

    if len < WORTHWHILE {
        return 0;
    }
    let turn = TURN.fetch_add(1, Relaxed);
    (FIRST_ZONE + turn % ZONES) * ZONE + turn / ZONES % PLACES * (ZONE / PLACES)
}

/// `Drop` runs before the fields drop, so the CPU's mapping goes before the pin.
struct Mapping<P> {
    host: usize,
    addresses: Range<u64>,
    _pin: P,
}

/// Maps `addresses`, which `pin` has put at `offset` in `file`. On failure the pin is dropped.
pub(super) fn map<P: Send + 'static>(
    addresses: &Range<u64>,
    access: Access,
    pin: P,
    file: &File,
    offset: u64,
) -> Result<Box<dyn Slot>, MapError> {
    let len = range::len(addresses) as usize;
    let protection = libc::PROT_READ | if access == Access::ReadWrite { libc::PROT_WRITE } else { 0 };
    let hint = ptr::without_provenance_mut(next_address(len));
    // SAFETY: without `MAP_FIXED`, a new mapping replaces nothing.
    let host =
        unsafe { libc::mmap(hint, len, protection, libc::MAP_SHARED, file.as_raw_fd(), offset as i64) };
    if host == libc::MAP_FAILED {
        return Err(
            match (refusal("mmap", io::Error::last_os_error()), address_space_error("map it".into())) {
                (MapError::Full(cause), Some(limit)) => MapError::Full(format!("{cause}: {limit}")),
                (refusal, _) => refusal,
            },
        );
    }
    let mapping = Mapping { host: host.expose_provenance(), addresses: addresses.clone(), _pin: pin };
    // The driver lets children inherit the mapping, which would outlive our unmap.
    // SAFETY: this is exactly the new mapping, and the advice changes no byte.
    if unsafe { libc::madvise(host, len, libc::MADV_DONTFORK) } != 0 {
        return Err(refusal("madvise", io::Error::last_os_error()));
    }
    Ok(Box::new(mapping))
}

impl<P: Send> Slot for Mapping<P> {
    fn translation(&self) -> Translation {
        Translation::new(self.addresses.start, self.host as u64)
    }
}

impl<P> Drop for Mapping<P> {
    fn drop(&mut self) {
        // SAFETY: we own the mapping, and the window undoes a slot only when it has no user.
        // Unmapping a whole mapping cannot fail.
        unsafe {
            flush(self.host as u64);
            libc::munmap(ptr::with_exposed_provenance_mut(self.host), range::len(&self.addresses) as usize);
        }
    }
}

//! A slot that is a file mapping over pins, as the `driver` and `sim` back ends make.

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{MapError, Slot, Translation};
use crate::{copy::VolatileSlice, error::Limit, range};

/// Whether a slot can be written. The driver spends real BAR1 space on read-only slots even where
/// it keeps all memory mapped, which lets a large-BAR card show a small one's behaviour.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protection {
    ReadWrite,
    ReadOnly,
}

/// Waits until the writes through a mapping have reached the GPU, before it is unmapped.
///
/// # Safety
///
/// `host` must be the start of a live mapping of device memory.
pub(super) unsafe fn flush(host: u64) {
    // SAFETY: the caller's promise; one byte is read.
    unsafe { VolatileSlice::new(host, 1) }.flush();
}

/// Returns an address hint for the next mapping of `len` bytes, or zero for anywhere.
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
    /// Each zone has several addresses, so that a long-lived slot does not block later ones.
    const PLACES: usize = 4096;
    /// For smaller slots, the extra page tables of a distant address cost more than they save.
    const WORTHWHILE: usize = 1 << 20;
    static TURN: AtomicUsize = AtomicUsize::new(0);

    if len < WORTHWHILE {
        return 0;
    }
    let turn = TURN.fetch_add(1, Relaxed);
    (FIRST_ZONE + turn % ZONES) * ZONE + turn / ZONES % PLACES * (ZONE / PLACES)
}

/// One range of host addresses, over one pin for each allocation in it. `Drop` runs before the
/// fields drop, so the CPU's mapping goes before the pins.
pub(super) struct Mapping<P> {
    /// Zero until the first part is added.
    host: usize,
    addresses: Range<u64>,
    protection: Protection,
    pins: Vec<P>,
}

impl<P> Mapping<P> {
    /// Starts a mapping of device addresses. The caller must [`add`](Self::add) all of them, in order.
    pub(super) fn new(addresses: Range<u64>, protection: Protection) -> Self {
        Self { host: 0, addresses, protection, pins: Vec::new() }
    }

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.host)
    }

    fn len(&self) -> usize {
        range::len(&self.addresses) as usize
    }

    /// Maps the next `part` of the addresses, which `pin` has put at `offset` in `file`.
    pub(super) fn add(
        &mut self,
        part: &Range<u64>,
        pin: P,
        file: &File,
        offset: u64,
    ) -> Result<(), MapError> {
        let failed = |call| MapError::classify(call, io::Error::last_os_error(), Limit::AddressSpace);
        let mmap = |at, len, protection, flags, fd, offset| {
            // SAFETY: without `MAP_FIXED` a new mapping replaces nothing, and with it this replaces
            // only a part of our own reservation that nothing uses yet.
            let host = unsafe { libc::mmap(at, len, protection, flags, fd, offset) };
            if host == libc::MAP_FAILED { Err(failed("mmap")) } else { Ok(host) }
        };
        let hint = |len| ptr::without_provenance_mut(next_address(len));
        let (len, fd, offset) = (range::len(part) as usize, file.as_raw_fd(), offset as i64);
        let writable = if self.protection == Protection::ReadWrite { libc::PROT_WRITE } else { 0 };
        let protection = libc::PROT_READ | writable;
        let host = if *part == self.addresses {
            let host = mmap(hint(len), len, protection, libc::MAP_SHARED, fd, offset)?;
            self.host = host.expose_provenance();
            host
        } else {
            if self.host == 0 {
                let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                self.host = mmap(hint(self.len()), self.len(), libc::PROT_NONE, anonymous, -1, 0)?
                    .expose_provenance();
            }
            let at = self.start().wrapping_byte_add((part.start - self.addresses.start) as usize);
            mmap(at, len, protection, libc::MAP_SHARED | libc::MAP_FIXED, fd, offset)?
        };
        self.pins.push(pin);
        // The driver lets children inherit the mapping, which would outlive our unmap.
        // SAFETY: this is exactly the new mapping, and the advice changes no byte.
        if unsafe { libc::madvise(host, len, libc::MADV_DONTFORK) } == 0 {
            Ok(())
        } else {
            Err(failed("madvise"))
        }
    }
}

impl<P: Send + 'static> Slot for Mapping<P> {
    fn translation(&self) -> Translation {
        Translation::new(self.addresses.start, self.host as u64)
    }
}

impl<P> Drop for Mapping<P> {
    fn drop(&mut self) {
        if !self.pins.is_empty() {
            // SAFETY: the first part is mapped. Its pin keeps the memory even if the owner has freed it.
            unsafe { flush(self.host as u64) }
        }
        if self.host != 0 {
            // SAFETY: we own the addresses, and the window unmaps a slot only when it has no user.
            // Unmapping a whole mapping cannot fail.
            unsafe { libc::munmap(self.start(), self.len()) };
        }
    }
}

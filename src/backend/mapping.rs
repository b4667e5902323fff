//! A slot that is a file mapping over pins, as the `driver` and `sim` back ends make.

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{MapError, Overlap, Slot, Translation};
use crate::{copy::VolatileSlice, error::Limit, process::fence_all_threads, range};

/// How a source maps its slots.
#[derive(Clone)]
pub(crate) enum Placement {
    /// Writable, wherever there is room.
    Anywhere,
    /// The driver spends real BAR1 space on read-only slots even where it keeps all memory mapped,
    /// which lets a large-BAR card show a small one's behaviour.
    ReadOnly,
    /// Writable, each at its own place in one range of host addresses. No two slots may overlap.
    Within(Arc<Reservation>),
}

impl Placement {
    /// Whether a slot may be unmapped while other threads store to it.
    pub(super) fn slides(&self) -> bool {
        matches!(self, Self::Within(reservation) if reservation.slides)
    }

    pub(super) fn overlap(&self) -> Overlap {
        if matches!(self, Self::Within(_)) {
            Overlap::Forbidden
        } else {
            Overlap::Independent
        }
    }
}

/// Maps memory that faults on any access, over `at` or else anywhere near it.
///
/// # Safety
///
/// With `MAP_FIXED` in `flags`, the caller must own the addresses.
unsafe fn map_nothing(at: *mut c_void, len: usize, flags: i32) -> io::Result<usize> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the caller's promise.
    let host = unsafe { libc::mmap(at, len, libc::PROT_NONE, flags, -1, 0) };
    if host == libc::MAP_FAILED {
        Err(io::Error::last_os_error())
    } else {
        Ok(host.expose_provenance())
    }
}

/// Host addresses for whole pages of device memory. They fault wherever no slot is mapped.
pub(crate) struct Reservation {
    host: usize,
    pub pages: Range<u64>,
    /// Whether slots come and go beneath the program's raw loads and stores.
    pub slides: bool,
}

impl Reservation {
    pub fn new(pages: Range<u64>, slides: bool) -> io::Result<Self> {
        // SAFETY: the new mapping replaces nothing.
        let host = unsafe { map_nothing(ptr::null_mut(), range::len(&pages) as usize, 0) }?;
        Ok(Self {
            host,
            pages,
            slides,
        })
    }

    pub fn translation(&self) -> Translation {
        Translation::new(self.pages.start, self.host as u64)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: we own the addresses, and each slot in them has kept us alive.
        unsafe {
            libc::munmap(
                ptr::with_exposed_provenance_mut(self.host),
                range::len(&self.pages) as usize,
            )
        };
    }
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
/// level covers 4 TiB, so slots that far apart share nothing, and a scan's slots take turns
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
    /// Outside a reservation, it is zero until the first part is added.
    host: usize,
    addresses: Range<u64>,
    placement: Placement,
    /// The length of the parts so far.
    mapped: usize,
    pins: Vec<P>,
}

impl<P> Mapping<P> {
    /// Starts a mapping of device addresses. The caller must [`add`](Self::add) all of them, in
    /// order.
    pub fn new(addresses: Range<u64>, placement: Placement) -> Self {
        let host = match &placement {
            Placement::Within(reservation) => {
                reservation.translation().translate(addresses.start) as usize
            }
            _ => 0,
        };
        Self {
            host,
            addresses,
            placement,
            mapped: 0,
            pins: Vec::new(),
        }
    }

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.host)
    }

    fn len(&self) -> usize {
        range::len(&self.addresses) as usize
    }

    /// Maps the next `part` of the addresses, which `pin` has put at `offset` in `file`.
    pub fn add(
        &mut self,
        part: &Range<u64>,
        pin: P,
        file: &File,
        offset: u64,
    ) -> Result<(), MapError> {
        let failed =
            |call| MapError::classify(call, io::Error::last_os_error(), Limit::AddressSpace);
        let mmap = |at, len, protection, flags, fd, offset| {
            // SAFETY: without `MAP_FIXED` a new mapping replaces nothing, and with it this replaces
            // only a part of our own reservation that has no other slot.
            let host = unsafe { libc::mmap(at, len, protection, flags, fd, offset) };
            if host == libc::MAP_FAILED {
                Err(failed("mmap"))
            } else {
                Ok(host)
            }
        };
        let hint = |len| ptr::without_provenance_mut(next_address(len));
        let len = range::len(part) as usize;
        let fd = file.as_raw_fd();
        let offset = offset as i64;
        let writable = if matches!(self.placement, Placement::ReadOnly) {
            0
        } else {
            libc::PROT_WRITE
        };
        let protection = libc::PROT_READ | writable;
        let host = if *part == self.addresses && self.host == 0 {
            let host = mmap(hint(len), len, protection, libc::MAP_SHARED, fd, offset)?;
            self.host = host.expose_provenance();
            host
        } else {
            if self.host == 0 {
                // SAFETY: the new mapping replaces nothing.
                let reserved = unsafe { map_nothing(hint(self.len()), self.len(), 0) };
                self.host = reserved
                    .map_err(|error| MapError::classify("mmap", error, Limit::AddressSpace))?;
            }
            let at = self
                .start()
                .wrapping_byte_add((part.start - self.addresses.start) as usize);
            mmap(
                at,
                len,
                protection,
                libc::MAP_SHARED | libc::MAP_FIXED,
                fd,
                offset,
            )?
        };
        self.pins.push(pin);
        self.mapped += len;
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
        if self.mapped > 0 {
            // SAFETY: we own these addresses, which are mapped. A pin keeps its memory even if the
            // owner has freed it.
            unsafe {
                if self.placement.slides() {
                    // Other threads may be storing through raw pointers. From here on their stores
                    // fault.
                    if libc::mprotect(self.start(), self.mapped, libc::PROT_READ) != 0 {
                        return std::mem::forget(std::mem::take(&mut self.pins));
                    }
                    // Their last stores may still be in their CPUs' write-combining buffers, and
                    // must go ahead of the flush. `mprotect` need not interrupt those CPUs: Linux
                    // invalidates their TLBs by broadcast on Arm (TLBI), and from 6.15 on AMD's Zen
                    // 3 and later (INVLPGB).
                    fence_all_threads();
                }
                flush(self.host as u64);
            }
        }
        if matches!(self.placement, Placement::Within(_)) {
            // SAFETY: we own the addresses.
            if unsafe { map_nothing(self.start(), self.len(), libc::MAP_FIXED) }.is_err() {
                // The mapping may still be there, so its BAR1 space must never be given to other
                // memory.
                std::mem::forget(std::mem::take(&mut self.pins));
            }
        } else if self.host != 0 {
            // SAFETY: we own the addresses, and the window unmaps a slot only when it has no user.
            // Unmapping a whole mapping cannot fail.
            unsafe { libc::munmap(self.start(), self.len()) };
        }
    }
}

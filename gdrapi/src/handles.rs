//! The values of `gdr_mh_t`, and the table in which a copy call finds its mapping without a lock.
//!
//! gdrcopy's own tests read through a handle, so each is an address in a range that reads as zeros. Its
//! offset there is a serial number, which comes round again only after 2^26 pins.
#![allow(unsafe_code)]

use std::{
    io, ptr,
    sync::{
        Arc,
        atomic::{
            AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use gdr_window::mapping::Mapping;

use crate::{
    failure::{Failure, Result},
    hazards::{self, Protection},
};

const MAX_PINS: usize = 1 << 16;
const SERIALS: usize = 1 << 26;

struct Entry {
    /// The handle that has this entry, or zero.
    handle: AtomicUsize,
    /// Null unless the pin is mapped. Its [`Handle`] keeps the mapping alive.
    mapping: AtomicPtr<Mapping>,
}

static TABLE: [Entry; MAX_PINS] = [const {
    Entry {
        handle: AtomicUsize::new(0),
        mapping: AtomicPtr::new(ptr::null_mut()),
    }
}; MAX_PINS];

/// Returns the start of the range that handles point into.
fn first_handle() -> Result<usize> {
    static START: AtomicUsize = AtomicUsize::new(0);
    if START.load(Acquire) == 0 {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the new mapping replaces nothing. If threads race here, the loser's is never used.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                SERIALS + MAX_PINS,
                libc::PROT_READ,
                flags,
                -1,
                0,
            )
        };
        if start == libc::MAP_FAILED {
            let text = format!(
                "mmap failed: {}; raise `ulimit -v`",
                io::Error::last_os_error()
            );
            return Err(Failure::new(libc::ENOMEM, text));
        }
        _ = START.compare_exchange(0, start.expose_provenance(), AcqRel, Acquire);
    }
    Ok(START.load(Acquire))
}

/// A live handle. Dropping it makes its value stale.
pub struct Handle {
    value: usize,
    mapping: Option<Arc<Mapping>>,
}

impl Handle {
    pub fn new() -> Result<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let first = first_handle()?;
        let is_taken = |&value: &usize| {
            TABLE[value % MAX_PINS]
                .handle
                .compare_exchange(0, value, AcqRel, Relaxed)
                .is_ok()
        };
        let value = (0..MAX_PINS)
            .map(|_| first + NEXT.fetch_add(1, Relaxed) % SERIALS)
            .find(is_taken);
        let full = || {
            Failure::new(
                libc::ENOMEM,
                format!("{MAX_PINS} pins are live; unpin some"),
            )
        };
        value
            .map(|value| Self {
                value,
                mapping: None,
            })
            .ok_or_else(full)
    }

    pub fn value(&self) -> usize {
        self.value
    }

    /// The mapping that copy calls find through this handle.
    pub fn mapping(&self) -> Option<&Arc<Mapping>> {
        self.mapping.as_ref()
    }

    pub fn set_mapping(&mut self, mapping: Option<Arc<Mapping>>) {
        let pointer = mapping.as_ref().map_or(ptr::null(), Arc::as_ptr);
        TABLE[self.value % MAX_PINS]
            .mapping
            .store(pointer.cast_mut(), Release);
        if self.mapping.is_some() {
            hazards::wait_for_copies(self.value);
        }
        self.mapping = mapping;
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.set_mapping(None);
        TABLE[self.value % MAX_PINS].handle.store(0, Release);
    }
}

/// Runs `copy` on the mapping of a handle, without a lock. An unmap waits for it, so it must not take the
/// lock of the pins. Returns `None` if the value is stale, foreign or not mapped, or it cannot be protected.
#[inline(always)]
pub fn with_mapping<T>(value: usize, copy: impl FnOnce(&Mapping) -> Option<T>) -> Option<T> {
    let (_protection, entry) = (Protection::new(value)?, &TABLE[value % MAX_PINS]);
    // The handle is checked second, since the entry may pass to another pin in between.
    let mapping = entry.mapping.load(Acquire);
    if value == 0 || entry.handle.load(Acquire) != value {
        return None;
    }
    // SAFETY: the pointer is null or this handle's own mapping, which it keeps while we have the protection.
    copy(unsafe { mapping.as_ref() }?)
}

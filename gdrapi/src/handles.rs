//! The values of `gdr_mh_t`, and the table in which a copy call finds its mapping without a lock.
//!
//! gdrcopy's own tests read through a handle, so each is an address in a range that reads as zeros.
//! Its offset there is a serial number, which comes round again only after 2^26 pins.
//!
//! An unmap must wait for the copies that still use its mapping. So each thread publishes the
//! handle that it copies through, as a hazard pointer. A fence or a locked instruction would show
//! in the time of a small copy, so the unmap pays for both sides, with `membarrier`.
#![allow(unsafe_code)]

use std::{
    io, ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
            compiler_fence, fence,
        },
    },
};

use gdr_window::{guest::fence_all_threads, mapping::Mapping};

use crate::{
    failure::{Failure, Result},
    wait_while,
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
        // SAFETY: the new mapping replaces nothing. If threads race here, the loser's is never
        // used.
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
        let value = value.ok_or_else(|| {
            Failure::new(
                libc::ENOMEM,
                format!("{MAX_PINS} pins are live; unpin some"),
            )
        })?;
        Ok(Self {
            value,
            mapping: None,
        })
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
            wait_for_copies(self.value);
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

/// Runs `copy` on the mapping of a handle, without a lock. An unmap waits for it, so it must not
/// take the lock of the pins. Returns `None` if the value is stale, foreign or not mapped, or it
/// cannot be protected.
#[inline(always)]
pub fn with_mapping<T>(value: usize, copy: impl FnOnce(&Mapping) -> Option<T>) -> Option<T> {
    let _protection = Protection::new(value)?;
    let entry = &TABLE[value % MAX_PINS];
    // The handle is checked second, since the entry may pass to another pin in between.
    let mapping = entry.mapping.load(Acquire);
    if value == 0 || entry.handle.load(Acquire) != value {
        return None;
    }
    // SAFETY: the pointer is null or this handle's own mapping, which it keeps while we have the
    // protection.
    copy(unsafe { mapping.as_ref() }?)
}

/// Further threads take the lock of the pins for each copy.
const MAX_THREADS: usize = 1024;

#[repr(align(64))]
struct Hazard {
    is_taken: AtomicBool,
    /// Zero between copies.
    handle: AtomicUsize,
}

static HAZARDS: [Hazard; MAX_THREADS] = [const {
    Hazard {
        is_taken: AtomicBool::new(false),
        handle: AtomicUsize::new(0),
    }
}; MAX_THREADS];
/// No hazard from this one on has ever been taken.
static USED: AtomicUsize = AtomicUsize::new(0);

/// A thread's hazard, which it gives back when it ends.
struct Own(Option<&'static Hazard>);

impl Own {
    fn take() -> Self {
        let index = HAZARDS
            .iter()
            .position(|hazard| !hazard.is_taken.swap(true, SeqCst));
        if let Some(index) = index {
            USED.fetch_max(index + 1, SeqCst);
        }
        fence(SeqCst);
        Self(index.map(|index| &HAZARDS[index]))
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        if let Some(hazard) = self.0 {
            hazard.is_taken.store(false, SeqCst);
        }
    }
}

thread_local!(static OWN: Own = Own::take());

/// While this lives, [`wait_for_copies`] of its handle does not return.
struct Protection(&'static Hazard);

impl Protection {
    /// Returns `None` if the thread has no hazard, or a signal handler has interrupted its copy.
    #[inline(always)]
    fn new(handle: usize) -> Option<Self> {
        let hazard = OWN
            .try_with(|own| own.0)
            .ok()?
            .filter(|hazard| hazard.handle.load(Relaxed) == 0)?;
        hazard.handle.store(handle, Relaxed);
        compiler_fence(SeqCst);
        Some(Self(hazard))
    }
}

impl Drop for Protection {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.handle.store(0, Release);
    }
}

/// Waits for the copies that have found a handle's mapping. The caller has made sure that no more
/// can.
fn wait_for_copies(handle: usize) {
    fence(SeqCst);
    let own = OWN
        .try_with(|own| own.0)
        .ok()
        .flatten()
        .map_or(ptr::null(), ptr::from_ref);
    let used = &HAZARDS[..USED.load(SeqCst)];
    let others = || {
        used.iter()
            .filter(|&hazard| !ptr::eq(hazard, own) && hazard.is_taken.load(SeqCst))
    };
    if others().next().is_some() {
        fence_all_threads();
        wait_while(|| others().any(|hazard| hazard.handle.load(Acquire) == handle));
    }
}

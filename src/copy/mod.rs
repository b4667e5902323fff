//! The CPU's part in a copy: the routines for write-combined device memory and their fences, the
//! host side of a copy, and the worker threads that share it.
//!
//! Device memory is only ever touched by inline assembly, so that a race with another thread, a
//! kernel or a NIC gives unspecified bytes and not undefined behaviour. Every access to it is
//! naturally aligned, which Arm's device memory demands.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod chunks;
mod host;
mod runs;
mod strided;
mod team;
#[cfg(test)]
mod tests;
mod workers;

use std::{
    marker::PhantomData,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

#[cfg(feature = "rdma")]
pub(crate) use self::runs::{any_overlap, survivors};
pub(crate) use self::{
    arch::{full_fence, store_fence},
    chunks::{Chunks, HostSide, Shortfall},
    host::{HostData, copy_cached},
    runs::{Run, RunList, RunsChunk, Summary},
    strided::{Axis, Strided},
    team::Team,
    workers::{STACK, Workers},
};

/// A cache line: the unit of write-combining, and of the routines.
const LINE: usize = 64;
/// The smallest host page.
const PAGE: usize = 4096;

/// Copies `len` bytes, a multiple of [`LINE`]. The device side must be line-aligned.
type Lines = unsafe fn(dst: *mut u8, src: *const u8, len: usize);

/// The copy loops for one instruction set.
pub(crate) struct Routine {
    pub(crate) name: &'static str,
    supported: fn() -> bool,
    write: Lines,
    read: Lines,
}

impl Routine {
    /// The routines that this CPU can run, fastest first.
    pub(crate) fn available() -> impl Iterator<Item = &'static Self> {
        arch::ROUTINES
            .iter()
            .chain([&WORDS])
            .filter(|routine| (routine.supported)())
    }

    /// Threads that race here find the same routine. A `LazyLock` could hang a forked child.
    #[inline]
    fn best() -> &'static Self {
        static BEST: AtomicPtr<Routine> = AtomicPtr::new(ptr::null_mut());
        // SAFETY: the pointer is null, or refers to a routine in a `static`.
        unsafe { BEST.load(Relaxed).as_ref() }.unwrap_or_else(|| {
            let best = Self::available().next().unwrap_or(&WORDS);
            BEST.store(ptr::from_ref(best).cast_mut(), Relaxed);
            best
        })
    }
}

/// Aligned 8-byte accesses, which every CPU has.
static WORDS: Routine = Routine {
    name: "words",
    supported: || true,
    write: |dst, src, len| {
        for at in (0..len).step_by(8) {
            // SAFETY: by the contract of `Lines`, both words are in range and `dst` is aligned.
            unsafe { arch::store(dst.add(at), 8, src.add(at).cast::<u64>().read_unaligned()) }
        }
    },
    read: |dst, src, len| {
        for at in (0..len).step_by(8) {
            // SAFETY: by the contract of `Lines`, both words are in range and `src` is aligned.
            unsafe {
                dst.add(at)
                    .cast::<u64>()
                    .write_unaligned(arch::load(src.add(at), 8))
            }
        }
    },
};

/// Mapped device memory. Accesses are cut off at its end, and none of them fences.
#[derive(Clone, Copy)]
pub(crate) struct VolatileSlice<'a> {
    address: usize,
    len: usize,
    routine: &'static Routine,
    _mapping: PhantomData<&'a ()>,
}

impl VolatileSlice<'_> {
    /// # Safety
    ///
    /// The pages that the range touches must stay mapped for the span's lifetime, writable if the
    /// span is written, and the range must not be reached through a Rust reference meanwhile.
    #[inline]
    pub(crate) unsafe fn new(address: u64, len: u64) -> Self {
        Self {
            address: address as usize,
            len: len as usize,
            routine: Routine::best(),
            _mapping: PhantomData,
        }
    }

    pub(crate) fn using(self, routine: &'static Routine) -> Self {
        Self { routine, ..self }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Returns the part that follows the first `bytes`.
    #[inline]
    pub(crate) fn skip(self, bytes: usize) -> Self {
        let bytes = bytes.min(self.len);
        Self {
            address: self.address + bytes,
            len: self.len - bytes,
            ..self
        }
    }

    /// For `len` bytes, returns how many come before the first whole line, and how many are in
    /// whole lines.
    #[inline]
    fn lines(self, len: usize) -> (usize, usize) {
        let head = (self.address.wrapping_neg() % LINE).min(len);
        (head, (len - head) / LINE * LINE)
    }

    /// Stores `src`. The caller must then call [`store_fence`].
    #[inline]
    pub(crate) fn write(self, src: &[u8]) {
        let src = &src[..src.len().min(self.len)];
        let (head, body) = self.lines(src.len());
        self.write_edge(&src[..head]);
        if body > 0 {
            // SAFETY: the lines lie in the span and in `src`, and start on a line boundary.
            // Routines come from `Routine::available`, so the CPU can run this one.
            unsafe { (self.routine.write)(self.skip(head).as_ptr(), src[head..].as_ptr(), body) }
        }
        self.skip(head + body).write_edge(&src[head + body..]);
    }

    /// Stores part of a line with the widest aligned stores that fit.
    #[inline]
    fn write_edge(mut self, mut src: &[u8]) {
        while !src.is_empty() {
            let width = 1 << self.address.trailing_zeros().min(src.len().ilog2()).min(3);
            let word = match src.first_chunk() {
                Some(&word) => u64::from_le_bytes(word),
                None => src
                    .iter()
                    .rfold(0, |word, &byte| word << 8 | u64::from(byte)),
            };
            self.store(width, word);
            self = self.skip(width);
            src = &src[width..];
        }
    }

    /// Stores `len` copies of `byte`. The caller must then call [`store_fence`].
    pub(crate) fn fill(self, byte: u8, len: usize) {
        let pattern = [byte; PAGE];
        let (head, _) = self.lines(len);
        self.write(&pattern[..head]);
        for at in (head..len).step_by(PAGE) {
            self.skip(at).write(&pattern[..PAGE.min(len - at)]);
        }
    }

    /// Loads into `dst`. A [`full_fence`] must come first, or non-temporal loads may be stale.
    #[inline]
    pub(crate) fn read(self, dst: &mut [u8]) {
        let len = dst.len().min(self.len);
        let (head, body) = self.lines(len);
        self.read_edge(&mut dst[..head]);
        if body > 0 {
            // SAFETY: as in `write`.
            unsafe { (self.routine.read)(dst[head..].as_mut_ptr(), self.skip(head).as_ptr(), body) }
        }
        self.skip(head + body).read_edge(&mut dst[head + body..len]);
    }

    /// Loads part of a line. Each load crosses the bus, so this takes the word or line whole.
    #[inline]
    fn read_edge(self, dst: &mut [u8]) {
        if dst.is_empty() {
            return;
        }
        let mut line = [0; LINE];
        let unit = if self.address % 8 + dst.len() <= 8 {
            8
        } else {
            LINE
        };
        let lead = self.address % unit;
        let start = self.as_ptr().wrapping_sub(lead);
        if unit == 8 {
            // SAFETY: the aligned word holds a byte of the span, so its page is mapped.
            line[..8].copy_from_slice(&unsafe { arch::load(start, 8) }.to_le_bytes());
        } else {
            // SAFETY: the same holds for the aligned line, and `line` has room for it.
            unsafe { (self.routine.read)(line.as_mut_ptr(), start, LINE) }
        }
        dst.copy_from_slice(&line[lead..lead + dst.len()]);
    }

    #[inline]
    fn holds_word(self, width: usize) -> bool {
        matches!(width, 1 | 2 | 4 | 8) && width <= self.len && self.address & (width - 1) == 0
    }

    /// One store of the low `width` bytes of `value`, if they are aligned and fit.
    #[inline]
    pub(crate) fn store(self, width: usize, value: u64) {
        if self.holds_word(width) {
            // SAFETY: the word is aligned and in the span.
            unsafe { arch::store(self.as_ptr(), width, value) }
        }
    }

    /// One load of `width` bytes, if they are aligned and fit.
    #[inline]
    pub(crate) fn load(self, width: usize) -> u64 {
        if self.holds_word(width) {
            // SAFETY: the word is aligned and in the span.
            unsafe { arch::load(self.as_ptr(), width) }
        } else {
            0
        }
    }

    /// Returns once this thread's stores, and all stores that other threads have fenced, have
    /// reached the GPU.
    #[inline]
    pub(crate) fn flush(self) {
        full_fence();
        self.read_back();
    }

    /// Returns once the stores that have left the CPU have reached the GPU: PCIe does not let a
    /// read pass earlier writes.
    #[inline]
    pub(crate) fn read_back(self) {
        self.load(1);
        arch::load_fence();
    }
}

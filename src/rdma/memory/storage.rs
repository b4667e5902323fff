//! The kinds of memory that a CPU copies a payload to and from.
#![allow(unsafe_code)]

use std::{
    ops::{DerefMut, Range},
    ptr::NonNull,
    slice,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    Buffer, Route, range,
    rdma::{
        error::{Error, Result},
        transport::tcp::{Sink, Source, Storage, in_chunks},
    },
};

/// A small copy may use the window where that is faster, but none depends on it.
pub(super) fn route_for(buffer: &Buffer) -> Route {
    match buffer.state.handle.settings.route {
        Route::Engine => Route::Engine,
        _ => Route::Auto,
    }
}

/// A range of a buffer.
pub(super) struct GpuRange {
    buffer: Buffer,
    start: u64,
    /// Whether a write has gone through the window since the last flush.
    needs_flush: AtomicBool,
}

impl GpuRange {
    pub fn new(buffer: Buffer, start: u64) -> Self {
        Self {
            buffer,
            start,
            needs_flush: false.into(),
        }
    }

    /// Returns the device addresses of a long copy, if that may use staging buffers.
    fn prepare(&self, offsets: &Range<u64>) -> Result<Option<Range<u64>>> {
        let state = &self.buffer.state;
        let span = range::locate(
            "copy",
            &state.range,
            self.start + offsets.start,
            range::len(offsets),
        )?;
        state.prepare(&span)?;
        Ok(state.handle.settings.page_locking.then_some(span))
    }
}

impl Storage for GpuRange {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.buffer
            .read_via(route_for(&self.buffer), self.start + offset, out)?;
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self
            .buffer
            .write_via(route_for(&self.buffer), self.start + offset, bytes)?
            == Route::Window
        {
            self.needs_flush.store(true, Relaxed);
        }
        Ok(())
    }

    fn drain(&self, offsets: Range<u64>, sink: Sink) -> Result<()> {
        let relay = &self.buffer.state.gpu().relay;
        let relayed = self
            .prepare(&offsets)?
            .and_then(|span| relay.read(&span, &mut *sink));
        relayed.unwrap_or_else(|| {
            in_chunks(offsets, |offset, chunk| {
                self.buffer
                    .read_via(Route::Engine, self.start + offset, chunk)?;
                sink(chunk)
            })
        })
    }

    fn fill(&self, offsets: Range<u64>, source: Source) -> Result<()> {
        let relay = &self.buffer.state.gpu().relay;
        let relayed = self
            .prepare(&offsets)?
            .and_then(|span| relay.write(&span, &mut *source));
        relayed.unwrap_or_else(|| {
            in_chunks(offsets, |offset, chunk| {
                source(chunk)?;
                self.buffer
                    .write_via(Route::Engine, self.start + offset, chunk)?;
                Ok(())
            })
        })
    }

    fn flush(&self) -> Result<()> {
        if self.needs_flush.swap(false, Relaxed) {
            self.buffer.flush()?;
        }
        Ok(())
    }
}

/// Host memory of our own. No thread waits for the peer while it holds the lock to write.
pub(super) struct Owned<T>(pub RwLock<T>);

fn indices(offset: u64, len: usize) -> Range<usize> {
    offset as usize..offset as usize + len
}

impl<T: DerefMut<Target = [u8]> + Send + Sync> Storage for Owned<T> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bytes = self.0.read().unwrap_or_else(PoisonError::into_inner);
        out.copy_from_slice(&bytes[indices(offset, out.len())]);
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        let mut bytes = self.0.write().unwrap_or_else(PoisonError::into_inner);
        bytes[indices(offset, from.len())].copy_from_slice(from);
        Ok(())
    }

    fn drain(&self, offsets: Range<u64>, sink: Sink) -> Result<()> {
        let bytes = self.0.read().unwrap_or_else(PoisonError::into_inner);
        sink(&bytes[offsets.start as usize..offsets.end as usize])
    }
}

/// The caller's own slice, for the length of one call. Sockets read and write it in place.
pub(crate) struct Borrowed {
    bytes: NonNull<[u8]>,
    is_writable: bool,
    /// The ranges that threads are using, or `None` once the call has ended.
    in_use: Mutex<Option<Vec<Range<u64>>>>,
    released: Condvar,
}

// SAFETY: the slice is reached only through a `Claim`, and claims never overlap.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

/// One thread's sole use of a range of the slice.
struct Claim<'a>(&'a Borrowed, Range<u64>);

impl Claim<'_> {
    fn start(&self) -> *mut u8 {
        self.0
            .bytes
            .cast::<u8>()
            .as_ptr()
            .wrapping_add(self.1.start as usize)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(in_use) = &mut *self.0.in_use() {
            in_use.retain(|range| *range != self.1);
        }
        self.0.released.notify_all();
    }
}

/// Ends a loan on drop, once no thread is using the slice.
struct Loan(Arc<Borrowed>);

impl Drop for Loan {
    fn drop(&mut self) {
        let is_used =
            |in_use: &mut Option<Vec<_>>| in_use.as_ref().is_some_and(|ranges| !ranges.is_empty());
        let unused = self.0.released.wait_while(self.0.in_use(), is_used);
        *unused.unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Borrowed {
    /// Runs `work` with storage that reads `bytes`. Afterwards that storage gives only errors.
    pub fn lend<T>(bytes: &[u8], work: impl FnOnce(Arc<dyn Storage>) -> T) -> T {
        Self::scope(bytes.into(), false, work)
    }

    /// The same for storage that also writes them.
    pub fn lend_mut<T>(bytes: &mut [u8], work: impl FnOnce(Arc<dyn Storage>) -> T) -> T {
        Self::scope(bytes.into(), true, work)
    }

    fn scope<T>(
        bytes: NonNull<[u8]>,
        is_writable: bool,
        work: impl FnOnce(Arc<dyn Storage>) -> T,
    ) -> T {
        let loan = Loan(Arc::new(Self {
            bytes,
            is_writable,
            in_use: Mutex::new(Some(Vec::new())),
            released: Condvar::new(),
        }));
        work(loan.0.clone())
    }

    fn in_use(&self) -> MutexGuard<'_, Option<Vec<Range<u64>>>> {
        self.in_use.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn claim(&self, offsets: Range<u64>, writes: bool) -> Result<Claim<'_>> {
        let is_allowed = offsets.start < offsets.end
            && offsets.end <= self.bytes.len() as u64
            && (self.is_writable || !writes);
        match &mut *self.in_use() {
            Some(in_use)
                if is_allowed
                    && in_use
                        .iter()
                        .all(|used| range::intersect(used, &offsets).is_empty()) =>
            {
                in_use.push(offsets.clone());
                Ok(Claim(self, offsets))
            }
            _ => Err(Error::Ended),
        }
    }
}

impl Storage for Borrowed {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.drain(offset..offset + out.len() as u64, &mut |bytes| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.fill(offset..offset + bytes.len() as u64, &mut |out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    fn drain(&self, offsets: Range<u64>, sink: Sink) -> Result<()> {
        let claim = self.claim(offsets, false)?;
        // SAFETY: the claim lies within the slice, which stays borrowed until the claim is dropped.
        sink(unsafe { slice::from_raw_parts(claim.start(), range::len(&claim.1) as usize) })
    }

    fn fill(&self, offsets: Range<u64>, source: Source) -> Result<()> {
        let claim = self.claim(offsets, true)?;
        // SAFETY: as in `drain`. The slice was borrowed mutably, and no other claim overlaps this.
        source(unsafe { slice::from_raw_parts_mut(claim.start(), range::len(&claim.1) as usize) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_is_reached_only_during_its_loan_and_never_twice_at_once() {
        let mut bytes = *b"abcd";
        let kept = Borrowed::lend_mut(&mut bytes, |storage| {
            let nested = storage.fill(0..2, &mut |_| {
                assert!(storage.write(1, b"x").is_err() && storage.write(3, b"xy").is_err());
                storage.write(2, b"XY")
            });
            nested.map(|()| storage).unwrap()
        });
        assert!(kept.read(0, &mut [0]).is_err());
        assert!(Borrowed::lend(&bytes, |storage| storage.write(0, b"x")).is_err());
        assert_eq!(&bytes, b"abXY");
    }
}

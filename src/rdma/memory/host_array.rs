//! Host memory that an endpoint's threads share with the program.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    sync::{Arc, PoisonError, RwLock},
};

use crate::{Row, range, rdma::error::Result};

struct Shared {
    bytes: NonNull<[u8]>,
    /// It keeps copies apart in memory that safe code has given us.
    turns: Option<RwLock<()>>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the bytes live as long as the owner, and no reference to them is ever made. Either copies
// take turns, or the caller of `from_raw` answers for them.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// Host memory that an [`Endpoint`](crate::rdma::Endpoint) can expose, or use in a request. Clones
/// are handles to the same memory.
#[derive(Clone, derive_more::Debug)]
#[debug("HostArray({} bytes)", self.len())]
pub struct HostArray(Arc<Shared>);

impl From<Vec<u8>> for HostArray {
    fn from(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self(Arc::new(Shared {
            bytes: NonNull::slice_from_raw_parts(start, bytes.len()),
            turns: Some(RwLock::default()),
            _owner: Box::new(bytes),
        }))
    }
}

impl HostArray {
    /// Memory of your own, which `owner` keeps in place. Several threads can then fill it at once.
    ///
    /// # Safety
    ///
    /// The bytes must stay valid until `owner` is dropped, which may happen on any thread. They
    /// must be writable if they are the destination of any request or copy. Nothing else may use
    /// bytes that a request or a copy is changing, or change bytes that one is reading.
    pub unsafe fn from_raw(bytes: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared {
            bytes,
            turns: None,
            _owner: Box::new(owner),
        }))
    }

    /// Returns its length in bytes.
    pub fn len(&self) -> u64 {
        self.0.bytes.len() as u64
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `out` with the bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// The range is out of bounds.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_rows(&[only_row(offset, out)], out)
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    ///
    /// The range is out of bounds.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_rows(&[only_row(offset, bytes)], bytes)
    }

    pub(super) fn address(&self) -> u64 {
        self.0.bytes.addr().get() as u64
    }

    /// Returns where a row starts in this array, if all of it fits.
    fn locate(&self, verb: &'static str, row: &Row) -> Result<*mut u8> {
        let offsets = range::locate(verb, &(0..self.len()), row.buffer_offset, row.len)?;
        let start = self.0.bytes.cast::<u8>().as_ptr();
        Ok(start.wrapping_add(offsets.start as usize))
    }

    pub(super) fn read_rows(&self, rows: &[Row], out: &mut [u8]) -> Result<()> {
        let turns = self.0.turns.as_ref();
        let _turn = turns.map(|turns| turns.read().unwrap_or_else(PoisonError::into_inner));
        for row in rows {
            let to = &mut out[row.host_offset as usize..][..row.len as usize];
            // SAFETY: the row lies within the memory, which nothing is changing.
            unsafe { ptr::copy(self.locate("read", row)?, to.as_mut_ptr(), to.len()) };
        }
        Ok(())
    }

    pub(super) fn write_rows(&self, rows: &[Row], bytes: &[u8]) -> Result<()> {
        let turns = self.0.turns.as_ref();
        let _turn = turns.map(|turns| turns.write().unwrap_or_else(PoisonError::into_inner));
        for row in rows {
            let from = &bytes[row.host_offset as usize..][..row.len as usize];
            // SAFETY: the row lies within the memory, which is writable, and nothing else uses it.
            unsafe { ptr::copy(from.as_ptr(), self.locate("write", row)?, from.len()) };
        }
        Ok(())
    }
}

fn only_row(offset: u64, bytes: &[u8]) -> Row {
    Row {
        host_offset: 0,
        buffer_offset: offset,
        len: bytes.len() as u64,
    }
}

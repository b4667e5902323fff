//! Reads and writes of any range through a descriptor that has `O_DIRECT`.
//!
//! Direct I/O moves only whole blocks. So part of a block is read by reading all of it, and is
//! written through the page cache, with the flag cleared for that one system call. Linux then
//! keeps the rest of the block and the file's length right, whoever else writes to it.
//!
//! Rewriting the whole block instead would need read access, and could undo a neighbour's write.
//! Opening the file again without the flag would drop the caller's POSIX locks on closing it.

use std::{
    collections::HashMap,
    io,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex, PoisonError, RwLock, Weak},
};

use memmap2::MmapMut;
use rustix::{
    fs::{AtFlags, OFlags, Stat, StatxFlags, fcntl_getfl, fcntl_setfl, statx},
    io::Errno,
    param::page_size,
};

use super::file::Direction;
use crate::process::{PerProcess, lock};

/// No file system or disk of Linux has larger blocks. A larger `st_blksize` is only advice.
const LARGEST_BLOCK: u64 = 64 << 10;

/// How often a call through the page cache is tried, while other processes set the flag again.
const ATTEMPTS: usize = 100;

/// A regular file or a block device, which may have `O_DIRECT`.
#[derive(Clone)]
pub(super) struct BlockFile<'a> {
    file: BorrowedFd<'a>,
    /// It is held exclusively while the flag is cleared, and shared during direct I/O. So this
    /// process's copies see the caller's flags, and never mix the two kinds of I/O at one time.
    flag_lock: Arc<RwLock<()>>,
    /// The size of a block, if the descriptor has `O_DIRECT`.
    direct_block: Option<u64>,
}

impl<'a> BlockFile<'a> {
    pub(super) fn new(file: BorrowedFd<'a>, stat: &Stat) -> io::Result<Self> {
        let flag_lock = flag_lock_of(stat);
        let flags = {
            let _shared = flag_lock.read().unwrap_or_else(PoisonError::into_inner);
            fcntl_getfl(file)?
        };
        let is_direct = flags.contains(OFlags::DIRECT);
        Ok(Self {
            file,
            flag_lock,
            direct_block: is_direct.then(|| block_size(file, stat)),
        })
    }

    pub(super) fn is_direct(&self) -> bool {
        self.direct_block.is_some()
    }

    /// Returns how many bytes from `offset` on are left in its block, if it is in the middle of
    /// one. They need a chunk of their own, so that the next block starts in aligned memory.
    pub(super) fn rest_of_block(&self, offset: u64) -> Option<u64> {
        let block = self.direct_block?;
        (!offset.is_multiple_of(block)).then(|| block - offset % block)
    }

    /// Moves some of the bytes, as one `pread` or `pwrite` would.
    pub(super) fn move_some(
        &self,
        direction: Direction,
        bytes: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        let moved = match self.direct_block {
            Some(block) => self.move_by_blocks(direction, bytes, offset, block),
            None => direction.call(self.file, bytes, offset),
        };
        match moved {
            // A limit on the file's size may have cut a write short of a whole block. Or another
            // process that shares the descriptor had the flag cleared when this copy began.
            Err(error) if is_invalid(&error) => self.move_cached(direction, bytes, offset),
            other => other,
        }
    }

    /// Moves either the whole blocks at the start of `bytes`, or a part of one block.
    fn move_by_blocks(
        &self,
        direction: Direction,
        bytes: &mut [u8],
        offset: u64,
        block: u64,
    ) -> io::Result<usize> {
        let skipped = (offset % block) as usize;
        let block = block as usize;
        if skipped == 0 && bytes.len() >= block {
            let whole = bytes.len() - bytes.len() % block;
            return self.move_direct(direction, &mut bytes[..whole], offset);
        }
        let len = bytes.len().min(block - skipped);
        if direction == Direction::ToFile {
            return self.move_cached(direction, &mut bytes[..len], offset);
        }
        // A mapping is aligned as `O_DIRECT` needs.
        let mut whole = MmapMut::map_anon(block)?;
        let filled = self.move_direct(direction, &mut whole, offset - skipped as u64)?;
        let len = len.min(filled.saturating_sub(skipped));
        bytes[..len].copy_from_slice(&whole[skipped..][..len]);
        Ok(len)
    }

    fn move_direct(
        &self,
        direction: Direction,
        bytes: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        let _shared = self
            .flag_lock
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        direction.call(self.file, bytes, offset)
    }

    /// Makes the call through the page cache. Only a process that cleared the flag sets it again,
    /// so it ends as it began even if several share the descriptor.
    fn move_cached(
        &self,
        direction: Direction,
        bytes: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        let _exclusive = self
            .flag_lock
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        for _ in 0..ATTEMPTS {
            let was_direct = set_direct(self.file, false)?;
            let moved = direction.call(self.file, bytes, offset);
            if was_direct {
                set_direct(self.file, true)?;
            }
            if !moved.as_ref().is_err_and(is_invalid) {
                return moved;
            }
        }
        Err(Errno::INVAL.into())
    }
}

fn is_invalid(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::INVAL)
}

/// Sets or clears `O_DIRECT`, and returns whether it was set before.
fn set_direct(file: BorrowedFd, is_direct: bool) -> io::Result<bool> {
    let flags = fcntl_getfl(file)?;
    let was_direct = flags.contains(OFlags::DIRECT);
    if was_direct != is_direct {
        fcntl_setfl(file, flags ^ OFlags::DIRECT)?;
    }
    Ok(was_direct)
}

/// Returns the lock that all copies of one file share, since their descriptors may be duplicates.
fn flag_lock_of(stat: &Stat) -> Arc<RwLock<()>> {
    type ByInode = HashMap<(u64, u64), Weak<RwLock<()>>>;
    static IN_USE: PerProcess<Mutex<ByInode>> = PerProcess::new();
    let mut in_use = lock(IN_USE.get());
    let inode = (stat.st_dev, stat.st_ino);
    if let Some(found) = in_use.get(&inode).and_then(Weak::upgrade) {
        return found;
    }
    in_use.retain(|_, other| other.strong_count() > 0);
    let new = Arc::default();
    in_use.insert(inode, Arc::downgrade(&new));
    new
}

/// Returns the unit of direct I/O. It is at least a page and a block of the file system, even if
/// the disk needs less, because writing back a cached edge would overwrite the rest of those.
fn block_size(file: BorrowedFd, stat: &Stat) -> u64 {
    // Linux reports this from 6.1 on, and only for some file systems.
    let required = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .map_or(0, |reported| reported.stx_dio_offset_align);
    let preferred = (stat.st_blksize as u64).min(LARGEST_BLOCK);
    let cached = preferred.next_power_of_two().max(page_size() as u64);
    cached.max(required.into())
}

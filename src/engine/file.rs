//! Copies between a buffer and a file, by positioned I/O straight into and out of the staging
//! buffers.

use std::{io, os::fd::BorrowedFd};

use memmap2::MmapMut;
use rustix::{
    fs::{FileType, OFlags, fcntl_getfl, fstat},
    io::{pread, pwrite, retry_on_intr},
};

use super::{
    direct_io::BlockFile,
    pipeline::Stageable,
    staging::{CHUNK, STAGING_BUFFERS},
};
use crate::{
    copy::{HostData, HostSide, Shortfall},
    device::OwnedStream,
    error::{Error, Result},
};

/// Most file systems let one thread at a time write to a file's page cache, so more would only
/// spin.
const CACHED_WRITERS: usize = 4;

/// The direction of a file copy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    FromFile,
    ToFile,
}

impl Direction {
    /// Calls `pread` or `pwrite`.
    pub(super) fn call(self, file: BorrowedFd, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        Ok(retry_on_intr(|| match self {
            Self::FromFile => pread(file, &mut *bytes, offset),
            Self::ToFile => pwrite(file, bytes, offset),
        })?)
    }

    fn error(self, offset: u64, cause: impl Into<io::Error>) -> Error {
        let operation = match self {
            Self::FromFile => "read",
            Self::ToFile => "write",
        };
        Error::File {
            operation,
            offset,
            cause: cause.into(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct FileRange<'a> {
    file: BorrowedFd<'a>,
    /// It is `None` unless this is a regular file or a block device.
    blocks: Option<BlockFile<'a>>,
    offset: u64,
    len: u64,
    direction: Direction,
    max_threads: usize,
}

impl<'a> FileRange<'a> {
    /// Refuses a file that would get bytes in the wrong place.
    pub(crate) fn new(
        file: BorrowedFd<'a>,
        offset: u64,
        len: u64,
        direction: Direction,
    ) -> Result<Self> {
        if offset
            .checked_add(len)
            .is_none_or(|end| end > i64::MAX as u64)
        {
            let reason = format!("{len} bytes at {offset} end past the largest possible file");
            return Err(Error::invalid("file offset", reason));
        }
        let flags = fcntl_getfl(file).map_err(|errno| direction.error(offset, errno))?;
        if direction == Direction::ToFile && flags.contains(OFlags::APPEND) {
            let reason =
                "it is open for appending, so Linux would ignore the offsets; open it for writing";
            return Err(Error::invalid("file", reason));
        }
        let stat = fstat(file).map_err(|errno| direction.error(offset, errno))?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let blocks = matches!(kind, FileType::RegularFile | FileType::BlockDevice)
            .then(|| BlockFile::new(file, &stat))
            .transpose()
            .map_err(|cause| direction.error(offset, cause))?;
        let is_cached_write =
            direction == Direction::ToFile && !blocks.as_ref().is_some_and(BlockFile::is_direct);
        let max_threads = match kind {
            FileType::RegularFile if is_cached_write => CACHED_WRITERS,
            FileType::RegularFile | FileType::BlockDevice => STAGING_BUFFERS,
            // A character device may ignore the offsets too, so its bytes must move in order.
            _ => 1,
        };
        Ok(Self {
            file,
            blocks,
            offset,
            len,
            direction,
            max_threads,
        })
    }

    /// Returns how many threads may use the file.
    pub(crate) fn max_threads(&self) -> usize {
        self.max_threads
    }

    /// Moves at least one byte, or fails.
    fn move_some(&self, staged: &mut [u8], offset: u64) -> io::Result<usize> {
        let moved = match &self.blocks {
            Some(blocks) => blocks.move_some(self.direction, staged, offset),
            None => self.direction.call(self.file, staged, offset),
        };
        match (moved?, self.direction) {
            (0, Direction::FromFile) => Err(io::ErrorKind::UnexpectedEof.into()),
            (0, Direction::ToFile) => Err(io::ErrorKind::WriteZero.into()),
            (moved, _) => Ok(moved),
        }
    }
}

impl HostSide for FileRange<'_> {
    fn len(&self) -> u64 {
        self.len
    }

    /// The chunk ends on a file offset that is a multiple of `size`, as `O_DIRECT` needs. With that
    /// flag, one that starts in the middle of a block ends with the block.
    fn take_chunk(&mut self, _: u64, size: u64) -> Self {
        let blocks = self.blocks.as_ref();
        let edge = blocks.and_then(|blocks| blocks.rest_of_block(self.offset));
        let room = (size - self.offset % size).min(edge.unwrap_or(size));
        let chunk = Self {
            len: self.len.min(room),
            ..self.clone()
        };
        self.offset += chunk.len;
        self.len -= chunk.len;
        chunk
    }
}

impl Stageable for FileRange<'_> {
    const UNSTAGED_CHUNK: u64 = CHUNK as u64;

    fn is_read(&self) -> bool {
        self.direction == Direction::ToFile
    }

    fn stage(&mut self, staged: &mut [u8]) -> Result<(), Shortfall> {
        let mut done = 0;
        while done < self.len {
            let moved = self.move_some(&mut staged[done as usize..], self.offset + done);
            done += moved.map_err(|cause| Shortfall {
                done,
                error: self.direction.error(self.offset + done, cause),
            })? as u64;
        }
        Ok(())
    }

    fn copy_unstaged(&mut self, stream: &OwnedStream, at: u64) -> Result<(), Shortfall> {
        // A mapping is aligned as `O_DIRECT` needs.
        let mut pageable =
            MmapMut::map_anon(self.len as usize).map_err(|error| Error::call("mmap", error))?;
        if self.is_read() {
            HostData::Read(&mut pageable).copy_unstaged(stream, at)?;
            return self.stage(&mut pageable);
        }
        let staged = self.stage(&mut pageable);
        let len = staged
            .as_ref()
            .err()
            .map_or(self.len, |shortfall| shortfall.done);
        if len > 0 {
            HostData::Write(&pageable[..len as usize]).copy_unstaged(stream, at)?;
        }
        staged
    }
}

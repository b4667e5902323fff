//! Copies between a buffer and a file, by positioned I/O straight into and out of the staging
//! buffers.

use std::{io, os::fd::BorrowedFd};

use memmap2::MmapMut;
use rustix::{
    fs::{FileType, OFlags, fcntl_getfl, fstat},
    io::{pread, pwrite, retry_on_intr},
};

use super::{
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

#[derive(Clone, Copy)]
pub(crate) struct FileRange<'a> {
    pub(crate) file: BorrowedFd<'a>,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) direction: Direction,
}

impl FileRange<'_> {
    fn error(&self, done: u64, cause: impl Into<io::Error>) -> Error {
        let operation = if self.direction == Direction::ToFile {
            "write"
        } else {
            "read"
        };
        Error::File {
            operation,
            offset: self.offset + done,
            cause: cause.into(),
        }
    }

    /// Refuses a file that would get bytes in the wrong place. Returns how many threads may use it.
    pub(crate) fn check(&self) -> Result<usize> {
        if self
            .offset
            .checked_add(self.len)
            .is_none_or(|end| end > i64::MAX as u64)
        {
            let reason = format!(
                "{} bytes at {} end past the largest possible file",
                self.len, self.offset
            );
            return Err(Error::invalid("file offset", reason));
        }
        let flags = fcntl_getfl(self.file).map_err(|errno| self.error(0, errno))?;
        if self.direction == Direction::ToFile && flags.contains(OFlags::APPEND) {
            let reason =
                "it is open for appending, so Linux would ignore the offsets; open it for writing";
            return Err(Error::invalid("file", reason));
        }
        let mode = fstat(self.file)
            .map_err(|errno| self.error(0, errno))?
            .st_mode;
        let is_cached_write =
            self.direction == Direction::ToFile && !flags.contains(OFlags::DIRECT);
        Ok(match FileType::from_raw_mode(mode) {
            FileType::RegularFile if is_cached_write => CACHED_WRITERS,
            FileType::RegularFile | FileType::BlockDevice => STAGING_BUFFERS,
            // A character device may ignore the offsets too, so its bytes must move in order.
            _ => 1,
        })
    }

    /// Makes one system call, which moves at least one byte or fails.
    fn move_some(&self, staged: &mut [u8], offset: u64) -> io::Result<usize> {
        let moved = retry_on_intr(|| match self.direction {
            Direction::FromFile => pread(self.file, &mut *staged, offset),
            Direction::ToFile => pwrite(self.file, staged, offset),
        });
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

    /// The chunk ends on a file offset that is a multiple of `size`, as `O_DIRECT` needs.
    fn take_chunk(&mut self, _: u64, size: u64) -> Self {
        let chunk = Self {
            len: self.len.min(size - self.offset % size),
            ..*self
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
                error: self.error(done, cause),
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

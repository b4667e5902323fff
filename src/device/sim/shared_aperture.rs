//! One simulated aperture shared by several processes.
//!
//! Each process claims one range of a file's offsets, and locks as many bytes there as it has pinned.
//! The kernel drops a dead process's locks, as the driver drops its pins.

use std::{fs::File, io, os::fd::AsRawFd, path::Path};

const MAX_PROCESSES: i64 = 32;
/// The length of each process's range. Range 0 is no process's: its lock guards all the others.
const STRIDE: i64 = 1 << 48;

pub(super) struct SharedAperture {
    file: File,
    number: i64,
}

impl SharedAperture {
    pub(super) fn take(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut shared = Self { file, number: 0 };
        shared.number = (1..=MAX_PROCESSES)
            .find(|number| shared.fcntl(libc::F_OFD_SETLK, libc::F_WRLCK, number * STRIDE, 1).is_ok())
            .ok_or_else(|| {
                io::Error::other(format!("{MAX_PROCESSES} simulators share this aperture already"))
            })?;
        Ok(shared)
    }

    fn fcntl(&self, command: i32, kind: i32, start: i64, len: i64) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: start,
            l_len: len,
            l_pid: 0,
        };
        // SAFETY: the three lock commands take a pointer to a `flock`.
        if unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(lock)
    }

    /// What the other processes have pinned.
    pub(super) fn others(&self) -> u64 {
        let locks = (1..=MAX_PROCESSES)
            .filter_map(|number| self.fcntl(libc::F_OFD_GETLK, libc::F_WRLCK, number * STRIDE, 1).ok());
        locks.filter(|lock| i32::from(lock.l_type) != libc::F_UNLCK).map(|lock| lock.l_len as u64 - 1).sum()
    }

    /// Raises our share to `pinned` if that and the others' shares fit in `capacity`.
    pub(super) fn grow(&self, pinned: u64, capacity: u64) -> io::Result<bool> {
        self.fcntl(libc::F_OFD_SETLKW, libc::F_WRLCK, 0, 1)?;
        let fits = pinned + self.others() <= capacity;
        let grown = fits
            .then(|| self.fcntl(libc::F_OFD_SETLK, libc::F_WRLCK, self.number * STRIDE, pinned as i64 + 1));
        self.fcntl(libc::F_OFD_SETLK, libc::F_UNLCK, 0, 1)?;
        grown.transpose().map(|_| fits)
    }

    /// Lowers our share to `pinned`.
    pub(super) fn shrink(&self, pinned: u64) -> io::Result<()> {
        let kept = pinned as i64 + 1;
        self.fcntl(libc::F_OFD_SETLK, libc::F_UNLCK, self.number * STRIDE + kept, STRIDE - kept).map(drop)
    }
}

//! A table of numbers that processes share through locks on a file, with no daemon.
//!
//! Each process has a *place*, and each of its numbers a *column*. Number `n` is a lock on `n + 1`
//! bytes at an offset that the place and the column give. Nothing is written to the file, so a
//! device node serves. No call waits for another process, and the kernel drops a dead process's
//! locks, which its forked children do not share.
//!
//! Every release of the library must keep this layout, since different ones may share a GPU.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd};

use crate::process::ParentOnlyFile;

const PLACES: i64 = 256;
/// The offsets that one number may take.
const CELL: i64 = 1 << 48;

/// One process's place in a ledger.
pub(crate) struct Ledger {
    file: ParentOnlyFile,
    /// The first of its columns, in which a lock claims the place.
    first_column: u8,
    place: i64,
}

impl Ledger {
    /// The first column of the windows' ledger, and of the simulator's. Both may be on one file.
    pub const WINDOWS: u8 = 1;
    pub(super) const SIMULATORS: u8 = 32;
    /// The largest number that a column holds.
    pub const MAX: u64 = CELL as u64 - 2;

    /// Takes the first free place. `file` must be open for writing, and not be used for another
    /// place.
    pub fn join(file: File, first_column: u8) -> io::Result<Self> {
        let mut ledger = Self {
            file: ParentOnlyFile::new(file),
            first_column,
            place: 0,
        };
        while ledger
            .fcntl(
                libc::F_OFD_SETLK,
                libc::F_WRLCK,
                ledger.cell(0)..ledger.cell(0) + 1,
            )
            .is_err()
        {
            ledger.place += 1;
            if ledger.place == PLACES {
                return Err(io::Error::other(format!(
                    "the file takes no locks, or has {PLACES} users already"
                )));
            }
        }
        Ok(ledger)
    }

    fn column_start(&self, column: u8) -> i64 {
        i64::from(self.first_column + column) * PLACES * CELL
    }

    fn cell(&self, column: u8) -> i64 {
        self.column_start(column) + self.place * CELL
    }

    fn fcntl(&self, command: i32, kind: i32, offsets: Range<i64>) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: offsets.start,
            l_len: offsets.end - offsets.start,
            l_pid: 0,
        };
        // SAFETY: the three lock commands take a pointer to a `flock`.
        if unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(lock)
    }

    /// Changes one of our numbers from `old`, which is zero at first, to `new`.
    pub fn set(&self, column: u8, old: u64, new: u64) -> io::Result<()> {
        let cell = self.cell(column);
        let end = cell + 1 + new.min(Self::MAX) as i64;
        let (kind, offsets) = if new < old {
            (libc::F_UNLCK, end..cell + CELL)
        } else {
            (libc::F_WRLCK, cell..end)
        };
        self.fcntl(libc::F_OFD_SETLK, kind, offsets).map(drop)
    }

    /// Returns the place and the number of every other process that has set a column.
    pub fn others(&self, column: u8) -> Vec<(u8, u64)> {
        let start = self.column_start(column);
        let mut found = Vec::new();
        // The kernel tells of any one lock in a range, so both sides of it are searched in turn.
        let mut unsearched = Vec::from([(0, PLACES)]);
        while let Some((first, end)) = unsearched.pop() {
            let lock = self.fcntl(
                libc::F_OFD_GETLK,
                libc::F_WRLCK,
                start + first * CELL..start + end * CELL,
            );
            let Some(lock) = lock
                .ok()
                .filter(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
            else {
                continue;
            };
            let place = (lock.l_start - start).div_euclid(CELL);
            // Another program may have locked the file in its own way.
            if (first..end).contains(&place) && (1..CELL).contains(&lock.l_len) {
                found.push((place as u8, lock.l_len as u64 - 1));
                unsearched.extend(
                    [(first, place), (place + 1, end)]
                        .iter()
                        .filter(|(from, to)| from < to),
                );
            }
        }
        found
    }

    /// Returns the sum of the other processes' numbers in a column.
    pub fn sum_of_others(&self, column: u8) -> u64 {
        self.others(column).iter().map(|(_, number)| number).sum()
    }

    /// Runs `work` while no other process does. This alone waits, so only the simulator uses it.
    pub(super) fn in_turn<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.fcntl(libc::F_OFD_SETLKW, libc::F_WRLCK, 0..1)?;
        let result = work();
        self.fcntl(libc::F_OFD_SETLK, libc::F_UNLCK, 0..1)
            .map(|_| result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_sees_the_numbers_of_the_others_until_they_leave() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let join = || Ledger::join(file.reopen().unwrap(), Ledger::WINDOWS).unwrap();
        let [first, second, third] = [join(), join(), join()];
        let reader = join();
        let read = |column| {
            let mut numbers = reader.others(column);
            numbers.sort_unstable();
            numbers
        };
        second.set(0, 0, u64::MAX).unwrap();
        third
            .set(0, 0, 9)
            .and_then(|()| third.set(0, 9, 4))
            .unwrap();
        first
            .set(1, 0, 7)
            .and_then(|()| reader.set(1, 0, 8))
            .unwrap();
        assert_eq!(
            (read(0), read(1)),
            (vec![(0, 0), (1, Ledger::MAX), (2, 4)], vec![(0, 7)])
        );
        drop(second);
        assert_eq!((reader.sum_of_others(0), join().place), (4, 1));
    }
}

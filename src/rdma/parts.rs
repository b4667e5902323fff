//! A transfer's range as a series of registered parts, of which only a few are held at a time.

use std::{collections::VecDeque, ops::Range};

use super::ring::Ring;
use crate::{
    Buffer, Error, Result,
    nic::{NicLease, NicLeases, NicRange},
    range,
};

/// How many parts are held: fewer than the window registers ahead. Completions come in bursts, and
/// a deeper burst would outrun those.
const DEPTH: usize = 3;
/// A direct sender refills without a round trip, so one slot on the wire and one queued will do.
const SEND_DEPTH: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Send,
    Receive,
}

/// Registered bytes that stand for `offset..offset + len` of the transfer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) address: u64,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
}

impl Part {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.len
    }
}

enum Backing<'a> {
    /// The buffer's own slots.
    Direct { registered: &'a NicRange, pieces: NicLeases<'a>, leases: VecDeque<NicLease> },
    /// The ring's thirds in turn.
    Staged { ring: &'a mut Ring, buffer: &'a Buffer, range: Range<u64>, taken: u64 },
}

pub(super) struct Parts<'a> {
    role: Role,
    backing: Backing<'a>,
    held: VecDeque<Part>,
}

impl<'a> Parts<'a> {
    pub(super) fn direct(role: Role, registered: &'a NicRange) -> Self {
        let backing = Backing::Direct { registered, pieces: registered.leases(..), leases: VecDeque::new() };
        Self { role, backing, held: VecDeque::new() }
    }

    pub(super) fn staged(role: Role, ring: &'a mut Ring, buffer: &'a Buffer, range: Range<u64>) -> Self {
        Self { role, backing: Backing::Staged { ring, buffer, range, taken: 0 }, held: VecDeque::new() }
    }

    pub(super) fn oldest(&self) -> Option<Part> {
        self.held.front().copied()
    }

    /// The next part; or `None` at the end, or if one must be retired first.
    ///
    /// It waits for room only while it holds nothing. So it never waits for itself, however far
    /// the window has shrunk.
    pub(super) fn take(&mut self) -> Result<Option<Part>> {
        let sends_directly = self.role == Role::Send && matches!(self.backing, Backing::Direct { .. });
        if self.held.len() == if sends_directly { SEND_DEPTH } else { DEPTH } {
            return Ok(None);
        }
        let part = match &mut self.backing {
            Backing::Direct { pieces, leases, .. } => {
                let lease = match if leases.is_empty() { pieces.next() } else { pieces.try_next() } {
                    None => return Ok(None),
                    Some(Err(Error::Leased { .. } | Error::BarFull { .. })) if !leases.is_empty() => {
                        return Ok(None);
                    }
                    Some(lease) => lease?,
                };
                let (offset, len, address) = (lease.offset(), lease.len(), lease.address());
                let part = Part { offset, len, address, lkey: lease.lkey(), rkey: lease.rkey() };
                leases.push_back(lease);
                part
            }
            Backing::Staged { ring, buffer, range, taken } => {
                let third = range::floor(ring.len() / DEPTH as u64, 256);
                let (offset, len) = (*taken, third.min(range::len(range) - *taken));
                if len == 0 {
                    return Ok(None);
                }
                let place = offset % (third * DEPTH as u64);
                if self.role == Role::Send {
                    ring.load(place, buffer, range.start + offset..range.start + offset + len)?;
                }
                *taken += len;
                Part { offset, len, address: ring.address() + place, lkey: ring.lkey(), rkey: ring.rkey() }
            }
        };
        self.held.push_back(part);
        Ok(Some(part))
    }

    /// Releases the oldest part, whose writes have completed. What was received is then in the
    /// buffer, and visible to kernels.
    pub(super) fn retire(&mut self) -> Result<()> {
        let Some(part) = self.held.pop_front() else { return Ok(()) };
        match &mut self.backing {
            Backing::Direct { registered, leases, .. } => {
                if self.role == Role::Receive {
                    registered.flush()?;
                }
                leases.pop_front();
            }
            Backing::Staged { ring, buffer, range, .. } if self.role == Role::Receive => {
                let place = part.address - ring.address();
                ring.unload(place..place + part.len, buffer, range.start + part.offset)?;
            }
            Backing::Staged { .. } => {}
        }
        Ok(())
    }
}

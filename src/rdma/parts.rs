//! Gives a connection the registered memory for its bytes, a few parts at a time. Each part is a
//! slot of the buffer itself or a piece of a staging ring, and one payload may have both kinds.

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
    time::Instant,
};

use super::{
    costs::{Costs, PartMode},
    error::{Error, Result},
    link::{Nic, Path},
    paths::{Paths, Payload},
    protocol::Part,
    settings::Settings,
};
use crate::{Gpu, nic::NicLease, range};

/// A direct sender refills without a round trip, so one slot on the wire and one queued will do.
const SEND_DEPTH: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Send,
    Receive,
}

/// The memory that holds a part.
enum Backing {
    /// The buffer itself. There is no lease where the whole range stays registered.
    Direct(Option<NicLease>),
    /// This offset in the staging ring.
    Staged(u64),
    /// The ring for host bytes.
    Host,
}

/// A part that the NIC may be using.
struct Held {
    positions: Range<u64>,
    backing: Backing,
}

/// Fields drop in order, so the leases go before their range.
pub(super) struct Parts {
    role: Role,
    held: VecDeque<Held>,
    payload: Option<Payload>,
    pub paths: Paths,
}

impl Parts {
    pub fn new(role: Role, nic: Arc<dyn Nic>, gpu: Option<Gpu>, settings: &Settings) -> Self {
        Self {
            role,
            held: VecDeque::new(),
            payload: None,
            paths: Paths::new(nic, gpu, settings, Costs::new(role == Role::Receive)),
        }
    }

    /// Sets what the next parts come from.
    pub fn begin(&mut self, payload: Payload) {
        self.payload = Some(payload);
    }

    /// Returns how the payload's latest part travelled.
    pub fn path(&self) -> Path {
        self.paths.path_of(self.payload.as_ref())
    }

    /// Ends the payload, none of whose own slots the NIC may still use, and deregisters it.
    /// Only one that `was_moved` says anything about the costs.
    pub fn finish(&mut self, was_moved: bool) {
        if let Some(payload) = self.payload.take() {
            self.paths.finish(payload, was_moved);
        }
    }

    /// Lets go of everything. The link must have been stopped.
    pub fn clear(&mut self) {
        self.held.clear();
        self.payload = None;
        self.paths.drop_rings();
    }

    fn leases(&self) -> impl Iterator<Item = &NicLease> {
        self.held.iter().filter_map(|held| match &held.backing {
            Backing::Direct(lease) => lease.as_ref(),
            _ => None,
        })
    }

    /// Whether the NIC may be using the payload's own memory.
    pub fn holds_slots(&self) -> bool {
        self.leases().next().is_some()
    }

    /// Checks that the payload's first part can be had. The peer is not involved, and may keep us
    /// waiting for long, so a slot stays only in the window's cache.
    pub fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Some(payload) = self.payload.as_mut().filter(|payload| payload.len > 0) else {
            return Poll::Ready(Ok(()));
        };
        self.paths.poll_mode(payload, 0, None, waker).map_ok(|_| {
            payload.direct.as_mut().and_then(|direct| direct.take(0));
        })
    }

    /// Returns the part at `position`; or `None` until one has been retired, or the waker is
    /// called.
    ///
    /// It waits for room only while it holds no slot. So it never waits for itself, however far the
    /// window has shrunk.
    pub fn take(&mut self, position: u64, waker: &Waker) -> Result<Option<Part>> {
        if self.role == Role::Send && self.leases().count() >= SEND_DEPTH {
            return Ok(None);
        }
        let newest = self.leases().last().map(NicLease::len);
        let Some(payload) = &mut self.payload else {
            return Ok(None);
        };
        let offset = position % payload.len;
        let Poll::Ready(mode) = self.paths.poll_mode(payload, offset, newest, waker)? else {
            return Ok(None);
        };
        let taken = match (mode, &mut payload.direct, &mut self.paths.staging) {
            (PartMode::Direct, Some(direct), _) => direct
                .take(offset)
                .map(|(part, lease)| (part, Backing::Direct(lease))),
            (PartMode::Staged, _, Some(staging)) => {
                let Some((ring_offset, part)) = staging.space.take(payload.len - offset) else {
                    return Ok(None);
                };
                if let (Role::Send, Some((buffer, start))) = (self.role, &payload.buffer) {
                    let started = Instant::now();
                    staging.ring.load(
                        ring_offset,
                        buffer,
                        start + offset..start + offset + part.len,
                    )?;
                    payload.spent += started.elapsed();
                }
                Some((part, Backing::Staged(ring_offset)))
            }
            _ => None,
        };
        Ok(taken.map(|(part, backing)| {
            self.held.push_back(Held {
                positions: position..position + part.len,
                backing,
            });
            part
        }))
    }

    /// Returns a part that is filled with up to `len` bytes of `reader`, or `None` until one has
    /// been retired.
    pub fn take_from(&mut self, reader: &mut dyn io::Read, len: u64) -> Result<Option<Part>> {
        let staging = self.paths.host_staging()?;
        let Some((ring_offset, part)) = staging.space.take(len) else {
            return Ok(None);
        };
        self.held.push_back(Held {
            positions: 0..part.len,
            backing: Backing::Host,
        });
        staging
            .fill(ring_offset, part.len, reader)
            .map_err(|cause| Error::Callback { cause })?;
        Ok(Some(part))
    }

    /// Makes positions that the NIC has written visible to kernels, in the payload's buffer.
    pub fn settle(&mut self, written: &Range<u64>) -> Result<()> {
        let Some(payload) = &mut self.payload else {
            return Ok(());
        };
        let mut needs_flush = false;
        for Held { positions, backing } in &self.held {
            let piece = range::intersect(positions, written);
            match (backing, &mut self.paths.staging, &payload.buffer) {
                _ if piece.is_empty() => {}
                (Backing::Staged(ring_offset), Some(staging), Some((buffer, start))) => {
                    let from = ring_offset + (piece.start - positions.start);
                    let started = Instant::now();
                    staging.ring.unload(
                        from..from + range::len(&piece),
                        buffer,
                        start + piece.start % payload.len,
                    )?;
                    payload.spent += started.elapsed();
                }
                _ => needs_flush = true,
            }
        }
        match &payload.direct {
            Some(direct) if needs_flush => Ok(direct.registered.flush()?),
            _ => Ok(()),
        }
    }

    /// Lets go of the oldest part, which the NIC has finished with.
    pub fn retire(&mut self) {
        let Some(Held { positions, backing }) = self.held.pop_front() else {
            return;
        };
        let len = range::len(&positions);
        match (backing, &mut self.paths.staging, &mut self.paths.host) {
            (Backing::Staged(_), Some(staging), _) => staging.space.give_back(len),
            (Backing::Host, _, Some(host)) => host.space.give_back(len),
            _ => {}
        }
    }

    /// Lets go of the parts that end at or before `position`.
    pub fn retire_to(&mut self, position: u64) {
        while self
            .held
            .front()
            .is_some_and(|held| held.positions.end <= position)
        {
            self.retire();
        }
    }
}

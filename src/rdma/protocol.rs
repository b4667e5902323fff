//! The order of the protocol's messages, and the checks on each. It uses a [`Link`], and no verbs.

use std::{collections::VecDeque, io, ops::Range, time::Duration};

use super::{
    error::{Error, Result},
    link::{Event, Link, MAX_WRITES, Write},
    parts::{Part, Parts},
    wire::{ByeReason, Grant, MAX_GRANTS, Message},
};
use crate::MIB;

/// Longer writes are no faster, and each completion shows that the peer is still there.
const MAX_WRITE_LEN: u64 = MIB;
/// How long a side that is leaving waits for its last message to arrive.
const LINGER: Duration = Duration::from_secs(1);

/// A transfer that a sender is waiting to begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Its length in bytes. It comes from the peer, so check it before you allocate.
    pub len: u64,
    /// The sender's [tag](super::Outgoing::tag).
    pub tag: u64,
}

pub(super) type Callback<'a> = Box<dyn FnMut(Range<u64>) -> io::Result<()> + 'a>;

/// How far a transfer has come.
pub(super) struct Progress<'a> {
    /// Where the transfer starts in its buffer.
    start: u64,
    len: u64,
    delivered: u64,
    callback: Option<Callback<'a>>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(range: &Range<u64>, callback: Option<Callback<'a>>) -> Self {
        Self { start: range.start, len: range.end - range.start, delivered: 0, callback }
    }

    fn advance(&mut self, end: u64) -> Result<()> {
        let range = self.start + self.delivered..self.start + end;
        self.delivered = end;
        match &mut self.callback {
            Some(callback) if !range.is_empty() => callback(range).map_err(|cause| Error::Callback { cause }),
            _ => Ok(()),
        }
    }

    pub(super) fn failure(&self, cause: Error) -> Error {
        Error::Transfer { delivered: self.delivered, len: self.len, cause: Box::new(cause) }
    }
}

/// One end of a connection. Dropping it sends BYE and stops the link.
pub(super) struct Peer {
    link: Box<dyn Link>,
    timeout: Duration,
    open: bool,
}

impl Peer {
    /// Exchanges versions.
    pub(super) fn handshake(link: Box<dyn Link>, timeout: Duration) -> Result<Self> {
        let mut peer = Self { link, timeout, open: true };
        peer.link.send(Message::Hello);
        let failure = match peer.next("the peer's greeting") {
            Ok(Event::Message(Message::Hello)) => return Ok(peer),
            Ok(other) => out_of_turn(&other),
            Err(error) => error,
        };
        peer.end(ByeReason::after(&failure));
        Err(failure)
    }

    pub(super) fn is_open(&self) -> bool {
        self.open
    }

    /// Stops the link, having told the peer why if there is a `reason`.
    pub(super) fn end(&mut self, reason: Option<ByeReason>) {
        if !std::mem::take(&mut self.open) {
            return;
        }
        if let Some(reason) = reason {
            self.link.send(Message::Bye(reason));
            self.link.drain(self.timeout.min(LINGER));
        }
        self.link.stop();
    }

    fn next(&mut self, awaited: &'static str) -> Result<Event> {
        match self.link.next(self.timeout)? {
            Some(Event::Message(Message::Bye(reason))) => Err(reason.into_error()),
            Some(event) => Ok(event),
            None => Err(Error::TimedOut { awaited, waited: self.timeout }),
        }
    }

    pub(super) fn await_offer(&mut self) -> Result<Offer> {
        match self.next("the sender to offer a transfer")? {
            Event::Message(Message::Offer { len, tag }) => Ok(Offer { len, tag }),
            other => Err(out_of_turn(&other)),
        }
    }

    /// Receives an offered transfer, up to but without its last `Delivered`.
    pub(super) fn receive(&mut self, parts: &mut Parts, progress: &mut Progress) -> Result<()> {
        loop {
            while let Some(Part { offset, len, address, rkey, .. }) = parts.take()? {
                self.link.send(Message::Grant(Grant { offset, len, address, rkey }));
            }
            let Some(due) = parts.oldest().map(|part| part.end()) else { return Ok(()) };
            match self.next("the sender's data")? {
                Event::Message(Message::Wrote { end }) if end == due => {}
                Event::Message(Message::Wrote { end }) => {
                    return Err(Error::protocol(format!(
                        "it wrote up to byte {end}, but its grant ends at {due}"
                    )));
                }
                other => return Err(out_of_turn(&other)),
            }
            parts.retire()?;
            progress.advance(due)?;
            if due < progress.len {
                self.link.send(Message::Delivered { end: due });
            }
        }
    }

    /// Ends a received transfer. The bytes are here, so a link that fails now fails the next one.
    pub(super) fn confirm(&mut self, len: u64) {
        self.link.send(Message::Delivered { end: len });
        self.link.drain(self.timeout);
    }

    /// Sends a transfer. If it succeeds, no write is left in flight.
    pub(super) fn send(&mut self, tag: u64, parts: &mut Parts, progress: &mut Progress) -> Result<()> {
        let mut sending = SendState::default();
        self.link.send(Message::Offer { len: progress.len, tag });
        loop {
            sending.post(&mut *self.link, parts)?;
            let awaited =
                if sending.granted == 0 { "the receiver to take the transfer" } else { "the receiver" };
            match self.next(awaited)? {
                Event::Written => sending.complete(parts)?,
                Event::Message(Message::Grant(grant)) => sending.accept_grant(grant, progress.len)?,
                Event::Message(Message::Delivered { end }) => {
                    if progress.len > 0 && sending.unconfirmed.pop_front() != Some(end) || end > progress.len
                    {
                        let reason = format!("it confirms {end} bytes, which is not the next grant's end");
                        return Err(Error::protocol(reason));
                    }
                    progress.advance(end)?;
                    if end == progress.len {
                        break;
                    }
                }
                other => return Err(out_of_turn(&other)),
            }
        }
        // The last confirmation can overtake the NIC's acknowledgements, and the peer may then leave.
        if !sending.writes.iter().all(|_| matches!(self.next("the last writes"), Ok(Event::Written))) {
            self.end(None);
        }
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.end(Some(if std::thread::panicking() { ByeReason::Cancelled } else { ByeReason::Closed }));
    }
}

fn out_of_turn(event: &Event) -> Error {
    match event {
        Event::Message(message) => Error::protocol(format!("it sent {message:?} out of turn")),
        Event::Written => Error::protocol("a write completed outside a transfer"),
    }
}

/// The sender's state during one transfer. Its parts and the receiver's grants cut the transfer at
/// different places, and each write lies within one of each.
#[derive(Default)]
struct SendState {
    /// The bytes granted, and the bytes posted.
    granted: u64,
    posted: u64,
    /// Grants with bytes yet to be posted.
    grants: VecDeque<Grant>,
    /// The ends of the grants that are posted in full, and not yet confirmed.
    unconfirmed: VecDeque<u64>,
    /// The ends of the writes in flight.
    writes: VecDeque<u64>,
    newest: Option<Part>,
}

impl SendState {
    fn accept_grant(&mut self, grant: Grant, total: u64) -> Result<()> {
        let Grant { offset, len, address, .. } = grant;
        let fault = if offset != self.granted {
            format!("a grant starts at byte {offset}, not at {}", self.granted)
        } else if len == 0 || len > total - offset {
            format!("a grant of {len} bytes at {offset} does not fit a transfer of {total}")
        } else if address.checked_add(len).is_none() {
            format!("a grant of {len} bytes at address {address:#x} wraps round")
        } else if self.grants.len() + self.unconfirmed.len() == MAX_GRANTS {
            format!("more than {MAX_GRANTS} grants are open")
        } else {
            self.granted += len;
            self.grants.push_back(grant);
            return Ok(());
        };
        Err(Error::protocol(fault))
    }

    /// Posts every write that it can. A part is taken only once a grant covers it, so a sender that
    /// waits for its receiver holds one at most.
    fn post(&mut self, link: &mut dyn Link, parts: &mut Parts) -> Result<()> {
        while let Some(&grant) = self.grants.front().filter(|_| self.writes.len() < MAX_WRITES) {
            if self.newest.is_none_or(|part| part.end() == self.posted) {
                self.newest = parts.take()?;
            }
            let Some(part) = self.newest else { break };
            let (at, grant_end) = (self.posted, grant.offset + grant.len);
            self.posted = grant_end.min(part.end()).min(at + MAX_WRITE_LEN);
            link.write(Write {
                from: part.address + (at - part.offset),
                lkey: part.lkey,
                to: grant.address + (at - grant.offset),
                rkey: grant.rkey,
                len: (self.posted - at) as u32,
            });
            self.writes.push_back(self.posted);
            if self.posted == grant_end {
                link.send(Message::Wrote { end: grant_end });
                self.grants.pop_front();
                self.unconfirmed.push_back(grant_end);
            }
        }
        Ok(())
    }

    fn complete(&mut self, parts: &mut Parts) -> Result<()> {
        let written = self.writes.pop_front();
        if parts.oldest().is_some_and(|part| Some(part.end()) == written) {
            parts.retire()?;
        }
        Ok(())
    }
}

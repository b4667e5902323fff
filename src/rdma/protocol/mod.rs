//! The protocol as two state machines, one for each end of a connection. They do no I/O, touch no
//! memory and read no clock: a driver gives them messages, registered parts and the time, and posts
//! what they queue.
//!
//! A transfer and a frame stream move their bytes in the same way. Each byte has a *position*. The
//! receiver *grants* ranges of positions, which tells the sender where to write them. In a transfer
//! a position is an offset. In a frame stream positions only grow, and one that is divided by the
//! ring's length leaves its offset in the ring; each such length is a *lap*.

mod receive;
mod send;
#[cfg(test)]
mod tests;
pub(super) mod wire;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub use self::receive::Offer;
use self::wire::{FRAME_ALIGNMENT, Message};
pub(super) use self::{
    receive::{ArrivedFrame, ReceiveEvent, ReceiveMachine, RingState},
    send::{SendEvent, SendMachine},
};
use super::error::{Error, Result};

/// A peer that keeps to the protocol cannot make this much wait to be posted.
const MAX_OUTBOX: usize = 256;

/// Registered bytes on this side.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub len: u64,
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
}

/// One RDMA write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Write {
    pub from: u64,
    pub lkey: u32,
    pub to: u64,
    pub rkey: u32,
    pub len: u32,
}

/// Work for the link, which must arrive in the order in which it was queued.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transmit {
    Message(Message),
    Write(Write),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timeouts {
    pub handshake: Duration,
    pub idle: Option<Duration>,
    pub transfer: Duration,
}

/// What a machine that has been greeted is waiting for.
pub(super) enum Awaited {
    /// Its own driver or the consumer, for whom no time is set.
    Local,
    /// The peer's next transfer or frame.
    Work,
    /// The next step of work that has begun.
    Peer(&'static str),
}

/// What both machines keep: the greeting, the queue for the link, and the timer.
pub(super) struct Session {
    pub timeouts: Timeouts,
    pub is_greeted: bool,
    pub outbox: VecDeque<Transmit>,
    /// When the present wait began. It is `None` if something has happened since the time was last
    /// given.
    waiting_since: Option<Instant>,
}

impl Session {
    fn new(timeouts: Timeouts) -> Self {
        Self {
            timeouts,
            is_greeted: false,
            outbox: [Transmit::Message(Message::Hello)].into(),
            waiting_since: None,
        }
    }

    fn restart_timer(&mut self) {
        self.waiting_since = None;
    }

    pub fn send(&mut self, message: Message) {
        self.outbox.push_back(Transmit::Message(message));
        self.restart_timer();
    }
}

/// One end of a connection. Any error ends it.
pub(super) trait Machine {
    /// What it tells its driver.
    type Event;

    fn session(&mut self) -> &mut Session;

    fn awaited(&self) -> Awaited;

    /// Takes the peer's greeting, or any message but a BYE that follows it.
    fn handle_checked(&mut self, message: Message) -> Result<Option<Self::Event>>;

    /// Takes the completion of the oldest write.
    fn handle_written(&mut self) -> Result<Option<Self::Event>>;

    /// Takes the bytes of a message from the peer.
    fn handle_message(&mut self, bytes: &[u8]) -> Result<Option<Self::Event>> {
        let message = Message::decode(bytes)?;
        let session = self.session();
        session.restart_timer();
        if let Message::Bye(reason) = message {
            return Err(reason.into_error());
        }
        if session.is_greeted == (message == Message::Hello) {
            return Err(out_of_turn(message));
        }
        session.is_greeted = true;
        if session.outbox.len() > MAX_OUTBOX {
            return Err(Error::protocol(
                "it keeps sending, and does not take our messages",
            ));
        }
        self.handle_checked(message)
    }

    /// Takes the time, and returns when it must be given again. The driver calls this whenever it
    /// has nothing else to give, so the time that the driver itself takes never counts against the
    /// peer.
    fn handle_time(&mut self, now: Instant) -> Result<Option<Instant>> {
        let awaited = self.awaited();
        let session = self.session();
        let (limit, awaited) = match awaited {
            _ if !session.is_greeted => (Some(session.timeouts.handshake), "the peer's greeting"),
            Awaited::Local => (None, ""),
            Awaited::Work => (session.timeouts.idle, "the sender to send anything"),
            Awaited::Peer(what) => (Some(session.timeouts.transfer), what),
        };
        let Some(limit) = limit else {
            session.restart_timer();
            return Ok(None);
        };
        match session.waiting_since.get_or_insert(now).checked_add(limit) {
            Some(deadline) if deadline <= now => Err(Error::TimedOut {
                awaited,
                waited: limit,
            }),
            deadline => Ok(deadline),
        }
    }
}

fn out_of_turn(message: Message) -> Error {
    Error::protocol(format!("it sent {message:?} out of turn"))
}

/// Returns how much of a ring a frame of `len` bytes takes.
pub(super) fn footprint(len: u64) -> u64 {
    len.max(1).next_multiple_of(FRAME_ALIGNMENT)
}

/// Returns the end of the lap in which `position` lies.
fn lap_end(position: u64, ring_len: u64) -> u64 {
    position - position % ring_len + ring_len
}

//! The half of the state machine that sends transfers and frames.

use std::collections::VecDeque;

use super::{
    Part, Transmit, Write, footprint, out_of_turn, place,
    timer::{Awaited, Timer},
    wire::{
        FRAME_ALIGNMENT, Grant, MAX_CREDITS, MAX_FRAMES_IN_FLIGHT, MAX_GRANTS, MAX_POSITION,
        Message, Room,
    },
};
use crate::rdma::error::{Error, Result};

/// How many writes may be queued and not yet complete.
const MAX_WRITES: usize = 32;

#[derive(Debug, PartialEq)]
pub(crate) enum SendEvent {
    /// The transport has finished with the oldest part.
    PartWritten,
    /// The transfer's bytes up to this offset are in the receiver's buffer.
    Delivered(u64),
    /// The transfer has passed the receiver's check.
    Approved,
    /// The receiver does not want the transfer or the frame stream, or has found the transfer bad.
    /// It may say why.
    Refused(Option<String>),
}

enum State {
    Idle,
    /// It holds the ends of the grants that are queued in full, and not yet confirmed.
    Transfer(VecDeque<u64>),
    /// The transfer has been delivered, and the receiver is checking it.
    AwaitingVerdict,
    Opening,
    Stream(Stream),
}

#[derive(Default)]
struct Stream {
    ring_len: u64,
    room: Room,
    sent: u64,
    delivered: u64,
    /// The message that will follow the writes of the frame that is under way.
    frame: Option<Message>,
    /// How many credits have come, and how many of those we have acknowledged.
    credits: u64,
    acknowledged: u64,
    /// How much room the receiver knows us to be waiting for, or 0.
    wanted: u64,
}

pub(crate) struct SendHalf {
    pub(super) outbox: VecDeque<Transmit>,
    pub(super) timer: Timer,
    max_write_len: u32,
    state: State,
    /// The positions up to which bytes are granted, are queued, and are to be sent.
    granted: u64,
    queued: u64,
    end: u64,
    /// The grants that reach past `queued`.
    grants: VecDeque<Grant>,
    /// What is left of the newest part.
    part: Option<Part>,
    /// For each write in flight, whether it is the last of its part.
    writes: VecDeque<bool>,
}

impl SendHalf {
    pub(super) fn new(max_write_len: u32) -> Self {
        Self {
            outbox: VecDeque::new(),
            timer: Timer::default(),
            max_write_len,
            state: State::Idle,
            granted: 0,
            queued: 0,
            end: 0,
            grants: VecDeque::new(),
            part: None,
            writes: VecDeque::new(),
        }
    }

    /// Queues a message that moves the work on.
    fn send(&mut self, message: Message) {
        self.outbox.push_back(Transmit::Message(message));
        self.timer.restart();
    }

    /// Whether no transfer or frame stream is under way.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    pub fn has_writes_in_flight(&self) -> bool {
        !self.writes.is_empty()
    }

    /// Begins a transfer. The half must be idle.
    pub fn offer(&mut self, len: u64, tag: u64) {
        self.state = State::Transfer(VecDeque::new());
        self.granted = 0;
        self.queued = 0;
        self.end = len;
        self.send(Message::Offer { len, tag });
    }

    /// Queues a write that is a whole part, and belongs to no transfer or frame.
    pub fn write(&mut self, write: Write) {
        self.outbox.push_back(Transmit::Write(write));
        self.writes.push_back(true);
    }

    /// Asks for a ring. The half must be idle.
    pub fn open_stream(&mut self, tag: u64) {
        self.state = State::Opening;
        self.send(Message::Open { tag });
    }

    fn stream(&self) -> Option<&Stream> {
        if let State::Stream(stream) = &self.state {
            Some(stream)
        } else {
            None
        }
    }

    /// Returns the length of the receiver's ring, once it has offered one.
    pub fn ring_len(&self) -> Option<u64> {
        self.stream().map(|stream| stream.ring_len)
    }

    /// Whether a frame has begun, and has writes yet to be queued.
    pub fn is_in_frame(&self) -> bool {
        self.stream().is_some_and(|stream| stream.frame.is_some())
    }

    /// Whether the receiver has published every frame that was sent.
    pub fn has_delivered_frames(&self) -> bool {
        self.stream()
            .is_none_or(|stream| stream.delivered == stream.sent)
    }

    /// Begins a frame that is no longer than the ring, if there is room for all of it, and says
    /// whether it has. So a frame that has begun never waits for the consumer.
    pub fn begin_frame(&mut self, len: u64, tag: u64) -> bool {
        let State::Stream(stream) = &mut self.state else {
            return false;
        };
        let wanted = footprint(len);
        let Some(position) = place(
            stream.room,
            stream.ring_len,
            stream.sent,
            self.queued,
            wanted,
        ) else {
            if std::mem::replace(&mut stream.wanted, wanted) != wanted {
                stream.acknowledged = stream.credits;
                let credits = stream.credits;
                self.send(Message::Ack { credits, wanted });
            }
            return false;
        };
        if stream.sent - stream.delivered == MAX_FRAMES_IN_FLIGHT {
            return false;
        }
        stream.frame = Some(Message::Frame { position, len, tag });
        stream.wanted = 0;
        if position != self.queued {
            self.send(Message::Wrap { position });
        }
        self.timer.restart();
        self.skip_to(position);
        self.end = position + len;
        self.queue_writes();
        true
    }

    /// Whether it needs the next part of the payload. It does only once a grant covers that part's
    /// start, so a sender that waits for its receiver holds little.
    pub fn wants_part(&self) -> bool {
        self.part.is_none() && self.can_write()
    }

    /// Takes the part that it wants, which must end within the payload.
    pub fn supply(&mut self, part: Part) {
        self.part = Some(part);
        self.timer.restart();
        self.queue_writes();
    }

    fn can_write(&self) -> bool {
        self.queued < self.end && !self.grants.is_empty() && self.writes.len() < MAX_WRITES
    }

    /// Moves on to `position`, and forgets the grants that end before it.
    fn skip_to(&mut self, position: u64) {
        self.queued = position;
        self.grants.retain(|grant| grant.end() > position);
    }

    /// Queues every write that it can. Parts and grants cut the payload at different offsets, and
    /// each write lies within one of each.
    fn queue_writes(&mut self) {
        while self.can_write()
            && let (Some(part), Some(&grant)) = (self.part, self.grants.front())
        {
            let len = part
                .len
                .min(grant.end() - self.queued)
                .min(self.max_write_len.into());
            let to = grant.address + (self.queued - grant.offset);
            let write = Write {
                from: part.address,
                lkey: part.lkey,
                to,
                rkey: grant.rkey,
                len: len as u32,
            };
            self.outbox.push_back(Transmit::Write(write));
            self.part = (len < part.len).then_some(Part {
                address: part.address + len,
                len: part.len - len,
                ..part
            });
            self.writes.push_back(self.part.is_none());
            self.queued += len;
            if self.queued == grant.end() {
                self.grants.pop_front();
                match &mut self.state {
                    State::Transfer(unconfirmed) => unconfirmed.push_back(self.queued),
                    // The frame's own message says as much.
                    _ if self.queued == self.end => break,
                    _ => {}
                }
                self.send(Message::Wrote { end: self.queued });
            }
        }
        if let State::Stream(stream) = &mut self.state
            && self.queued == self.end
            && let Some(frame @ Message::Frame { position, len, .. }) = stream.frame.take()
        {
            stream.sent += 1;
            self.send(frame);
            self.skip_to(position + footprint(len));
        }
    }

    fn accept_grant(&mut self, grant: Grant) -> Result<()> {
        let Grant {
            offset,
            len,
            address,
            ..
        } = grant;
        let (limit, open) = match &self.state {
            State::Transfer(unconfirmed) => (self.end, self.grants.len() + unconfirmed.len()),
            State::Stream(_) => (MAX_POSITION, self.grants.len()),
            _ => return Err(out_of_turn(Message::Grant(grant))),
        };
        // A stream's receiver need not grant what we have skipped.
        let fault = if !(self.granted..=self.granted.max(self.queued)).contains(&offset) {
            format!("a grant starts at byte {offset}, not at {}", self.granted)
        } else if len == 0 || len > limit.saturating_sub(offset) {
            format!("a grant of {len} bytes at {offset} does not fit within {limit}")
        } else if address.checked_add(len).is_none() {
            format!("a grant of {len} bytes at address {address:#x} wraps round")
        } else if open == MAX_GRANTS {
            format!("more than {MAX_GRANTS} grants are open")
        } else {
            self.granted = grant.end();
            self.timer.restart();
            self.grants
                .extend((grant.end() > self.queued).then_some(grant));
            return Ok(());
        };
        Err(Error::protocol(fault))
    }

    fn accept_ring(&mut self, len: u64, start: u64, room: Room) -> Result<()> {
        let is_sound = [len, start]
            .iter()
            .all(|&n| n.is_multiple_of(FRAME_ALIGNMENT) && n <= MAX_POSITION);
        if !is_sound || len == 0 || room.tail > start {
            return Err(Error::protocol(format!(
                "it offers a ring of {len} bytes from {start}, with {room:?}"
            )));
        }
        self.granted = start;
        self.queued = start;
        self.end = start;
        self.state = State::Stream(Stream {
            ring_len: len,
            room,
            ..Stream::default()
        });
        Ok(())
    }

    pub(super) fn awaited(&self) -> Awaited {
        match &self.state {
            _ if self.wants_part() && self.writes.is_empty() => Awaited::Local,
            State::Idle if self.writes.is_empty() => Awaited::Local,
            State::Transfer(_) if self.granted == 0 => {
                Awaited::Peer("the receiver to take the transfer")
            }
            State::Opening => Awaited::Peer("the receiver to offer a ring"),
            State::AwaitingVerdict => Awaited::Application,
            State::Stream(Stream { frame: None, .. }) if self.writes.is_empty() => {
                Awaited::Application
            }
            _ => Awaited::Peer("the receiver"),
        }
    }

    /// Takes a DECLINE, or a REFUSE with its text.
    pub(super) fn handle_refusal(
        &mut self,
        message: Message,
        reason: Option<String>,
    ) -> Result<SendEvent> {
        match self.state {
            State::Transfer(_) if self.granted == 0 => {}
            State::Opening | State::AwaitingVerdict => {}
            _ => return Err(out_of_turn(message)),
        }
        self.state = State::Idle;
        self.timer.restart();
        Ok(SendEvent::Refused(reason))
    }

    pub(super) fn handle(&mut self, message: Message) -> Result<Option<SendEvent>> {
        match (message, &mut self.state) {
            (Message::Grant(grant), _) => self.accept_grant(grant)?,
            (Message::Delivered { end, has_verdict }, State::Transfer(unconfirmed))
                if !has_verdict || end == self.end =>
            {
                if self.end > 0 && unconfirmed.pop_front() != Some(end) || end > self.end {
                    let reason =
                        format!("it confirms {end} bytes, which is not the next grant's end");
                    return Err(Error::protocol(reason));
                }
                if end == self.end {
                    self.state = if has_verdict {
                        State::AwaitingVerdict
                    } else {
                        State::Idle
                    };
                }
                self.timer.restart();
                return Ok(Some(SendEvent::Delivered(end)));
            }
            (Message::Decline, _) => return self.handle_refusal(message, None).map(Some),
            (Message::Approve, State::AwaitingVerdict) => {
                self.state = State::Idle;
                return Ok(Some(SendEvent::Approved));
            }
            (Message::Ring { len, start, room }, State::Opening) => {
                self.accept_ring(len, start, room)?
            }
            (Message::Credit { delivered, room }, State::Stream(stream)) => {
                if !(stream.delivered..=stream.sent).contains(&delivered) || room.tail > self.queued
                {
                    return Err(Error::protocol(format!(
                        "{message:?} names frames that were not sent"
                    )));
                }
                if delivered > stream.delivered {
                    self.timer.restart();
                }
                stream.delivered = delivered;
                stream.room = room;
                stream.credits += 1;
                if stream.credits - stream.acknowledged == MAX_CREDITS / 2 {
                    stream.acknowledged = stream.credits;
                    let ack = Message::Ack {
                        credits: stream.credits,
                        wanted: stream.wanted,
                    };
                    self.outbox.push_back(Transmit::Message(ack));
                }
            }
            _ => return Err(out_of_turn(message)),
        }
        self.queue_writes();
        Ok(None)
    }

    pub(super) fn handle_written(&mut self) -> Option<SendEvent> {
        let ends_part = self.writes.pop_front() == Some(true);
        self.timer.restart();
        self.queue_writes();
        ends_part.then_some(SendEvent::PartWritten)
    }
}

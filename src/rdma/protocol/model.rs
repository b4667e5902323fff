//! Two machines that are joined by queues, under any schedule, message and clock. The property
//! tests and the fuzzer both drive it, and it panics if a rule is broken.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Machine, MachineEvent, Offer, Part, ReceiveEvent, RingState, SendEvent, Timeouts, Transmit,
    Write,
    wire::{self, Body, Letter, MAX_TEXT, Message, Packet, Segment, Setup},
};
use crate::{
    range,
    rdma::error::{Error, Result},
};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const TIMEOUTS: Timeouts = Timeouts {
    handshake: TIMEOUT,
    idle: Some(TIMEOUT),
    transfer: TIMEOUT,
};
pub(super) const SENDERS_TIMEOUTS: Timeouts = Timeouts {
    idle: None,
    ..TIMEOUTS
};
/// How many kinds of message there are.
pub(super) const KINDS: u16 = 19;
/// How many receives a link keeps posted.
const RECEIVES: usize = 128;

#[derive(Clone, Debug)]
pub(super) enum Action {
    /// The oldest work of the sender, or of the receiver, arrives.
    Forward,
    Backward,
    Complete,
    /// The sender begins its next transfer or frame, if it can.
    Begin,
    /// The sender's or the receiver's driver has a part of at most this length.
    Source(u64),
    Grant(u64),
    Credit,
    /// The receiver gives the verdict that it owes, or the sender asks whether it is there.
    Verdict,
    Ping,
    Release(usize),
    /// A message of this kind and with these words comes to the receiver, or to the sender.
    Forge {
        tell_receiver: bool,
        kind: u16,
        words: [u64; 4],
    },
    Wait(Duration),
}

impl Action {
    fn read(next: &mut impl FnMut() -> Option<u64>) -> Option<Self> {
        Some(match next()? % 16 {
            0..=2 => Self::Forward,
            3 | 4 => Self::Backward,
            5 => Self::Complete,
            6 => Self::Begin,
            7 => Self::Source(1 + next()?.pow(2) / 8),
            8 => Self::Grant(1 + next()?.pow(2) / 8),
            9 => Self::Credit,
            10 => Self::Verdict,
            11 => Self::Ping,
            12 => Self::Release(next()? as usize % 3),
            13 => Self::Wait(Duration::from_secs(next()? % 12)),
            side => Self::Forge {
                tell_receiver: side == 14,
                kind: 1 + next()? as u16 % KINDS,
                words: [word(next)?, word(next)?, word(next)?, word(next)?],
            },
        })
    }
}

/// Words are mostly such as the protocol uses, so that many forged messages get past the first
/// checks.
fn word(next: &mut impl FnMut() -> Option<u64>) -> Option<u64> {
    Some(match next()? {
        small @ 0..64 => small,
        units @ 64..192 => (units - 64) * 256,
        high @ 192..240 => (high - 192) * 256 + next()?,
        240..244 => u64::MAX - next()? * 3,
        244..248 => wire::MAX_POSITION - next()? * 256,
        _ => (0..8).try_fold(0, |word, _| Some(word << 8 | next()?))?,
    })
}

/// Returns the reason for refusing the payload with this number, for some of them.
fn refusal(number: usize) -> Option<String> {
    (number % 4 == 3).then(|| "x".repeat(number * number % 700))
}

/// Both ends, their drivers and their memory. The source of a payload's byte is its offset, and a
/// byte of the receiver's memory holds that offset with the payload's number.
pub(super) struct World {
    pub sender: Machine,
    receiver: Machine,
    /// The ring's length and its limit of frames, if the payloads are frames.
    ring: Option<(u64, u64)>,
    lens: Vec<u64>,
    begun: usize,
    supplied: u64,
    /// The sender's work, each with the number of its payload.
    forward: VecDeque<(Transmit, usize)>,
    completions: usize,
    memory: Vec<(usize, u64)>,
    held: VecDeque<(usize, Range<u64>)>,
    pub arrived: usize,
    transfer_len: u64,
    /// Whether both sides have kept to the protocol.
    is_honest: bool,
    now: Instant,
}

impl World {
    pub fn new(ring: Option<(u64, u64)>, shares: &[f64]) -> Self {
        let len = ring.map_or(5000, |(len, _)| len);
        Self {
            sender: Machine::new(SENDERS_TIMEOUTS, 1500),
            receiver: Machine::new(TIMEOUTS, 1500),
            ring,
            lens: shares
                .iter()
                .map(|share| (share * len as f64) as u64)
                .collect(),
            begun: 0,
            supplied: 0,
            forward: VecDeque::new(),
            completions: 0,
            memory: vec![(usize::MAX, 0); len as usize],
            held: VecDeque::new(),
            arrived: 0,
            transfer_len: 0,
            is_honest: true,
            now: Instant::now(),
        }
    }

    fn check_payload(&self, number: usize, offsets: &Range<u64>) {
        if self.is_honest {
            assert_eq!(range::len(offsets), self.lens[number]);
            assert!(
                offsets
                    .clone()
                    .all(|at| self.memory[at as usize] == (number, at - offsets.start))
            );
        }
    }

    fn finish_transfer(&mut self) {
        self.check_payload(self.arrived, &(0..self.transfer_len));
        self.arrived += 1;
    }

    fn tell_receiver(&mut self, bytes: &[u8]) -> Result<()> {
        let event = match self.receiver.handle_message(bytes)? {
            Some(MachineEvent::Receiving(event)) => Some(event),
            _ => None,
        };
        match (event, self.ring) {
            (Some(ReceiveEvent::Offered(Offer { len, .. })), None)
                if len <= self.memory.len() as u64 =>
            {
                self.receiver.receiving.accept(self.arrived % 2 == 1);
                self.transfer_len = len;
                if len == 0 {
                    self.receiver.receiving.confirm();
                    self.finish_transfer();
                }
            }
            (Some(ReceiveEvent::StreamRequested { .. }), Some((len, max_frames))) => {
                self.receiver.receiving.offer_ring(&RingState {
                    len,
                    max_frames,
                    head: range::floor(len / 2, 256),
                    held: Vec::new(),
                });
            }
            (Some(ReceiveEvent::Offered(_) | ReceiveEvent::StreamRequested { .. }), _) => {
                self.receiver.receiving.refuse(None)
            }
            (Some(ReceiveEvent::Progress { passed, .. }), None) => {
                assert!(passed <= self.transfer_len);
                self.receiver.receiving.confirm();
                if passed == self.transfer_len {
                    self.finish_transfer();
                }
            }
            (Some(ReceiveEvent::Progress { written, frame, .. }), Some((len, max_frames))) => {
                // Whatever the peer says, a staged receiver never copies over a frame that is held.
                let copied = written.start % len..written.start % len + range::len(&written);
                let offsets = frame.map(|frame| frame.offset..frame.offset + frame.len);
                for used in offsets.iter().chain([&copied]) {
                    assert!(
                        used.end <= len
                            && self
                                .held
                                .iter()
                                .all(|(_, held)| range::intersect(held, used).is_empty())
                    );
                }
                if let Some(offsets) = offsets {
                    self.check_payload(self.arrived, &offsets);
                    self.held.push_back((self.arrived, offsets));
                    self.arrived += 1;
                    assert!(self.held.len() as u64 <= max_frames);
                }
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn begin(&mut self) {
        let Some(&len) = self
            .lens
            .get(self.begun)
            .filter(|_| self.sender.is_greeted())
        else {
            return;
        };
        let has_begun = match (self.ring, self.sender.sending.ring_len()) {
            (None, _)
                if self.sender.sending.is_idle() && !self.sender.sending.has_writes_in_flight() =>
            {
                self.sender.sending.offer(len, 0);
                true
            }
            (Some(_), None) if self.sender.sending.is_idle() => {
                self.sender.sending.open_stream(0);
                false
            }
            (_, Some(ring_len)) => {
                len <= ring_len
                    && !self.sender.sending.is_in_frame()
                    && self.sender.sending.begin_frame(len, 0)
            }
            _ => false,
        };
        if has_begun {
            self.begun += 1;
            self.supplied = 0;
        }
    }

    pub fn act(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::Forward => match self.forward.pop_front() {
                Some((Transmit::Message(message), _)) => self.tell_receiver(&message.encode())?,
                Some((Transmit::Write(Write { from, to, len, .. }), number)) => {
                    for at in (0..u64::from(len)).filter(|_| self.is_honest) {
                        self.memory[(to + at) as usize] = (number, from + at);
                    }
                    self.completions += 1;
                }
                None => {}
            },
            Action::Backward => {
                if let Some(Transmit::Message(message)) = self.receiver.outbox().pop_front() {
                    let event = self.sender.handle_message(&message.encode())?;
                    if let Some(MachineEvent::Sending(SendEvent::Refused(reason))) = event
                        && self.is_honest
                    {
                        let expected = refusal(self.begun - 1).unwrap();
                        assert_eq!(reason.unwrap(), expected[..expected.len().min(MAX_TEXT)]);
                    }
                }
            }
            Action::Complete if self.completions > 0 => {
                self.completions -= 1;
                self.sender.handle_written();
            }
            Action::Begin => self.begin(),
            Action::Source(most) if self.sender.sending.wants_part() => {
                let len = most.min(self.lens[self.begun - 1] - self.supplied);
                self.sender.sending.supply(Part {
                    len,
                    address: self.supplied,
                    lkey: 0,
                    rkey: 0,
                });
                self.supplied += len;
            }
            Action::Grant(most) => {
                if let Some(position) = self.receiver.receiving.wants_part() {
                    let end = self.ring.map_or(self.transfer_len, |(len, _)| len);
                    self.receiver.receiving.supply(Part {
                        len: most.min(end - position % end),
                        address: position % end,
                        lkey: 0,
                        rkey: 0,
                    });
                }
            }
            Action::Credit => self.receiver.receiving.send_credit(),
            Action::Verdict if self.receiver.receiving.owes_verdict() => {
                match refusal(self.arrived - 1) {
                    Some(reason) => self.receiver.receiving.refuse(Some(&reason)),
                    None => self.receiver.receiving.approve(),
                }
            }
            Action::Ping if self.sender.is_greeted() => self.sender.ping(),
            Action::Release(count) => {
                for (number, offsets) in self
                    .held
                    .drain(..count.min(self.held.len()))
                    .collect::<Vec<_>>()
                {
                    self.check_payload(number, &offsets);
                    self.receiver.receiving.release(1);
                }
            }
            Action::Forge {
                tell_receiver,
                kind,
                words,
            } => {
                let Some(bytes) = Message::from_words(kind, words).map(Message::encode) else {
                    return Ok(());
                };
                self.is_honest = false;
                if tell_receiver {
                    self.tell_receiver(&bytes)?
                } else {
                    _ = self.sender.handle_message(&bytes)?
                }
            }
            Action::Wait(time) => {
                let deadlines = [
                    self.sender.handle_time(self.now)?,
                    self.receiver.handle_time(self.now)?,
                ];
                self.now += time;
                let outcomes = [
                    self.sender.handle_time(self.now),
                    self.receiver.handle_time(self.now),
                ];
                for (outcome, deadline) in outcomes.into_iter().zip(deadlines) {
                    assert!(
                        outcome.is_ok() || deadline.is_some_and(|deadline| deadline <= self.now)
                    );
                    assert!(
                        !outcome
                            .as_ref()
                            .is_ok_and(|next| next.is_some_and(|next| next <= self.now))
                    );
                    outcome?;
                }
            }
            Action::Complete | Action::Source(_) | Action::Verdict | Action::Ping => {}
        }
        self.forward.extend(
            self.sender
                .outbox()
                .drain(..)
                .map(|work| (work, self.begun.wrapping_sub(1))),
        );
        let messages = self
            .forward
            .iter()
            .filter(|(work, _)| matches!(work, Transmit::Message(_)))
            .count();
        assert!(!self.is_honest || messages.max(self.receiver.outbox().len()) <= RECEIVES);
        Ok(())
    }

    /// Acts, and says whether the connection goes on. Only a forged message or time may end it.
    pub fn survives(&mut self, action: &Action) -> bool {
        match self.act(action) {
            Ok(()) => return true,
            Err(Error::TimedOut { .. } | Error::Unresponsive { .. })
                if matches!(action, Action::Wait(_)) => {}
            Err(
                Error::Protocol { .. }
                | Error::Closed
                | Error::PeerFailed { .. }
                | Error::SizeMismatch { .. },
            ) if !self.is_honest => {}
            Err(error) => panic!("{error}"),
        }
        false
    }

    /// Lets everyone act until nothing more happens. The consumer does so only if `consumes`.
    pub fn settle(&mut self, consumes: bool) {
        let release = Action::Release(usize::from(consumes));
        let mut quiet_rounds = 0;
        let round = [
            Action::Begin,
            Action::Grant(3000),
            Action::Source(2000),
            Action::Forward,
            Action::Complete,
            release,
            Action::Credit,
            Action::Verdict,
        ];
        while quiet_rounds < 3 {
            round.iter().for_each(|action| self.act(action).unwrap());
            let is_quiet = self.forward.is_empty()
                && self.receiver.outbox().is_empty()
                && self.completions == 0;
            quiet_rounds = if is_quiet && (self.held.is_empty() || !consumes) {
                quiet_rounds + 1
            } else {
                0
            };
            self.act(&Action::Backward).unwrap();
        }
    }
}

/// Decodes `bytes` as each kind of packet and as a letter, and then reads them as a world and what
/// happens in it.
pub fn fuzz(bytes: &[u8]) {
    fn check_decoding<P: Packet>(bytes: &[u8]) {
        assert!(
            P::decode(bytes)
                .ok()
                .is_none_or(|packet| packet.encode() == bytes)
        );
    }
    for packet in [bytes, &bytes[..bytes.len().min(wire::LEN)]] {
        check_decoding::<Message>(packet);
        check_decoding::<Setup>(packet);
        check_decoding::<Segment>(packet);
    }
    if let Ok(letter) = Letter::decode(bytes) {
        assert_eq!(letter.encode(), bytes);
        if let Body::Request(order) = letter.body {
            assert!(order.check().ok() <= Some(wire::MAX_POSITION));
        }
    }
    let mut bytes = bytes.iter().map(|&byte| u64::from(byte));
    let mut next = || bytes.next();
    let ring = next().zip(next()).filter(|(units, _)| units % 32 > 0);
    let shares: Vec<_> = (0..next().unwrap_or(0) % 48)
        .map_while(|_| next())
        .map(|share| share as f64 / 255.0)
        .collect();
    let mut world = World::new(
        ring.map(|(units, frames)| (units % 32 * 256, 1 + frames % 60)),
        &shares,
    );
    while let Some(action) = Action::read(&mut next) {
        if !world.survives(&action) {
            return;
        }
    }
    if world.is_honest {
        world.settle(true);
        assert_eq!(world.arrived, shares.len());
    }
}

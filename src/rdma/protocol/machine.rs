//! The state machine of a connection. Both ends run the same one, with a half for each direction.

use std::{collections::VecDeque, mem, time::Instant};

use super::{
    Transmit, out_of_turn,
    receive::{ReceiveEvent, ReceiveHalf},
    send::{SendEvent, SendHalf},
    timer::{Awaited, Expired, Timeouts, Timer},
    wire::{ByeReason, MAX_TEXT, Message, Packet},
};
use crate::rdma::error::{Error, Result};

/// A peer that keeps to the protocol cannot make this much wait to be posted.
pub(super) const MAX_OUTBOX: usize = 256;

/// What the machine tells its driver.
#[derive(Debug, PartialEq)]
pub(crate) enum MachineEvent {
    Greeted,
    Sending(SendEvent),
    Receiving(ReceiveEvent),
    /// The peer has finished with the oldest grant of a request. If it `is_void`, it may not have
    /// written all of it.
    Filled {
        is_void: bool,
    },
}

/// Any error from it ends the connection.
pub(crate) struct Machine {
    pub sending: SendHalf,
    pub receiving: ReceiveHalf,
    pub timeouts: Timeouts,
    is_greeted: bool,
    is_pinging: bool,
    /// Times the wait for the peer's HELLO, and then each wait for its PONG.
    timer: Timer,
    /// What the peer's TEXTs have brought since its last REFUSE.
    text: Vec<u8>,
    outbox: VecDeque<Transmit>,
}

impl Machine {
    /// No write will be longer than `max_write_len`.
    pub fn new(timeouts: Timeouts, max_write_len: u32) -> Self {
        Self {
            sending: SendHalf::new(max_write_len),
            receiving: ReceiveHalf::default(),
            timeouts,
            is_greeted: false,
            is_pinging: false,
            timer: Timer::default(),
            text: Vec::new(),
            outbox: [Transmit::Message(Message::Hello)].into(),
        }
    }

    pub fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    /// Returns all that is waiting to be posted.
    pub fn outbox(&mut self) -> &mut VecDeque<Transmit> {
        self.outbox.append(&mut self.sending.outbox);
        self.outbox
            .extend(self.receiving.outbox.drain(..).map(Transmit::Message));
        &mut self.outbox
    }

    pub fn send(&mut self, message: Message) {
        self.outbox().push_back(Transmit::Message(message));
    }

    pub fn say_bye(&mut self, reason: ByeReason) {
        self.send(Message::Bye(reason));
    }

    /// Asks whether the peer is there, unless that question is open already.
    pub fn ping(&mut self) {
        if !mem::replace(&mut self.is_pinging, true) {
            self.send(Message::Ping);
            self.timer.restart();
        }
    }

    pub fn is_pinging(&self) -> bool {
        self.is_pinging
    }

    /// Takes the bytes of a message from the peer.
    pub fn handle_message(&mut self, bytes: &[u8]) -> Result<Option<MachineEvent>> {
        let message = Message::decode(bytes)?;
        if self.outbox().len() > MAX_OUTBOX {
            return Err(Error::protocol(
                "it keeps sending, and does not take our messages",
            ));
        }
        match message {
            Message::Bye(reason) => return Err(reason.into_error()),
            _ if self.is_greeted == (message == Message::Hello) => {
                return Err(out_of_turn(message));
            }
            Message::Hello => {
                self.is_greeted = true;
                self.timer.restart();
                return Ok(Some(MachineEvent::Greeted));
            }
            Message::Filled { is_void } => return Ok(Some(MachineEvent::Filled { is_void })),
            Message::Ping => self.send(Message::Pong),
            Message::Pong if self.is_pinging => self.is_pinging = false,
            Message::Text(bytes) if self.text.len() < MAX_TEXT => self.text.extend(bytes),
            Message::Refuse { text_len }
                if text_len.div_ceil(32) == self.text.len() as u64 / 32 =>
            {
                let text = mem::take(&mut self.text);
                let reason = String::from_utf8_lossy(&text[..text_len as usize]).into();
                let event = self.sending.handle_refusal(message, Some(reason))?;
                return Ok(Some(MachineEvent::Sending(event)));
            }
            Message::Pong | Message::Text(_) | Message::Refuse { .. } => {
                return Err(out_of_turn(message));
            }
            Message::Grant(_)
            | Message::Delivered { .. }
            | Message::Decline
            | Message::Approve
            | Message::Ring { .. }
            | Message::Credit { .. } => {
                return Ok(self.sending.handle(message)?.map(MachineEvent::Sending));
            }
            Message::Offer { .. }
            | Message::Open { .. }
            | Message::Wrote { .. }
            | Message::Frame { .. }
            | Message::Wrap { .. }
            | Message::Ack { .. } => {
                return Ok(self.receiving.handle(message)?.map(MachineEvent::Receiving));
            }
        }
        Ok(None)
    }

    /// Takes the completion of the oldest write.
    pub fn handle_written(&mut self) -> Option<MachineEvent> {
        self.timer.restart();
        self.sending.handle_written().map(MachineEvent::Sending)
    }

    /// Takes the news that bytes of a write have left or arrived.
    pub fn handle_moved(&mut self) {
        self.timer.restart();
        self.sending.timer.restart();
        self.receiving.timer.restart();
    }

    /// Takes the time, and returns when it must be given again. The driver calls this only after it
    /// has given all that has come, so the time that it takes itself never counts against the peer.
    pub fn handle_time(&mut self, now: Instant) -> Result<Option<Instant>> {
        let Timeouts {
            handshake,
            idle,
            transfer,
        } = self.timeouts;
        let late = |awaited| move |Expired(waited)| Error::TimedOut { awaited, waited };
        let dead = |Expired(waited)| Error::Unresponsive { waited };
        if !self.is_greeted {
            return self
                .timer
                .check(now, Some(handshake))
                .map_err(late("the peer's greeting"));
        }
        let receiving = match (self.receiving.awaited(), &mut self.receiving.timer) {
            (Awaited::Work, timer) => timer
                .check(now, idle)
                .map_err(late("the sender to send anything")),
            (Awaited::Peer(what), timer) => timer.check(now, Some(transfer)).map_err(late(what)),
            (_, timer) => timer.check(now, None).map_err(dead),
        }?;
        // A frame's sender gives `TimedOut` only for a slow consumer, which ends nothing.
        let is_stream = self.sending.ring_len().is_some();
        let sending = match (self.sending.awaited(), &mut self.sending.timer) {
            (Awaited::Peer(_), timer) if is_stream => {
                timer.check(now, Some(transfer)).map_err(dead)?
            }
            (Awaited::Peer(what), timer) => timer.check(now, Some(transfer)).map_err(late(what))?,
            (awaited, timer) => {
                let needs_ping = matches!(awaited, Awaited::Application) && !self.is_pinging;
                let pause = timer.check(now, needs_ping.then_some(transfer / 4));
                pause.unwrap_or_else(|_| {
                    self.sending.timer.restart();
                    self.ping();
                    None
                })
            }
        };
        let pong = self
            .timer
            .check(now, self.is_pinging.then_some(transfer))
            .map_err(dead)?;
        Ok([receiving, sending, pong].into_iter().flatten().min())
    }
}

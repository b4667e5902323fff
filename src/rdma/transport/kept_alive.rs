//! A queue pair together with the socket on which it was agreed.
//!
//! RDMA has no keep-alive. So the socket stays open, and its keep-alives find a peer that has lost
//! its power or its link, whatever either program is doing. Between endpoints it carries the
//! letters too, and otherwise it is silent.

use std::collections::VecDeque;

use super::{
    link::{Link, LinkEvent},
    socket::{READ_AHEAD, SealedSocket},
};
use crate::rdma::{
    error::{Error, Result},
    poll::Interest,
    protocol::{
        Transmit, out_of_turn,
        wire::{ByeReason, Fragment, Message, Packet, Segment},
    },
};

pub(super) struct KeptAlive {
    link: Box<dyn Link>,
    control: SealedSocket,
    has_mail: bool,
    /// The fragment whose bytes come next.
    announced: Option<(Fragment, usize)>,
    /// How the queue pair has ended. It is reported after the letters that were sent before.
    last_words: Option<Result<LinkEvent>>,
    /// Whether the socket was asked last. The two take turns, so that neither starves.
    is_queue_pairs_turn: bool,
    /// How the socket has ended. It is reported after all that the queue pair has to tell.
    failure: Option<Error>,
}

impl KeptAlive {
    pub fn new(link: Box<dyn Link>, mut control: SealedSocket, has_mail: bool) -> Self {
        control.socket.read_ahead = if has_mail { READ_AHEAD } else { 0 };
        Self {
            link,
            control,
            has_mail,
            announced: None,
            last_words: None,
            is_queue_pairs_turn: false,
            failure: None,
        }
    }

    fn read_mail(&mut self) -> Result<Option<LinkEvent>> {
        let (fragment, len) = match self.announced {
            Some(announced) => announced,
            None => match self.control.receive()? {
                Some(Segment::Mail { fragment, len }) => (fragment, len),
                Some(other) => return Err(out_of_turn(other)),
                None => return Ok(None),
            },
        };
        let bytes = self.control.take_bytes(len)?;
        self.announced = bytes.is_none().then_some((fragment, len));
        Ok(bytes.map(|bytes| LinkEvent::Mail(fragment, bytes)))
    }

    fn next_mail(&mut self) -> Option<LinkEvent> {
        if !self.has_mail || self.failure.is_some() {
            return None;
        }
        let read = self.read_mail();
        read.map_err(|error| self.failure = Some(error)).ok()?
    }

    /// Returns the queue pair's next event, and keeps one that ends the connection for later.
    fn next_of_queue_pair(&mut self) -> Option<LinkEvent> {
        if self.last_words.is_none() {
            match self.link.next().transpose()? {
                Ok(event) if !is_bye(&event) => return Some(event),
                ending => self.last_words = Some(ending),
            }
        }
        None
    }
}

fn is_bye(event: &LinkEvent) -> bool {
    let LinkEvent::Message { bytes, len } = event else {
        return false;
    };
    matches!(Message::decode(&bytes[..*len]), Ok(Message::Bye(_)))
}

impl Link for KeptAlive {
    fn max_write_len(&self) -> u32 {
        self.link.max_write_len()
    }

    fn post(&mut self, outbox: &mut VecDeque<Transmit>) {
        self.control.socket.flush();
        // An orderly BYE must not pass the last letters.
        let is_leaving = outbox.back() == Some(&Transmit::Message(Message::Bye(ByeReason::Closed)));
        if !(self.has_mail && is_leaving && !self.control.socket.is_delivered()) {
            self.link.post(outbox);
        }
    }

    fn queue_mail(&mut self, fragment: Fragment, bytes: &[u8]) -> bool {
        self.control.queue_mail(fragment, bytes, &mut self.failure)
    }

    fn next(&mut self) -> Result<Option<LinkEvent>> {
        if !self.has_mail {
            let event = self.link.next()?;
            return event
                .map(Ok)
                .or_else(|| self.failure.take().map(Err))
                .transpose();
        }
        self.is_queue_pairs_turn ^= true;
        let first = if self.is_queue_pairs_turn {
            None
        } else {
            self.next_mail()
        };
        let event = first
            .or_else(|| self.next_of_queue_pair())
            .or_else(|| self.next_mail());
        event
            .map(Ok)
            .or_else(|| self.last_words.take())
            .or_else(|| self.failure.take().map(Err))
            .transpose()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let had_backlog = self.has_backlog();
        self.control.socket.flush();
        // Reading a silent socket costs a system call, so it waits until there is nothing else to
        // do.
        if !self.link.prepare_to_sleep() {
            return false;
        }
        if !self.has_mail && self.failure.is_none() {
            self.failure = match self.control.socket.take(1) {
                Ok(byte) => byte.map(|_| Error::protocol("it uses its socket beside RDMA")),
                Err(error) => Some(error),
            };
        }
        self.failure.is_none() && had_backlog == self.has_backlog()
    }

    fn interests(&self) -> Vec<Interest<'_>> {
        let mut interests = self.link.interests();
        interests.push(self.control.socket.interest());
        interests
    }

    fn has_backlog(&self) -> bool {
        self.control.socket.has_backlog()
    }

    fn is_drained(&self) -> bool {
        self.link.is_drained()
    }

    fn can_stop(&self) -> bool {
        self.link.can_stop()
    }

    fn has_lost_nic(&mut self) -> bool {
        self.link.has_lost_nic()
    }

    fn stop(&mut self) {
        self.link.stop();
        self.control.socket.shut_down();
    }
}

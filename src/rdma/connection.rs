//! Joins a state machine to a link, and ends the connection in order.

use std::{
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use super::{
    error::{Error, Result},
    link::{ConnectionInfo, Link, LinkEvent},
    protocol::{
        Machine,
        wire::{ByeReason, Message},
    },
    wait::{self, has_passed},
};

/// How long a side that is leaving waits for its last message to arrive.
pub(super) const LINGER: Duration = Duration::from_secs(1);

/// What a driver should do next.
pub(super) enum Next {
    /// Look again at once.
    Again,
    /// Sleep on the link's descriptors, but not past this time.
    Sleep(Option<Instant>),
    /// Nothing: the link has been stopped.
    Stopped,
}

#[derive(Clone, Copy)]
enum Phase {
    Open,
    /// The link runs until the peer has our BYE, or until this time.
    Closing(Option<Instant>),
    Stopped,
}

/// The link must be stopped before any memory that it was given is deregistered. So whoever holds
/// such memory declares it after the connection, and lets go of it only after `Next::Stopped`.
pub(super) struct Connection<M> {
    link: Box<dyn Link>,
    pub machine: M,
    pub info: ConnectionInfo,
    phase: Phase,
    /// Whether it was the peer that ended the connection, and in good order.
    was_closed_by_peer: bool,
}

impl<M: Machine> Connection<M> {
    pub fn new(link: Box<dyn Link>, machine: M, info: ConnectionInfo) -> Self {
        Self {
            link,
            machine,
            info,
            phase: Phase::Open,
            was_closed_by_peer: false,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    pub fn check_open(&self) -> Result<()> {
        match self.phase {
            Phase::Open => Ok(()),
            _ if self.was_closed_by_peer => Err(Error::Closed),
            _ => Err(Error::Ended),
        }
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.link.descriptors()
    }

    /// Gives the machine the link's next event. The outer `None` means that there was none.
    pub fn receive(&mut self) -> Result<Option<Option<M::Event>>> {
        match self.link.next()? {
            Some(LinkEvent::Message { bytes, len }) => {
                self.machine.handle_message(&bytes[..len]).map(Some)
            }
            Some(LinkEvent::Written) => self.machine.handle_written().map(Some),
            None => Ok(None),
        }
    }

    /// Posts what the machine has queued, as far as the link has room.
    pub fn transmit(&mut self) {
        self.link.post(&mut self.machine.session().outbox);
    }

    pub fn has_posted_all(&mut self) -> bool {
        self.machine.session().outbox.is_empty()
    }

    /// Whether the peer's NIC has all that the machine has queued.
    pub fn is_drained(&mut self) -> bool {
        self.has_posted_all() && self.link.is_drained()
    }

    /// Says what follows when `receive` has found nothing. It fails if the peer's time is up.
    pub fn rest(&mut self) -> Result<Next> {
        if !self.link.prepare_to_sleep() {
            return Ok(Next::Again);
        }
        self.machine.handle_time(Instant::now()).map(Next::Sleep)
    }

    /// Begins to end the connection. With a `reason`, the peer gets up to `linger` to hear it.
    fn close(&mut self, reason: Option<ByeReason>, linger: Duration) {
        match reason {
            _ if !self.is_open() => {}
            Some(reason) => {
                let session = self.machine.session();
                session.send(Message::Bye(reason));
                self.phase = Phase::Closing(
                    Instant::now().checked_add(linger.min(session.timeouts.transfer)),
                );
                self.transmit();
            }
            None => self.stop(),
        }
    }

    /// Begins to end the connection in good order. After a panic the peer must not think that all
    /// was sent.
    pub fn leave(&mut self, linger: Duration) {
        let reason = if thread::panicking() {
            ByeReason::Cancelled
        } else {
            ByeReason::Closed
        };
        self.close(Some(reason), linger);
    }

    /// Replaces the error of a failed call with `NoDevice` if the NIC has been removed, since the
    /// call's usual advice would then mislead. Any other error is returned as it is.
    pub fn explain(&mut self, error: Error) -> Error {
        let is_failed_call = matches!(
            error,
            Error::Call { .. } | Error::Gpu(crate::Error::Call { .. })
        );
        if is_failed_call && self.link.has_lost_nic() {
            Error::nic_removed()
        } else {
            error
        }
    }

    /// Begins to end the connection because of `error`.
    pub fn fail(&mut self, error: &Error) {
        self.was_closed_by_peer |= self.is_open() && matches!(error, Error::Closed);
        self.close(ByeReason::after(error), LINGER);
    }

    pub fn stop(&mut self) {
        self.link.stop();
        self.phase = Phase::Stopped;
    }

    /// Takes a connection that is no longer open a step further.
    pub fn step_closing(&mut self) -> Next {
        let Phase::Closing(deadline) = self.phase else {
            return Next::Stopped;
        };
        let event = self.link.next();
        self.transmit();
        let has_peer_left = match &event {
            Ok(Some(LinkEvent::Message { bytes, len })) => {
                matches!(Message::decode(&bytes[..*len]), Ok(Message::Bye(_)))
            }
            other => other.is_err(),
        };
        if has_peer_left
            || self.is_drained() && !self.link.needs_peer_to_close()
            || has_passed(deadline)
        {
            self.stop();
            return Next::Stopped;
        }
        if matches!(event, Ok(None)) && self.link.prepare_to_sleep() {
            Next::Sleep(deadline)
        } else {
            Next::Again
        }
    }

    /// Blocks until a connection that is no longer open has stopped.
    pub fn finish_closing(&mut self) {
        loop {
            match self.step_closing() {
                Next::Again => {}
                Next::Sleep(deadline) => wait::sleep(self.descriptors(), deadline),
                Next::Stopped => return,
            }
        }
    }
}

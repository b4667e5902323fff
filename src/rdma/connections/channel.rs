//! Joins the state machine to a link, and ends the two in order.

use std::{
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use crate::rdma::{
    counters::Meter,
    error::{Error, Result},
    poll::{Interest, earlier, has_passed},
    protocol::{
        Machine, MachineEvent, Mail, Timeouts,
        wire::{ByeReason, Fragment, Message, Packet},
    },
    settings::Transport,
    transport::{ConnectionInfo, Link, LinkEvent, Path},
};

/// How long a side that is leaving waits for its last message to arrive.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
/// How many of the link's events one step takes at most, so that a busy peer cannot keep the others
/// waiting.
pub(crate) const MAX_BATCH: usize = 64;
/// How often it looks whether that has happened.
const CLOSING_PAUSE: Duration = Duration::from_millis(2);

/// A finished transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Its length in bytes.
    pub len: u64,
    /// The sender's [tag](crate::rdma::Outgoing::tag).
    pub tag: u64,
    /// How the last of the bytes travelled on this side. It means nothing for an empty transfer.
    pub path: Path,
    /// What carried them. The connection's [`info`](ConnectionInfo::reason) says why.
    pub transport: Transport,
}

/// What a driver should do next.
pub(crate) enum Next {
    /// Look again at once.
    Again,
    /// Sleep on the link's descriptors, but not past this time.
    Sleep(Option<Instant>),
    /// Nothing: the link has been stopped.
    Stopped,
}

/// What an event of the link has come to.
pub(crate) enum Received {
    /// The machine has taken it, and may have something to tell.
    Handled(Option<MachineEvent>),
    Mail(Fragment, Vec<u8>),
}

#[derive(Clone, Copy)]
enum Phase {
    Open,
    /// The link runs until the peer has our BYE, or until this time.
    Closing(Option<Instant>),
    Stopped,
}

/// The link must be stopped before any memory that it was given is let go. So whoever holds such
/// memory declares it after the channel, and lets go of it only after `Next::Stopped`.
pub(in crate::rdma) struct Channel {
    link: Box<dyn Link>,
    pub machine: Machine,
    pub info: ConnectionInfo,
    pub meter: Meter,
    /// It has the driver take another step.
    pub waker: Waker,
    phase: Phase,
    /// Whether it was the peer that ended the connection, and in good order.
    was_closed_by_peer: bool,
}

impl Channel {
    pub fn new(
        link: Box<dyn Link>,
        info: ConnectionInfo,
        timeouts: Timeouts,
        meter: Meter,
    ) -> Self {
        Self {
            machine: Machine::new(timeouts, link.max_write_len()),
            link,
            info,
            meter,
            waker: Waker::noop().clone(),
            phase: Phase::Open,
            was_closed_by_peer: false,
        }
    }

    pub fn set_waker(&mut self, waker: Waker) {
        self.link.set_waker(&waker);
        self.waker = waker;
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

    pub fn interests(&self) -> Vec<Interest<'_>> {
        self.link.interests()
    }

    pub fn report(&self, len: u64, tag: u64, path: Path) -> Report {
        Report {
            len,
            tag,
            path,
            transport: self.info.transport,
        }
    }

    /// Takes the link's next event, if there is one.
    pub fn receive(&mut self) -> Result<Option<Received>> {
        let Some(event) = self.link.next()? else {
            return Ok(None);
        };
        Ok(Some(match event {
            LinkEvent::Message { bytes, len } => {
                Received::Handled(self.machine.handle_message(&bytes[..len])?)
            }
            LinkEvent::Written => Received::Handled(self.machine.handle_written()),
            LinkEvent::Moved => {
                self.machine.handle_moved();
                Received::Handled(None)
            }
            LinkEvent::Mail(fragment, bytes) => {
                self.machine.handle_moved();
                Received::Mail(fragment, bytes)
            }
        }))
    }

    /// Posts letters as well as what the machine has queued, and says whether to call it again at
    /// once.
    pub fn transmit_with(&mut self, mail: &mut Mail) -> bool {
        // Letters come second, so that they cannot take all the room.
        if !self.machine.outbox().is_empty() {
            self.transmit();
        }
        let has_posted = mail.post(|fragment, bytes| self.link.queue_mail(fragment, bytes));
        self.transmit();
        has_posted || !mail.is_empty() && !self.link.has_backlog()
    }

    pub fn max_write_len(&self) -> u32 {
        self.link.max_write_len()
    }

    /// Posts what the machine has queued, as far as the link has room.
    pub fn transmit(&mut self) {
        self.link.post(self.machine.outbox());
    }

    /// Whether all that the machine has queued will leave without another step.
    pub fn has_posted_all(&mut self) -> bool {
        self.machine.outbox().is_empty() && !self.link.has_backlog()
    }

    /// Whether all of that would still arrive if this process ended now.
    pub fn is_drained(&mut self) -> bool {
        self.has_posted_all() && self.link.is_drained()
    }

    /// Gives the machine the time. It fails if the peer's time is up.
    pub fn check_time(&mut self) -> Result<Option<Instant>> {
        let deadline = self.machine.handle_time(Instant::now())?;
        self.transmit();
        Ok(deadline)
    }

    /// Says what follows when `receive` has found nothing.
    pub fn rest(&mut self) -> Result<Next> {
        if !self.link.prepare_to_sleep() {
            return Ok(Next::Again);
        }
        let had_posted_all = self.has_posted_all();
        let mut deadline = self.check_time()?;
        // Progress that is seen late would give a peer that has stalled since then more time.
        if self.link.may_move_unseen() {
            let pause = self.machine.timeouts.transfer / 8;
            deadline = earlier(deadline, Instant::now().checked_add(pause));
        }
        // The driver may be waiting for just that.
        let has_just_posted = !had_posted_all && self.has_posted_all();
        Ok(if has_just_posted {
            Next::Again
        } else {
            Next::Sleep(deadline)
        })
    }

    /// Begins to end the connection. With a `reason`, the peer gets up to `linger` to hear it.
    fn close(&mut self, reason: Option<ByeReason>, linger: Duration) {
        match reason {
            _ if !self.is_open() => {}
            Some(reason) => {
                self.machine.say_bye(reason);
                let linger = linger.min(self.machine.timeouts.transfer);
                self.phase = Phase::Closing(Instant::now().checked_add(linger));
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
        if has_peer_left || self.has_posted_all() && self.link.can_stop() || has_passed(deadline) {
            self.stop();
            return Next::Stopped;
        }
        if matches!(event, Ok(None)) && self.link.prepare_to_sleep() {
            Next::Sleep(earlier(deadline, Some(Instant::now() + CLOSING_PAUSE)))
        } else {
            Next::Again
        }
    }
}

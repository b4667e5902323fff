//! Drives one connection on the caller's thread, and sleeps between its steps.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    task::Poll,
    time::{Duration, Instant},
};

use super::{
    channel::Next,
    connection::{Connection, ConnectionEvent},
    inbound::InboundEvent,
};
use crate::{
    process::ProcessLocal,
    rdma::{
        error::{Error, Result},
        memory::{Parts, Payload},
        poll::{Sleeper, earlier, has_passed},
    },
};

/// What has ended a [`Blocking::run`].
pub(super) enum Outcome {
    Done,
    Late,
    /// An event of the transfer or the frame stream that the caller has begun.
    Event(ConnectionEvent),
}

pub(super) struct Blocking {
    pub connection: Connection,
    pub sleeper: Sleeper,
    takes_transfers: bool,
}

impl Blocking {
    pub fn new(mut connection: Connection, sleeper: Sleeper, takes_transfers: bool) -> Self {
        connection.channel.set_waker(sleeper.waker.clone());
        Self {
            connection,
            sleeper,
            takes_transfers,
        }
    }

    /// Returns a public handle's driver, if its connection is open.
    pub fn open(handle: &mut ProcessLocal<Self>) -> Result<&mut Self> {
        handle.get()?;
        handle.check_open()?;
        Ok(handle)
    }

    /// Gives the failure that ended the connection, once, after its link has been stopped.
    pub fn check_open(&mut self) -> Result<()> {
        if !self.connection.channel.is_open() {
            self.connection.finish_closing();
            self.connection.events.clear();
        }
        self.connection
            .failure
            .take()
            .map_or_else(|| self.connection.channel.check_open(), Err)
    }

    pub fn timeout(&self) -> Duration {
        self.connection.channel.machine.timeouts.transfer
    }

    pub fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout())
    }

    /// Begins a payload in one direction's parts, and readies its first part. The peer is not
    /// involved, so a failure leaves the connection open.
    pub fn prepare(
        &mut self,
        payload: Payload,
        parts: fn(&mut Connection) -> &mut Box<dyn Parts>,
    ) -> Result<()> {
        self.sleeper.check_cancelled()?;
        let parts = parts(&mut self.connection);
        parts.begin(payload, false)?;
        let ready = loop {
            match parts.poll_ready(&self.sleeper.waker) {
                Poll::Ready(ready) => break ready,
                Poll::Pending => self.sleeper.sleep(&[], None),
            }
            if let cancelled @ Err(_) = self.sleeper.check_cancelled() {
                break cancelled;
            }
        };
        ready
            .inspect_err(|_| parts.finish(false))
            .map_err(|error| self.connection.channel.explain(error))
    }

    /// Returns the next event that is for the caller, and answers the requests that are not.
    fn next_event(&mut self) -> Option<ConnectionEvent> {
        loop {
            let refusal = match self.connection.events.pop_front()? {
                ConnectionEvent::Greeted => continue,
                ConnectionEvent::Inbound(InboundEvent::Offered(_)) if self.takes_transfers => {
                    continue;
                }
                ConnectionEvent::Inbound(InboundEvent::Offered(_)) => "this end only sends",
                ConnectionEvent::Inbound(InboundEvent::StreamRequested { .. }) => {
                    "it takes no frames, which need a `Server`"
                }
                event => return Some(event),
            };
            self.connection.refuse(Some(refusal));
        }
    }

    /// Works until `is_done`, an event or the deadline. It looks at the link at least once before
    /// it is late. Being cancelled leaves the connection open, and any other error means that it
    /// has ended.
    pub fn run(
        &mut self,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut Connection) -> bool,
    ) -> Result<Outcome> {
        let mut is_late = false;
        let mut is_quiet = false;
        loop {
            if let Some(event) = self.next_event() {
                return Ok(Outcome::Event(event));
            }
            if is_done(&mut self.connection) {
                return Ok(Outcome::Done);
            }
            self.check_open()?;
            self.sleeper.check_cancelled()?;
            if is_late {
                return Ok(Outcome::Late);
            }
            if is_quiet && let Next::Sleep(until) = self.connection.rest() {
                self.sleeper.sleep(
                    &self.connection.channel.interests(),
                    earlier(until, deadline),
                );
            }
            is_late = has_passed(deadline);
            is_quiet = !self.connection.advance();
        }
    }

    /// Runs work that has involved the peer. If that fails, or a reader or a callback panics, it
    /// ends the connection first.
    pub fn or_end<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(|| work(self))) {
            Ok(Err(error)) if self.connection.channel.is_open() => {
                self.connection.fail(error);
                self.check_open().and(Err(Error::Ended))
            }
            Ok(outcome) => outcome.inspect_err(|_| self.connection.finish_closing()),
            Err(panic) => {
                self.connection.fail(Error::Cancelled);
                _ = self.check_open();
                resume_unwind(panic)
            }
        }
    }

    /// Answers the peer until `has_ended` or a failure, even after a cancellation. The waker must
    /// be called once `has_ended` holds.
    pub fn answer_until(&mut self, has_ended: impl Fn() -> bool) {
        while !has_ended() && self.connection.channel.is_open() {
            if !self.connection.advance()
                && let Next::Sleep(until) = self.connection.rest()
            {
                self.sleeper
                    .sleep_uncancelled(self.connection.channel.interests(), until);
            }
        }
    }

    /// Works until `is_done` or the deadline, where the caller's own work has succeeded already. So
    /// a failure is left for the next call.
    pub fn linger(
        &mut self,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut Connection) -> bool,
    ) {
        _ = self.run(deadline, |connection| {
            !connection.channel.is_open() || is_done(connection)
        });
        if !self.connection.channel.is_open() {
            self.connection.finish_closing();
        }
    }
}

impl Drop for Blocking {
    /// Frames may still be on their way, so a frame stream's BYE gets the whole timeout to arrive
    /// behind them.
    fn drop(&mut self) {
        if self
            .connection
            .channel
            .machine
            .sending
            .has_delivered_frames()
            || self.sleeper.check_cancelled().is_err()
        {
            return;
        }
        self.connection.close(self.timeout());
        while self.sleeper.check_cancelled().is_ok() {
            match self.connection.rest() {
                Next::Again => {}
                Next::Sleep(deadline) => self
                    .sleeper
                    .sleep(&self.connection.channel.interests(), deadline),
                Next::Stopped => break,
            }
        }
        self.connection.stop();
    }
}

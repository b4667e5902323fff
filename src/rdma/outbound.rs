//! The sending end of a connection: a blocking driver that feeds parts to the sender's state
//! machine.

use std::{
    io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::{Duration, Instant},
};

use super::{
    callback::Callback,
    connection::{Connection, LINGER, Next},
    error::{Error, Result},
    link::{NewLink, Path},
    parts::{Parts, Role},
    paths::Payload,
    protocol::{Machine, SendEvent, SendMachine},
    settings::{Report, Settings},
    wait::{Sleeper, earlier, has_passed},
};
use crate::{Buffer, Gpu, process::ProcessLocal};

/// Where the bytes of a transfer or a frame come from.
#[allow(
    clippy::large_enum_variant,
    reason = "it is only passed on, and a box would cost each frame an allocation"
)]
pub(super) enum Source<'a> {
    Device(Payload),
    /// So many bytes of a reader.
    Host(&'a mut dyn io::Read, u64),
}

/// The bytes that have yet to be given to the machine.
#[derive(Default)]
struct Remaining<'a> {
    offsets: Range<u64>,
    reader: Option<&'a mut dyn io::Read>,
}

/// Fields drop in order, so the link stops before the memory is deregistered.
pub(super) struct Outbound {
    pub connection: Connection<SendMachine>,
    pub parts: Parts,
    sleeper: Sleeper,
    timeout: Duration,
}

impl Outbound {
    /// Exchanges greetings on a new link.
    pub fn greet(
        new: NewLink,
        gpu: Option<&Gpu>,
        settings: &Settings,
        sleeper: Sleeper,
    ) -> Result<Self> {
        let machine = SendMachine::new(settings.timeouts());
        let mut outbound = Self {
            connection: Connection::new(new.link, machine, new.info),
            parts: Parts::new(Role::Send, new.nic, gpu.cloned(), settings),
            sleeper,
            timeout: settings.timeout,
        };
        outbound
            .or_end(|this| this.run_until(|this| this.connection.machine.session().is_greeted))?;
        Ok(outbound)
    }

    /// Returns a public handle's connection, if it is open.
    pub fn open(handle: &mut ProcessLocal<Self>) -> Result<&mut Self> {
        handle.get()?.connection.check_open()?;
        Ok(handle)
    }

    /// Describes a checked range.
    pub fn device_source(&mut self, buffer: &Buffer, range: Range<u64>) -> Result<Source<'static>> {
        self.parts.paths.transfer(buffer, range).map(Source::Device)
    }

    /// Runs `work`. If that fails, or a reader or a callback panics, it ends the connection first.
    fn or_end<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        match &outcome {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => self.end(error),
            Err(_) => self.end(&Error::Cancelled),
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn end(&mut self, error: &Error) {
        self.connection.fail(error);
        self.connection.finish_closing();
        self.parts.clear();
    }

    /// Readies the source's first part. The peer is not involved, so a failure leaves the
    /// connection open.
    fn prepare<'a>(&mut self, source: Source<'a>) -> Result<Remaining<'a>> {
        self.sleeper.check_cancelled()?;
        let payload = match source {
            Source::Device(payload) => payload,
            Source::Host(reader, len) => {
                self.parts
                    .paths
                    .host_staging()
                    .map_err(|error| self.connection.explain(error))?;
                return Ok(Remaining {
                    offsets: 0..len,
                    reader: Some(reader),
                });
            }
        };
        let remaining = Remaining {
            offsets: 0..payload.len,
            reader: None,
        };
        self.parts.begin(payload);
        let mut ready = || {
            while self.parts.poll_ready(&self.sleeper.waker)?.is_pending() {
                self.sleeper.sleep(&[], None);
                self.sleeper.check_cancelled()?;
            }
            Ok(())
        };
        ready().map(|()| remaining).map_err(|error| {
            self.parts.finish(false);
            self.connection.explain(error)
        })
    }

    /// Gives the machine the parts that it wants, and posts their writes.
    fn supply(&mut self, Remaining { offsets, reader }: &mut Remaining) -> Result<()> {
        while self.connection.machine.wants_part() {
            let part = match reader {
                Some(reader) => self.parts.take_from(*reader, offsets.end - offsets.start),
                None => self.parts.take(offsets.start, &self.sleeper.waker),
            };
            let Some(part) = part.map_err(|error| self.connection.explain(error))? else {
                break;
            };
            offsets.start += part.len;
            self.connection.machine.supply(part);
            self.connection.transmit();
        }
        self.connection.transmit();
        Ok(())
    }

    /// Takes the link's next event. The outer `None` means that there was none.
    fn receive(&mut self) -> Result<Option<Option<SendEvent>>> {
        let event = self.connection.receive()?;
        if event == Some(Some(SendEvent::PartWritten)) {
            self.parts.retire();
        }
        Ok(event)
    }

    /// Sleeps until something may have happened, but not past `deadline`.
    fn rest(&mut self, deadline: Option<Instant>) -> Result<()> {
        if let Next::Sleep(until) = self.connection.rest()? {
            self.sleeper
                .sleep(&self.connection.descriptors(), earlier(until, deadline));
        }
        Ok(())
    }

    /// Sends what remains, until `is_done` or until the receiver has said something about the work.
    fn run(
        &mut self,
        remaining: &mut Remaining,
        is_done: impl Fn(&mut Self) -> bool,
    ) -> Result<Option<SendEvent>> {
        loop {
            self.supply(remaining)?;
            if is_done(self) {
                return Ok(None);
            }
            self.sleeper.check_cancelled()?;
            match self.receive()? {
                None if !is_done(self) => self.rest(None)?,
                None | Some(None | Some(SendEvent::PartWritten)) => {}
                Some(event) => return Ok(event),
            }
        }
    }

    fn run_until(&mut self, is_done: impl Fn(&mut Self) -> bool) -> Result<Option<SendEvent>> {
        self.run(&mut Remaining::default(), is_done)
    }

    /// Sends a transfer whose bytes start at offset `start` for the callback.
    pub fn transfer(
        &mut self,
        source: Source,
        start: u64,
        tag: u64,
        mut callback: Callback,
    ) -> Result<Report> {
        let mut remaining = self.prepare(source)?;
        let len = remaining.offsets.end;
        let mut delivered = 0;
        self.connection.machine.offer(len, tag);
        let mut work = |this: &mut Self, delivered: &mut u64| {
            while let Some(event) =
                this.run(&mut remaining, |this| this.connection.machine.is_idle())?
            {
                let SendEvent::Delivered(end) = event else {
                    return Ok(false);
                };
                let confirmed = start + std::mem::replace(delivered, end)..start + end;
                callback
                    .call(confirmed)
                    .unwrap_or_else(|panic| resume_unwind(panic))?;
            }
            Ok(true)
        };
        let was_taken = self.or_end(|this| {
            work(this, &mut delivered).map_err(|cause: Error| cause.during_transfer(delivered, len))
        })?;
        let path = self.parts.path();
        // The last completions can come after the receiver's answer. The bytes are there, so a link
        // that fails now fails only the next transfer.
        _ = self
            .or_end(|this| this.run_until(|this| !this.connection.machine.has_writes_in_flight()));
        self.parts.finish(was_taken);
        if was_taken {
            Ok(Report { len, tag, path })
        } else {
            Err(Error::Declined)
        }
    }

    /// Asks for a ring, and returns its length.
    pub fn open_stream(&mut self, tag: u64) -> Result<u64> {
        self.connection.machine.open_stream(tag);
        self.or_end(|this| this.run_until(|this| this.connection.machine.ring_len().is_some()))?;
        self.connection.machine.ring_len().ok_or(Error::Declined)
    }

    /// Waits until `is_ready`, which depends on the consumer. Running out of time leaves the
    /// connection open.
    fn await_consumer(
        &mut self,
        awaited: &'static str,
        mut is_ready: impl FnMut(&mut SendMachine) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now().checked_add(self.timeout);
        let was_ready = self.or_end(|this| {
            loop {
                while this.receive()?.is_some() {}
                let is_ready = is_ready(&mut this.connection.machine);
                this.connection.transmit();
                if is_ready || has_passed(deadline) || this.sleeper.check_cancelled().is_err() {
                    return Ok(is_ready);
                }
                this.rest(deadline)?;
            }
        })?;
        if was_ready {
            return Ok(());
        }
        self.connection.machine.ask_again();
        self.sleeper.check_cancelled().and(Err(Error::TimedOut {
            awaited,
            waited: self.timeout,
        }))
    }

    /// Sends a frame that fits the ring, and returns once its source is no longer needed.
    pub fn frame(&mut self, source: Source, tag: u64) -> Result<Path> {
        let mut remaining = self.prepare(source)?;
        let len = remaining.offsets.end;
        self.await_consumer("room in the receiver's ring", |machine| {
            machine.begin_frame(len, tag)
        })
        .inspect_err(|_| self.parts.finish(false))?;
        let is_done = |this: &mut Self| {
            !this.connection.machine.is_in_frame()
                && this.connection.has_posted_all()
                && !this.parts.holds_slots()
        };
        self.or_end(|this| this.run(&mut remaining, is_done))?;
        let path = self.parts.path();
        self.parts.finish(true);
        Ok(path)
    }

    pub fn flush_frames(&mut self) -> Result<()> {
        let waited = self.await_consumer("the receiver to publish our frames", |machine| {
            machine.has_delivered_frames()
        });
        // The receiver may have left right after its last answer.
        if self.connection.machine.has_delivered_frames() {
            Ok(())
        } else {
            waited
        }
    }
}

impl Drop for Outbound {
    /// Frames may still be on their way, so a frame stream's BYE gets the whole timeout to arrive
    /// behind them.
    fn drop(&mut self) {
        let is_patient = !self.connection.machine.has_delivered_frames()
            && self.sleeper.check_cancelled().is_ok();
        self.connection
            .leave(if is_patient { self.timeout } else { LINGER });
        while is_patient && self.sleeper.check_cancelled().is_ok() {
            match self.connection.step_closing() {
                Next::Again => {}
                Next::Sleep(deadline) => {
                    self.sleeper.sleep(&self.connection.descriptors(), deadline)
                }
                Next::Stopped => break,
            }
        }
        if is_patient {
            self.connection.stop()
        } else {
            self.connection.finish_closing()
        }
    }
}

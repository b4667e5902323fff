//! The receiving end of a connection, which grants the sender access to its slots.

use std::{
    io,
    ops::{Range, RangeBounds},
    panic::resume_unwind,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use super::{
    callback::Callback,
    connection::Next,
    error::{Error, Result},
    inbound::{Inbound, InboundEvent},
    link::ConnectionInfo,
    paths::Payload,
    protocol::{Machine, Offer},
    settings::Report,
    wait::{Sleeper, earlier, has_passed},
};
use crate::{
    Buffer, Lease,
    nic::{NicRange, Registrar},
    process::ProcessLocal,
    range,
};

#[derive(Clone, Copy, Debug)]
enum Flag<'a> {
    U32(&'a Lease, u64, u32),
    U64(&'a Lease, u64, u64),
}

impl Flag<'_> {
    /// Finds a bad offset before the transfer, not after it.
    fn check(self) -> crate::Result<()> {
        match self {
            Self::U32(lease, offset, _) => lease.load_u32(offset).map(drop),
            Self::U64(lease, offset, _) => lease.load_u64(offset).map(drop),
        }
    }

    fn publish(self) -> crate::Result<()> {
        match self {
            Self::U32(lease, offset, value) => lease.publish_u32(offset, value),
            Self::U64(lease, offset, value) => lease.publish_u64(offset, value),
        }
    }
}

/// What [`Receiver::receive_with`] does besides receiving.
#[derive(Default, derive_more::Debug)]
#[must_use]
#[debug("Incoming(flag: {flag:?})")]
pub struct Incoming<'a> {
    callback: Callback<'a>,
    flag: Option<Flag<'a>>,
    allows_shorter: bool,
}

impl<'a> Incoming<'a> {
    /// No callback and no flag.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `callback` with each range of the buffer that has arrived and is visible to kernels,
    /// in order. An error stops the transfer.
    ///
    /// No more is granted while it runs, so it must return within the sender's timeout.
    pub fn on_delivery(mut self, callback: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        self.callback = Callback::new(callback);
        self
    }

    /// Also takes a transfer that is shorter than the range, into the range's start. The report
    /// tells its length.
    pub fn allow_shorter(mut self) -> Self {
        self.allows_shorter = true;
        self
    }

    /// Stores `value` at `offset` in `lease`, once, after the whole transfer is visible to kernels
    /// and its grants are revoked. A failed transfer stores nothing. This replaces any other flag.
    pub fn publish_u32(mut self, lease: &'a Lease, offset: u64, value: u32) -> Self {
        self.flag = Some(Flag::U32(lease, offset, value));
        self
    }

    /// [`publish_u32`](Self::publish_u32) for a 64-bit flag.
    pub fn publish_u64(mut self, lease: &'a Lease, offset: u64, value: u64) -> Self {
        self.flag = Some(Flag::U64(lease, offset, value));
        self
    }
}

/// Receives from a [`Sender`](super::Sender) into ranges of device buffers. From
/// [`Listener::accept`](super::Listener::accept). Dropping it closes the connection.
///
/// It takes single transfers, and declines frame streams. Those need a [`Server`](super::Server).
#[derive(derive_more::Debug)]
#[debug("Receiver(open: {})", self.0.inbound.connection.is_open())]
pub struct Receiver(ProcessLocal<Blocking>);

impl Receiver {
    pub(super) fn new(inbound: Inbound, sleeper: Sleeper) -> Self {
        Self(ProcessLocal::new(Blocking { inbound, sleeper }))
    }

    /// Returns the connection, if it is open.
    fn open(&mut self) -> Result<&mut Blocking> {
        self.0.get()?;
        self.0.check_open()?;
        Ok(&mut self.0)
    }

    /// Returns the connection's addresses and its NIC.
    pub fn info(&self) -> &ConnectionInfo {
        &self.0.inbound.connection.info
    }

    /// Waits for the sender's next transfer, and describes it without taking it. `None` means that
    /// the sender has closed the connection in good order.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], after which you may call again unless it was the [idle
    /// timeout](super::Options::idle_timeout); [`Error::Cancelled`]; or the connection has failed.
    pub fn offer(&mut self) -> Result<Option<Offer>> {
        match self.open().and_then(Blocking::await_offer) {
            Err(Error::Closed) => Ok(None),
            offer => offer.map(Some),
        }
    }

    /// Waits for the sender's next transfer as [`offer`](Self::offer) does, and refuses it. The
    /// sender gets [`Error::Declined`]. The connection stays open.
    ///
    /// # Errors
    ///
    /// As for `offer`; or the sender has left ([`Error::Closed`]).
    pub fn decline(&mut self) -> Result<()> {
        let blocking = self.open()?;
        blocking.await_offer()?;
        blocking.inbound.decline();
        blocking.drain();
        Ok(())
    }

    /// Receives the next transfer into a range of exactly its length, and returns once kernels can
    /// see all of it. The sender can write to that range alone, and only until then.
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; no transfer is offered in time
    /// ([`Error::TimedOut`], after which you may call again); the sender has left
    /// ([`Error::Closed`]); or [the transfer fails](super#failures), as it does if the lengths
    /// differ.
    pub fn receive(&mut self, buffer: &Buffer, range: impl RangeBounds<u64>) -> Result<Report> {
        self.receive_with(buffer, range, Incoming::new())
    }

    /// [`receive`](Self::receive) with a callback, a flag or a range that may be too long.
    ///
    /// # Errors
    ///
    /// As for `receive`; or the flag is out of bounds or misaligned.
    pub fn receive_with(
        &mut self,
        buffer: &Buffer,
        range: impl RangeBounds<u64>,
        how: Incoming,
    ) -> Result<Report> {
        let blocking = self.open()?;
        let mut range = range::resolve("receive", &(0..buffer.len()), range)?;
        how.flag.map(Flag::check).transpose()?;
        if how.allows_shorter {
            range.end = range.start + blocking.await_offer()?.len.min(range::len(&range));
        }
        let payload = blocking
            .inbound
            .parts
            .paths
            .transfer(buffer, range.clone())?;
        blocking.receive(payload, range.start, how)
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.inbound.parts.paths.nic.clone()
    }

    /// Receives into all of a range that you registered with [`registrar`](Self::registrar). Its
    /// slots stay cached, so the sender may be able to write to the range until you drop it.
    ///
    /// # Errors
    ///
    /// As for [`receive`](Self::receive), or the range is open to another registrar.
    pub fn receive_registered(&mut self, registered: &NicRange) -> Result<Report> {
        let blocking = self.open()?;
        let payload = blocking.inbound.parts.paths.registered(registered)?;
        blocking.receive(payload, 0, Incoming::new())
    }
}

/// Drives one connection, and sleeps between its steps.
struct Blocking {
    inbound: Inbound,
    sleeper: Sleeper,
}

impl Blocking {
    /// Gives the failure that ended the connection, once, after its link has been stopped.
    fn check_open(&mut self) -> Result<()> {
        if !self.inbound.connection.is_open() {
            self.inbound.connection.finish_closing();
            self.inbound.stop();
        }
        self.inbound
            .failure
            .take()
            .map_or_else(|| self.inbound.connection.check_open(), Err)
    }

    fn timeout(&mut self) -> Duration {
        self.inbound.connection.machine.session().timeouts.transfer
    }

    /// Takes one step, or sleeps if there is none to take. It returns the offsets of a transfer
    /// that have arrived.
    fn step(
        &mut self,
        is_done: fn(&mut Inbound) -> bool,
        deadline: Option<Instant>,
    ) -> Option<Range<u64>> {
        let mut events = Vec::new();
        if let Next::Sleep(until) = self.inbound.step(&self.sleeper.waker, &mut events)
            && !is_done(&mut self.inbound)
        {
            self.sleeper.sleep(
                &self.inbound.connection.descriptors(),
                earlier(until, deadline),
            );
        }
        match events.pop()? {
            InboundEvent::Arrived(range) => return Some(range),
            InboundEvent::StreamRequested { .. } => self.inbound.decline(),
            _ => {}
        }
        None
    }

    fn await_offer(&mut self) -> Result<Offer> {
        let deadline = Instant::now().checked_add(self.timeout());
        let mut is_late = false;
        loop {
            self.check_open()?;
            if let Some(offer) = self.inbound.connection.machine.offer() {
                return Ok(offer);
            }
            self.sleeper.check_cancelled()?;
            if is_late {
                return Err(Error::TimedOut {
                    awaited: "the sender to offer a transfer",
                    waited: self.timeout(),
                });
            }
            is_late = has_passed(deadline);
            self.step(|_| false, deadline);
        }
    }

    /// Waits until the sender's NIC has our answer, since the caller may now exit. A failure is
    /// left for the next call.
    fn drain(&mut self) {
        let is_done: fn(&mut Inbound) -> bool =
            |inbound| !inbound.connection.is_open() || inbound.connection.is_drained();
        let deadline = Instant::now().checked_add(self.timeout());
        while !is_done(&mut self.inbound)
            && !has_passed(deadline)
            && self.sleeper.check_cancelled().is_ok()
        {
            self.step(is_done, deadline);
        }
    }

    /// Readies the first part, and waits for the offer. So the first slots are registered while the
    /// sender gets ready.
    fn prepare(&mut self) -> Result<Offer> {
        loop {
            let readiness = self.inbound.parts.poll_ready(&self.sleeper.waker);
            match readiness.map_err(|error| self.inbound.connection.explain(error))? {
                Poll::Ready(()) => return self.await_offer(),
                Poll::Pending => self.sleeper.sleep(&[], None),
            }
            self.sleeper.check_cancelled()?;
        }
    }

    /// Receives the next transfer into a payload that starts at offset `start` of its buffer.
    fn receive(&mut self, payload: Payload, start: u64, mut how: Incoming) -> Result<Report> {
        let expected = payload.len;
        self.inbound.parts.begin(payload);
        let offer = self
            .prepare()
            .inspect_err(|_| self.inbound.parts.finish(false))?;
        if offer.len == expected {
            self.inbound.accept(offer);
        } else {
            let mismatch = Error::SizeMismatch {
                offered: offer.len,
                expected,
            };
            self.inbound.fail(mismatch.during_transfer(0, expected));
        }
        loop {
            if let Err(cancelled) = self.sleeper.check_cancelled() {
                self.inbound.fail(cancelled);
            }
            self.check_open()?;
            let Some(arrived) = self.step(|_| false, None) else {
                continue;
            };
            match how
                .callback
                .call(start + arrived.start..start + arrived.end)
            {
                Ok(Ok(())) => {
                    if let Some(report) = self
                        .inbound
                        .confirm(|| how.flag.map_or(Ok(()), Flag::publish))
                    {
                        self.drain();
                        return Ok(report);
                    }
                }
                Ok(Err(error)) => self.inbound.fail(error),
                Err(panic) => {
                    self.inbound.fail(Error::Cancelled);
                    _ = self.check_open();
                    resume_unwind(panic);
                }
            }
        }
    }
}

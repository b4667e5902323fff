//! The receiver of single transfers.

use std::{
    fmt::Display,
    io,
    ops::{Range, RangeBounds},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use super::{
    blocking::{Blocking, Outcome},
    callback::Callback,
    channel::Report,
    connection::{Connection, ConnectionEvent},
    inbound::InboundEvent,
};
use crate::{
    Buffer, Lease,
    nic::{NicRange, Registrar},
    process::{BlockedSignals, ProcessLocal},
    range,
    rdma::{
        counters::Counters,
        error::{Error, Result, system},
        memory::{Borrowed, Payload},
        poll::Sleeper,
        protocol::Offer,
        transport::ConnectionInfo,
    },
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
    is_checked: bool,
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

    /// Makes the sender wait for your verdict on the transfer. Give it with [`Receiver::check`].
    pub fn checked(mut self) -> Self {
        self.is_checked = true;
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

/// Receives from a [`Sender`](super::Sender) into ranges of device buffers, or host memory. From
/// [`Listener::accept`](super::Listener::accept). Dropping it closes the connection.
///
/// It takes single transfers, and refuses frame streams. Those need a [`Server`](super::Server).
#[derive(derive_more::Debug)]
#[debug("Receiver(open: {})", self.0.connection.channel.is_open())]
pub struct Receiver(ProcessLocal<Blocking>);

impl Receiver {
    pub(super) fn new(connection: Connection, sleeper: Sleeper) -> Self {
        Self(ProcessLocal::new(Blocking::new(connection, sleeper, true)))
    }

    /// Returns the connection's addresses, its transport, and why that was chosen.
    pub fn info(&self) -> &ConnectionInfo {
        &self.0.connection.channel.info
    }

    /// Returns what the connection has done so far.
    pub fn counters(&self) -> Counters {
        self.0.connection.channel.meter.read()
    }

    /// Receives the next transfer into `range`, or its start. `payload` describes a part of that.
    fn transfer(
        &mut self,
        mut range: Range<u64>,
        payload: impl FnOnce(Range<u64>) -> Payload,
        mut how: Incoming,
    ) -> Result<Report> {
        let blocking = Blocking::open(&mut self.0)?;
        how.flag.map(Flag::check).transpose()?;
        if how.allows_shorter {
            range.end = range.start + await_offer(blocking)?.len.min(range::len(&range));
        }
        // The first slots are registered while the sender gets ready.
        blocking.prepare(payload(range.clone()), |connection| {
            &mut connection.inbound.parts
        })?;
        let offer = await_offer(blocking)
            .inspect_err(|_| blocking.connection.inbound.parts.finish(false))?;
        let report = blocking.or_end(|this| {
            let expected = range::len(&range);
            if offer.len != expected {
                return Err(Error::SizeMismatch {
                    offered: offer.len,
                    expected,
                }
                .during_transfer(0, expected));
            }
            this.connection
                .inbound
                .accept(&mut this.connection.channel, offer, how.is_checked);
            loop {
                if let Outcome::Event(ConnectionEvent::Inbound(InboundEvent::Arrived(offsets))) =
                    this.run(None, |_| false)?
                {
                    how.callback.call(range.start, offsets)?;
                    if let Some(report) = this
                        .connection
                        .confirm(|| how.flag.map_or(Ok(()), Flag::publish))
                    {
                        return Ok(report);
                    }
                }
            }
        })?;
        drain(blocking);
        Ok(report)
    }

    fn answer_no(&mut self, reason: Option<&str>) -> Result<()> {
        let blocking = Blocking::open(&mut self.0)?;
        await_offer(blocking)?;
        blocking.connection.refuse(reason);
        drain(blocking);
        Ok(())
    }

    /// Waits for the sender's next transfer, and describes it without taking it. `None` means that
    /// the sender has closed the connection in good order.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], after which you may call again unless it was the [idle
    /// timeout](super::Options::idle_timeout); [`Error::Cancelled`]; or the connection has failed.
    pub fn offer(&mut self) -> Result<Option<Offer>> {
        match Blocking::open(&mut self.0).and_then(await_offer) {
            Err(Error::Closed) => Ok(None),
            offer => offer.map(Some),
        }
    }

    /// Waits for the sender's next transfer as [`offer`](Self::offer) does, and declines it. The
    /// sender gets [`Error::Declined`]. The connection stays open.
    ///
    /// # Errors
    ///
    /// As for `offer`; or the sender has left ([`Error::Closed`]).
    pub fn decline(&mut self) -> Result<()> {
        self.answer_no(None)
    }

    /// [`decline`](Self::decline) with a reason, of which the sender gets the first 512 bytes in
    /// [`Error::Refused`].
    ///
    /// # Errors
    ///
    /// As for `decline`.
    pub fn refuse(&mut self, reason: &str) -> Result<()> {
        self.answer_no(Some(reason))
    }

    /// Receives the next transfer into a range of exactly its length, and returns once kernels can
    /// see all of it. The sender can write to that range alone, and only until then.
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; no transfer is offered in time
    /// ([`Error::TimedOut`], after which you may call again); the sender has left
    /// ([`Error::Closed`]); or [the transfer fails](crate::rdma#failures), as it does if the
    /// lengths differ.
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
        let range = range::resolve("receive", &(0..buffer.len()), range)?;
        self.transfer(range, |range| Payload::Gpu(buffer.clone(), range), how)
    }

    /// [`receive_with`](Self::receive_with) into host memory, which needs no GPU.
    ///
    /// # Errors
    ///
    /// As for `receive_with`.
    pub fn receive_bytes(&mut self, out: &mut [u8], how: Incoming) -> Result<Report> {
        let range = 0..out.len() as u64;
        Borrowed::lend_mut(out, |storage| {
            self.transfer(range, |range| Payload::Host(storage, range.end), how)
        })
    }

    /// Runs `check` on a transfer that was received as [`checked`](Incoming::checked), such as to
    /// verify and save it, and returns what that gives. It may take any time.
    ///
    /// The sender's call returns only now: with success, or with [`Error::Refused`] and the text of
    /// your error, formatted with `{:#}`. If the sender has left, the next call says so.
    ///
    /// # Errors
    ///
    /// No transfer is waiting for its verdict, or no thread can be started. `check` has then not
    /// run.
    pub fn check<T, E: Display>(
        &mut self,
        check: impl FnOnce() -> Result<T, E>,
    ) -> Result<Result<T, E>> {
        if !self
            .0
            .get()?
            .connection
            .channel
            .machine
            .receiving
            .owes_verdict()
        {
            return Err(Error::invalid(
                "call",
                "no transfer is waiting for its verdict",
            ));
        }
        let blocking = &mut *self.0;
        let verdict = blocking.or_end(|this| keep_answering(this, check))?;
        match &verdict {
            Ok(_) => blocking.connection.channel.machine.receiving.approve(),
            Err(error) => blocking.connection.refuse(Some(&format!("{error:#}"))),
        }
        blocking.connection.channel.transmit();
        drain(blocking);
        Ok(verdict)
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.connection.inbound.parts.registrar()
    }

    /// Receives into all of a range that you registered with [`registrar`](Self::registrar). Its
    /// slots stay cached, so the sender may be able to write to the range until you drop it.
    ///
    /// # Errors
    ///
    /// As for [`receive`](Self::receive), or the range is open to another registrar.
    pub fn receive_registered(&mut self, registered: &NicRange) -> Result<Report> {
        self.transfer(
            0..registered.len(),
            |_| Payload::Registered(registered.clone()),
            Incoming::new(),
        )
    }
}

fn await_offer(blocking: &mut Blocking) -> Result<Offer> {
    if blocking.connection.channel.machine.receiving.owes_verdict() {
        return Err(Error::invalid(
            "call",
            "the last transfer is waiting for its `check`",
        ));
    }
    let offer = |connection: &mut Connection| {
        connection
            .channel
            .machine
            .receiving
            .offer()
            .filter(|_| connection.channel.is_open())
    };
    blocking.run(blocking.deadline(), |connection| {
        offer(connection).is_some()
    })?;
    offer(&mut blocking.connection).ok_or(Error::TimedOut {
        awaited: "the sender to offer a transfer",
        waited: blocking.timeout(),
    })
}

/// Waits until our answer will reach the sender, since the caller may now exit.
fn drain(blocking: &mut Blocking) {
    blocking.linger(blocking.deadline(), |connection| {
        connection.channel.is_drained()
    });
}

/// Runs `work` on this thread, while another answers the peer.
fn keep_answering<T>(blocking: &mut Blocking, work: impl FnOnce() -> T) -> Result<T> {
    let has_ended = &AtomicBool::new(false);
    let waker = blocking.sleeper.waker.clone();
    let outcome = thread::scope(|scope| {
        let blocked = BlockedSignals::asynchronous();
        let answer = || blocking.answer_until(|| has_ended.load(SeqCst));
        thread::Builder::new()
            .name("gdr-verdict".into())
            .spawn_scoped(scope, answer)
            .map_err(system("pthread_create"))?;
        drop(blocked);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        has_ended.store(true, SeqCst);
        waker.wake();
        Ok::<_, Error>(outcome)
    })?;
    Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
}

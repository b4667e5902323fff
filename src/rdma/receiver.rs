//! The receiving end of a connection, which grants the sender access to its slots.

use std::{
    fmt, io,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use super::{
    endpoint::{Endpoint, Prepared, Report},
    error::{Error, Result},
    parts::Role,
    protocol::{Callback, Offer, Peer, Progress},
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
#[derive(Default)]
#[must_use]
pub struct Incoming<'a> {
    callback: Option<Callback<'a>>,
    flag: Option<Flag<'a>>,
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
    pub fn on_delivery(self, callback: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        Self { callback: Some(Box::new(callback)), ..self }
    }

    /// Stores `value` at `offset` in `lease`, once, after the whole transfer is visible to kernels
    /// and its grants are revoked. A failed transfer stores nothing. This replaces any other flag.
    pub fn publish_u32(self, lease: &'a Lease, offset: u64, value: u32) -> Self {
        Self { flag: Some(Flag::U32(lease, offset, value)), ..self }
    }

    /// [`publish_u32`](Self::publish_u32) for a 64-bit flag.
    pub fn publish_u64(self, lease: &'a Lease, offset: u64, value: u64) -> Self {
        Self { flag: Some(Flag::U64(lease, offset, value)), ..self }
    }
}

impl fmt::Debug for Incoming<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("flag", &self.flag).finish_non_exhaustive()
    }
}

/// Receives from a [`Sender`](super::Sender) into ranges of device buffers. From
/// [`Listener::accept`](super::Listener::accept). Dropping it closes the connection.
pub struct Receiver {
    endpoint: ProcessLocal<Endpoint>,
    /// An offer that has come, and has not been taken.
    offer: Option<Offer>,
}

impl Receiver {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint: ProcessLocal::new(endpoint), offer: None }
    }

    /// Waits for the sender's next transfer, and describes it without taking it. `None` means that
    /// the sender has closed the connection in good order.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], after which you may call again; or the connection has failed.
    pub fn offer(&mut self) -> Result<Option<Offer>> {
        match self.await_offer() {
            Err(Error::Closed) => Ok(None),
            offer => offer.map(Some),
        }
    }

    fn await_offer(&mut self) -> Result<Offer> {
        self.endpoint.get()?.check_open()?;
        match self.offer.map_or_else(|| self.endpoint.peer.await_offer(), Ok) {
            Ok(offer) => Ok(*self.offer.insert(offer)),
            Err(error @ Error::TimedOut { .. }) => Err(error),
            Err(error) => Err(self.endpoint.fail(error)),
        }
    }

    /// Receives the next transfer into a range of exactly its length, and returns once kernels can
    /// see all of it. The sender can write to that range alone, and only until then.
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; no transfer is offered in time
    /// ([`Error::TimedOut`], after which you may call again); the sender has left
    /// ([`Error::Closed`]); or [the transfer fails](super#failures), as it does if the lengths differ.
    pub fn receive(&mut self, buffer: &Buffer, range: impl RangeBounds<u64>) -> Result<Report> {
        self.receive_with(buffer, range, Incoming::new())
    }

    /// [`receive`](Self::receive) with a callback or a flag.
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
        self.endpoint.get()?.check_open()?;
        let range = range::resolve("receive", &(0..buffer.len()), range)?;
        how.flag.map(Flag::check).transpose()?;
        // Preparing first lets the first slots be registered while the sender gets ready.
        let prepared = self.endpoint.prepare(buffer, range.clone())?;
        self.transfer(prepared, &range, how)
    }

    fn transfer(&mut self, prepared: Prepared, range: &Range<u64>, how: Incoming) -> Result<Report> {
        let Offer { len, tag } = self.await_offer()?;
        self.offer = None;
        let (endpoint, expected) = (&mut *self.endpoint, range::len(range));
        let mut progress = Progress::new(range, how.callback);
        if len != expected {
            return Err(endpoint.fail(progress.failure(Error::SizeMismatch { offered: len, expected })));
        }
        let path = endpoint.run(Role::Receive, prepared, &mut progress, Peer::receive)?;
        how.flag
            .map(Flag::publish)
            .transpose()
            .map_err(|error| endpoint.fail(progress.failure(error.into())))?;
        endpoint.peer.confirm(len);
        Ok(Report { len, tag, path })
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.endpoint.nic.clone()
    }

    /// Receives into all of a range that you registered with [`registrar`](Self::registrar). Its
    /// slots stay cached, so the sender may be able to write to the range until you drop it.
    ///
    /// # Errors
    ///
    /// As for [`receive`](Self::receive), or the range is open to another registrar.
    pub fn receive_registered(&mut self, registered: &NicRange) -> Result<Report> {
        let prepared = self.endpoint.get()?.prepare_registered(registered)?;
        self.transfer(prepared, &(0..registered.len()), Incoming::new())
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("open", &self.endpoint.peer.is_open()).finish_non_exhaustive()
    }
}

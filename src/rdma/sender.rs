//! The sending end of a connection, which writes into the slots that it is granted.

use std::{
    fmt, io,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use super::{
    endpoint::{Endpoint, Prepared, Report},
    error::Result,
    parts::Role,
    protocol::{Callback, Progress},
};
use crate::{
    Buffer,
    nic::{NicRange, Registrar},
    process::ProcessLocal,
    range,
};

/// What [`Sender::send_with`] does besides sending.
#[derive(Default)]
#[must_use]
pub struct Outgoing<'a> {
    tag: u64,
    callback: Option<Callback<'a>>,
}

impl<'a> Outgoing<'a> {
    /// A tag of 0, and no callback.
    pub fn new() -> Self {
        Self::default()
    }

    /// A number for the receiver, such as a frame's number or a checksum.
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Calls `callback` with each range of the buffer that the receiver has confirmed, in order.
    /// That range may then be changed. An error stops the transfer.
    pub fn on_delivery(self, callback: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        Self { callback: Some(Box::new(callback)), ..self }
    }
}

impl fmt::Debug for Outgoing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing").field("tag", &self.tag).finish_non_exhaustive()
    }
}

/// Sends ranges of device buffers to a [`Receiver`](super::Receiver). From
/// [`Options::connect`](super::Options::connect). Dropping it closes the connection.
pub struct Sender {
    endpoint: ProcessLocal<Endpoint>,
}

impl Sender {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint: ProcessLocal::new(endpoint) }
    }

    /// Sends a range of any length, and returns once the receiver's kernels can see all of it.
    /// Nothing moves until the receiver asks for it, which is the stream's back-pressure.
    ///
    /// Your kernels must have finished writing the range: see [`Buffer::wait_for`].
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; or
    /// [the transfer fails](super#failures).
    pub fn send(&mut self, buffer: &Buffer, range: impl RangeBounds<u64>) -> Result<Report> {
        self.send_with(buffer, range, Outgoing::new())
    }

    /// [`send`](Self::send) with a tag or a callback.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub fn send_with(
        &mut self,
        buffer: &Buffer,
        range: impl RangeBounds<u64>,
        how: Outgoing,
    ) -> Result<Report> {
        self.endpoint.get()?.check_open()?;
        let range = range::resolve("send", &(0..buffer.len()), range)?;
        let prepared = self.endpoint.prepare(buffer, range.clone())?;
        self.transfer(prepared, &range, how)
    }

    fn transfer(&mut self, prepared: Prepared, range: &Range<u64>, how: Outgoing) -> Result<Report> {
        let (tag, mut progress) = (how.tag, Progress::new(range, how.callback));
        let path = self.endpoint.run(Role::Send, prepared, &mut progress, |peer, parts, progress| {
            peer.send(tag, parts, progress)
        })?;
        Ok(Report { len: range::len(range), tag, path })
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.endpoint.nic.clone()
    }

    /// Sends all of a range that you registered with [`registrar`](Self::registrar). Its slots stay
    /// cached, so a range that is sent often and fits the budget is registered only once.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send), or the range is open to another registrar.
    pub fn send_registered(&mut self, registered: &NicRange) -> Result<Report> {
        self.endpoint.get()?.check_open()?;
        let prepared = self.endpoint.prepare_registered(registered)?;
        self.transfer(prepared, &(0..registered.len()), Outgoing::new())
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("open", &self.endpoint.peer.is_open()).finish_non_exhaustive()
    }
}

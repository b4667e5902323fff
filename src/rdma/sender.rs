//! The public sender of single transfers.

use std::{
    io,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use super::{
    callback::Callback,
    error::Result,
    frame_sender::FrameSender,
    link::ConnectionInfo,
    outbound::{Outbound, Source},
    settings::Report,
};
use crate::{
    Buffer,
    nic::{NicRange, Registrar},
    process::ProcessLocal,
    range,
};

/// What [`Sender::send_with`] does besides sending.
#[derive(Default, derive_more::Debug)]
#[must_use]
#[debug("Outgoing(tag: {tag})")]
pub struct Outgoing<'a> {
    tag: u64,
    callback: Callback<'a>,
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
        Self {
            callback: Callback::new(callback),
            ..self
        }
    }
}

/// Sends ranges of device buffers, or host bytes, to a [`Receiver`](super::Receiver) or a
/// [`Server`](super::Server). From [`Options::connect`](super::Options::connect). Dropping it
/// closes the connection.
#[derive(derive_more::Debug)]
#[debug("Sender(open: {})", self.0.is_open())]
pub struct Sender(ProcessLocal<Outbound>);

impl Sender {
    pub(super) fn new(outbound: Outbound) -> Self {
        Self(ProcessLocal::new(outbound))
    }

    /// Returns the connection's addresses and its NIC.
    pub fn info(&self) -> &ConnectionInfo {
        self.0.info()
    }

    /// Sends a range of any length, and returns once the receiver's kernels can see all of it.
    /// Nothing moves until the receiver asks for it, which is the stream's back-pressure.
    ///
    /// Your kernels must have finished writing the range: see [`Buffer::wait_for`].
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; the receiver
    /// [declines](super::Error::Declined); or [the transfer fails](super#failures).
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
        let outbound = Outbound::open(&mut self.0)?;
        let range = range::resolve("send", &(0..buffer.len()), range)?;
        let source = outbound.device_source(buffer, range.clone())?;
        outbound.transfer(source, range.start, how.tag, how.callback)
    }

    /// Sends bytes of host memory, which needs no GPU.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<Report> {
        self.send_from(bytes, bytes.len() as u64, Outgoing::new())
    }

    /// Sends the next `len` bytes of `reader`, such as a file, which needs no GPU. They are read
    /// straight into a [ring](super::Options::ring_len) in host memory. The callback's ranges count
    /// from the first of them.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send). The transfer also fails if the reader does, or ends early.
    pub fn send_from(
        &mut self,
        mut reader: impl io::Read,
        len: u64,
        how: Outgoing,
    ) -> Result<Report> {
        Outbound::open(&mut self.0)?.transfer(
            Source::Host(&mut reader, len),
            0,
            how.tag,
            how.callback,
        )
    }

    /// Asks the receiver, which must be a [`Server`](super::Server), for a ring. The connection
    /// then carries frames until it ends. `tag` tells the receiver which stream this is.
    ///
    /// # Errors
    ///
    /// The receiver [declines](super::Error::Declined), or does not answer within the timeout. The
    /// connection is then closed.
    pub fn into_stream(mut self, tag: u64) -> Result<FrameSender> {
        let ring_len = Outbound::open(&mut self.0)?.open_stream(tag)?;
        Ok(FrameSender::new(self.0, ring_len))
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.parts.paths.nic.clone()
    }

    /// Sends all of a range that you registered with [`registrar`](Self::registrar). Its slots stay
    /// cached, so a range that is sent often and fits the budget is registered only once.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send), or the range is open to another registrar.
    pub fn send_registered(&mut self, registered: &NicRange) -> Result<Report> {
        let outbound = Outbound::open(&mut self.0)?;
        let source = Source::Device(outbound.parts.paths.registered(registered)?);
        outbound.transfer(source, 0, 0, Callback::default())
    }
}

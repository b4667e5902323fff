//! The public senders: of single transfers, and of a frame stream.

use std::{
    io,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use super::{
    callback::Callback,
    error::{Error, Result},
    link::{ConnectionInfo, Path},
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
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Calls `callback` with each range of the buffer that the receiver has confirmed, in order.
    /// That range may then be changed. An error stops the transfer.
    pub fn on_delivery(mut self, callback: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        self.callback = Callback::new(callback);
        self
    }
}

/// Sends ranges of device buffers, or host bytes, to a [`Receiver`](super::Receiver) or a
/// [`Server`](super::Server). From [`Options::connect`](super::Options::connect). Dropping it
/// closes the connection.
#[derive(derive_more::Debug)]
#[debug("Sender(open: {})", self.0.connection.is_open())]
pub struct Sender(ProcessLocal<Outbound>);

impl Sender {
    pub(super) fn new(outbound: Outbound) -> Self {
        Self(ProcessLocal::new(outbound))
    }

    /// Returns the connection's addresses and its NIC.
    pub fn info(&self) -> &ConnectionInfo {
        &self.0.connection.info
    }

    /// Sends a range of any length, and returns once the receiver's kernels can see all of it.
    /// Nothing moves until the receiver asks for it, which is the back-pressure.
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
    /// then carries frames until it ends. `tag` tells the receiver which frame stream this is.
    ///
    /// # Errors
    ///
    /// The receiver [declines](super::Error::Declined), or does not answer within the timeout. The
    /// connection is then closed.
    pub fn into_stream(mut self, tag: u64) -> Result<FrameSender> {
        let ring_len = Outbound::open(&mut self.0)?.open_stream(tag)?;
        Ok(FrameSender {
            outbound: self.0,
            ring_len,
        })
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

/// Fills a receiver's [`FrameRing`](super::FrameRing). From [`Sender::into_stream`].
///
/// Up to 32 frames are in flight. Each arrives whole and in order, or not at all, and none arrives
/// after one that was lost. Only [`flush`](Self::flush) tells that they have arrived.
///
/// Dropping it waits for up to the timeout until the receiver's NIC has every frame, and closes the
/// connection.
///
/// ```no_run
/// # fn demo(frames: &[Vec<u8>]) -> Result<(), Box<dyn std::error::Error>> {
/// use gdr_window::rdma::Options;
///
/// let camera = 3;
/// let sender = Options::new().connect_from_host("192.0.2.1:7471".parse()?)?;
/// let mut sender = sender.into_stream(camera)?;
/// for (number, frame) in (0..).zip(frames) {
///     sender.send_bytes(frame, number)?;
/// }
/// sender.flush()?;
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("FrameSender(open: {}, ring_len: {ring_len})", outbound.connection.is_open())]
pub struct FrameSender {
    outbound: ProcessLocal<Outbound>,
    ring_len: u64,
}

impl FrameSender {
    /// Returns the length of the receiver's ring, which is also that of the longest frame.
    pub fn ring_len(&self) -> u64 {
        self.ring_len
    }

    /// Returns the connection's addresses and its NIC.
    pub fn info(&self) -> &ConnectionInfo {
        &self.outbound.connection.info
    }

    /// Returns the connection, if it is open and its ring can hold `len` bytes.
    fn open_for(&mut self, len: u64) -> Result<&mut Outbound> {
        if len > self.ring_len {
            let reason = format!(
                "it has {len} bytes, but the receiver's ring has only {}",
                self.ring_len
            );
            return Err(Error::invalid("frame", reason));
        }
        Outbound::open(&mut self.outbound)
    }

    /// Sends a range as one frame, with any number as its `tag`, and tells how it travelled on this
    /// side. It waits until the ring has room, and returns once the range may be changed.
    ///
    /// Your kernels must have finished writing the range: see [`Buffer::wait_for`].
    ///
    /// # Errors
    ///
    /// After these, nothing of the frame was sent and the frame stream goes on: the range is out of
    /// bounds, longer than the ring, or out of the NIC's reach; or the consumer made no room within
    /// the timeout ([`Error::TimedOut`]). Other failures end the connection, and then the next call
    /// says so.
    pub fn send(
        &mut self,
        buffer: &Buffer,
        range: impl RangeBounds<u64>,
        tag: u64,
    ) -> Result<Path> {
        let range = range::resolve("send", &(0..buffer.len()), range)?;
        let outbound = self.open_for(range::len(&range))?;
        let source = outbound.device_source(buffer, range)?;
        outbound.frame(source, tag)
    }

    /// [`send`](Self::send) for bytes of host memory, which needs no GPU.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub fn send_bytes(&mut self, mut bytes: &[u8], tag: u64) -> Result<()> {
        let len = bytes.len() as u64;
        self.open_for(len)?
            .frame(Source::Host(&mut bytes, len), tag)
            .map(drop)
    }

    /// Waits until the receiver has published every frame so far. It does not wait for the
    /// consumer.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], after which you may call again; or the connection has failed.
    pub fn flush(&mut self) -> Result<()> {
        Outbound::open(&mut self.outbound)?.flush_frames()
    }
}

//! The sender of single transfers.

use std::{
    io,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use super::{
    blocking::{Blocking, Outcome},
    callback::Callback,
    channel::Report,
    connection::{Connection, ConnectionEvent},
    frame_sender::FrameSender,
    outbound::OutboundEvent,
};
use crate::{
    Buffer, Gpu,
    nic::{NicRange, Registrar},
    process::ProcessLocal,
    range,
    rdma::{
        counters::{Counters, Meter},
        error::{Error, Result},
        memory::{Borrowed, Payload},
        poll::Sleeper,
        settings::Settings,
        transport::{ConnectionInfo, NewLink},
    },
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
#[debug("Sender(open: {})", self.0.connection.channel.is_open())]
pub struct Sender(ProcessLocal<Blocking>);

impl Sender {
    /// Exchanges greetings on a new link.
    pub(in crate::rdma) fn greet(
        link: NewLink,
        gpu: Option<&Gpu>,
        settings: &Settings,
        sleeper: Sleeper,
        meter: Meter,
    ) -> Result<Self> {
        let mut connection = Connection::new(link, gpu, settings, meter);
        connection.channel.machine.timeouts.idle = None;
        let mut blocking = Blocking::new(connection, sleeper, false);
        blocking
            .or_end(|this| this.run(None, |connection| connection.channel.machine.is_greeted()))?;
        Ok(Self(ProcessLocal::new(blocking)))
    }

    /// Returns the connection's addresses, its transport, and why that was chosen.
    pub fn info(&self) -> &ConnectionInfo {
        &self.0.connection.channel.info
    }

    /// Returns what the connection has done so far.
    pub fn counters(&self) -> Counters {
        self.0.connection.channel.meter.read()
    }

    /// Sends a transfer whose bytes start at offset `start` for the callback.
    fn transfer(
        &mut self,
        payload: Payload,
        mut reader: Option<&mut dyn io::Read>,
        start: u64,
        mut how: Outgoing,
    ) -> Result<Report> {
        let blocking = Blocking::open(&mut self.0)?;
        let len = payload.len();
        blocking.prepare(payload, |connection| &mut connection.outbound.parts)?;
        let Connection {
            channel, outbound, ..
        } = &mut blocking.connection;
        outbound.offer(channel, len, how.tag);
        let mut is_answered = |connection: &mut Connection| {
            connection.feed(reader.as_mut().map(|reader| &mut **reader as _));
            connection.channel.machine.sending.is_idle()
        };
        let answer = blocking.or_end(|this| {
            while let Outcome::Event(event) = this.run(None, &mut is_answered)? {
                match event {
                    ConnectionEvent::Outbound(OutboundEvent::Delivered(offsets)) => {
                        how.callback.call(start, offsets)?
                    }
                    ConnectionEvent::Outbound(OutboundEvent::Refused(refusal)) => {
                        return Ok(Err(refusal));
                    }
                    _ => {}
                }
            }
            Ok(Ok(()))
        })?;
        let Connection {
            channel, outbound, ..
        } = &mut blocking.connection;
        let report = channel.report(len, how.tag, outbound.parts.path());
        outbound.end_transfer();
        // The last completions can come after the receiver's answer.
        let has_completed = |connection: &mut Connection| {
            !connection.channel.machine.sending.has_writes_in_flight()
        };
        blocking.linger(None, has_completed);
        if !has_completed(&mut blocking.connection) {
            blocking.connection.fail(Error::Cancelled);
            blocking.connection.finish_closing();
        }
        blocking.connection.outbound.parts.finish(answer.is_ok());
        answer.map(|()| report)
    }

    /// Sends a range of any length, and returns once the receiver's kernels can see all of it.
    /// Nothing moves until the receiver asks for it, which is the back-pressure. If the receiver
    /// [checks](super::Receiver::check) the transfer, this also waits for its verdict.
    ///
    /// Your kernels must have finished writing the range: see [`Buffer::wait_for`].
    ///
    /// # Errors
    ///
    /// The range is out of bounds, or the NIC cannot reach it; the receiver
    /// [declines](Error::Declined) or [refuses](Error::Refused); or [the transfer
    /// fails](crate::rdma#failures).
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
        let range = range::resolve("send", &(0..buffer.len()), range)?;
        self.transfer(
            Payload::Gpu(buffer.clone(), range.clone()),
            None,
            range.start,
            how,
        )
    }

    /// Sends bytes of host memory, which needs no GPU.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<Report> {
        self.send_bytes_with(bytes, Outgoing::new())
    }

    /// [`send_bytes`](Self::send_bytes) with a tag or a callback.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_bytes_with(&mut self, bytes: &[u8], how: Outgoing) -> Result<Report> {
        let len = bytes.len() as u64;
        Borrowed::lend(bytes, |storage| {
            self.transfer(Payload::Host(storage, len), None, 0, how)
        })
    }

    /// Sends the next `len` bytes of `reader`, such as a file, which needs no GPU. At most a
    /// [ring](super::Options::ring_len) of them is in host memory at once. The callback's ranges
    /// count from the first of them.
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
        self.transfer(Payload::Reader(len), Some(&mut reader), 0, how)
    }

    /// Asks the receiver, which must be a [`Server`](super::Server), for a ring. The connection
    /// then carries frames until it ends. `tag` tells the receiver which frame stream this is.
    ///
    /// # Errors
    ///
    /// The receiver [declines](Error::Declined), [refuses](Error::Refused), or does not answer
    /// within the timeout. The connection is then closed.
    pub fn into_stream(self, tag: u64) -> Result<FrameSender> {
        FrameSender::open(self.0, tag)
    }

    /// Returns this connection's registrar, for [`Buffer::register`].
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.connection.outbound.parts.registrar()
    }

    /// Sends all of a range that you registered with [`registrar`](Self::registrar). Its slots stay
    /// cached, so a range that is sent often and fits the budget is registered only once.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send), or the range is open to another registrar.
    pub fn send_registered(&mut self, registered: &NicRange) -> Result<Report> {
        self.transfer(
            Payload::Registered(registered.clone()),
            None,
            0,
            Outgoing::new(),
        )
    }
}

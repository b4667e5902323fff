//! The sender of a frame stream.

use std::ops::RangeBounds;

use super::{
    blocking::{Blocking, Outcome},
    connection::{Connection, ConnectionEvent},
    outbound::OutboundEvent,
};
use crate::{
    Buffer,
    process::ProcessLocal,
    range,
    rdma::{
        counters::Counters,
        error::{Error, Result},
        memory::{Borrowed, Payload},
        transport::{ConnectionInfo, Path},
    },
};

/// Fills a receiver's [`FrameRing`](crate::rdma::FrameRing). From
/// [`Sender::into_stream`](super::Sender::into_stream).
///
/// Up to 32 frames are in flight. Each arrives whole and in order, or not at all, and none arrives
/// after one that was lost. Only [`flush`](Self::flush) tells that they have arrived.
///
/// Dropping it waits for up to the timeout until the receiver's machine has every frame, and closes
/// the connection.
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
#[debug("FrameSender(open: {}, ring_len: {ring_len})", blocking.connection.channel.is_open())]
pub struct FrameSender {
    blocking: ProcessLocal<Blocking>,
    ring_len: u64,
}

impl FrameSender {
    /// Asks the receiver for a ring.
    pub(super) fn open(mut handle: ProcessLocal<Blocking>, tag: u64) -> Result<Self> {
        let blocking = Blocking::open(&mut handle)?;
        blocking.connection.channel.machine.sending.open_stream(tag);
        let ring_len = |connection: &mut Connection| connection.channel.machine.sending.ring_len();
        match blocking.or_end(|this| this.run(None, |connection| ring_len(connection).is_some()))? {
            Outcome::Event(ConnectionEvent::Outbound(OutboundEvent::Refused(refusal))) => {
                Err(refusal)
            }
            _ => Ok(Self {
                ring_len: ring_len(&mut blocking.connection).ok_or(Error::Ended)?,
                blocking: handle,
            }),
        }
    }

    /// Returns the length of the receiver's ring, which is also that of the longest frame.
    pub fn ring_len(&self) -> u64 {
        self.ring_len
    }

    /// Returns the connection's addresses, its transport, and why that was chosen.
    pub fn info(&self) -> &ConnectionInfo {
        &self.blocking.connection.channel.info
    }

    /// Returns what the connection has done so far.
    pub fn counters(&self) -> Counters {
        self.blocking.connection.channel.meter.read()
    }

    /// Waits until `is_ready`. It gives `TimedOut` only once the receiver has shown that it is
    /// still there, and that leaves the connection open.
    fn await_receiver(
        &mut self,
        awaited: &'static str,
        mut is_ready: impl FnMut(&mut Connection) -> bool,
    ) -> Result<()> {
        let blocking = &mut *self.blocking;
        if !matches!(
            blocking.run(blocking.deadline(), &mut is_ready)?,
            Outcome::Late
        ) {
            return Ok(());
        }
        blocking.connection.channel.machine.ping();
        let mut was_ready = false;
        blocking.run(None, |connection| {
            was_ready = is_ready(connection);
            was_ready || !connection.channel.machine.is_pinging()
        })?;
        if was_ready {
            Ok(())
        } else {
            Err(Error::TimedOut {
                awaited,
                waited: blocking.timeout(),
            })
        }
    }

    /// Sends a frame, and returns once its source is no longer needed.
    fn frame(&mut self, payload: Payload, tag: u64) -> Result<Path> {
        let len = payload.len();
        if len > self.ring_len {
            let reason = format!(
                "it has {len} bytes, but the receiver's ring has only {}",
                self.ring_len
            );
            return Err(Error::invalid("frame", reason));
        }
        let blocking = Blocking::open(&mut self.blocking)?;
        blocking.prepare(payload, |connection| &mut connection.outbound.parts)?;
        // The receiver may have given room, or left, since the last call.
        blocking.connection.advance();
        let begin = |connection: &mut Connection| {
            connection.channel.is_open()
                && connection
                    .outbound
                    .begin_frame(&mut connection.channel, len, tag)
        };
        self.await_receiver("the consumer to make room in the receiver's ring", begin)
            .inspect_err(|_| self.blocking.connection.outbound.parts.finish(false))?;
        let is_sent = |connection: &mut Connection| {
            connection.feed(None);
            !connection.channel.machine.sending.is_in_frame()
                && connection.channel.has_posted_all()
                && !connection.outbound.parts.holds_payload()
        };
        self.blocking.or_end(|this| this.run(None, is_sent))?;
        let parts = &mut self.blocking.connection.outbound.parts;
        let path = parts.path();
        parts.finish(true);
        Ok(path)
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
    /// the timeout ([`Error::TimedOut`]). Other failures end the connection, such as
    /// [`Error::Unresponsive`] for a receiver that does not answer.
    pub fn send(
        &mut self,
        buffer: &Buffer,
        range: impl RangeBounds<u64>,
        tag: u64,
    ) -> Result<Path> {
        let range = range::resolve("send", &(0..buffer.len()), range)?;
        self.frame(Payload::Gpu(buffer.clone(), range), tag)
    }

    /// [`send`](Self::send) for bytes of host memory, which needs no GPU.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub fn send_bytes(&mut self, bytes: &[u8], tag: u64) -> Result<()> {
        let len = bytes.len() as u64;
        Borrowed::lend(bytes, |storage| {
            self.frame(Payload::Host(storage, len), tag)
        })
        .map(drop)
    }

    /// Waits until the receiver has published every frame so far. It does not wait for the
    /// consumer.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], after which you may call again; or the connection has failed.
    pub fn flush(&mut self) -> Result<()> {
        self.blocking.get()?;
        // The receiver may have left right after its last answer, which is no failure.
        self.await_receiver("the receiver to publish our frames", |connection| {
            connection.channel.machine.sending.has_delivered_frames()
        })
    }
}

//! The public sender of a stream of frames.

use std::ops::RangeBounds;

use super::{
    error::{Error, Result},
    link::ConnectionInfo,
    nic::Path,
    outbound::{Outbound, Source},
};
use crate::{Buffer, process::ProcessLocal, range};

/// Fills a receiver's [`FrameRing`](super::FrameRing). From
/// [`Sender::into_stream`](super::Sender::into_stream).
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
/// let mut stream = Options::new().connect_from_host("192.0.2.1:7471".parse()?)?.into_stream(camera)?;
/// for (number, frame) in (0..).zip(frames) {
///     stream.send_bytes(frame, number)?;
/// }
/// stream.flush()?;
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("FrameSender(open: {}, ring_len: {ring_len})", outbound.is_open())]
pub struct FrameSender {
    outbound: ProcessLocal<Outbound>,
    ring_len: u64,
}

impl FrameSender {
    pub(super) fn new(outbound: ProcessLocal<Outbound>, ring_len: u64) -> Self {
        Self { outbound, ring_len }
    }

    /// Returns the length of the receiver's ring, which is also that of the longest frame.
    pub fn ring_len(&self) -> u64 {
        self.ring_len
    }

    /// Returns the connection's addresses and its NIC.
    pub fn info(&self) -> &ConnectionInfo {
        self.outbound.info()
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
    /// After these, nothing of the frame was sent and the stream goes on: the range is out of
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

//! Takes many senders on one thread.

use std::{
    net::SocketAddr,
    ops::RangeBounds,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    time::{Duration, Instant},
};

use super::{
    connection::Connection,
    event::{ConnectionId, Event},
    event_loop::EventLoop,
};
use crate::{
    Buffer,
    process::ProcessLocal,
    range,
    rdma::{
        counters::Counters,
        error::{Error, Result},
        memory::{FrameRing, Payload},
        poll::{self, Interest, has_passed},
        transport::ConnectionInfo,
    },
};

/// Serves a listening address and all of its connections from one thread. From
/// [`Options::serve`](super::Options::serve). Dropping it closes them all.
///
/// Threads of its own only copy long writes that come over TCP. All other work is done inside
/// [`next_event`](Self::next_event), which never waits for any one peer. So call that often, and leave slow work to other threads.
///
/// Its [descriptor](AsFd) never changes, can be read while there is work, and suits `poll`, `epoll`
/// and tokio's `AsyncFd`. When it is readable, call `next_event(Duration::ZERO)` until that gives
/// `None`.
///
/// A connection can fail at any moment. Until you have taken its [`Event::Closed`], calls that name
/// it do nothing and succeed. Afterwards they fail.
///
/// ```no_run
/// use std::{collections::HashMap, time::Duration};
/// use gdr_window::{Gpu, MIB, rdma::{Event, FrameRing, Options}};
///
/// let gpu = Gpu::builder().open()?;
/// let mut server = Options::new().serve(&gpu, "192.0.2.1:7471".parse()?)?;
/// let mut rings = HashMap::new();
/// while let Some(event) = server.next_event(Duration::MAX)? {
///     match event {
///         Event::StreamRequested { connection, .. } => {
///             let ring = FrameRing::builder(&gpu.alloc(32 * MIB)?, ..).build()?;
///             server.offer_ring(connection, &ring)?;
///             rings.insert(connection, ring);
///         }
///         Event::Frame { connection, frame, .. } => {
///             // Kernels can see `frame.len` bytes at `frame.offset`. When they have finished:
///             rings[&connection].release(frame.number)?;
///         }
///         Event::Offered { connection, .. } => server.decline(connection)?,
///         Event::Closed { connection, .. } => drop(rings.remove(&connection)),
///         _ => {}
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Server({:?})", self.0.settings)]
pub struct Server(ProcessLocal<EventLoop>);

impl Server {
    pub(in crate::rdma) fn new(event_loop: EventLoop) -> Self {
        Self(ProcessLocal::new(event_loop))
    }

    fn event_loop(&mut self) -> Result<&mut EventLoop> {
        self.0.get()?;
        Ok(&mut self.0)
    }

    /// Works until there is an event, for up to `max_wait`. `None` means that there was none in
    /// that time.
    ///
    /// # Errors
    ///
    /// [`Error::Cancelled`]; or the server insists on verbs, its NIC has been removed, and no connection
    /// is left. The failure of a connection is an event, and no error.
    pub fn next_event(&mut self, max_wait: Duration) -> Result<Option<Event>> {
        let event_loop = self.event_loop()?;
        let deadline = Instant::now().checked_add(max_wait);
        loop {
            let event = event_loop.poll()?;
            if event.is_some() || has_passed(deadline) {
                return Ok(event);
            }
            poll::sleep([Interest::readable(event_loop.descriptor())], deadline);
        }
    }

    /// Takes the transfer that a connection has [offered](Event::Offered), into the start of
    /// `range`. The sender can write to those bytes alone, until [`Event::Received`] or
    /// [`Event::Closed`].
    ///
    /// # Errors
    ///
    /// Nothing is offered, or the range is out of bounds or too short. The offer then still stands.
    pub fn receive(
        &mut self,
        connection: ConnectionId,
        buffer: &Buffer,
        range: impl RangeBounds<u64>,
    ) -> Result<()> {
        let range = range::resolve("receive", &(0..buffer.len()), range)?;
        self.event_loop()?.command(
            connection,
            |Connection {
                 channel, inbound, ..
             }| {
                let offer = channel
                    .machine
                    .receiving
                    .offer()
                    .ok_or_else(|| unasked("has offered no transfer"))?;
                if offer.len > range::len(&range) {
                    return Err(Error::SizeMismatch {
                        offered: offer.len,
                        expected: range::len(&range),
                    });
                }
                let payload = Payload::Gpu(buffer.clone(), range.start..range.start + offer.len);
                inbound.parts.begin(payload, false)?;
                inbound.accept(channel, offer, false);
                Ok(())
            },
        )
    }

    /// Gives `ring` to a connection that has [asked for one](Event::StreamRequested), until that
    /// connection ends.
    ///
    /// # Errors
    ///
    /// No ring was asked for. Or another connection is filling this ring, which gives
    /// [`InUse`](crate::Error::InUse); [`close`](Self::close) that one first. The request then
    /// still stands.
    pub fn offer_ring(&mut self, connection: ConnectionId, ring: &FrameRing) -> Result<()> {
        let event_loop = self.event_loop()?;
        let offer = |Connection {
                         channel, inbound, ..
                     }: &mut Connection| {
            if !channel.machine.receiving.is_stream_requested() {
                return Err(unasked("has not asked for a ring"));
            }
            inbound.offer_ring(channel, ring)
        };
        match event_loop.command(connection, offer) {
            Err(Error::Gpu(crate::Error::InUse { .. })) => {
                event_loop.reclaim(ring);
                event_loop.command(connection, offer)
            }
            outcome => outcome,
        }
    }

    /// Declines a connection's transfer or frame stream. Its sender gets [`Error::Declined`]. The
    /// connection stays open.
    ///
    /// # Errors
    ///
    /// The connection is not waiting for an answer.
    pub fn decline(&mut self, connection: ConnectionId) -> Result<()> {
        self.answer_no(connection, None)
    }

    /// [`decline`](Self::decline) with a reason, of which the sender gets the first 512 bytes in
    /// [`Error::Refused`].
    ///
    /// # Errors
    ///
    /// As for `decline`.
    pub fn refuse(&mut self, connection: ConnectionId, reason: &str) -> Result<()> {
        self.answer_no(connection, Some(reason))
    }

    fn answer_no(&mut self, connection: ConnectionId, reason: Option<&str>) -> Result<()> {
        self.event_loop()?.command(connection, |served| {
            let receiving = &served.channel.machine.receiving;
            if receiving.offer().is_none() && !receiving.is_stream_requested() {
                return Err(unasked("is not waiting for an answer"));
            }
            served.refuse(reason);
            Ok(())
        })
    }

    /// Ends a connection. The frames that have arrived are still reported, and then its
    /// [`Event::Closed`].
    ///
    /// # Errors
    ///
    /// There is no such connection.
    pub fn close(&mut self, connection: ConnectionId) -> Result<()> {
        self.event_loop()?.close(connection)
    }

    /// Returns a connection's addresses, its transport, and why that was chosen.
    ///
    /// # Errors
    ///
    /// There is no such connection.
    pub fn info(&self, connection: ConnectionId) -> Result<&ConnectionInfo> {
        Ok(self.0.get()?.find(connection)?.0)
    }

    /// Returns what one connection has done so far.
    ///
    /// # Errors
    ///
    /// There is no such connection.
    pub fn connection_counters(&self, connection: ConnectionId) -> Result<Counters> {
        Ok(self.0.get()?.find(connection)?.1.read())
    }

    /// Returns what all of its connections and handshakes have done so far.
    pub fn counters(&self) -> Counters {
        self.0.meter.read()
    }

    /// Returns the address that it listens on, with the port that it got if it asked for 0.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }
}

fn unasked(state: &str) -> Error {
    Error::invalid("connection", format!("its sender {state}"))
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }
}

impl AsRawFd for Server {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

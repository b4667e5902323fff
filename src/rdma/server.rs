//! The two ways to take senders: all on one thread, or each with a blocking receiver of its own.

use std::{
    ops::RangeBounds,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{
    error::{Error, Result},
    event_loop::{ConnectionId, Entry, Event, EventLoop},
    frames::FrameRing,
    link::ConnectionInfo,
    receiver::Receiver,
    wait::{self, Sleeper, has_passed, system},
};
use crate::{
    Buffer,
    process::{ProcessLocal, lock},
    range,
};

/// Serves a listening address and all of its connections from one thread. From
/// [`Options::serve`](super::Options::serve). Dropping it closes them all.
///
/// It has no thread of its own: its work is done inside [`next_event`](Self::next_event), which
/// never waits for any one peer. So call that often, and leave slow work to other threads.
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
    pub(super) fn new(event_loop: EventLoop) -> Self {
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
    /// [`Error::Cancelled`]; or the listening address has been lost with its NIC, and no connection
    /// is left. The failure of a connection is an event, and no error.
    pub fn next_event(&mut self, max_wait: Duration) -> Result<Option<Event>> {
        let event_loop = self.event_loop()?;
        let deadline = Instant::now().checked_add(max_wait);
        loop {
            let event = event_loop.poll()?;
            if event.is_some() || has_passed(deadline) {
                return Ok(event);
            }
            wait::sleep([event_loop.descriptor()], deadline);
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
        self.event_loop()?
            .command(connection, |Entry { inbound, .. }| {
                let offer = inbound
                    .connection
                    .machine
                    .offer()
                    .ok_or_else(|| unasked("has offered no transfer"))?;
                if offer.len > range::len(&range) {
                    return Err(Error::SizeMismatch {
                        offered: offer.len,
                        expected: range::len(&range),
                    });
                }
                let payload = inbound
                    .parts
                    .paths
                    .transfer(buffer, range.start..range.start + offer.len)?;
                inbound.parts.begin(payload);
                inbound.accept(offer);
                Ok(())
            })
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
        let offer = |Entry { inbound, waker }: &mut Entry| {
            if !inbound.connection.machine.is_stream_requested() {
                return Err(unasked("has not asked for a ring"));
            }
            inbound.offer_ring(ring, waker)
        };
        match event_loop.command(connection, offer) {
            Err(Error::Gpu(crate::Error::InUse { .. })) => {
                event_loop.reclaim(ring);
                event_loop.command(connection, offer)
            }
            outcome => outcome,
        }
    }

    /// Refuses a connection's transfer or frame stream. Its sender gets [`Error::Declined`]. The
    /// connection stays open.
    ///
    /// # Errors
    ///
    /// The connection is not waiting for an answer.
    pub fn decline(&mut self, connection: ConnectionId) -> Result<()> {
        self.event_loop()?
            .command(connection, |Entry { inbound, .. }| {
                let machine = &inbound.connection.machine;
                if machine.offer().is_none() && !machine.is_stream_requested() {
                    return Err(unasked("is not waiting for an answer"));
                }
                inbound.decline();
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

    /// Returns a connection's addresses and its NIC.
    ///
    /// # Errors
    ///
    /// There is no such connection.
    pub fn info(&self, connection: ConnectionId) -> Result<&ConnectionInfo> {
        self.0.get()?.info(connection)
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

/// Waits for senders. From [`Options::listen`](super::Options::listen). Its receivers may outlive
/// it.
///
/// Each receiver has a protection domain of its own, so one sender's keys are no use to another.
#[derive(derive_more::Debug)]
#[debug("Listener")]
pub struct Listener {
    event_loop: ProcessLocal<Mutex<EventLoop>>,
    /// A copy of the loop's descriptor, on which threads sleep without the lock.
    descriptor: OwnedFd,
}

impl Listener {
    pub(super) fn new(event_loop: EventLoop) -> Result<Self> {
        let descriptor = event_loop
            .descriptor()
            .try_clone_to_owned()
            .map_err(system("dup"))?;
        Ok(Self {
            event_loop: ProcessLocal::new(Mutex::new(event_loop)),
            descriptor,
        })
    }

    /// Waits up to `max_wait` for a sender to connect. A handshake that takes longer goes on in the
    /// next call.
    ///
    /// # Errors
    ///
    /// None came; or one came, and left, stayed silent or spoke another protocol or version. The
    /// listener can be used again after any of these.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, max_wait: Duration) -> Result<Receiver> {
        let event_loop = self.event_loop.get()?;
        let deadline = Instant::now().checked_add(max_wait);
        loop {
            let mut event_loop = lock(event_loop);
            match event_loop.poll()? {
                Some(Event::Connected { connection, .. }) => {
                    let inbound = event_loop.detach(connection).ok_or(Error::Disconnected)?;
                    return Ok(Receiver::new(
                        inbound,
                        Sleeper::new(event_loop.settings.canceller.clone())?,
                    ));
                }
                Some(Event::HandshakeFailed { error, .. }) => return Err(error),
                _ => drop(event_loop),
            }
            if has_passed(deadline) {
                return Err(Error::TimedOut {
                    awaited: "a sender to connect",
                    waited: max_wait,
                });
            }
            wait::sleep([self.descriptor.as_fd()], deadline);
        }
    }
}

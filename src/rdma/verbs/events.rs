//! The connection manager's events. A listener and its connections share one channel, so whoever
//! reads it puts each event in the queue of the identifier that it is for.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sideway::rdmacm::communication_manager::{
    EventChannel, EventType, GetEventErrorKind, Identifier, PortSpace,
};

use super::{failed, system_cause};
use crate::{
    process::lock,
    rdma::error::{Error, Result},
};

/// How many senders may wait to be accepted, and how many events an identifier keeps.
pub(super) const BACKLOG: usize = 16;
/// The longest sleep, since another thread may read the channel and queue an event for us.
const MAX_SLEEP: Duration = Duration::from_millis(50);

/// An event and its status.
pub(super) type CmEvent = (EventType, i32);

/// The events that are queued for one identifier.
#[derive(Default)]
struct PendingEvents {
    events: Mutex<VecDeque<CmEvent>>,
    requests: Mutex<VecDeque<CmId>>,
}

/// An identifier of the connection manager. Dropping that of a request rejects the request.
pub(super) struct CmId {
    pub(super) raw: Arc<Identifier>,
    pending: Arc<PendingEvents>,
    channel: Arc<EventChannel>,
    /// Held from reading an event until it is queued, so that events keep their order.
    reading: Arc<Mutex<()>>,
}

impl CmId {
    /// An identifier on a channel of its own.
    pub(super) fn new() -> Result<Self> {
        let channel = EventChannel::new().map_err(|error| Error::NoDevice { cause: system_cause(&error) })?;
        channel.set_nonblocking(true).map_err(failed("fcntl"))?;
        let raw = channel.create_id(PortSpace::Tcp).map_err(failed("rdma_create_id"))?;
        Ok(Self::adopt(raw, channel, Arc::default()))
    }

    fn adopt(raw: Arc<Identifier>, channel: Arc<EventChannel>, reading: Arc<Mutex<()>>) -> Self {
        let pending = Arc::<PendingEvents>::default();
        raw.setup_context(Arc::clone(&pending));
        Self { raw, pending, channel, reading }
    }

    fn read_channel(&self) -> Result<()> {
        let _turn = lock(&self.reading);
        let pending_of = |id: Option<Arc<Identifier>>| id?.get_context::<Arc<PendingEvents>>();
        for _ in 0..BACKLOG {
            let event = match self.channel.get_cm_event() {
                Ok(event) => event,
                Err(error) if matches!(error.0, GetEventErrorKind::NoEvent) => break,
                Err(error) => return Err(failed("rdma_get_cm_event")(error)),
            };
            let (id, listener, kind_and_status) =
                (event.cm_id(), event.listener_id(), (event.event_type(), event.status()));
            // Destroying an identifier waits until its events are acknowledged, which this does.
            drop(event);
            if kind_and_status.0 != EventType::ConnectRequest {
                if let Some(pending) = pending_of(id) {
                    enqueue(&pending.events, kind_and_status);
                }
            } else if let (Some(id), Some(pending)) = (id, pending_of(listener)) {
                enqueue(&pending.requests, Self::adopt(id, self.channel.clone(), self.reading.clone()));
            }
        }
        Ok(())
    }

    /// The oldest event for this identifier, if one has come.
    pub(super) fn next_event(&self) -> Result<Option<CmEvent>> {
        self.read_channel().map(|()| lock(&self.pending.events).pop_front())
    }

    /// The oldest request to this listener, if one has come.
    pub(super) fn request(&self) -> Result<Option<Self>> {
        self.read_channel().map(|()| lock(&self.pending.requests).pop_front())
    }

    /// Repeats `look` until it finds something or `max_wait` has passed.
    pub(super) fn wait<T>(
        &self,
        max_wait: Duration,
        look: fn(&Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let started = Instant::now();
        loop {
            let (found, left) = (look(self)?, max_wait.saturating_sub(started.elapsed()));
            if found.is_some() || left.is_zero() {
                return Ok(found);
            }
            self.sleep(&*self.channel, left);
        }
    }

    /// Sleeps until the channel or `other` can be read, or for a part of `max_wait`. Returns
    /// whether `other` can. A signal or a failure only makes the sleep short.
    pub(super) fn sleep(&self, other: &impl AsRawFd, max_wait: Duration) -> bool {
        // SAFETY: both descriptors are open for as long as their owners are borrowed.
        let files =
            [other.as_raw_fd(), self.channel.as_raw_fd()].map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut watched = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
        let sleep = Timespec { tv_sec: 0, tv_nsec: max_wait.min(MAX_SLEEP).subsec_nanos().into() };
        poll(&mut watched, Some(&sleep)).is_ok() && !watched[0].revents().is_empty()
    }
}

fn enqueue<T>(queue: &Mutex<VecDeque<T>>, item: T) {
    let mut queue = lock(queue);
    if queue.len() < BACKLOG {
        queue.push_back(item);
    }
}

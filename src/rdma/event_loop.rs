//! Serves a listening port and its connections from one thread, giving each a turn in every round.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    os::fd::BorrowedFd,
    task::Waker,
};

use super::{
    connection::Next,
    error::{Error, Result},
    frames::{Frame, FrameRing},
    inbound::{Inbound, InboundEvent},
    link::{ConnectionInfo, NewLink, Port},
    protocol::{Machine, Offer},
    reactor::{NOBODY, Reactor},
    settings::{Report, Settings},
    wait::Canceller,
};
use crate::Gpu;

/// The port's token. Those of connections count up from it.
const PORT: u64 = 0;
/// How many requests to connect are answered in one round.
const MAX_REQUESTS: usize = 8;
/// How many steps it takes to read all that a sender can have in flight.
const FINAL_STEPS: usize = 4;

/// Names one of a [`Server`](super::Server)'s connections. The server never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// What has happened on a [`Server`](super::Server). Each connection's events come in order, from
/// `Connected` to `Closed`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sender has connected, and has been greeted.
    #[non_exhaustive]
    Connected {
        /// The new connection.
        connection: ConnectionId,
        /// Its addresses and its NIC.
        info: ConnectionInfo,
    },
    /// A sender wants to begin a transfer. Answer with [`receive`](super::Server::receive) or
    /// [`decline`](super::Server::decline), within its timeout.
    #[non_exhaustive]
    Offered {
        /// The sender's connection.
        connection: ConnectionId,
        /// The transfer.
        offer: Offer,
    },
    /// All of a transfer is visible to kernels, and the sender can no longer write to its range.
    #[non_exhaustive]
    Received {
        /// The sender's connection.
        connection: ConnectionId,
        /// The transfer.
        report: Report,
    },
    /// A sender wants to send frames. Answer with [`offer_ring`](super::Server::offer_ring) or
    /// [`decline`](super::Server::decline), within its timeout.
    #[non_exhaustive]
    StreamRequested {
        /// The sender's connection.
        connection: ConnectionId,
        /// The number that the sender gave its frame stream, such as a camera's.
        tag: u64,
    },
    /// A frame has been published.
    #[non_exhaustive]
    Frame {
        /// The sender's connection.
        connection: ConnectionId,
        /// The frame.
        frame: Frame,
    },
    /// A connection has ended. Its sender can write nothing more, and nothing of it is registered.
    #[non_exhaustive]
    Closed {
        /// The connection.
        connection: ConnectionId,
        /// What ended it, unless one side closed it in good order.
        error: Option<Error>,
    },
    /// A peer tried to connect, and no connection came about. The server goes on.
    #[non_exhaustive]
    HandshakeFailed {
        /// The peer's address.
        peer: SocketAddr,
        /// What went wrong.
        error: Error,
    },
}

pub(super) struct Entry {
    pub inbound: Inbound,
    pub waker: Waker,
}

pub(super) struct EventLoop {
    connections: HashMap<u64, Entry>,
    /// The connections that have not been greeted, oldest first.
    ungreeted: BTreeSet<u64>,
    /// The connections that have ended, until their `Closed` has been taken.
    ended: HashMap<u64, ConnectionInfo>,
    last_token: u64,
    events: VecDeque<Event>,
    port: Option<Box<dyn Port>>,
    /// Why there is no port, until that has been reported.
    port_failure: Option<Error>,
    reactor: Reactor,
    pub gpu: Gpu,
    pub settings: Settings,
}

impl EventLoop {
    pub fn new(port: Box<dyn Port>, gpu: &Gpu, settings: &Settings) -> Result<Self> {
        let reactor = Reactor::new()?;
        reactor.watch(PORT, [port.descriptor()])?;
        reactor.watch(NOBODY, settings.canceller.iter().map(Canceller::descriptor))?;
        Ok(Self {
            connections: HashMap::new(),
            ungreeted: BTreeSet::new(),
            ended: HashMap::new(),
            last_token: PORT,
            events: VecDeque::new(),
            port: Some(port),
            port_failure: None,
            reactor,
            gpu: gpu.clone(),
            settings: settings.clone(),
        })
    }

    /// Returns the descriptor that can be read while `poll` has something to do.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.reactor.descriptor()
    }

    /// Returns the oldest event, after one round of work if there is none.
    pub fn poll(&mut self) -> Result<Option<Event>> {
        if self.events.is_empty() {
            Canceller::check(self.settings.canceller.as_ref())?;
            for token in self.reactor.take_due() {
                if token == PORT {
                    self.answer_requests()
                } else {
                    self.step(token)
                }
            }
        }
        let event = self.events.pop_front();
        match &event {
            Some(Event::Closed { connection, .. }) => drop(self.ended.remove(&connection.0)),
            None if self.port.is_none() && self.connections.is_empty() => {
                return Err(self.port_failure.take().unwrap_or(Error::Ended));
            }
            _ => {}
        }
        if !self.events.is_empty() || self.port.is_none() && self.connections.is_empty() {
            self.reactor.wake(NOBODY);
        }
        Ok(event)
    }

    fn answer_requests(&mut self) {
        let limit = self.settings.max_connections;
        for _ in 0..MAX_REQUESTS {
            let Some(port) = &mut self.port else { return };
            // A peer that says nothing must not keep out those that come after it.
            let is_full = self.connections.len() >= limit && self.ungreeted.is_empty();
            match port.next(is_full.then_some(Error::TooManyConnections { limit })) {
                Ok(None) => return,
                Ok(Some((_, Ok(link)))) => self.add(link),
                Ok(Some((peer, Err(error)))) => self
                    .events
                    .push_back(Event::HandshakeFailed { peer, error }),
                Err(error) => {
                    self.reactor.forget(PORT, [port.descriptor()]);
                    self.port = None;
                    self.port_failure = Some(error);
                }
            }
        }
        self.reactor.wake(PORT);
    }

    fn add(&mut self, link: NewLink) {
        let limit = self.settings.max_connections;
        if self.connections.len() >= limit
            && let Some(&oldest) = self.ungreeted.first()
        {
            self.stop(oldest, Some(Error::TooManyConnections { limit }));
        }
        self.last_token += 1;
        let token = self.last_token;
        let inbound = Inbound::new(link, &self.gpu, &self.settings);
        let watched = self.reactor.watch(token, inbound.connection.descriptors());
        let waker = self.reactor.waker(token);
        self.connections.insert(token, Entry { inbound, waker });
        self.ungreeted.insert(token);
        match watched {
            Ok(()) => self.step(token),
            Err(error) => self.stop(token, Some(error)),
        }
    }

    fn step(&mut self, token: u64) {
        let Some(Entry { inbound, waker }) = self.connections.get_mut(&token) else {
            return;
        };
        let connection = ConnectionId(token);
        let mut events = Vec::new();
        let next = inbound.step(waker, &mut events);
        for event in events {
            self.events.push_back(match event {
                InboundEvent::Greeted => {
                    self.ungreeted.remove(&token);
                    Event::Connected {
                        connection,
                        info: inbound.connection.info.clone(),
                    }
                }
                InboundEvent::Offered(offer) => Event::Offered { connection, offer },
                InboundEvent::StreamRequested { tag } => Event::StreamRequested { connection, tag },
                InboundEvent::Arrived(_) => match inbound.confirm(|| Ok(())) {
                    Some(report) => Event::Received { connection, report },
                    None => continue,
                },
                InboundEvent::Frame(frame) => Event::Frame { connection, frame },
            });
        }
        match next {
            Next::Again => self.reactor.wake(token),
            Next::Sleep(deadline) => self.reactor.set_deadline(token, deadline),
            Next::Stopped => self.stop(token, None),
        }
    }

    /// Ends a connection at once. It reports `error`, unless the connection has failed before.
    fn stop(&mut self, token: u64, error: Option<Error>) {
        let Some(mut inbound) = self.detach(ConnectionId(token)) else {
            return;
        };
        inbound.stop();
        self.ungreeted.remove(&token);
        let error = inbound.failure.take().or(error);
        let info = inbound.connection.info.clone();
        let event = if inbound.connection.machine.session().is_greeted {
            self.ended.insert(token, info);
            Event::Closed {
                connection: ConnectionId(token),
                error: error.filter(|error| !matches!(error, Error::Closed)),
            }
        } else {
            Event::HandshakeFailed {
                peer: info.peer,
                error: error.unwrap_or(Error::Closed),
            }
        };
        self.events.push_back(event);
        self.reactor.wake(NOBODY);
    }

    /// Takes a connection out of the loop.
    pub fn detach(&mut self, ConnectionId(token): ConnectionId) -> Option<Inbound> {
        let Entry { inbound, .. } = self.connections.remove(&token)?;
        self.reactor.forget(token, inbound.connection.descriptors());
        Some(inbound)
    }

    pub fn info(&self, ConnectionId(token): ConnectionId) -> Result<&ConnectionInfo> {
        let live = self
            .connections
            .get(&token)
            .filter(|_| !self.ungreeted.contains(&token));
        let info = live
            .map(|entry| &entry.inbound.connection.info)
            .or(self.ended.get(&token));
        info.ok_or_else(|| {
            Error::invalid(
                "connection",
                format!("there is no number {token}, or its `Closed` has been taken"),
            )
        })
    }

    /// Runs a command on a connection, and gives that a turn. If the connection is ending, it does
    /// nothing: the caller cannot know that before it has taken the `Closed`.
    pub fn command(
        &mut self,
        connection: ConnectionId,
        run: impl FnOnce(&mut Entry) -> Result<()>,
    ) -> Result<()> {
        self.info(connection)?;
        if let Some(entry) = self.connections.get_mut(&connection.0)
            && entry.inbound.connection.is_open()
        {
            run(entry)?;
            self.reactor.wake(connection.0);
        }
        Ok(())
    }

    /// Takes what the sender has sent so far, and then begins to close its connection.
    pub fn close(&mut self, connection: ConnectionId) -> Result<()> {
        self.info(connection)?;
        (0..FINAL_STEPS).for_each(|_| self.step(connection.0));
        self.command(connection, |entry| {
            entry.inbound.close();
            Ok(())
        })
    }

    /// Stops the connection that fills `ring`, if it is only waiting for its last message to
    /// arrive.
    pub fn reclaim(&mut self, ring: &FrameRing) {
        let is_leaving = |inbound: &Inbound| inbound.fills(ring) && !inbound.connection.is_open();
        if let Some((&token, _)) = self
            .connections
            .iter()
            .find(|(_, entry)| is_leaving(&entry.inbound))
        {
            self.stop(token, None);
        }
    }
}

impl Drop for EventLoop {
    /// Every peer is told first, so that the waits for them overlap.
    fn drop(&mut self) {
        self.connections
            .values_mut()
            .for_each(|entry| entry.inbound.close());
    }
}

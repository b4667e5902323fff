//! Serves a listening port and its connections from one thread, giving each a turn in every round.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    os::fd::BorrowedFd,
    time::Instant,
};

use super::{
    channel::{LINGER, Next},
    connection::{Connection, ConnectionEvent},
    event::{ConnectionId, Event},
    inbound::InboundEvent,
    ration::Ration,
};
use crate::{
    Gpu,
    rdma::{
        counters::Meter,
        error::{Error, Result},
        memory::FrameRing,
        poll::{Canceller, Interest, NOBODY, Reactor},
        settings::Settings,
        transport::{ConnectionInfo, NewLink, Port},
    },
};

/// The port's token. Those of connections count up from it.
const PORT: u64 = 0;
/// How many handshakes may end in one round.
const MAX_REQUESTS: usize = 8;
/// How many steps it takes to read all that a sender can have in flight.
const FINAL_STEPS: usize = 4;

pub(crate) struct EventLoop {
    connections: HashMap<u64, Connection>,
    /// The connections that have ended, until their `Closed` has been taken.
    ended: HashMap<u64, (ConnectionInfo, Meter)>,
    last_token: u64,
    events: VecDeque<Event>,
    ration: Ration,
    port: Option<Box<dyn Port>>,
    /// Why there is no port, until that has been reported.
    port_failure: Option<Error>,
    reactor: Reactor,
    gpu: Option<Gpu>,
    pub(super) address: SocketAddr,
    pub(super) meter: Meter,
    pub(super) settings: Settings,
}

impl EventLoop {
    pub(in crate::rdma) fn new(
        port: Box<dyn Port>,
        address: SocketAddr,
        gpu: Option<&Gpu>,
        settings: &Settings,
    ) -> Result<Self> {
        let mut reactor = Reactor::new()?;
        reactor.watch(PORT, &[Interest::readable(port.descriptor())])?;
        if let Some(canceller) = &settings.canceller {
            reactor.wake_on(canceller.descriptor())?;
        }
        Ok(Self {
            connections: HashMap::new(),
            ended: HashMap::new(),
            last_token: PORT,
            events: VecDeque::new(),
            ration: Ration::default(),
            port: Some(port),
            port_failure: None,
            reactor,
            gpu: gpu.cloned(),
            address,
            meter: Meter::default(),
            settings: settings.clone(),
        })
    }

    /// Returns the descriptor that can be read while `poll` has something to do.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.reactor.descriptor()
    }

    /// Returns the oldest event, after one round of work if there is none.
    pub(super) fn poll(&mut self) -> Result<Option<Event>> {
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
        for _ in 0..MAX_REQUESTS {
            let Some(port) = &mut self.port else { return };
            match port.next(self.connections.len()) {
                Ok(None) => return,
                Ok(Some((_, Ok(link)))) => self.add(link),
                Ok(Some((peer, Err(error)))) => self.report_failed_handshake(peer, error),
                Err(error) => {
                    self.reactor
                        .forget(PORT, &[Interest::readable(port.descriptor())]);
                    self.port = None;
                    self.port_failure = Some(error);
                }
            }
        }
        self.reactor.wake(PORT);
    }

    fn report_failed_handshake(&mut self, peer: SocketAddr, error: Error) {
        self.meter.count(|counters| counters.failures += 1);
        if self.ration.allows(&error, Instant::now()) {
            self.events
                .push_back(Event::HandshakeFailed { peer, error });
        }
    }

    fn add(&mut self, link: NewLink) {
        self.last_token += 1;
        let mut connection =
            Connection::new(link, self.gpu.as_ref(), &self.settings, self.meter.child());
        connection
            .channel
            .set_waker(self.reactor.waker(self.last_token));
        self.connections.insert(self.last_token, connection);
        self.step(self.last_token);
    }

    fn step(&mut self, token: u64) {
        let Some(served) = self.connections.get_mut(&token) else {
            return;
        };
        let connection = ConnectionId(token);
        let next = if served.advance() {
            Next::Again
        } else {
            served.rest()
        };
        while let Some(event) = served.events.pop_front() {
            self.events.extend(match event {
                ConnectionEvent::Greeted => Some(Event::Connected {
                    connection,
                    info: served.channel.info.clone(),
                }),
                ConnectionEvent::Inbound(InboundEvent::Offered(offer)) => {
                    Some(Event::Offered { connection, offer })
                }
                ConnectionEvent::Inbound(InboundEvent::StreamRequested { tag }) => {
                    Some(Event::StreamRequested { connection, tag })
                }
                ConnectionEvent::Inbound(InboundEvent::Arrived(_)) => served
                    .confirm(|| Ok(()))
                    .map(|report| Event::Received { connection, report }),
                ConnectionEvent::Inbound(InboundEvent::Frame(frame)) => {
                    Some(Event::Frame { connection, frame })
                }
                ConnectionEvent::Outbound(_) => None,
            });
        }
        match next {
            Next::Again => self.reactor.wake(token),
            Next::Sleep(deadline) => match self.reactor.watch(token, &served.channel.interests()) {
                Ok(()) => self.reactor.set_deadline(token, deadline),
                Err(error) => self.stop(token, Some(error)),
            },
            Next::Stopped => self.stop(token, None),
        }
    }

    /// Ends a connection at once. It reports `error`, unless the connection has failed before.
    fn stop(&mut self, token: u64, error: Option<Error>) {
        let Some(mut stopped) = self.detach(ConnectionId(token)) else {
            return;
        };
        stopped.stop();
        let error = stopped.failure.take().or(error);
        let channel = &stopped.channel;
        if channel.machine.is_greeted() {
            self.ended
                .insert(token, (channel.info.clone(), channel.meter.clone()));
            self.events.push_back(Event::Closed {
                connection: ConnectionId(token),
                error: error.filter(|error| !matches!(error, Error::Closed)),
            });
        } else {
            self.report_failed_handshake(channel.info.peer, error.unwrap_or(Error::Closed));
        }
        self.reactor.wake(NOBODY);
    }

    /// Takes a connection out of the loop.
    pub(super) fn detach(&mut self, ConnectionId(token): ConnectionId) -> Option<Connection> {
        let detached = self.connections.remove(&token)?;
        self.reactor.forget(token, &detached.channel.interests());
        Some(detached)
    }

    /// Finds a connection that the caller knows of.
    pub(super) fn find(
        &self,
        ConnectionId(token): ConnectionId,
    ) -> Result<(&ConnectionInfo, &Meter)> {
        let live = self
            .connections
            .get(&token)
            .map(|live| &live.channel)
            .filter(|channel| channel.machine.is_greeted());
        let ended = self.ended.get(&token).map(|(info, meter)| (info, meter));
        live.map(|channel| (&channel.info, &channel.meter))
            .or(ended)
            .ok_or_else(|| {
                Error::invalid(
                    "connection",
                    format!("there is no number {token}, or its `Closed` has been taken"),
                )
            })
    }

    /// Runs a command on a connection, and gives that a turn. If the connection is ending, it does
    /// nothing: the caller cannot know that before it has taken the `Closed`.
    pub(super) fn command(
        &mut self,
        connection: ConnectionId,
        run: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.find(connection)?;
        if let Some(served) = self.connections.get_mut(&connection.0)
            && served.channel.is_open()
        {
            run(served)?;
            self.reactor.wake(connection.0);
        }
        Ok(())
    }

    /// Takes what the sender has sent so far, and then begins to close its connection.
    pub(super) fn close(&mut self, connection: ConnectionId) -> Result<()> {
        self.find(connection)?;
        (0..FINAL_STEPS).for_each(|_| self.step(connection.0));
        self.command(connection, |served| {
            served.close(LINGER);
            Ok(())
        })
    }

    /// Stops the connection that fills `ring`, if it is only waiting for its last message to
    /// arrive.
    pub(super) fn reclaim(&mut self, ring: &FrameRing) {
        let is_leaving =
            |served: &Connection| served.inbound.fills(ring) && !served.channel.is_open();
        if let Some((&token, _)) = self
            .connections
            .iter()
            .find(|(_, served)| is_leaving(served))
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
            .for_each(|served| served.close(LINGER));
    }
}

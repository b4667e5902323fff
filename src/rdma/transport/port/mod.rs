//! The listening end's steps, from a request to a link. They never block, and many run at once.
//!
//! A socket is a *stranger* until its peer has proved the key. It then either becomes the control
//! socket of a *guest*, which is a connection that is being set up, or joins a guest as one of its
//! data sockets.

mod entrance;
mod guest;
mod stranger;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use self::{entrance::Entrance, guest::Guest, stranger::Stranger};
use super::{
    link::{NewLink, Port},
    rdma::{Rdma, RdmaRequest},
    socket::SealedSocket,
};
use crate::rdma::{
    error::{Error, Result},
    key::Key,
    poll::{NOBODY, Reactor, has_passed},
    protocol::wire::Setup,
    settings::{Settings, Transport},
};

/// How many strangers there may be. Each holds one descriptor, and a few KiB of our memory.
const MAX_STRANGERS: usize = 128;
/// A stranger has at least this long to prove the key before a newer one may take its place.
const GRACE: Duration = Duration::from_millis(250);
/// How many requests one entrance may bring in one round.
const MAX_REQUESTS: usize = 16;

/// The reactor's tokens are first the indices of the entrances, and then one for each socket.
pub(crate) struct ListeningPort {
    entrances: Vec<Entrance>,
    /// Oldest first.
    strangers: BTreeMap<u64, Stranger>,
    guests: BTreeMap<u64, Guest>,
    next_token: u64,
    outcomes: VecDeque<(SocketAddr, Result<NewLink>)>,
    reactor: Reactor,
    /// A peer must prove any one of these.
    keys: Vec<Key>,
    settings: Settings,
}

impl ListeningPort {
    /// Listens on each of a host's addresses that this machine has, all with one port.
    pub fn bind(
        addresses: &[SocketAddr],
        keys: Vec<Key>,
        rdma: &dyn Rdma,
        settings: &Settings,
    ) -> Result<Self> {
        let mut entrances: Vec<Entrance> = Vec::new();
        let mut failure = None;
        for mut address in addresses.iter().copied() {
            address.set_port(
                entrances
                    .first()
                    .map_or(address, |first| first.address)
                    .port(),
            );
            match Entrance::bind(address, rdma, settings) {
                Ok(entrance) => entrances.push(entrance),
                // Senders could reach the other program in place of this one.
                Err(Error::Listen { cause, .. }) if cause.kind() == io::ErrorKind::AddrInUse => {
                    return Err(Error::Listen { address, cause });
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure.filter(|_| entrances.is_empty()) {
            return Err(error);
        }
        let mut reactor = Reactor::new()?;
        for (token, entrance) in (0..).zip(&entrances) {
            reactor.watch(token, &entrance.interests(true))?;
        }
        Ok(Self {
            next_token: entrances.len() as u64,
            entrances,
            strangers: BTreeMap::new(),
            guests: BTreeMap::new(),
            outcomes: VecDeque::new(),
            reactor,
            keys,
            settings: settings.clone(),
        })
    }

    /// Returns the first address that it listens on, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.entrances[0].address
    }

    fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.settings.handshake_timeout())
    }

    fn late(&self, awaited: &'static str) -> Error {
        Error::TimedOut {
            awaited,
            waited: self.settings.handshake_timeout(),
        }
    }

    /// Takes an entrance's requests. While there is no room, they wait in the kernel.
    fn serve_entrance(&mut self, index: usize, open: usize) -> Result<()> {
        self.take_rdma_requests(index)?;
        let mut has_room = true;
        for _ in 0..MAX_REQUESTS {
            if self.strangers.len() >= MAX_STRANGERS {
                has_room = self.entrances[index].has_request() && self.evict_stranger();
                if !has_room {
                    break;
                }
            }
            match self.entrances[index].accept() {
                Ok(Some((stream, peer))) => {
                    match Stranger::new(stream, peer, index, self.deadline()) {
                        Ok(stranger) => self.admit(stranger, open),
                        Err(error) => self.outcomes.push_back((peer, Err(error))),
                    }
                }
                Ok(None) => break,
                // The process has no descriptor or no memory left, or that one request has failed.
                Err(_) if self.evict_stranger() => {}
                Err(_) => {
                    has_room = false;
                    break;
                }
            }
        }
        let token = index as u64;
        self.reactor
            .set_deadline(token, (!has_room).then(|| Instant::now() + GRACE / 10));
        self.reactor
            .watch(token, &self.entrances[index].interests(has_room))
    }

    /// Ends the handshake of a stranger that has had its time, and says whether there was one. One
    /// that has not even sent a greeting goes first.
    fn evict_stranger(&mut self) -> bool {
        let overdue = self
            .strangers
            .iter()
            .filter(|(_, stranger)| stranger.arrived.elapsed() >= GRACE);
        let Some((&token, _)) = overdue.min_by_key(|(_, stranger)| stranger.has_greeted()) else {
            return false;
        };
        if let Some(stranger) = self.remove_stranger(token) {
            let late = Error::TimedOut {
                awaited: "the peer to prove the key while others were waiting",
                waited: stranger.arrived.elapsed(),
            };
            self.outcomes.push_back((stranger.socket.peer, Err(late)));
        }
        true
    }

    fn admit(&mut self, stranger: Stranger, open: usize) {
        let token = self.next_token;
        self.next_token += 1;
        self.reactor.set_deadline(token, stranger.deadline);
        self.strangers.insert(token, stranger);
        self.serve_stranger(token, open);
    }

    fn remove_stranger(&mut self, token: u64) -> Option<Stranger> {
        let stranger = self.strangers.remove(&token)?;
        self.reactor.forget(token, &[stranger.socket.interest()]);
        Some(stranger)
    }

    fn serve_stranger(&mut self, token: u64, open: usize) {
        let Some(stranger) = self.strangers.get_mut(&token) else {
            return;
        };
        let request = match stranger.advance(&self.keys) {
            Ok(Some(request)) => Ok(request),
            Ok(None) if has_passed(stranger.deadline) => {
                Err(self.late("the peer to prove the key"))
            }
            Ok(None) => match self.reactor.watch(token, &[stranger.socket.interest()]) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
            Err(Error::Disconnected) => Err(Error::protocol("it left without proving the key")),
            Err(error) => Err(error),
        };
        let Some(stranger) = self.remove_stranger(token) else {
            return;
        };
        let peer = stranger.socket.peer;
        let entrance = stranger.entrance;
        let welcomed = request.and_then(|request| {
            self.welcome(token, stranger.into_sealed()?, request, entrance, open)
        });
        if let Err(error) = welcomed {
            self.outcomes.push_back((peer, Err(error)));
        }
    }

    /// Answers the first packet of a peer that has proved the key.
    fn welcome(
        &mut self,
        token: u64,
        mut sealed: SealedSocket,
        request: Setup,
        entrance: usize,
        open: usize,
    ) -> Result<()> {
        let limit = self.settings.max_connections;
        match request {
            Setup::Terms(_) if open + self.guests.len() + self.links_waiting() >= limit => {
                sealed.send(Setup::Full {
                    limit: limit as u64,
                })?;
                Err(Error::TooManyConnections { limit })
            }
            Setup::Terms(terms) => {
                let guest = Guest::new(sealed, &terms, &self.entrances[entrance], &self.settings)?;
                self.reactor.set_deadline(token, guest.deadline);
                self.guests.insert(token, guest);
                self.serve_guest(token);
                Ok(())
            }
            Setup::Join(shown) => {
                let (&token, guest) = self
                    .guests
                    .iter_mut()
                    .find(|(_, guest)| guest.is_named_by(&shown))
                    .ok_or_else(|| {
                        Error::protocol("a socket joins no connection that is being set up")
                    })?;
                guest.join(sealed)?;
                self.serve_guest(token);
                Ok(())
            }
            _ => Err(Error::protocol(
                "it sent another packet in place of its terms",
            )),
        }
    }

    fn links_waiting(&self) -> usize {
        self.outcomes
            .iter()
            .filter(|(_, outcome)| outcome.is_ok())
            .count()
    }

    fn serve_guest(&mut self, token: u64) {
        let Some(guest) = self.guests.get_mut(&token) else {
            return;
        };
        let ready = match guest.advance() {
            Ok(true) => Ok(()),
            Ok(false) if has_passed(guest.deadline) => {
                Err(self.late("the peer to set its transport up"))
            }
            Ok(false) => match self.reactor.watch(token, &[guest.interest()]) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        if let Some(guest) = self.guests.remove(&token) {
            self.reactor.forget(token, &[guest.interest()]);
            self.outcomes
                .push_back((guest.peer(), ready.and_then(|()| guest.into_link())));
        }
    }

    /// If the NIC has gone, TCP serves alone, unless this side insists on verbs.
    fn take_rdma_requests(&mut self, index: usize) -> Result<()> {
        for _ in 0..MAX_REQUESTS {
            match self.entrances[index].next_rdma_request() {
                Ok(Some(request)) => self.answer_rdma_request(request),
                Ok(None) => break,
                Err(error) if self.settings.transport() == Some(Transport::Verbs) => {
                    return Err(error);
                }
                Err(error) => {
                    let entrance = &mut self.entrances[index];
                    self.reactor.forget(index as u64, &entrance.interests(true));
                    entrance.lose_rdma(&error);
                }
            }
        }
        Ok(())
    }

    fn answer_rdma_request(&mut self, request: Box<dyn RdmaRequest>) {
        match self
            .guests
            .values_mut()
            .find(|guest| guest.expects(&*request))
        {
            Some(guest) => guest.accept(request, &self.settings),
            None => {
                let reason = "it asks for a queue pair without having proved the key, as versions before 4 do and must upgrade";
                self.outcomes
                    .push_back((request.peer(), Err(Error::protocol(reason))));
                request.reject();
            }
        }
    }
}

impl Port for ListeningPort {
    fn next(&mut self, open: usize) -> Result<Option<(SocketAddr, Result<NewLink>)>> {
        if self.outcomes.is_empty() {
            let due = self.reactor.take_due();
            // Those who are here have their turn before newcomers can take their places.
            for &token in due.iter().rev() {
                if token < self.entrances.len() as u64 {
                    self.serve_entrance(token as usize, open)?;
                } else if self.guests.contains_key(&token) {
                    self.serve_guest(token);
                } else {
                    self.serve_stranger(token, open);
                }
            }
            // A caller that polls for edges would not hear of the requests that are left.
            if !due.is_empty() {
                self.reactor.wake(NOBODY);
            }
        }
        Ok(self.outcomes.pop_front())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.reactor.descriptor()
    }
}

//! The dialling end's steps, from an address to a link.

use std::{
    io,
    net::SocketAddr,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use super::{
    link::NewLink,
    rdma::{Invitation, Rdma, RdmaLink, shows},
    socket::{self, SealedSocket, Socket},
    tcp::{self, SocketQuota},
};
use crate::rdma::{
    counters::Meter,
    error::{Error, Result},
    key::Key,
    poll::{self, Interest, Sleeper, earlier, has_passed},
    protocol::{
        Agreement,
        noise::Handshake,
        wire::{Setup, Terms},
    },
    settings::{Settings, Transport},
};

/// The pause before another try doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(500)];

/// A connection on which both ends have proved the key and stated their terms.
struct Negotiated {
    control: SealedSocket,
    agreement: Agreement,
    invitation: Invitation,
    theirs: Terms,
    quota: SocketQuota,
}

pub(crate) struct Dialler<'a> {
    pub settings: &'a Settings,
    pub key: &'a Key,
    pub rdma: &'a dyn Rdma,
    pub sleeper: &'a Sleeper,
    pub meter: &'a Meter,
}

fn absent(address: SocketAddr, reason: impl ToString) -> Error {
    Error::Connect {
        address,
        reason: reason.to_string(),
        remedy: "start the receiver, check its address and any firewall, and upgrade it if it speaks a protocol version before 4",
    }
}

fn silent(address: SocketAddr, timeout: Duration) -> Error {
    absent(address, format!("no answer came in {timeout:.1?}"))
}

fn writable(socket: &socket2::Socket) -> Interest<'_> {
    Interest::new(socket.as_fd(), false, true)
}

impl Dialler<'_> {
    /// Connects to the first of a host's addresses that answers. There must be at least one.
    pub fn dial(&self, addresses: &[SocketAddr]) -> Result<NewLink> {
        let deadline = Instant::now().checked_add(self.settings.handshake_timeout());
        let mut pause = PAUSES[0];
        loop {
            let mut failure = Error::Ended;
            // The first address is the resolver's choice, so its failure is the one to tell.
            for (index, &address) in addresses.iter().enumerate() {
                match self.negotiate(address) {
                    Ok(negotiated) => return self.finish(negotiated),
                    Err(error @ Error::Connect { .. }) if index == 0 => failure = error,
                    Err(Error::Connect { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            if !self.settings.wait_for_listener || has_passed(deadline) {
                return Err(failure);
            }
            self.sleeper
                .sleep(&[], earlier(Some(Instant::now() + pause), deadline));
            pause = (2 * pause).min(PAUSES[1]);
            self.meter.count(|counters| counters.retries += 1);
        }
    }

    /// Waits until `attempt` gives something, and sleeps on what `interest` names in between.
    fn wait<S, T>(
        &self,
        address: SocketAddr,
        subject: &mut S,
        interest: fn(&S) -> Interest,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
    ) -> Result<T> {
        let timeout = self.settings.handshake_timeout();
        let deadline = Instant::now().checked_add(timeout);
        loop {
            self.sleeper.check_cancelled()?;
            match attempt(subject) {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) if has_passed(deadline) => return Err(silent(address, timeout)),
                Ok(None) => self.sleeper.sleep(&[interest(subject)], deadline),
                Err(Error::Disconnected) => {
                    return Err(absent(
                        address,
                        "the connection was cut during the handshake",
                    ));
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn receive(&self, sealed: &mut SealedSocket) -> Result<Setup> {
        self.wait(
            sealed.socket.peer,
            sealed,
            |sealed| sealed.socket.interest(),
            SealedSocket::receive,
        )
    }

    fn begin_connecting(&self, address: SocketAddr) -> Result<socket2::Socket> {
        let socket = socket::create(address, self.settings).map_err(|cause| Error::Connect {
            address,
            reason: cause.to_string(),
            remedy: "check `ulimit -n`, and that this machine has that version of IP",
        })?;
        if let Some(source) = self.settings.source {
            socket
                .bind(&SocketAddr::new(source, 0).into())
                .map_err(|cause| {
                    Error::invalid(
                        "source address",
                        format!("this machine cannot connect from {source}: {cause}"),
                    )
                })?;
        }
        match socket.connect(&address.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(absent(address, cause))
            }
            _ => Ok(socket),
        }
    }

    /// Waits until a socket is connected, and sends our greeting on it.
    fn greet(
        &self,
        address: SocketAddr,
        mut connecting: socket2::Socket,
    ) -> Result<(Socket, Handshake)> {
        self.wait(address, &mut connecting, writable, |socket| {
            Ok(poll::sleep([writable(socket)], Some(Instant::now())).then_some(()))
        })?;
        match connecting.take_error().unwrap_or_else(Some) {
            Some(cause) if cause.kind() != io::ErrorKind::ConnectionRefused => {
                return Err(absent(address, cause));
            }
            // A socket that dials a free port of its own machine can end up connected to itself.
            None if connecting.local_addr().ok() != Some(address.into()) => {}
            _ => return Err(absent(address, "nothing listens there")),
        }
        let mut socket = Socket::new(connecting.into(), address)?;
        let mut handshake = Handshake::new(self.key, true)?;
        socket.send(&handshake.write_greeting()?);
        Ok((socket, handshake))
    }

    /// Waits for the peer's greeting, which proves its key.
    fn seal(&self, (mut socket, mut handshake): (Socket, Handshake)) -> Result<SealedSocket> {
        self.wait(socket.peer, &mut socket, Socket::interest, |socket| {
            socket.take_greeting(|greeting| handshake.read_greeting(greeting))
        })?;
        SealedSocket::new(socket, handshake)
    }

    fn negotiate(&self, address: SocketAddr) -> Result<Negotiated> {
        let connecting = self.begin_connecting(address)?;
        if let Some(timeout) = self.settings.reach_timeout
            && !poll::sleep([writable(&connecting)], Instant::now().checked_add(timeout))
        {
            return Err(silent(address, timeout));
        }
        let mut control = self.seal(self.greet(address, connecting)?)?;
        control.socket.keep_alive(self.settings.timeout)?;
        let quota = SocketQuota::take(self.settings.sockets());
        let ours = Terms {
            transport: self.settings.transport(),
            is_plaintext: self.settings.plaintext,
            is_endpoint: self.settings.is_endpoint,
            sockets: quota.len(),
            mtu: control.socket.mtu(),
            rdma_port: 0,
            handshake_millis: self.settings.handshake_millis(),
        };
        control.send(Setup::Terms(ours))?;
        let theirs = match self.receive(&mut control)? {
            Setup::Terms(theirs) => theirs,
            Setup::Full { limit } => {
                return Err(Error::TooManyConnections {
                    limit: limit as usize,
                });
            }
            _ => {
                return Err(Error::protocol(
                    "it sent another packet in place of its terms",
                ));
            }
        };
        let agreement = Agreement::new(&ours, &theirs)?;
        let Setup::Tokens { dialler, listener } = self.receive(&mut control)? else {
            return Err(Error::protocol(
                "it sent another packet in place of its tokens",
            ));
        };
        Ok(Negotiated {
            control,
            invitation: Invitation {
                dialler,
                listener,
                mtu: agreement.mtu,
            },
            agreement,
            theirs,
            quota,
        })
    }

    fn connect_rdma(&self, negotiated: &Negotiated) -> Result<RdmaLink> {
        let mut address = negotiated.control.socket.peer;
        address.set_port(negotiated.theirs.rdma_port);
        let mut settings = self.settings.clone();
        if negotiated.agreement.may_fall_back {
            // The peer must still be waiting when TCP takes over.
            let theirs = Duration::from_millis(negotiated.theirs.handshake_millis.into());
            settings.handshake_timeout = Some(settings.handshake_timeout().min(theirs) / 4);
        }
        let (link, reply) =
            self.rdma
                .connect(address, &negotiated.invitation, &settings, self.sleeper)?;
        if !shows(&reply, &negotiated.invitation.listener) {
            return Err(self.key.mismatch());
        }
        Ok(link)
    }

    fn finish(&self, mut negotiated: Negotiated) -> Result<NewLink> {
        if negotiated.agreement.transport == Transport::Verbs {
            match self.connect_rdma(&negotiated) {
                Ok(link) => {
                    negotiated
                        .control
                        .send(Setup::Choice(Some(Transport::Verbs)))?;
                    return Ok(link.beside(negotiated.control, negotiated.agreement));
                }
                Err(error)
                    if negotiated.agreement.may_fall_back && !matches!(error, Error::Cancelled) =>
                {
                    negotiated.agreement.reason =
                        format!("RDMA has failed to connect: {}", error.cause_alone());
                    self.meter.count(|counters| counters.retries += 1);
                }
                Err(error) => return negotiated.control.send(Setup::Choice(None)).and(Err(error)),
            }
        }
        negotiated
            .control
            .send(Setup::Choice(Some(Transport::Tcp)))?;
        let data = self.join_data_sockets(&negotiated)?;
        tcp::new_link(
            negotiated.control,
            data,
            negotiated.agreement,
            negotiated.quota,
        )
    }

    /// Each step is begun on every socket before it is waited for, so the round trips overlap.
    fn join_data_sockets(&self, negotiated: &Negotiated) -> Result<Vec<SealedSocket>> {
        let address = negotiated.control.socket.peer;
        let connecting = (0..negotiated.agreement.sockets).map(|_| self.begin_connecting(address));
        let connecting = connecting.collect::<Result<Vec<_>>>()?;
        let greeted = connecting
            .into_iter()
            .map(|socket| self.greet(address, socket));
        let mut joining = Vec::new();
        for greeted in greeted.collect::<Result<Vec<_>>>()? {
            let mut sealed = self.seal(greeted)?;
            sealed.send(Setup::Join(negotiated.invitation.dialler))?;
            joining.push(sealed);
        }
        for sealed in &mut joining {
            if self.receive(sealed)? != Setup::Joined {
                return Err(Error::protocol("it sent another packet in place of JOINED"));
            }
        }
        Ok(joining)
    }
}

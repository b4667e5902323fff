//! A connection whose peer has proved the key, and whose transport is being set up.

use std::{net::SocketAddr, time::Instant};

use super::entrance::Entrance;
use crate::rdma::{
    error::{Error, Result},
    key,
    poll::Interest,
    protocol::{
        Agreement,
        wire::{Setup, Terms, Token},
    },
    settings::{Settings, Transport},
    transport::{
        link::NewLink,
        rdma::{Invitation, RdmaLink, RdmaRequest, shows},
        socket::SealedSocket,
        tcp::{self, SocketQuota},
    },
};

pub(super) struct Guest {
    pub deadline: Option<Instant>,
    control: SealedSocket,
    agreement: Agreement,
    invitation: Invitation,
    /// The transport that the peer has chosen, once it has said so.
    choice: Option<Transport>,
    queue_pair: Option<Result<RdmaLink>>,
    data: Vec<SealedSocket>,
    quota: SocketQuota,
}

impl Guest {
    /// Answers the peer's terms.
    pub fn new(
        mut control: SealedSocket,
        theirs: &Terms,
        entrance: &Entrance,
        settings: &Settings,
    ) -> Result<Self> {
        control.socket.keep_alive(settings.timeout)?;
        let quota = SocketQuota::take(settings.sockets().min(theirs.sockets.into()));
        let ours = Terms {
            transport: settings.transport(),
            is_plaintext: settings.plaintext,
            is_endpoint: settings.is_endpoint,
            sockets: quota.len(),
            mtu: control.socket.mtu(),
            rdma_port: entrance.rdma_port(),
            handshake_millis: settings.handshake_millis(),
        };
        control.send(Setup::Terms(ours))?;
        let mut agreement = Agreement::new(theirs, &ours)?;
        if let Some(failure) = entrance
            .rdma_failure
            .as_ref()
            .filter(|_| agreement.may_fall_back)
        {
            agreement.reason += &format!(": {failure}");
        }
        let [dialler, listener]: [Token; 2] = bytemuck::cast(key::random()?);
        control.send(Setup::Tokens { dialler, listener })?;
        Ok(Self {
            deadline: Instant::now().checked_add(settings.handshake_timeout()),
            control,
            invitation: Invitation {
                dialler,
                listener,
                mtu: agreement.mtu,
            },
            agreement,
            choice: None,
            queue_pair: None,
            data: Vec::new(),
            quota,
        })
    }

    pub fn peer(&self) -> SocketAddr {
        self.control.socket.peer
    }

    pub fn interest(&self) -> Interest<'_> {
        self.control.socket.interest()
    }

    pub fn is_named_by(&self, bytes: &[u8]) -> bool {
        shows(bytes, &self.invitation.dialler)
    }

    pub fn expects(&self, request: &dyn RdmaRequest) -> bool {
        self.is_named_by(request.private_data())
            && self.agreement.transport == Transport::Verbs
            && self.queue_pair.is_none()
            && self.choice.is_none()
    }

    /// If this fails, the peer finds that out and chooses what follows.
    pub fn accept(&mut self, request: Box<dyn RdmaRequest>, settings: &Settings) {
        self.queue_pair = Some(request.accept(&self.invitation, settings));
    }

    pub fn join(&mut self, mut socket: SealedSocket) -> Result<()> {
        if self.data.len() == self.agreement.sockets {
            return Err(Error::protocol("it brings more sockets than were agreed"));
        }
        socket.send(Setup::Joined)?;
        self.data.push(socket);
        Ok(())
    }

    /// Reads the peer's choice, and says whether the link is ready. Until then nothing follows the
    /// choice, so this takes nothing that is meant for the link.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            match self.choice {
                Some(Transport::Tcp) if self.data.len() < self.agreement.sockets => {}
                Some(_) => return Ok(true),
                None => {}
            }
            self.choice = match (self.control.receive()?, self.choice) {
                (None, _) => return Ok(false),
                (Some(Setup::Choice(Some(chosen))), None) if chosen == self.agreement.transport => {
                    Some(chosen)
                }
                (Some(Setup::Choice(Some(Transport::Tcp))), None)
                    if self.agreement.may_fall_back =>
                {
                    self.agreement.reason = self.rdma_failure();
                    Some(Transport::Tcp)
                }
                (Some(Setup::Choice(None)), None) => {
                    return Err(Error::NoTransport {
                        reason: self.rdma_failure(),
                    });
                }
                _ => {
                    return Err(Error::protocol(
                        "it sent another packet in place of its choice",
                    ));
                }
            };
        }
    }

    fn rdma_failure(&mut self) -> String {
        match self.queue_pair.take() {
            Some(Err(error)) => format!("RDMA has failed at the receiver: {}", error.cause_alone()),
            _ => "RDMA has failed at the sender, whose messages say why".into(),
        }
    }

    pub fn into_link(self) -> Result<NewLink> {
        if self.choice == Some(Transport::Tcp) {
            return tcp::new_link(self.control, self.data, self.agreement, self.quota);
        }
        let link = self
            .queue_pair
            .ok_or_else(|| Error::protocol("it chooses verbs, and has no queue pair"))??;
        Ok(link.beside(self.control, self.agreement))
    }
}

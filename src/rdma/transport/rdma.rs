//! What setting a connection up needs of an RDMA stack.

use std::{fmt::Debug, io, net::SocketAddr, os::fd::BorrowedFd};

use subtle::ConstantTimeEq;

use super::{
    kept_alive::KeptAlive,
    link::{ConnectionInfo, Link, NewLink, Path, Reach},
    socket::SealedSocket,
};
use crate::{
    nic::Registrar,
    rdma::{
        error::Result,
        poll::Sleeper,
        protocol::{Agreement, wire::Token},
        settings::{Settings, Transport},
    },
};

/// A protection domain.
pub(crate) trait Nic: Registrar {
    /// How the latest slot was registered.
    fn latest_path(&self) -> Option<Path>;

    /// Registers host memory, and returns its lkey, its rkey and a guard that deregisters it.
    ///
    /// # Safety
    ///
    /// The memory must be free for a NIC to change until the guard is dropped.
    #[allow(unsafe_code)]
    unsafe fn register_host(&self, address: u64, len: u64)
    -> io::Result<(u32, u32, Box<dyn Send>)>;
}

/// What two ends have agreed for their queue pairs, once each has proved the key. Each shows its
/// token in the private data of its request or its reply, and a token is good for one connection.
#[derive(Clone, Copy)]
pub(crate) struct Invitation {
    pub dialler: Token,
    pub listener: Token,
    /// The smallest MTU that either end knows for the path.
    pub mtu: Option<u32>,
}

/// Whether bytes begin with a token. Some transports pad private data with zeros.
pub(super) fn shows(bytes: &[u8], token: &Token) -> bool {
    bytes
        .get(..token.len())
        .is_some_and(|shown| shown.ct_eq(token).into())
}

pub(crate) trait Rdma: Debug + Send + Sync {
    /// Takes requests at this IP address. It may choose another port.
    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn RdmaPort>>;

    /// Connects a queue pair, and returns it with the private data of the reply.
    fn connect(
        &self,
        address: SocketAddr,
        invitation: &Invitation,
        settings: &Settings,
        sleeper: &Sleeper,
    ) -> Result<(RdmaLink, Vec<u8>)>;
}

pub(crate) trait RdmaPort: Send {
    fn port(&self) -> u16;

    /// Returns the descriptor that can be read while a request is waiting.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Returns the oldest request, if one has come. An error means that no more can come.
    fn next(&mut self) -> Result<Option<Box<dyn RdmaRequest>>>;
}

/// A request to connect, for which nothing has been allocated.
pub(crate) trait RdmaRequest {
    fn peer(&self) -> SocketAddr;

    fn private_data(&self) -> &[u8];

    fn accept(self: Box<Self>, invitation: &Invitation, settings: &Settings) -> Result<RdmaLink>;

    fn reject(self: Box<Self>);
}

/// A connected queue pair.
pub(crate) struct RdmaLink {
    pub link: Box<dyn Link>,
    pub reach: Reach,
    /// The device's name.
    pub nic: String,
}

impl RdmaLink {
    /// Joins it to the socket on which it was agreed.
    pub(super) fn beside(self, control: SealedSocket, agreement: Agreement) -> NewLink {
        let info = ConnectionInfo {
            local: control.socket.local,
            peer: control.socket.peer,
            nic: self.nic,
            transport: Transport::Verbs,
            reason: agreement.reason,
            is_encrypted: false,
            sockets: 0,
        };
        let link = KeptAlive::new(self.link, control, agreement.has_mail);
        NewLink {
            link: Box::new(link),
            reach: self.reach,
            info,
        }
    }
}

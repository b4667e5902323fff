//! What a server tells its caller.

use std::net::SocketAddr;

use super::channel::Report;
use crate::rdma::{error::Error, memory::Frame, protocol::Offer, transport::ConnectionInfo};

/// Names one of a [`Server`](super::Server)'s connections. The server never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// What has happened on a [`Server`](super::Server). Each connection's events come in order, from
/// `Connected` to `Closed`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sender has connected, and has proved the key.
    #[non_exhaustive]
    Connected {
        /// The new connection.
        connection: ConnectionId,
        /// Its addresses and its transport.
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
    /// A peer tried to connect, and no connection came about. The server goes on. So that strangers
    /// cannot flood a log, each kind of error is reported at most ten times a minute. The
    /// [counters](crate::rdma::Counters) have them all.
    #[non_exhaustive]
    HandshakeFailed {
        /// The peer's address.
        peer: SocketAddr,
        /// What went wrong.
        error: Error,
    },
}

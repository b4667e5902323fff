//! Transports, which only move bytes and messages.
//!
//! Every connection begins on a TCP socket, where both ends prove the key and agree on a transport.
//! `dial` and `port` do that for the two ends, and give a [`Link`] of the chosen transport.

mod kept_alive;
mod link;
mod payload;
mod rdma;
mod socket;

pub(super) mod tcp;
pub(super) mod verbs;

mod dial;
mod port;

pub use self::link::{ConnectionInfo, Path};
#[cfg(test)]
pub(super) use self::rdma::{Invitation, RdmaLink, RdmaPort, RdmaRequest};
pub(super) use self::{
    dial::Dialler,
    link::{Link, LinkEvent, NewLink, Port, Reach},
    port::ListeningPort,
    rdma::{Nic, Rdma},
};

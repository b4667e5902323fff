//! Sends device buffers of any size between machines, over RDMA or TCP.
//!
//! An [`Endpoint`] exposes arrays by name, and its peers read and write any rows of them.
//!
//! For one range at a time, a [`Receiver`] grants parts of its buffer, and a [`Sender`] writes into
//! them. One connection carries any number of transfers, one after another. It uses RDMA where both
//! ends can, and then each side slides a few registered slots within its own budget. Otherwise it
//! uses TCP.
//!
//! ```no_run
//! use std::time::Duration;
//! use gdr_window::{GIB, Gpu, rdma::Options};
//!
//! let gpu = Gpu::builder().open()?;
//! let buffer = gpu.alloc(8 * GIB)?;
//! let address = "192.0.2.1:7471".parse()?;
//!
//! // On the machine that has this address:
//! let mut receiver = Options::new().listen(&gpu, address)?.accept(Duration::from_secs(60))?;
//! receiver.receive(&buffer, ..)?; // kernels see the bytes once it returns
//!
//! // On the other:
//! let report = Options::new().connect(&gpu, address)?.send(&buffer, ..)?;
//! println!("{} bytes by {}", report.len, report.transport);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Server`] takes many senders on one thread. Besides transfers it takes frame streams,
//! which each [`FrameSender`] writes into a [`FrameRing`] of its own.
//!
//! For a queue pair of your own, use [`Verbs`] with [`Buffer::register`](crate::Buffer::register),
//! or a [`Ring`].
//!
//! # Failures
//!
//! A transfer that fails once it has begun gives [`Error::Transfer`], with the count of bytes known
//! to be delivered, and ends the connection. By then the transport has been stopped, and after it
//! every slot deregistered. An error from before that point, such as a range out of bounds,
//! leaves the connection as it was.
//!
//! # Security
//!
//! Both ends prove that they hold the same [`Key`] before anything else happens. TCP traffic is
//! encrypted and tamper-proof. **RDMA traffic is neither.**

// From the bottom layer up.
mod error;

mod address;
mod counters;
mod key;
pub mod limits;
mod poll;

mod settings;

mod protocol;

mod transport;

mod memory;

mod connections;

mod endpoint;

// What only our NIXL plug-in needs. It may change in any release.
#[doc(hidden)]
pub mod agent;

#[cfg(test)]
mod tests;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use self::protocol::model::fuzz;
pub use self::{
    address::Address,
    connections::{
        ConnectionId, Event, FrameSender, Incoming, Listener, Options, Outgoing, Receiver, Report,
        Sender, Server,
    },
    counters::Counters,
    endpoint::{Endpoint, Exposure, Notification, Peer, Plan, Request, Row},
    error::{Error, Result},
    key::Key,
    memory::{Array, Frame, FrameRing, FrameRingBuilder, HostArray, Ring},
    poll::Canceller,
    protocol::{Offer, wire::Listing},
    settings::{Mode, Transport},
    transport::{
        ConnectionInfo, Path,
        verbs::{Access, Verbs},
    },
};

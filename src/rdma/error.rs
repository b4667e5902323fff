//! What can go wrong on a connection.

use std::{io, net::SocketAddr, time::Duration};

/// The result of an RDMA call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message gives the figures, the cause and a remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no RDMA device, lacks the libraries, or has lost the device that was in use.
    #[error(
        "no RDMA device can be used ({cause}); install rdma-core (libibverbs, librdmacm and a provider), load rdma_ucm, check `rdma link`, and give a container /dev/infiniband"
    )]
    #[non_exhaustive]
    NoDevice {
        /// What librdmacm said.
        cause: io::Error,
    },

    /// The address cannot be listened on.
    #[error(
        "cannot listen on {address}: {cause}; give a free port and an address of one of this machine's RDMA devices (see `rdma link`)"
    )]
    #[non_exhaustive]
    Listen {
        /// The address that was given.
        address: SocketAddr,
        /// What librdmacm said.
        cause: io::Error,
    },

    /// No connection came about.
    #[error("cannot connect to {address}: {reason}; {remedy}")]
    #[non_exhaustive]
    Connect {
        /// The address that was given.
        address: SocketAddr,
        /// The step that failed.
        reason: String,
        /// What to try.
        remedy: &'static str,
    },

    /// The peer did nothing for too long.
    #[error("waited {waited:.1?} for {awaited}; check the peer, or allow more time")]
    #[non_exhaustive]
    TimedOut {
        /// What did not come.
        awaited: &'static str,
        /// For how long.
        waited: Duration,
    },

    /// The peer closed the connection in good order.
    #[error("the peer has closed the connection; see its messages, and connect anew")]
    Closed,

    /// The connection was lost without a message from the peer.
    #[error(
        "the peer has gone: its process ended or the link was lost; restart it, and connect anew"
    )]
    Disconnected,

    /// The peer said that it has given up.
    #[error("the peer gave up: {reason}; see its messages")]
    #[non_exhaustive]
    PeerFailed {
        /// The kind of failure that it named.
        reason: &'static str,
    },

    /// The peer speaks another version of the wire protocol.
    #[error(
        "the peer speaks protocol version {theirs}, and this side {ours}; upgrade the older side, so that both run the same release"
    )]
    #[non_exhaustive]
    Version {
        /// This side's version.
        ours: u16,
        /// The peer's.
        theirs: u16,
    },

    /// The two sides named ranges of different lengths.
    #[error(
        "the sender offers {offered} bytes, but the receiver expects {expected}; give both one size"
    )]
    #[non_exhaustive]
    SizeMismatch {
        /// The length of the sender's range.
        offered: u64,
        /// The length of the receiver's.
        expected: u64,
    },

    /// The peer sent a message that is malformed, out of range or out of turn.
    #[error(
        "the peer broke the wire protocol: {reason}; check that it is a gdr-window sender or receiver"
    )]
    #[non_exhaustive]
    Protocol {
        /// What was wrong with it.
        reason: String,
    },

    /// The NIC completed a work request in error.
    #[error(
        "a work request completed with status {status} (vendor_err {vendor_err:#x}): {meaning}"
    )]
    #[non_exhaustive]
    Completion {
        /// The `ibv_wc_status`.
        status: u32,
        /// The NIC's own code, which its maker can explain.
        vendor_err: u32,
        /// What that means here, and what to check.
        meaning: &'static str,
    },

    /// A call into libibverbs or librdmacm failed.
    #[error("{call} failed: {cause}; check `ulimit -l`, and run `gdr-window doctor`")]
    #[non_exhaustive]
    Call {
        /// The call.
        call: &'static str,
        /// Its error.
        cause: io::Error,
    },

    /// The caller's own callback or reader stopped the transfer.
    #[error("the transfer's callback or reader failed: {cause}")]
    #[non_exhaustive]
    Callback {
        /// What it returned.
        cause: io::Error,
    },

    /// An earlier failure has ended this connection.
    #[error("this connection has ended after an earlier failure; connect anew")]
    Ended,

    /// A failure of the buffer, the window or a registration, or a bad argument.
    #[error(transparent)]
    Gpu(#[from] crate::Error),

    /// A transfer failed after it had begun. The connection has ended.
    #[error("only the first {delivered} of {len} bytes are known to be delivered: {cause}")]
    #[non_exhaustive]
    Transfer {
        /// This many bytes from the start are in the receiver's buffer. Later ones may or may not
        /// be.
        delivered: u64,
        /// The length of the transfer.
        len: u64,
        /// What stopped it.
        cause: Box<Error>,
    },

    /// A [`Canceller`](super::Canceller) ended the wait.
    #[error("the wait was cancelled")]
    Cancelled,

    /// The receiver does not want this transfer or frame stream.
    #[error("the receiver has declined; see its messages")]
    Declined,

    /// A sender was turned away.
    #[error(
        "a sender was turned away, since there are {limit} connections already; close some, or raise the limit"
    )]
    #[non_exhaustive]
    TooManyConnections {
        /// The [limit](super::Options::max_connections).
        limit: usize,
    },
}

impl Error {
    /// What stopped a [`Transfer`](Self::Transfer); or any other error itself.
    pub fn reason(&self) -> &Self {
        if let Self::Transfer { cause, .. } = self {
            cause
        } else {
            self
        }
    }

    pub(super) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        crate::Error::invalid(what, reason).into()
    }

    /// Restates a failure as that of a `len`-byte transfer, of which the first bytes were
    /// `delivered`.
    pub(super) fn during_transfer(self, delivered: u64, len: u64) -> Self {
        Self::Transfer {
            delivered,
            len,
            cause: Box::new(self),
        }
    }

    pub(super) fn nic_removed() -> Self {
        Self::NoDevice {
            cause: io::Error::other("the NIC has been removed, or its driver unloaded"),
        }
    }

    pub(super) fn protocol(reason: impl Into<String>) -> Self {
        Self::Protocol {
            reason: reason.into(),
        }
    }
}

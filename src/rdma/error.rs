//! What can go wrong on a connection.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

/// The result of a call on a connection.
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
        "cannot listen on {address}: {cause}; give an address of this machine, and a free port"
    )]
    #[non_exhaustive]
    Listen {
        /// The address that was given.
        address: SocketAddr,
        /// What the system said.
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

    /// The peer's machine or process has stopped answering. The connection has ended.
    #[error(
        "the peer has not answered for {waited:.1?}: its process is stuck, or its machine has lost its power or its link; connect anew"
    )]
    #[non_exhaustive]
    Unresponsive {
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

    /// The two ends hold different [keys](super::Key), or the handshake was altered on its way.
    #[error(
        "the peer has another key, or the handshake was altered on its way; ours is from {origin}, so {remedy}"
    )]
    #[non_exhaustive]
    WrongKey {
        /// Where this side's key came from.
        origin: String,
        /// How to give both ends the same one.
        remedy: String,
    },

    /// The key's file cannot be read, made or trusted.
    #[error("cannot use the key file {path:?}: {reason}")]
    #[non_exhaustive]
    KeyFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it, and what to do.
        reason: String,
    },

    /// Traffic failed its integrity check, and none of it was used.
    #[error(
        "traffic from the peer failed its integrity check, so it was altered or replayed on its way; check the network, and connect anew"
    )]
    Tampered,

    /// A host's name has no address.
    #[error("cannot find the host {name:?}: {cause}; check the name, or give an IP address")]
    #[non_exhaustive]
    Resolve {
        /// The name that was given.
        name: String,
        /// What the resolver said.
        cause: io::Error,
    },

    /// One end insists on a [transport](super::Transport) that the other cannot or will not use.
    #[error("the two ends have no transport in common: {reason}; let both choose freely")]
    #[non_exhaustive]
    NoTransport {
        /// Why.
        reason: String,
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

    /// This side has closed the endpoint.
    #[error("the endpoint is closed")]
    EndpointClosed,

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

    /// A [`Canceller`](super::Canceller) ended the wait; or a request was cancelled, or its
    /// connection closed from this side.
    #[error("the wait or the request was cancelled")]
    Cancelled,

    /// The receiver does not want this transfer or frame stream, and gives no reason.
    #[error("the receiver has declined, and gives no reason; see its messages")]
    Declined,

    /// The receiver says why it does not want this transfer or frame stream, or why the transfer
    /// has failed [its check](super::Receiver::check). The connection stays open.
    #[error("the receiver has refused: {}", escaped(reason))]
    #[non_exhaustive]
    Refused {
        /// The peer's own text. Escape it before you show it, as this error's `Display` does.
        reason: String,
    },

    /// A sender was turned away.
    #[error(
        "a sender was turned away, since the receiver has {limit} connections already; close some, or raise its limit"
    )]
    #[non_exhaustive]
    TooManyConnections {
        /// The [limit](super::Options::max_connections).
        limit: usize,
    },

    /// Nothing is exposed under this name, or it was withdrawn while the request was under way.
    #[error("the name {name:?} is not exposed, or has been withdrawn; list the names that are")]
    #[non_exhaustive]
    NotExposed {
        /// The name.
        name: String,
    },

    /// A request would write to an array that peers may only read.
    #[error("the peer has exposed {name:?} as read-only; it must expose it as writable")]
    #[non_exhaustive]
    ReadOnly {
        /// The name.
        name: String,
    },

    /// A row of a request does not fit one of its arrays. No byte has moved.
    #[error(
        "row {row} for {name:?} ends at byte {end}, but the {} array has only {len} bytes",
        if *is_remote { "peer's" } else { "local" }
    )]
    #[non_exhaustive]
    RowOutOfBounds {
        /// The name in the row's part.
        name: String,
        /// The row's index in that part.
        row: usize,
        /// Where the row ends.
        end: u64,
        /// The array's length.
        len: u64,
        /// Whether that array is the peer's.
        is_remote: bool,
    },

    /// A request has no rows for an array whose length is not that of the peer's.
    #[error(
        "the local array has {local} bytes, but the peer's {name:?} has {remote}; give both one size, or give rows"
    )]
    #[non_exhaustive]
    LengthsDiffer {
        /// The name.
        name: String,
        /// The length of the local array.
        local: u64,
        /// The length of the peer's.
        remote: u64,
    },

    /// An endpoint says why it cannot serve a request, such as that its array has been freed.
    #[error("the peer cannot serve the request: {}", escaped(reason))]
    #[non_exhaustive]
    Unserved {
        /// The peer's own text. Escape it before you show it, as this error's `Display` does.
        reason: String,
    },

    /// An array has failed [its check](super::Array::checked_by).
    #[error("the array's memory has been freed, resized or replaced; pass or expose it again")]
    Replaced,

    /// An endpoint's request has failed. Its [`reason`](Self::reason) says why.
    #[error("{cause}")]
    #[non_exhaustive]
    Request {
        /// What stopped it, and perhaps other requests too.
        cause: Arc<Error>,
    },
}

/// Makes a peer's text safe for a terminal or one line of a log.
fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\'' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// Describes a failed system call that needs a descriptor or kernel memory.
pub(super) fn system<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| {
        crate::Error::Call {
            call,
            cause: cause.into(),
            remedy: "check `ulimit -n` and `ulimit -u`",
        }
        .into()
    }
}

impl Error {
    /// What stopped a [`Transfer`](Self::Transfer) or a [`Request`](Self::Request); or any other
    /// error itself.
    pub fn reason(&self) -> &Self {
        match self {
            Self::Transfer { cause, .. } => cause,
            Self::Request { cause } => cause,
            _ => self,
        }
    }

    /// Says why RDMA has failed, without a remedy, for where TCP has taken over.
    pub(super) fn cause_alone(&self) -> String {
        match self {
            Self::NoDevice { cause } => format!("no RDMA device can be used ({cause})"),
            Self::Listen { cause, .. } => cause.to_string(),
            Self::Connect { reason, .. } => reason.clone(),
            _ => self.to_string(),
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

//! What a connection needs of the network, which never blocks.

use std::{
    collections::VecDeque, fmt, net::SocketAddr, os::fd::BorrowedFd, sync::Arc, task::Waker,
};

use super::{rdma::Nic, tcp::Regions};
use crate::rdma::{
    error::Result,
    poll::Interest,
    protocol::{
        Transmit,
        wire::{Fragment, MAX_LEN},
    },
    settings::Transport,
};

/// The two ends of a connection, and what carries it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// This side's address.
    pub local: SocketAddr,
    /// The peer's address.
    pub peer: SocketAddr,
    /// The name of this side's RDMA device, such as `mlx5_0`. It is empty over TCP.
    pub nic: String,
    /// The transport that runs.
    pub transport: Transport,
    /// Why that one was chosen.
    pub reason: String,
    /// Whether the bytes of transfers and frames are encrypted. Over verbs they never are.
    pub is_encrypted: bool,
    /// How many TCP sockets carry them.
    pub sockets: usize,
}

/// How the bytes travel between the network and a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Directly, with one dma-buf for each slot.
    DmaBuf,
    /// Directly, with each slot registered by its pointer: nvidia-peermem, or a simulated GPU.
    Pointer,
    /// By the copy engine and a [`Ring`](crate::rdma::Ring) in GPU memory.
    GpuRing,
    /// By the copy engine and a [`Ring`](crate::rdma::Ring) in page-locked host memory.
    HostRing,
    /// Through host memory and TCP sockets.
    Tcp,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DmaBuf => "dma-buf",
            Self::Pointer => "pointer",
            Self::GpuRing => "gpu-ring",
            Self::HostRing => "host-ring",
            Self::Tcp => "tcp",
        })
    }
}

#[derive(Debug)]
pub(crate) enum LinkEvent {
    /// A message has come, in the first `len` of these bytes.
    Message { bytes: [u8; MAX_LEN], len: usize },
    /// The oldest write has completed.
    Written,
    /// Some bytes of a write have left or arrived. A NIC does not tell this.
    Moved,
    /// A fragment of a letter has come. It may have passed writes and messages.
    Mail(Fragment, Vec<u8>),
}

/// A reliable connection, on which a message arrives only after all that was posted before it.
pub(crate) trait Link: Send {
    /// Returns the length of the longest write that it takes.
    fn max_write_len(&self) -> u32;

    /// Sets what it calls after a change that does not show on a descriptor.
    fn set_waker(&mut self, _waker: &Waker) {}

    /// Posts as much from the front of `outbox` as it has room for. A write's source must stay
    /// reachable until its `Written`, or `stop`.
    ///
    /// It returns no error. `next` gives that after the events that came before, since one of those
    /// may be the peer's account of what went wrong.
    fn post(&mut self, outbox: &mut VecDeque<Transmit>);

    /// Queues a fragment of a letter for the next `post`, and says whether there was room for it.
    /// Letters go over the control socket, so a bare queue pair never has room.
    fn queue_mail(&mut self, _fragment: Fragment, _bytes: &[u8]) -> bool {
        false
    }

    /// Returns the next event, if it knows of one.
    fn next(&mut self) -> Result<Option<LinkEvent>>;

    /// Makes the next change show on a descriptor. It returns `false` if there has been one
    /// already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// Whether `Moved` can come about without showing on a descriptor or calling the waker.
    fn may_move_unseen(&self) -> bool {
        false
    }

    /// Returns what to wait for. The descriptors are always the same, and stay open until the link
    /// is dropped.
    fn interests(&self) -> Vec<Interest<'_>>;

    /// Whether something that was posted will leave only during a later call.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Whether all that was posted would still arrive if this process ended now.
    fn is_drained(&self) -> bool;

    /// Whether the peer's machine has all that was posted, so that stopping loses nothing. No
    /// descriptor need show when that comes about.
    fn can_stop(&self) -> bool {
        self.is_drained()
    }

    /// Whether the NIC has been removed. A registration can fail because of that before `next` says
    /// so.
    fn has_lost_nic(&mut self) -> bool {
        false
    }

    /// Once this returns, nothing touches memory for this link. Dropping the link does it too.
    fn stop(&mut self);
}

/// How a link reaches memory. No other link shares this.
pub(crate) enum Reach {
    /// Through registrations in a protection domain. A peer may write only to those of `targets`.
    Nic {
        sources: Arc<dyn Nic>,
        targets: Arc<dyn Nic>,
    },
    /// By copying to and from regions.
    Copying(Regions),
}

/// A link whose peer has proved the key, and on which nothing has been said yet.
pub(crate) struct NewLink {
    pub link: Box<dyn Link>,
    pub reach: Reach,
    pub info: ConnectionInfo,
}

/// Where links come from at a listening end.
pub(crate) trait Port: Send {
    /// Takes the handshakes a step further, and returns the outcome of one that has ended, with the
    /// peer's address. `open` connections count against the limit already. An outer error means
    /// that no more can come.
    fn next(&mut self, open: usize) -> Result<Option<(SocketAddr, Result<NewLink>)>>;

    /// Returns the descriptor that can be read while `next` has work.
    fn descriptor(&self) -> BorrowedFd<'_>;
}

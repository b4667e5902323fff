//! What a connection needs of the network, which never blocks, and of a protection domain.

use std::{collections::VecDeque, fmt, io, net::SocketAddr, os::fd::BorrowedFd, sync::Arc};

use super::{
    error::{Error, Result},
    protocol::{Transmit, wire::MAX_LEN},
};
use crate::nic::Registrar;

/// The two ends of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// This side's address.
    pub local: SocketAddr,
    /// The peer's address.
    pub peer: SocketAddr,
    /// The name of this side's RDMA device, such as `mlx5_0`.
    pub nic: String,
}

#[derive(Debug)]
pub(super) enum LinkEvent {
    /// A message has come, in the first `len` of these bytes.
    Message { bytes: [u8; MAX_LEN], len: usize },
    /// The oldest write has completed.
    Written,
}

/// A reliable connection, on which messages and writes arrive in the order in which they were
/// posted.
pub(super) trait Link: Send {
    /// Posts as much from the front of `outbox` as it has room for. A write's source must stay
    /// registered until its `Written`, or `stop`.
    ///
    /// It returns no error. `next` gives that after the events that came before, since one of those
    /// may be the peer's account of what went wrong.
    fn post(&mut self, outbox: &mut VecDeque<Transmit>);

    /// Returns the next event, if it knows of one.
    fn next(&mut self) -> Result<Option<LinkEvent>>;

    /// Makes the next change show on a descriptor. It returns `false` if there has been one
    /// already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// Returns the descriptors to wait for. They stay open until the link is dropped.
    fn descriptors(&self) -> [BorrowedFd<'_>; 2];

    /// Whether all that was posted has completed. Except on iWARP, the peer's NIC then has it.
    fn is_drained(&self) -> bool;

    /// Whether stopping a link that is drained can still lose its last messages. The peer should
    /// then end it.
    fn needs_peer_to_close(&self) -> bool {
        false
    }

    /// Whether the NIC has been removed. A registration can fail because of that before `next` says
    /// so.
    fn has_lost_nic(&mut self) -> bool {
        false
    }

    /// Once this returns, the NIC touches no memory for this link. Dropping the link does it too.
    fn stop(&mut self);
}

/// A link on which nothing has been said yet.
pub(super) struct NewLink {
    pub link: Box<dyn Link>,
    /// Its protection domain, which no other link shares.
    pub nic: Arc<dyn Nic>,
    pub info: ConnectionInfo,
}

/// A listening address.
pub(super) trait Port: Send {
    /// Answers the oldest request, if one has come, and returns the peer's address with the
    /// outcome. With a `refusal`, that is the outcome. An outer error means that no more can come.
    fn next(&mut self, refusal: Option<Error>) -> Result<Option<(SocketAddr, Result<NewLink>)>>;

    /// Returns the descriptor that can be read while a request is waiting.
    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// How the bytes travel between the NIC and a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Directly, with one dma-buf for each slot.
    DmaBuf,
    /// Directly, with each slot registered by its pointer: nvidia-peermem, or a simulated GPU.
    Pointer,
    /// By the copy engine and a [`Ring`](super::Ring) in GPU memory.
    GpuRing,
    /// By the copy engine and a [`Ring`](super::Ring) in page-locked host memory.
    HostRing,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DmaBuf => "dma-buf",
            Self::Pointer => "pointer",
            Self::GpuRing => "gpu-ring",
            Self::HostRing => "host-ring",
        })
    }
}

/// A protection domain.
pub(super) trait Nic: Registrar {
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

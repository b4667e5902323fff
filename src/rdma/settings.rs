//! The settings of one side of a connection.

use std::{fmt, net::IpAddr, thread, time::Duration};

use super::{key::Key, poll::Canceller};
use crate::MIB;

/// What carries a connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA through libibverbs: RoCE, InfiniBand or iWARP. It is not encrypted.
    Verbs,
    /// Several TCP sockets, which need no RDMA NIC and no BAR1.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

/// How one side lets its RDMA NIC reach its buffers. The two sides of a connection need not agree.
/// Over TCP, the bytes always go through host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Whichever of `Direct` and `Staged` has cost this connection less at each size, and `Staged`
    /// under 256 KiB. A ring of frames is `Direct`. While a slot cannot be registered, or there is
    /// no room for one, the bytes are staged.
    #[default]
    Auto,
    /// Slide a window of registrations over the buffer, or fail. This insists on
    /// [`Transport::Verbs`].
    Direct,
    /// Go through a [`Ring`](super::Ring) that is registered once: in GPU memory if the NIC takes
    /// that and the budget has room, and else in host memory.
    Staged,
    /// Go through a ring in host memory, so that the NIC never touches the GPU. This is for
    /// machines on which PCIe ACS or an IOMMU blocks that traffic.
    Host,
}

/// The methods of `Options` describe each of these.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub key: Option<Key>,
    pub transport: Option<Transport>,
    pub plaintext: bool,
    pub sockets: Option<usize>,
    pub mode: Mode,
    pub ring_len: u64,
    pub timeout: Duration,
    pub handshake_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub wait_for_listener: bool,
    pub max_connections: usize,
    pub canceller: Option<Canceller>,
    pub source: Option<IpAddr>,
    pub traffic_class: Option<u8>,
    pub relaxed_ordering: bool,
    pub pcie_mapping: bool,
    pub ack_timeout: Option<u8>,
    pub retry_count: Option<u8>,
    /// An endpoint sets this for itself.
    pub is_endpoint: bool,
    /// How long the first socket may take to connect, where there is another address to try.
    pub reach_timeout: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            key: None,
            transport: None,
            plaintext: false,
            sockets: None,
            mode: Mode::Auto,
            ring_len: 8 * MIB,
            timeout: Duration::from_secs(30),
            handshake_timeout: None,
            idle_timeout: None,
            wait_for_listener: false,
            max_connections: 256,
            canceller: None,
            source: None,
            traffic_class: None,
            relaxed_ordering: true,
            pcie_mapping: false,
            ack_timeout: None,
            retry_count: None,
            is_endpoint: false,
            reach_timeout: None,
        }
    }
}

impl Settings {
    pub fn handshake_timeout(&self) -> Duration {
        self.handshake_timeout.unwrap_or(self.timeout)
    }

    pub fn handshake_millis(&self) -> u32 {
        self.handshake_timeout()
            .as_millis()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    /// Returns the transport that this side insists on.
    pub fn transport(&self) -> Option<Transport> {
        self.transport
            .or((self.mode == Mode::Direct).then_some(Transport::Verbs))
    }

    /// Returns how many data sockets this side wants. Each keeps one core busy.
    pub fn sockets(&self) -> usize {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        self.sockets.unwrap_or_else(|| cores().min(8))
    }
}

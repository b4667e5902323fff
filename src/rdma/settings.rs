//! The settings of one side of a connection, and what a transfer reports.

use std::{net::IpAddr, time::Duration};

use super::{link::Path, protocol::Timeouts, wait::Canceller};
use crate::MIB;

/// How one side lets its NIC reach its buffers. The two sides of a connection need not agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Whichever of `Direct` and `Staged` has cost this connection less at each size, and `Staged`
    /// under 256 KiB. A ring of frames is `Direct`. While a slot cannot be registered, or there is
    /// no room for one, the bytes are staged.
    #[default]
    Auto,
    /// Slide a window of registrations over the buffer, or fail.
    Direct,
    /// Go through a [`Ring`](super::Ring) that is registered once: in GPU memory if the NIC takes
    /// that and the budget has room, and else in host memory.
    Staged,
    /// Go through a ring in host memory, so that the NIC never touches the GPU. This is for
    /// machines on which PCIe ACS or an IOMMU blocks that traffic.
    Host,
}

/// A finished transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Its length in bytes.
    pub len: u64,
    /// The sender's [tag](super::Outgoing::tag).
    pub tag: u64,
    /// How the last of the bytes travelled on this side. It means nothing for an empty transfer.
    pub path: Path,
}

/// The methods of `Options` describe each of these.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub mode: Mode,
    pub ring_len: u64,
    pub timeout: Duration,
    pub handshake_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub max_connections: usize,
    pub canceller: Option<Canceller>,
    pub source: Option<IpAddr>,
    pub traffic_class: Option<u8>,
    pub relaxed_ordering: bool,
    pub pcie_mapping: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Auto,
            ring_len: 8 * MIB,
            timeout: Duration::from_secs(30),
            handshake_timeout: None,
            idle_timeout: None,
            max_connections: 256,
            canceller: None,
            source: None,
            traffic_class: None,
            relaxed_ordering: true,
            pcie_mapping: false,
        }
    }
}

impl Settings {
    pub fn timeouts(&self) -> Timeouts {
        Timeouts {
            handshake: self.handshake_timeout.unwrap_or(self.timeout),
            idle: self.idle_timeout,
            transfer: self.timeout,
        }
    }
}

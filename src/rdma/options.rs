//! Setting connections up.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use super::{
    endpoint::{Endpoint, Mode, Settings},
    error::Result,
    receiver::Receiver,
    ring,
    sender::Sender,
    verbs::{self, Access, ListeningId, QueuePairLink, Verbs},
};
use crate::{Error, GIB, Gpu, MIB, process::ProcessLocal, stats::size};

/// The settings of one side of a connection. Each is optional.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options(Settings);

impl Default for Options {
    fn default() -> Self {
        Self(Settings { mode: Mode::Auto, ring_len: 8 * MIB, timeout: Duration::from_secs(30) })
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How the NIC reaches this side's buffers. The default is [`Mode::Auto`].
    pub fn mode(self, mode: Mode) -> Self {
        Self(Settings { mode, ..self.0 })
    }

    /// The most that the staged mode's ring may take: from 16 KiB to 1 GiB, and 8 MiB by default.
    /// It is made at the first staged transfer, and is smaller where room is short.
    pub fn ring_len(self, bytes: u64) -> Self {
        Self(Settings { ring_len: bytes, ..self.0 })
    }

    /// How long the peer may be silent while this side waits for it. The default is 30 seconds.
    /// A transfer that keeps moving may take any time.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Settings { timeout, ..self.0 })
    }

    fn check(&self, gpu: &Gpu, address: SocketAddr) -> crate::Result<Settings> {
        gpu.handle.get()?;
        if address.port() == 0 {
            return Err(Error::invalid(
                "address",
                format!("{address} has port 0; name a port, such as 7471"),
            ));
        }
        if self.0.timeout < Duration::from_millis(1) {
            return Err(Error::invalid("timeout", "it must be at least a millisecond"));
        }
        if !(ring::MIN_LEN..=GIB).contains(&self.0.ring_len) {
            let reason =
                format!("{} bytes is not between {} and 1 GiB", self.0.ring_len, size(ring::MIN_LEN));
            return Err(Error::invalid("ring length", reason));
        }
        Ok(self.0)
    }

    /// Connects to a [`Listener`], to send from buffers of `gpu`.
    ///
    /// # Errors
    ///
    /// A setting is out of range; there is no RDMA device; nobody accepts at `address` within the
    /// timeout; or the peer speaks another protocol or version.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, gpu: &Gpu, address: SocketAddr) -> Result<Sender> {
        let settings = self.check(gpu, address)?;
        let queue = verbs::connect(address, settings.timeout)?;
        endpoint(queue, Access::LocalRead, gpu, settings).map(Sender::new)
    }

    /// Listens on `address` alone, to receive into buffers of `gpu`. It must be an address of an
    /// RDMA device, or the unspecified address for all of them.
    ///
    /// # Errors
    ///
    /// A setting is out of range; there is no RDMA device; or the address is in use or not ours.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, gpu: &Gpu, address: SocketAddr) -> Result<Listener> {
        let settings = self.check(gpu, address)?;
        Ok(Listener { port: ProcessLocal::new(ListeningId::bind(address)?), gpu: gpu.clone(), settings })
    }
}

fn endpoint(queue: QueuePairLink, access: Access, gpu: &Gpu, settings: Settings) -> Result<Endpoint> {
    let nic = Arc::new(Verbs::new(queue.domain(), access));
    Endpoint::new(Box::new(queue), nic, gpu, settings)
}

/// Waits for senders. From [`Options::listen`]. Its receivers may outlive it.
///
/// Each receiver has a protection domain of its own, so one sender's keys are no use to another.
pub struct Listener {
    port: ProcessLocal<ListeningId>,
    gpu: Gpu,
    settings: Settings,
}

impl Listener {
    /// Waits up to `max_wait` for a sender to connect.
    ///
    /// # Errors
    ///
    /// None came; or one came, and left or spoke another protocol or version. The listener can
    /// be used again after any of these.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, max_wait: Duration) -> Result<Receiver> {
        let queue = self.port.get()?.accept(max_wait, self.settings.timeout)?;
        endpoint(queue, Access::RemoteWrite, &self.gpu, self.settings).map(Receiver::new)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("settings", &self.settings).finish_non_exhaustive()
    }
}

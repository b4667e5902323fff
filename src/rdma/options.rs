//! Setting connections up.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use super::{
    error::Result,
    event_loop::EventLoop,
    outbound::Outbound,
    ring,
    sender::Sender,
    server::{Listener, Server},
    settings::{Mode, Settings},
    verbs::{self, ListeningPort},
    wait::{Canceller, Sleeper},
};
use crate::{Error, GIB, Gpu, stats::size};

/// The settings of one side of a connection. Each is optional.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options(Settings);

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How the NIC reaches this side's buffers. The default is [`Mode::Auto`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.0.mode = mode;
        self
    }

    /// The most that the staged mode's ring may take: from 16 KiB to 1 GiB, and 8 MiB by default.
    /// It is made at the first staged transfer, and is smaller where room is short.
    pub fn ring_len(mut self, bytes: u64) -> Self {
        self.0.ring_len = bytes;
        self
    }

    /// How long the peer may be silent while this side waits for it. The default is 30 seconds.
    /// A transfer that keeps moving may take any time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }

    /// How long each step of connecting may take, up to the peer's greeting. The default is the
    /// [`timeout`](Self::timeout).
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.0.handshake_timeout = Some(timeout);
        self
    }

    /// Makes a receiver end a connection whose sender has offered no transfer, and has finished no
    /// frame, for this long. The time in which a sender waits for the consumer does not count, and
    /// that of a frame's first 32 MiB on the wire may. By default a connection may be idle for
    /// ever.
    ///
    /// RDMA has no keep-alive, so only this finds an idle sender whose machine has lost its power
    /// or its link.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.0.idle_timeout = Some(timeout);
        self
    }

    /// How many connections a [`Server`] has at most; or a [`Listener`], before they are accepted.
    /// The default is 256. Each takes two descriptors. At the limit, a new sender replaces the
    /// oldest peer that has not finished its handshake, or else is turned away.
    pub fn max_connections(mut self, limit: usize) -> Self {
        self.0.max_connections = limit;
        self
    }

    /// Lets `canceller` end every wait of what is made with these options.
    pub fn canceller(mut self, canceller: &Canceller) -> Self {
        self.0.canceller = Some(canceller.clone());
        self
    }

    /// Connects from this address of ours, which chooses the NIC. By default the routing table
    /// chooses. A receiver's NIC is that of the address on which it listens.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.0.source = Some(address);
        self
    }

    /// The traffic class of the connection's packets, by which RoCE switches choose a lossless
    /// queue. It is the whole byte: four times the DSCP, plus the ECN bits, such as 106. The
    /// default is the system's.
    ///
    /// On RoCE and InfiniBand the sender's class holds in both directions.
    #[doc(alias = "tos", alias = "NCCL_IB_TC")]
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.0.traffic_class = Some(class);
        self
    }

    /// Whether data is registered with [relaxed ordering](super::Verbs::relaxed_ordering), which
    /// some hosts need for full speed. The default is `true`. The protocol is correct either way.
    pub fn relaxed_ordering(mut self, is_allowed: bool) -> Self {
        self.0.relaxed_ordering = is_allowed;
        self
    }

    /// Whether dma-bufs are exported with the [PCIe mapping](super::Verbs::pcie_mapping). The
    /// default is `false`.
    pub fn pcie_mapping(mut self, is_wanted: bool) -> Self {
        self.0.pcie_mapping = is_wanted;
        self
    }

    fn check(&self, gpu: Option<&Gpu>, address: SocketAddr) -> crate::Result<&Settings> {
        let settings = &self.0;
        gpu.map(|gpu| gpu.handle.get()).transpose()?;
        if address.port() == 0 {
            return Err(Error::invalid(
                "address",
                format!("{address} has port 0; name a port, such as 7471"),
            ));
        }
        for (what, timeout) in [
            ("timeout", Some(settings.timeout)),
            ("handshake timeout", settings.handshake_timeout),
            ("idle timeout", settings.idle_timeout),
        ] {
            if timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
                return Err(Error::invalid(what, "it must be at least a millisecond"));
            }
        }
        if !(ring::MIN_LEN..=GIB).contains(&settings.ring_len) {
            let reason = format!(
                "{} bytes is not between {} and 1 GiB",
                settings.ring_len,
                size(ring::MIN_LEN)
            );
            return Err(Error::invalid("ring length", reason));
        }
        if settings.max_connections == 0 {
            return Err(Error::invalid("connection limit", "it must be at least 1"));
        }
        Ok(settings)
    }

    /// Connects to a [`Listener`] or a [`Server`], to send from buffers of `gpu` or from host
    /// memory.
    ///
    /// # Errors
    ///
    /// A setting is out of range; there is no RDMA device; nobody accepts at `address` within the
    /// handshake timeout; or the peer speaks another protocol.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, gpu: &Gpu, address: SocketAddr) -> Result<Sender> {
        self.connect_with(Some(gpu), address)
    }

    /// [`connect`](Self::connect) for a machine with no GPU, to [send host
    /// bytes](Sender::send_bytes).
    ///
    /// # Errors
    ///
    /// As for `connect`.
    pub fn connect_from_host(&self, address: SocketAddr) -> Result<Sender> {
        self.connect_with(None, address)
    }

    fn connect_with(&self, gpu: Option<&Gpu>, address: SocketAddr) -> Result<Sender> {
        let settings = self.check(gpu, address)?;
        if let Some(source) = settings
            .source
            .filter(|source| source.is_ipv4() != address.is_ipv4())
        {
            let reason = format!("{source} and {address} are not both IPv4 or both IPv6");
            return Err(Error::invalid("source address", reason).into());
        }
        let sleeper = Sleeper::new(settings.canceller.clone())?;
        let link = verbs::connect(address, settings, &sleeper)?;
        Outbound::greet(link, gpu, settings, sleeper).map(Sender::new)
    }

    /// Listens on `address` alone, to receive into buffers of `gpu`. It must be an address of an
    /// RDMA device, or the unspecified address for all of them.
    ///
    /// # Errors
    ///
    /// A setting is out of range; there is no RDMA device; or the address is in use or not ours.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, gpu: &Gpu, address: SocketAddr) -> Result<Listener> {
        Listener::new(self.event_loop(gpu, address)?)
    }

    /// [`listen`](Self::listen) for one thread that serves many senders, or for frame streams.
    ///
    /// # Errors
    ///
    /// As for `listen`.
    pub fn serve(&self, gpu: &Gpu, address: SocketAddr) -> Result<Server> {
        self.event_loop(gpu, address).map(Server::new)
    }

    fn event_loop(&self, gpu: &Gpu, address: SocketAddr) -> Result<EventLoop> {
        let settings = self.check(Some(gpu), address)?;
        EventLoop::new(
            Box::new(ListeningPort::bind(address, settings)?),
            gpu,
            settings,
        )
    }
}

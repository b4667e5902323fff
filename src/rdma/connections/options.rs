//! Setting connections up.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use super::{event_loop::EventLoop, listener::Listener, sender::Sender, server::Server};
use crate::{
    GIB, Gpu,
    rdma::{
        address::Address,
        counters::Meter,
        error::{Error, Result},
        key::Key,
        memory::MIN_RING_LEN,
        poll::{Canceller, Sleeper},
        settings::{Mode, Settings, Transport},
        transport::{Dialler, ListeningPort, NewLink, Rdma, verbs::Ibverbs},
    },
    stats::size,
};

const MAX_SOCKETS: usize = 64;

/// The settings of one side of a connection. Each is optional.
#[derive(Clone, derive_more::Debug)]
#[debug("Options({:?})", self.0)]
#[must_use]
pub struct Options(Settings, &'static dyn Rdma);

impl Default for Options {
    fn default() -> Self {
        Self(Settings::default(), &Ibverbs)
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, with another RDMA stack.
    #[cfg(test)]
    pub(in crate::rdma) fn over(rdma: &'static dyn Rdma) -> Self {
        Self(Settings::default(), rdma)
    }

    /// The key that both ends must hold. By default it is [the user's](Key).
    pub fn key(mut self, key: &Key) -> Self {
        self.0.key = Some(key.clone());
        self
    }

    /// Insists on one transport. By default a connection uses verbs where both ends can, and
    /// otherwise TCP. [`Transport::Tcp`] is the way to be sure of encryption.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.0.transport = Some(transport);
        self
    }

    /// Whether transfers and frames may go over TCP without encryption, and so without protection
    /// from tampering. They do only if both ends allow it, and both still prove the key. The
    /// default is `false`.
    pub fn plaintext(mut self, is_allowed: bool) -> Self {
        self.0.plaintext = is_allowed;
        self
    }

    /// The most TCP sockets that carry a connection's data, from 1 to 64. Each has a thread while
    /// it is busy. The default is one for each core, up to 8. Once such sockets take a quarter of
    /// `ulimit -n`, each new connection gets only one.
    pub fn sockets(mut self, count: usize) -> Self {
        self.0.sockets = Some(count);
        self
    }

    /// Whether connecting tries again, until the [handshake timeout](Self::handshake_timeout),
    /// while nothing listens at the address. The default is `false`.
    pub fn wait_for_listener(mut self, waits: bool) -> Self {
        self.0.wait_for_listener = waits;
        self
    }

    /// How an RDMA NIC reaches this side's buffers. The default is [`Mode::Auto`].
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
    /// A transfer may take any time, as long as 32 MiB can cross the wire within this.
    ///
    /// Keep-alives also end a connection, idle or not, whose peer's machine has been silent for
    /// this long, within a range of 3 seconds to 2 hours.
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
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.0.idle_timeout = Some(timeout);
        self
    }

    /// How many connections a [`Server`] has at most; or a [`Listener`], before they are accepted.
    /// The default is 256. A sender past the limit is turned away, and is told so. Peers that have
    /// not proved the key do not count.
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

    /// Whether data is registered with [relaxed ordering](crate::rdma::Verbs::relaxed_ordering),
    /// which some hosts need for full speed. The default is `true`. The protocol is correct either
    /// way.
    pub fn relaxed_ordering(mut self, is_allowed: bool) -> Self {
        self.0.relaxed_ordering = is_allowed;
        self
    }

    /// Whether dma-bufs are exported with the [PCIe mapping](crate::rdma::Verbs::pcie_mapping). The
    /// default is `false`.
    pub fn pcie_mapping(mut self, is_wanted: bool) -> Self {
        self.0.pcie_mapping = is_wanted;
        self
    }

    /// How long an RDMA NIC waits for an acknowledgement before it sends again: 4.096 µs times 2 to
    /// the power of `exponent`, which is from 1 to 31. The default is the connection manager's.
    #[doc(alias = "NCCL_IB_TIMEOUT")]
    pub fn ack_timeout(mut self, exponent: u8) -> Self {
        self.0.ack_timeout = Some(exponent);
        self
    }

    /// How often it sends again before it gives up, from 0 to 7. The default is 7.
    #[doc(alias = "NCCL_IB_RETRY_CNT")]
    pub fn retry_count(mut self, count: u8) -> Self {
        self.0.retry_count = Some(count);
        self
    }

    pub(in crate::rdma) fn settings(&self) -> &Settings {
        &self.0
    }

    /// Returns these options as an endpoint uses them, once they have been checked.
    pub(in crate::rdma) fn for_endpoint(&self) -> Result<Self> {
        let mut options = self.clone();
        options.0.is_endpoint = true;
        options.check_settings().map(|()| options)
    }

    /// Makes connecting give up early on an address from which nothing comes back.
    pub(in crate::rdma) fn reach_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.0.reach_timeout = timeout;
        self
    }

    /// Returns the key that was given, or else the user's.
    pub(in crate::rdma) fn shared_key(&self) -> Result<Key> {
        self.0.key.clone().map_or_else(Key::of_user, Ok)
    }

    /// Checks the GPU and the settings, and returns the key.
    fn check(&self, gpu: Option<&Gpu>) -> Result<Key> {
        gpu.map(|gpu| gpu.handle.get()).transpose()?;
        self.check_settings()?;
        self.shared_key()
    }

    fn check_settings(&self) -> Result<()> {
        let settings = &self.0;
        for (what, timeout) in [
            ("timeout", Some(settings.timeout)),
            ("handshake timeout", settings.handshake_timeout),
            ("idle timeout", settings.idle_timeout),
        ] {
            if timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
                return Err(Error::invalid(what, "it must be at least a millisecond"));
            }
        }
        if !(MIN_RING_LEN..=GIB).contains(&settings.ring_len) {
            let reason = format!(
                "{} bytes is not between {} and 1 GiB",
                settings.ring_len,
                size(MIN_RING_LEN)
            );
            return Err(Error::invalid("ring length", reason));
        }
        for (what, value, allowed) in [
            ("socket count", settings.sockets, 1..=MAX_SOCKETS),
            ("ACK timeout", settings.ack_timeout.map(usize::from), 1..=31),
            ("retry count", settings.retry_count.map(usize::from), 0..=7),
        ] {
            if let Some(value) = value.filter(|value| !allowed.contains(value)) {
                return Err(Error::invalid(
                    what,
                    format!(
                        "{value} is not from {} to {}",
                        allowed.start(),
                        allowed.end()
                    ),
                ));
            }
        }
        if settings.max_connections == 0 {
            return Err(Error::invalid("connection limit", "it must be at least 1"));
        }
        if settings.mode == Mode::Direct && settings.transport == Some(Transport::Tcp) {
            return Err(Error::invalid(
                "mode",
                "the direct mode needs verbs, and cannot use TCP",
            ));
        }
        Ok(())
    }

    /// Connects to a [`Listener`] or a [`Server`], to send from buffers of `gpu` or from host
    /// memory.
    ///
    /// # Errors
    ///
    /// A setting is out of range; nobody accepts at `address` within the handshake timeout; the
    /// peer has another key or version, or too many connections; or the two ends have no transport
    /// in common.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, gpu: &Gpu, address: SocketAddr) -> Result<Sender> {
        self.connect_to(Some(gpu), &address.into())
    }

    /// [`connect`](Self::connect) for a machine with no GPU, to [send host
    /// bytes](Sender::send_bytes).
    ///
    /// # Errors
    ///
    /// As for `connect`.
    pub fn connect_from_host(&self, address: SocketAddr) -> Result<Sender> {
        self.connect_to(None, &address.into())
    }

    /// [`connect`](Self::connect) with or without a GPU, to the first of a host's addresses that
    /// answers.
    ///
    /// # Errors
    ///
    /// As for `connect`, or the name has no address.
    pub fn connect_to(&self, gpu: Option<&Gpu>, address: &Address) -> Result<Sender> {
        let meter = Meter::default();
        let (link, sleeper) = self.dial(address, &self.check(gpu)?, &meter)?;
        Sender::greet(link, gpu, &self.0, sleeper, meter)
    }

    /// Returns a link to `address`, and what this thread has slept on meanwhile.
    pub(in crate::rdma) fn dial(
        &self,
        address: &Address,
        key: &Key,
        meter: &Meter,
    ) -> Result<(NewLink, Sleeper)> {
        let mut addresses = address.resolve()?;
        if addresses.iter().any(|found| found.port() == 0) {
            return Err(Error::invalid(
                "address",
                format!("{address} has port 0; name the port that the receiver got"),
            ));
        }
        if let Some(source) = self.0.source {
            addresses.retain(|found| found.is_ipv4() == source.is_ipv4());
            if addresses.is_empty() {
                let reason = format!("{source} and {address} are not both IPv4 or both IPv6");
                return Err(Error::invalid("source address", reason));
            }
        }
        let sleeper = Sleeper::new(self.0.canceller.clone())?;
        let dialler = Dialler {
            settings: &self.0,
            key,
            rdma: self.1,
            sleeper: &sleeper,
            meter,
        };
        Ok((dialler.dial(&addresses)?, sleeper))
    }

    /// Listens on `address` alone, to receive into buffers of `gpu` or into host memory. Senders
    /// can use verbs if it is an address of an RDMA device, or the unspecified address.
    ///
    /// # Errors
    ///
    /// A setting is out of range; the address is in use or not ours; or this side insists on verbs,
    /// and the address has no RDMA device.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, gpu: &Gpu, address: SocketAddr) -> Result<Listener> {
        self.listen_at(Some(gpu), &address.into())
    }

    /// [`listen`](Self::listen) with or without a GPU, on each of a name's addresses that this
    /// machine has.
    ///
    /// # Errors
    ///
    /// As for `listen`, or the name has no address.
    pub fn listen_at(&self, gpu: Option<&Gpu>, address: &Address) -> Result<Listener> {
        Listener::new(self.event_loop(gpu, address)?)
    }

    /// [`listen`](Self::listen) for one thread that serves many senders, or for frame streams.
    ///
    /// # Errors
    ///
    /// As for `listen`.
    pub fn serve(&self, gpu: &Gpu, address: SocketAddr) -> Result<Server> {
        self.serve_at(Some(gpu), &address.into())
    }

    /// [`serve`](Self::serve) with the arguments of [`listen_at`](Self::listen_at).
    ///
    /// # Errors
    ///
    /// As for `listen_at`.
    pub fn serve_at(&self, gpu: Option<&Gpu>, address: &Address) -> Result<Server> {
        self.event_loop(gpu, address).map(Server::new)
    }

    /// Listens for peers that prove any one of `keys`.
    pub(in crate::rdma) fn bind(&self, address: &Address, keys: Vec<Key>) -> Result<ListeningPort> {
        ListeningPort::bind(&address.resolve()?, keys, self.1, &self.0)
    }

    fn event_loop(&self, gpu: Option<&Gpu>, address: &Address) -> Result<EventLoop> {
        let port = self.bind(address, vec![self.check(gpu)?])?;
        let address = port.address();
        EventLoop::new(Box::new(port), address, gpu, &self.0)
    }
}

//! A TCP socket that never blocks, with buffers both ways, and the same once its peer is known.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    os::fd::AsFd,
    time::Duration,
};

use socket2::{Domain, SockRef, TcpKeepalive, Type};

use super::payload;
use crate::rdma::{
    error::{Error, Result, system},
    poll::Interest,
    protocol::{
        noise::{GREETING_LEN, Handshake, Opener, Sealer, TAG_LEN},
        wire::{self, Fragment, HEADER_LEN, LEN, Packet, Segment},
    },
    settings::Settings,
};

/// The length of a packet on a socket.
pub(super) const SEALED_LEN: usize = LEN + TAG_LEN;
/// Nothing more is queued while this much waits for room in the kernel.
const MAX_BACKLOG: usize = 128 << 10;
/// How much more than is asked for a link's control socket reads.
pub(super) const READ_AHEAD: usize = 8 << 10;
/// The kernel's timers count in seconds, and a lost packet must not end a connection.
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(7200)];

/// Creates a socket that can reach `address`, or listen on it.
pub(super) fn create(address: SocketAddr, settings: &Settings) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    match settings.traffic_class {
        Some(class) if address.is_ipv4() => socket.set_tos_v4(class.into())?,
        Some(class) => socket.set_tclass_v6(class.into())?,
        None => {}
    }
    Ok(socket)
}

/// Returns the error for a failed read or write. The peer is unresponsive if the kernel has given
/// up on it, which takes `patience`. Any other failure means that it has gone.
pub(super) fn peer_error(failure: io::ErrorKind, patience: Duration) -> Error {
    match failure {
        io::ErrorKind::TimedOut
        | io::ErrorKind::HostUnreachable
        | io::ErrorKind::NetworkUnreachable => Error::Unresponsive { waited: patience },
        _ => Error::Disconnected,
    }
}

/// Dropping it ends the connection, even if a forked child has a copy of its descriptor.
pub(super) struct Stream(pub TcpStream);

impl Stream {
    /// Whether the peer's machine has acknowledged all that was written to it.
    #[allow(unsafe_code)]
    pub fn is_acknowledged(&self) -> bool {
        use std::os::fd::AsRawFd;
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the socket is open, and this request only stores one integer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        unacknowledged == 0
    }

    pub fn shut_down(&self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.shut_down();
    }
}

pub(super) struct Socket {
    pub stream: Stream,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// How much more than is asked for a read may take. It is 0 while the socket may still change
    /// hands.
    pub read_ahead: usize,
    /// The bytes in `unread` have come, and have not been taken.
    inbox: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// What the kernel has had no room for.
    backlog: Vec<u8>,
    /// How long the peer's machine may be silent.
    pub patience: Duration,
    has_ended: bool,
    write_failure: Option<io::ErrorKind>,
}

impl Socket {
    pub fn new(stream: TcpStream, peer: SocketAddr) -> Result<Self> {
        let set_up = || {
            stream.set_nonblocking(true)?;
            stream.set_nodelay(true)?;
            stream.local_addr()
        };
        Ok(Self {
            local: set_up().map_err(system("setsockopt"))?,
            stream: Stream(stream),
            peer,
            read_ahead: 0,
            inbox: Vec::new(),
            unread: 0..0,
            backlog: Vec::new(),
            patience: Duration::ZERO,
            has_ended: false,
            write_failure: None,
        })
    }

    /// Has the kernel end the connection once the peer's machine has been silent for `timeout`.
    pub fn keep_alive(&mut self, timeout: Duration) -> Result<()> {
        self.patience = timeout.clamp(PATIENCE[0], PATIENCE[1]);
        let probes = TcpKeepalive::new()
            .with_time(self.patience / 3)
            .with_interval((self.patience / 10).max(Duration::from_secs(1)));
        let socket = SockRef::from(&self.stream.0);
        socket
            .set_tcp_keepalive(&probes)
            .and_then(|()| socket.set_tcp_user_timeout(Some(self.patience)))
            .map_err(system("setsockopt"))
    }

    /// Returns the MTU of the path to the peer, as far as the kernel knows it, or else 0.
    pub fn mtu(&self) -> u32 {
        use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
        let get = if self.peer.is_ipv4() {
            ip_mtu
        } else {
            ipv6_mtu
        };
        get(&self.stream.0).unwrap_or(0)
    }

    pub fn interest(&self) -> Interest<'_> {
        Interest::new(self.stream.0.as_fd(), !self.has_ended, self.has_backlog())
    }

    /// Returns the next `len` bytes, once all of them have come.
    pub fn take(&mut self, len: usize) -> Result<Option<&[u8]>> {
        while self.unread.len() < len {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let end = len + self.read_ahead;
            self.inbox.resize(self.inbox.len().max(end), 0);
            let failure = match (&self.stream.0).read(&mut self.inbox[self.unread.end..end]) {
                Ok(0) => self.write_failure.unwrap_or(io::ErrorKind::UnexpectedEof),
                Ok(read) => {
                    self.unread.end += read;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => error.kind(),
            };
            self.has_ended = true;
            return Err(peer_error(failure, self.patience));
        }
        self.unread.start += len;
        Ok(Some(
            &self.inbox[self.unread.start - len..self.unread.start],
        ))
    }

    /// Gives the peer's greeting to `read`, once it has come. A peer of another version or protocol
    /// is found out by its first bytes, whatever its greeting's length.
    pub fn take_greeting<T>(&mut self, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<Option<T>> {
        let greeting = self.take(GREETING_LEN).map(|bytes| bytes.map(read));
        if self.unread.len() >= HEADER_LEN {
            wire::split_header(&self.inbox[self.unread.clone()])?;
        }
        greeting?.transpose()
    }

    /// Adds `len` bytes to what `flush` will send, and returns them to be filled.
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let start = self.backlog.len();
        self.backlog.resize(start + len, 0);
        &mut self.backlog[start..]
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.backlog.extend_from_slice(bytes);
        self.flush();
    }

    /// Sends as much as the kernel has room for. A failure shows in `take`, after the bytes that
    /// came before it.
    pub fn flush(&mut self) {
        while self.has_backlog() {
            match (&self.stream.0).write(&self.backlog) {
                Ok(written) => drop(self.backlog.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.write_failure.get_or_insert(error.kind());
                    self.backlog.clear();
                }
            }
        }
    }

    /// Whether more may be queued. It sends what it can to make room.
    pub fn make_room(&mut self) -> bool {
        if self.backlog.len() >= MAX_BACKLOG {
            self.flush();
        }
        self.backlog.len() < MAX_BACKLOG
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the peer's machine has all that was queued.
    pub fn is_delivered(&self) -> bool {
        !self.has_backlog() && self.stream.is_acknowledged()
    }

    pub fn shut_down(&self) {
        self.stream.shut_down();
    }
}

/// A socket on which both greetings have passed.
pub(super) struct SealedSocket {
    pub socket: Socket,
    pub sealer: Sealer,
    pub opener: Opener,
}

impl SealedSocket {
    pub fn new(socket: Socket, handshake: Handshake) -> Result<Self> {
        let (sealer, opener) = handshake.finish()?;
        Ok(Self {
            socket,
            sealer,
            opener,
        })
    }

    /// Adds a packet to what the socket's `flush` will send.
    pub fn queue(&mut self, packet: impl Packet) -> Result<()> {
        self.sealer
            .seal(&packet.encode(), self.socket.reserve(SEALED_LEN))
            .map(drop)
    }

    pub fn send(&mut self, packet: impl Packet) -> Result<()> {
        self.queue(packet).map(|()| self.socket.flush())
    }

    /// Adds bytes, sealed in records, to what the socket's `flush` will send.
    pub fn queue_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let sealed = self.socket.reserve(payload::sealed_len(bytes.len()));
        payload::seal(&mut self.sealer, bytes, sealed)
    }

    /// Does that for a fragment of a letter, behind its announcement, and says whether there was
    /// room for it. An error goes into `failure`, unless that has one already.
    pub fn queue_mail(
        &mut self,
        fragment: Fragment,
        bytes: &[u8],
        failure: &mut Option<Error>,
    ) -> bool {
        if !self.socket.make_room() {
            return false;
        }
        let len = bytes.len();
        let announced = self.queue(Segment::Mail { fragment, len });
        if let Err(error) = announced.and_then(|()| self.queue_bytes(bytes)) {
            failure.get_or_insert(error);
        }
        true
    }

    /// Returns the next `len` sealed bytes, once all of them have come.
    pub fn take_bytes(&mut self, len: usize) -> Result<Option<Vec<u8>>> {
        let Some(sealed) = self.socket.take(payload::sealed_len(len))? else {
            return Ok(None);
        };
        let mut plain = vec![0; len + TAG_LEN];
        payload::open(&mut self.opener, sealed, &mut plain)?;
        plain.truncate(len);
        Ok(Some(plain))
    }

    /// Returns the bytes of the next packet, once it has come.
    pub fn take_packet(&mut self) -> Result<Option<[u8; LEN]>> {
        let Some(sealed) = self.socket.take(SEALED_LEN)? else {
            return Ok(None);
        };
        open_packet(&mut self.opener, sealed).map(Some)
    }

    pub fn receive<P: Packet>(&mut self) -> Result<Option<P>> {
        self.take_packet()?
            .map(|bytes| P::decode(&bytes))
            .transpose()
    }
}

pub(super) fn open_packet(opener: &mut Opener, sealed: &[u8]) -> Result<[u8; LEN]> {
    let mut plain = [0; SEALED_LEN];
    opener.open(sealed, &mut plain)?;
    Ok(std::array::from_fn(|at| plain[at]))
}

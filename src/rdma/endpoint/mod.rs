//! Endpoints, which read and write each other's arrays by name.
//!
//! The public handles check their arguments on the caller's thread, and give commands to the
//! endpoint's one `worker`. That steps a `session` for each connection.

// From the bottom layer up.
mod completion;
mod marks;
mod ticket;

mod contact;
mod plan;

mod exposures;
mod inbox;

mod session;

mod worker;

mod handle;

mod peer;
mod request;

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

pub(super) use self::{
    completion::{Completion, Promise},
    plan::check_name,
};
use self::{contact::Contact, handle::Handle, inbox::Delivery, worker::Command};
pub use self::{
    exposures::Exposure,
    peer::Peer,
    plan::{Plan, Row},
    request::Request,
};
use super::{
    address::Address,
    connections::Options,
    counters::Counters,
    error::{Error, Result},
    key::{self, Key},
};
use crate::process::{ProcessLocal, lock, report};

/// A message from a peer. From [`Endpoint::next_notification`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// Who has sent it. This end may make requests of it too.
    pub peer: Peer,
    /// The peer's own bytes. Escape them before you show them.
    pub message: Vec<u8>,
}

/// A connection that this end has made.
struct Dialled {
    /// The address and the secret that it was made with.
    target: (Address, [u8; 32]),
    contact: Arc<Contact>,
}

/// Exposes arrays to peers by name, and reads and writes theirs. Its own threads serve the peers,
/// and use no CPU while it is idle. Clones are handles to the same endpoint.
///
/// ```
/// use std::time::Duration;
/// use gdr_window::{Gpu, rdma::{Endpoint, Key, Options, Plan}};
///
/// # let sim = gdr_window::sim::Sim::new()?;
/// let gpu = Gpu::builder()
/// #   .sim(&sim)
///     .open()?;
/// let (cache, local) = (gpu.alloc(1 << 30)?, gpu.alloc(1 << 20)?);
/// let options = Options::new();
/// # let options = options.key(&Key::new(&[1; 32])?);
///
/// let server = Endpoint::listen(&options, &"127.0.0.1:0".parse()?)?;
/// server.expose("kv", &cache)?;
/// let ticket = server.ticket()?; // give it to the peer, and to nobody else
///
/// let peer = Endpoint::new(&options)?.connect(&ticket)?;
/// let rows = [[0, 1 << 29, 4096].into(), [4096, 0, 4096].into()]; // local, remote, length
/// let request = peer.submit(Plan::read().rows("kv", &local, rows).notify("request 7"))?;
/// request.wait(Duration::from_secs(5))?;
///
/// let notification = server.next_notification(Duration::from_secs(1))?;
/// assert_eq!(notification.unwrap().message, b"request 7");
/// server.withdraw("kv")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It closes once it, its peers and its requests have all been dropped, and those requests have
/// ended.
#[derive(Clone, derive_more::Debug)]
#[debug("Endpoint({:?})", self.address())]
pub struct Endpoint {
    options: Options,
    /// The address that it listens on, and the secret of its tickets.
    listening: Option<(SocketAddr, [u8; 32])>,
    dialled: Arc<Mutex<Vec<Dialled>>>,
    handle: ProcessLocal<Arc<Handle>>,
}

impl Endpoint {
    /// An endpoint that does not listen. The peers that it connects to can still use its names.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the process has no thread or descriptor left.
    pub fn new(options: &Options) -> Result<Self> {
        Self::start(options.for_endpoint()?, None)
    }

    /// An endpoint that listens at `address`, for peers that have its [ticket](Self::ticket) or
    /// the shared [key](Key). If the user's key file cannot be used, only the ticket works.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), or the address is in use or not ours.
    pub fn listen(options: &Options, address: &Address) -> Result<Self> {
        Self::start(options.for_endpoint()?, Some(address))
    }

    fn start(options: Options, address: Option<&Address>) -> Result<Self> {
        let mut listening = None;
        let mut port = None;
        if let Some(address) = address {
            let secret = key::random()?;
            let mut keys = vec![Key::of_ticket(&secret)?];
            match options.shared_key() {
                Ok(shared) => keys.insert(0, shared),
                Err(error @ Error::KeyFile { .. }) => {
                    report(move || tracing::warn!(%error, "only the endpoint's ticket will work"))
                }
                Err(error) => return Err(error),
            }
            let bound = options.bind(address, keys)?;
            listening = Some((bound.address(), secret));
            port = Some(Box::new(bound) as _);
        }
        Ok(Self {
            handle: ProcessLocal::new(Arc::new(Handle::start(port, options.settings())?)),
            options,
            listening,
            dialled: Arc::default(),
        })
    }

    /// Returns the address that it listens on, with the port that it got if it asked for 0.
    pub fn address(&self) -> Option<SocketAddr> {
        self.listening.map(|(address, _)| address)
    }

    fn listening(&self) -> Result<&(SocketAddr, [u8; 32])> {
        let reason = "it does not listen, so it has no ticket; give it an address";
        self.listening
            .as_ref()
            .ok_or_else(|| Error::invalid("endpoint", reason))
    }

    /// Returns a string with its address and a secret, for a peer's [`connect`](Self::connect).
    /// **A ticket is a password:** whoever has it can use all that this endpoint exposes, for as
    /// long as it lives.
    ///
    /// # Errors
    ///
    /// It does not listen; or it listens on every address, and so needs
    /// [`ticket_advertising`](Self::ticket_advertising).
    pub fn ticket(&self) -> Result<String> {
        let (address, secret) = self.listening()?;
        if address.ip().is_unspecified() {
            let reason = format!(
                "it listens on every address ({address}), so its ticket must be told which one to advertise"
            );
            return Err(Error::invalid("endpoint", reason));
        }
        Ok(ticket::write(secret, &(*address).into()))
    }

    /// Returns a ticket that names `host`, at which peers reach this endpoint. Unless that has a
    /// port, it gets the endpoint's.
    ///
    /// # Errors
    ///
    /// It does not listen, or `host` is no name or address.
    pub fn ticket_advertising(&self, host: &str) -> Result<String> {
        let (address, secret) = self.listening()?;
        Ok(ticket::write(
            secret,
            &Address::advertised(host, address.port())?,
        ))
    }

    /// Connects to another endpoint. `target` is its ticket, or its address if both have the shared
    /// key. An earlier connection to that target is used again if it has no `Peer`, request or
    /// notification left.
    ///
    /// # Errors
    ///
    /// As for [`Options::connect_to`], or the ticket is damaged.
    pub fn connect(&self, target: &str) -> Result<Peer> {
        self.handle.get()?;
        let (address, key) = ticket::read(target)?;
        let key = key.map_or_else(|| self.options.shared_key(), Ok)?;
        let target = (address, *key.secret());
        let mut dialled = lock(&self.dialled);
        dialled.retain(|dialled| dialled.contact.is_connected());
        // This list and the session hold each contact, and so does all else that uses it.
        let is_spare = |dialled: &&Dialled| {
            dialled.target == target && Arc::strong_count(&dialled.contact) == 2
        };
        if let Some(spare) = dialled.iter().find(is_spare) {
            return Ok(self.peer(spare.contact.clone()));
        }
        drop(dialled);

        let peer = self.dial(&self.options, &target.0, &key)?;
        let contact = peer.contact.clone();
        lock(&self.dialled).push(Dialled { target, contact });
        Ok(peer)
    }

    /// Makes a new connection. `options` are this endpoint's, perhaps with other timeouts.
    pub(super) fn dial(&self, options: &Options, address: &Address, key: &Key) -> Result<Peer> {
        let handle = self.handle.get()?;
        let meter = handle.meter.child();
        let (link, _) = options.dial(address, key, &meter)?;
        let (promise, added) = Promise::new();
        handle.commands.push(Command::Add(link, meter, promise))?;
        let contact = added.wait(Duration::MAX).and_then(Result::ok);
        Ok(self.peer(contact.ok_or(Error::EndpointClosed)?.clone()))
    }

    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    fn peer(&self, contact: Arc<Contact>) -> Peer {
        let handle = self.handle.clone();
        Peer { contact, handle }
    }

    /// Lets every peer read an array under `name`, and with [`Exposure::writable`] write to it too.
    /// This pins nothing, and keeps the array alive until it is withdrawn.
    ///
    /// # Errors
    ///
    /// The name is in use or past a [limit](super::limits), or the endpoint is closed.
    pub fn expose(&self, name: &str, exposure: impl Into<Exposure>) -> Result<()> {
        self.handle.get()?.exposures.insert(name, exposure.into())
    }

    /// Takes a name back, and returns once the network touches its array no more. Requests that are
    /// using it fail. A peer that has stalled in one loses its connection, as with
    /// [`Request::cancel`].
    ///
    /// # Errors
    ///
    /// The name is not exposed, or the endpoint is closed.
    pub fn withdraw(&self, name: &str) -> Result<()> {
        let handle = self.handle.get()?;
        let exposed = handle.exposures.remove(name)?;
        let is_dropped = exposed.is_dropped.clone();
        // If the worker has ended, it has let go of the array.
        _ = handle.commands.push(Command::Withdraw(exposed));
        is_dropped.wait(Duration::MAX);
        Ok(())
    }

    fn notification(&self, (contact, message): Delivery) -> Notification {
        let peer = self.peer(contact);
        Notification { peer, message }
    }

    /// Waits up to `timeout` for the oldest notification, and gives `None` if there is none.
    ///
    /// # Errors
    ///
    /// The endpoint is closed, and has none left.
    pub fn next_notification(&self, timeout: Duration) -> Result<Option<Notification>> {
        let delivery = self.handle.get()?.inbox.next(timeout)?;
        Ok(delivery.map(|delivery| self.notification(delivery)))
    }

    /// [`next_notification`](Self::next_notification) for a task, as with [`std::future::poll_fn`].
    pub fn poll_notification(&self, context: &mut Context) -> Poll<Result<Notification>> {
        let delivery = self.handle.get()?.inbox.poll(context.waker());
        delivery.map_ok(|delivery| self.notification(delivery))
    }

    /// Returns what its handshakes and all of its connections have done so far.
    pub fn counters(&self) -> Counters {
        self.handle.meter.read()
    }

    /// Stops listening, [closes](Peer::close) every connection and withdraws every name. It returns
    /// once the network touches none of their memory.
    pub fn close(&self) {
        if let Ok(handle) = self.handle.get() {
            handle.close();
        }
    }
}

//! Another agent, and our connection to it.
//!
//! NIXL holds its agent's lock during each call, so one that waited for a silent peer would hold up
//! every other. So the first use starts a thread that makes the connection, and requests queue
//! meanwhile.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use super::{
    error::{Error, Result},
    metadata::Metadata,
    posting::Posting,
};
use crate::{
    process::{lock, report, spawn_thread},
    rdma::{
        self, Address, Endpoint, HostArray, Peer, Plan,
        endpoint::{Completion, Promise},
        error::system,
        poll::has_passed,
        protocol::wire::MAX_SMALL,
    },
};

/// How long an address may be silent before the next is tried. One lost packet takes a second.
const REACH_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long the call that sends a notification may wait, in order to tell of a failure.
const NOTIFY_PATIENCE: Duration = Duration::from_secs(1);
/// The resolver and a `tracing` subscriber run on our threads.
const STACK_SIZE: usize = 2 << 20;

enum Connection {
    /// There is none, and the next use dials.
    Absent,
    Dialling {
        since: Instant,
        ended: Arc<Completion<()>>,
        queue: Vec<Arc<Posting>>,
    },
    Open(Peer),
    /// The agent has been removed.
    Closed,
}

struct State {
    connection: Connection,
    /// Why the last connection ended or could not be made, until there is a new one.
    failure: Option<Error>,
    /// The notifications that are not known to have arrived, oldest first.
    notifications: VecDeque<Arc<Posting>>,
    /// Whether the last notification that ended has failed.
    is_losing_notifications: bool,
}

pub(super) struct Remote {
    name: String,
    metadata: Metadata,
    endpoint: Endpoint,
    state: Mutex<State>,
}

impl Remote {
    pub fn new(name: &str, metadata: Metadata, endpoint: &Endpoint) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            metadata,
            endpoint: endpoint.clone(),
            state: Mutex::new(State {
                connection: Connection::Absent,
                failure: None,
                notifications: VecDeque::new(),
                is_losing_notifications: false,
            }),
        })
    }

    fn unreachable(&self, cause: rdma::Error) -> Error {
        Error::Unreachable {
            agent: self.name.clone(),
            cause: cause.into(),
        }
    }

    /// Begins to connect, unless there is a connection or that is under way.
    fn dial_if_needed(self: &Arc<Self>, state: &mut State) -> Result<()> {
        match &state.connection {
            Connection::Closed => return Err(Error::UnknownAgent(self.name.clone())),
            Connection::Open(peer) if !peer.is_connected() => {
                state.failure = Some(self.unreachable(peer.cause()));
            }
            Connection::Open(_) | Connection::Dialling { .. } => return Ok(()),
            Connection::Absent => {}
        }
        let (ending, ended) = Promise::new();
        let remote = self.clone();
        let dial = move || {
            remote.settle(remote.dial());
            ending.keep(Ok(()));
        };
        spawn_thread("gdr-dial", STACK_SIZE, dial).map_err(system("pthread_create"))?;
        state.connection = Connection::Dialling {
            since: Instant::now(),
            ended,
            queue: Vec::new(),
        };
        Ok(())
    }

    /// Tries each address in turn, until the timeout has passed: a peer that has stalled is silent
    /// at all of them. The error is the first that came from a listener, or else the first of all.
    fn dial(&self) -> rdma::Result<Peer> {
        let addresses = &self.metadata.addresses;
        let deadline = Instant::now().checked_add(self.endpoint.options().settings().timeout);
        let mut failures = Vec::new();
        for (index, address) in addresses.iter().enumerate() {
            let has_next = index + 1 < addresses.len();
            match self.dial_at(address, has_next.then_some(REACH_TIMEOUT)) {
                Ok(peer) => return Ok(peer),
                Err(error) => failures.push(error),
            }
            if has_passed(deadline) {
                break;
            }
        }
        let is_absent = |error: &rdma::Error| matches!(error, rdma::Error::Connect { .. });
        Err(failures
            .into_iter()
            .min_by_key(is_absent)
            .unwrap_or(rdma::Error::Ended))
    }

    fn dial_at(&self, address: &Address, reach_timeout: Option<Duration>) -> rdma::Result<Peer> {
        let options = self.endpoint.options().clone().reach_timeout(reach_timeout);
        let peer = self
            .endpoint
            .dial(&options, address, &options.shared_key()?)?;
        let nothing = HostArray::from(Vec::new());
        let asked = peer.submit(Plan::read().whole(&self.metadata.identity, &nothing));
        let Err(error) = asked.and_then(|request| request.wait(Duration::MAX)) else {
            return Ok(peer);
        };
        peer.close();
        Err(match error.reason() {
            rdma::Error::NotExposed { .. } => rdma::Error::Connect {
                address: peer.info().peer,
                reason: "another agent listens there".into(),
                remedy: "if this one has been restarted, remove it and load its new metadata",
            },
            _ => error,
        })
    }

    /// Takes the outcome of dialling, and passes it on to the requests that have queued.
    fn settle(&self, outcome: rdma::Result<Peer>) {
        let outcome = outcome.map_err(|cause| self.unreachable(cause));
        let mut state = lock(&self.state);
        let Connection::Dialling { queue, .. } = &state.connection else {
            drop(state);
            return outcome.iter().for_each(Peer::close);
        };
        queue
            .iter()
            .for_each(|posting| posting.submit(outcome.as_ref()));
        state.failure = outcome.clone().err();
        state.connection = outcome.clone().map_or(Connection::Absent, Connection::Open);
        let agent = self.name.clone();
        report(move || match outcome {
            Ok(peer) => tracing::info!(?agent, info = ?peer.info(), "connected"),
            Err(error) => tracing::warn!("{error}"),
        });
    }

    /// Connects, and waits for that until `patience` after dialling began. It succeeds before the
    /// outcome is known only if the agent has not been found unreachable before.
    pub fn connect(self: &Arc<Self>, patience: Duration) -> Result<()> {
        let mut state = lock(&self.state);
        self.dial_if_needed(&mut state)?;
        if let Connection::Dialling { since, ended, .. } = &state.connection {
            let (ended, time_left) = (ended.clone(), patience.saturating_sub(since.elapsed()));
            drop(state);
            ended.wait(time_left);
            state = lock(&self.state);
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    pub fn submit(self: &Arc<Self>, posting: &Arc<Posting>) -> Result<()> {
        let mut state = lock(&self.state);
        self.dial_if_needed(&mut state)?;
        match &mut state.connection {
            Connection::Dialling { queue, .. } => queue.push(posting.clone()),
            Connection::Open(peer) => posting.submit(Ok(peer)),
            Connection::Absent | Connection::Closed => posting.cancel(),
        }
        Ok(())
    }

    /// Nobody asks what has become of a notification, so a later failure can only be logged. This
    /// therefore waits a little where one is likely: for a new connection, for a long message,
    /// which may not fit the peer's inbox, and after a loss.
    pub fn notify(self: &Arc<Self>, message: Vec<u8>) -> Result<()> {
        self.check_notifications();
        self.connect(NOTIFY_PATIENCE)?;
        let may_fail =
            message.len() as u64 > MAX_SMALL || lock(&self.state).is_losing_notifications;
        let posting = Posting::new(&self.name, Plan::write().notify(message), Vec::new());
        self.submit(&posting)?;
        if may_fail {
            posting.wait(NOTIFY_PATIENCE)?;
        }
        lock(&self.state).notifications.push_back(posting);
        Ok(())
    }

    /// Logs the notifications that have failed, and says whether any are still on their way.
    pub fn check_notifications(&self) -> bool {
        let mut state = lock(&self.state);
        while let Some(outcome) = state.notifications.front().map(|posting| posting.is_done())
            && !matches!(outcome, Ok(false))
        {
            state.notifications.pop_front();
            state.is_losing_notifications = outcome.is_err();
            if let Err(error) = outcome {
                let agent = self.name.clone();
                report(move || {
                    tracing::warn!(?agent, "a notification may have been lost: {error}")
                });
            }
        }
        !state.notifications.is_empty()
    }

    /// Waits until its notifications have ended, which the connection's timeouts ensure, or until
    /// `deadline`.
    pub fn wait_for_notifications(&self, deadline: Option<Instant>) {
        while self.check_notifications() && !has_passed(deadline) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Has a thread of its own close it, once its notifications have ended.
    pub fn close_after_notifications(self: &Arc<Self>) {
        let remote = self.clone();
        let finish = move || {
            remote.wait_for_notifications(None);
            remote.close();
        };
        if spawn_thread("gdr-close", STACK_SIZE, finish).is_err() {
            self.close();
        }
    }

    /// Ends the connection for good, and returns once the network touches no request's memory.
    pub fn close(&self) {
        let connection = mem::replace(&mut lock(&self.state).connection, Connection::Closed);
        match connection {
            Connection::Dialling { queue, .. } => queue.iter().for_each(|posting| posting.cancel()),
            Connection::Open(peer) => peer.close(),
            Connection::Absent | Connection::Closed => {}
        }
        self.check_notifications();
    }
}

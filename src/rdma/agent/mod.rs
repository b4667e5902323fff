//! An endpoint as NIXL uses one. The plug-in in `nixl/` only converts its calls to these.
//!
//! An *agent* has a name, and finds its peers through their *metadata*, which the program carries
//! between them. It exposes each *region* that is registered under a name that it makes up, and
//! turns lists of addresses into rows. It is its own peer for transfers within one agent.

// From the bottom layer up.
mod error;

mod mappings;
mod metadata;
mod pacer;
mod parameters;

mod addresses;
mod memory;

mod regions;

mod posting;

mod remote;
mod transfer;

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use self::{
    addresses::Interfaces, metadata::Metadata, pacer::Pacer, posting::Posting, regions::Regions,
    remote::Remote,
};
pub use self::{
    error::{Error, Result},
    memory::Memory,
    parameters::{PARAMETERS, Parameters},
    regions::RegionId,
    transfer::{Descriptor, Transfer},
};
use super::{Endpoint, Exposure, HostArray, endpoint::check_name};
use crate::process::{PerProcess, ProcessLocal, lock, report};

/// How long an agent that is closing waits for peers to take its last notifications.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    regions: Regions,
    remotes: HashMap<String, Arc<Remote>>,
    /// The remotes that have been removed, and may still have notifications on their way.
    removed: Vec<Weak<Remote>>,
    /// The transfers that may be under way.
    postings: Vec<Weak<Posting>>,
}

impl State {
    fn remote(&self, name: &str) -> Result<Arc<Remote>> {
        let found = self.remotes.get(name).cloned();
        found.ok_or_else(|| Error::UnknownAgent(name.into()))
    }

    fn add_posting(&mut self, posting: &Arc<Posting>) {
        if self.postings.len() == self.postings.capacity() {
            self.postings.retain(|posting| posting.strong_count() > 0);
            self.postings.reserve(self.postings.len());
        }
        self.postings.push(Arc::downgrade(posting));
    }
}

struct Shared {
    name: String,
    metadata: Metadata,
    endpoint: Endpoint,
    state: Mutex<State>,
    inbox_pacer: Pacer,
}

impl Shared {
    /// Ends the transfers that `is_meant` picks, and returns once their memory is free.
    fn cancel(&self, is_meant: impl Fn(&Posting) -> bool) {
        let postings = Vec::from_iter(lock(&self.state).postings.iter().filter_map(Weak::upgrade));
        postings
            .iter()
            .filter(|posting| is_meant(posting))
            .for_each(|posting| posting.cancel());
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        let mut remotes = Vec::from_iter(state.removed.iter().filter_map(Weak::upgrade));
        remotes.extend(mem::take(&mut state.remotes).into_values());
        drop(state);
        let deadline = Some(Instant::now() + CLOSE_PATIENCE);
        remotes
            .iter()
            .for_each(|remote| remote.wait_for_notifications(deadline));
        self.endpoint.close();
        remotes.iter().for_each(|remote| remote.close());
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

static AGENTS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new();

/// Closes every agent, for a process that is about to exit without dropping them. Their last
/// notifications get time to arrive, and their threads stop.
pub fn close_all() {
    let agents = mem::take(&mut *lock(AGENTS.get()));
    agents
        .iter()
        .filter_map(Weak::upgrade)
        .for_each(|agent| agent.close());
}

/// Lets each peer that has the shared [`Key`](super::Key) read and write the memory that is registered, and
/// reaches theirs. Any thread may call it.
pub struct Agent(ProcessLocal<Arc<Shared>>);

impl Agent {
    /// Starts to listen.
    ///
    /// # Errors
    ///
    /// The name is too long; there is no key; or as for [`Endpoint::listen`].
    pub fn new(name: &str, parameters: &Parameters) -> Result<Self> {
        check_name(name)?;
        let key = parameters.options.shared_key()?;
        let interfaces = Interfaces::of_this_machine()?;
        let address = interfaces.choose(parameters.address.as_deref())?;
        let endpoint = Endpoint::listen(&parameters.options.clone().key(&key), &address)?;
        let bound = endpoint.address().ok_or(super::Error::EndpointClosed)?;
        let metadata =
            Metadata::new(interfaces.advertised(bound, parameters.advertise.as_deref())?)?;
        endpoint.expose(&metadata.identity, &HostArray::from(Vec::new()))?;

        // What it advertises may work only from outside.
        let from_here = Metadata {
            addresses: interfaces.advertised(bound, None)?,
            ..metadata.clone()
        };
        let mut state = State::default();
        state
            .remotes
            .insert(name.into(), Remote::new(name, from_here, &endpoint));
        let shared = Arc::new(Shared {
            name: name.into(),
            metadata,
            endpoint,
            state: Mutex::new(state),
            inbox_pacer: Pacer::default(),
        });
        let mut agents = lock(AGENTS.get());
        agents.retain(|agent| agent.strong_count() > 0);
        agents.push(Arc::downgrade(&shared));
        Ok(Self(ProcessLocal::new(shared)))
    }

    /// Returns what a peer's [`add_remote`](Self::add_remote) needs. It holds no secret.
    pub fn metadata(&self) -> String {
        self.0.metadata.to_string()
    }

    /// Lets peers and this agent's transfers reach memory.
    pub fn register(&self, memory: Memory) -> Result<RegionId> {
        let shared = self.0.get()?;
        let name = format!("{}/{}", shared.metadata.identity, memory.name());
        let regions = &mut lock(&shared.state).regions;
        if let Some(id) = regions.register_again(&name) {
            return Ok(id);
        }
        let exposure = Exposure::new(&memory.array).writable(memory.is_writable);
        shared.endpoint.expose(&name, exposure)?;
        Ok(regions.register(name, memory))
    }

    /// Undoes one registration. After the last, the network touches the memory no more, and the
    /// transfers that were using it have failed.
    pub fn deregister(&self, id: RegionId) -> Result<()> {
        let shared = self.0.get()?;
        let Some(region) = lock(&shared.state).regions.deregister(id)? else {
            return Ok(());
        };
        shared.cancel(|posting| posting.regions.contains(&id));
        match shared.endpoint.withdraw(&region.name) {
            Ok(()) | Err(super::Error::EndpointClosed) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns what a peer's [`load_region`](Self::load_region) needs. It holds no secret.
    pub fn region_name(&self, id: RegionId) -> Result<String> {
        let state = lock(&self.0.get()?.state);
        Ok(state.regions.local(id)?.name.clone())
    }

    /// Learns of a peer's region, which starts at `address` there.
    pub fn load_region(&self, name: &str, address: u64) -> Result<RegionId> {
        check_name(name)?;
        Ok(lock(&self.0.get()?.state)
            .regions
            .load(name.into(), address))
    }

    /// Learns of one of its own regions as a peer would, for transfers within this agent.
    pub fn load_own_region(&self, id: RegionId) -> Result<RegionId> {
        let regions = &mut lock(&self.0.get()?.state).regions;
        let region = regions.local(id)?;
        Ok(regions.load(region.name.clone(), region.memory.address()))
    }

    /// Forgets a region that was loaded.
    pub fn unload_region(&self, id: RegionId) -> Result<()> {
        lock(&self.0.get()?.state).regions.unload(id);
        Ok(())
    }

    /// Learns of another agent, in place of any that had its name. Its first use connects to it.
    pub fn add_remote(&self, name: &str, metadata: &[u8]) -> Result<()> {
        let shared = self.0.get()?;
        let remote = Remote::new(name, Metadata::parse(metadata)?, &shared.endpoint);
        self.remove_remote(name)?;
        lock(&shared.state)
            .remotes
            .entry(name.into())
            .or_insert(remote);
        Ok(())
    }

    /// Forgets another agent. Our transfers with it fail, and touch their memory no more. Our
    /// notifications still reach it.
    pub fn remove_remote(&self, name: &str) -> Result<()> {
        let shared = self.0.get()?;
        if name == shared.name {
            return Ok(());
        }
        let Some(remote) = lock(&shared.state).remotes.remove(name) else {
            return Ok(());
        };
        if remote.check_notifications() {
            shared.cancel(|posting| posting.agent == name);
            remote.close_after_notifications();
            let removed = &mut lock(&shared.state).removed;
            removed.retain(|remote| remote.strong_count() > 0);
            removed.push(Arc::downgrade(&remote));
        } else {
            remote.close();
        }
        Ok(())
    }

    /// Waits until another agent is connected. This agent connects to itself only once it needs to.
    pub fn connect(&self, name: &str) -> Result<()> {
        let shared = self.0.get()?;
        if name == shared.name {
            return Ok(());
        }
        let remote = lock(&shared.state).remote(name)?;
        remote.connect(Duration::MAX)
    }

    /// Prepares to move bytes between each local descriptor and the remote one at its index.
    pub fn prepare(
        &self,
        agent: &str,
        is_read: bool,
        local: &[Descriptor],
        remote: &[Descriptor],
    ) -> Result<Transfer> {
        let state = lock(&self.0.get()?.state);
        Transfer::new(&state.regions, agent, is_read, local, remote)
    }

    /// Begins a transfer, without waiting for its peer. That gets `message` once it has succeeded.
    pub fn post(&self, transfer: &mut Transfer, message: Option<&[u8]>) -> Result<()> {
        let shared = self.0.get()?;
        transfer.cancel();
        let message = message
            .map(|message| metadata::sign(&shared.name, message))
            .transpose()?;
        let mut state = lock(&shared.state);
        let remote = state.remote(&transfer.agent)?;
        let posting = transfer.new_posting(&state.regions, message)?;
        state.add_posting(&posting);
        drop(state);
        remote.submit(&posting)?;
        transfer.posting = Some(ProcessLocal::new(posting));
        Ok(())
    }

    /// Sends a notification by itself.
    pub fn notify(&self, agent: &str, message: &[u8]) -> Result<()> {
        let shared = self.0.get()?;
        let remote = lock(&shared.state).remote(agent)?;
        remote.notify(metadata::sign(&shared.name, message)?)
    }

    /// Returns the sender and the message of the oldest notification, if there is one.
    pub fn next_notification(&self) -> Result<Option<(String, Vec<u8>)>> {
        let shared = self.0.get()?;
        while let Some(notification) = shared.endpoint.next_notification(Duration::ZERO)? {
            if let Some(signed) = metadata::read_signed(&notification.message) {
                shared.inbox_pacer.found_something();
                return Ok(Some(signed));
            }
            let peer = notification.peer.info().peer;
            report(
                move || tracing::warn!(%peer, "a notification that is from no agent was dropped"),
            );
        }
        shared.inbox_pacer.found_nothing();
        Ok(None)
    }
}

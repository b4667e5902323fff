//! The memory that an agent has registered, and what it knows of its peers'.

use std::collections::HashMap;

use super::{
    error::{Error, Result},
    memory::Memory,
};

/// Names a region to the agent that gave it out. No number is zero or is used twice, so one that
/// is kept for too long gives an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RegionId(pub u64);

pub(super) struct LocalRegion {
    /// The name under which it is exposed.
    pub name: String,
    pub memory: Memory,
    /// How many times it has been registered, and not deregistered.
    registrations: usize,
}

/// A region as a peer has described it. An agent may be its own peer.
pub(super) struct RemoteRegion {
    pub name: String,
    pub address: u64,
}

#[derive(Default)]
pub(super) struct Regions {
    local: HashMap<RegionId, LocalRegion>,
    local_by_name: HashMap<String, RegionId>,
    remote: HashMap<RegionId, RemoteRegion>,
    last_id: u64,
}

impl Regions {
    fn next_id(&mut self) -> RegionId {
        self.last_id += 1;
        RegionId(self.last_id)
    }

    /// Counts one more registration, if there is a region of this name.
    pub fn register_again(&mut self, name: &str) -> Option<RegionId> {
        let id = *self.local_by_name.get(name)?;
        self.local.get_mut(&id)?.registrations += 1;
        Some(id)
    }

    pub fn register(&mut self, name: String, memory: Memory) -> RegionId {
        let id = self.next_id();
        self.local_by_name.insert(name.clone(), id);
        self.local.insert(
            id,
            LocalRegion {
                name,
                memory,
                registrations: 1,
            },
        );
        id
    }

    /// Counts one registration less. After the last, it removes the region and returns it.
    pub fn deregister(&mut self, id: RegionId) -> Result<Option<LocalRegion>> {
        let region = self.local.get_mut(&id).ok_or(Error::UnknownRegion)?;
        region.registrations -= 1;
        if region.registrations > 0 {
            return Ok(None);
        }
        self.local_by_name.remove(&region.name);
        Ok(self.local.remove(&id))
    }

    pub fn load(&mut self, name: String, address: u64) -> RegionId {
        let id = self.next_id();
        self.remote.insert(id, RemoteRegion { name, address });
        id
    }

    pub fn unload(&mut self, id: RegionId) {
        self.remote.remove(&id);
    }

    pub fn local(&self, id: RegionId) -> Result<&LocalRegion> {
        self.local.get(&id).ok_or(Error::UnknownRegion)
    }

    pub fn remote(&self, id: RegionId) -> Result<&RemoteRegion> {
        self.remote.get(&id).ok_or(Error::UnknownRegion)
    }
}

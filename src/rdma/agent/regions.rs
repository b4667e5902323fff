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

/// A region as any agent addresses it.
pub(super) struct Region {
    /// The name under which its owner has exposed it.
    pub name: String,
    pub address: u64,
}

pub(super) struct Registration {
    pub region: Region,
    pub memory: Memory,
    /// How many times it has been registered, and not deregistered.
    count: usize,
}

/// The GPU or the host, the address and the length.
type Place = ((usize, u64), u64);

fn place_of(memory: &Memory) -> Place {
    (memory.array.location(), memory.array.len())
}

#[derive(Default)]
pub(super) struct Regions {
    ours: HashMap<RegionId, Registration>,
    newest_at: HashMap<Place, RegionId>,
    theirs: HashMap<RegionId, Region>,
    last_id: u64,
}

impl Regions {
    pub fn next_id(&mut self) -> RegionId {
        self.last_id += 1;
        RegionId(self.last_id)
    }

    /// Counts one more registration of memory that is registered already. NIXL refuses metadata
    /// that gives one range two names.
    pub fn register_again(&mut self, memory: &Memory) -> Option<RegionId> {
        let id = *self.newest_at.get(&place_of(memory))?;
        let older = self.ours.get_mut(&id)?;
        if older.memory.is_writable != memory.is_writable || older.memory.array.check().is_err() {
            return None;
        }
        older.count += 1;
        Some(id)
    }

    pub fn register(&mut self, id: RegionId, name: String, memory: Memory) {
        self.newest_at.insert(place_of(&memory), id);
        let address = memory.address();
        let registration = Registration {
            region: Region { name, address },
            memory,
            count: 1,
        };
        self.ours.insert(id, registration);
    }

    /// Counts one registration less, and returns the last one.
    pub fn deregister(&mut self, id: RegionId) -> Result<Option<Registration>> {
        let registration = self.ours.get_mut(&id).ok_or(Error::UnknownRegion)?;
        registration.count -= 1;
        if registration.count > 0 {
            return Ok(None);
        }
        let place = place_of(&registration.memory);
        if self.newest_at.get(&place) == Some(&id) {
            self.newest_at.remove(&place);
        }
        Ok(self.ours.remove(&id))
    }

    pub fn load(&mut self, region: Region) -> RegionId {
        let id = self.next_id();
        self.theirs.insert(id, region);
        id
    }

    pub fn unload(&mut self, id: RegionId) {
        self.theirs.remove(&id);
    }

    pub fn local(&self, id: RegionId) -> Result<&Registration> {
        self.ours.get(&id).ok_or(Error::UnknownRegion)
    }

    /// An agent may be its own peer, so this finds its own regions too.
    pub fn remote(&self, id: RegionId) -> Result<&Region> {
        let own = || Ok(&self.local(id)?.region);
        self.theirs.get(&id).map_or_else(own, Ok)
    }
}

//! The arrays that an endpoint has exposed, by name.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex},
};

use super::{
    completion::{Completion, Promise},
    plan::check_name,
};
use crate::{
    StreamMark,
    process::lock,
    rdma::{
        error::{Error, Result},
        limits,
        memory::Array,
        protocol::wire::{Listing, Refusal, RemotePart},
    },
};

/// An array, and what peers may do with it. Give it to
/// [`Endpoint::expose`](super::Endpoint::expose). By default they may only read it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Exposure {
    pub(super) array: Array,
    is_writable: bool,
    pub(super) marks: Vec<StreamMark>,
}

impl Exposure {
    /// Lets peers read `array`.
    pub fn new(array: impl Into<Array>) -> Self {
        Self {
            array: array.into(),
            is_writable: false,
            marks: Vec::new(),
        }
    }

    /// Whether they may also write to it.
    pub fn writable(mut self, is_writable: bool) -> Self {
        self.is_writable = is_writable;
        self
    }

    /// Makes their requests wait until this work has ended.
    pub fn after(mut self, mark: StreamMark) -> Self {
        self.marks.push(mark);
        self
    }
}

impl<A: Into<Array>> From<A> for Exposure {
    fn from(array: A) -> Self {
        Self::new(array)
    }
}

/// An exposure under its name. Each request that uses it holds it, so once it has been dropped,
/// nothing touches the array.
pub(super) struct Exposed {
    pub exposure: Exposure,
    pub is_dropped: Arc<Completion<()>>,
    /// Fields drop in order, so this is last.
    _dropping: Promise<()>,
}

/// It is `None` once the endpoint has closed.
pub(super) struct Exposures(Mutex<Option<BTreeMap<String, Arc<Exposed>>>>);

impl Exposures {
    pub fn new() -> Self {
        Self(Mutex::new(Some(BTreeMap::new())))
    }

    pub fn insert(&self, name: &str, exposure: Exposure) -> Result<()> {
        check_name(name)?;
        exposure.array.check()?;
        let mut table = lock(&self.0);
        let table = table.as_mut().ok_or(Error::EndpointClosed)?;
        if table.contains_key(name) {
            let reason = format!("{name:?} is exposed already; withdraw it first");
            return Err(Error::invalid("name", reason));
        }
        if table.len() == limits::NAMES {
            let reason = format!("{} are exposed already, which is the limit", limits::NAMES);
            return Err(Error::invalid("name", reason));
        }
        let (_dropping, is_dropped) = Promise::new();
        let exposed = Exposed {
            exposure,
            is_dropped,
            _dropping,
        };
        table.insert(name.into(), Arc::new(exposed));
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<Arc<Exposed>> {
        let removed = lock(&self.0)
            .as_mut()
            .ok_or(Error::EndpointClosed)?
            .remove(name);
        removed.ok_or_else(|| Error::NotExposed { name: name.into() })
    }

    pub fn close(&self) {
        let table = mem::take(&mut *lock(&self.0));
        drop(table);
    }

    pub fn list(&self) -> Vec<Listing> {
        let listing = |(name, exposed): (&String, &Arc<Exposed>)| Listing {
            name: name.clone(),
            len: exposed.exposure.array.len(),
            is_writable: exposed.exposure.is_writable,
        };
        lock(&self.0).iter().flatten().map(listing).collect()
    }

    /// Returns the exposure of each part, if the request may do all that it asks.
    pub fn admit(&self, parts: &[RemotePart], is_read: bool) -> Result<Vec<Arc<Exposed>>, Refusal> {
        let table = lock(&self.0);
        let admit = |(part, asked): (u32, &RemotePart)| {
            let found = table.as_ref().and_then(|table| table.get(&asked.name));
            let exposed = found.ok_or(Refusal::UnknownName { part })?;
            let len = exposed.exposure.array.len();
            if !is_read && !exposed.exposure.is_writable {
                Err(Refusal::ReadOnly { part })
            } else if asked.extent > len || asked.is_whole && asked.extent != len {
                Err(Refusal::Size { part, len })
            } else {
                Ok(exposed.clone())
            }
        };
        (0..).zip(parts).map(admit).collect()
    }
}

//! A request that is prepared once, and may be posted many times.

use std::{collections::HashMap, sync::Arc};

use super::{
    error::{Error, Result},
    pacer::Pacer,
    posting::Posting,
    regions::{RegionId, Regions},
};
use crate::{
    process::ProcessLocal,
    rdma::{Plan, Row},
};

/// One range of a region. It has the layout of NIXL's descriptor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Descriptor {
    /// Its first byte, as its owner addresses that.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
    /// The program's number for its GPU. The region has the GPU itself, so this is not read.
    pub device: u64,
    /// The region that holds it.
    pub region: RegionId,
}

/// The rows between one local region and one remote one.
struct Part {
    local: RegionId,
    remote: RegionId,
    rows: Vec<Row>,
}

/// From [`Agent::prepare`](super::Agent::prepare). Dropping it cancels it.
pub struct Transfer {
    pub(super) agent: String,
    is_read: bool,
    parts: Vec<Part>,
    pacer: Pacer,
    pub(super) posting: Option<ProcessLocal<Arc<Posting>>>,
}

impl Transfer {
    pub(super) fn new(
        regions: &Regions,
        agent: &str,
        is_read: bool,
        local: &[Descriptor],
        remote: &[Descriptor],
    ) -> Result<Self> {
        let is_paired = |(ours, theirs): (&Descriptor, &Descriptor)| ours.len == theirs.len;
        if local.len() != remote.len() || !local.iter().zip(remote).all(is_paired) {
            return Err(Error::invalid(
                "transfer",
                "its two lists differ in a length",
            ));
        }
        let pairs = Vec::from_iter(local.iter().zip(remote));
        let mut parts = Vec::new();
        let mut indices = HashMap::new();
        let ids = |(ours, theirs): &(&Descriptor, &Descriptor)| (ours.region, theirs.region);
        for pairs in pairs.chunk_by(|first, second| ids(first) == ids(second)) {
            let (local, remote) = ids(&pairs[0]);
            let ours = regions.local(local)?;
            if is_read && !ours.memory.is_writable {
                return Err(Error::invalid(
                    "transfer",
                    "it reads into memory that is read-only",
                ));
            }
            let starts = [ours.memory.address(), regions.remote(remote)?.address];
            // An address before its region gives an offset past any array's end.
            let row = |(ours, theirs): &(&Descriptor, &Descriptor)| Row {
                local_offset: ours.address.wrapping_sub(starts[0]),
                remote_offset: theirs.address.wrapping_sub(starts[1]),
                len: ours.len,
            };
            let index = *indices.entry((local, remote)).or_insert_with(|| {
                parts.push(Part {
                    local,
                    remote,
                    rows: Vec::new(),
                });
                parts.len() - 1
            });
            parts[index]
                .rows
                .extend(pairs.iter().map(row).filter(|row| row.len > 0));
        }
        Ok(Self {
            agent: agent.into(),
            is_read,
            parts,
            pacer: Pacer::default(),
            posting: None,
        })
    }

    /// Returns a new request for it, if all of its regions are still there.
    pub(super) fn new_posting(
        &self,
        regions: &Regions,
        message: Option<Vec<u8>>,
    ) -> Result<Arc<Posting>> {
        let mut plan = if self.is_read {
            Plan::read()
        } else {
            Plan::write()
        };
        for Part {
            local,
            remote,
            rows,
        } in &self.parts
        {
            let array = &regions.local(*local)?.memory.array;
            plan = plan.rows(&regions.remote(*remote)?.name, array, rows.clone());
        }
        if let Some(message) = message {
            plan = plan.notify(message);
        }
        let used = self.parts.iter().map(|part| part.local).collect();
        Ok(Posting::new(&self.agent, plan, used))
    }

    /// Whether it has succeeded since it was last posted. `false` means that it is under way.
    ///
    /// # Errors
    ///
    /// It has failed, or has not been posted. The network then touches its memory no more.
    pub fn is_done(&self) -> Result<bool> {
        let unposted = || Error::invalid("transfer", "it has not been posted");
        let is_done = self
            .posting
            .as_ref()
            .ok_or_else(unposted)?
            .get()?
            .is_done()?;
        if is_done {
            self.pacer.found_something();
        } else {
            self.pacer.found_nothing();
        }
        Ok(is_done)
    }

    /// Ends it, and returns once the network touches its memory no more.
    pub(super) fn cancel(&mut self) {
        if let Some(Ok(posting)) = self.posting.take().map(ProcessLocal::into_inner) {
            posting.cancel();
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.cancel();
    }
}

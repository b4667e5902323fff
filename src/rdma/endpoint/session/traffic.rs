//! What the requests of both ends share on one connection.

use std::{collections::HashMap, sync::Arc, time::Instant};

use super::{flows::Flows, turns::FlowId};
use crate::rdma::{
    endpoint::contact::Contact,
    protocol::{Mail, wire::MAX_SMALL},
};

pub(super) struct Traffic {
    pub mail: Mail,
    pub flows: Flows,
    /// The requests whose memory a call of the program is waiting to get back, and since when.
    pub recalls: HashMap<FlowId, Instant>,
    pub contact: Arc<Contact>,
}

impl Traffic {
    /// Stops a request's flow for a call of the program.
    pub fn recall(&mut self, id: FlowId) {
        self.recalls.entry(id).or_insert_with(Instant::now);
        self.flows.stop(id);
    }

    /// Counts a request that has ended. `moved` is its length, if it has succeeded.
    pub fn count(&self, moved: Option<u64>, is_inbound: bool) {
        self.contact.meter.count(|counters| {
            counters.requests += 1;
            match moved {
                None => counters.failures += 1,
                Some(len) if is_inbound => counters.bytes_received += len,
                Some(len) => counters.bytes_sent += len,
            }
        });
    }
}

/// Returns the class of a request of `len` bytes, as an index. Each class has room of its own, so a
/// small request never waits for a large one to end.
pub(super) fn class_of(len: u64) -> usize {
    usize::from(len > MAX_SMALL)
}

/// The requests of one class that are open on the wire, and the bytes of their letters.
#[derive(Clone, Copy, Default)]
pub(super) struct Open {
    pub count: usize,
    pub bytes: usize,
}

impl Open {
    pub fn add(&mut self, letter_len: usize) {
        self.count += 1;
        self.bytes += letter_len;
    }

    pub fn remove(&mut self, letter_len: usize) {
        self.count -= 1;
        self.bytes -= letter_len;
    }
}

//! What any thread may know of one of an endpoint's connections.

use std::sync::{Arc, OnceLock};

use super::completion::Completion;
use crate::rdma::{counters::Meter, error::Error, transport::ConnectionInfo};

pub(super) struct Contact {
    /// The endpoint never uses a number twice.
    pub number: u64,
    pub info: ConnectionInfo,
    pub meter: Meter,
    /// Why the connection has ended. It is set before any request fails for that.
    pub cause: OnceLock<Arc<Error>>,
    /// It is set once the connection has let go of all memory.
    pub ending: Arc<Completion<()>>,
}

impl Contact {
    pub fn is_connected(&self) -> bool {
        self.cause.get().is_none() && !self.ending.is_done()
    }

    /// Returns why it has ended. If it had no cause yet, this side has closed it.
    pub fn cause(&self) -> &Arc<Error> {
        self.cause.get_or_init(|| Error::Cancelled.into())
    }
}

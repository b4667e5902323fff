//! The other end of one of an endpoint's connections.

use std::{
    hash::{Hash, Hasher},
    ptr,
    sync::Arc,
    time::Duration,
};

use super::{
    completion::Promise, contact::Contact, handle::Handle, plan::Plan, request::Request,
    session::Call, worker::Command,
};
use crate::{
    process::ProcessLocal,
    rdma::{
        counters::Counters,
        error::{Error, Result},
        memory::Array,
        protocol::wire::Listing,
        transport::ConnectionInfo,
    },
};

/// Another endpoint that is connected to ours. Either end may make requests, from any thread.
///
/// Clones are handles to the same connection, and are equal. Dropping them does not end it, since
/// the peer may go on using it.
#[derive(Clone, derive_more::Debug)]
#[debug("Peer({})", contact.info.peer)]
pub struct Peer {
    pub(super) contact: Arc<Contact>,
    pub(super) handle: ProcessLocal<Arc<Handle>>,
}

impl Peer {
    /// Begins a request. It does not wait for the peer, or for any stream. Requests have no order
    /// among themselves.
    ///
    /// # Errors
    ///
    /// The plan is past one of the [limits](crate::rdma::limits), a row does not fit its local
    /// array, or the endpoint is closed. Any other failure is the request's.
    pub fn submit(&self, plan: Plan) -> Result<Request> {
        self.handle.get()?;
        let prepared = plan.prepare()?;
        self.begin(|contact, promise| Call::new(prepared, contact, promise))
    }

    fn begin(
        &self,
        call: impl FnOnce(Arc<Contact>, Promise<Vec<Listing>>) -> Call,
    ) -> Result<Request> {
        let handle = self.handle.get()?;
        let id = handle.next_id();
        let (promise, completion) = Promise::new();
        handle
            .commands
            .push(Command::Submit(id, call(self.contact.clone(), promise)))?;
        Ok(Request {
            id,
            completion: ProcessLocal::new(completion),
            contact: self.contact.clone(),
            handle: self.handle.clone(),
        })
    }

    /// Begins to copy all of the peer's array `name` to `local`.
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit).
    pub fn read(&self, name: &str, local: impl Into<Array>) -> Result<Request> {
        self.submit(Plan::read().whole(name, local))
    }

    /// Begins to copy all of `local` to the peer's array `name`.
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit).
    pub fn write(&self, name: &str, local: impl Into<Array>) -> Result<Request> {
        self.submit(Plan::write().whole(name, local))
    }

    /// Begins to send a notification by itself.
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit).
    pub fn notify(&self, message: impl Into<Vec<u8>>) -> Result<Request> {
        self.submit(Plan::write().notify(message))
    }

    /// Asks the peer what it has exposed, and waits for the answer. The names are sorted.
    ///
    /// # Errors
    ///
    /// The connection has ended, or the peer does not answer within the timeout.
    pub fn names(&self) -> Result<Vec<Listing>> {
        let request = self.begin(Call::listing)?;
        request.wait(Duration::MAX)?;
        let names = request.completion.wait(Duration::ZERO).transpose()?;
        Ok(names.cloned().unwrap_or_default())
    }

    /// Returns the connection's addresses and its transport.
    pub fn info(&self) -> &ConnectionInfo {
        &self.contact.info
    }

    /// Returns what the connection has done so far. A request counts once it has ended.
    pub fn counters(&self) -> Counters {
        self.contact.meter.read()
    }

    /// Whether the connection has not been found to have ended. After that, connect again.
    pub fn is_connected(&self) -> bool {
        self.handle.get().is_ok() && self.contact.is_connected()
    }

    /// Returns why the connection has ended, which it must have.
    pub(in crate::rdma) fn cause(&self) -> Error {
        let cause = self.contact.cause().clone();
        Error::Request { cause }
    }

    /// Whether a request has failed because the connection has ended.
    pub(in crate::rdma) fn has_ended_with(&self, error: &Error) -> bool {
        let cause = self.contact.cause.get();
        cause.is_some_and(|cause| ptr::eq(&**cause, error.reason()))
    }

    /// Ends the connection, and returns once the network touches none of its requests' memory.
    /// Those that are under way fail, but notifications get a second to arrive.
    pub fn close(&self) {
        if let Ok(handle) = self.handle.get() {
            _ = handle
                .commands
                .push(Command::Disconnect(self.contact.clone()));
            self.contact.ending.wait(Duration::MAX);
        }
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.contact, &other.contact)
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.contact.number.hash(hasher);
    }
}

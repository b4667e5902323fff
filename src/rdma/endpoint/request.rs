//! A request that is under way.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{completion::Completion, contact::Contact, handle::Handle, worker::Command};
use crate::{
    process::ProcessLocal,
    rdma::{
        error::{Error, Result},
        protocol::wire::Listing,
    },
};

/// A read, a write or a notification that is under way. Wait for it, or `.await` it. Clones are
/// handles to the same request.
///
/// If it is dropped, it runs on and keeps its arrays alive. Once it has ended in any way, the
/// network touches them no more. After a failure, each byte of its destination is either as it was,
/// or as the request would have left it.
#[derive(Clone, derive_more::Debug)]
#[debug("Request(done: {})", self.is_done())]
pub struct Request {
    pub(super) id: u64,
    pub(super) completion: ProcessLocal<Arc<Completion<Vec<Listing>>>>,
    pub(super) contact: Arc<Contact>,
    pub(super) handle: ProcessLocal<Arc<Handle>>,
}

impl Request {
    /// Whether it has ended, with success or not.
    pub fn is_done(&self) -> bool {
        self.completion.is_done()
    }

    /// Waits for up to `timeout`. After success, kernels at the receiving end see the bytes.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`] means that it is still under way. [`Error::Request`] means that it has
    /// failed, and [`reason`](Error::reason) says why.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let outcome =
            ProcessLocal::get(&self.completion)?
                .wait(timeout)
                .ok_or(Error::TimedOut {
                    awaited: "the request to end",
                    waited: timeout,
                })?;
        outcome.map(drop)
    }

    /// Ends it, and says whether that has made it fail. If not, it had ended, or its notification
    /// was on its way.
    ///
    /// This waits for the parts that are on the wire. If the peer meanwhile stays silent for a
    /// tenth of the [timeout](crate::rdma::Options::timeout), within 1 to 5 seconds, the
    /// connection ends. A write's bytes that such a peer already holds may still land.
    pub fn cancel(&self) -> bool {
        let (Ok(handle), false) = (self.handle.get(), self.is_done()) else {
            return false;
        };
        _ = handle
            .commands
            .push(Command::Cancel(self.contact.clone(), self.id));
        let outcome = self.wait(Duration::MAX);
        outcome.is_err_and(|error| matches!(error.reason(), Error::Cancelled))
    }
}

impl Future for Request {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        ProcessLocal::get(&self.completion)?
            .poll(context.waker())
            .map_ok(drop)
    }
}

//! Waiting for a lease without blocking a thread.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use super::core::{Leasable, LeaseCore, Request};
use crate::{
    error::{Error, Result},
    process::ProcessLocal,
};

type PollFn<L> = Box<dyn FnMut(&Waker) -> Poll<Result<L>> + Send + Sync>;

/// A lease that is waited for without blocking. It is a [`Future`] that needs no particular
/// runtime.
///
/// It joins the same fair queue as the blocking calls when it is first polled, and fails as they
/// do, with [`Error::Leased`] once the [timeout](crate::GpuBuilder::timeout) has passed since its
/// creation. Dropping it cancels it. It keeps its buffer alive until then, or until it is ready.
///
/// A poll never waits for another lease, a swap or BAR1 space. It may unmap and map slots, which
/// takes tens of microseconds with the `driver` back end and as long as your registrar takes for a
/// NIC. Wakers are called on a thread that the library starts for a GPU's first request.
///
/// ```
/// # async fn demo(buffer: &gdr_window::Buffer) -> gdr_window::Result<()> {
/// let lease = buffer.request_lease(0..4096).await?;
/// lease.publish_u32(0, 1)
/// # }
/// ```
///
/// For an event loop of your own, make a [`Waker`] that writes to an eventfd or a pipe, and poll
/// again when that can be read.
#[derive(derive_more::Debug)]
#[must_use = "nothing is leased until the request is polled"]
#[debug("LeaseRequest(pending: {})", poll.is_some())]
pub struct LeaseRequest<L> {
    /// `None` once it has been ready.
    poll: ProcessLocal<Option<PollFn<L>>>,
}

impl<L: 'static> LeaseRequest<L> {
    pub(crate) fn new<P: Leasable>(
        request: Result<Request<P>>,
        wrap: fn(LeaseCore<P>) -> L,
    ) -> Self {
        let mut request = request.map_err(Some);
        let poll = move |waker: &Waker| match &mut request {
            Ok(request) => request.poll(waker).map_ok(wrap),
            Err(error) => Poll::Ready(Err(error.take().unwrap_or_else(finished))),
        };
        Self {
            poll: ProcessLocal::new(Some(Box::new(poll))),
        }
    }
}

fn finished() -> Error {
    Error::invalid(
        "lease request",
        "it has given its result already; make a new request",
    )
}

impl<L> Future for LeaseRequest<L> {
    type Output = Result<L>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<L>> {
        self.poll.get()?;
        let lease = ready!(self.poll.as_mut().ok_or_else(finished)?(context.waker()));
        *self.poll = None;
        Poll::Ready(lease)
    }
}

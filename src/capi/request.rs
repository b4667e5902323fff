//! Waiting for a lease in an event loop.

use std::{
    ffi::c_int,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll},
};

use super::{
    arguments::{create, create_some, release, required, span},
    buffer::{buffer_of, gdrw_buffer},
    event_fd::EventFd,
    lease::gdrw_lease,
    nic::{gdrw_nic_lease, gdrw_nic_range},
    status::{Result, gdrw_status},
};
use crate::{Lease, nic::NicLease};

struct Request<L> {
    future: Pin<Box<dyn Future<Output = crate::Result<L>> + Send>>,
    /// It is readable while the request should be polled.
    event: EventFd,
}

impl<L> Request<L> {
    fn new(
        future: impl Future<Output = crate::Result<L>> + Send + 'static,
        out_fd: Option<&mut MaybeUninit<c_int>>,
    ) -> Result<Self> {
        let event = EventFd::new()?;
        required("out_fd", out_fd)?.write(event.raw());
        Ok(Self {
            future: Box::pin(future),
            event,
        })
    }

    fn poll(&mut self) -> Result<Option<L>> {
        self.event.reset()?;
        let waker = self.event.waker()?;
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(lease) => Ok(Some(lease?)),
            Poll::Pending => Ok(None),
        }
    }
}

/// Turns the lease of a request into another type.
fn converted<A, B: From<A>>(
    mut request: crate::LeaseRequest<A>,
) -> impl Future<Output = crate::Result<B>> {
    std::future::poll_fn(move |context| Pin::new(&mut request).poll(context).map_ok(B::from))
}

/// A lease that an event loop is waiting for. It keeps its buffer alive. Use it from one thread at
/// a time.
pub struct gdrw_lease_request(Request<Lease>);

/// `gdrw_buffer_lease` that does not block. Call `gdrw_lease_request_poll` whenever `out_fd` is
/// readable, as it is at first. That descriptor belongs to the request: do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_request_lease(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease_request>>,
    out_fd: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    create(out, || {
        Request::new(buffer_of(buffer)?.request_lease(span(offset, len)?), out_fd)
            .map(gdrw_lease_request)
    })
}

/// `gdrw_buffer_request_lease` for a contiguous lease.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_buffer_request_lease_contiguous(
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_lease_request>>,
    out_fd: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    create(out, || {
        let request = buffer_of(buffer)?.request_lease_contiguous(span(offset, len)?);
        Request::new(converted(request), out_fd).map(gdrw_lease_request)
    })
}

/// Gives the lease, or `GDRW_OK` and null if its turn has not come. It fails as the blocking call
/// does, once `timeout_ms` has passed since the request was made. After a lease or an error, drop
/// the request.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_request_poll(
    request: Option<&mut gdrw_lease_request>,
    out: Option<&mut MaybeUninit<*mut gdrw_lease>>,
) -> gdrw_status {
    create_some(out, || {
        Ok(required("request", request)?
            .0
            .poll()?
            .map(gdrw_lease::OfBuffer))
    })
}

/// Cancels the request if it still waits. Take its descriptor out of your event loop first.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_lease_request_drop(request: Option<Box<gdrw_lease_request>>) {
    release(request);
}

/// As `gdrw_lease_request`, for a NIC lease.
pub struct gdrw_nic_lease_request(Request<NicLease>);

/// `gdrw_nic_range_lease` that does not block, as `gdrw_buffer_request_lease` describes.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_range_request_lease(
    range: Option<&gdrw_nic_range>,
    offset: u64,
    len: u64,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease_request>>,
    out_fd: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    create(out, || {
        let request = required("range", range)?
            .0
            .request_lease(span(offset, len)?);
        Request::new(request, out_fd).map(gdrw_nic_lease_request)
    })
}

/// As `gdrw_lease_request_poll`. Your registrar may be called.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_request_poll(
    request: Option<&mut gdrw_nic_lease_request>,
    out: Option<&mut MaybeUninit<*mut gdrw_nic_lease>>,
) -> gdrw_status {
    create_some(out, || {
        Ok(required("request", request)?.0.poll()?.map(gdrw_nic_lease))
    })
}

/// As `gdrw_lease_request_drop`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_nic_lease_request_drop(request: Option<Box<gdrw_nic_lease_request>>) {
    release(request);
}

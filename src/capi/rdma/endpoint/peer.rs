//! An endpoint's peers, and requests of them.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    pin::Pin,
    task::Context,
};

use super::plan::gdrw_plan;
use crate::{
    capi::{
        arguments::{Growable, create, give, millis, release, required},
        event_fd::EventFd,
        rdma::reports::{gdrw_connection_info, gdrw_counters},
        status::{gdrw_status, run},
    },
    rdma::{Peer, Request},
};

/// Another endpoint that is connected to ours. Either end may make requests.
#[derive(Clone)]
pub struct gdrw_peer {
    pub(super) peer: Peer,
    pub(super) event: EventFd,
}

/// A request that is under way. Once it has ended in any way, the network touches its arrays no
/// more. After a failure, some of its bytes may have moved.
pub struct gdrw_request(Request);

/// Begins a request, and waits for nothing. The plan can be submitted again. Requests have no order
/// among themselves. An unknown name, a row out of the peer's range or a forbidden write fails the
/// request before any byte moves, and leaves the connection usable.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_peer_submit(
    peer: Option<&gdrw_peer>,
    plan: Option<&gdrw_plan>,
    out: Option<&mut MaybeUninit<*mut gdrw_request>>,
) -> gdrw_status {
    create(out, || {
        let gdrw_peer { peer, event } = required("peer", peer)?;
        let waker = event.waker()?;
        let mut request = peer.submit(required("plan", plan)?.0.clone())?;
        if Pin::new(&mut request)
            .poll(&mut Context::from_waker(&waker))
            .is_ready()
        {
            waker.wake();
        }
        Ok(gdrw_request(request))
    })
}

/// Waits for up to `timeout_ms`, and gives the request's outcome. After success, kernels at the
/// receiving end see the bytes. If it is still under way, this gives `GDRW_ERROR_TIMED_OUT`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_request_wait(
    request: Option<&gdrw_request>,
    timeout_ms: u32,
) -> gdrw_status {
    run(|| Ok(required("request", request)?.0.wait(millis(timeout_ms))?))
}

/// Gives 1 if it has ended, with success or not, and else 0.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_request_is_done(
    request: Option<&gdrw_request>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    give(out, || Ok(required("request", request)?.0.is_done().into()))
}

/// Ends it, unless it has ended. `gdrw_request_wait` then says how. This waits for the parts that
/// are on the wire. If the peer meanwhile stays silent for a tenth of `timeout_ms`, within 1 to 5
/// seconds, the connection ends.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_request_cancel(request: Option<&gdrw_request>) -> gdrw_status {
    run(|| required("request", request).map(|request| _ = request.0.cancel()))
}

/// Ends the handle. The request runs on.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_request_drop(request: Option<Box<gdrw_request>>) {
    release(request);
}

/// Asks the peer what it has exposed, and calls `each` for every name, in order. A name is the
/// peer's own `name_len` bytes of UTF-8, which a zero byte follows. It lasts during that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_peer_names(
    peer: Option<&gdrw_peer>,
    each: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            name: *const c_char,
            name_len: usize,
            len: u64,
            is_writable: c_int,
        ),
    >,
    context: *mut c_void,
) -> gdrw_status {
    run(|| {
        let each = required("each", each)?;
        for listing in required("peer", peer)?.peer.names()? {
            let name = listing.name + "\0";
            // SAFETY: the caller vouches for the function and its context.
            unsafe {
                each(
                    context,
                    name.as_ptr().cast(),
                    name.len() - 1,
                    listing.len,
                    listing.is_writable.into(),
                )
            };
        }
        Ok(())
    })
}

/// Gives the connection's addresses and its transport.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_peer_info(
    peer: Option<&gdrw_peer>,
    out: *mut gdrw_connection_info,
    out_size: usize,
) -> gdrw_status {
    // SAFETY: the caller vouches for the bytes.
    run(|| unsafe {
        gdrw_connection_info::from(required("peer", peer)?.peer.info()).export(out, out_size)
    })
}

/// Gives what the connection has done so far. A request counts once it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_peer_counters(
    peer: Option<&gdrw_peer>,
    out: *mut gdrw_counters,
    out_size: usize,
) -> gdrw_status {
    // SAFETY: the caller vouches for the bytes.
    run(|| unsafe {
        gdrw_counters::from(required("peer", peer)?.peer.counters()).export(out, out_size)
    })
}

/// Gives 0 once the connection has been found to have ended, and else 1.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_peer_is_connected(
    peer: Option<&gdrw_peer>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    give(out, || {
        Ok(required("peer", peer)?.peer.is_connected().into())
    })
}

/// Ends the connection, and returns once the network touches none of its requests' memory. Those
/// that are under way fail, but notifications get a second to arrive. The handle stays.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_peer_disconnect(peer: Option<&gdrw_peer>) -> gdrw_status {
    run(|| required("peer", peer).map(|peer| peer.peer.close()))
}

/// Ends the handle, and not the connection, since the peer may go on using that.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_peer_drop(peer: Option<Box<gdrw_peer>>) {
    release(peer);
}

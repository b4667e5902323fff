//! Endpoints, which read and write each other's arrays by name.

mod peer;
mod plan;

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    task::{Context, Poll},
};

use self::{
    peer::gdrw_peer,
    plan::{array_of, gdrw_array, gdrw_stream_mark, text},
};
use super::{
    options::{gdrw_rdma_options, options_of},
    reports::{gdrw_counters, give_address},
};
use crate::{
    capi::{
        arguments::{Growable, create, create_some, destination, give, millis, release, required},
        event_fd::EventFd,
        gpu::flag,
        status::{Failure, gdrw_status, run},
    },
    rdma::{Endpoint, Exposure},
};

/// Exposes arrays to peers by name, and reads and writes theirs. Its own threads serve the peers.
pub struct gdrw_endpoint {
    endpoint: Endpoint,
    event: EventFd,
}

fn endpoint_of(handle: Option<&gdrw_endpoint>) -> Result<&Endpoint, Failure> {
    Ok(&required("endpoint", handle)?.endpoint)
}

/// Makes an endpoint. With an `address` such as "127.0.0.1:0", it listens there for peers that have
/// its ticket or the shared key. With null, it only connects. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_new(
    address: *const c_char,
    options: *const gdrw_rdma_options,
    options_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_endpoint>>,
) -> gdrw_status {
    create(out, || {
        // SAFETY: the caller vouches for the struct.
        let options = unsafe { options_of(options, options_size) }?;
        let endpoint = if address.is_null() {
            Endpoint::new(&options)
        } else {
            // SAFETY: the caller vouches for the string.
            Endpoint::listen(&options, &unsafe { text("address", address) }?.parse()?)
        };
        Ok(gdrw_endpoint {
            endpoint: endpoint?,
            event: EventFd::new()?,
        })
    })
}

/// Stores the address that it listens on, in `GDRW_ADDRESS_SIZE` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_address(
    endpoint: Option<&gdrw_endpoint>,
    out: *mut c_char,
    out_size: usize,
) -> gdrw_status {
    run(|| {
        let address = endpoint_of(endpoint)?.address();
        let address = address.ok_or_else(|| Failure::invalid("endpoint", "it does not listen"))?;
        // SAFETY: the caller vouches for the bytes.
        unsafe { give_address(address, out, out_size) }
    })
}

/// This many bytes hold a ticket for any host's name, with its zero byte.
pub const GDRW_TICKET_SIZE: usize = 384;

/// Stores a string with its address and a secret, for a peer's `gdrw_endpoint_connect`. A ticket is
/// a password: whoever has it can use all that this endpoint exposes. `advertise` is the host that
/// the ticket names, with or without a port. It may be null unless the endpoint listens on every
/// address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_ticket(
    endpoint: Option<&gdrw_endpoint>,
    advertise: *const c_char,
    out: *mut c_char,
    out_size: usize,
) -> gdrw_status {
    run(|| {
        let endpoint = endpoint_of(endpoint)?;
        let ticket = if advertise.is_null() {
            endpoint.ticket()
        } else {
            // SAFETY: the caller vouches for the string.
            endpoint.ticket_advertising(unsafe { text("advertise", advertise) }?)
        }? + "\0";
        if out_size < ticket.len() {
            let reason = format!(
                "{out_size} bytes cannot hold the ticket's {}; give GDRW_TICKET_SIZE ({GDRW_TICKET_SIZE})",
                ticket.len()
            );
            return Err(Failure::invalid("out_size", reason));
        }
        // SAFETY: the caller vouches for `out_size` bytes, and the ticket has no more.
        unsafe { destination(out.cast(), ticket.len()) }?.copy_from_slice(ticket.as_bytes());
        Ok(())
    })
}

/// Connects to another endpoint. `target` is its ticket, or its address if both have the shared
/// key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_connect(
    endpoint: Option<&gdrw_endpoint>,
    target: *const c_char,
    out: Option<&mut MaybeUninit<*mut gdrw_peer>>,
) -> gdrw_status {
    create(out, || {
        let gdrw_endpoint { endpoint, event } = required("endpoint", endpoint)?;
        Ok(gdrw_peer {
            // SAFETY: the caller vouches for the string.
            peer: endpoint.connect(unsafe { text("target", target) }?)?,
            event: event.clone(),
        })
    })
}

/// Lets every peer read an array under `name`, and if `writable` is 1 write to it too. This pins
/// nothing. Unless `after` is null, their requests wait until the marked work has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_expose(
    endpoint: Option<&gdrw_endpoint>,
    name: *const c_char,
    array: Option<&gdrw_array>,
    writable: u32,
    after: Option<&gdrw_stream_mark>,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller vouches for the string and the array.
        let (name, array) = unsafe { (text("name", name)?, array_of(array)?) };
        let exposure = Exposure::new(array).writable(flag("writable", writable)?);
        let marks = after.iter().map(|mark| mark.0.clone());
        Ok(endpoint_of(endpoint)?.expose(name, marks.fold(exposure, Exposure::after))?)
    })
}

/// Takes a name back, and returns once the network touches its array no more. Requests that are
/// using it fail. A peer that has stalled in one loses its connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_withdraw(
    endpoint: Option<&gdrw_endpoint>,
    name: *const c_char,
) -> gdrw_status {
    // SAFETY: the caller vouches for the string.
    run(|| Ok(endpoint_of(endpoint)?.withdraw(unsafe { text("name", name) }?)?))
}

/// A message from a peer.
pub struct gdrw_notification {
    peer: gdrw_peer,
    message: Vec<u8>,
}

/// Waits up to `timeout_ms` for the oldest notification. If there is none, it gives `GDRW_OK` and
/// null.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_endpoint_next_notification(
    endpoint: Option<&gdrw_endpoint>,
    timeout_ms: u32,
    out: Option<&mut MaybeUninit<*mut gdrw_notification>>,
) -> gdrw_status {
    create_some(out, || {
        let gdrw_endpoint { endpoint, event } = required("endpoint", endpoint)?;
        let next = match endpoint.poll_notification(&mut Context::from_waker(&event.waker()?)) {
            Poll::Ready(next) => Some(next?),
            Poll::Pending => endpoint.next_notification(millis(timeout_ms))?,
        };
        Ok(next.map(|next| gdrw_notification {
            peer: gdrw_peer {
                peer: next.peer,
                event: event.clone(),
            },
            message: next.message,
        }))
    })
}

/// Gives the peer's own bytes, which last as long as the notification.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_notification_message(
    notification: Option<&gdrw_notification>,
    out: Option<&mut MaybeUninit<*const c_void>>,
    out_len: Option<&mut MaybeUninit<usize>>,
) -> gdrw_status {
    give(out, || {
        let message = &required("notification", notification)?.message;
        required("out_len", out_len)?.write(message.len());
        Ok(message.as_ptr().cast())
    })
}

/// Gives a new handle to the peer that has sent it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_notification_peer(
    notification: Option<&gdrw_notification>,
    out: Option<&mut MaybeUninit<*mut gdrw_peer>>,
) -> gdrw_status {
    create(out, || {
        Ok(required("notification", notification)?.peer.clone())
    })
}

/// Ends the handle.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_notification_drop(notification: Option<Box<gdrw_notification>>) {
    release(notification);
}

/// Gives one descriptor for an event loop. It is readable at first, and again once a request has
/// ended or a notification has come. Each time, call `gdrw_endpoint_reset_fd`, then take
/// notifications until there is none, and ask your requests whether they are done. The descriptor
/// belongs to the endpoint: do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_endpoint_fd(
    endpoint: Option<&gdrw_endpoint>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> gdrw_status {
    give(out, || Ok(required("endpoint", endpoint)?.event.raw()))
}

/// Makes that descriptor unreadable until there is more news.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_endpoint_reset_fd(endpoint: Option<&gdrw_endpoint>) -> gdrw_status {
    run(|| required("endpoint", endpoint)?.event.reset())
}

/// Gives what its handshakes and all of its connections have done so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_endpoint_counters(
    endpoint: Option<&gdrw_endpoint>,
    out: *mut gdrw_counters,
    out_size: usize,
) -> gdrw_status {
    // SAFETY: the caller vouches for the bytes.
    run(|| unsafe { gdrw_counters::from(endpoint_of(endpoint)?.counters()).export(out, out_size) })
}

/// Stops listening, ends every connection and withdraws every name. It returns once the network
/// touches none of their memory. The handle stays.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_endpoint_stop(endpoint: Option<&gdrw_endpoint>) -> gdrw_status {
    run(|| endpoint_of(endpoint).map(Endpoint::close))
}

/// Ends the handle. The endpoint serves on while it has a peer's, a notification's or a request's
/// handle, or a request that is under way. So stop it first, before you free host memory.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_endpoint_drop(endpoint: Option<Box<gdrw_endpoint>>) {
    release(endpoint);
}

//! Connecting and listening, and transfers by calls that block.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
    ptr,
};

use super::{
    options::gdrw_rdma_options,
    reports::{gdrw_connection_info, gdrw_report},
};
#[cfg(feature = "rdma")]
use super::{options::settings, reports::reported};
use crate::capi::{
    arguments::{Growable, create, millis, release, required, source, span},
    buffer::{buffer_of, gdrw_buffer},
    gpu::{flag, gdrw_gpu, gpu_of},
    lease::{gdrw_lease, lease_of},
    status::{Failure, Result, gdrw_status, run},
};
#[cfg(feature = "rdma")]
use crate::rdma::{Error, Incoming, Listener, Outgoing, Receiver, Sender};

/// The sending end of a connection. For one thread at a time.
pub struct gdrw_sender(#[cfg(feature = "rdma")] pub(super) Sender);

/// Connects to a listener or a server at a numeric address, such as "192.0.2.1:7471" or
/// "[2001:db8::1]:7471", to send from buffers of `gpu` or from host memory. Null `options` are all
/// zero. In a library built without RDMA, this and the other calls on connections, frame rings and
/// staging rings give `GDRW_ERROR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_rdma_connect(
    gpu: Option<&gdrw_gpu>,
    address: *const c_char,
    options: *const gdrw_rdma_options,
    options_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_sender>>,
) -> gdrw_status {
    create(
        out,
        with_rdma!({
            // SAFETY: the caller passes a string, and the struct's size.
            let (address, options) = unsafe { settings(address, options, options_size) }?;
            Ok(gdrw_sender(options.connect(gpu_of(gpu)?, address)?))
        }),
    )
}

/// `gdrw_rdma_connect` for a machine with no GPU, to send bytes of host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_rdma_connect_from_host(
    address: *const c_char,
    options: *const gdrw_rdma_options,
    options_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_sender>>,
) -> gdrw_status {
    create(
        out,
        with_rdma!({
            // SAFETY: the caller passes a string, and the struct's size.
            let (address, options) = unsafe { settings(address, options, options_size) }?;
            Ok(gdrw_sender(options.connect_from_host(address)?))
        }),
    )
}

/// Gives the connection's addresses and its NIC.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_sender_info(
    sender: Option<&gdrw_sender>,
    out: *mut gdrw_connection_info,
    out_size: usize,
) -> gdrw_status {
    run(with_rdma!({
        let info = gdrw_connection_info::from(required("sender", sender)?.0.info());
        // SAFETY: the caller passes the struct's size.
        unsafe { info.export(out, out_size) }
    }))
}

/// Sends a range of any length, and returns once the receiver's kernels can see all of it. Yours
/// must have finished writing it: see `gdrw_buffer_wait_for`. `tag` is any number for the receiver,
/// and `out` may be null. A transfer that fails once it has begun ends the connection, but
/// `GDRW_ERROR_DECLINED` does not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_sender_send(
    sender: Option<&mut gdrw_sender>,
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    tag: u64,
    out: *mut gdrw_report,
    out_size: usize,
) -> gdrw_status {
    run(with_rdma!({
        let sender = &mut required("sender", sender)?.0;
        let buffer = buffer_of(buffer)?;
        let send = || Ok(sender.send_with(buffer, span(offset, len)?, Outgoing::new().tag(tag))?);
        // SAFETY: the caller passes the struct's size.
        unsafe { reported(out, out_size, send) }
    }))
}

/// `gdrw_sender_send` for bytes of host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_sender_send_bytes(
    sender: Option<&mut gdrw_sender>,
    bytes: *const c_void,
    len: usize,
    tag: u64,
    out: *mut gdrw_report,
    out_size: usize,
) -> gdrw_status {
    run(with_rdma!({
        let sender = &mut required("sender", sender)?.0;
        // SAFETY: the caller passes `len` bytes.
        let bytes = unsafe { source(bytes, len) }?;
        let send = || Ok(sender.send_from(bytes, len as u64, Outgoing::new().tag(tag))?);
        // SAFETY: the caller passes the struct's size.
        unsafe { reported(out, out_size, send) }
    }))
}

/// Closes the connection.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_sender_drop(sender: Option<Box<gdrw_sender>>) {
    release(sender);
}

/// Waits for senders. For one thread at a time.
pub struct gdrw_listener(#[cfg(feature = "rdma")] Listener);

/// The receiving end of a connection. For one thread at a time.
pub struct gdrw_receiver(#[cfg(feature = "rdma")] Receiver);

/// What `gdrw_receiver_receive_with` does besides receiving. In every field, zero is the default.
#[repr(C)]
pub struct gdrw_incoming {
    /// Holds a flag that a kernel polls. It is stored once all of the transfer is visible to
    /// kernels, and never after a failure.
    pub flag: *const gdrw_lease,
    /// Where the flag is in that lease.
    pub flag_offset: u64,
    /// What is stored there.
    pub flag_value: u64,
    /// The flag's length in bytes: 4 or 8.
    pub flag_len: u32,
    /// 1 also takes a transfer that is shorter than the range, into the range's start.
    pub allow_shorter: u32,
}

// SAFETY: it is integers and a raw pointer, with no padding.
unsafe impl Growable for gdrw_incoming {}

/// # Safety
///
/// `given.flag` must be null, or a lease that lasts for `'a`.
#[cfg(feature = "rdma")]
unsafe fn incoming<'a>(given: &gdrw_incoming) -> Result<Incoming<'a>> {
    let how = if flag("allow_shorter", given.allow_shorter)? {
        Incoming::new().allow_shorter()
    } else {
        Incoming::new()
    };
    let offset = given.flag_offset;
    let value = given.flag_value;
    let len = given.flag_len;
    // SAFETY: the caller vouches for it.
    match (unsafe { given.flag.as_ref() }, len, u32::try_from(value)) {
        (None, 0, _) => Ok(how),
        (lease, 4, Ok(value)) => Ok(how.publish_u32(lease_of(lease)?, offset, value)),
        (lease, 8, _) => Ok(how.publish_u64(lease_of(lease)?, offset, value)),
        _ => Err(Failure::invalid(
            "flag",
            format!("it has {len} bytes, but must have 4 or 8, and hold {value}"),
        )),
    }
}

/// Listens on an address of one of this machine's RDMA devices, to receive into buffers of `gpu`.
/// Peers are not authenticated. The arguments are as for `gdrw_rdma_connect`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_rdma_listen(
    gpu: Option<&gdrw_gpu>,
    address: *const c_char,
    options: *const gdrw_rdma_options,
    options_size: usize,
    out: Option<&mut MaybeUninit<*mut gdrw_listener>>,
) -> gdrw_status {
    create(
        out,
        with_rdma!({
            // SAFETY: the caller passes a string, and the struct's size.
            let (address, options) = unsafe { settings(address, options, options_size) }?;
            Ok(gdrw_listener(options.listen(gpu_of(gpu)?, address)?))
        }),
    )
}

/// Waits up to `timeout_ms` for a sender. The listener can be used again after any error.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_listener_accept(
    listener: Option<&mut gdrw_listener>,
    timeout_ms: u32,
    out: Option<&mut MaybeUninit<*mut gdrw_receiver>>,
) -> gdrw_status {
    create(
        out,
        with_rdma!(Ok(gdrw_receiver(
            required("listener", listener)?
                .0
                .accept(millis(timeout_ms))?
        ))),
    )
}

/// Stops listening. Its receivers stay.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_listener_drop(listener: Option<Box<gdrw_listener>>) {
    release(listener);
}

/// Gives the connection's addresses and its NIC.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_receiver_info(
    receiver: Option<&gdrw_receiver>,
    out: *mut gdrw_connection_info,
    out_size: usize,
) -> gdrw_status {
    run(with_rdma!({
        let info = gdrw_connection_info::from(required("receiver", receiver)?.0.info());
        // SAFETY: the caller passes the struct's size.
        unsafe { info.export(out, out_size) }
    }))
}

/// Waits for the sender's next transfer, and gives its length and tag without taking it. The length
/// comes from the peer, so check it before you allocate. `GDRW_ERROR_CLOSED` means that there are
/// no more, and after `GDRW_ERROR_TIMED_OUT` you may call again.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_receiver_offer(
    receiver: Option<&mut gdrw_receiver>,
    out_len: Option<&mut MaybeUninit<u64>>,
    out_tag: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    run(with_rdma!({
        let out_len = required("out_len", out_len)?;
        let out_tag = required("out_tag", out_tag)?;
        let offer = required("receiver", receiver)?
            .0
            .offer()?
            .ok_or(Error::Closed)?;
        out_len.write(offer.len);
        out_tag.write(offer.tag);
        Ok(())
    }))
}

/// Waits for the sender's next transfer, and refuses it. The sender gets `GDRW_ERROR_DECLINED`. The
/// connection stays open.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_receiver_decline(receiver: Option<&mut gdrw_receiver>) -> gdrw_status {
    run(with_rdma!(Ok(required("receiver", receiver)?
        .0
        .decline()?)))
}

/// Receives the next transfer into a range of exactly its length, and returns once kernels can see
/// all of it. `out` may be null. A transfer that fails once it has begun ends the connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_receiver_receive(
    receiver: Option<&mut gdrw_receiver>,
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    out: *mut gdrw_report,
    out_size: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the struct's size.
    unsafe {
        gdrw_receiver_receive_with(receiver, buffer, offset, len, ptr::null(), 0, out, out_size)
    }
}

/// `gdrw_receiver_receive` with a flag for a kernel, or with a range that may be too long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_receiver_receive_with(
    receiver: Option<&mut gdrw_receiver>,
    buffer: Option<&gdrw_buffer>,
    offset: u64,
    len: u64,
    how: *const gdrw_incoming,
    how_size: usize,
    out: *mut gdrw_report,
    out_size: usize,
) -> gdrw_status {
    run(with_rdma!({
        let receiver = &mut required("receiver", receiver)?.0;
        let buffer = buffer_of(buffer)?;
        // SAFETY: the caller passes the structs' sizes, and a lease that outlasts the call.
        unsafe {
            let how = incoming(&Growable::import(how, how_size)?)?;
            reported(out, out_size, || {
                Ok(receiver.receive_with(buffer, span(offset, len)?, how)?)
            })
        }
    }))
}

/// Closes the connection.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_receiver_drop(receiver: Option<Box<gdrw_receiver>>) {
    release(receiver);
}

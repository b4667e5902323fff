//! Connecting, and sending transfers.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use super::{
    options::gdrw_rdma_options,
    reports::{gdrw_connection_info, gdrw_report},
};
#[cfg(feature = "rdma")]
use super::{options::settings, reports::reported};
use crate::capi::{
    arguments::{Growable, create, release, required, source, span},
    buffer::{buffer_of, gdrw_buffer},
    gpu::{gdrw_gpu, gpu_of},
    status::{gdrw_status, run},
};
#[cfg(feature = "rdma")]
use crate::rdma::{Outgoing, Sender};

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

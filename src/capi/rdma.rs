//! Sending and receiving. Without the `rdma` feature the functions exist, and say so.
#![cfg_attr(not(feature = "rdma"), allow(unused, reason = "the bodies are compiled out"))]

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    net::SocketAddr,
    time::Duration,
};

use super::{
    arguments::{Growable, create, release, required, span},
    buffer::{buffer_of, gdrw_buffer},
    gpu::{gdrw_gpu, gpu_of},
    status::{Failure, Result, gdrw_status, run},
};
#[cfg(feature = "rdma")]
use crate::rdma::{Error, Listener, Mode, Options, Outgoing, Path, Receiver, Report, Sender};

/// A closure with this body, or one that fails if the feature is off.
#[cfg(feature = "rdma")]
macro_rules! with_rdma {
    ($body:block) => {
        || $body
    };
}
#[cfg(not(feature = "rdma"))]
macro_rules! with_rdma {
    ($body:block) => {
        || {
            Err(Failure::new(
                super::status::GDRW_ERROR_UNSUPPORTED,
                "this library was built without RDMA; use `make install FEATURES=rdma`",
            ))
        }
    };
}

/// How one side lets its NIC reach its buffers: a `GDRW_MODE_` value. The sides need not agree.
pub type gdrw_mode = u32;
/// Direct for each buffer whose first slot can be registered, and staged for the others.
pub const GDRW_MODE_AUTO: gdrw_mode = 0;
/// Slide a window of registrations over the buffer, or fail.
pub const GDRW_MODE_DIRECT: gdrw_mode = 1;
/// Go through a ring that is registered once. It suits many small transfers.
pub const GDRW_MODE_STAGED: gdrw_mode = 2;

/// How the bytes travelled between the NIC and a buffer: a `GDRW_PATH_` value.
pub type gdrw_path = u32;
/// Directly, with one dma-buf for each slot.
pub const GDRW_PATH_DMA_BUF: gdrw_path = 1;
/// Directly, with each slot registered by its pointer: nvidia-peermem, or a simulated GPU.
pub const GDRW_PATH_POINTER: gdrw_path = 2;
/// Through a ring in GPU memory.
pub const GDRW_PATH_GPU_RING: gdrw_path = 3;
/// Through a ring in page-locked host memory.
pub const GDRW_PATH_HOST_RING: gdrw_path = 4;

/// The settings of one side of a connection. In every field, zero is the default.
#[repr(C)]
pub struct gdrw_rdma_options {
    /// How the NIC reaches this side's buffers.
    pub mode: gdrw_mode,
    /// How long the peer may be silent while this side waits for it. The default is 30,000.
    pub timeout_ms: u32,
    /// The most that the staged mode's ring may take: from 16 KiB to 1 GiB. The default is 8 MiB.
    pub ring_len: u64,
}

// SAFETY: it is integers, which the first size accounts for in full.
unsafe impl Growable for gdrw_rdma_options {
    const FIRST_SIZE: usize = 16;
}

/// A finished transfer.
#[repr(C)]
pub struct gdrw_report {
    /// Its length in bytes.
    pub len: u64,
    /// The sender's tag.
    pub tag: u64,
    /// How the bytes travelled on this side.
    pub path: gdrw_path,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it is integers, which the first size accounts for in full.
unsafe impl Growable for gdrw_report {
    const FIRST_SIZE: usize = 24;
}

/// The sending end of a connection. For one thread at a time.
pub struct gdrw_sender(#[cfg(feature = "rdma")] Sender);

/// Waits for senders. For one thread at a time.
pub struct gdrw_listener(#[cfg(feature = "rdma")] Listener);

/// The receiving end of a connection. For one thread at a time.
pub struct gdrw_receiver(#[cfg(feature = "rdma")] Receiver);

/// # Safety
///
/// Unless null, `address` must end with a zero byte, and `options` must point to `size` bytes.
#[cfg(feature = "rdma")]
unsafe fn settings(
    address: *const c_char,
    options: *const gdrw_rdma_options,
    size: usize,
) -> Result<(SocketAddr, Options)> {
    required("address", (!address.is_null()).then_some(()))?;
    // SAFETY: the caller vouches for both.
    let (text, given) =
        unsafe { (CStr::from_ptr(address).to_string_lossy(), Growable::import(options, size)?) };
    let address = text.trim().parse().map_err(|_| {
        Failure::invalid(
            "address",
            format!("{text:?} is not a numeric address with a port, such as 192.0.2.1:7471"),
        )
    })?;
    let mut options = Options::new().mode(match given.mode {
        GDRW_MODE_AUTO => Mode::Auto,
        GDRW_MODE_DIRECT => Mode::Direct,
        GDRW_MODE_STAGED => Mode::Staged,
        other => return Err(Failure::invalid("mode", format!("{other} is no GDRW_MODE_ value"))),
    });
    if given.timeout_ms != 0 {
        options = options.timeout(Duration::from_millis(given.timeout_ms.into()));
    }
    if given.ring_len != 0 {
        options = options.ring_len(given.ring_len);
    }
    Ok((address, options))
}

/// Runs a transfer, after checking that its report can be stored.
///
/// # Safety
///
/// `out` must be null, or point to `size` writable bytes.
#[cfg(feature = "rdma")]
unsafe fn reported(
    out: *mut gdrw_report,
    size: usize,
    transfer: impl FnOnce() -> Result<Report>,
) -> Result<()> {
    if out.is_null() {
        return transfer().map(drop);
    }
    gdrw_report::check_size(size)?;
    let Report { len, tag, path, .. } = transfer()?;
    let path = match path {
        Path::DmaBuf => GDRW_PATH_DMA_BUF,
        Path::Pointer => GDRW_PATH_POINTER,
        Path::GpuRing => GDRW_PATH_GPU_RING,
        Path::HostRing => GDRW_PATH_HOST_RING,
    };
    // SAFETY: the caller vouches for the bytes.
    unsafe { gdrw_report { len, tag, path, reserved: 0 }.export(out, size) }
}

/// Connects to a listener at a numeric address, such as "192.0.2.1:7471" or "[2001:db8::1]:7471",
/// to send from buffers of `gpu`. Null `options` are all zero. In a library built without RDMA, this
/// and the other calls on connections give `GDRW_ERROR_UNSUPPORTED`.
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

/// Sends a range of any length, and returns once the receiver's kernels can see all of it. Yours
/// must have finished writing it: see `gdrw_buffer_wait_for`. `tag` is any number for the receiver,
/// and `out` may be null. A transfer that fails once it has begun ends the connection.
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
        let (sender, buffer) = (&mut required("sender", sender)?.0, buffer_of(buffer)?);
        let send = || Ok(sender.send_with(buffer, span(offset, len)?, Outgoing::new().tag(tag))?);
        // SAFETY: the caller passes the struct's size.
        unsafe { reported(out, out_size, send) }
    }))
}

/// Closes the connection.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_sender_drop(sender: Option<Box<gdrw_sender>>) {
    release(sender);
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
        with_rdma!({
            let timeout = Duration::from_millis(timeout_ms.into());
            Ok(gdrw_receiver(required("listener", listener)?.0.accept(timeout)?))
        }),
    )
}

/// Stops listening. Its receivers stay.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_listener_drop(listener: Option<Box<gdrw_listener>>) {
    release(listener);
}

/// Waits for the sender's next transfer, and gives its length and tag without taking it. The length
/// comes from the peer, so check it before you allocate. `GDRW_ERROR_CLOSED` means that there are no
/// more, and after `GDRW_ERROR_TIMED_OUT` you may call again.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_receiver_offer(
    receiver: Option<&mut gdrw_receiver>,
    out_len: Option<&mut MaybeUninit<u64>>,
    out_tag: Option<&mut MaybeUninit<u64>>,
) -> gdrw_status {
    run(with_rdma!({
        let (out_len, out_tag) = (required("out_len", out_len)?, required("out_tag", out_tag)?);
        let offer = required("receiver", receiver)?.0.offer()?.ok_or(Error::Closed)?;
        out_len.write(offer.len);
        out_tag.write(offer.tag);
        Ok(())
    }))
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
    run(with_rdma!({
        let (receiver, buffer) = (&mut required("receiver", receiver)?.0, buffer_of(buffer)?);
        // SAFETY: the caller passes the struct's size.
        unsafe { reported(out, out_size, || Ok(receiver.receive(buffer, span(offset, len)?)?)) }
    }))
}

/// Closes the connection.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_receiver_drop(receiver: Option<Box<gdrw_receiver>>) {
    release(receiver);
}

//! The settings of a connection, and cancelling its waits.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    net::SocketAddr,
    str::FromStr,
};

use crate::capi::{
    arguments::{Growable, create, millis, release, required},
    gpu::flag,
    status::{Failure, Result, gdrw_status, run},
};
#[cfg(feature = "rdma")]
use crate::rdma::{Canceller, Mode, Options};

/// How one side lets its NIC reach its buffers: a `GDRW_MODE_` value. The sides need not agree.
pub type gdrw_mode = u32;
/// Whichever of direct and staged costs less at each size. Bytes that cannot go directly are
/// staged.
pub const GDRW_MODE_AUTO: gdrw_mode = 0;
/// Slide a window of registrations over the buffer, or fail.
pub const GDRW_MODE_DIRECT: gdrw_mode = 1;
/// Go through a staging ring that is registered once. It suits many small transfers.
pub const GDRW_MODE_STAGED: gdrw_mode = 2;
/// Go through a staging ring in host memory, where PCIe ACS or an IOMMU blocks the NIC from the
/// GPU.
pub const GDRW_MODE_HOST: gdrw_mode = 3;

/// Ends waits from another thread, or from a signal handler.
pub struct gdrw_canceller(#[cfg(feature = "rdma")] Canceller);

/// The settings of one side of a connection. In every field, zero is the default.
#[repr(C)]
pub struct gdrw_rdma_options {
    /// How the NIC reaches this side's buffers.
    pub mode: gdrw_mode,
    /// How long the peer may be silent while this side waits for it. The default is 30,000.
    pub timeout_ms: u32,
    /// The most that the staging ring may take: from 16 KiB to 1 GiB. The default is 8 MiB.
    pub ring_len: u64,
    /// How long each step of connecting may take. The default is `timeout_ms`.
    pub handshake_timeout_ms: u32,
    /// A receiver ends a connection whose sender has sent nothing for this long. By default it
    /// never does.
    pub idle_timeout_ms: u32,
    /// How many connections a server has at most. The default is 256.
    pub max_connections: u32,
    /// The packets' traffic class, up to 255: four times the DSCP, plus the ECN bits. The default
    /// is the system's.
    pub traffic_class: u32,
    /// 1 registers data without relaxed ordering, which some hosts need for full speed.
    pub strict_ordering: u32,
    /// 1 exports dma-bufs with the PCIe mapping, which the NICs of some coherent platforms need.
    pub pcie_mapping: u32,
    /// A numeric address of ours to connect from, which chooses the NIC. By default the routing
    /// table does.
    pub source: *const c_char,
    /// What can end every wait of the handle that is made, and of its connections.
    pub canceller: *const gdrw_canceller,
}

// SAFETY: it is integers and raw pointers, with the six 32-bit fields filling three words.
unsafe impl Growable for gdrw_rdma_options {}

/// Parses a string that may be null. `form` describes a valid one.
///
/// # Safety
///
/// Unless null, `text` must end with a zero byte.
unsafe fn parse<T: FromStr>(
    what: &'static str,
    text: *const c_char,
    form: &str,
) -> Result<Option<T>> {
    // SAFETY: the caller vouches for it.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    text.map(|text| {
        text.trim()
            .parse()
            .map_err(|_| Failure::invalid(what, format!("{text:?} is not {form}")))
    })
    .transpose()
}

/// # Safety
///
/// Unless null, `address` must end with a zero byte, and `options` must point to `size` bytes whose
/// pointers are valid or null.
#[cfg(feature = "rdma")]
pub(super) unsafe fn settings(
    address: *const c_char,
    options: *const gdrw_rdma_options,
    size: usize,
) -> Result<(SocketAddr, Options)> {
    let form = "a numeric address with a port, such as 192.0.2.1:7471";
    // SAFETY: the caller vouches for the string.
    let address = required("address", unsafe { parse("address", address, form) }?)?;
    // SAFETY: the caller vouches for the bytes.
    let given = unsafe { Growable::import(options, size) }?;
    let form = "a numeric address, such as 192.0.2.1";
    // SAFETY: the caller vouches for the pointers in them.
    let source = unsafe { parse("source address", given.source, form) }?;
    let mode = match given.mode {
        GDRW_MODE_AUTO => Mode::Auto,
        GDRW_MODE_DIRECT => Mode::Direct,
        GDRW_MODE_STAGED => Mode::Staged,
        GDRW_MODE_HOST => Mode::Host,
        other => {
            return Err(Failure::invalid(
                "mode",
                format!("{other} is no GDRW_MODE_ value"),
            ));
        }
    };
    let traffic_class = u8::try_from(given.traffic_class).map_err(|_| {
        Failure::invalid(
            "traffic class",
            format!("{} is over 255", given.traffic_class),
        )
    })?;
    let mut options = Options::new()
        .mode(mode)
        .relaxed_ordering(!flag("strict_ordering", given.strict_ordering)?)
        .pcie_mapping(flag("pcie_mapping", given.pcie_mapping)?);

    if given.timeout_ms != 0 {
        options = options.timeout(millis(given.timeout_ms));
    }
    if given.handshake_timeout_ms != 0 {
        options = options.handshake_timeout(millis(given.handshake_timeout_ms));
    }
    if given.idle_timeout_ms != 0 {
        options = options.idle_timeout(millis(given.idle_timeout_ms));
    }
    if given.ring_len != 0 {
        options = options.ring_len(given.ring_len);
    }
    if given.max_connections != 0 {
        options = options.max_connections(given.max_connections as usize);
    }
    if traffic_class != 0 {
        options = options.traffic_class(traffic_class);
    }
    if let Some(source) = source {
        options = options.source(source);
    }
    // SAFETY: the caller passes a handle or null.
    if let Some(canceller) = unsafe { given.canceller.as_ref() } {
        options = options.canceller(&canceller.0);
    }
    Ok((address, options))
}

/// Makes a canceller, for `gdrw_rdma_options`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_new(
    out: Option<&mut MaybeUninit<*mut gdrw_canceller>>,
) -> gdrw_status {
    create(out, with_rdma!(Ok(gdrw_canceller(Canceller::new()?))))
}

/// Makes each call that would wait, now or later, give `GDRW_ERROR_CANCELLED`. A transfer or a
/// frame that is under way fails, which ends its connection. A signal handler may call this.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_cancel(canceller: Option<&gdrw_canceller>) -> gdrw_status {
    run(with_rdma!(
        required("canceller", canceller).map(|canceller| canceller.0.cancel())
    ))
}

/// Ends the handle. It does not cancel.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_drop(canceller: Option<Box<gdrw_canceller>>) {
    release(canceller);
}

//! The settings of a connection, and cancelling its waits.

use std::{
    ffi::{CStr, OsStr, c_char},
    mem::{MaybeUninit, offset_of},
    net::IpAddr,
    os::unix::ffi::OsStrExt,
};

use crate::{
    Gpu,
    capi::{
        arguments::{Growable, create, millis, release, required, string},
        gpu::{count, flag, gdrw_gpu, gpu_of},
        status::{Failure, Result, gdrw_status, run},
    },
    rdma::{Address, Canceller, Key, Mode, Options, Transport},
};

/// What carries a connection's bytes: a `GDRW_TRANSPORT_` value.
pub type gdrw_transport = u32;
/// Verbs where both ends can use it, and otherwise TCP. This is only a setting, never a result.
pub const GDRW_TRANSPORT_AUTO: gdrw_transport = 0;
/// RDMA through libibverbs: RoCE, InfiniBand or iWARP. It is not encrypted.
pub const GDRW_TRANSPORT_VERBS: gdrw_transport = 1;
/// Several TCP sockets, which need no RDMA NIC and no BAR1.
pub const GDRW_TRANSPORT_TCP: gdrw_transport = 2;

/// How one side lets its RDMA NIC reach its buffers: a `GDRW_MODE_` value. The sides need not
/// agree.
pub type gdrw_mode = u32;
/// Whichever of direct and staged costs less at each size. Bytes that cannot go directly are
/// staged.
pub const GDRW_MODE_AUTO: gdrw_mode = 0;
/// Slide a window of registrations over the buffer, or fail. This insists on verbs.
pub const GDRW_MODE_DIRECT: gdrw_mode = 1;
/// Go through a staging ring that is registered once. It suits many small transfers.
pub const GDRW_MODE_STAGED: gdrw_mode = 2;
/// Go through a staging ring in host memory, where PCIe ACS or an IOMMU blocks the NIC from the
/// GPU.
pub const GDRW_MODE_HOST: gdrw_mode = 3;

/// Ends waits from another thread, or from a signal handler.
pub struct gdrw_canceller(Canceller);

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
    /// A receiver ends a connection whose sender has offered no transfer, and has finished no
    /// frame, for this long. By default it never does.
    pub idle_timeout_ms: u32,
    /// How many connections a server has at most; or a listener, before they are accepted. The
    /// default is 256.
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
    /// The key that both ends must hold, as text: at least 64 random hexadecimal digits, as from
    /// `openssl rand -hex 32`, or the content of a key file. With neither this nor `key_file`, it
    /// is `GDR_WINDOW_KEY`, or else `~/.config/gdr-window/key`, which is created on first use.
    pub key: *const c_char,
    /// The path of a file that holds the key, in place of `key`.
    pub key_file: *const c_char,
    /// The transport to insist on. `GDRW_TRANSPORT_TCP` is the way to be sure of encryption.
    pub transport: gdrw_transport,
    /// 1 lets data go over TCP with no encryption or protection from tampering, if the peer allows
    /// that too. Both still prove the key.
    pub plaintext: u32,
    /// The most TCP sockets that carry a connection's data, up to 64. The default is one for each
    /// core, up to 8.
    pub sockets: u32,
    /// 1 makes connecting try again, until the handshake timeout, while nothing listens.
    pub wait_for_listener: u32,
    /// An RDMA NIC waits 4.096 microseconds times 2 to this power, up to 31, for an acknowledgement
    /// before it sends again. The default is the connection manager's.
    pub ack_timeout: u32,
    /// How often it sends again before it gives up, up to 7, which is the default. -1 is never.
    pub retry_count: i32,
}

// SAFETY: it is integers and raw pointers, with the 32-bit fields in pairs that each fill a word.
unsafe impl Growable for gdrw_rdma_options {
    const OLDER_SIZES: &[usize] = &[offset_of!(Self, key)];
}

fn mode(value: gdrw_mode) -> Result<Mode> {
    match value {
        GDRW_MODE_AUTO => Ok(Mode::Auto),
        GDRW_MODE_DIRECT => Ok(Mode::Direct),
        GDRW_MODE_STAGED => Ok(Mode::Staged),
        GDRW_MODE_HOST => Ok(Mode::Host),
        _ => Err(Failure::invalid(
            "mode",
            format!("{value} is no GDRW_MODE_ value"),
        )),
    }
}

fn transport(value: gdrw_transport) -> Result<Option<Transport>> {
    match value {
        GDRW_TRANSPORT_AUTO => Ok(None),
        GDRW_TRANSPORT_VERBS => Ok(Some(Transport::Verbs)),
        GDRW_TRANSPORT_TCP => Ok(Some(Transport::Tcp)),
        _ => Err(Failure::invalid(
            "transport",
            format!("{value} is no GDRW_TRANSPORT_ value"),
        )),
    }
}

fn byte(what: &'static str, value: u32) -> Result<u8> {
    u8::try_from(value).map_err(|_| Failure::invalid(what, format!("{value} is over 255")))
}

fn source_address(text: &CStr) -> Result<IpAddr> {
    let text = text.to_string_lossy();
    text.trim().parse().map_err(|_| {
        let reason = format!("{text:?} is not a numeric address, such as 192.0.2.1");
        Failure::invalid("source address", reason)
    })
}

/// Returns the key that the caller has given, if any. No error quotes it.
fn key(text: Option<&CStr>, file: Option<&CStr>) -> Result<Option<Key>> {
    match (text, file) {
        (None, None) => Ok(None),
        // A lossy conversion would make different keys equal.
        (Some(text), None) => match text.to_str() {
            Ok(text) => Ok(Some(text.parse()?)),
            Err(_) => Err(Failure::invalid(
                "key",
                "it is not UTF-8 text; give it as hexadecimal digits",
            )),
        },
        (None, Some(path)) => Ok(Some(Key::from_file(OsStr::from_bytes(path.to_bytes()))?)),
        (Some(_), Some(_)) => Err(Failure::invalid(
            "key",
            "both `key` and `key_file` are set; give only one",
        )),
    }
}

/// # Safety
///
/// Unless null, `address` must end with a zero byte, and `options` must point to `size` bytes whose
/// pointers are valid or null.
pub(super) unsafe fn settings(
    address: *const c_char,
    options: *const gdrw_rdma_options,
    size: usize,
) -> Result<(Address, Options)> {
    // SAFETY: the caller vouches for the string.
    let address = required("address", unsafe { string(address) })?;
    let address = address.to_string_lossy().parse()?;
    // SAFETY: the caller vouches for the struct.
    Ok((address, unsafe { options_of(options, size) }?))
}

/// # Safety
///
/// As for [`settings`].
pub(super) unsafe fn options_of(options: *const gdrw_rdma_options, size: usize) -> Result<Options> {
    // SAFETY: the caller vouches for the bytes.
    let given = unsafe { Growable::import(options, size) }?;
    let mut options = Options::new()
        .mode(mode(given.mode)?)
        .relaxed_ordering(!flag("strict_ordering", given.strict_ordering)?)
        .pcie_mapping(flag("pcie_mapping", given.pcie_mapping)?)
        .plaintext(flag("plaintext", given.plaintext)?)
        .wait_for_listener(flag("wait_for_listener", given.wait_for_listener)?);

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
    if given.traffic_class != 0 {
        options = options.traffic_class(byte("traffic class", given.traffic_class)?);
    }
    if let Some(transport) = transport(given.transport)? {
        options = options.transport(transport);
    }
    if given.sockets != 0 {
        options = options.sockets(given.sockets as usize);
    }
    if given.ack_timeout != 0 {
        options = options.ack_timeout(byte("ACK timeout", given.ack_timeout)?);
    }
    if let Some(retries) = count("retry count", given.retry_count)? {
        options = options.retry_count(byte("retry count", retries)?);
    }
    // SAFETY: the caller passes a string or null.
    if let Some(source) = unsafe { string(given.source) } {
        options = options.source(source_address(source)?);
    }
    // SAFETY: the caller passes strings or nulls.
    if let Some(key) = unsafe { key(string(given.key), string(given.key_file)) }? {
        options = options.key(&key);
    }
    // SAFETY: the caller passes a handle or null.
    if let Some(canceller) = unsafe { given.canceller.as_ref() } {
        options = options.canceller(&canceller.0);
    }
    Ok(options)
}

/// Returns the GPU of a connection, which need not have one.
pub(super) fn optional_gpu(handle: Option<&gdrw_gpu>) -> Result<Option<&Gpu>> {
    handle.map(|handle| gpu_of(Some(handle))).transpose()
}

/// Makes a canceller, for `gdrw_rdma_options`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_new(
    out: Option<&mut MaybeUninit<*mut gdrw_canceller>>,
) -> gdrw_status {
    create(out, || Ok(gdrw_canceller(Canceller::new()?)))
}

/// Makes each call that would wait, now or later, give `GDRW_ERROR_CANCELLED`. A transfer or a
/// frame that is under way fails, which ends its connection. A signal handler may call this.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_cancel(canceller: Option<&gdrw_canceller>) -> gdrw_status {
    run(|| required("canceller", canceller).map(|canceller| canceller.0.cancel()))
}

/// Ends the handle. It does not cancel.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_canceller_drop(canceller: Option<Box<gdrw_canceller>>) {
    release(canceller);
}

//! gdrcopy 2.6's entry points.
//!
//! # Safety
//!
//! Each pointer must be null or valid for its type, except that any `gdr_t` or `gdr_mh_t` is
//! checked.
#![allow(unsafe_code, clippy::missing_safety_doc)]

use std::{
    ffi::{c_char, c_int, c_ulong, c_void},
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use gdr_window::{guest::Uncancellable, mapping::Caching, probe};

use crate::{
    connections::Connection,
    copies,
    failure::{Failure, Result},
    pins::{Pin, Pins},
    settings,
};

const PAGE_SIZE: u32 = 64 << 10;
/// `GDR_PIN_FLAG_FORCE_PCIE`.
const FORCE_PCIE: u32 = 1;

/// The values of `gdr_mapping_type_t`, which `gdr_map_flags_t` shares.
const NOT_MAPPED: c_int = 0;
const WRITE_COMBINED: c_int = 1;
const CACHED: c_int = 2;
const DEVICE: c_int = 3;

/// `gdr_t`.
type Gdr = *const Connection;
/// Where a result goes.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// `gdr_mh_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryHandle(usize);

/// `gdr_info_t` up to gdrcopy 2.3. Programs that load the symbol `gdr_get_info` have room for no
/// more.
#[repr(C)]
pub struct Info {
    address: u64,
    len: u64,
    page_size: u32,
    cycles: u64,
    cycles_per_ms: u32,
    /// Bit 0 is `mapped`, and bit 1 is `wc_mapping`.
    flags: u32,
}

/// `gdr_info_v2_t`.
#[repr(C)]
pub struct InfoV2 {
    info: Info,
    mapping_type: c_int,
}
const _: () = assert!(size_of::<Info>() == 40 && size_of::<InfoV2>() == 48);

/// By this symbol gdr-window's `gdrcopy` back end knows that this is not gdrcopy.
#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
pub static gdr_window_drop_in: c_int = 1;

/// Runs the body of an entry point, and returns its code. The thread is not cancelled meanwhile.
fn status(call: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let _uncancellable = Uncancellable::begin();
    copy_status(call, body)
}

/// Does that for a copy. A small one makes no system call, and the slower ones disable cancellation
/// themselves.
#[inline(always)]
fn copy_status(call: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return 0,
        Ok(Err(failure)) => failure,
        Err(_) => Failure::new(libc::EIO, "the library has a fault; please report it"),
    };
    failure.log(call);
    failure.errno
}

fn required<T>(out: Out<'_, T>) -> Result<&mut MaybeUninit<T>> {
    out.ok_or_else(|| Failure::invalid("a pointer for a result is null"))
}

fn connection(gdr: Gdr) -> Result<&'static Connection> {
    let connection = Connection::at(gdr)?;
    connection.check_ours()?;
    Ok(connection)
}

fn with_pin<T>(
    gdr: Gdr,
    handle: MemoryHandle,
    work: impl FnOnce(&mut Pin) -> Result<T>,
) -> Result<T> {
    Pins::get().with(connection(gdr)?, handle.0, work)
}

fn mapping_type(pin: &Pin) -> c_int {
    match pin.caching() {
        Caching::WriteCombined => WRITE_COMBINED,
        Caching::Cached => CACHED,
        _ => DEVICE,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_open() -> Gdr {
    let mut opened = ptr::null();
    status("gdr_open", || {
        settings::may_slide()?;
        probe::check_driver()?;
        Connection::open().map(|connection| opened = connection)
    });
    opened
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_close(gdr: Gdr) -> c_int {
    // A forked child may close its copy of a connection, which has no pin there.
    status("gdr_close", || {
        Connection::at(gdr).map(|connection| Pins::get().close(connection))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdr_pin_buffer(
    gdr: Gdr,
    address: c_ulong,
    len: usize,
    _p2p_token: u64,
    _va_space: u32,
    out: Out<MemoryHandle>,
) -> c_int {
    // SAFETY: the caller's promises are the same.
    unsafe { pin("gdr_pin_buffer", gdr, address, len, 0, out) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdr_pin_buffer_v2(
    gdr: Gdr,
    address: c_ulong,
    len: usize,
    flags: u32,
    out: Out<MemoryHandle>,
) -> c_int {
    // SAFETY: the caller's promises are the same.
    unsafe { pin("gdr_pin_buffer_v2", gdr, address, len, flags, out) }
}

/// # Safety
///
/// The memory must be the caller's, and must not be freed during the call.
unsafe fn pin(
    call: &str,
    gdr: Gdr,
    address: u64,
    len: usize,
    flags: u32,
    out: Out<MemoryHandle>,
) -> c_int {
    status(call, || {
        let connection = connection(gdr)?;
        let out = required(out)?;
        if flags != 0 && !(flags == FORCE_PCIE && settings::can_force_pcie()) {
            return Err(Failure::invalid(format!(
                "the flags {flags:#x} are not supported on this machine; pass GDR_PIN_FLAG_DEFAULT"
            )));
        }
        // SAFETY: the caller's promise.
        let handle = unsafe { Pins::get().pin(connection, address, len as u64) }?;
        out.write(MemoryHandle(handle));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_unpin_buffer(gdr: Gdr, handle: MemoryHandle) -> c_int {
    status("gdr_unpin_buffer", || {
        Pins::get().unpin(connection(gdr)?, handle.0)
    })
}

fn map(pin: &mut Pin, out: Out<*mut c_void>, len: usize, flags: c_int) -> Result<()> {
    let out = required(out)?;
    if !(NOT_MAPPED..=DEVICE).contains(&flags) {
        return Err(Failure::invalid(format!(
            "the flags {flags:#x} are unknown"
        )));
    } else if flags != 0 && flags != mapping_type(pin) {
        let text = format!(
            "mappings here are {:?}; pass GDR_MAP_FLAG_DEFAULT",
            pin.caching()
        );
        return Err(Failure::new(libc::EOPNOTSUPP, text));
    }
    out.write(pin.map(len as u64)?.cast());
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_map(
    gdr: Gdr,
    handle: MemoryHandle,
    out: Out<*mut c_void>,
    len: usize,
) -> c_int {
    status("gdr_map", || {
        with_pin(gdr, handle, |pin| map(pin, out, len, 0))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_map_v2(
    gdr: Gdr,
    handle: MemoryHandle,
    out: Out<*mut c_void>,
    len: usize,
    flags: c_int,
) -> c_int {
    status("gdr_map_v2", || {
        with_pin(gdr, handle, |pin| map(pin, out, len, flags))
    })
}

/// Some clients pass an address inside the mapping, so only the handle counts.
#[unsafe(no_mangle)]
pub extern "C" fn gdr_unmap(
    gdr: Gdr,
    handle: MemoryHandle,
    _address: *mut c_void,
    _len: usize,
) -> c_int {
    status("gdr_unmap", || with_pin(gdr, handle, Pin::unmap))
}

fn info(pin: &mut Pin) -> Result<InfoV2> {
    let range = pin.range();
    let mapping_type = if pin.is_mapped() {
        mapping_type(pin)
    } else {
        NOT_MAPPED
    };
    let flags = u32::from(pin.is_mapped()) | u32::from(mapping_type == WRITE_COMBINED) << 1;

    Ok(InfoV2 {
        info: Info {
            address: range.start,
            len: range.end - range.start,
            page_size: PAGE_SIZE,
            cycles: 0,
            cycles_per_ms: 0,
            flags,
        },
        mapping_type,
    })
}

/// Stores the result of an entry point.
fn give<T>(out: Out<T>, result: Result<T>) -> Result<()> {
    let value = result?;
    required(out).map(|out| _ = out.write(value))
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_get_info(gdr: Gdr, handle: MemoryHandle, out: Out<Info>) -> c_int {
    status("gdr_get_info", || {
        give(out, with_pin(gdr, handle, info).map(|whole| whole.info))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_get_info_v2(gdr: Gdr, handle: MemoryHandle, out: Out<InfoV2>) -> c_int {
    status("gdr_get_info_v2", || give(out, with_pin(gdr, handle, info)))
}

/// Mappings are persistent, so the driver never revokes one.
#[unsafe(no_mangle)]
pub extern "C" fn gdr_get_callback_flag(gdr: Gdr, handle: MemoryHandle, out: Out<c_int>) -> c_int {
    status("gdr_get_callback_flag", || {
        give(out, with_pin(gdr, handle, |_| Ok(0)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdr_copy_to_mapping(
    handle: MemoryHandle,
    mapped: *mut c_void,
    host: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller gives `len` readable bytes at `host`.
    copy_status("gdr_copy_to_mapping", || unsafe {
        copies::write(handle.0, mapped.addr(), host.cast(), len)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdr_copy_from_mapping(
    handle: MemoryHandle,
    host: *mut c_void,
    mapped: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller gives `len` writable bytes at `host`.
    copy_status("gdr_copy_from_mapping", || unsafe {
        copies::read(handle.0, mapped.addr(), host.cast(), len)
    })
}

fn give_version(major: Out<c_int>, minor: Out<c_int>) -> Result<()> {
    give(major, Ok(settings::MAJOR_VERSION)).and(give(minor, Ok(settings::minor_version())))
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_runtime_get_version(major: Out<c_int>, minor: Out<c_int>) {
    status("gdr_runtime_get_version", || give_version(major, minor));
}

/// There is no module. Clients compare this version with the features that they need.
#[unsafe(no_mangle)]
pub extern "C" fn gdr_driver_get_version(gdr: Gdr, major: Out<c_int>, minor: Out<c_int>) -> c_int {
    status("gdr_driver_get_version", || {
        connection(gdr)?;
        give_version(major, minor)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_get_attribute(gdr: Gdr, attribute: c_int, out: Out<c_int>) -> c_int {
    const PERSISTENT_MAPPING: c_int = 1;
    const CAN_FORCE_PCIE: c_int = 2;
    const MAPS_DMA_BUF: c_int = 3;
    let value = || match attribute {
        PERSISTENT_MAPPING => Ok(1),
        CAN_FORCE_PCIE => Ok(settings::can_force_pcie().into()),
        MAPS_DMA_BUF => Ok(0),
        _ => Err(Failure::invalid(format!(
            "the attribute {attribute} is unknown"
        ))),
    };
    status("gdr_get_attribute", || {
        give(out, connection(gdr).and_then(|_| value()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_get_mapping_type_string(
    mapping_type: c_int,
    out: Out<*const c_char>,
) -> c_int {
    let name = match mapping_type {
        NOT_MAPPED => Ok(c"None"),
        WRITE_COMBINED => Ok(c"Write Combining"),
        CACHED => Ok(c"Caching"),
        DEVICE => Ok(c"Device"),
        _ => Err(Failure::invalid(format!(
            "the mapping type {mapping_type} is unknown"
        ))),
    };
    status("gdr_get_mapping_type_string", || {
        give(out, name.map(|name| name.as_ptr()))
    })
}

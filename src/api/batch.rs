//! The two forms of a batch, and how each is checked and listed as runs.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::{
    copy::{Run, RunList},
    error::Result,
    range, route,
    state::{BufferState, Route},
};

/// One range in the table of [`Buffer::write_rows`](crate::Buffer::write_rows) or
/// [`read_rows`](crate::Buffer::read_rows). Its figures are in bytes.
///
/// It has the layout of `[u64; 3]`, and is `bytemuck::Pod`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Row {
    /// Where it starts in the host array.
    pub host_offset: u64,
    /// Where it starts in the buffer.
    pub buffer_offset: u64,
    /// Its length, which may be zero.
    pub len: u64,
}

#[inline]
fn check(verb: &'static str, whole: &Range<u64>, row: usize, offset: u64, len: u64) -> Result<()> {
    let located = range::locate(verb, whole, offset, len);
    located.map(drop).map_err(|error| error.in_row(row))
}

fn verb(is_read: bool) -> &'static str {
    if is_read { "read" } else { "write" }
}

/// Copies ranges that each have a host slice of their own, which `get` gives with their offset.
///
/// # Safety
///
/// The slices must be borrowed during the call: as by `&mut` for a read.
unsafe fn copy_slices(
    buffer: &BufferState,
    is_read: bool,
    count: usize,
    get: impl Fn(usize) -> (u64, *const [u8]) + Sync,
) -> Result<()> {
    let check = |row| {
        let (offset, host) = get(row);
        check(verb(is_read), &buffer.range, row, offset, host.len() as u64)
    };
    let run = |row| {
        let (offset, host) = get(row);
        Run {
            host: host.expose_provenance() as u64,
            address: buffer.range.start + offset,
            len: host.len() as u64,
        }
    };
    // SAFETY: the caller's promise.
    route::copy_batch(buffer, buffer.handle.settings.route, unsafe {
        RunList::new(buffer.handle.team(), is_read, count, check, &run)
    }?)
}

pub(super) fn write_slices(buffer: &BufferState, ranges: &[(u64, &[u8])]) -> Result<()> {
    let get = |row: usize| (ranges[row].0, std::ptr::from_ref(ranges[row].1));
    // SAFETY: `ranges` borrows the slices.
    unsafe { copy_slices(buffer, false, ranges.len(), get) }
}

pub(super) fn read_slices(buffer: &BufferState, ranges: &mut [(u64, &mut [u8])]) -> Result<()> {
    let ranges = &*ranges;
    let get = |row: usize| {
        let (offset, out) = &ranges[row];
        // SAFETY: a reference has the layout of a pointer. Reading it as one keeps its right to
        // write, which a shared borrow of its bytes would not have.
        (*offset, unsafe {
            std::ptr::from_ref(out).cast::<*const [u8]>().read()
        })
    };
    // SAFETY: we have the only borrow of `ranges`, and so of the slices.
    unsafe { copy_slices(buffer, true, ranges.len(), get) }
}

/// # Safety
///
/// `host` must be borrowed during the call: as by `&mut` for a read.
unsafe fn copy_rows(
    buffer: &BufferState,
    route: Route,
    is_read: bool,
    host: *const [u8],
    rows: &[Row],
) -> Result<()> {
    let start = host.expose_provenance() as u64;
    let host = start..start + host.len() as u64;
    let host_verb = if is_read {
        "put in the host array"
    } else {
        "take from the host array"
    };
    let check = |index: usize| {
        let row = &rows[index];
        check(host_verb, &host, index, row.host_offset, row.len)?;
        check(
            verb(is_read),
            &buffer.range,
            index,
            row.buffer_offset,
            row.len,
        )
    };
    let run = |index: usize| Run {
        host: start + rows[index].host_offset,
        address: buffer.range.start + rows[index].buffer_offset,
        len: rows[index].len,
    };
    // SAFETY: a checked row lies within `host`.
    route::copy_batch(buffer, route, unsafe {
        RunList::new(buffer.handle.team(), is_read, rows.len(), check, &run)
    }?)
}

pub(super) fn write_rows(
    buffer: &BufferState,
    route: Route,
    bytes: &[u8],
    rows: &[Row],
) -> Result<()> {
    // SAFETY: we borrow the bytes.
    unsafe { copy_rows(buffer, route, false, bytes, rows) }
}

pub(super) fn read_rows(
    buffer: &BufferState,
    route: Route,
    out: &mut [u8],
    rows: &[Row],
) -> Result<()> {
    // SAFETY: we have the only borrow of the bytes.
    unsafe { copy_rows(buffer, route, true, std::ptr::from_mut(out), rows) }
}

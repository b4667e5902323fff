//! Copies of many scattered ranges in one call.

use std::ffi::c_void;

use super::{
    arguments::{destination, source, table},
    buffer::{buffer_of, gdrw_buffer},
    status::{Failure, gdrw_status, run},
};
use crate::Row;

/// One range of a batch. Its figures are in bytes. This struct will never grow.
#[repr(C)]
pub struct gdrw_row {
    /// Where it starts in the host array.
    pub host_offset: u64,
    /// Where it starts in the buffer.
    pub buffer_offset: u64,
    /// Its length, which may be zero.
    pub len: u64,
}

/// Copies `count` ranges of the `len` bytes at `bytes` to the GPU, as if in order. A row that is
/// out of bounds on either side is refused, with its index, before any byte moves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_write_rows(
    buffer: Option<&gdrw_buffer>,
    bytes: *const c_void,
    len: usize,
    rows: *const gdrw_row,
    count: usize,
) -> gdrw_status {
    // SAFETY: the caller passes the length of its memory, and the number of its rows.
    run(|| unsafe {
        Ok(
            buffer_of(buffer)?
                .write_rows(source(bytes, len)?, table(rows.cast::<Row>(), count)?)?,
        )
    })
}

/// Copies `count` ranges from the GPU into the `len` bytes at `out`, which must not hold the rows.
/// Bytes that are in no row stay untouched. Otherwise it is like `gdrw_buffer_write_rows`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_buffer_read_rows(
    buffer: Option<&gdrw_buffer>,
    out: *mut c_void,
    len: usize,
    rows: *const gdrw_row,
    count: usize,
) -> gdrw_status {
    run(|| {
        let buffer = buffer_of(buffer)?;
        // SAFETY: the caller passes the number of its rows.
        let rows = unsafe { table(rows.cast::<Row>(), count) }?;
        let table = rows.as_ptr_range();
        if table.start.addr() < out.addr().saturating_add(len) && out.addr() < table.end.addr() {
            return Err(Failure::invalid(
                "rows",
                "they lie within `out`; copy them first",
            ));
        }
        // SAFETY: the caller passes the length of its memory, and the rows are not in it.
        Ok(buffer.read_rows(unsafe { destination(out, len) }?, rows)?)
    })
}

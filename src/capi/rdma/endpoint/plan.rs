//! What a request is to do.

use std::{
    ffi::{c_char, c_void},
    mem::{self, MaybeUninit},
    ptr::NonNull,
};

use crate::{
    Stream, StreamMark,
    capi::{
        arguments::{create, host, release, required, source, string, table},
        buffer::gdrw_buffer,
        gpu::{gdrw_gpu, gpu_of},
        status::{Failure, Result, gdrw_status, run},
    },
    rdma::{Array, HostArray, Plan},
};

/// The memory at one end of a request: a buffer, or else host bytes. This struct will never grow.
#[repr(C)]
pub struct gdrw_array {
    /// A buffer, which the endpoint then keeps alive; or null.
    pub buffer: *const gdrw_buffer,
    /// Host bytes. Keep them until their request has ended, or their name has been withdrawn.
    pub host: *mut c_void,
    /// How many host bytes there are.
    pub host_len: usize,
}

/// # Safety
///
/// The array's pointers must be null or valid, for as long as its comments say.
pub(super) unsafe fn array_of(array: Option<&gdrw_array>) -> Result<Array> {
    let array = required("array", array)?;
    // SAFETY: the caller passes a handle or null.
    match unsafe { array.buffer.as_ref() } {
        Some(buffer) if array.host.is_null() => Ok((&buffer.0).into()),
        Some(_) => Err(Failure::invalid(
            "array",
            "both `buffer` and `host` are set; give only one",
        )),
        None => {
            let start = required(
                "host memory",
                NonNull::new(host(array.host, array.host_len)?),
            )?;
            let bytes = NonNull::slice_from_raw_parts(start, array.host_len);
            // SAFETY: the caller keeps the bytes for as long as the endpoint touches them.
            Ok((&unsafe { HostArray::from_raw(bytes, ()) }).into())
        }
    }
}

/// Returns a string that must be UTF-8. No error quotes it, since it may be a ticket.
///
/// # Safety
///
/// As for [`string`].
pub(super) unsafe fn text<'a>(what: &'static str, start: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = required(what, unsafe { string(start) })?.to_str();
    text.map_err(|_| Failure::invalid(what, "it is not UTF-8 text"))
}

/// The end of the work that a stream had at one moment. It may outlive the stream.
pub struct gdrw_stream_mark(pub(super) StreamMark);

/// Marks the end of the work that is queued on a `CUstream` or `cudaStream_t`, so that an endpoint
/// can follow it. Null is the default stream. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_gpu_mark(
    gpu: Option<&gdrw_gpu>,
    stream: *mut c_void,
    out: Option<&mut MaybeUninit<*mut gdrw_stream_mark>>,
) -> gdrw_status {
    create(out, || {
        // SAFETY: the caller's stream lives during the call.
        let stream = unsafe { Stream::from_raw(stream) };
        Ok(gdrw_stream_mark(gpu_of(gpu)?.mark(stream)?))
    })
}

/// Ends the handle. What follows the mark goes on following it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_stream_mark_drop(mark: Option<Box<gdrw_stream_mark>>) {
    release(mark);
}

/// One range of a request. Its figures are in bytes. This struct will never grow.
#[repr(C)]
pub struct gdrw_request_row {
    /// Where it starts in the local array.
    pub local_offset: u64,
    /// Where it starts in the peer's array.
    pub remote_offset: u64,
    /// Its length, which may be zero.
    pub len: u64,
}

/// What a request is to do. It has any number of parts, each between a local array and one of the
/// peer's names. Its rows take effect as if in order. Change it from one thread at a time.
pub struct gdrw_plan(pub(super) Plan);

fn change(plan: Option<&mut gdrw_plan>, change: impl FnOnce(Plan) -> Plan) -> Result<()> {
    let plan = &mut required("plan", plan)?.0;
    *plan = change(mem::replace(plan, Plan::write()));
    Ok(())
}

/// Makes an empty plan that copies from the peer's arrays to local ones.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_plan_read(out: Option<&mut MaybeUninit<*mut gdrw_plan>>) -> gdrw_status {
    create(out, || Ok(gdrw_plan(Plan::read())))
}

/// Makes an empty plan that copies from local arrays to the peer's.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_plan_write(out: Option<&mut MaybeUninit<*mut gdrw_plan>>) -> gdrw_status {
    create(out, || Ok(gdrw_plan(Plan::write())))
}

/// Adds a part that moves all of `local`. The peer's array must have the same length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_plan_whole(
    plan: Option<&mut gdrw_plan>,
    name: *const c_char,
    local: Option<&gdrw_array>,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller vouches for the string and the array.
        let (name, local) = unsafe { (text("name", name)?, array_of(local)?) };
        change(plan, |plan| plan.whole(name, local))
    })
}

/// Adds a part that moves `count` rows. They are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_plan_rows(
    plan: Option<&mut gdrw_plan>,
    name: *const c_char,
    local: Option<&gdrw_array>,
    rows: *const gdrw_request_row,
    count: usize,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller vouches for the string, the array and the rows.
        let (name, local, rows) = unsafe {
            (
                text("name", name)?,
                array_of(local)?,
                table(rows.cast(), count)?,
            )
        };
        change(plan, |plan| plan.rows(name, local, rows))
    })
}

/// Gives the peer a copy of this message once the request has succeeded, and never otherwise. With
/// no parts, the request is only a notification, and those arrive in the order of their calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrw_plan_notify(
    plan: Option<&mut gdrw_plan>,
    message: *const c_void,
    len: usize,
) -> gdrw_status {
    run(|| {
        // SAFETY: the caller vouches for the bytes.
        let message = unsafe { source(message, len) }?;
        change(plan, |plan| plan.notify(message))
    })
}

/// Makes the request begin only once the marked work has ended. Nobody blocks for that.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_plan_after(
    plan: Option<&mut gdrw_plan>,
    mark: Option<&gdrw_stream_mark>,
) -> gdrw_status {
    run(|| {
        let mark = required("mark", mark)?.0.clone();
        change(plan, |plan| plan.after(mark))
    })
}

/// Ends the handle. The requests that were made from it run on.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_plan_drop(plan: Option<Box<gdrw_plan>>) {
    release(plan);
}

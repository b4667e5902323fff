//! Giving the copy engine many rectangles in few calls.

use super::{
    Cuda,
    api::{BatchAttributes, Copy2d, CudaError, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Side2d},
};
use crate::{
    device::{Device, RawStream, scatter::Rect},
    error::Result,
};

/// The first CUDA version with `cuMemcpyBatchAsync`, and the one that changed its parameters.
pub(super) const FIRST_WITH_BATCH_CALL: u32 = 12080;
const FIRST_WITHOUT_FAILED_INDEX: u32 = 13000;
/// The largest pitch that CUDA promises to take.
const MAX_PITCH: u64 = i32::MAX as u64;

const ON_HOST: u32 = 1;
const ON_DEVICE: u32 = 2;
const IN_STREAM_ORDER: u32 = 1;
/// Asks the driver not to copy with a kernel of its own.
const OVERLAP_WITH_COMPUTE: u32 = 1;

/// Queues runs with one call.
///
/// # Safety
///
/// As for [`Device::submit_rects`].
unsafe fn submit_batch(
    cuda: &Cuda,
    stream: RawStream,
    is_read: bool,
    runs: &[&Rect],
) -> Result<(), CudaError> {
    let column = |field: fn(&Rect) -> u64| Vec::from_iter(runs.iter().map(|run| field(run)));
    let addresses = column(|run| run.address);
    let hosts = column(|run| run.host);
    let lens = column(Rect::len);
    let (to, from) = if is_read {
        (hosts.as_ptr(), addresses.as_ptr())
    } else {
        (addresses.as_ptr(), hosts.as_ptr())
    };
    let how = &BatchAttributes {
        access_order: IN_STREAM_ORDER,
        flags: OVERLAP_WITH_COMPUTE,
        ..Default::default()
    };
    let count = runs.len();
    // SAFETY: each column has `count` entries, and the one set of attributes applies from the
    // first. The caller answers for the memory and the stream.
    cuda.call(|api| unsafe {
        if cuda.identity.cuda_version >= FIRST_WITHOUT_FAILED_INDEX {
            api.cuMemcpyBatchAsync_v2(to, from, lens.as_ptr(), count, how, &0, 1, stream)
        } else {
            api.cuMemcpyBatchAsync(to, from, lens.as_ptr(), count, how, &0, 1, &mut 0, stream)
        }
    })
}

/// Queues one rectangle with one call.
///
/// # Safety
///
/// As for [`Device::submit_rects`].
unsafe fn submit_2d(
    cuda: &Cuda,
    stream: RawStream,
    is_read: bool,
    rect: &Rect,
) -> Result<(), CudaError> {
    let host = Side2d {
        kind: ON_HOST,
        host: rect.host,
        pitch: rect.width.into(),
        ..Default::default()
    };
    let device = Side2d {
        kind: ON_DEVICE,
        device: rect.address,
        pitch: rect.pitch,
        ..Default::default()
    };
    let (to, from) = if is_read {
        (host, device)
    } else {
        (device, host)
    };
    let copy = Copy2d {
        from,
        to,
        width: rect.width.into(),
        height: rect.height.into(),
    };
    // SAFETY: the caller's promise.
    cuda.call(|api| unsafe { api.cuMemcpy2DAsync_v2(&copy, stream) })
}

/// Says whether a call has queued its copies. If CUDA only cannot take them in that form, they are
/// given to it run by run. Any that it had queued before it refused then move twice, which is
/// harmless.
fn is_queued(outcome: Result<(), CudaError>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.code, INVALID_VALUE | NOT_FOUND | NOT_SUPPORTED) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// # Safety
///
/// As for [`Device::submit_rects`].
pub(super) unsafe fn submit(
    cuda: &Cuda,
    stream: RawStream,
    is_read: bool,
    rects: &[Rect],
    is_page_locked: bool,
) -> Result<()> {
    let submit_runs = |rect: &Rect| {
        rect.runs().try_for_each(|run| {
            // SAFETY: the caller's promise.
            unsafe { cuda.submit(stream, run.op(is_read), run.address, run.len()) }
        })
    };
    let (runs, tall): (Vec<&Rect>, Vec<&Rect>) = rects.iter().partition(|rect| rect.height == 1);
    for rect in tall {
        let has_pitch = (u64::from(rect.width)..=MAX_PITCH).contains(&rect.pitch);
        // SAFETY: the caller's promise.
        if !(has_pitch && is_queued(unsafe { submit_2d(cuda, stream, is_read, rect) })?) {
            submit_runs(rect)?;
        }
    }
    // On pageable memory, the batch call is slower than a loop.
    let suits_batch = runs.len() > 1 && is_page_locked && cuda.info.has_batch_call;
    // SAFETY: the caller's promise.
    if suits_batch && is_queued(unsafe { submit_batch(cuda, stream, is_read, &runs) })? {
        return Ok(());
    }
    runs.into_iter().try_for_each(submit_runs)
}

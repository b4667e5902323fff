//! Checks of memory that the library did not allocate.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gdr_window::{Backend, Buffer, Error, ErrorKind, Limit, MIB, Route};

use super::{
    copies::BULK,
    harness::{Harness, ROUTES, refused, refused_as},
};
use crate::{
    cuda_memory::{Adopted, CudaMemory, Kind},
    errors::{Skip, skip},
    pattern::{Pattern, same},
};

fn not_device_memory(error: &Error) -> bool {
    matches!(error, Error::NotDeviceMemory { .. })
}

/// The window if the buffer has one, and else the engine.
fn explicit_route(buffer: &Buffer) -> Route {
    buffer.backend().map_or(Route::Engine, |_| Route::Window)
}

/// Whether a back end must map some memory.
#[derive(Clone, Copy, PartialEq)]
enum Window {
    Required,
    /// The `driver` back end maps it unless a setting or the machine stands in the way. The check
    /// is then skipped, with the reason.
    Expected,
}

/// Copies by each route that the buffer has. One with no window must say so, and copy all the same.
fn exercise(harness: &Harness, buffer: &Buffer, window: Window) -> Result<String> {
    let (routes, outcome) = match buffer.backend() {
        Ok(backend) => {
            ensure!(
                backend == harness.backend,
                "the {backend} back end took the memory"
            );
            (&ROUTES[..], Ok("copied by every route".into()))
        }
        Err(error) if window == Window::Required || error.kind() != ErrorKind::NoWindow => {
            return Err(error.into());
        }
        Err(error) => {
            refused(
                "a lease with no window",
                buffer.lease(0..1),
                ErrorKind::NoWindow,
            )?;
            refused(
                "a window write with no window",
                buffer.write_via(Route::Window, 0, &[0]),
                ErrorKind::NoWindow,
            )?;
            let outcome = match harness.backend {
                Backend::Driver => skip(format!("engine and auto copy, but {error}")),
                _ => Ok("this back end cannot map it and says so; engine and auto copy".into()),
            };
            (&[Route::Engine, Route::Auto][..], outcome)
        }
    };
    let mut model = harness.model(buffer)?;
    for &route in routes {
        for (offset, len) in [(0, 5), (buffer.len() - 3, 3), (1, buffer.len() - 2)] {
            model.round_trip(route, offset, len)?;
        }
    }
    model.verify().and(outcome)
}

/// Exercises a buffer from an odd address inside some memory, whose other bytes must stay.
fn exercise_inside(harness: &Harness, memory: &CudaMemory, window: Window) -> Result<String> {
    let whole = memory.adopt(&harness.gpu)?;
    let start = memory.len / 3 + 1;
    let detail = exercise(harness, &whole, window)?;
    let mut model = harness.model(&whole)?;
    let part = Adopted::part_of(&harness.gpu, &whole, start, start)?;
    part.write_via(explicit_route(&part), 0, model.change(start, start))?;
    model
        .verify()
        .context("through an interior pointer")
        .map(|()| detail)
}

pub fn part(harness: &Harness) -> Result<String> {
    let whole = harness.gpu.alloc(3 * harness.page)?;
    let mut model = harness.model(&whole)?;
    let start = harness.page / 2 + 1;
    let len = 2 * harness.page + 2;
    let part = Adopted::part_of(&harness.gpu, &whole, start, len)?;
    exercise(harness, &part, Window::Required)?;
    part.write_via(Route::Window, 0, model.change(start, len))?;
    model.verify()?;
    // SAFETY: nothing is done with a buffer that results.
    let too_long = unsafe { harness.gpu.adopt_raw(whole.device_ptr(), 1 << 40) };
    refused_as("a range past its allocation", too_long, not_device_memory)?;
    Ok("an unaligned range inside a larger block, whose other bytes stay".into())
}

pub fn owned(harness: &Harness) -> Result<String> {
    let owner = Arc::new(harness.gpu.alloc(MIB)?);
    let address = owner.device_ptr();
    let watched = Arc::downgrade(&owner);
    // SAFETY: the range is all of `owner`, which keeps it allocated.
    let buffer = unsafe { harness.gpu.adopt_owned(address, MIB, owner) }.map_err(Error::from)?;
    exercise(harness, &buffer.clone(), Window::Required)?;
    let lease = buffer.lease(0..8)?;
    drop(buffer);
    ensure!(
        watched.strong_count() == 1,
        "the owner was dropped under a lease"
    );
    drop(lease);
    ensure!(
        watched.strong_count() == 0,
        "the owner outlived the last lease"
    );
    Ok("its owner lives exactly as long as its clones and leases".into())
}

pub fn vmm(harness: &Harness) -> Result<String> {
    exercise_inside(
        harness,
        &CudaMemory::virtual_memory(harness.cuda()?, &[2], true)?,
        Window::Required,
    )?;
    let private = CudaMemory::virtual_memory(harness.cuda()?, &[1, 2], false)?;
    let detail =
        exercise_inside(harness, &private, Window::Expected).context("with no handle type")?;
    Ok(format!(
        "exportable: copied by every route; with no handle type: {detail}"
    ))
}

pub fn segments(harness: &Harness) -> Result<String> {
    let memory = CudaMemory::virtual_memory(harness.cuda()?, &[1, 2, 1], true)?;
    let buffer = memory.adopt(&harness.gpu)?;
    let boundary = memory.len / 4;
    exercise(harness, &buffer, Window::Required)?;
    let mut model = harness.model(&buffer)?;
    buffer
        .lease(boundary - 50..boundary + 50)?
        .write_at(0, model.change(boundary - 50, 100))?;
    model.verify()?;
    match buffer.lease_contiguous(boundary - 70..boundary + 70) {
        // One of gdrcopy's pins cannot span allocations.
        Err(error)
            if error.limit() == Some(Limit::Allocation) && harness.backend == Backend::Gdrcopy => {}
        lease => {
            super::leases::only_view(&lease?)?.write_at(0, model.change(boundary - 70, 140))?
        }
    }
    model.verify()?;
    Ok("every route over three allocations in one range, and leases over a boundary".into())
}

pub fn malloc(harness: &Harness) -> Result<String> {
    let window = if harness.backend == Backend::Gdrcopy {
        Window::Required
    } else {
        Window::Expected
    };
    let context = harness.cuda()?;
    let detail = exercise_inside(harness, &CudaMemory::malloc(context, BULK)?, window)?;

    // Small allocations share a GPU page.
    let memory = [
        CudaMemory::malloc(context, 40)?,
        CudaMemory::malloc(context, 40)?,
    ];
    let first = memory[0].adopt(&harness.gpu)?;
    let second = memory[1].adopt(&harness.gpu)?;
    exercise(harness, &first, window)?;
    let mut neighbour = harness.model(&first)?;
    exercise(harness, &second, window)?;
    neighbour.verify().context("in a neighbouring allocation")?;
    drop(first);
    exercise(harness, &second, window).context("after its neighbour was dropped")?;
    Ok(detail)
}

pub fn pool(harness: &Harness) -> Result<String> {
    // The pool's blocks are 32 MiB, so the second allocation starts inside one and ends in another.
    let stream = harness.cuda()?.new_stream()?;
    let memory = [
        CudaMemory::pool(&stream, 30 * MIB + 40)?,
        CudaMemory::pool(&stream, 4 * MIB)?,
    ];
    exercise_inside(harness, &memory[1], Window::Expected)
}

pub fn slice(harness: &Harness) -> Result<String> {
    let stream = harness.cuda()?.new_stream()?;
    if stream.context().has_async_alloc() {
        // cudarc needs the pool, so this skips the check where the pool does not work.
        CudaMemory::pool(&stream, 1)?;
    }
    let first = Pattern::fresh().bytes(BULK);
    let last = Pattern::fresh().bytes(BULK);
    let buffer = harness
        .gpu
        .adopt(stream.clone_htod(&first)?)
        .map_err(Error::from)?;
    let mut out = vec![0; first.len()];
    buffer.read_at(0, &mut out)?;
    same(0, &out, &first).context("adoption did not wait for the slice's stream")?;
    let exercised = exercise(harness, &buffer, Window::Expected);

    buffer.write_at(0, &last)?;
    let slice = buffer.into_slice::<u8>().map_err(Error::from)?;
    stream.memcpy_dtoh(&slice, &mut out)?;
    stream.synchronize()?;
    same(0, &out, &last).context("in the slice that was given back")?;
    exercised.map(|_| "taken with its stream's work done, and given back with ours".into())
}

pub fn host(harness: &Harness) -> Result<String> {
    let mut pageable = vec![0_u8; 4096];
    let mut locked = harness.gpu.alloc_host(4096)?;
    for (what, start) in [
        ("pageable memory", pageable.as_mut_ptr()),
        ("page-locked memory", locked.as_mut_ptr()),
    ] {
        // SAFETY: nothing is done with a buffer that results.
        let adopted = unsafe { harness.gpu.adopt_raw(start as u64, 4096) };
        refused_as(what, adopted, not_device_memory)?;
    }
    Ok("pageable and page-locked pointers are refused".into())
}

pub fn managed(harness: &Harness) -> Result<String> {
    let memory = CudaMemory::managed(harness.cuda()?, 4096)?;
    let by_name = |error: &Error| not_device_memory(error) && error.to_string().contains("managed");
    refused_as(
        "managed memory",
        memory.adopt(&harness.gpu).map(drop),
        by_name,
    )?;
    Ok("a managed pointer is refused by name".into())
}

/// Frees one kind of memory under a buffer that has a slot, and checks the allocation that follows
/// it.
fn freed_kind(harness: &Harness, kind: Kind) -> Result<()> {
    let memory = kind.alloc(harness.cuda()?, MIB)?;
    let address = memory.adopt(&harness.gpu)?.device_ptr();
    // SAFETY: the memory is ours, and is freed between calls, with no lease or swap.
    let stale = unsafe { harness.gpu.adopt_raw(address, MIB) }?;
    stale.write_via(explicit_route(&stale), 0, &[1; 64])?;
    drop(memory);
    let successor = kind.alloc(harness.cuda()?, MIB)?;
    check_stale(harness, &stale, &*successor.adopt(&harness.gpu)?)
}

fn check_stale(harness: &Harness, stale: &Buffer, successor: &Buffer) -> Result<()> {
    let mut model = harness.model(successor)?;

    for route in ROUTES {
        refused(
            "a write to freed memory",
            stale.write_via(route, 0, &[2; 64]),
            ErrorKind::Freed,
        )?;
    }
    refused("a flush of freed memory", stale.flush(), ErrorKind::Freed)?;
    refused(
        "a lease of freed memory",
        stale.lease(0..64),
        ErrorKind::Freed,
    )?;
    model.verify()
}

pub fn freed(harness: &Harness) -> Result<String> {
    let owner = harness.gpu.alloc(MIB)?;
    // SAFETY: the memory is ours, and is freed between calls, with no lease or swap.
    let stale = unsafe { harness.gpu.adopt_raw(owner.device_ptr(), MIB) }?;
    stale.write_via(Route::Window, 0, &[1; 64])?;
    // gdrcopy's module would revoke a pin of freed memory, and log that.
    if harness.backend == Backend::Gdrcopy {
        harness.gpu.trim();
    }
    owner.free_now()?;

    let successor = harness.gpu.alloc(MIB)?;
    check_stale(harness, &stale, &successor)?;
    if harness.backend == Backend::Driver {
        for kind in Kind::ALL {
            match freed_kind(harness, kind) {
                Err(error) if error.is::<Skip>() => {}
                checked => checked.with_context(|| format!("with {} memory", kind.name()))?,
            }
        }
    }
    let location = if successor.device_ptr() == stale.device_ptr() {
        "at the same address"
    } else {
        "elsewhere"
    };
    Ok(format!(
        "calls fail, and a new allocation {location} is untouched"
    ))
}

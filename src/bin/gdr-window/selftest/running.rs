//! Checks with kernels: what each side sees of the other, and working beside one that spins.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gdr_window::{Error, MIB, Route};

use super::{
    copies::BULK,
    harness::{Harness, ROUTES},
    kernels::{Kernels, words},
};
use crate::foreign::Kind;
use crate::pattern::same;
use crate::report::size;

/// Later rounds find the last one's bytes in the GPU's caches, and its slots resident.
const ROUNDS: usize = 3;

fn with_index_added(bytes: &[u8]) -> Vec<u8> {
    words(bytes)
        .zip(0..)
        .flat_map(|(word, index)| word.wrapping_add(index).to_le_bytes())
        .collect()
}

/// Sends bytes through a kernel, with the window on one side of it and the verifier on the other.
fn through_kernel(harness: &Harness, window_writes: bool) -> Result<String> {
    let (kernels, stream) = (Kernels::load(harness)?, harness.cuda()?.new_stream()?);
    let lengths = [4096, harness.budget + MIB];
    for len in lengths {
        let (source, target) = (harness.large_buffer(len)?, harness.large_buffer(len)?);
        for round in 1..=ROUNDS {
            let (bytes, mut out) = (harness.new_bytes(len), vec![0; len as usize]);
            if window_writes {
                source.write_via(Route::Window, 0, &bytes)?;
                kernels.add_index(&stream, &target, &source)?;
                harness.verifier.read(&target, 0, &mut out)?;
            } else {
                harness.verifier.write(&source, 0, &bytes)?;
                kernels.add_index(&stream, &target, &source)?;
                target.read_via(Route::Window, 0, &mut out)?;
            }
            same(0, &out, &with_index_added(&bytes))
                .with_context(|| format!("{len} bytes, round {round}"))?;
        }
    }
    Ok(format!(
        "{} and {}, {ROUNDS} times each",
        size(lengths[0]),
        size(lengths[1])
    ))
}

pub fn kernel_reads_window(harness: &Harness) -> Result<String> {
    through_kernel(harness, true)
}

pub fn window_reads_kernel(harness: &Harness) -> Result<String> {
    through_kernel(harness, false)
}

pub fn round_trips(harness: &Harness) -> Result<String> {
    const TRIPS: u32 = 2000;
    let kernels = Kernels::load(harness)?;
    let mut echo = kernels.echo(harness, &harness.cuda()?.new_stream()?, TRIPS)?;
    (0..TRIPS).try_for_each(|_| echo.round_trip())?;
    Ok(format!(
        "{TRIPS} round trips; the kernel never saw a flag before its data"
    ))
}

pub fn swap_behind_kernel(harness: &Harness) -> Result<String> {
    let (kernels, stream) = (Kernels::load(harness)?, harness.cuda()?.new_stream()?);
    let (buffer, mut host, mut out) = (
        harness.gpu.alloc(4096)?,
        harness.gpu.alloc_host(4096)?,
        [0; 4096],
    );
    let (mut mirror, lease) = (harness.mirror(&buffer)?, buffer.lease(..)?);
    let new = harness.new_bytes(4096);
    host.copy_from_slice(&new);

    let mut echo = kernels.echo(harness, &stream, 1)?;
    let swap = buffer.swap_in(0, host, &stream).map_err(Error::from)?;
    ensure!(
        echo.is_running()?,
        "queueing the swap waited for the kernel"
    );
    lease.read_at(0, &mut out)?;
    mirror
        .expect(0, &out)
        .context("the swap overtook the kernel")?;
    ensure!(
        !swap.is_done()?,
        "the swap claims to have ended before the kernel"
    );
    echo.round_trip()?;
    swap.wait().map_err(Error::from)?;
    mirror.at(0, 4096).copy_from_slice(&new);
    mirror.verify()?;
    Ok("it waits for the kernel ahead of it, and the caller does not".into())
}

/// The kernel is in the default stream, where it also holds up any call that waits for that.
/// So does the verifier, which must stay out until the end.
pub fn beside_spinning_kernel(harness: &Harness) -> Result<String> {
    let (gpu, context, kernels) = (&harness.gpu, harness.cuda()?, Kernels::load(harness)?);
    let stream = context.new_stream()?;
    // A kind that this GPU lacks has its own check.
    let foreign: Vec<_> = Kind::ALL
        .into_iter()
        .filter_map(|kind| kind.alloc(context, MIB).ok())
        .collect();
    let kept = gpu.alloc(BULK)?;
    let (mut mirror, mut out) = (harness.mirror(&kept)?, vec![0; BULK as usize]);

    let mut echo = kernels.echo(harness, &context.default_stream(), 1)?;
    let started = Instant::now();
    let after = |step: &str| -> Result<()> {
        ensure!(
            echo.is_running()?,
            "{step} did not return before the kernel ran out of time"
        );
        Ok(())
    };
    let buffer = gpu.alloc(BULK)?;
    after("allocating")?;
    for route in ROUTES {
        for len in [8, 100_000, BULK] {
            let out = &mut out[..len as usize];
            kept.write_via(route, 0, mirror.change(0, len))?;
            after(&format!("writing {len} bytes by {route}"))?;
            kept.read_via(route, 0, out)?;
            after(&format!("reading {len} bytes by {route}"))?;
            mirror.expect(0, out)?;
        }
    }
    buffer.fill(.., 7)?;
    after("filling")?;
    kept.copy_from(100, &buffer, 0..MIB)?;
    mirror.at(100, MIB).fill(7);
    after("copying within the GPU")?;

    for memory in &foreign {
        let adopted = memory.adopt(gpu)?;
        after("adopting")?;
        let route = if adopted.backend().is_ok() {
            Route::Window
        } else {
            Route::Auto
        };
        after("finding adopted memory in the driver")?;
        adopted.write_via(route, 0, mirror.at(0, MIB))?;
        adopted.read_at(0, &mut out[..MIB as usize])?;
        mirror.expect(0, &out[..MIB as usize])?;
        drop(adopted);
        after("using and dropping adopted memory")?;
    }

    let mut host = gpu.alloc_host(MIB as usize)?;
    after("allocating a host buffer")?;
    host.copy_from_slice(mirror.change(9, MIB));
    let host = kept
        .swap_in(9, host, &stream)
        .map_err(Error::from)?
        .wait()
        .map_err(Error::from)?;
    let host = kept
        .swap_out(5000, host, &stream)
        .map_err(Error::from)?
        .wait()
        .map_err(Error::from)?;
    mirror.expect(5000, &host)?;
    after("swapping")?;
    drop(host);
    after("dropping a host buffer")?;
    drop(
        buffer
            .swap_in(0, gpu.alloc_host(4096)?, &stream)
            .map_err(Error::from)?,
    );
    buffer.wait_for(&stream)?;
    after("dropping a swap")?;
    drop(buffer);
    gpu.trim();
    after("dropping a buffer")?;

    let took = started.elapsed();
    echo.round_trip()?;
    mirror.verify()?;
    Ok(format!(
        "allocated, adopted, copied by every route, swapped and dropped in {took:.0?}"
    ))
}

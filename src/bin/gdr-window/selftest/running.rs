//! Checks with kernels: what each side sees of the other, and working beside one that spins.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gdr_window::{Error, MIB, Route};

use super::{
    bench::{Bench, ROUTES},
    copies::BULK,
    foreign::Foreign,
    kernels::{Kernels, words},
};
use crate::pattern::same;
use crate::report::size;

/// Later rounds find the last one's bytes in the GPU's caches, and its slots resident.
const ROUNDS: usize = 3;

fn with_index_added(bytes: &[u8]) -> Vec<u8> {
    words(bytes).zip(0..).flat_map(|(word, index)| word.wrapping_add(index).to_le_bytes()).collect()
}

/// Sends bytes through a kernel, with the window on one side of it and the witness on the other.
fn through_kernel(bench: &Bench, window_writes: bool) -> Result<String> {
    let (kernels, stream) = (Kernels::load(bench)?, bench.cuda()?.new_stream()?);
    let lengths = [4096, bench.budget + MIB];
    for len in lengths {
        let (source, target) = (bench.large_buffer(len)?, bench.large_buffer(len)?);
        for round in 1..=ROUNDS {
            let (bytes, mut out) = (bench.fresh(len), vec![0; len as usize]);
            if window_writes {
                source.write_via(Route::Window, 0, &bytes)?;
                kernels.add_index(&stream, &target, &source)?;
                bench.witness.read(&target, 0, &mut out)?;
            } else {
                bench.witness.write(&source, 0, &bytes)?;
                kernels.add_index(&stream, &target, &source)?;
                target.read_via(Route::Window, 0, &mut out)?;
            }
            same(0, &out, &with_index_added(&bytes))
                .with_context(|| format!("{len} bytes, round {round}"))?;
        }
    }
    Ok(format!("{} and {}, {ROUNDS} times each", size(lengths[0]), size(lengths[1])))
}

pub fn kernel_reads_window(bench: &Bench) -> Result<String> {
    through_kernel(bench, true)
}

pub fn window_reads_kernel(bench: &Bench) -> Result<String> {
    through_kernel(bench, false)
}

pub fn round_trips(bench: &Bench) -> Result<String> {
    const TRIPS: u32 = 2000;
    let kernels = Kernels::load(bench)?;
    let mut echo = kernels.echo(bench, &bench.cuda()?.new_stream()?, TRIPS)?;
    (0..TRIPS).try_for_each(|_| echo.round_trip())?;
    Ok(format!("{TRIPS} round trips; the kernel never saw a flag before its data"))
}

pub fn swap_behind_kernel(bench: &Bench) -> Result<String> {
    let (kernels, stream) = (Kernels::load(bench)?, bench.cuda()?.new_stream()?);
    let (buffer, mut host, mut out) = (bench.gpu.alloc(4096)?, bench.gpu.alloc_host(4096)?, [0; 4096]);
    let (mut mirror, lease) = (bench.mirror(&buffer)?, buffer.lease(..)?);
    let new = bench.fresh(4096);
    host.copy_from_slice(&new);

    let mut echo = kernels.echo(bench, &stream, 1)?;
    let swap = buffer.swap_in(0, host, &stream).map_err(Error::from)?;
    ensure!(echo.is_running()?, "queueing the swap waited for the kernel");
    lease.read_at(0, &mut out)?;
    mirror.expect(0, &out).context("the swap overtook the kernel")?;
    ensure!(!swap.is_done()?, "the swap claims to have ended before the kernel");
    echo.round_trip()?;
    swap.wait().map_err(Error::from)?;
    mirror.at(0, 4096).copy_from_slice(&new);
    mirror.verify()?;
    Ok("it waits for the kernel ahead of it, and the caller does not".into())
}

/// The kernel is in the default stream, where it also holds up any call that waits for that.
/// So does the witness, which must stay out until the end.
pub fn beside_spinning_kernel(bench: &Bench) -> Result<String> {
    let (gpu, context, kernels) = (&bench.gpu, bench.cuda()?, Kernels::load(bench)?);
    let stream = context.new_stream()?;
    let foreign = [Foreign::malloc(context, MIB)?, Foreign::virtual_memory(context, &[1])?];
    let kept = gpu.alloc(BULK)?;
    let (mut mirror, mut out) = (bench.mirror(&kept)?, vec![0; BULK as usize]);

    let mut echo = kernels.echo(bench, &context.default_stream(), 1)?;
    let started = Instant::now();
    let after = |step: &str| -> Result<()> {
        ensure!(echo.is_running()?, "{step} did not return before the kernel ran out of time");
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
        adopted.write_at(0, mirror.at(0, MIB))?;
        adopted.read_at(0, &mut out[..MIB as usize])?;
        mirror.expect(0, &out[..MIB as usize])?;
        drop(adopted);
        after("using and dropping adopted memory")?;
    }

    let mut host = gpu.alloc_host(MIB as usize)?;
    after("allocating a host buffer")?;
    host.copy_from_slice(mirror.change(9, MIB));
    let host = kept.swap_in(9, host, &stream).map_err(Error::from)?.wait().map_err(Error::from)?;
    let host = kept.swap_out(5000, host, &stream).map_err(Error::from)?.wait().map_err(Error::from)?;
    mirror.expect(5000, &host)?;
    after("swapping")?;
    drop(host);
    after("dropping a host buffer")?;
    drop(buffer.swap_in(0, gpu.alloc_host(4096)?, &stream).map_err(Error::from)?);
    buffer.wait_for(&stream)?;
    after("dropping a swap")?;
    drop(buffer);
    gpu.trim();
    after("dropping a buffer")?;

    let took = started.elapsed();
    echo.round_trip()?;
    mirror.verify()?;
    Ok(format!("allocated, adopted, copied by every route, swapped and dropped in {took:.0?}"))
}

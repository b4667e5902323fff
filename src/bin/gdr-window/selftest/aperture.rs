//! Checks of how much BAR1 is held, by our count and by the driver's.

use std::{thread, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gdr_window::{Backend, Gpu, MIB, Route, instruments::read_through_read_only_slots};

use super::harness::Harness;
use crate::{
    errors::skip,
    pattern::{Pattern, host_memory},
    report::size,
};

/// Other programs move the driver's count too. A fault of ours would show every time.
const ATTEMPTS: usize = 3;
/// How long to watch for those programs.
const QUIET: Duration = Duration::from_millis(500);
/// Reading the count takes the driver's lock, which mapping a slot needs too.
const SAMPLE_EVERY: Duration = Duration::from_micros(100);

fn sliding_len(harness: &Harness) -> u64 {
    (4 * harness.budget).max(128 * MIB)
}

pub fn sliding(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(sliding_len(harness))?;
    let mut model = harness.model(&buffer)?;
    model.round_trip(Route::Window, 3, buffer.len() - 8)?;
    let stats = harness.gpu.stats();
    ensure!(
        stats.evictions > 0 && stats.engine_bytes == 0,
        "the window did not slide: {stats}"
    );
    Ok(format!(
        "{} each way, peak {} mapped, {} maps",
        size(buffer.len()),
        size(stats.peak_mapped),
        stats.maps
    ))
}

/// The driver's count of free BAR1 around and during some work.
struct Watched {
    before: u64,
    least: u64,
    most: u64,
    after: u64,
}

fn watch(gpu: &Gpu, work: impl FnOnce() -> Result<()> + Send) -> Result<Watched> {
    let free = || {
        gpu.bar1()
            .map(|bar1| bar1.free)
            .context("the driver stopped telling BAR1's figures")
    };
    let before = free()?;
    let mut least = before;
    let mut most = before;
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .spawn_scoped(scope, work)
            .context("cannot start a thread; check `ulimit -u`")?;
        while !worker.is_finished() {
            let now = free()?;
            least = least.min(now);
            most = most.max(now);
            thread::sleep(SAMPLE_EVERY);
        }
        worker
            .join()
            .map_err(|_| anyhow!("the watched thread panicked"))?
    })?;
    Ok(Watched {
        before,
        least,
        most,
        after: free()?,
    })
}

pub fn driver_count(harness: &Harness) -> Result<String> {
    let gpu = &harness.gpu;
    let Some(bar1) = gpu.bar1() else {
        return skip("the driver does not tell how much BAR1 is free");
    };
    let buffer = harness.large_buffer(sliding_len(harness))?;
    let pattern = Pattern::fresh();
    let mut host = host_memory(buffer.len())?;
    pattern.fill(0, &mut host);
    harness.verifier.write(&buffer, 0, &host)?;
    // gdrcopy has no read-only slots, and a driver that keeps all memory mapped counts no others.
    let read_only = harness.backend != Backend::Gdrcopy;

    let mut figures = String::new();
    for _ in 0..ATTEMPTS {
        host.fill(0);
        let Watched {
            before,
            least,
            after,
            ..
        } = watch(gpu, || {
            if read_only {
                read_through_read_only_slots(&buffer, 0, &mut host)?;
            } else {
                buffer.read_via(Route::Window, 0, &mut host)?;
                gpu.trim();
            }
            Ok(())
        })?;
        pattern.check(0, &host)?;
        let fell = before - least;
        figures = format!(
            "free BAR1 went from {} to {} and then {} KiB over {}: it fell by {} of a {} budget",
            before >> 10,
            least >> 10,
            after >> 10,
            size(buffer.len()),
            size(fell),
            size(harness.budget),
        );
        if fell > 0 && fell <= harness.budget && after == before {
            return Ok(figures);
        }
        if fell == 0 && !read_only && bar1.total >= harness.cuda()?.total_mem()? as u64 {
            return skip("this driver keeps all memory mapped, so gdrcopy's pins take no BAR1");
        }
    }
    let idle = watch(gpu, || {
        thread::sleep(QUIET);
        Ok(())
    })?;
    if idle.least != idle.most {
        return skip(format!("other programs keep changing the count; {figures}"));
    }
    bail!("{figures}, {ATTEMPTS} times running, with no other program seen to change it")
}

pub fn trim(harness: &Harness) -> Result<String> {
    let gpu = &harness.gpu;
    let buffer = gpu.alloc(2 * harness.page)?;
    let mut model = harness.model(&buffer)?;
    model.round_trip(Route::Window, 0, buffer.len())?;
    let stats = gpu.stats();
    ensure!(stats.mapped > 0, "no slot stayed resident: {stats}");
    gpu.trim();
    let stats = gpu.stats();
    ensure!(
        stats.mapped == 0 && stats.slots == 0,
        "trim left slots: {stats}"
    );
    model.verify()?;
    model.round_trip(Route::Window, 1, harness.page)?;
    drop(buffer);
    let stats = gpu.stats();
    ensure!(stats.mapped == 0, "a dropped buffer left slots: {stats}");
    Ok("nothing is pinned after a trim, or after a buffer is dropped".into())
}

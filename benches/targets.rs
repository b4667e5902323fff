//! The figures that `copybw` and `copylat` do not show, each as a ratio within this run.
//!
//! `cargo bench --bench targets` uses the simulator; with `GDR_WINDOW_DEVICE=0` the first three
//! use that GPU.

mod common;

use std::{
    fs,
    io::Write,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use common::{Result, ratio, seconds};
use gdr_window::{
    Buffer, ErrorKind, GIB, Gpu, MIB, Route,
    sim::{Call, Sim},
};

const BUDGET: u64 = 220 * MIB;

/// Millions of 8-byte writes a second, from threads that write `stride` apart.
fn small_writes(buffer: &Buffer, threads: u64, stride: u64) -> Result<f64> {
    const WRITES: u64 = 300_000;
    let write =
        |offset| (0..WRITES).try_for_each(|value| buffer.write_at(offset, &value.to_le_bytes()));
    let time = seconds(|| {
        thread::scope(|scope| {
            let writers: Vec<_> = (0..threads)
                .map(|index| scope.spawn(move || write(index * stride)))
                .collect();
            writers
                .into_iter()
                .try_for_each(|writer| Ok(writer.join().map_err(|_| "a writer panicked")??))
        })
    })?;
    Ok((threads * WRITES) as f64 / time / 1e6)
}

fn resident_bytes() -> Result<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm")?
        .split(' ')
        .nth(1)
        .ok_or("no statm")?
        .parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}

/// The nanoseconds that the library's threads have run for.
fn our_cpu_time() -> Result<u64> {
    fs::read_dir("/proc/self/task")?.try_fold(0, |total, task| {
        let task = task?.path();
        if !fs::read_to_string(task.join("comm"))?.starts_with("gdr-") {
            return Ok(total);
        }
        Ok(total
            + fs::read_to_string(task.join("schedstat"))?
                .split(' ')
                .next()
                .ok_or("no schedstat")?
                .parse::<u64>()?)
    })
}

fn on_the_device() -> Result {
    let mut host = vec![1; 256 << 20];
    // The context is CUDA's memory and not ours, so it is made before the count starts.
    #[cfg(feature = "cudarc")]
    let _context = common::device()
        .map(|index| gdr_window::cudarc::driver::CudaContext::new(index as usize))
        .transpose()?;
    let before = resident_bytes()?;
    let gpu = common::builder().budget(BUDGET).open()?;
    println!("{}", gpu.name());
    for size in if gpu.is_simulated() {
        [GIB / 4, 4 * GIB]
    } else {
        [GIB, 16 * GIB]
    } {
        let buffer = gpu.alloc(size)?;
        for route in [Route::Window, Route::Engine] {
            (0..size)
                .step_by(host.len())
                .try_for_each(|offset| buffer.write_via(route, offset, &host).map(drop))?;
            buffer.read_via(route, 0, &mut host)?;
        }
        gpu.trim();
        let grown = resident_bytes()?.saturating_sub(before) as f64 / MIB as f64;
        println!(
            "  host memory after a {} MiB buffer by both routes: {grown:.1} MiB",
            size / MIB
        );
    }

    let buffer = gpu.alloc(GIB)?;
    for (stride, layout) in [(4 * MIB, "a slot each"), (4096, "one slot")] {
        let [ratio, eight, one] =
            ratio(|many| small_writes(&buffer, if many { 8 } else { 1 }, stride))?;
        println!(
            "  8-byte writes, 8 threads / 1 thread, {layout}: {ratio:.2} ({eight:.1} and {one:.1} million a second)"
        );
    }

    // A small BAR's idle slots are given back first.
    thread::sleep(Duration::from_secs(2));
    let before = our_cpu_time()?;
    thread::sleep(Duration::from_secs(2));
    println!(
        "  CPU time of our threads in 2 s of idling: {} ns",
        our_cpu_time()? - before
    );
    Ok(())
}

/// The delays are those published for gdrcopy on a V100.
fn slow_pins() -> Result {
    let sim = Sim::new()?;
    let gpu = Gpu::builder()
        .sim(&sim)
        .budget(BUDGET)
        .route(Route::Window)
        .open()?;
    let buffer = gpu.alloc(2 * GIB)?;
    let host = vec![1; 2 << 30];
    buffer.write_at(0, &host)?;
    let one_call = || Ok(buffer.write_at(0, &host)?);
    let cursor = || {
        let mut cursor = buffer.cursor();
        for part in host.chunks(64 << 10) {
            cursor.write_all(part)?;
        }
        Ok(())
    };
    let leases = || {
        for lease in buffer.leases(..) {
            let lease = lease?;
            lease.write_at(0, &host[lease.offset() as usize..][..lease.len() as usize])?;
        }
        Ok(())
    };
    let scans: [(_, &dyn Fn() -> Result); 3] = [
        ("one call", &one_call),
        ("64 KiB cursor writes", &cursor),
        ("lease iterator", &leases),
    ];
    for (name, scan) in scans {
        let [ratio, delayed, plain] = ratio(|delayed| {
            gpu.trim();
            let micros = |micros| Duration::from_micros(if delayed { micros } else { 0 });
            sim.set_delay(Call::Pin, micros(1300), micros(130));
            sim.set_delay(Call::Unpin, micros(700), micros(130));
            Ok(host.len() as f64 / seconds(scan)? / 1e9)
        })?;
        println!("  V100 pin costs / none, {name}: {ratio:.2} ({delayed:.2} and {plain:.2} GB/s)");
    }
    Ok(())
}

/// Allocates buffers, touches every 4 MiB of each through a slot, and drops them.
fn bookkeeping(buffers: u64, size: u64) -> Result<f64> {
    let gpu = Gpu::builder()
        .sim(&Sim::builder().memory(200 * GIB).build()?)
        .budget(16 * MIB)
        .route(Route::Window)
        .open()?;
    seconds(|| {
        let buffers = (0..buffers)
            .map(|_| gpu.alloc(size))
            .collect::<gdr_window::Result<Vec<_>>>()?;
        Ok(buffers.iter().try_for_each(|buffer| {
            (0..size)
                .step_by(4 << 20)
                .try_for_each(|offset| buffer.write_at(offset, &[1]))
        })?)
    })
}

/// Fills a pool, frees every other piece, and times placing pieces that fit none of the gaps.
fn fragmented_pool(pieces: usize) -> Result<f64> {
    let pool = Gpu::builder()
        .sim(&Sim::new()?)
        .route(Route::Window)
        .open()?
        .pool()
        .build()?;
    let mut small = (0..pieces)
        .map(|_| pool.alloc(512))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let mut keep = false;
    small.retain(|_| {
        keep = !keep;
        keep
    });
    let mut large = Vec::new();
    seconds(|| {
        (0..pieces / 10).try_for_each(|_| Ok(pool.alloc(1024).map(|piece| large.push(piece))?))
    })
}

/// The seconds that the longest lease takes, while some threads each keep taking 64 bytes for 1 ms.
fn longest_lease(threads: u64) -> Result<f64> {
    let gpu = Gpu::builder().sim(&Sim::new()?).open()?;
    let buffer = gpu.alloc(GIB)?;
    let stop = AtomicBool::new(false);
    let keep_leasing = |offset: u64| {
        while !stop.load(Relaxed) {
            let _lease = buffer.lease(offset..offset + 64);
            thread::sleep(Duration::from_millis(1));
        }
    };
    thread::scope(|scope| {
        (0..threads).for_each(|index| _ = scope.spawn(move || keep_leasing(GIB / 2 + index * MIB)));
        thread::sleep(Duration::from_millis(20));
        let waited = seconds(|| Ok(buffer.lease(1..1 + gpu.max_lease_len()).map(drop)?));
        stop.store(true, Relaxed);
        waited
    })
}

/// Times queueing requests behind a lease that leaves no room, and serving them once it has gone.
fn long_queue(requests: u64) -> Result<f64> {
    let gpu = Gpu::builder()
        .sim(&Sim::new()?)
        .budget(MIB)
        .timeout(Duration::MAX)
        .open()?;
    let buffer = gpu.alloc(GIB)?;
    let mut context = Context::from_waker(Waker::noop());
    let obstacle = buffer.lease(1..1 + gpu.max_lease_len())?;
    let offsets = (0..requests).map(|index| MIB + index * (64 << 10));
    let mut queue: Vec<_> = offsets
        .map(|offset| buffer.request_lease(offset..offset + 8))
        .collect();
    seconds(|| {
        queue
            .iter_mut()
            .for_each(|request| _ = Pin::new(request).poll(&mut context));
        drop(obstacle);
        queue
            .iter_mut()
            .try_for_each(|request| match Pin::new(request).poll(&mut context) {
                Poll::Ready(lease) => Ok(lease.map(drop)?),
                Poll::Pending => Err("the first request in the queue was not served".into()),
            })
    })
}

/// Times polling requests whose time has run out together.
fn requests_time_out(requests: u64) -> Result<f64> {
    const TIMEOUT: Duration = Duration::from_millis(200);
    let gpu = Gpu::builder()
        .sim(&Sim::new()?)
        .budget(MIB)
        .timeout(TIMEOUT)
        .open()?;
    let buffer = gpu.alloc(GIB)?;
    let mut context = Context::from_waker(Waker::noop());
    let _obstacle = buffer.lease(1..1 + gpu.max_lease_len())?;
    let offsets = (0..requests).map(|index| MIB + index * (64 << 10));
    let mut queue: Vec<_> = offsets
        .map(|offset| buffer.request_lease(offset..offset + 8))
        .collect();
    queue
        .iter_mut()
        .for_each(|request| _ = Pin::new(request).poll(&mut context));
    thread::sleep(TIMEOUT);
    seconds(|| {
        queue
            .iter_mut()
            .try_for_each(|request| match Pin::new(request).poll(&mut context) {
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::NoRoom => Ok(()),
                _ => Err("a request did not time out".into()),
            })
    })
}

fn main() -> Result {
    on_the_device()?;
    if common::device().is_some() {
        return Ok(());
    }
    slow_pins()?;
    let [size, ..] = ratio(|tenfold| bookkeeping(1, if tenfold { 160 * GIB } else { 16 * GIB }))?;
    let [count, ..] = ratio(|tenfold| bookkeeping(if tenfold { 10_000 } else { 1000 }, 16 * MIB))?;
    println!(
        "  time for ten times the buffer size: {size:.1} times; for ten times the buffers: {count:.1} times"
    );
    let [pool, ..] = ratio(|tenfold| fragmented_pool(if tenfold { 100_000 } else { 10_000 }))?;
    println!("  time for ten times the pieces in a fragmented pool: {pool:.1} times");
    let [queue, ..] = ratio(|tenfold| long_queue(if tenfold { 10_000 } else { 1000 }))?;
    println!("  time for ten times the waiting requests: {queue:.1} times");
    let [expired, ..] = ratio(|tenfold| requests_time_out(if tenfold { 10_000 } else { 1000 }))?;
    println!("  time for ten times the requests that time out together: {expired:.1} times");
    let [_, contested, alone] = ratio(|contested| longest_lease(if contested { 8 } else { 0 }))?;
    println!(
        "  wait for the longest lease / the 1 ms that 8 threads hold theirs: {:.1}",
        (contested - alone) * 1e3
    );
    Ok(())
}

//! Checks with the kernels of `kernels.ptx`: what each side sees of the other, and working beside
//! one that spins.
#![allow(unsafe_code)]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use cudarc::{
    driver::{CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg, sys::CUresult},
    nvrtc::Ptx,
};
use gdr_window::{Buffer, Lease, MIB, Route};

use super::{
    copies::BULK,
    harness::{Harness, ROUTES},
};
use crate::{
    cuda_memory::Kind,
    errors::skip,
    pattern::{Pattern, same},
    report::size,
    rng::Rng,
    scattered,
};

/// When the polling kernel ends by itself: sooner than a display's watchdog would end it.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const PAYLOAD_WORDS: u32 = 64;
/// Later rounds find the last one's bytes in the GPU's caches, and its slots resident.
const ROUNDS: usize = 3;

const FLAG: u64 = 0;
const SUM: u64 = 128;
const ANSWER: u64 = 132;
const STATE: u64 = 136;
const RUNNING: u32 = 1;

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from_le_bytes(*word))
}

struct Kernels {
    add_index: CudaFunction,
    echo: CudaFunction,
}

impl Kernels {
    fn load(harness: &Harness) -> Result<Self> {
        let ptx = Ptx::from_src(include_str!("kernels.ptx"));
        let module = match harness.cuda()?.load_module(ptx) {
            Err(DriverError(
                code @ (CUresult::CUDA_ERROR_NOT_SUPPORTED
                | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND),
            )) => return skip(format!("this driver loads no PTX ({code:?})")),
            module => module.context("loading the kernels")?,
        };
        Ok(Self {
            add_index: module.load_function("add_index")?,
            echo: module.load_function("echo")?,
        })
    }

    /// Sets each 32-bit word of `target` to that of `source` plus its index, and waits for that.
    fn add_index(&self, stream: &Arc<CudaStream>, target: &Buffer, source: &Buffer) -> Result<()> {
        let words = u32::try_from(target.len().min(source.len()) / 4)?;
        let mut launch = stream.launch_builder(&self.add_index);
        launch.arg(target).arg(source).arg(&words);
        // SAFETY: the arguments are the kernel's, and both buffers hold `words` until it has ended.
        unsafe { launch.launch(LaunchConfig::for_num_elems(words)) }?;
        Ok(target.wait_for(stream)?)
    }

    /// Starts the polling kernel, and returns once it runs.
    fn echo(&self, harness: &Harness, stream: &Arc<CudaStream>, rounds: u32) -> Result<Echo> {
        let mailbox = harness.gpu.alloc(256)?;
        let payload = harness.gpu.alloc(4 * u64::from(PAYLOAD_WORDS))?;
        harness.verifier.write(&mailbox, 0, &[0; 256])?;
        let echo = Echo {
            mailbox: mailbox.lease(..)?,
            payload,
            stream: stream.clone(),
            round: 0,
        };
        let nanos = TIME_LIMIT.as_nanos() as u64;
        let mut launch = stream.launch_builder(&self.echo);
        launch
            .arg(&mailbox)
            .arg(&echo.payload)
            .arg(&PAYLOAD_WORDS)
            .arg(&rounds)
            .arg(&nanos);
        // SAFETY: the arguments are the kernel's, and `echo` keeps both buffers until it has ended.
        unsafe {
            launch.launch(LaunchConfig {
                grid_dim: (1, 1, 1),
                block_dim: (1, 1, 1),
                shared_mem_bytes: 0,
            })
        }?;
        echo.mailbox
            .wait_u32(STATE, RUNNING, TIME_LIMIT)
            .context("the window never saw the kernel start")?;
        Ok(echo)
    }
}

/// A kernel that polls a flag, for some rounds or until its time is up.
struct Echo {
    mailbox: Lease,
    payload: Buffer,
    stream: Arc<CudaStream>,
    round: u32,
}

impl Echo {
    fn is_running(&self) -> Result<bool> {
        Ok(self.mailbox.load_u32(STATE)? == RUNNING)
    }

    /// Writes a payload to one buffer, publishes a flag in another, and checks the kernel's sum.
    fn round_trip(&mut self) -> Result<()> {
        self.round += 1;
        let round = self.round;
        let bytes = Pattern::fresh().bytes(4 * u64::from(PAYLOAD_WORDS));
        self.payload.write_via(Route::Window, 0, &bytes)?;
        self.mailbox.publish_u32(FLAG, round)?;
        self.mailbox
            .wait_u32(ANSWER, round, TIME_LIMIT)
            .with_context(|| format!("the kernel did not answer flag {round}"))?;
        let sum = words(&bytes).fold(0, u32::wrapping_add);
        ensure!(
            self.mailbox.load_u32(SUM)? == sum,
            "the kernel saw flag {round} before its data"
        );
        Ok(())
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        // The kernel must end before its memory goes. A failure here shows again at close.
        _ = self.stream.synchronize();
    }
}

fn with_index_added(bytes: &[u8]) -> Vec<u8> {
    words(bytes)
        .zip(0..)
        .flat_map(|(word, index)| word.wrapping_add(index).to_le_bytes())
        .collect()
}

/// Sends bytes through a kernel, with the window on one side of it and the verifier on the other.
fn through_kernel(harness: &Harness, window_writes: bool) -> Result<String> {
    let kernels = Kernels::load(harness)?;
    let stream = harness.cuda()?.new_stream()?;
    let lengths = [4096, harness.budget + MIB];
    for len in lengths {
        let source = harness.large_buffer(len)?;
        let target = harness.large_buffer(len)?;
        for round in 1..=ROUNDS {
            let bytes = Pattern::fresh().bytes(len);
            let mut out = vec![0; len as usize];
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
    let [short, long] = lengths.map(size);
    Ok(format!("{short} and {long}, {ROUNDS} times each"))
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
    let kernels = Kernels::load(harness)?;
    let stream = harness.cuda()?.new_stream()?;
    let buffer = harness.gpu.alloc(4096)?;
    let mut model = harness.model(&buffer)?;
    let lease = buffer.lease(..)?;
    let old = model.at(0, 4096).to_vec();
    let mut host = harness.gpu.alloc_host(4096)?;
    host.copy_from_slice(model.change(0, 4096));

    let mut echo = kernels.echo(harness, &stream, 1)?;
    let swap = buffer.swap_in(0, host, &stream)?;
    ensure!(
        echo.is_running()?,
        "queueing the swap waited for the kernel"
    );
    let mut out = [0; 4096];
    lease.read_at(0, &mut out)?;
    same(0, &out, &old).context("the swap overtook the kernel")?;
    ensure!(
        !swap.is_done()?,
        "the swap claims to have ended before the kernel"
    );
    echo.round_trip()?;
    swap.wait()?;

    model.verify()?;
    Ok("it waits for the kernel ahead of it, and the caller does not".into())
}

/// The kernel is in the default stream, where it also holds up any call that waits for that.
/// So does the verifier, which must stay out until the end.
pub fn beside_spinning_kernel(harness: &Harness) -> Result<String> {
    let gpu = &harness.gpu;
    let context = harness.cuda()?;
    let kernels = Kernels::load(harness)?;
    let stream = context.new_stream()?;
    // A kind that this GPU lacks has its own check.
    let allocations: Vec<_> = Kind::ALL
        .into_iter()
        .filter_map(|kind| kind.alloc(context, MIB).ok())
        .collect();
    let kept = gpu.alloc(BULK)?;
    let mut model = harness.model(&kept)?;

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
            model.write(route, 0, len)?;
            after(&format!("writing {len} bytes by {route}"))?;
            model.check_read(route, 0, len)?;
            after(&format!("reading {len} bytes by {route}"))?;
        }
    }
    scattered::rows(&mut model, &mut Rng::new(0), 0, MIB)?;
    after("copying scattered rows")?;
    buffer.fill(.., 7)?;
    after("filling")?;
    kept.copy_from(100, &buffer, 0..MIB)?;
    model.at(100, MIB).fill(7);
    after("copying within the GPU")?;

    for memory in &allocations {
        let adopted = memory.adopt(gpu)?;
        after("adopting")?;
        let route = if adopted.backend().is_ok() {
            Route::Window
        } else {
            Route::Auto
        };
        after("finding adopted memory in the driver")?;
        adopted.write_via(route, 0, model.at(0, MIB))?;
        let mut out = vec![0; MIB as usize];
        adopted.read_at(0, &mut out)?;
        model.expect(0, &out)?;
        drop(adopted);
        after("using and dropping adopted memory")?;
    }

    let mut host = gpu.alloc_host(MIB as usize)?;
    after("allocating a host buffer")?;
    host.copy_from_slice(model.change(9, MIB));
    let host = kept.swap_in(9, host, &stream)?.wait()?;
    let host = kept.swap_out(5000, host, &stream)?.wait()?;
    model.expect(5000, &host)?;
    after("swapping")?;
    drop(host);
    after("dropping a host buffer")?;
    drop(buffer.swap_in(0, gpu.alloc_host(4096)?, &stream)?);
    buffer.wait_for(&stream)?;
    after("dropping a swap")?;
    drop(buffer);
    gpu.trim();
    after("dropping a buffer")?;

    let took = started.elapsed();
    echo.round_trip()?;
    model.verify()?;
    Ok(format!(
        "allocated, adopted, copied by every route, scattered, swapped and dropped in {took:.0?}"
    ))
}

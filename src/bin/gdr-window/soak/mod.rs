//! `soak`: random, checked operations from many threads, under a tiny budget that is contested.

mod worker;

use std::{
    fmt, fs, io,
    num::NonZeroU64,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use gdr_window::{Buffer, ErrorKind, Gpu, KIB, MIB, instruments::BareSlot};
use serde::Serialize;

use self::worker::{BUFFERS, PARTITION, Worker};
use crate::{
    cuda_memory::{CudaMemory, Kind},
    errors::{Skip, has_kind},
    options::{DEVICE_WITHOUT_FALLBACK, GpuOptions, Opened, parse_seconds},
    report::{self, size},
    rng::Rng,
    verifier::Verifier,
};

const THREADS: u64 = 16;
const BUDGET: u64 = 4 * MIB;
/// How long the tenant stays, or stays away.
const TENANCY: Duration = Duration::from_millis(50);
/// What the allocator may keep for sixteen threads that have freed it.
const ALLOCATOR_SLACK: u64 = 16 * MIB;

#[derive(Args)]
#[command(mut_arg("window", |arg| arg.help("The BAR1 budget [default: 4M]")))]
#[command(mut_arg("device", |arg| arg.help(DEVICE_WITHOUT_FALLBACK)))]
pub struct Options {
    #[command(flatten)]
    gpu: GpuOptions,
    /// How many operations to check
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = |text: &str| text.trim().parse::<NonZeroU64>())]
    operations: NonZeroU64,
    /// Run for this long instead
    #[arg(long, value_name = "N", conflicts_with = "operations", value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Chooses each thread's operations. How the threads interleave still varies
    #[arg(long, value_name = "N", default_value = "1", value_parser = |text: &str| text.trim().parse::<u64>())]
    seed: u64,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

/// Another user of BAR1, outside our budget.
struct Tenant<'a> {
    opened: &'a Opened,
    rng: Rng,
    memory: &'a Buffer,
    slot: Option<BareSlot<'a>>,
    present: bool,
    visits: u64,
}

impl Tenant<'_> {
    /// On the simulator it leaves less than the budget, down to four pages. A real BAR1 must never
    /// fill, so there it takes a few MiB, and only while plenty is free.
    fn toggle(&mut self) -> Result<()> {
        let Opened { gpu, sim, .. } = self.opened;
        self.present = !self.present;
        if let Some(sim) = sim {
            sim.set_tenant(0);
            let space = gpu.bar1().map_or(0, |bar1| bar1.pinnable) + sim.counts().pinned;
            let left = (4 + self.rng.below(32)) * gpu.page_size();
            if self.present {
                sim.set_tenant(space.saturating_sub(left));
                self.visits += 1;
            }
        } else if self.present && gpu.bar1().is_none_or(|bar1| bar1.pinnable > 64 * MIB) {
            // Another program may have taken the space, and then it is the tenant.
            self.slot = match BareSlot::new(self.memory, 0, self.memory.len()) {
                Err(error) if error.kind() == ErrorKind::NoRoom => None,
                slot => Some(slot.context("the tenant's slot")?),
            };
            self.visits += u64::from(self.slot.is_some());
        } else {
            self.slot = None;
        }
        Ok(())
    }
}

/// How far the run has come.
struct RunState<'a> {
    options: &'a Options,
    started: Instant,
    operations: AtomicU64,
    failed: AtomicBool,
}

impl RunState<'_> {
    fn percent(&self, operations: u64) -> u64 {
        match self.options.seconds {
            Some(seconds) => (100.0 * self.started.elapsed().div_duration_f64(seconds)) as u64,
            None => {
                (100 * u128::from(operations) / u128::from(self.options.operations.get())) as u64
            }
        }
    }

    /// Counts one more operation, unless the run has come to `percent` or has failed.
    fn take_operation(&self, percent: u64) -> bool {
        let next = |done| (self.percent(done) < percent).then_some(done + 1);
        !self.failed.load(Relaxed) && self.operations.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}

/// Runs the workers until `percent` of the run, with the tenant on this thread.
fn phase(workers: &mut [Worker], tenant: &mut Tenant, run: &RunState, percent: u64) -> Result<()> {
    let opened = tenant.opened;
    let progress = report::progress(100);
    let work = |worker: &mut Worker| {
        // This makes the GPU's context current on the thread.
        let _context = Verifier::new(opened)?;
        while run.take_operation(percent) {
            worker.step()?;
        }
        worker.verify()
    };
    let stop = |_: &anyhow::Error| run.failed.store(true, Relaxed);
    thread::scope(|scope| {
        let spawn =
            |worker| thread::Builder::new().spawn_scoped(scope, || work(worker).inspect_err(stop));
        let threads = workers
            .iter_mut()
            .map(spawn)
            .collect::<io::Result<Vec<_>>>();
        let threads = threads
            .context("cannot start the threads; check `ulimit -u`")
            .inspect_err(stop)?;
        while !threads.iter().all(|thread| thread.is_finished()) {
            tenant.toggle().inspect_err(stop)?;
            progress.set_position(run.percent(run.operations.load(Relaxed)));
            thread::sleep(TENANCY);
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    if tenant.present {
        tenant.toggle()?;
    }
    Ok(())
}

/// What the process holds while no operation runs and no slot is resident.
#[derive(Clone, Copy, Serialize)]
struct Footprint {
    /// Resident anonymous memory, which leaves out the simulated GPU's.
    memory: u64,
    /// The library's staging buffers. They are allocated when first needed, up to a fixed size.
    staging: u64,
    descriptors: usize,
}

impl Footprint {
    fn read(gpu: &Gpu) -> Result<Self> {
        gpu.trim();
        let stats = gpu.stats();
        ensure!(stats.mapped == 0, "slots are left after a trim: {stats}");
        let status =
            fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
        let field = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        let kib: u64 = field
            .context("/proc/self/status has no RssAnon")?
            .trim()
            .parse()?;
        Ok(Self {
            memory: kib * KIB,
            staging: stats.staging,
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
        })
    }

    fn check_against(self, before: Self) -> Result<()> {
        let opened = self.descriptors.saturating_sub(before.descriptors);
        let grown = self.memory.saturating_sub(before.memory);
        ensure!(
            opened == 0,
            "{opened} more descriptors are open than after the warm-up"
        );
        let allowed = ALLOCATOR_SLACK + self.staging.saturating_sub(before.staging);
        ensure!(
            grown <= allowed,
            "memory grew by {} after the warm-up; {} is allowed",
            size(grown),
            size(allowed)
        );
        Ok(())
    }
}

/// A run that finds a wrong byte fails, and prints no report.
#[derive(Serialize)]
struct Report<'a> {
    device: &'a str,
    simulated: bool,
    backend: String,
    /// The kinds of memory that were used beside `Gpu::alloc`'s, in one buffer each.
    adopted: Vec<&'static str>,
    seed: u64,
    operations: u64,
    seconds: f64,
    window: u64,
    peak_mapped: u64,
    maps: u64,
    unmaps: u64,
    refusals: u64,
    tenant_visits: u64,
    verified: bool,
    /// After the first fifth of the run.
    warm: Footprint,
    end: Footprint,
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            device,
            backend,
            seed,
            operations,
            seconds,
            maps,
            refusals,
            tenant_visits,
            warm,
            end,
            ..
        } = self;
        if self.simulated {
            writeln!(f, "Simulated: this ran on no GPU.")?;
        }
        let [window, peak, from, to] =
            [self.window, self.peak_mapped, warm.memory, end.memory].map(size);
        let kinds = [&["Gpu::alloc"], &self.adopted[..]].concat().join(", ");
        writeln!(
            f,
            "{device}, {backend} back end: {THREADS} threads, {BUFFERS} buffers, {window} budget, seed {seed}\n\
             Kinds of memory: {kinds}\n\
             {operations} operations in {seconds:.1} s, with no wrong byte\n\
             Peak {peak} mapped, {maps} maps, {refusals} refusals, {tenant_visits} visits of the tenant\n\
             Since the warm-up: memory {from} to {to}, descriptors {} to {}",
            warm.descriptors, end.descriptors
        )
    }
}

/// Allocates memory of each kind that has a window here, and says which kinds are left out.
fn cuda_memory(gpu: &Gpu, verifier: &Verifier) -> Result<Vec<(Kind, CudaMemory)>> {
    let mut found = Vec::new();
    let Some(context) = verifier.context() else {
        return Ok(found);
    };
    for kind in Kind::ALL {
        let memory = kind.alloc(context, THREADS * PARTITION).and_then(|memory| {
            memory.adopt(gpu)?.backend()?;
            Ok(memory)
        });
        match memory {
            Ok(memory) => found.push((kind, memory)),
            Err(error) if error.is::<Skip>() || has_kind(&error, ErrorKind::NoWindow) => {
                report::note(format!("leaving out {} memory: {error}", kind.name()));
            }
            Err(error) => return Err(error.context(format!("cannot use {} memory", kind.name()))),
        }
    }
    Ok(found)
}

fn soak(options: &Options, opened: &Opened) -> Result<()> {
    let gpu = &opened.gpu;
    let verifier = Verifier::new(opened)?;
    let memory = gpu.alloc(BUDGET)?;
    let backend = memory.backend()?;
    let allocations = cuda_memory(gpu, &verifier)?;
    let adopted = allocations
        .iter()
        .map(|(_, memory)| memory.adopt(gpu))
        .collect::<Result<Vec<_>, _>>()?;
    let own = (adopted.len()..BUFFERS)
        .map(|_| gpu.alloc(THREADS * PARTITION))
        .collect::<Result<Vec<_>, _>>()?;
    let buffers: Vec<&Buffer> = own
        .iter()
        .chain(adopted.iter().map(|buffer| &**buffer))
        .collect();
    let workers =
        (0..THREADS).map(|number| Worker::new(gpu, &buffers, &verifier, options.seed, number));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    let mut tenant = Tenant {
        opened,
        rng: Rng::new(options.seed),
        memory: &memory,
        slot: None,
        present: false,
        visits: 0,
    };
    let run = RunState {
        options,
        started: Instant::now(),
        operations: 0.into(),
        failed: false.into(),
    };

    let mut run_to = |percent| {
        phase(&mut workers, &mut tenant, &run, percent)
            .with_context(|| format!("with seed {}", options.seed))?;
        Footprint::read(gpu)
    };
    let warm = run_to(20)?;
    let end = run_to(100)?;
    let stats = gpu.stats();
    let simulated_peak = opened
        .sim
        .as_ref()
        .map_or(0, |sim| sim.counts().peak_pinned);
    let peak_mapped = stats.peak_mapped.max(simulated_peak);
    let report = Report {
        device: gpu.name(),
        simulated: gpu.is_simulated(),
        backend: backend.to_string(),
        adopted: allocations.iter().map(|(kind, _)| kind.name()).collect(),
        seed: options.seed,
        operations: run.operations.load(Relaxed),
        seconds: run.started.elapsed().as_secs_f64(),
        window: stats.budget,
        peak_mapped,
        maps: stats.maps,
        unmaps: stats.unmaps,
        refusals: stats.refusals,
        tenant_visits: tenant.visits,
        verified: true,
        warm,
        end,
    };
    report::print(io::stdout(), &report, options.json)?;
    ensure!(
        peak_mapped <= stats.budget,
        "the budget was exceeded: {stats}"
    );
    end.check_against(warm)
}

pub fn run(options: &Options) -> Result<()> {
    let opened = GpuOptions {
        window: options.gpu.window.or(Some(BUDGET)),
        ..options.gpu
    }
    .open_without_fallback()?;
    options.gpu.check_headroom(&opened)?;
    soak(options, &opened)?;
    Ok(opened.gpu.close()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_fails_unless_it_is_slack_or_staging() {
        let warm = Footprint {
            memory: 100 * MIB,
            staging: 0,
            descriptors: 9,
        };
        let check = |mib, staging, descriptors| {
            Footprint {
                memory: mib * MIB,
                staging,
                descriptors,
            }
            .check_against(warm)
        };
        assert!(
            check(90, 0, 8).is_ok() && check(116, 0, 9).is_ok() && check(120, 4 * MIB, 9).is_ok()
        );
        let refusal = |mib, descriptors| check(mib, 0, descriptors).unwrap_err().to_string();
        assert!(refusal(117, 9).contains("memory grew by 17.0 MiB"));
        assert!(refusal(100, 10).contains("1 more descriptors"));
    }
}

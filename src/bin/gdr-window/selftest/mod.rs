//! `selftest`: the conformance suite, run for each back end that opens.

mod adoption;
mod aperture;
mod copies;
mod harness;
mod kernels;
mod leases;
mod scatter;

use std::{
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use gdr_window::{Backend, Error, MIB};
use serde::Serialize;

use self::harness::Harness;
use crate::{
    errors::{BadUsage, Skip, is_bar1_busy, skip},
    options::{DEVICE_WITHOUT_FALLBACK, Device, GpuOptions},
    report::{self, size},
    verifier::Verifier,
};

/// Small enough for a desktop's share of a 256 MiB BAR1, and eight of the largest pages.
const DEFAULT_BUDGET: u64 = 16 * MIB;
/// Sliding takes four budgets of host and GPU memory.
const MAX_BUDGET: u64 = 256 * MIB;
/// A lease over a page edge needs this many.
const MIN_PAGES: u64 = 4;

/// Returns a summary of what it verified, or fails, or gives [`Skip`].
type Check = fn(&Harness) -> Result<String>;

const CHECKS: &[(&str, Check)] = &[
    ("odd-ranges", copies::odd_ranges),
    ("page-edges", copies::page_edges),
    ("bad-ranges", copies::bad_ranges),
    ("past-4-gib", copies::past_4_gib),
    ("routes", copies::routes),
    ("mixed-routes", copies::mixed_routes),
    ("fill", copies::fill),
    ("batches", copies::batches),
    ("tables", scatter::tables),
    ("strides", scatter::strides),
    ("cursor", copies::cursor),
    ("copy-from", copies::copy_from),
    ("swaps", copies::swaps),
    ("lease", leases::copies),
    ("lease-words", leases::words),
    ("lease-stays", leases::stays),
    ("lease-iterator", leases::iterator),
    ("lease-contiguous", leases::contiguous),
    ("lease-overlap", leases::overlap),
    ("lease-small", leases::small),
    ("lease-request", leases::request),
    ("adopt-part", adoption::part),
    ("adopt-owned", adoption::owned),
    ("adopt-vmm", adoption::vmm),
    ("adopt-segments", adoption::segments),
    ("adopt-cudamalloc", adoption::malloc),
    ("adopt-pool", adoption::pool),
    ("adopt-slice", adoption::slice),
    ("refuse-host", adoption::host),
    ("refuse-managed", adoption::managed),
    ("freed-memory", adoption::freed),
    ("kernel-reads-window", kernels::kernel_reads_window),
    ("window-reads-kernel", kernels::window_reads_kernel),
    ("polling-kernel", kernels::round_trips),
    ("swap-behind-kernel", kernels::swap_behind_kernel),
    ("beside-spinning-kernel", kernels::beside_spinning_kernel),
    ("sliding", aperture::sliding),
    ("driver-count", aperture::driver_count),
    ("trim", aperture::trim),
];

#[derive(Args)]
#[command(mut_arg("window", |arg| arg.help("The BAR1 budget, from four GPU pages to 256M [default: 16M]")))]
#[command(mut_arg("device", |arg| arg.help(DEVICE_WITHOUT_FALLBACK)))]
pub struct Options {
    #[command(flatten)]
    gpu: GpuOptions,
    /// Print one JSON object in place of the list
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    backend: String,
    status: Status,
    /// What held, what went wrong, or why the check does not apply.
    detail: String,
}

#[derive(Default, Serialize)]
struct Report {
    version: &'static str,
    device: String,
    simulated: bool,
    /// The first back end that opened, which is the one that buffers get.
    backend: Option<String>,
    window: u64,
    page_size: u64,
    passed: usize,
    failed: usize,
    skipped: usize,
    results: Vec<Row>,
}

/// Whether a check that ended with this error counts as skipped.
fn is_skip(error: &anyhow::Error) -> bool {
    error.is::<Skip>() || is_bar1_busy(error)
}

impl Report {
    fn add(&mut self, name: &'static str, backend: Backend, outcome: Result<String>) {
        let (status, count) = match &outcome {
            Ok(_) => (Status::Passed, &mut self.passed),
            Err(error) if is_skip(error) => (Status::Skipped, &mut self.skipped),
            Err(_) => (Status::Failed, &mut self.failed),
        };
        *count += 1;
        let detail = outcome.unwrap_or_else(|error| format!("{error:#}"));
        self.results.push(Row {
            name,
            backend: backend.to_string(),
            status,
            detail,
        });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.simulated {
            writeln!(f, "Simulated: these checks ran on no GPU.")?;
        }
        let Self {
            version,
            device,
            passed,
            failed,
            skipped,
            ..
        } = self;
        let [budget, page] = [self.window, self.page_size].map(size);
        writeln!(
            f,
            "gdr-window {version} on {device}: {budget} budget, {page} pages"
        )?;
        for rows in self
            .results
            .chunk_by(|one, next| one.backend == next.backend)
        {
            writeln!(f, "\n{} back end", rows[0].backend)?;
            for row in rows {
                let status = match row.status {
                    Status::Passed => "ok",
                    Status::Failed => "FAILED",
                    Status::Skipped => "skipped",
                };
                writeln!(f, "  {status:<7}  {:<22}  {}", row.name, row.detail)?;
            }
        }
        writeln!(f, "\n{passed} passed, {failed} failed, {skipped} skipped")
    }
}

/// Each check opens the GPU afresh, so it finds nothing cached, and a failure spoils no other.
fn run_check(options: &GpuOptions, check: Check) -> Result<String> {
    let harness = Harness::open(options)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| check(&harness)))
        .map_err(|_| anyhow!("it panicked; the message is on standard error"))?;
    if outcome.as_ref().is_err_and(|error| !is_skip(error)) {
        return outcome;
    }
    harness.close().and(outcome)
}

pub fn run(options: &Options) -> Result<()> {
    let opened = options.gpu.open_without_fallback()?;
    options.gpu.check_headroom(&opened)?;
    // This keeps the context alive between the checks.
    let _verifier = Verifier::new(&opened)?;
    let page_size = opened.gpu.page_size();
    let simulated = opened.gpu.is_simulated();
    let given = opened.gpu.stats().budget;
    let least = MIN_PAGES * page_size;
    let window = if options.gpu.window.is_some() {
        given
    } else {
        given.clamp(least, DEFAULT_BUDGET)
    };
    if !(least..=MAX_BUDGET).contains(&window) {
        let range = format!("from {} to {}", size(least), size(MAX_BUDGET));
        return Err(BadUsage(format!("selftest needs a --window {range} on this GPU")).into());
    }
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION"),
        device: opened.gpu.name().into(),
        simulated,
        window,
        page_size,
        ..Report::default()
    };
    let device = if simulated {
        Device::Sim
    } else {
        Device::Real(opened.index)
    };
    let backends = match options.gpu.backend {
        _ if simulated => vec![Backend::Sim],
        Some(only) => vec![only],
        None => vec![Backend::Gdrcopy, Backend::Driver],
    };
    opened.gpu.close()?;

    let mut busy_checks = 0;
    let mut has_mapped = false;
    for backend in backends {
        let options = GpuOptions {
            device: Some(device),
            window: Some(window),
            backend: Some(backend),
            ..options.gpu
        };
        if let Err(error) = options.open() {
            let outcome = match error.downcast_ref() {
                // This back end is not on the machine.
                Some(Error::Invalid { .. }) => skip(error.to_string()),
                _ => Err(error),
            };
            report.add("open", backend, outcome);
            continue;
        }
        report.backend.get_or_insert_with(|| backend.to_string());
        let progress = report::progress(CHECKS.len() as u64);
        for &(name, check) in progress.wrap_iter(CHECKS.iter()) {
            progress.set_message(format!("{backend}: {name}"));
            let outcome = run_check(&options, check);
            busy_checks += usize::from(outcome.as_ref().is_err_and(is_bar1_busy));
            // The first check needs just one page of BAR1.
            has_mapped |= name == CHECKS[0].0 && outcome.is_ok();
            report.add(name, backend, outcome);
        }
    }

    report::print(io::stdout(), &report, options.json)?;
    ensure!(
        report.failed == 0,
        "{} checks failed; put this output and that of `gdr-window doctor` in a bug report",
        report.failed
    );
    ensure!(
        report.backend.is_some(),
        "no back end opens, so nothing was checked; run `gdr-window doctor`"
    );
    if busy_checks > 0 {
        let text =
            format!("{busy_checks} checks were skipped because BAR1 is busy; stop its other users");
        ensure!(has_mapped, text);
        report::note(text + ", or give a smaller --window");
    }
    Ok(())
}

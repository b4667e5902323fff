//! The benchmark commands, and what they share: a checked range of a buffer, and the report.

pub mod apiperf;
pub mod copybw;
pub mod copylat;

use std::{cell::RefCell, fmt, io, ops::Range};

use anyhow::{Context, Result, ensure};
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use gdr_window::{Buffer, Gpu, MIB, Stats};
use memmap2::MmapMut;
use serde::Serialize;

use crate::{
    errors::{BadUsage, is_bar1_busy},
    options::{GpuOptions, parse_size},
    pattern::{Pattern, host_memory, pieces},
    report::{self, size},
    verifier::{MARGIN, Verifier},
};

/// How much is read back at a time to be checked.
const CHECK_PIECE: u64 = 8 * MIB;

#[derive(Args)]
pub struct BenchOptions {
    #[command(flatten)]
    gpu: GpuOptions,
    /// How many bytes of the buffer to cover
    #[arg(short, long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    size: u64,
    /// How far into the buffer those bytes start
    #[arg(short, long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Write,
    Read,
}

/// The least, the median and the greatest of some samples.
fn spread(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [0, samples.len() / 2, samples.len() - 1].map(|index| samples[index])
}

/// A table whose columns after the first are figures.
fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// The range that a benchmark copies to and from. The bytes beside it must not change.
struct Target {
    buffer: Buffer,
    gpu: Gpu,
    verifier: Verifier,
    offset: u64,
    size: u64,
    json: bool,
    /// Where bytes are read back. It is allocated first, so that a check cannot run out of memory.
    scratch: RefCell<MmapMut>,
    skipped: RefCell<Vec<Skipped>>,
}

impl Target {
    fn new(options: &BenchOptions) -> Result<Self> {
        let &BenchOptions {
            size, offset, json, ..
        } = options;
        ensure!(
            size > 0,
            BadUsage("--size must be at least one byte".into())
        );
        let len = size.saturating_add(offset).checked_add(MARGIN);
        let len = len.ok_or(BadUsage(format!(
            "--offset {offset} and --size {size} overflow 64 bits"
        )))?;
        let scratch = host_memory(CHECK_PIECE)?.into();
        let opened = options.gpu.open()?;
        let buffer = opened
            .gpu
            .alloc(len)
            .with_context(|| format!("no buffer for --offset, --size and {MARGIN} guard bytes"))?;
        buffer.backend()?;
        let verifier = Verifier::new(&opened)?;
        verifier.mark_margins(&buffer, offset)?;
        Ok(Self {
            buffer,
            gpu: opened.gpu,
            verifier,
            offset,
            size,
            json,
            scratch,
            skipped: RefCell::default(),
        })
    }

    /// How far into its GPU page the range starts.
    fn offset_in_page(&self) -> u64 {
        (self.buffer.device_ptr() + self.offset) % self.gpu.page_size()
    }

    /// The most of the range, from its start, that can be mapped at once.
    fn max_mappable(&self) -> u64 {
        (self.gpu.stats().limit - self.offset_in_page()).min(self.size)
    }

    /// Checks by the verifier that a range of the buffer is `pattern` from `position` on.
    fn check(&self, range: Range<u64>, pattern: Pattern, position: u64) -> Result<()> {
        for (at, len) in pieces(range.clone(), CHECK_PIECE) {
            let bytes = &mut self.scratch.borrow_mut()[..len];
            self.verifier.read(&self.buffer, at, bytes)?;
            pattern
                .check(position + at - range.start, bytes)
                .with_context(|| format!("wrong data after buffer offset {at}"))?;
        }
        Ok(())
    }

    /// Passes on the result of measuring some rows. If `is_excused` accepts their error, they are
    /// only left out.
    fn skip_if<T>(
        &self,
        name: &str,
        measured: Result<T>,
        is_excused: fn(&anyhow::Error) -> bool,
    ) -> Result<Option<T>> {
        match measured {
            Err(error) if is_excused(&error) => {
                self.skipped.borrow_mut().push(Skipped {
                    name: name.into(),
                    reason: error.root_cause().to_string(),
                });
                Ok(None)
            }
            measured => measured.map(Some),
        }
    }

    fn unless_busy<T>(&self, name: &str, measured: Result<T>) -> Result<Option<T>> {
        self.skip_if(name, measured, is_bar1_busy)
    }

    /// Checks the margins, prints the report with these counters of the window, and closes the GPU.
    fn finish(self, stats: Stats, results: &[impl Serialize], table: String) -> Result<()> {
        self.verifier.check_margins(&self.buffer, self.offset)?;
        let report = Report {
            device: self.gpu.name(),
            simulated: self.gpu.is_simulated(),
            backend: self.buffer.backend()?.to_string(),
            size: self.size,
            offset: self.offset,
            window: stats.budget,
            peak_mapped: stats.peak_mapped,
            maps: stats.maps,
            unmaps: stats.unmaps,
            verified: true,
            results,
            skipped: self.skipped.take(),
            table,
        };
        if self.gpu.stats().page_lock_failures > 0 {
            report::note(
                "page-locking host memory failed, so the engine used smaller staging chunks or none",
            );
        }
        report::print(io::stdout(), &report, self.json)?;
        ensure!(
            !results.is_empty() && report.skipped.iter().all(|rows| rows.name != "window"),
            "BAR1 is too full to measure the window; stop its other users (see `gdr-window doctor`)"
        );
        drop(self.buffer);
        Ok(self.gpu.close()?)
    }
}

/// Rows that could not be measured.
#[derive(Serialize)]
struct Skipped {
    name: String,
    reason: String,
}

#[derive(Serialize)]
struct Report<'a, R> {
    device: &'a str,
    simulated: bool,
    backend: String,
    size: u64,
    offset: u64,
    window: u64,
    peak_mapped: u64,
    maps: u64,
    unmaps: u64,
    /// A run that finds a wrong byte fails, and prints no report.
    verified: bool,
    results: &'a [R],
    skipped: Vec<Skipped>,
    #[serde(skip)]
    table: String,
}

impl<R> fmt::Display for Report<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            device,
            backend,
            offset,
            maps,
            unmaps,
            table,
            ..
        } = self;
        let [len, window, peak] = [self.size, self.window, self.peak_mapped].map(size);
        let mut checker = "cuMemcpy";
        if self.simulated {
            checker = "the simulator's own reads";
            writeln!(
                f,
                "Simulated figures: they time this machine's memory, and no GPU."
            )?;
        }
        writeln!(f, "{device}, {backend} back end")?;
        writeln!(
            f,
            "{len} at offset {offset} through a {window} window\n\n{table}\n"
        )?;
        for Skipped { name, reason } in &self.skipped {
            writeln!(f, "Skipped {name}: {reason}\n")?;
        }
        writeln!(
            f,
            "Peak {peak} mapped, {maps} maps, {unmaps} unmaps. Verified against {checker}."
        )
    }
}

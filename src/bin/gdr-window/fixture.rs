//! What the benchmarks share: a buffer with guard bytes around the range, and the report.

use std::{
    cell::RefCell,
    io::{self, Write},
};

use anyhow::{Context, Result, ensure};
use gdr_window::{Buffer, Gpu, Stats};
use memmap2::MmapMut;
use serde::Serialize;

use crate::{
    options::{BadUsage, BenchOptions},
    pattern::{Pattern, host_memory, pieces},
    report::{self, size},
    verifier::Verifier,
};

/// Bytes on either side of the range that must not change.
const GUARD: u64 = 4096;
const GUARD_PATTERN: Pattern = Pattern(u64::MAX);
/// How much is read back at a time to be checked.
const CHECK_PIECE: u64 = 8 << 20;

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
    skipped: &'a [Skipped],
}

pub struct Fixture {
    pub buffer: Buffer,
    pub gpu: Gpu,
    pub verifier: Verifier,
    pub offset: u64,
    pub size: u64,
    json: bool,
    /// Where bytes are read back. It is allocated first, so that a check cannot run out of memory.
    scratch: RefCell<MmapMut>,
    skipped: RefCell<Vec<Skipped>>,
}

impl Fixture {
    pub fn new(options: &BenchOptions) -> Result<Self> {
        let &BenchOptions {
            size, offset, json, ..
        } = options;
        if size == 0 {
            return Err(BadUsage("--size must be at least one byte".into()).into());
        }
        let len = size
            .checked_add(offset)
            .and_then(|end| end.checked_add(GUARD));
        let len = len.ok_or_else(|| {
            BadUsage(format!(
                "--offset {offset} and --size {size} overflow 64 bits"
            ))
        })?;
        let (scratch, opened) = (host_memory(CHECK_PIECE)?.into(), options.gpu.open()?);
        let buffer = opened
            .gpu
            .alloc(len)
            .with_context(|| format!("no buffer for --offset, --size and {GUARD} guard bytes"))?;
        buffer.backend()?;
        let (verifier, skipped) = (Verifier::new(&opened)?, RefCell::default());
        let fixture = Self {
            verifier,
            buffer,
            gpu: opened.gpu,
            offset,
            size,
            json,
            scratch,
            skipped,
        };
        for (start, len) in fixture.guards() {
            let mut bytes = vec![0; len as usize];
            GUARD_PATTERN.fill(start, &mut bytes);
            fixture.verifier.write(&fixture.buffer, start, &bytes)?;
        }
        Ok(fixture)
    }

    fn guards(&self) -> impl Iterator<Item = (u64, u64)> {
        let before = self.offset.min(GUARD);
        [
            (self.offset - before, before),
            (self.offset + self.size, GUARD),
        ]
        .into_iter()
        .filter(|(_, len)| *len > 0)
    }

    /// The most of the range, from its start, that can be mapped at once.
    pub fn max_mappable(&self) -> u64 {
        let lead = (self.buffer.device_ptr() + self.offset) % self.gpu.page_size();
        (self.gpu.stats().limit - lead).min(self.size)
    }

    /// Checks by the verifier that `len` bytes at `offset` in the buffer are `pattern` from `position`.
    pub fn check(&self, offset: u64, len: u64, pattern: Pattern, position: u64) -> Result<()> {
        let mut bytes = self.scratch.borrow_mut();
        for piece in pieces(len, CHECK_PIECE) {
            let bytes = &mut bytes[..(piece.end - piece.start) as usize];
            self.verifier
                .read(&self.buffer, offset + piece.start, bytes)?;
            pattern
                .check(position + piece.start, bytes)
                .with_context(|| {
                    format!("wrong data after buffer offset {}", offset + piece.start)
                })?;
        }
        Ok(())
    }

    /// Records that the rows of this name are left out, and why.
    pub fn skip(&self, name: &str, reason: &dyn std::fmt::Display) {
        self.skipped.borrow_mut().push(Skipped {
            name: name.into(),
            reason: reason.to_string(),
        });
    }

    /// Passes on the result of measuring some rows, but only skips them if BAR1 had no room.
    pub fn unless_busy<T>(&self, name: &str, measured: Result<T>) -> Result<Option<T>> {
        match measured {
            Err(error) if report::is_bar1_busy(&error) => {
                self.skip(name, error.root_cause());
                Ok(None)
            }
            measured => measured.map(Some),
        }
    }

    /// Checks the guards, prints the report, and closes the GPU. `window_stats` has the window's counters.
    pub fn finish<R: Serialize>(
        self,
        window_stats: Stats,
        results: &[R],
        text: &str,
    ) -> Result<()> {
        for (start, len) in self.guards() {
            self.check(start, len, GUARD_PATTERN, start)
                .context("a byte beside the range changed")?;
        }
        let skipped = self.skipped.take();
        let report = Report {
            device: self.gpu.name(),
            simulated: self.gpu.is_simulated(),
            backend: self.buffer.backend()?.to_string(),
            size: self.size,
            offset: self.offset,
            window: window_stats.budget,
            peak_mapped: window_stats.peak_mapped,
            maps: window_stats.maps,
            unmaps: window_stats.unmaps,
            verified: true,
            results,
            skipped: &skipped,
        };
        if self.gpu.stats().page_lock_failures > 0 {
            report::note(
                "page-locking host memory failed, so the engine used smaller staging chunks or none",
            );
        }
        if self.json {
            report::print_json(&report)
        } else {
            report.print(text)
        }?;
        ensure!(
            !results.is_empty() && skipped.iter().all(|rows| rows.name != "window"),
            "BAR1 is too full to measure the window; stop its other users (see `gdr-window doctor`)"
        );
        drop(self.buffer);
        Ok(self.gpu.close()?)
    }
}

impl<R> Report<'_, R> {
    fn print(&self, text: &str) -> Result<()> {
        let mut out = io::stdout();
        if self.simulated {
            writeln!(
                out,
                "Simulated figures: they time this machine's memory, and no GPU."
            )?;
        }
        writeln!(out, "{}, {} back end", self.device, self.backend)?;
        writeln!(
            out,
            "{} at offset {} through a {} window\n\n{text}\n",
            size(self.size),
            self.offset,
            size(self.window)
        )?;
        for Skipped { name, reason } in self.skipped {
            writeln!(out, "Skipped {name}: {reason}\n")?;
        }
        let checker = if self.simulated {
            "the simulator's own reads"
        } else {
            "cuMemcpy"
        };
        writeln!(
            out,
            "Peak {} mapped, {} maps, {} unmaps. Verified against {checker}.",
            size(self.peak_mapped),
            self.maps,
            self.unmaps
        )?;
        Ok(())
    }
}

//! Results on standard output, and progress on standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use gdr_window::{Error, Limit};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Write,
    Read,
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// The least, the median and the greatest of some samples.
pub fn spread(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [
        samples[0],
        samples[samples.len() / 2],
        samples[samples.len() - 1],
    ]
}

/// Writes to standard error. A note that cannot be written is no reason to stop.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "note: {text}");
}

/// Whether a failure comes from a lack of BAR1 space, which other programs can cause at any time.
pub fn is_bar1_busy(error: &anyhow::Error) -> bool {
    fn is_busy(error: &Error) -> bool {
        match error {
            Error::Partial { cause, .. } => is_busy(cause),
            Error::BarFull { limit, .. } | Error::Leased { limit, .. } => {
                matches!(limit, Limit::Bar1 | Limit::Share)
            }
            _ => false,
        }
    }
    // A cursor wraps the library's error in an `io::Error`.
    let from_cursor = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
    error
        .downcast_ref()
        .or_else(from_cursor)
        .is_some_and(is_busy)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    write_json(io::stdout(), value)
}

pub fn write_json(mut out: impl Write, value: &impl Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

/// A table whose columns after the first are figures.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

static HIDES_PROGRESS: AtomicBool = AtomicBool::new(false);

/// Draws no more bars, since those of several threads would overwrite each other.
#[cfg(feature = "rdma")]
pub fn hide_progress() {
    HIDES_PROGRESS.store(true, Relaxed);
}

/// A bar of `steps`, drawn only on a terminal and cleared when dropped.
pub fn progress(steps: u64) -> Result<ProgressBar> {
    if HIDES_PROGRESS.load(Relaxed) {
        return Ok(ProgressBar::hidden());
    }
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {msg}")?;
    Ok(ProgressBar::new(steps)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear))
}

/// Why a check does not apply.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Skip(reason.into()).into())
}

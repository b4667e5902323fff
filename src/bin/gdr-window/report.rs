//! Results on standard output, and notes and progress on standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Writes to standard error. A note that cannot be written is no reason to stop.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "note: {text}");
}

pub fn print_error(error: anyhow::Error) {
    _ = writeln!(io::stderr(), "error: {error:#}");
}

/// Prints a command's result, as JSON or as text.
pub fn print(mut out: impl Write, result: &(impl Serialize + Display), json: bool) -> Result<()> {
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(result)?)?;
    } else {
        write!(out, "{result}")?;
    }
    Ok(())
}

/// Once this is set no more bars are drawn, since those of several threads would overwrite each
/// other.
pub static HIDES_PROGRESS: AtomicBool = AtomicBool::new(false);

/// A bar of `steps`, drawn only on a terminal and cleared when dropped.
pub fn progress(steps: u64) -> ProgressBar {
    if HIDES_PROGRESS.load(Relaxed) {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {msg}");
    ProgressBar::new(steps)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

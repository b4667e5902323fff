//! The settings that an administrator gives in environment variables. An empty one counts as unset.

use std::env;

use crate::{
    backend::{AllowedLookups, Seccomp},
    error::{Error, Result},
    state::BUDGET_VARIABLE,
};

pub(super) const MAX_THREADS: usize = 256;

/// Parses a variable's value, without the spaces around it and in lower case. `expected` says what
/// is valid.
fn variable<T>(
    name: &'static str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(None);
    }
    parse(&value.trim().to_ascii_lowercase())
        .map(Some)
        .ok_or_else(|| Error::invalid(name, format!("{value:?} is not {expected}")))
}

/// The default budget, and a cap on any other.
pub(crate) fn budget() -> Result<Option<u64>> {
    let parse = |text: &str| {
        parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok()
    };
    variable(BUDGET_VARIABLE, "a size such as 4096, 220M or 1.5G", parse)
}

/// The default count of worker threads, and a cap on any other.
pub(super) fn threads() -> Result<Option<usize>> {
    let parse = |text: &str| text.parse().ok().filter(|&threads| threads <= MAX_THREADS);
    variable(
        "GDR_WINDOW_THREADS",
        &format!("a number from 0 to {MAX_THREADS}"),
        parse,
    )
}

/// Reads a word in lower case that turns something on or off.
pub(crate) fn switch(word: &str) -> Option<bool> {
    match word {
        "on" | "1" | "true" | "yes" => Some(true),
        "off" | "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

pub(super) fn lookups() -> Result<AllowedLookups> {
    let seccomp = variable(
        "GDR_WINDOW_SECCOMP",
        "on, off or force",
        |text| match text {
            "force" => Some(Seccomp::Force),
            _ => switch(text).map(|on| if on { Seccomp::On } else { Seccomp::Off }),
        },
    )?;
    let ipc = variable("GDR_WINDOW_IPC", "on or off", switch)?;
    Ok(AllowedLookups {
        ipc: ipc.unwrap_or(false),
        seccomp: seccomp.unwrap_or(Seccomp::On),
    })
}

/// Fails if any of the variables has a bad value, or if they leave no lookup that works here.
pub(crate) fn check() -> Result<()> {
    budget().and(threads()).and(lookups())?.check_any()
}

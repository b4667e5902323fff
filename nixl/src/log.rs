//! NIXL's statuses carry no text, so the causes go to standard error, as its own do.

use std::{env, io};

use tracing::Level;

/// Starts to print what `NIXL_LOG_LEVEL` asks for. NIXL itself warns of a bad value.
pub fn start() {
    let level = env::var("NIXL_LOG_LEVEL").unwrap_or_default();
    let level = match &*level.to_ascii_uppercase() {
        "TRACE" | "DEBUG" => Level::DEBUG,
        "INFO" => Level::INFO,
        "ERROR" | "FATAL" => Level::ERROR,
        _ => Level::WARN,
    };
    // This library has a `tracing` of its own. Only a second call finds a subscriber there.
    _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .try_init();
}

//! `send` and `recv`: a file or a test pattern goes from one device buffer to another over RDMA.

#[cfg(feature = "rdma")]
mod commands;
#[cfg(feature = "rdma")]
mod files;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{Args, ValueEnum};

#[cfg(feature = "rdma")]
pub use self::commands::{recv, send};
#[cfg(not(feature = "rdma"))]
pub use self::{unavailable as recv, unavailable as send};
use crate::options::{GpuOptions, parse_size};

/// The port of librdmacm's own examples.
const DEFAULT_PORT: u16 = 7471;

#[cfg(not(feature = "rdma"))]
pub fn unavailable<T>(_: &T) -> anyhow::Result<()> {
    anyhow::bail!(
        "this build has no RDMA support; install CMake and libclang, and rebuild with `cargo install --path . --features rdma`"
    )
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let bare = || text.trim_matches(['[', ']']).parse().map(|ip: IpAddr| SocketAddr::new(ip, DEFAULT_PORT));
    text.parse().or_else(|_| bare()).ok().filter(|address| address.port() != 0).ok_or(
        "give the numeric IP address of an RDMA device, with or without a port from 1 to 65535, such as 192.0.2.1:7471",
    )
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches(['s', 'S']).trim_end().parse();
    let seconds = seconds.ok().filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds from 0.001 to 1e9, such as 30 or 0.5")
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Direct where the NIC can reach the buffer, and else staged
    Auto,
    /// Slide a window of registrations over the buffer
    Direct,
    /// Copy through a small ring that is registered once
    Staged,
}

#[derive(Args)]
struct SideOptions {
    #[command(flatten)]
    gpu: GpuOptions,
    /// How far into the device buffer the bytes start
    #[arg(short, long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// How the NIC reaches the buffer
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    mode: Mode,
    /// How long the peer may be silent during the transfer
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    timeout: Duration,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct RecvOptions {
    /// The one address to listen on: that of an RDMA device [default port: 7471]
    #[arg(value_name = "IP[:PORT]", value_parser = parse_address)]
    address: SocketAddr,
    /// Save the bytes here. An existing file is replaced only by a whole, checked transfer
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take a transfer of exactly this size [default: the sender's]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,
    /// Without --size, the most that a sender can make us allocate
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size, conflicts_with = "size")]
    max_size: u64,
    /// How long to wait for a sender to connect and begin
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    side: SideOptions,
}

#[derive(Args)]
pub struct SendOptions {
    /// The address that `recv` listens on [default port: 7471]
    #[arg(value_name = "IP[:PORT]", value_parser = parse_address)]
    address: SocketAddr,
    /// Send this file in place of a test pattern
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The size of the test pattern
    #[arg(short, long, value_name = "SIZE", default_value = "1G", value_parser = parse_size, conflicts_with = "input")]
    size: u64,
    #[command(flatten)]
    side: SideOptions,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_times_are_taken_as_people_type_them() {
        let address = |text| parse_address(text).ok().map(|address| address.to_string());
        assert_eq!(address(" 192.0.2.1 ").as_deref(), Some("192.0.2.1:7471"));
        assert_eq!(address("192.0.2.1:9").as_deref(), Some("192.0.2.1:9"));
        assert_eq!(address("[2001:db8::1]").as_deref(), Some("[2001:db8::1]:7471"));
        for bad in ["", "node7", ":7471", "192.0.2.1:0", "192.0.2.1:65536"] {
            assert_eq!(address(bad), None, "{bad}");
        }
        assert_eq!(parse_seconds("1.5 s"), Ok(Duration::from_millis(1500)));
        for bad in ["0", "-1", "nan", "inf", "5ms", "1e30"] {
            assert!(parse_seconds(bad).is_err(), "{bad}");
        }
    }
}

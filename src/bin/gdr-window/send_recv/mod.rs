//! `send` and `recv`: a file or a test pattern goes from one device buffer to another over RDMA.

mod address;
#[cfg(feature = "rdma")]
mod output;
#[cfg(feature = "rdma")]
mod partial_file;
#[cfg(feature = "rdma")]
mod payload;
#[cfg(feature = "rdma")]
mod recv;
#[cfg(feature = "rdma")]
mod send;
#[cfg(feature = "rdma")]
mod summary;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, ValueEnum};
#[cfg(feature = "rdma")]
use {
    crate::{errors::BadUsage, options::Opened, verifier::MARGIN},
    gdr_window::{Buffer, Gpu, Route, rdma},
    std::ops::Range,
};

use self::address::{Destination, parse_address, parse_destination, parse_ip};
#[cfg(feature = "rdma")]
pub use self::{recv::recv, send::send};
#[cfg(not(feature = "rdma"))]
pub use self::{unavailable as recv, unavailable as send};
use crate::options::{GpuOptions, parse_seconds, parse_size};

/// Why `send` and `recv` fail in a build without the `rdma` feature.
pub const NOT_BUILT: &str = "this build has no RDMA support; install CMake and libclang, and rebuild with `cargo install --path . --features rdma`";

#[cfg(not(feature = "rdma"))]
pub fn unavailable<T>(_: &T) -> Result<()> {
    anyhow::bail!(NOT_BUILT)
}

fn parse_traffic_class(text: &str) -> Result<u8, &'static str> {
    text.trim()
        .parse()
        .map_err(|_| "give a decimal number from 0 to 255: four times the DSCP, plus the ECN bits")
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Direct or staged, whichever works and costs less
    Auto,
    /// Slide a window of registrations over the buffer
    Direct,
    /// Copy through a small staging ring that is registered once
    Staged,
    /// Copy through host memory, where PCIe ACS or an IOMMU keeps the NIC from the GPU
    Host,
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
    /// The traffic class by which RoCE switches choose a lossless queue, such as 106 [default: the
    /// system's]
    #[arg(long, visible_alias = "tos", value_name = "0-255", value_parser = parse_traffic_class)]
    traffic_class: Option<u8>,
    /// Register memory without relaxed ordering. This lowers the speed on some hosts
    #[arg(long)]
    strict_ordering: bool,
    /// Export dma-bufs with the PCIe mapping, which the NICs of some coherent platforms need
    #[arg(long)]
    pcie_mapping: bool,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

#[cfg(feature = "rdma")]
impl SideOptions {
    /// Our own copies go by the engine, so the window's figures are the NIC's alone.
    fn open(&self) -> Result<Opened> {
        self.gpu.open_with(Gpu::builder().route(Route::Engine))
    }

    fn connection(&self) -> rdma::Options {
        let options = rdma::Options::new()
            .timeout(self.timeout)
            .relaxed_ordering(!self.strict_ordering)
            .pcie_mapping(self.pcie_mapping)
            .mode(match self.mode {
                Mode::Auto => rdma::Mode::Auto,
                Mode::Direct => rdma::Mode::Direct,
                Mode::Staged => rdma::Mode::Staged,
                Mode::Host => rdma::Mode::Host,
            });
        match self.traffic_class {
            Some(class) => options.traffic_class(class),
            None => options,
        }
    }

    /// A buffer with `len` bytes at the offset, and a margin after them.
    fn alloc(&self, gpu: &Gpu, len: u64) -> Result<(Buffer, Range<u64>)> {
        let total = self.offset.saturating_add(len).checked_add(MARGIN);
        let total = total.ok_or(BadUsage(
            "the offset and the size add up to more than any GPU has".into(),
        ))?;
        Ok((gpu.alloc(total)?, self.offset..self.offset + len))
    }
}

#[derive(Args)]
pub struct RecvOptions {
    /// The one address to listen on: that of an RDMA device [default port: 7471]
    #[arg(value_name = "IP[:PORT]", value_parser = parse_address)]
    address: SocketAddr,
    /// Save the bytes here. An existing file is replaced only by a whole, checked transfer. With
    /// /dev/stdout, the summary goes to standard error
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take transfers from many senders until Ctrl-C, and print a line for each. To save them, give
    /// --output-dir
    #[arg(short, long, conflicts_with = "output")]
    keep_serving: bool,
    /// Save each transfer in this folder, under the next free number
    #[arg(
        long,
        value_name = "FOLDER",
        requires = "keep_serving",
        conflicts_with = "output"
    )]
    output_dir: Option<PathBuf>,
    /// Take a transfer of exactly this size [default: the sender's]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,
    /// Without --size, the most that a sender can make us allocate
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size, conflicts_with = "size")]
    max_size: u64,
    /// How long to wait for a sender to connect and begin. With --keep-serving, how long one may be
    /// idle
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    side: SideOptions,
}

#[derive(Args)]
pub struct SendOptions {
    /// The address that `recv` listens on, or a name for it [default port: 7471]
    #[arg(value_name = "HOST[:PORT]", value_parser = parse_destination)]
    address: Destination,
    /// Connect from this address of ours, which chooses the NIC [default: the routing table's
    /// choice]
    #[arg(long, value_name = "IP", value_parser = parse_ip)]
    source: Option<IpAddr>,
    /// Send from host memory, as is the default on a machine with no GPU
    #[arg(long)]
    no_gpu: bool,
    /// Send this file in place of a test pattern
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The size of the test pattern
    #[arg(short, long, value_name = "SIZE", default_value = "1G", value_parser = parse_size, conflicts_with = "input")]
    size: u64,
    #[command(flatten)]
    side: SideOptions,
}

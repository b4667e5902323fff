//! The flags of `send` and `recv`.

use std::{net::IpAddr, ops::Range, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use gdr_window::{Buffer, Error, Gpu, Route, probe::Card, rdma::Address};

use crate::{
    errors::BadUsage,
    network::NetworkOptions,
    options::{GpuOptions, Opened, parse_seconds, parse_size},
    report::note,
    verifier::MARGIN,
};

fn parse_ip(text: &str) -> Result<IpAddr, &'static str> {
    let ip = text.trim().trim_matches(['[', ']']).parse();
    ip.map_err(|_| "give a numeric IP address, with no port, such as 192.0.2.2")
}

#[derive(Args)]
pub struct SideOptions {
    #[command(flatten)]
    gpu: GpuOptions,
    /// Use host memory, as is the default on a machine with no GPU
    #[arg(long)]
    no_gpu: bool,
    /// How far into the device buffer the bytes start
    #[arg(short, long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    pub offset: u64,
    #[command(flatten)]
    pub network: NetworkOptions,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    pub json: bool,
}

impl SideOptions {
    /// Opens the GPU, unless host memory is to be used: on request, or if there is no GPU and no
    /// flag speaks of one. Our own copies go by the engine, so the window's figures are the NIC's
    /// alone.
    pub fn open(&self) -> Result<Option<Opened>> {
        if self.gpu.is_any_given() || self.offset != 0 || self.network.needs_gpu() {
            let conflict = "--no-gpu cannot be used with -d, -o, --window, --backend, --threads, or a --mode that needs a GPU";
            ensure!(!self.no_gpu, BadUsage(conflict.into()));
        } else if self.no_gpu {
            return Ok(None);
        } else if let Err(error @ Error::NoGpu { .. }) = Card::of(0) {
            note(format!("using host memory: {error}"));
            return Ok(None);
        }
        self.gpu
            .open_with(Gpu::builder().route(Route::Engine))
            .map(Some)
    }

    /// A buffer with `len` bytes at the offset, and a margin after them.
    pub fn alloc(&self, gpu: &Gpu, len: u64) -> Result<(Buffer, Range<u64>)> {
        let total = self.offset.saturating_add(len).checked_add(MARGIN);
        let total = total.ok_or(BadUsage(
            "the offset and the size add up to more than any GPU has".into(),
        ))?;
        Ok((gpu.alloc(total)?, self.offset..self.offset + len))
    }
}

#[derive(Args)]
pub struct RecvOptions {
    /// The name or address to listen on. With port 0, it gets a free one [default port: 7471]
    #[arg(value_name = "HOST[:PORT]")]
    pub address: Address,
    /// Save the bytes here. An existing file is replaced only by a whole, checked transfer. With
    /// /dev/stdout, the summary goes to standard error
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Take transfers from many senders until Ctrl-C, and print a line for each. To save them, give
    /// --output-dir
    #[arg(short, long, conflicts_with = "output")]
    pub keep_serving: bool,
    /// Save each transfer in this folder, under the next free number
    #[arg(
        long,
        value_name = "FOLDER",
        requires = "keep_serving",
        conflicts_with = "output"
    )]
    pub output_dir: Option<PathBuf>,
    /// Take a transfer of exactly this size [default: the sender's]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    pub size: Option<u64>,
    /// Without --size, the most that a sender can make us allocate
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size, conflicts_with = "size")]
    pub max_size: u64,
    /// How long to wait for a sender to connect and begin. With --keep-serving, how long one may be
    /// idle
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    pub wait: Duration,
    #[command(flatten)]
    pub side: SideOptions,
}

#[derive(Args)]
pub struct SendOptions {
    /// The address that `recv` listens on, or a name for it [default port: 7471]
    #[arg(value_name = "HOST[:PORT]")]
    pub address: Address,
    /// Connect from this address of ours, which chooses the NIC [default: the routing table's
    /// choice]
    #[arg(long, value_name = "IP", value_parser = parse_ip)]
    pub source: Option<IpAddr>,
    /// Send this file in place of a test pattern
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// The size of the test pattern
    #[arg(short, long, value_name = "SIZE", default_value = "1G", value_parser = parse_size, conflicts_with = "input")]
    pub size: u64,
    #[command(flatten)]
    pub side: SideOptions,
}

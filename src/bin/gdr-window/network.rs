//! The flags of a connection, which `send`, `recv` and `netbw` share.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use gdr_window::rdma::{self, Key};

use crate::{errors::BadUsage, options::parse_seconds};

/// Returns a parser of a whole number within a range, which has spaces around it or not.
fn number_in(least: u8, most: u8) -> impl Clone + Fn(&str) -> Result<u8, String> {
    move |text| {
        let number = text
            .trim()
            .parse()
            .ok()
            .filter(|number| (least..=most).contains(number));
        number.ok_or(format!("give a decimal number from {least} to {most}"))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Transport {
    /// Verbs where both ends can use RDMA, and otherwise TCP
    Auto,
    /// RDMA, which is not encrypted
    #[value(alias = "rdma")]
    Verbs,
    /// TCP, which needs no RDMA NIC
    Tcp,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Direct or staged, whichever works and costs less
    Auto,
    /// Slide a window of registrations over the buffer. This needs verbs
    Direct,
    /// Copy through a small staging ring that is registered once
    Staged,
    /// Copy through host memory, where PCIe ACS or an IOMMU keeps the NIC from the GPU
    Host,
}

#[derive(Args)]
pub struct NetworkOptions {
    /// What carries the bytes
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    transport: Transport,
    /// The file that holds the key which both ends must have [default: the key in GDR_WINDOW_KEY,
    /// or else ~/.config/gdr-window/key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Do not encrypt the bytes over TCP, if the other end has this flag too. This is for a trusted
    /// network
    #[arg(long)]
    plaintext: bool,
    /// The most TCP sockets that carry the bytes [default: one for each core, up to 8]
    #[arg(long, value_name = "1-64", value_parser = number_in(1, 64))]
    sockets: Option<u8>,
    /// How an RDMA NIC reaches the buffer
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    mode: Mode,
    /// How long the peer may be silent, and how long `send` tries to connect
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    timeout: Duration,
    /// The traffic class by which RoCE switches choose a lossless queue: four times the DSCP, plus
    /// the ECN bits, such as 106 [default: the system's]
    #[arg(long, visible_alias = "tos", value_name = "0-255", value_parser = number_in(0, 255))]
    traffic_class: Option<u8>,
    /// An RDMA NIC sends again after 4.096 µs times 2 to this power [default: the system's]
    #[arg(long, value_name = "1-31", value_parser = number_in(1, 31))]
    ack_timeout: Option<u8>,
    /// How often an RDMA NIC sends again before it gives up [default: 7]
    #[arg(long, value_name = "0-7", value_parser = number_in(0, 7))]
    retry_count: Option<u8>,
    /// Register memory without relaxed ordering. This lowers the speed on some hosts
    #[arg(long)]
    strict_ordering: bool,
    /// Export dma-bufs with the PCIe mapping, which the NICs of some coherent platforms need
    #[arg(long)]
    pcie_mapping: bool,
}

impl NetworkOptions {
    pub fn needs_gpu(&self) -> bool {
        matches!(self.mode, Mode::Direct | Mode::Staged)
    }

    pub fn connection(&self) -> Result<rdma::Options> {
        let is_conflict = matches!((self.mode, self.transport), (Mode::Direct, Transport::Tcp));
        ensure!(
            !is_conflict,
            BadUsage("--mode direct cannot be used with --transport tcp".into())
        );
        let mut options = rdma::Options::new()
            .timeout(self.timeout)
            .plaintext(self.plaintext)
            .relaxed_ordering(!self.strict_ordering)
            .pcie_mapping(self.pcie_mapping)
            .mode(match self.mode {
                Mode::Auto => rdma::Mode::Auto,
                Mode::Direct => rdma::Mode::Direct,
                Mode::Staged => rdma::Mode::Staged,
                Mode::Host => rdma::Mode::Host,
            });
        options = match self.transport {
            Transport::Auto => options,
            Transport::Verbs => options.transport(rdma::Transport::Verbs),
            Transport::Tcp => options.transport(rdma::Transport::Tcp),
        };
        if let Some(path) = &self.key_file {
            options = options.key(&Key::from_file(path)?);
        }
        if let Some(count) = self.sockets {
            options = options.sockets(count.into());
        }
        if let Some(class) = self.traffic_class {
            options = options.traffic_class(class);
        }
        if let Some(exponent) = self.ack_timeout {
            options = options.ack_timeout(exponent);
        }
        if let Some(count) = self.retry_count {
            options = options.retry_count(count);
        }
        Ok(options)
    }
}

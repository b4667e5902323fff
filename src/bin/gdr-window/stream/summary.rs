//! What either command prints about a transfer.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use gdr_window::{
    Gpu,
    rdma::{ConnectionInfo, Report},
};
use serde::Serialize;

use crate::report::{size, write_json};

#[derive(Serialize)]
pub struct Summary {
    device: String,
    simulated: bool,
    size: u64,
    offset: u64,
    window: u64,
    path: String,
    seconds: f64,
    gb_per_s: f64,
    peak_mapped: u64,
    maps: u64,
    misses: u64,
    refusals: u64,
    crc32: String,
    /// Whether the sender gave a checksum, which then matched. Only the receiver knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verified: Option<bool>,
    peer: SocketAddr,
    nic: String,
    /// The file that was saved under a name of our choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
}

impl Summary {
    /// Describes a transfer from host memory.
    pub fn new(info: &ConnectionInfo, report: Report, took: Duration, crc: u32) -> Self {
        Self {
            device: "host memory".into(),
            simulated: false,
            size: report.len,
            offset: 0,
            window: 0,
            path: report.path.to_string(),
            seconds: took.as_secs_f64(),
            gb_per_s: report.len as f64 / took.as_nanos().max(1) as f64,
            peak_mapped: 0,
            maps: 0,
            misses: 0,
            refusals: 0,
            crc32: format!("{crc:08x}"),
            verified: None,
            peer: info.peer,
            nic: info.nic.clone(),
            file: None,
        }
    }

    /// Adds the GPU that holds the bytes, at `offset` in their buffer.
    pub fn on(self, gpu: &Gpu, offset: u64) -> Self {
        let stats = gpu.stats();
        Self {
            device: gpu.name().into(),
            simulated: gpu.is_simulated(),
            offset,
            window: stats.budget,
            peak_mapped: stats.peak_mapped,
            maps: stats.maps,
            misses: stats.misses,
            refusals: stats.refusals,
            ..self
        }
    }

    pub fn saved_as(self, file: Option<PathBuf>) -> Self {
        Self {
            file: file.map(|file| file.display().to_string()),
            ..self
        }
    }

    fn headline(&self, verb: &str) -> String {
        let label = if self.simulated { " (simulated)" } else { "" };
        format!(
            "{verb} {} in {:.3} s: {:.3} GB/s{label}",
            size(self.size),
            self.seconds,
            self.gb_per_s
        )
    }

    fn checksum(&self) -> String {
        let verdict = match self.verified {
            Some(true) => ", equal to the sender's",
            Some(false) => ", unchecked: the sender gave none",
            None => "",
        };
        format!("{}{verdict}", self.crc32)
    }

    pub fn print(&self, mut out: impl Write, verb: &str, json: bool) -> Result<()> {
        if json {
            return write_json(out, self);
        }
        let Self {
            device,
            path,
            maps,
            misses,
            refusals,
            peer,
            nic,
            ..
        } = self;
        let (peak, window) = (size(self.peak_mapped), size(self.window));
        writeln!(out, "{}", self.headline(verb))?;
        writeln!(out, "device  {device}")?;
        writeln!(out, "path    {path}")?;
        if self.window > 0 {
            writeln!(
                out,
                "window  peak {peak} of {window}; {maps} registered, {misses} waited for, {refusals} refused"
            )?;
        }
        writeln!(out, "crc32   {}", self.checksum())?;
        Ok(writeln!(out, "peer    {peer}, through {nic}")?)
    }

    /// Prints one line of a log of received transfers.
    pub fn print_line(&self, json: bool) -> Result<()> {
        let line = if json {
            serde_json::to_string(self)?
        } else {
            let saved = self
                .file
                .as_ref()
                .map(|file| format!("; saved as {file:?}"))
                .unwrap_or_default();
            format!(
                "{}: {}; crc32 {}{saved}",
                self.peer,
                self.headline("received"),
                self.checksum()
            )
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }
}

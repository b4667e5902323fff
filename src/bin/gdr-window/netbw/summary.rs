//! What `netbw` prints.

use std::{fmt, fs};

use anyhow::{Context, Result};
use gdr_window::Gpu;
use serde::{Deserialize, Serialize};

use super::work::{Kind, Work};
use crate::report::size;

/// What one process has held at most, in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Footprint {
    /// It includes a copy of the array, for checking.
    host_memory: u64,
    page_locked: u64,
    peak_mapped: u64,
}

impl Footprint {
    pub fn now(gpu: Option<&Gpu>) -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let peak = peak.and_then(|text| {
            parse_size::Config::new()
                .with_binary()
                .parse_size(text.trim())
                .ok()
        });
        let stats = gpu.map(Gpu::stats);
        Ok(Self {
            host_memory: peak.context("the kernel does not tell this process's peak memory")?,
            page_locked: stats.as_ref().map_or(0, |stats| stats.staging),
            peak_mapped: stats.as_ref().map_or(0, |stats| stats.peak_mapped),
        })
    }

    /// Leaves out the host memory that the process had at first.
    pub fn since(self, before: Self) -> Self {
        Self {
            host_memory: self.host_memory.saturating_sub(before.host_memory),
            ..self
        }
    }
}

/// The medians of one work's rounds. For small requests, they are the times of one.
#[derive(Serialize)]
pub struct Timing {
    #[serde(flatten)]
    pub work: Work,
    pub write_seconds: f64,
    pub read_seconds: f64,
}

#[derive(Serialize)]
pub struct Summary {
    pub device: String,
    pub simulated: bool,
    pub transport: String,
    pub encrypted: bool,
    pub peers: usize,
    pub rounds: u64,
    pub works: Vec<Timing>,
    pub caller: Footprint,
    pub owner: Footprint,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let simulated = if self.simulated { " (simulated)" } else { "" };
        let encrypted = if self.encrypted {
            "encrypted"
        } else {
            "not encrypted"
        };
        writeln!(
            f,
            "{}{simulated}, over {}, {encrypted}",
            self.device, self.transport
        )?;
        writeln!(
            f,
            "peers: {}; rounds: {}, of which these are the medians; every byte was checked",
            self.peers, self.rounds
        )?;
        writeln!(f, "{:34}{:>14}{:>14}", "", "write", "read")?;
        for Timing {
            work,
            write_seconds,
            read_seconds,
        } in &self.works
        {
            let bytes = work.blocks * work.block;
            let name = match work.kind {
                Kind::Bulk => format!("bulk, {}", size(bytes)),
                Kind::Scattered => format!("scattered, {} of {}", work.blocks, size(work.block)),
                Kind::Small => format!("small, {}", size(work.block)),
            };
            let [write, read] = [write_seconds, read_seconds].map(|seconds| match work.kind {
                Kind::Small => format!("{:.1} µs", seconds * 1e6),
                _ => format!("{:.2} GB/s", bytes as f64 / seconds / 1e9),
            });
            writeln!(f, "{name:34}{write:>14}{read:>14}")?;
        }
        for (name, held) in [("caller", self.caller), ("owner", self.owner)] {
            writeln!(
                f,
                "the {name} has held {} of host memory, {} of page-locked staging and {} of BAR1",
                size(held.host_memory),
                size(held.page_locked),
                size(held.peak_mapped)
            )?;
        }
        Ok(())
    }
}

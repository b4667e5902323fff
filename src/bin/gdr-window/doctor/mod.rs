//! `doctor`: what works on this machine, why the rest does not, and what to do about it.

mod advice;
mod findings;
mod nvml;
mod text;

use std::io;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use self::{advice::Advice, findings::Findings};
use crate::{options::Device, report};

#[derive(Args)]
pub struct Options {
    /// The GPU's number, or "sim" for an RTX A4000 [default: list every GPU, and try GPU 0]
    #[arg(short, long, value_name = "N|sim")]
    device: Option<Device>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    findings: Findings,
    advice: Vec<Advice>,
}

/// Whatever it finds is a result. It fails only if a GPU was named that is not there.
pub fn run(options: &Options) -> Result<()> {
    let findings = Findings::gather(options.device)?;
    let report = Report {
        advice: advice::advise(&findings),
        findings,
    };
    report::print(io::stdout(), &report, options.json)
}

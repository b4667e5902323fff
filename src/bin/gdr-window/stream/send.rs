//! The `send` command.

use std::{fs::File, io, net::SocketAddr, os::unix::fs::FileExt, time::Instant};

use anyhow::{Context, Result, anyhow};
use gdr_window::{
    Error,
    probe::Card,
    rdma::{self, Options, Outgoing, Sender},
};

use super::{
    Mode, SendOptions,
    files::{check_end, load, open_input},
    side::{FILE_TAG, PATTERN, PATTERN_TAG, checksum, show_delivery},
    summary::Summary,
};
use crate::{options::BadUsage, report::note};

pub fn send(options: &SendOptions) -> Result<()> {
    let input = options.input.as_deref().map(open_input).transpose()?;
    let (file, len) = input
        .as_ref()
        .map_or((None, options.size), |(file, len)| (Some(file), *len));
    let addresses = options.address.resolve(options.source)?;
    let summary = if is_from_host(options)? {
        from_host(options, &addresses, file, len)
    } else {
        from_gpu(options, &addresses, file, len)
    };
    summary?.print(io::stdout(), "sent", options.side.json)
}

/// Whether to send from host memory: on request, or if there is no GPU and no flag speaks of one.
fn is_from_host(SendOptions { side, no_gpu, .. }: &SendOptions) -> Result<bool> {
    if side.gpu.is_any_given()
        || side.offset != 0
        || matches!(side.mode, Mode::Direct | Mode::Staged)
    {
        let conflict = "--no-gpu cannot be used with -d, -o, --window, --backend, --threads, or a --mode that needs a GPU";
        return if *no_gpu {
            Err(BadUsage(conflict.into()).into())
        } else {
            Ok(false)
        };
    }
    Ok(*no_gpu
        || match Card::of(0) {
            Err(error @ Error::NoGpu { .. }) => {
                note(format!("sending from host memory: {error}"));
                true
            }
            _ => false,
        })
}

/// Connects to the first of a host's addresses that answers. If none does, it gives each one's failure.
fn connect(
    options: &SendOptions,
    addresses: &[SocketAddr],
    attempt: impl Fn(&Options, SocketAddr) -> rdma::Result<Sender>,
) -> Result<Sender> {
    let settings = options
        .source
        .into_iter()
        .fold(options.side.connection(), Options::source);
    let mut failures = Vec::new();
    for &address in addresses {
        match attempt(&settings, address) {
            Err(error @ rdma::Error::Connect { .. }) => failures.push(error.to_string()),
            outcome => return Ok(outcome?),
        }
    }
    Err(anyhow!(failures.join("\nerror: ")))
}

fn outgoing(file: Option<&File>, len: u64, crc: u32) -> Result<Outgoing<'static>> {
    let tag = if file.is_some() {
        FILE_TAG
    } else {
        PATTERN_TAG
    } << 32
        | u64::from(crc);
    Ok(Outgoing::new()
        .tag(tag)
        .on_delivery(show_delivery(len, "sending")?))
}

fn from_gpu(
    options: &SendOptions,
    addresses: &[SocketAddr],
    file: Option<&File>,
    len: u64,
) -> Result<Summary> {
    let gpu = options.side.open()?.gpu;
    let (buffer, range) = options.side.alloc(&gpu, len)?;
    let mut sender = connect(options, addresses, |settings, address| {
        settings.connect(&gpu, address)
    })?;
    let crc = match file {
        Some(file) => load(&buffer, &range, file)?,
        None => checksum(len, "loading", |at, chunk| {
            PATTERN.fill(at, chunk);
            Ok(buffer.write_at(range.start + at, chunk)?)
        })?,
    };
    let (how, started) = (outgoing(file, len, crc)?, Instant::now());
    let report = sender.send_with(&buffer, range, how)?;
    Ok(Summary::new(sender.info(), report, started.elapsed(), crc).on(&gpu, options.side.offset))
}

/// A file, or else the test pattern, from offset `at` on.
struct HostBytes<'a> {
    file: Option<&'a File>,
    at: u64,
}

impl io::Read for HostBytes<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self.file {
            Some(file) => file.read_exact_at(out, self.at)?,
            None => PATTERN.fill(self.at, out),
        }
        self.at += out.len() as u64;
        Ok(out.len())
    }
}

/// The checksum goes ahead of the bytes, so they are read twice. If they change in between, the receiver finds that.
fn from_host(
    options: &SendOptions,
    addresses: &[SocketAddr],
    file: Option<&File>,
    len: u64,
) -> Result<Summary> {
    let mut sender = connect(options, addresses, Options::connect_from_host)?;
    let read = |at, chunk: &mut [u8]| Ok(io::Read::read_exact(&mut HostBytes { file, at }, chunk)?);
    let crc = checksum(len, "reading", read).context("cannot read the whole input")?;
    file.map(|file| check_end(file, len)).transpose()?;
    let (how, started) = (outgoing(file, len, crc)?, Instant::now());
    let report = sender.send_from(HostBytes { file, at: 0 }, len, how)?;
    Ok(Summary::new(sender.info(), report, started.elapsed(), crc))
}

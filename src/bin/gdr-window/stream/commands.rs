//! The two commands, in a build that has RDMA.

use std::{
    io::{self, Write},
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use gdr_window::{
    Buffer, Gpu, Route,
    rdma::{self, Incoming, Offer, Options, Outgoing, Receiver, Report},
};
use indicatif::ProgressBar;
use serde::Serialize;

use super::{
    Mode, RecvOptions, SendOptions, SideOptions,
    files::{CHUNK, Output, load, open_input},
};
use crate::{
    options::{BadUsage, Opened},
    pattern::{Pattern, pieces},
    report::{print_json, progress, size},
    verifier::Verifier,
};

/// The upper half of a tag whose lower half is a CRC-32: of a file, or of `PATTERN`.
const FILE_TAG: u64 = u32::from_be_bytes(*b"FILE") as u64;
const PATTERN_TAG: u64 = u32::from_be_bytes(*b"TEST") as u64;
const PATTERN: Pattern = Pattern(7471);
/// The receiver marks this many bytes on either side of the transfer, and checks them after it.
const MARGIN: u64 = 4096;
const MARK: u8 = 0xA5;

impl SideOptions {
    /// Our own copies go by the engine, so the window's figures are the NIC's alone.
    fn open(&self) -> Result<Opened> {
        self.gpu.open_with(Gpu::builder().route(Route::Engine))
    }

    fn connection(&self) -> Options {
        Options::new().timeout(self.timeout).mode(match self.mode {
            Mode::Auto => rdma::Mode::Auto,
            Mode::Direct => rdma::Mode::Direct,
            Mode::Staged => rdma::Mode::Staged,
        })
    }

    /// A buffer with `len` bytes at the offset, and a margin after them.
    fn alloc(&self, gpu: &Gpu, len: u64) -> Result<(Buffer, Range<u64>)> {
        let total = self.offset.checked_add(len).and_then(|end| end.checked_add(MARGIN));
        let total = total
            .ok_or_else(|| BadUsage("the offset and the size add up to more than any GPU has".into()))?;
        Ok((gpu.alloc(total)?, self.offset..self.offset + len))
    }
}

fn bar(len: u64, activity: &'static str) -> Result<ProgressBar> {
    Ok(progress(len)?.with_message(activity))
}

fn advance(bar: ProgressBar) -> impl FnMut(Range<u64>) -> io::Result<()> {
    move |range| {
        bar.inc(range.end - range.start);
        Ok(())
    }
}

/// Goes through `len` bytes in chunks that `step` fills, and returns their CRC-32.
fn checksum(
    len: u64,
    activity: &'static str,
    mut step: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<u32> {
    let (mut chunk, mut hasher) = (vec![0; CHUNK.min(len) as usize], crc32fast::Hasher::new());
    let bar = bar(len, activity)?;
    for piece in pieces(len, CHUNK) {
        let chunk = &mut chunk[..(piece.end - piece.start) as usize];
        step(piece.start, chunk)?;
        hasher.update(chunk);
        bar.set_position(piece.end);
    }
    Ok(hasher.finalize())
}

pub fn send(options: &SendOptions) -> Result<()> {
    let (side, input) = (&options.side, options.input.as_deref().map(open_input).transpose()?);
    let Opened { gpu, .. } = side.open()?;
    let len = input.as_ref().map_or(options.size, |(_, len)| *len);
    let (buffer, range) = side.alloc(&gpu, len)?;
    let mut sender = side.connection().connect(&gpu, options.address)?;

    let crc = match &input {
        Some((file, _)) => load(&buffer, &range, file)?,
        None => checksum(len, "loading", |at, chunk| {
            PATTERN.fill(at, chunk);
            Ok(buffer.write_at(range.start + at, chunk)?)
        })?,
    };

    let tag = if input.is_some() { FILE_TAG } else { PATTERN_TAG } << 32 | u64::from(crc);
    let (how, started) =
        (Outgoing::new().tag(tag).on_delivery(advance(bar(len, "sending")?)), Instant::now());
    let report = sender.send_with(&buffer, range, how)?;
    Summary::new(&gpu, side, report, started.elapsed(), crc).print("sent", side.json)
}

/// Waits for the sender, which may be loading a large file.
fn await_offer(receiver: &mut Receiver, timeout: Duration) -> Result<Offer> {
    let started = Instant::now();
    loop {
        match receiver.offer() {
            Err(rdma::Error::TimedOut { .. }) if started.elapsed() < timeout => {}
            offer => return offer?.context("the sender left without sending; see its messages"),
        }
    }
}

pub fn recv(options: &RecvOptions) -> Result<()> {
    let side = &options.side;
    options.output.as_deref().map(Output::check).transpose()?;
    let opened = side.open()?;
    let (gpu, verifier) = (&opened.gpu, Verifier::new(&opened)?);
    let known = options.size.map(|len| side.alloc(gpu, len)).transpose()?;

    let (listener, started) = (side.connection().listen(gpu, options.address)?, Instant::now());
    _ = writeln!(io::stderr(), "listening on {}", options.address);
    let mut receiver = listener.accept(options.wait)?;
    drop(listener);
    let Offer { len, tag, .. } = await_offer(&mut receiver, options.wait.saturating_sub(started.elapsed()))?;
    let (buffer, range) = match known {
        Some(known) => known,
        None if len <= options.max_size => side.alloc(gpu, len)?,
        None => bail!(
            "the sender offers {len} bytes ({}), which is over {}; raise --max-size",
            size(len),
            size(options.max_size)
        ),
    };
    let margins = [range.start.saturating_sub(MARGIN)..range.start, range.end..buffer.len()];
    margins.iter().try_for_each(|margin| buffer.fill(margin.clone(), MARK))?;

    let (how, started) = (Incoming::new().on_delivery(advance(bar(len, "receiving")?)), Instant::now());
    let report = receiver.receive_with(&buffer, range.clone(), how)?;
    let took = started.elapsed();
    drop(receiver);

    for margin in margins {
        let mut bytes = vec![0; (margin.end - margin.start) as usize];
        verifier.read(&buffer, margin.start, &mut bytes)?;
        ensure!(
            bytes.iter().all(|&byte| byte == MARK),
            "bytes beside the transfer have changed; report this fault"
        );
    }
    let crc = checksum(len, "checking", |at, chunk| {
        verifier.read(&buffer, range.start + at, chunk)?;
        if tag >> 32 == PATTERN_TAG {
            PATTERN.check(at, chunk).context("the test pattern arrived damaged; try `--mode staged`")?;
        }
        Ok(())
    })?;
    let (has_crc, theirs) = (matches!(tag >> 32, FILE_TAG | PATTERN_TAG), tag as u32);
    ensure!(
        !has_crc || crc == theirs,
        "the bytes have CRC-32 {crc:08x}, but the sender's had {theirs:08x}; try `--mode staged`"
    );
    if let Some(path) = &options.output {
        let mut output = Output::create(path)?;
        output.write(&buffer, &range, crc)?;
        output.commit()?;
    }
    Summary { verified: Some(has_crc), ..Summary::new(gpu, side, report, took, crc) }
        .print("received", side.json)
}

#[derive(Serialize)]
struct Summary {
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
    verified: Option<bool>,
}

impl Summary {
    fn new(gpu: &Gpu, side: &SideOptions, report: Report, took: Duration, crc: u32) -> Self {
        let stats = gpu.stats();
        Self {
            device: gpu.name().into(),
            simulated: gpu.is_simulated(),
            size: report.len,
            offset: side.offset,
            window: stats.budget,
            path: report.path.to_string(),
            seconds: took.as_secs_f64(),
            gb_per_s: report.len as f64 / took.as_nanos().max(1) as f64,
            peak_mapped: stats.peak_mapped,
            maps: stats.maps,
            misses: stats.misses,
            refusals: stats.refusals,
            crc32: format!("{crc:08x}"),
            verified: None,
        }
    }

    fn print(&self, verb: &str, json: bool) -> Result<()> {
        if json {
            return print_json(self);
        }
        let Self { device, path, seconds, gb_per_s, maps, misses, refusals, crc32, .. } = self;
        let (bytes, peak, window) = (size(self.size), size(self.peak_mapped), size(self.window));
        let label = if self.simulated { " (simulated)" } else { "" };
        let verdict = match self.verified {
            Some(true) => ", equal to the sender's",
            Some(false) => ", unchecked: the sender gave none",
            None => "",
        };
        let mut out = io::stdout().lock();
        writeln!(out, "{verb} {bytes} in {seconds:.3} s: {gb_per_s:.3} GB/s{label}")?;
        writeln!(out, "device  {device}")?;
        writeln!(out, "path    {path}")?;
        writeln!(
            out,
            "window  peak {peak} of {window}; {maps} registered, {misses} waited for, {refusals} refused"
        )?;
        Ok(writeln!(out, "crc32   {crc32}{verdict}")?)
    }
}

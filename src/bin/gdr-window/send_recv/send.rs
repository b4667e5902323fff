//! The `send` command.

use std::{
    fs::{self, File},
    io,
    net::SocketAddr,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use gdr_window::{
    Buffer, Error,
    probe::Card,
    rdma::{self, Options, Outgoing, Sender},
};

use super::{
    Mode, SendOptions,
    payload::{FILE_TAG, PATTERN, PATTERN_TAG, checksum, copy_file, show_delivery},
    summary::Summary,
};
use crate::{
    errors::BadUsage,
    report::{self, note},
};

pub fn send(options: &SendOptions) -> Result<()> {
    let input = options.input.as_deref().map(open_input).transpose()?;
    let (file, len) = input.unzip();
    let len = len.unwrap_or(options.size);
    let addresses = options.address.resolve(options.source)?;
    let summary = if is_from_host(options)? {
        from_host(options, &addresses, file.as_ref(), len)
    } else {
        from_gpu(options, &addresses, file.as_ref(), len)
    };
    report::print(io::stdout(), &summary?, options.side.json)
}

/// Opens a regular file, and returns it with its length.
fn open_input(path: &Path) -> Result<(File, u64)> {
    let open = || {
        // Opening a pipe would wait for its writer.
        let metadata = fs::metadata(path)?;
        ensure!(
            metadata.is_file(),
            "it is not a regular file, so its size is unknown; save it to one first"
        );
        Ok((File::open(path)?, metadata.len()))
    };
    open().with_context(|| format!("cannot read {path:?}"))
}

/// Checks that a file has not grown past `len` bytes.
fn check_end(file: &File, len: u64) -> Result<()> {
    ensure!(
        file.read_at(&mut [0], len)? == 0,
        "the input has more than the {len} bytes that it had; send a copy of it"
    );
    Ok(())
}

/// Reads all of a file into `range` of a buffer, which is as long as the file was when it was
/// opened. Returns the file's CRC-32.
fn load(buffer: &Buffer, range: &Range<u64>, file: &File) -> Result<u32> {
    let crc = copy_file(file, range, "loading", |piece, at| {
        buffer.copy_from_file(piece, file, at)
    })
    .context("cannot read the whole input")?;
    check_end(file, range.end - range.start)?;
    Ok(crc)
}

/// Whether to send from host memory: on request, or if there is no GPU and no flag speaks of one.
fn is_from_host(SendOptions { side, no_gpu, .. }: &SendOptions) -> Result<bool> {
    if side.gpu.is_any_given()
        || side.offset != 0
        || matches!(side.mode, Mode::Direct | Mode::Staged)
    {
        let conflict = "--no-gpu cannot be used with -d, -o, --window, --backend, --threads, or a --mode that needs a GPU";
        ensure!(!no_gpu, BadUsage(conflict.into()));
        return Ok(false);
    }
    if !no_gpu && let Err(error @ Error::NoGpu { .. }) = Card::of(0) {
        note(format!("sending from host memory: {error}"));
        return Ok(true);
    }
    Ok(*no_gpu)
}

/// Connects to the first of a host's addresses that answers. If none does, it gives each one's
/// failure.
fn connect(
    options: &SendOptions,
    addresses: &[SocketAddr],
    attempt: impl Fn(&Options, SocketAddr) -> rdma::Result<Sender>,
) -> Result<Sender> {
    let mut settings = options.side.connection();
    if let Some(source) = options.source {
        settings = settings.source(source);
    }
    let mut failures = Vec::new();
    for &address in addresses {
        match attempt(&settings, address) {
            Err(error @ rdma::Error::Connect { .. }) => failures.push(error.to_string()),
            outcome => return Ok(outcome?),
        }
    }
    bail!(failures.join("\nerror: "))
}

fn outgoing(file: Option<&File>, len: u64, crc: u32) -> Outgoing<'static> {
    let kind = if file.is_some() {
        FILE_TAG
    } else {
        PATTERN_TAG
    };
    Outgoing::new()
        .tag(kind << 32 | u64::from(crc))
        .on_delivery(show_delivery(len, "sending"))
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
    let outgoing = outgoing(file, len, crc);
    let started = Instant::now();
    let report = sender.send_with(&buffer, range, outgoing)?;
    Ok(Summary::new(
        sender.info(),
        report,
        started.elapsed(),
        crc,
        Some((&gpu, options.side.offset)),
    ))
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

/// The checksum goes ahead of the bytes, so they are read twice. If they change in between, the
/// receiver finds that.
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
    let outgoing = outgoing(file, len, crc);
    let started = Instant::now();
    let report = sender.send_from(HostBytes { file, at: 0 }, len, outgoing)?;
    Ok(Summary::new(
        sender.info(),
        report,
        started.elapsed(),
        crc,
        None,
    ))
}

#[cfg(test)]
mod tests {
    use super::{super::payload::tests::holding, *};

    #[test]
    fn an_input_that_changes_its_length_is_refused() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"12345", 0).unwrap();
        let buffer = holding(&[0; 10]);
        assert_eq!(
            load(&buffer, &(1..6), &file).unwrap(),
            crc32fast::hash(b"12345")
        );
        let refusal = |range| format!("{:#}", load(&buffer, &range, &file).unwrap_err());
        assert!(refusal(1..5).contains("more than the 4 bytes"));
        assert!(refusal(1..9).contains("only the first 5 of 8 bytes"));
    }
}

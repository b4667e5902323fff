//! The `send` command.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gdr_window::{Buffer, rdma::Outgoing};

use super::{
    options::SendOptions,
    payload::{FILE_TAG, PATTERN, PATTERN_TAG, checksum, copy_file, show_delivery},
    summary::Summary,
};
use crate::report;

pub fn send(options: &SendOptions) -> Result<()> {
    let side = &options.side;
    let input = options.input.as_deref().map(open_input).transpose()?;
    let (file, len) = input.unzip();
    let file = file.as_ref();
    let len = len.unwrap_or(options.size);
    let mut settings = side.network.connection()?.wait_for_listener(true);
    if let Some(source) = options.source {
        settings = settings.source(source);
    }
    let gpu = side.open()?.map(|opened| opened.gpu);
    let held = gpu.as_ref().map(|gpu| side.alloc(gpu, len)).transpose()?;
    let mut sender = settings.connect_to(gpu.as_ref(), &options.address)?;

    let crc = match (&held, file) {
        (Some((buffer, range)), Some(file)) => load(buffer, range, file)?,
        (Some((buffer, range)), None) => checksum(len, "loading", |at, chunk| {
            PATTERN.fill(at, chunk);
            Ok(buffer.write_at(range.start + at, chunk)?)
        })?,
        (None, _) => checksum_in_host(file, len)?,
    };
    let kind = if file.is_some() {
        FILE_TAG
    } else {
        PATTERN_TAG
    };
    let mut took = Duration::ZERO;
    let how = Outgoing::new()
        .tag(kind << 32 | u64::from(crc))
        .on_delivery(show_delivery(len, "sending", &mut took));
    let report = match held {
        Some((buffer, range)) => sender.send_with(&buffer, range, how),
        None => sender.send_from(HostBytes { file, at: 0 }, len, how),
    }?;
    let held_at = gpu.as_ref().map(|gpu| (gpu, side.offset));
    let summary = Summary::new(sender.info(), report, took, crc, held_at);
    report::print(io::stdout(), &summary, side.json)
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
fn checksum_in_host(file: Option<&File>, len: u64) -> Result<u32> {
    let read = |at, chunk: &mut [u8]| Ok(io::Read::read_exact(&mut HostBytes { file, at }, chunk)?);
    let crc = checksum(len, "reading", read).context("cannot read the whole input")?;
    file.map(|file| check_end(file, len)).transpose()?;
    Ok(crc)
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

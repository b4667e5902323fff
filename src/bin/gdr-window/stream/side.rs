//! What the sending and the receiving command have in common.

use std::{io, ops::Range};

use anyhow::Result;
use gdr_window::{
    Buffer, Gpu, Route,
    rdma::{self, Options},
};

use super::{Mode, SideOptions, files::CHUNK};
use crate::{
    options::{BadUsage, Opened},
    pattern::{Pattern, pieces},
    report::progress,
};

/// The upper half of a tag whose lower half is a CRC-32: of a file, or of `PATTERN`.
pub const FILE_TAG: u64 = u32::from_be_bytes(*b"FILE") as u64;
pub const PATTERN_TAG: u64 = u32::from_be_bytes(*b"TEST") as u64;
pub const PATTERN: Pattern = Pattern(7471);
/// The receiver marks this many bytes on either side of the transfer, and checks them after it.
pub const MARGIN: u64 = 4096;

impl SideOptions {
    /// Our own copies go by the engine, so the window's figures are the NIC's alone.
    pub(super) fn open(&self) -> Result<Opened> {
        self.gpu.open_with(Gpu::builder().route(Route::Engine))
    }

    pub(super) fn connection(&self) -> Options {
        let options = Options::new()
            .timeout(self.timeout)
            .relaxed_ordering(!self.strict_ordering)
            .pcie_mapping(self.pcie_mapping)
            .mode(match self.mode {
                Mode::Auto => rdma::Mode::Auto,
                Mode::Direct => rdma::Mode::Direct,
                Mode::Staged => rdma::Mode::Staged,
                Mode::Host => rdma::Mode::Host,
            });
        self.traffic_class
            .into_iter()
            .fold(options, Options::traffic_class)
    }

    /// A buffer with `len` bytes at the offset, and a margin after them.
    pub(super) fn alloc(&self, gpu: &Gpu, len: u64) -> Result<(Buffer, Range<u64>)> {
        let total = self
            .offset
            .checked_add(len)
            .and_then(|end| end.checked_add(MARGIN));
        let total = total.ok_or_else(|| {
            BadUsage("the offset and the size add up to more than any GPU has".into())
        })?;
        Ok((gpu.alloc(total)?, self.offset..self.offset + len))
    }
}

/// Returns a callback that shows how much of `len` bytes has been delivered.
pub fn show_delivery(
    len: u64,
    activity: &'static str,
) -> Result<impl FnMut(Range<u64>) -> io::Result<()>> {
    let bar = progress(len)?.with_message(activity);
    Ok(move |range: Range<u64>| {
        bar.inc(range.end - range.start);
        Ok(())
    })
}

/// Goes through `len` bytes in chunks that `step` fills, and returns their CRC-32.
pub fn checksum(
    len: u64,
    activity: &'static str,
    mut step: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<u32> {
    let (mut chunk, mut hasher) = (vec![0; CHUNK.min(len) as usize], crc32fast::Hasher::new());
    let bar = progress(len)?.with_message(activity);
    for piece in pieces(len, CHUNK) {
        let chunk = &mut chunk[..(piece.end - piece.start) as usize];
        step(piece.start, chunk)?;
        hasher.update(chunk);
        bar.set_position(piece.end);
    }
    Ok(hasher.finalize())
}

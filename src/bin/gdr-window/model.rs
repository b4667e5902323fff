//! A host copy of what device memory should hold, against which `selftest` and `soak` check it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gdr_window::{Buffer, KIB, Route};

use crate::{
    pattern::{Pattern, pieces, same},
    verifier::Verifier,
};

/// How far on either side of a write the verifier looks at once.
const MARGIN: u64 = 256;
/// How much the verifier reads at a time. The soak would see the allocator keep larger blocks.
const PIECE: u64 = 64 * KIB;

/// What a part of a buffer should hold. Offsets are the buffer's.
pub struct Model<'a> {
    pub buffer: &'a Buffer,
    verifier: &'a Verifier,
    part: Range<u64>,
    bytes: Vec<u8>,
}

impl<'a> Model<'a> {
    /// Fills the part with new bytes, by the verifier.
    pub fn new(verifier: &'a Verifier, buffer: &'a Buffer, part: Range<u64>) -> Result<Self> {
        let bytes = Pattern::fresh().bytes(part.end - part.start);
        verifier.write(buffer, part.start, &bytes)?;
        Ok(Self {
            buffer,
            verifier,
            part,
            bytes,
        })
    }

    /// The bytes that should be there.
    pub fn at(&mut self, offset: u64, len: u64) -> &mut [u8] {
        &mut self.bytes[(offset - self.part.start) as usize..][..len as usize]
    }

    /// New bytes, which the caller is to write there.
    pub fn change(&mut self, offset: u64, len: u64) -> &[u8] {
        let bytes = self.at(offset, len);
        Pattern::fresh().fill(offset, bytes);
        bytes
    }

    /// Writes new bytes by `route`, and returns the route that they took.
    pub fn write(&mut self, route: Route, offset: u64, len: u64) -> Result<Route> {
        Ok(self
            .buffer
            .write_via(route, offset, self.change(offset, len))?)
    }

    /// Writes new bytes by the verifier, as a kernel would.
    pub fn write_externally(&mut self, offset: u64, len: u64) -> Result<()> {
        self.verifier
            .write(self.buffer, offset, self.change(offset, len))
    }

    /// Checks bytes that the library read.
    pub fn expect(&mut self, offset: u64, read: &[u8]) -> Result<()> {
        same(offset, read, self.at(offset, read.len() as u64))
    }

    /// Reads by `route`, checks the bytes, and returns the route that they took.
    pub fn check_read(&mut self, route: Route, offset: u64, len: u64) -> Result<Route> {
        let mut out = vec![0; len as usize];
        let taken = self.buffer.read_via(route, offset, &mut out)?;
        self.expect(offset, &out)
            .context("the read gave wrong data")?;
        Ok(taken)
    }

    /// Checks a range and the bytes beside it by the verifier.
    pub fn verify_around(&mut self, offset: u64, len: u64) -> Result<()> {
        let start = offset.saturating_sub(MARGIN).max(self.part.start);
        for (at, len) in pieces(start..self.part.end.min(offset + len + MARGIN), PIECE) {
            let mut seen = vec![0; len];
            self.verifier.read(self.buffer, at, &mut seen)?;
            self.expect(at, &seen)
                .context("the verifier sees wrong data")?;
        }
        Ok(())
    }

    /// Checks every byte by the verifier.
    pub fn verify(&mut self) -> Result<()> {
        self.verify_around(self.part.start, self.bytes.len() as u64)
    }

    /// Writes by `route` for the verifier to read, and reads by `route` what the verifier wrote.
    pub fn round_trip(&mut self, route: Route, offset: u64, len: u64) -> Result<()> {
        let mut write_and_read = || {
            let wrote = self.write(route, offset, len)?;
            self.verify_around(offset, len)?;
            self.write_externally(offset, len)?;
            let read = self.check_read(route, offset, len)?;
            ensure!(
                route == Route::Auto || [wrote, read] == [route; 2],
                "they went by {wrote} and {read}"
            );
            Ok(())
        };
        write_and_read().with_context(|| format!("{len} bytes at offset {offset} by {route}"))
    }
}

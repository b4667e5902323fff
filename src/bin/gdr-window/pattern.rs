//! Test bytes that differ with every position and seed.

use std::{
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use anyhow::{Context, Result, bail, ensure};

/// Below this, threads cost more than they save.
const PARALLEL: usize = 32 << 20;
/// How much one thread fills at a time.
const PART: usize = 8 << 20;

#[derive(Clone, Copy)]
pub struct Pattern(pub u64);

impl Pattern {
    /// A pattern that this process has not used yet, so that no check can pass on older bytes.
    pub fn fresh() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }

    pub fn bytes(self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.fill(0, &mut bytes);
        bytes
    }

    fn word(self, index: u64) -> [u8; 8] {
        let mixed = index
            .wrapping_add(self.0.wrapping_mul(0xD6E8_FEB8_6659_FD93))
            .wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed ^ mixed >> 29).to_le_bytes()
    }

    fn fill_here(self, position: u64, out: &mut [u8]) {
        let head = (position.wrapping_neg() % 8).min(out.len() as u64);
        let (front, rest) = out.split_at_mut(head as usize);
        let (words, back) = rest.as_chunks_mut();
        let tail = position + head + 8 * words.len() as u64;
        for (word, index) in words.iter_mut().zip((position + head) / 8..) {
            *word = self.word(index);
        }
        for (edge, start) in [(front, position), (back, tail)] {
            edge.copy_from_slice(&self.word(start / 8)[start as usize % 8..][..edge.len()]);
        }
    }

    /// Fills `out` with the pattern from `position` on.
    pub fn fill(self, position: u64, out: &mut [u8]) {
        if out.len() < PARALLEL {
            return self.fill_here(position, out);
        }
        let parts = Mutex::new(out.chunks_mut(PART).zip((position..).step_by(PART)));
        let next = || parts.lock().ok()?.next();
        let work = || {
            while let Some((part, position)) = next() {
                self.fill_here(position, part);
            }
        };
        thread::scope(|scope| {
            for _ in 0..3 {
                // The others do the share of a thread that cannot be started.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }

    /// Checks that `bytes` are the pattern from `position` on.
    pub fn check(self, position: u64, bytes: &[u8]) -> Result<()> {
        let mut expected = [0; 4096];
        for (part, position) in bytes.chunks(4096).zip((position..).step_by(4096)) {
            let expected = &mut expected[..part.len()];
            self.fill_here(position, expected);
            same(position, part, expected)?;
        }
        Ok(())
    }
}

/// Checks that bytes from `offset` are the expected ones.
pub fn same(offset: u64, bytes: &[u8], expected: &[u8]) -> Result<()> {
    if bytes == expected {
        return Ok(());
    }
    for ((byte, expected), at) in bytes.iter().zip(expected).zip(offset..) {
        ensure!(
            byte == expected,
            "byte {at} is {byte:#04x}, not {expected:#04x}"
        );
    }
    bail!("the lengths differ")
}

/// Zeroed, pageable host memory, or an error in place of an abort.
pub fn host_memory(len: u64) -> Result<memmap2::MmapMut> {
    let mapped = memmap2::MmapMut::map_anon(len as usize);
    mapped.with_context(|| {
        format!("cannot get {len} bytes of host memory; check `ulimit -v`, or use a smaller --size")
    })
}

/// Returns the offset and the length of each piece of a range. None is longer than `size`.
pub fn pieces(range: Range<u64>, size: u64) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range
        .step_by(size as usize)
        .map(move |at| (at, size.min(end - at) as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_finds_a_wrong_byte_a_shift_and_another_seed() {
        let mut bytes = vec![0; 10_000];
        Pattern(1).fill(5, &mut bytes);
        Pattern(1).check(8, &bytes[3..]).unwrap();
        assert!(Pattern(1).check(13, &bytes).is_err() && Pattern(2).check(5, &bytes).is_err());
        bytes[9_999] ^= 1;
        let error = Pattern(1).check(5, &bytes).unwrap_err();
        assert!(error.to_string().starts_with("byte 10004 "));
    }
}

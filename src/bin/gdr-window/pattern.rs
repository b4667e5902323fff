//! Test bytes that differ with every position and seed.

use std::{ops::Range, sync::Mutex, thread};

use anyhow::{Context, Result, bail};

/// Below this, threads cost more than they save.
const PARALLEL: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Pattern(pub u64);

impl Pattern {
    fn word(self, index: u64) -> [u8; 8] {
        let mixed = index
            .wrapping_add(self.0.wrapping_mul(0xD6E8_FEB8_6659_FD93))
            .wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed ^ mixed >> 29).to_le_bytes()
    }

    fn byte(self, position: u64) -> u8 {
        self.word(position / 8)[(position % 8) as usize]
    }

    fn fill_here(self, position: u64, out: &mut [u8]) {
        let head = (position.wrapping_neg() % 8).min(out.len() as u64);
        let (front, rest) = out.split_at_mut(head as usize);
        let (words, back) = rest.as_chunks_mut();
        let tail = position + head + 8 * words.len() as u64;
        words
            .iter_mut()
            .zip((position + head) / 8..)
            .for_each(|(word, index)| *word = self.word(index));
        let edges = front
            .iter_mut()
            .zip(position..)
            .chain(back.iter_mut().zip(tail..));
        edges.for_each(|(byte, position)| *byte = self.byte(position));
    }

    /// Fills `out` with the pattern from `position` on.
    pub fn fill(self, position: u64, out: &mut [u8]) {
        if out.len() < PARALLEL {
            return self.fill_here(position, out);
        }
        let threads = thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4));
        let share = out.len().div_ceil(threads);
        let parts = Mutex::new(out.chunks_mut(share).zip((position..).step_by(share)));
        let next = || parts.lock().ok()?.next();
        let fill = |(part, position)| self.fill_here(position, part);
        thread::scope(|scope| {
            (0..threads)
                .for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, || next().map(fill)));
        });
        // These are the parts of threads that could not be started.
        std::iter::from_fn(next).for_each(fill);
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
    let wrong = bytes
        .iter()
        .zip(expected)
        .zip(offset..)
        .find(|((byte, expected), _)| byte != expected);
    let ((byte, expected), at) = wrong.context("the lengths differ")?;
    bail!("byte {at} is {byte:#04x}, not {expected:#04x}")
}

/// Zeroed, pageable host memory, or an error in place of an abort.
pub fn host_memory(len: u64) -> Result<memmap2::MmapMut> {
    let mapped = memmap2::MmapMut::map_anon(len as usize);
    mapped.with_context(|| {
        format!("cannot get {len} bytes of host memory; check `ulimit -v`, or use a smaller --size")
    })
}

/// `0..len` in pieces of at most `size`.
pub fn pieces(len: u64, size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len)
        .step_by(size as usize)
        .map(move |at| at..len.min(at + size))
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
        assert!(
            Pattern(1)
                .check(5, &bytes)
                .unwrap_err()
                .to_string()
                .starts_with("byte 10004 ")
        );
    }
}

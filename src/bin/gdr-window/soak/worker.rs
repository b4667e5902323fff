//! One thread of the soak: its share of each buffer, what that should hold, and its operations.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
};

use anyhow::{Context, Result};
use gdr_window::{Buffer, Gpu, KIB, MIB, Route};

use crate::{
    pattern::{Pattern, host_memory, same},
    verifier::Verifier,
};

pub const BUFFERS: usize = 8;
/// The part of each buffer that one thread owns. It is odd, so that threads share pages and words.
pub const PARTITION: u64 = MIB + 100_003;
/// How far on either side of a write the verifier looks.
const MARGIN: u64 = 64;

/// Long enough that the workers feed the engine themselves, whatever their number.
const BULK: u64 = 56 * MIB + 4099;

pub struct Rng(DefaultHasher);

impl Rng {
    pub fn new(seed: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Self(hasher)
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.write_u8(0);
        self.0.finish() % bound
    }

    fn route(&mut self) -> Route {
        [Route::Window, Route::Window, Route::Auto, Route::Engine][self.below(4) as usize]
    }

    /// A range of a partition: mostly short, often in its busy first pages, and now and then in bulk.
    fn range(&mut self) -> Range<u64> {
        let len = match self.below(256) {
            0 => MIB + self.below(PARTITION - MIB),
            1..8 => 1 + self.below(256 * KIB),
            8..64 => 1 + self.below(16 * KIB),
            _ => 1 + self.below(256),
        };
        let room = if self.below(2) == 0 {
            PARTITION - len
        } else {
            (PARTITION - len).min(32 * KIB)
        };
        let start = self.below(room + 1);
        start..start + len
    }
}

fn index(range: &Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// One thread's part of one buffer. Ranges count from the partition's start.
struct Partition<'a> {
    buffer: &'a Buffer,
    start: u64,
    expected: Vec<u8>,
}

impl Partition<'_> {
    fn in_buffer(&self, range: &Range<u64>) -> Range<u64> {
        self.start + range.start..self.start + range.end
    }

    /// New bytes, which the caller is to write there.
    fn change(&mut self, range: &Range<u64>, rng: &mut Rng) -> &[u8] {
        let bytes = &mut self.expected[index(range)];
        Pattern(rng.below(u64::MAX)).fill(0, bytes);
        bytes
    }

    fn expect(&self, range: &Range<u64>, read: &[u8]) -> Result<()> {
        same(self.start + range.start, read, &self.expected[index(range)])
    }

    fn verify(&self, verifier: &Verifier, range: &Range<u64>, scratch: &mut [u8]) -> Result<()> {
        let range = range.start.saturating_sub(MARGIN)..PARTITION.min(range.end + MARGIN);
        let seen = &mut scratch[index(&range)];
        verifier.read(self.buffer, self.start + range.start, seen)?;
        self.expect(&range, seen)
            .context("the verifier sees wrong data")
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Write(Route),
    Read(Route),
    Fill,
    Batch,
    Cursor,
    CopyFrom,
    Lease,
    ContiguousLease,
    Leases,
    /// The verifier writes, as a kernel would, and the window reads.
    Outside,
    NewBuffer,
    /// A copy of many MiB by the engine, to a buffer of its own and back.
    Staged,
    Trim,
}

impl Operation {
    fn choose(rng: &mut Rng) -> Self {
        match rng.below(1000) {
            0 => Self::Trim,
            1..3 => Self::NewBuffer,
            3 => Self::Staged,
            4..50 => Self::Fill,
            50..100 => Self::Batch,
            100..150 => Self::Cursor,
            150..200 => Self::CopyFrom,
            200..270 => Self::Lease,
            270..300 => Self::ContiguousLease,
            300..350 => Self::Leases,
            350..400 => Self::Outside,
            400..700 => Self::Write(rng.route()),
            _ => Self::Read(rng.route()),
        }
    }
}

pub struct Worker<'a> {
    gpu: &'a Gpu,
    rng: Rng,
    partitions: Vec<Partition<'a>>,
    scratch: Vec<u8>,
}

impl<'a> Worker<'a> {
    pub fn new(
        gpu: &'a Gpu,
        buffers: &[&'a Buffer],
        verifier: &Verifier,
        seed: u64,
        number: u64,
    ) -> Result<Self> {
        let (mut rng, start) = (Rng::new((seed, number)), number * PARTITION);
        let partitions = buffers.iter().map(|&buffer| {
            let mut partition = Partition {
                buffer,
                start,
                expected: vec![0; PARTITION as usize],
            };
            verifier
                .write(buffer, start, partition.change(&(0..PARTITION), &mut rng))
                .map(|()| partition)
        });
        Ok(Self {
            gpu,
            partitions: partitions.collect::<Result<_>>()?,
            rng,
            scratch: vec![1; PARTITION as usize],
        })
    }

    /// Does one operation. What it read is compared with the model, and then the verifier's bytes are.
    pub fn step(&mut self, verifier: &Verifier) -> Result<()> {
        let (operation, range) = (Operation::choose(&mut self.rng), self.rng.range());
        let which = self.rng.below(BUFFERS as u64) as usize;
        let done = self.apply(verifier, operation, which, &range);
        let partition = &self.partitions[which];
        done.and_then(|()| partition.verify(verifier, &range, &mut self.scratch))
            .with_context(|| {
                format!(
                    "{operation:?} of {:?} in buffer {which}",
                    partition.in_buffer(&range)
                )
            })
    }

    fn apply(
        &mut self,
        verifier: &Verifier,
        operation: Operation,
        which: usize,
        range: &Range<u64>,
    ) -> Result<()> {
        let Self {
            gpu,
            rng,
            partitions,
            scratch,
        } = self;
        let [partition, other] = partitions.get_disjoint_mut([which, (which + 1) % BUFFERS])?;
        let (buffer, span, out) = (
            partition.buffer,
            partition.in_buffer(range),
            &mut scratch[index(range)],
        );
        match operation {
            Operation::Write(route) => {
                _ = buffer.write_via(route, span.start, partition.change(range, rng))?
            }
            Operation::Read(route) => {
                buffer.read_via(route, span.start, out)?;
                partition.expect(range, out)?;
            }
            Operation::Fill => {
                let byte = rng.below(256) as u8;
                buffer.fill(span, byte)?;
                partition.expected[index(range)].fill(byte);
            }
            Operation::Batch => {
                let step = out.len().div_ceil(4);
                let offsets = || span.clone().step_by(step);
                buffer.write_batch(
                    &offsets()
                        .zip(partition.change(range, rng).chunks(step))
                        .collect::<Vec<_>>(),
                )?;
                buffer.read_batch(&mut offsets().zip(out.chunks_mut(step)).collect::<Vec<_>>())?;
                partition.expect(range, out)?;
            }
            Operation::Cursor => {
                let (mut cursor, step) = (buffer.cursor(), out.len().div_ceil(3));
                cursor.seek(SeekFrom::Start(span.start))?;
                cursor.write_all(partition.change(range, rng))?;
                cursor.seek(SeekFrom::Start(span.start))?;
                out.chunks_mut(step)
                    .try_for_each(|piece| cursor.read_exact(piece))?;
                partition.expect(range, out)?;
            }
            Operation::CopyFrom => {
                buffer.copy_from(span.start, other.buffer, span)?;
                partition.expected[index(range)].copy_from_slice(&other.expected[index(range)]);
            }
            Operation::Lease => {
                // Within one page, which a lease can have under any budget.
                let len =
                    (span.end - span.start).min(gpu.page_size() - span.start % gpu.page_size());
                let (lease, part) = (
                    buffer.lease(span.start..span.start + len)?,
                    range.start..range.start + len,
                );
                let out = &mut out[..len as usize];
                lease.read_at(0, out)?;
                partition.expect(&part, out)?;
                lease.write_at(0, partition.change(&part, rng))?;
                let skip = span.start.wrapping_neg() % 4;
                if skip + 4 <= len {
                    let word = partition.change(&(part.start + skip..part.start + skip + 4), rng);
                    lease.publish_u32(skip, u32::from_le_bytes(word.try_into()?))?;
                }
            }
            Operation::ContiguousLease => {
                // Two pages, unless a lease may hold only one under this budget.
                let page = gpu.page_size();
                let pages = if gpu.stats().budget >= 4 * page { 2 } else { 1 };
                let len = (span.end - span.start)
                    .min(page)
                    .min(pages * page - span.start % page);
                let lease = buffer.lease_contiguous(span.start..span.start + len)?;
                let view = lease.views().next().context("the lease has no view")?;
                view.write_at(0, partition.change(&(range.start..range.start + len), rng))?;
            }
            Operation::Leases => {
                let bytes = partition.change(range, rng);
                for lease in buffer.leases(span.clone()) {
                    let lease = lease?;
                    lease.write_at(
                        0,
                        &bytes[(lease.offset() - span.start) as usize..][..lease.len() as usize],
                    )?;
                }
            }
            Operation::Outside => {
                verifier.write(buffer, span.start, partition.change(range, rng))?;
                buffer.read_via(Route::Window, span.start, out)?;
                partition.expect(range, out)?;
            }
            Operation::NewBuffer => {
                let brief = gpu.alloc(out.len() as u64)?;
                brief.write_via(Route::Window, 0, partition.change(range, rng))?;
                buffer.copy_from(span.start, &brief, ..)?;
            }
            Operation::Staged => {
                let len = if rng.below(64) == 0 {
                    BULK
                } else {
                    MIB + rng.below(8 * MIB)
                };
                let (brief, mut host) = (gpu.alloc(len)?, host_memory(len)?);
                let pattern = Pattern(rng.below(u64::MAX));
                pattern.fill(0, &mut host);
                brief.write_via(Route::Engine, 0, &host)?;
                host.fill(0);
                brief.read_via(Route::Engine, 0, &mut host)?;
                pattern.check(0, &host)?;
            }
            Operation::Trim => gpu.trim(),
        }
        Ok(())
    }

    /// Checks every byte that this thread owns.
    pub fn verify(&mut self, verifier: &Verifier) -> Result<()> {
        let checked = self.partitions.iter().try_for_each(|partition| {
            partition.verify(verifier, &(0..PARTITION), &mut self.scratch)
        });
        checked.context("a byte changed that no operation wrote")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_stops_a_worker() {
        let sim = gdr_window::sim::Sim::new().unwrap();
        let (gpu, verifier) = (Gpu::builder().sim(&sim).open().unwrap(), Verifier::Sim(sim));
        let buffers: Vec<_> = (0..BUFFERS)
            .map(|_| gpu.alloc(PARTITION).unwrap())
            .collect();
        let mut worker = Worker::new(&gpu, &Vec::from_iter(&buffers), &verifier, 1, 0).unwrap();
        (0..200).try_for_each(|_| worker.step(&verifier)).unwrap();
        worker.verify(&verifier).unwrap();
        buffers[3]
            .write_at(77, &[!worker.partitions[3].expected[77]])
            .unwrap();
        assert!(format!("{:#}", worker.verify(&verifier).unwrap_err()).contains("byte 77 "));
    }
}

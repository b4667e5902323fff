//! One thread of the soak: its share of each buffer, what that should hold, and its operations.

use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use gdr_window::{Buffer, Gpu, KIB, MIB, Route};

use crate::{
    model::Model,
    pattern::{Pattern, host_memory},
    rng::Rng,
    scattered,
    verifier::Verifier,
};

pub const BUFFERS: usize = 8;
/// The part of each buffer that one thread owns. It is odd, so that threads share pages and words.
pub const PARTITION: u64 = MIB + 100_003;

/// Long enough that the workers feed the engine themselves, whatever their number.
const BULK: u64 = 56 * MIB + 4099;

fn random_route(rng: &mut Rng) -> Route {
    rng.pick(&[Route::Window, Route::Window, Route::Auto, Route::Engine])
}

/// An offset in a partition, and a length: mostly short, often in the busy first pages, and now
/// and then in bulk.
fn random_range(rng: &mut Rng) -> (u64, u64) {
    let len = match rng.below(256) {
        0 => MIB + rng.below(PARTITION - MIB),
        1..8 => 1 + rng.below(256 * KIB),
        8..64 => 1 + rng.below(16 * KIB),
        _ => 1 + rng.below(256),
    };
    let room = if rng.below(2) == 0 {
        PARTITION - len
    } else {
        (PARTITION - len).min(32 * KIB)
    };
    (rng.below(room + 1), len)
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Write(Route),
    Read(Route),
    Fill,
    Batch,
    /// A random table of rows, and a random pair of layouts.
    Rows,
    Strided,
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
            50..70 => Self::Batch,
            70..85 => Self::Rows,
            85..100 => Self::Strided,
            100..150 => Self::Cursor,
            150..200 => Self::CopyFrom,
            200..270 => Self::Lease,
            270..300 => Self::ContiguousLease,
            300..350 => Self::Leases,
            350..400 => Self::Outside,
            400..700 => Self::Write(random_route(rng)),
            _ => Self::Read(random_route(rng)),
        }
    }
}

pub struct Worker<'a> {
    gpu: &'a Gpu,
    rng: Rng,
    /// Where its partition starts in each buffer.
    start: u64,
    partitions: Vec<Model<'a>>,
    scratch: Vec<u8>,
}

impl<'a> Worker<'a> {
    pub fn new(
        gpu: &'a Gpu,
        buffers: &[&'a Buffer],
        verifier: &'a Verifier,
        seed: u64,
        number: u64,
    ) -> Result<Self> {
        let start = number * PARTITION;
        let partitions = buffers
            .iter()
            .map(|buffer| Model::new(verifier, buffer, start..start + PARTITION));
        Ok(Self {
            gpu,
            start,
            partitions: partitions.collect::<Result<_>>()?,
            rng: Rng::new((seed, number)),
            scratch: vec![1; PARTITION as usize],
        })
    }

    /// Does one operation. What it read is compared with the model, and then the verifier's bytes
    /// are.
    pub fn step(&mut self) -> Result<()> {
        let operation = Operation::choose(&mut self.rng);
        let (offset, len) = random_range(&mut self.rng);
        let at = self.start + offset;
        let which = self.rng.below(BUFFERS as u64) as usize;
        self.apply(operation, which, at, len)
            .and_then(|()| self.partitions[which].verify_around(at, len))
            .with_context(|| format!("{operation:?} of {:?} in buffer {which}", at..at + len))
    }

    fn apply(&mut self, operation: Operation, which: usize, at: u64, len: u64) -> Result<()> {
        let Self { gpu, rng, .. } = self;
        let [model, other] = self
            .partitions
            .get_disjoint_mut([which, (which + 1) % BUFFERS])?;
        let buffer = model.buffer;
        let out = &mut self.scratch[(at - self.start) as usize..][..len as usize];
        let page = gpu.page_size();
        match operation {
            Operation::Write(route) => _ = model.write(route, at, len)?,
            Operation::Read(route) => {
                buffer.read_via(route, at, out)?;
                model.expect(at, out)?;
            }
            Operation::Fill => {
                let byte = rng.below(256) as u8;
                buffer.fill(at..at + len, byte)?;
                model.at(at, len).fill(byte);
            }
            Operation::Batch => {
                let step = out.len().div_ceil(4);
                let writes = (at..).step_by(step).zip(model.change(at, len).chunks(step));
                buffer.write_batch(&Vec::from_iter(writes))?;
                let reads = (at..).step_by(step).zip(out.chunks_mut(step));
                buffer.read_batch(&mut Vec::from_iter(reads))?;
                model.expect(at, out)?;
            }
            Operation::Rows => scattered::rows(model, rng, at, len)?,
            Operation::Strided => scattered::strided(model, rng, at, len)?,
            Operation::Cursor => {
                let mut cursor = buffer.cursor();
                cursor.seek(SeekFrom::Start(at))?;
                cursor.write_all(model.change(at, len))?;
                cursor.seek(SeekFrom::Start(at))?;
                for piece in out.chunks_mut(len.div_ceil(3) as usize) {
                    cursor.read_exact(piece)?;
                }
                model.expect(at, out)?;
            }
            Operation::CopyFrom => {
                buffer.copy_from(at, other.buffer, at..at + len)?;
                model.at(at, len).copy_from_slice(other.at(at, len));
            }
            Operation::Lease => {
                // Within one page, which a lease can have under any budget.
                let len = len.min(page - at % page);
                let lease = buffer.lease(at..at + len)?;
                let out = &mut out[..len as usize];
                lease.read_at(0, out)?;
                model.expect(at, out)?;
                lease.write_at(0, model.change(at, len))?;
                let skip = at.wrapping_neg() % 4;
                if skip + 4 <= len {
                    let word = model.change(at + skip, 4).try_into()?;
                    lease.publish_u32(skip, u32::from_le_bytes(word))?;
                }
            }
            Operation::ContiguousLease => {
                // Two pages, unless a lease may hold only one under this budget.
                let pages = if gpu.stats().budget >= 4 * page { 2 } else { 1 };
                let len = len.min(page).min(pages * page - at % page);
                let lease = buffer.lease_contiguous(at..at + len)?;
                let view = lease.views().next().context("the lease has no view")?;
                view.write_at(0, model.change(at, len))?;
            }
            Operation::Leases => {
                model.change(at, len);
                for lease in buffer.leases(at..at + len) {
                    let lease = lease?;
                    lease.write_at(0, model.at(lease.offset(), lease.len()))?;
                }
            }
            Operation::Outside => {
                model.write_externally(at, len)?;
                buffer.read_via(Route::Window, at, out)?;
                model.expect(at, out)?;
            }
            Operation::NewBuffer => {
                let brief = gpu.alloc(len)?;
                brief.write_via(Route::Window, 0, model.change(at, len))?;
                buffer.copy_from(at, &brief, ..)?;
            }
            Operation::Staged => {
                let len = if rng.below(64) == 0 {
                    BULK
                } else {
                    MIB + rng.below(8 * MIB)
                };
                let brief = gpu.alloc(len)?;
                let mut host = host_memory(len)?;
                let pattern = Pattern::fresh();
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
    pub fn verify(&mut self) -> Result<()> {
        let checked = self.partitions.iter_mut().try_for_each(Model::verify);
        checked.context("a byte changed that no operation wrote")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_stops_a_worker() {
        let sim = gdr_window::sim::Sim::new().unwrap();
        let gpu = Gpu::builder().sim(&sim).open().unwrap();
        let verifier = Verifier::Sim(sim);
        let buffers: Vec<_> = (0..BUFFERS)
            .map(|_| gpu.alloc(PARTITION).unwrap())
            .collect();
        let mut worker = Worker::new(&gpu, &Vec::from_iter(&buffers), &verifier, 1, 0).unwrap();
        (0..200).try_for_each(|_| worker.step()).unwrap();
        worker.verify().unwrap();
        buffers[3]
            .write_at(77, &[!worker.partitions[3].at(77, 1)[0]])
            .unwrap();
        assert!(format!("{:#}", worker.verify().unwrap_err()).contains("byte 77 "));
    }
}

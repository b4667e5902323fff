//! `copybw --block`: blocks that lie side by side on the host, and at shuffled offsets on the GPU.

use anyhow::{Context, Result, ensure};
use gdr_window::{Buffer, GIB, Route, Row as Block};

use super::{Bench, cuda_blocks::CudaBlocks, fastest, table};
use crate::{
    bench::{CHECK_PIECE, Direction, Target},
    errors::{BadUsage, Skip},
    pattern::{Pattern, host_memory, pieces, same},
    report::size,
    rng::Rng,
};

const MAX_BYTES: u64 = GIB;
const MAX_BLOCKS: u64 = 1 << 20;
/// The rows without our kernel copy no more blocks than this. From pageable memory, CUDA can take
/// 25 µs for each.
const MAX_SLOW_BLOCKS: usize = 8 << 10;
/// `cuMemcpyBatchAsync` gets all the blocks in one call, and also this many in each.
const BLOCKS_PER_CALL: usize = 256;
/// How many times a row is timed in one direction, on a real GPU and on the simulator.
const STEPS: [usize; 2] = [20, 10];

/// Returns a block in each of equal stretches of the range, in a shuffled order.
fn shuffled_blocks(target: &Target, len: u64) -> Vec<Block> {
    let places = target.size / len;
    let count = places.min(MAX_BLOCKS).min(MAX_BYTES / len);
    let stretch = places / count;
    let mut rng = Rng::new(0);
    let mut chosen = Vec::from_iter((0..count).map(|index| index * stretch + rng.below(stretch)));
    rng.shuffle(&mut chosen);
    let block = |(index, place)| Block {
        host_offset: index * len,
        buffer_offset: target.offset + place * len,
        len,
    };
    (0..).zip(chosen).map(block).collect()
}

struct BlockBench<'a> {
    bench: Bench<'a>,
    blocks: Vec<Block>,
    /// What the range holds outside the blocks.
    background: Pattern,
}

impl BlockBench<'_> {
    fn fill_background(&mut self) -> Result<()> {
        let target = self.bench.target;
        self.background = Pattern::fresh();
        let scratch = &mut target.scratch.borrow_mut();
        pieces(target.offset..target.offset + target.size, CHECK_PIECE).try_for_each(|(at, len)| {
            self.background.fill(at, &mut scratch[..len]);
            target.verifier.write(&target.buffer, at, &scratch[..len])
        })
    }

    /// Checks every byte of the range by the verifier, once these blocks have been written.
    fn check_range(&self, written: &[Block]) -> Result<()> {
        let target = self.bench.target;
        let mut written = written.to_vec();
        written.sort_unstable_by_key(|block| block.buffer_offset);
        let mut expected = host_memory(CHECK_PIECE)?;
        for (at, len) in pieces(target.offset..target.offset + target.size, CHECK_PIECE) {
            let end = at + len as u64;
            self.background.fill(at, &mut expected[..len]);
            let first = written.partition_point(|block| block.buffer_offset + block.len <= at);
            for block in written[first..]
                .iter()
                .take_while(|block| block.buffer_offset < end)
            {
                let start = block.buffer_offset.max(at);
                let stop = (block.buffer_offset + block.len).min(end);
                let part = &mut expected[(start - at) as usize..(stop - at) as usize];
                let position = block.host_offset + start - block.buffer_offset;
                self.bench.pattern.fill(position, part);
            }
            let seen = &mut target.scratch.borrow_mut()[..len];
            target.verifier.read(&target.buffer, at, seen)?;
            same(at, seen, &expected[..len])?;
        }
        Ok(())
    }

    /// Measures the first `count` blocks both ways, and checks every byte. `time` is to time them
    /// in one direction.
    fn measure(
        &mut self,
        name: &'static str,
        host: &mut [u8],
        count: usize,
        time: impl Fn(&mut Bench, Direction, &mut [u8], &[Block]) -> Result<()>,
    ) -> Result<()> {
        self.fill_background()?;
        let blocks = &self.blocks[..count.min(self.blocks.len())];
        let host = &mut host[..blocks.len() * blocks[0].len as usize];
        self.bench.renew(host);
        time(&mut self.bench, Direction::Write, host, blocks)?;
        self.check_range(blocks)
            .with_context(|| format!("the {name} row wrote wrong bytes"))?;
        host.fill(0);
        time(&mut self.bench, Direction::Read, host, blocks)?;
        let read = self.bench.pattern.check(0, host);
        read.with_context(|| format!("the {name} row read wrong bytes"))
    }

    fn rows(
        &mut self,
        name: &'static str,
        route: Route,
        host: &mut [u8],
        count: usize,
    ) -> Result<()> {
        let buffer = &self.bench.target.buffer;
        self.measure(name, host, count, |bench, direction, host, blocks| {
            bench.time(name, direction, host.len() as u64, true, || {
                Ok(match direction {
                    Direction::Write => buffer
                        .write_rows_via(route, host, blocks)
                        .and_then(|()| buffer.flush()),
                    Direction::Read => buffer.read_rows_via(route, host, blocks),
                }?)
            })
        })
    }

    fn slices(&mut self, buffer: &Buffer, host: &mut [u8]) -> Result<()> {
        self.measure(
            "slices",
            host,
            usize::MAX,
            |bench, direction, host, blocks| {
                let bytes = host.len() as u64;
                let offsets = blocks.iter().map(|block| block.buffer_offset);
                let len = blocks[0].len as usize;
                if direction == Direction::Write {
                    let ranges = Vec::from_iter(offsets.zip(host.chunks(len)));
                    return bench.time("slices", direction, bytes, true, || {
                        buffer.write_batch(&ranges)?;
                        Ok(buffer.flush()?)
                    });
                }
                let mut ranges = Vec::from_iter(offsets.zip(host.chunks_mut(len)));
                bench.time("slices", direction, bytes, true, || {
                    Ok(buffer.read_batch(&mut ranges)?)
                })
            },
        )
    }

    fn cuda(
        &mut self,
        name: &'static str,
        host: &mut [u8],
        copy: impl Fn(&CudaBlocks, Direction) -> Result<()>,
    ) -> Result<()> {
        let target = self.bench.target;
        let context = target
            .verifier
            .context()
            .context("the simulator has no CUDA")?;
        self.measure(
            name,
            host,
            MAX_SLOW_BLOCKS,
            |bench, direction, host, blocks| {
                let bytes = host.len() as u64;
                let blocks = CudaBlocks::new(context, &target.buffer, host, blocks)?;
                bench.time(name, direction, bytes, false, || copy(&blocks, direction))
            },
        )
    }

    /// Keeps the faster of the two ways of calling `cuMemcpyBatchAsync`.
    fn cuda_batch(&mut self, name: &'static str, host: &mut [u8]) -> Result<()> {
        let first_row = self.bench.rows.len();
        let measured = [usize::MAX, BLOCKS_PER_CALL]
            .into_iter()
            .try_for_each(|per_call| {
                self.cuda(name, host, |blocks, direction| {
                    blocks.copy_by_batches(direction, per_call)
                })
            });
        let tried = self.bench.rows.split_off(first_row);
        self.bench.rows.extend(fastest(&tried));
        let is_skip = |error: &anyhow::Error| error.is::<Skip>();
        self.bench.target.skip_if(name, measured, is_skip).map(drop)
    }
}

pub(super) fn run(target: Target, len: u64) -> Result<()> {
    let most = target.size.min(MAX_BYTES);
    ensure!(
        (1..=most).contains(&len),
        BadUsage(format!(
            "--block must be from one byte to {}, since it cannot exceed --size or 1 GiB",
            size(most)
        ))
    );
    let Target {
        gpu,
        buffer,
        verifier,
        ..
    } = &target;
    let is_real = verifier.context().is_some();
    let blocks = shuffled_blocks(&target, len);
    let bytes = blocks.len() * len as usize;
    let mut this = BlockBench {
        bench: Bench::new(&target, STEPS[usize::from(!is_real)]),
        blocks,
        background: Pattern::fresh(),
    };

    let mut host = host_memory(bytes as u64)?;
    this.bench.auto("contiguous", buffer, &mut host)?;
    this.rows("rows", Route::Auto, &mut host, usize::MAX)?;
    this.slices(buffer, &mut host)?;
    this.rows("engine", Route::Engine, &mut host, MAX_SLOW_BLOCKS)?;
    if is_real {
        this.cuda("cuda-loop", &mut host, |blocks, direction| {
            blocks.copy_by_loop(direction)
        })?;
        this.cuda_batch("cuda-batch", &mut host)?;
    }
    drop(host);

    let pinned = gpu.alloc_host(bytes).map_err(Into::into);
    if let Some(mut pinned) = target.skip_if("the pinned rows", pinned, |_| true)? {
        this.rows("rows-pinned", Route::Auto, &mut pinned, usize::MAX)?;
        if is_real {
            this.cuda_batch("batch-pinned", &mut pinned)?;
        }
        pinned.free();
    }
    let heading = format!("{} blocks of {}\n\n", this.blocks.len(), size(len));
    let rows = this.bench.finish();
    let text = heading + &table::render(&table::BLOCKS, &rows, is_real);
    let stats = gpu.stats();
    target.finish(stats, &rows, text)
}

//! `copybw`: bulk bandwidth through the sliding window, beside plain methods and the limits.

mod baseline;
mod blocks;
mod busy;
mod cuda_blocks;
mod table;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use gdr_window::{
    Buffer, Error, ErrorKind, GIB, HostBuffer, MIB, Route,
    instruments::{self, BareSlot},
};
use indicatif::ProgressBar;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use self::busy::BusyProcess;
pub use self::busy::keep_busy;
use super::{Direction, Target, spread};
use crate::{
    cuda_memory::Adopted,
    errors::{has_kind, is_bar1_busy},
    options::parse_size,
    pattern::{Pattern, host_memory, pieces},
    report,
};

/// The most host memory used: several times any CPU cache, so that it is always cold. It is
/// written over and over along a larger buffer, and is no power of two, so that an offset which
/// wrapped would show.
const HOST: u64 = 2 * GIB + 2 * MIB;
/// The same under `ulimit -v`, where CUDA leaves few addresses.
const LIMITED_HOST: u64 = 258 * MIB;
/// The most that a read through BAR1 on one thread covers.
const SLOW_READ: u64 = 220 * MIB;
/// The most page-locked memory used.
const PINNED: u64 = 256 * MIB;
/// A part of it that stays in the CPU's shared cache, as the staging buffers can. On a host with
/// slow memory, the engine copies this part faster than the whole.
const CACHED_PINNED: usize = 16 << 20;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    bench: super::BenchOptions,
    /// Add the rows for read-only slots, the host's own copies, 4 threads and a busy machine
    #[arg(long)]
    all: bool,
    /// Measure blocks of this size at shuffled offsets instead: 1 GiB or a million of them at most
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "all")]
    block: Option<u64>,
}

#[derive(Clone, Copy, Serialize)]
struct Row {
    name: &'static str,
    direction: Direction,
    bytes: u64,
    gb_per_s: f64,
    min: f64,
    max: f64,
}

struct Bench<'a> {
    target: &'a Target,
    runs: usize,
    rows: Vec<Row>,
    /// What the current row writes.
    pattern: Pattern,
    progress: ProgressBar,
}

impl<'a> Bench<'a> {
    /// `steps` is how many times `time` will be called.
    fn new(target: &'a Target, steps: usize) -> Self {
        let is_real = target.verifier.context().is_some();
        let runs = if is_real { 5 } else { 3 };
        Self {
            target,
            runs,
            rows: Vec::new(),
            pattern: Pattern::fresh(),
            progress: report::progress((runs * steps) as u64),
        }
    }

    /// Clears the progress bar, and returns the rows.
    fn finish(self) -> Vec<Row> {
        self.rows
    }

    /// Times `run`, which moves `bytes`. A sliding row starts each run with nothing mapped.
    fn time(
        &mut self,
        name: &'static str,
        direction: Direction,
        bytes: u64,
        slides: bool,
        mut run: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.progress.set_message(name);
        let rate = |_| {
            if slides {
                self.target.gpu.trim();
            }
            let started = Instant::now();
            run().with_context(|| format!("the {name} row failed"))?;
            let seconds = started.elapsed().as_secs_f64();
            self.progress.inc(1);
            Ok(bytes as f64 / seconds / 1e9)
        };
        let [min, gb_per_s, max] = spread((0..self.runs).map(rate).collect::<Result<_>>()?);
        self.rows.push(Row {
            name,
            direction,
            bytes,
            gb_per_s,
            min,
            max,
        });
        Ok(())
    }

    fn renew(&mut self, host: &mut [u8]) {
        self.pattern = Pattern::fresh();
        self.pattern.fill(0, host);
    }

    /// Times writing `host` over and over along the first `bytes` of the range, and checks them.
    fn write(
        &mut self,
        name: &'static str,
        host: &mut [u8],
        bytes: u64,
        write: impl Fn(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.renew(host);
        let target = self.target;
        let laps = || pieces(target.offset..target.offset + bytes, host.len() as u64);
        self.time(name, Direction::Write, bytes, true, || {
            laps().try_for_each(|(offset, len)| write(offset, &host[..len]))?;
            Ok(target.buffer.flush()?)
        })?;
        laps()
            .try_for_each(|(offset, len)| {
                target.check(offset..offset + len as u64, self.pattern, 0)
            })
            .with_context(|| format!("the {name} row wrote wrong bytes"))
    }

    /// Times reading back the start of what the last row wrote from `position` on, and checks it.
    fn read(
        &mut self,
        name: &'static str,
        out: &mut [u8],
        position: u64,
        slides: bool,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let offset = self.target.offset;
        out.fill(0);
        self.time(name, Direction::Read, out.len() as u64, slides, || {
            read(offset, out)
        })?;
        self.pattern
            .check(position, out)
            .with_context(|| format!("the {name} row read wrong bytes"))
    }

    fn route(&mut self, name: &'static str, route: Route, host: &mut [u8]) -> Result<()> {
        let buffer = &self.target.buffer;
        self.write(name, host, self.target.size, |offset, bytes| {
            Ok(buffer.write_via(route, offset, bytes).map(drop)?)
        })?;
        self.read(name, host, 0, true, |offset, out| {
            Ok(buffer.read_via(route, offset, out).map(drop)?)
        })
    }

    fn naive(&mut self, host: &mut [u8]) -> Result<()> {
        let target = self.target;
        let len = host.len() as u64;
        self.write("naive", host, len, |_, bytes| {
            baseline::slide(target, bytes.len(), |slot, part| {
                baseline::write(slot, &bytes[part])
            })
        })?;
        let out = &mut host[..len.min(SLOW_READ) as usize];
        self.read("naive", out, 0, true, |_, out| {
            baseline::slide(target, out.len(), |slot, part| {
                baseline::read(slot, &mut out[part])
            })
        })
    }

    /// Times writing all of `host`, `len` bytes at a time, to the same mapped and written range.
    /// Returns the position of what stays there.
    fn overwrite(
        &mut self,
        name: &'static str,
        host: &mut [u8],
        len: usize,
        write: impl Fn(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        write(&host[..len])?;
        self.renew(host);
        let bytes = host.len() - host.len() % len;
        self.time(name, Direction::Write, bytes as u64, false, || {
            host.chunks_exact(len).try_for_each(&write)
        })?;
        let last = (bytes - len) as u64;
        let offset = self.target.offset;
        self.target
            .check(offset..offset + len as u64, self.pattern, last)
            .with_context(|| format!("the {name} row wrote wrong bytes"))?;
        Ok(last)
    }

    /// Empties the window, and returns how much of `host` then fits in it.
    fn make_room_for(&self, host: &[u8]) -> usize {
        let len = self.target.max_mappable().min(host.len() as u64);
        self.target.gpu.trim();
        len as usize
    }

    fn resident(&mut self, host: &mut [u8]) -> Result<()> {
        let Target { buffer, offset, .. } = self.target;
        let len = self.make_room_for(host);
        let last = self.overwrite("resident", host, len, |bytes| {
            buffer.write_via(Route::Window, *offset, bytes)?;
            Ok(buffer.flush()?)
        })?;
        self.read("resident", &mut host[..len], last, false, |offset, out| {
            Ok(buffer.read_via(Route::Window, offset, out).map(drop)?)
        })
    }

    /// Times one thread's writes to one bare slot, with our routine and with the baseline's.
    fn one_thread(&mut self, host: &mut [u8]) -> Result<()> {
        let Target { buffer, offset, .. } = self.target;
        let len = self.make_room_for(host);
        let slot = BareSlot::new(buffer, *offset, len as u64)?;
        let ours: fn(&BareSlot, &[u8]) -> Result<()> = |slot, bytes| Ok(slot.write(bytes)?);
        for (name, write) in [("resident-1", ours), ("plain-1", baseline::write)] {
            self.overwrite(name, host, len, |bytes| {
                write(&slot, bytes)?;
                Ok(slot.flush()?)
            })?;
        }
        Ok(())
    }

    fn cuda(&mut self, name: &'static str, host: &mut [u8], bytes: u64) -> Result<()> {
        let Target {
            verifier, buffer, ..
        } = self.target;
        self.write(name, host, bytes, |offset, bytes| {
            verifier.write(buffer, offset, bytes)
        })?;
        self.read(name, host, 0, false, |offset, out| {
            verifier.read(buffer, offset, out)
        })
    }

    /// Times `cuMemcpy` on all of `pinned` and on a part that fits the cache, and frees it. It
    /// returns its rows in place of adding them to the report, so that the caller can keep the
    /// fastest.
    fn cuda_pinned(&mut self, mut pinned: HostBuffer, bytes: u64) -> Result<Vec<Row>> {
        let first_row = self.rows.len();
        for len in [pinned.len(), pinned.len().min(CACHED_PINNED)] {
            self.cuda("cuda-pinned", &mut pinned[..len], bytes)?;
        }
        pinned.free();
        Ok(self.rows.split_off(first_row))
    }

    /// The rows that `--all` adds. The last row must have written all of `host` to the start of the
    /// range.
    fn optional_rows(&mut self, host: &mut [u8]) -> Result<()> {
        let target = self.target;
        let buffer = &target.buffer;
        let read_only = self.read("read-only", host, 0, true, |offset, out| {
            Ok(instruments::read_through_read_only_slots(
                buffer, offset, out,
            )?)
        });
        target.skip_if("read-only", read_only, |error| {
            has_kind(error, ErrorKind::NoWindow) || is_bar1_busy(error)
        })?;
        target.skip_if("host-copy", self.host_copy(host), |error| {
            matches!(error.downcast_ref(), Some(Error::PageLock { .. }))
        })?;
        self.four_threads(host)?;
        let _busy = BusyProcess::start().context("cannot start a process to keep the CPUs busy")?;
        self.auto("auto-busy", buffer, host)?;
        if target.verifier.context().is_some() {
            self.cuda("cuda-busy", host, host.len() as u64)?;
        }
        Ok(())
    }

    /// No byte reaches the GPU, so there is none to check.
    fn host_copy(&mut self, host: &mut [u8]) -> Result<()> {
        let gpu = &self.target.gpu;
        let bytes = host.len() as u64;
        self.time("host-copy", Direction::Write, bytes, false, || {
            Ok(instruments::fill_staging(gpu, host)?)
        })?;
        self.time("host-copy", Direction::Read, bytes, false, || {
            Ok(instruments::empty_staging(gpu, host)?)
        })
    }

    /// The number of threads belongs to a handle, so this adopts the buffer's memory in a second
    /// one.
    fn four_threads(&mut self, host: &mut [u8]) -> Result<()> {
        let Target {
            verifier, buffer, ..
        } = self.target;
        let gpu = verifier
            .same_gpu()
            .backend(buffer.backend()?)
            .threads(3)
            .open()?;
        let adopted = Adopted::part_of(&gpu, buffer, 0, buffer.len())?;
        self.auto("auto-4", &adopted, host)
    }

    fn auto(&mut self, name: &'static str, buffer: &Buffer, host: &mut [u8]) -> Result<()> {
        self.write(name, host, host.len() as u64, |offset, bytes| {
            buffer.write_at(offset, bytes)?;
            Ok(buffer.flush()?)
        })?;
        self.read(name, host, 0, true, |offset, out| {
            Ok(buffer.read_at(offset, out)?)
        })
    }
}

/// Returns the fastest row in each direction, the write first.
fn fastest(rows: &[Row]) -> impl Iterator<Item = Row> {
    [Direction::Write, Direction::Read]
        .into_iter()
        .filter_map(|direction| {
            let candidates = rows.iter().filter(|row| row.direction == direction);
            candidates
                .max_by(|a, b| a.gb_per_s.total_cmp(&b.gb_per_s))
                .copied()
        })
}

pub fn run(options: &Options) -> Result<()> {
    let target = Target::new(&options.bench)?;
    if let Some(len) = options.block {
        return blocks::run(target, len);
    }
    let real = target.verifier.context().is_some();
    let is_limited = getrlimit(Resource::As).current.is_some();
    // The cuda-pinned row stands for the link's limit, so a slow spell on a shared host would
    // flatter the other rows. It is therefore measured both first and last. Under `ulimit -v` it is
    // measured only last, once the pageable memory is freed, because the address space may not hold
    // both.
    let measures_pinned_twice = real && !is_limited;
    let steps = match (real, options.all) {
        (false, false) => 10,
        (false, true) => 17,
        (true, false) => 16,
        (true, true) => 25,
    } + 4 * usize::from(measures_pinned_twice);
    let len = target
        .size
        .min(if is_limited { LIMITED_HOST } else { HOST });
    let mut host = host_memory(len)?;
    let mut bench = Bench::new(&target, steps);

    let alloc_pinned = || target.gpu.alloc_host(len.min(PINNED) as usize);
    let mut pinned_rows = Vec::new();
    if measures_pinned_twice && let Ok(pinned) = alloc_pinned() {
        pinned_rows = bench.cuda_pinned(pinned, len)?;
    }
    target.unless_busy("window", bench.route("window", Route::Window, &mut host))?;
    target.gpu.trim();
    let window_stats = target.gpu.stats();
    ensure!(
        window_stats.engine_bytes == 0,
        "the window rows used the copy engine"
    );
    target.unless_busy("naive", bench.naive(&mut host))?;
    target.unless_busy("resident", bench.resident(&mut host))?;
    target.unless_busy("resident-1 and plain-1", bench.one_thread(&mut host))?;
    bench.route("auto", Route::Auto, &mut host)?;
    if real {
        bench.cuda("cuda-pageable", &mut host, len)?;
    }
    if options.all {
        bench.optional_rows(&mut host)?;
    }
    drop(host);
    if real {
        match alloc_pinned() {
            Ok(pinned) => pinned_rows.extend(bench.cuda_pinned(pinned, len)?),
            Err(error) if pinned_rows.is_empty() => {
                _ = target.skip_if::<()>("cuda-pinned", Err(error.into()), |_| true)?
            }
            Err(_) => {}
        }
        bench.rows.extend(fastest(&pinned_rows));
    }
    let rows = bench.finish();
    target.finish(
        window_stats,
        &rows,
        table::render(&table::BULK, &rows, real),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_direction_keeps_its_own_fastest_row() {
        use Direction::{Read, Write};
        let rows = [(Write, 42.5), (Read, 55.0), (Write, 54.0), (Read, 39.0)].map(
            |(direction, gb_per_s)| Row {
                name: "",
                direction,
                bytes: 1,
                gb_per_s,
                min: 0.0,
                max: 0.0,
            },
        );
        assert_eq!(
            Vec::from_iter(fastest(&rows).map(|row| row.gb_per_s)),
            [54.0, 55.0]
        );
        assert_eq!(fastest(&[]).count(), 0);
    }
}

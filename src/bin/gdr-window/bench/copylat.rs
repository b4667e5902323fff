//! `copylat`: the time of one copy by its size, for each route.

use std::time::Instant;

use anyhow::{Context, Result};
use gdr_window::{MIB, Route};
use serde::Serialize;

use super::{BenchOptions, Direction, Target, spread, table};
use crate::{
    errors::BadUsage,
    pattern::{Pattern, host_memory},
    report::{self, size},
};

const LARGEST: u64 = 128 * MIB;
const LARGEST_BY_WINDOW: u64 = 2 * MIB;
const ROUNDS: usize = 15;
/// A sample is the mean of a burst of copies, so that the clock's own cost does not count.
const BURST: u64 = 128;
const BURST_BYTES: u64 = 4 * MIB;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Window,
    WindowFlushed,
    Auto,
    AutoCold,
    CudaPageable,
}

impl Method {
    const ALL: [Self; 5] = [
        Self::Window,
        Self::WindowFlushed,
        Self::Auto,
        Self::AutoCold,
        Self::CudaPageable,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Window => "window",
            Self::WindowFlushed => "window-flushed",
            Self::Auto => "auto",
            Self::AutoCold => "auto-cold",
            Self::CudaPageable => "cuda-pageable",
        }
    }

    fn applies(self, target: &Target, direction: Direction, bytes: u64) -> bool {
        let resident = bytes <= LARGEST_BY_WINDOW.min(target.max_mappable());
        match self {
            Self::Window => resident,
            Self::WindowFlushed => resident && direction == Direction::Write,
            Self::Auto | Self::AutoCold => true,
            Self::CudaPageable => target.verifier.context().is_some(),
        }
    }

    #[inline]
    fn copy(
        self,
        target: &Target,
        direction: Direction,
        offset: u64,
        host: &mut [u8],
    ) -> Result<()> {
        let buffer = &target.buffer;
        let route = match self {
            Self::Auto | Self::AutoCold => Route::Auto,
            _ => Route::Window,
        };
        match (self, direction) {
            (Self::CudaPageable, Direction::Write) => {
                target.verifier.write(buffer, offset, host)?
            }
            (Self::CudaPageable, Direction::Read) => target.verifier.read(buffer, offset, host)?,
            (_, Direction::Write) => _ = buffer.write_via(route, offset, host)?,
            (_, Direction::Read) => _ = buffer.read_via(route, offset, host)?,
        }
        if self == Self::WindowFlushed {
            buffer.flush()?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    direction: Direction,
    bytes: u64,
    micros: f64,
}

struct Bench<'a> {
    target: &'a Target,
    /// How many cold offsets have been used.
    scattered: u64,
}

impl Bench<'_> {
    /// Where a warm-up copy and a burst go: one offset for each method, or for `auto-cold` a new
    /// offset for each copy.
    fn offsets(&mut self, method: Method, bytes: u64) -> Vec<u64> {
        let stride = bytes.next_multiple_of(4096);
        let count = (self.target.size - bytes) / stride + 1;
        let next_offset = |_| {
            // Steps of the golden ratio spread evenly, and keep away from recent offsets.
            self.scattered += 1;
            let fraction = match method {
                Method::AutoCold => (self.scattered as f64 * 0.618_033_988_749_895).fract(),
                Method::Window | Method::WindowFlushed => 0.0,
                Method::Auto | Method::CudaPageable => 0.5,
            };
            self.target.offset + (fraction * count as f64) as u64 * stride
        };
        (0..=(BURST_BYTES / bytes).clamp(1, BURST))
            .map(next_offset)
            .collect()
    }

    /// Times one burst in microseconds a copy, and checks its bytes by the verifier.
    fn sample(&mut self, method: Method, direction: Direction, host: &mut [u8]) -> Result<f64> {
        let target = self.target;
        let bytes = host.len() as u64;
        let offsets = self.offsets(method, bytes);
        let mut distinct = offsets.clone();
        distinct.dedup();
        let pattern = Pattern::fresh();
        pattern.fill(0, host);
        if direction == Direction::Read {
            for &offset in &distinct {
                target.verifier.write(&target.buffer, offset, host)?;
            }
            host.fill(0);
        }
        // Every method gets the same untimed copy, so that none pays for the state of the host's
        // caches.
        method.copy(target, direction, offsets[0], host)?;
        let offsets = &offsets[1..];
        let started = Instant::now();
        for &offset in offsets {
            method.copy(target, direction, offset, host)?;
        }
        let micros = started.elapsed().as_secs_f64() * 1e6 / offsets.len() as f64;
        match direction {
            Direction::Write => distinct
                .iter()
                .try_for_each(|&offset| target.check(offset..offset + bytes, pattern, 0)),
            Direction::Read => pattern.check(0, host),
        }?;
        Ok(micros)
    }
}

/// The table of one direction, with a column for each method that was measured.
fn render(title: &str, rows: &[Row], direction: Direction, sizes: &[u64]) -> String {
    let mut header = vec![title];
    let mut lines = Vec::from_iter(sizes.iter().map(|&bytes| vec![size(bytes)]));
    for name in Method::ALL.map(Method::name) {
        let column = || {
            rows.iter()
                .filter(|row| row.name == name && row.direction == direction)
        };
        if column().next().is_some() {
            header.push(name);
            for (line, &bytes) in lines.iter_mut().zip(sizes) {
                let row = column().find(|row| row.bytes == bytes);
                line.push(row.map_or(String::new(), |row| format!("{:.2}", row.micros)));
            }
        }
    }
    table(&header, lines)
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let sizes: Vec<_> = (1..)
        .map(|power| 1 << (3 * power))
        .take_while(|&bytes| bytes <= LARGEST.min(options.size))
        .collect();
    let largest = *sizes
        .last()
        .ok_or(BadUsage("--size must be at least 8 bytes".into()))?;
    let target = Target::new(options)?;
    if target.size < 4 * target.gpu.stats().budget {
        report::note("--size is not far larger than the window, so auto-cold will not stay cold");
    }
    let mut host = host_memory(largest)?;
    let mut bench = Bench {
        target: &target,
        scattered: 0,
    };
    let progress = report::progress((2 * sizes.len() * ROUNDS) as u64);
    let mut rows = Vec::new();
    let mut usable = Method::ALL.to_vec();
    for &bytes in &sizes {
        progress.set_message(size(bytes));
        for direction in [Direction::Write, Direction::Read] {
            let mut methods: Vec<_> = usable
                .iter()
                .copied()
                .filter(|method| method.applies(&target, direction, bytes))
                .map(|method| (method, Vec::new()))
                .collect();
            for _ in 0..ROUNDS {
                for (method, samples) in &mut methods {
                    let sample = bench.sample(*method, direction, &mut host[..bytes as usize]);
                    let sample = sample.with_context(|| {
                        format!("the {} row failed at {bytes} bytes", method.name())
                    });
                    match target.unless_busy(method.name(), sample)? {
                        Some(sample) => samples.push(sample),
                        None => usable.retain(|usable| usable != method),
                    }
                }
                methods.retain(|(method, _)| usable.contains(method));
                progress.inc(1);
            }
            rows.extend(methods.into_iter().map(|(method, samples)| Row {
                name: method.name(),
                direction,
                bytes,
                micros: spread(samples)[1],
            }));
        }
    }
    drop(progress);
    let stats = target.gpu.stats();
    let writes = render("write, µs", &rows, Direction::Write, &sizes);
    let reads = render("read, µs", &rows, Direction::Read, &sizes);
    target.finish(stats, &rows, format!("{writes}\n\n{reads}"))
}

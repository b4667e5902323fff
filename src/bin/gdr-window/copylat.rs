//! `copylat`: the time of one copy by its size, for each route.

use std::time::Instant;

use anyhow::{Context, Result};
use gdr_window::{MIB, Route};
use serde::Serialize;

use crate::{
    fixture::Fixture,
    options::{BadUsage, BenchOptions},
    pattern::{Pattern, host_memory},
    report::{self, Direction, size, spread},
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

    fn applies(self, fixture: &Fixture, direction: Direction, bytes: u64) -> bool {
        let resident = bytes <= LARGEST_BY_WINDOW.min(fixture.max_mappable());
        match self {
            Self::Window => resident,
            Self::WindowFlushed => resident && direction == Direction::Write,
            Self::Auto | Self::AutoCold => true,
            Self::CudaPageable => fixture.verifier.context().is_some(),
        }
    }

    #[inline]
    fn copy(
        self,
        fixture: &Fixture,
        direction: Direction,
        offset: u64,
        host: &mut [u8],
    ) -> Result<()> {
        let (buffer, route) = (
            &fixture.buffer,
            if matches!(self, Self::Auto | Self::AutoCold) {
                Route::Auto
            } else {
                Route::Window
            },
        );
        match (self, direction) {
            (Self::CudaPageable, Direction::Write) => {
                fixture.verifier.write(buffer, offset, host)?
            }
            (Self::CudaPageable, Direction::Read) => fixture.verifier.read(buffer, offset, host)?,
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
    fixture: &'a Fixture,
    pattern: Pattern,
    /// How many cold places have been used.
    scattered: u64,
}

impl Bench<'_> {
    /// Where a warm-up copy and a burst go: one place for each method, or for `auto-cold` a new
    /// place for each copy.
    fn places(&mut self, method: Method, bytes: u64) -> Vec<u64> {
        let stride = bytes.next_multiple_of(4096);
        let count = (self.fixture.size - bytes) / stride + 1;
        let place = |_| {
            // Steps of the golden ratio spread evenly, and keep away from recent places.
            self.scattered += 1;
            let fraction = match method {
                Method::AutoCold => (self.scattered as f64 * 0.618_033_988_749_895).fract(),
                Method::Window | Method::WindowFlushed => 0.0,
                Method::Auto | Method::CudaPageable => 0.5,
            };
            self.fixture.offset + (fraction * count as f64) as u64 * stride
        };
        (0..=(BURST_BYTES / bytes).clamp(1, BURST))
            .map(place)
            .collect()
    }

    /// Times one burst in microseconds a copy, and checks its bytes by the verifier.
    fn sample(&mut self, method: Method, direction: Direction, host: &mut [u8]) -> Result<f64> {
        let (fixture, bytes) = (self.fixture, host.len() as u64);
        let places = self.places(method, bytes);
        let mut distinct = places.clone();
        distinct.dedup();
        self.pattern.0 += 1;
        self.pattern.fill(0, host);
        if direction == Direction::Read {
            distinct
                .iter()
                .try_for_each(|&offset| fixture.verifier.write(&fixture.buffer, offset, host))?;
            host.fill(0);
        }
        // Every method gets the same untimed copy, so that none pays for the state of the host's caches.
        method.copy(fixture, direction, places[0], host)?;
        let places = &places[1..];
        let started = Instant::now();
        places
            .iter()
            .try_for_each(|&offset| method.copy(fixture, direction, offset, host))?;
        let micros = started.elapsed().as_secs_f64() * 1e6 / places.len() as f64;
        match direction {
            Direction::Write => distinct
                .iter()
                .try_for_each(|&offset| fixture.check(offset, bytes, self.pattern, 0)),
            Direction::Read => self.pattern.check(0, host),
        }?;
        Ok(micros)
    }
}

fn render(rows: &[Row], sizes: &[u64]) -> String {
    let tables = [
        (Direction::Write, "write, µs"),
        (Direction::Read, "read, µs"),
    ]
    .map(|(direction, title)| {
        let rows: Vec<_> = rows
            .iter()
            .filter(|row| row.direction == direction)
            .collect();
        let names: Vec<_> = Method::ALL
            .map(Method::name)
            .into_iter()
            .filter(|&name| rows.iter().any(|row| row.name == name))
            .collect();
        let lines = sizes.iter().map(|&bytes| {
            let micros = |&name| {
                rows.iter()
                    .find(|row| row.name == name && row.bytes == bytes)
                    .map(|row| format!("{:.2}", row.micros))
            };
            [size(bytes)]
                .into_iter()
                .chain(names.iter().map(|name| micros(name).unwrap_or_default()))
                .collect()
        });
        report::table(&[&[title], &names[..]].concat(), lines)
    });
    tables.join("\n\n")
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let sizes: Vec<_> = (1..)
        .map(|power| 1 << (3 * power))
        .take_while(|&bytes| bytes <= LARGEST.min(options.size))
        .collect();
    let largest = *sizes
        .last()
        .ok_or(BadUsage("--size must be at least 8 bytes".into()))?;
    let fixture = Fixture::new(options)?;
    if fixture.size < 4 * fixture.gpu.stats().budget {
        report::note("--size is not far larger than the window, so auto-cold will not stay cold");
    }
    let mut host = host_memory(largest)?;
    let mut bench = Bench {
        fixture: &fixture,
        pattern: Pattern(0),
        scattered: 0,
    };
    let (progress, mut rows) = (
        report::progress((2 * sizes.len() * ROUNDS) as u64)?,
        Vec::new(),
    );
    let mut usable = Method::ALL.to_vec();
    for &bytes in &sizes {
        progress.set_message(size(bytes));
        for direction in [Direction::Write, Direction::Read] {
            let mut methods: Vec<_> = usable
                .iter()
                .copied()
                .filter(|method| method.applies(&fixture, direction, bytes))
                .map(|method| (method, Vec::new()))
                .collect();
            for _ in 0..ROUNDS {
                for (method, samples) in &mut methods {
                    let sample = bench.sample(*method, direction, &mut host[..bytes as usize]);
                    let sample = sample.with_context(|| {
                        format!("the {} row failed at {bytes} bytes", method.name())
                    });
                    match fixture.unless_busy(method.name(), sample)? {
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
    let stats = fixture.gpu.stats();
    fixture.finish(stats, &rows, &render(&rows, &sizes))
}

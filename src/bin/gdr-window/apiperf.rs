//! `apiperf`: what it costs to move a slot, by its size.

use std::time::Instant;

use anyhow::Result;
use gdr_window::{Stats, instruments::BareSlot};
use serde::Serialize;

use crate::{
    fixture::Fixture,
    options::BenchOptions,
    pattern::{Pattern, host_memory},
    report::{self, size, spread},
};

const ROUNDS: usize = 15;
const STEPS: [&str; 4] = ["map", "first-write", "second-write", "unmap"];

#[derive(Serialize)]
struct Row {
    name: &'static str,
    bytes: u64,
    micros: f64,
}

/// The microseconds of each of the `STEPS` in one slot's life.
fn lifetime(fixture: &Fixture, bytes: &[u8]) -> Result<[f64; 4]> {
    let mut clock = Instant::now();
    let mut lap = || {
        std::mem::replace(&mut clock, Instant::now())
            .elapsed()
            .as_secs_f64()
            * 1e6
    };
    let slot = BareSlot::new(&fixture.buffer, fixture.offset, bytes.len() as u64)?;
    let map = lap();
    slot.write(bytes)?;
    let first = lap();
    slot.write(bytes)?;
    let second = lap();
    drop(slot);
    Ok([map, first, second, lap()])
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let fixture = Fixture::new(options)?;
    let (page, most) = (
        fixture.gpu.page_size(),
        fixture.max_mappable().min(256 << 20),
    );
    let sizes: Vec<_> = (0..)
        .map(|power| page.min(most) << (2 * power))
        .take_while(|&bytes| bytes <= most)
        .collect();
    let mut host = host_memory(most)?;
    let (progress, mut rows) = (report::progress(sizes.len() as u64)?, Vec::new());
    for &bytes in progress.wrap_iter(sizes.iter()) {
        let host = &mut host[..bytes as usize];
        Pattern(bytes).fill(0, host);
        let rounds = (0..ROUNDS)
            .map(|_| lifetime(&fixture, host))
            .collect::<Result<Vec<_>>>();
        let Some(rounds) = fixture.unless_busy(&format!("{} slots", size(bytes)), rounds)? else {
            continue;
        };
        fixture.check(fixture.offset, bytes, Pattern(bytes), 0)?;
        let median = |step: usize| spread(rounds.iter().map(|round| round[step]).collect())[1];
        rows.extend(STEPS.iter().enumerate().map(|(step, name)| Row {
            name,
            bytes,
            micros: median(step),
        }));
    }
    drop(progress);

    let lines = rows.chunks(STEPS.len()).map(|steps| {
        [size(steps[0].bytes)]
            .into_iter()
            .chain(steps.iter().map(|step| format!("{:.1}", step.micros)))
            .collect()
    });
    let text = report::table(&[&["slot, µs"], &STEPS[..]].concat(), lines);
    // These slots were mapped past the window, so its counters have not seen them.
    let (mut stats, lead): (Stats, _) = (
        fixture.gpu.stats(),
        (fixture.buffer.device_ptr() + fixture.offset) % page,
    );
    stats.peak_mapped = rows
        .last()
        .map_or(0, |largest| (lead + largest.bytes).next_multiple_of(page));
    stats.maps = (rows.len() / STEPS.len() * ROUNDS) as u64;
    stats.unmaps = stats.maps;
    fixture.finish(stats, &rows, &text)
}

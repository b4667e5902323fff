//! `apiperf`: what it costs to move a slot, by its size.

use std::{mem, time::Instant};

use anyhow::Result;
use gdr_window::{MIB, instruments::BareSlot};
use serde::Serialize;

use super::{BenchOptions, Target, spread, table};
use crate::{
    pattern::{Pattern, host_memory},
    report::{progress, size},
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
fn lifetime(target: &Target, bytes: &[u8]) -> Result<[f64; 4]> {
    let mut clock = Instant::now();
    let mut lap = || {
        mem::replace(&mut clock, Instant::now())
            .elapsed()
            .as_secs_f64()
            * 1e6
    };
    let slot = BareSlot::new(&target.buffer, target.offset, bytes.len() as u64)?;
    let map = lap();
    slot.write(bytes)?;
    let first = lap();
    slot.write(bytes)?;
    let second = lap();
    drop(slot);
    Ok([map, first, second, lap()])
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let target = Target::new(options)?;
    let page = target.gpu.page_size();
    let most = target.max_mappable().min(256 * MIB);
    let sizes: Vec<_> = (0..)
        .map(|power| page.min(most) << (2 * power))
        .take_while(|&bytes| bytes <= most)
        .collect();
    let mut host = host_memory(most)?;
    let mut rows = Vec::new();
    let mut lines = Vec::new();
    for &bytes in progress(sizes.len() as u64).wrap_iter(sizes.iter()) {
        let host = &mut host[..bytes as usize];
        let pattern = Pattern::fresh();
        pattern.fill(0, host);
        let rounds: Result<Vec<_>> = (0..ROUNDS).map(|_| lifetime(&target, host)).collect();
        let Some(rounds) = target.unless_busy(&format!("{} slots", size(bytes)), rounds)? else {
            continue;
        };
        target.check(target.offset..target.offset + bytes, pattern, 0)?;
        let mut line = vec![size(bytes)];
        for (step, name) in STEPS.into_iter().enumerate() {
            let [_, micros, _] = spread(rounds.iter().map(|round| round[step]).collect());
            rows.push(Row {
                name,
                bytes,
                micros,
            });
            line.push(format!("{micros:.1}"));
        }
        lines.push(line);
    }

    // These slots were mapped past the window, so its counters have not seen them.
    let mut stats = target.gpu.stats();
    stats.peak_mapped = rows.last().map_or(0, |largest| {
        (target.offset_in_page() + largest.bytes).next_multiple_of(page)
    });
    stats.maps = (lines.len() * ROUNDS) as u64;
    stats.unmaps = stats.maps;
    target.finish(
        stats,
        &rows,
        table(&[&["slot, µs"], &STEPS[..]].concat(), lines),
    )
}

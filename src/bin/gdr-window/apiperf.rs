//! `apiperf`: what it costs to move a slot, by its size.

use std::time::Instant;

use anyhow::Result;
use gdr_window::{Stats, instruments::BareSlot};
use serde::Serialize;

use crate::{
    options::BenchOptions,
    pattern::{Pattern, host_memory},
    report::{self, size, spread},
    rig::Rig,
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
fn lifetime(rig: &Rig, bytes: &[u8]) -> Result<[f64; 4]> {
    let mut clock = Instant::now();
    let mut lap = || std::mem::replace(&mut clock, Instant::now()).elapsed().as_secs_f64() * 1e6;
    let slot = BareSlot::new(&rig.buffer, rig.offset, bytes.len() as u64)?;
    let map = lap();
    slot.write(bytes);
    let first = lap();
    slot.write(bytes);
    let second = lap();
    drop(slot);
    Ok([map, first, second, lap()])
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let rig = Rig::new(options)?;
    let (page, most) = (rig.gpu.page_size(), rig.windowful().min(256 << 20));
    let sizes: Vec<_> =
        (0..).map(|power| page.min(most) << (2 * power)).take_while(|&bytes| bytes <= most).collect();
    let mut host = host_memory(most)?;
    let (progress, mut rows) = (report::progress(sizes.len() as u64)?, Vec::new());
    for &bytes in progress.wrap_iter(sizes.iter()) {
        let host = &mut host[..bytes as usize];
        Pattern(bytes).fill(0, host);
        let rounds = (0..ROUNDS).map(|_| lifetime(&rig, host)).collect::<Result<Vec<_>>>()?;
        rig.check(rig.offset, bytes, Pattern(bytes), 0)?;
        let median = |step: usize| spread(rounds.iter().map(|round| round[step]).collect())[1];
        rows.extend(STEPS.iter().enumerate().map(|(step, name)| Row { name, bytes, micros: median(step) }));
    }
    drop(progress);

    let lines = rows.chunks(STEPS.len()).map(|steps| {
        [size(steps[0].bytes)]
            .into_iter()
            .chain(steps.iter().map(|step| format!("{:.1}", step.micros)))
            .collect()
    });
    let text = report::table(&[&["slot, µs"], &STEPS[..]].concat(), lines);
    // These slots were made past the window, so its counters have not seen them.
    let (mut stats, lead): (Stats, _) = (rig.gpu.stats(), (rig.buffer.device_ptr() + rig.offset) % page);
    stats.peak_mapped = sizes.last().map_or(0, |largest| (lead + largest).next_multiple_of(page));
    stats.maps = (sizes.len() * ROUNDS) as u64;
    stats.unmaps = stats.maps;
    rig.finish(stats, &rows, &text)
}

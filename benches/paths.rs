//! The time of a hit, of a miss and of each copy routine.
//!
//! `cargo bench --bench paths` uses the simulator, where only our own overhead means anything.
//! `GDR_WINDOW_DEVICE=0` uses that GPU.

mod common;

use std::hint::black_box;

use common::{Result, seconds, spread};
use gdr_window::{
    GIB, MIB, Route,
    instruments::{BareSlot, routines},
};

const ROUNDS: usize = 21;
/// A round repeats its call for at least this many seconds.
const ROUND_SECONDS: f64 = 0.05;

/// Prints the median time of a call, and the range over all rounds.
fn time<T>(name: &str, mut call: impl FnMut() -> gdr_window::Result<T>) -> Result {
    let mut round = |calls: u32| {
        seconds(|| {
            for _ in 0..calls {
                black_box(call()?);
            }
            Ok(())
        })
    };
    let mut calls = 1;
    while round(calls)? < ROUND_SECONDS {
        calls *= 2;
    }
    let mut nanos = Vec::new();
    for _ in 0..ROUNDS {
        nanos.push(round(calls)? * 1e9 / f64::from(calls));
    }
    let [least, median, most] = spread(nanos.into_iter());
    println!("  {name:<28} {median:10.1} ns ({least:.1} to {most:.1})");
    Ok(())
}

fn main() -> Result {
    let gpu = common::builder()
        .budget(16 * MIB)
        .route(Route::Window)
        .open()?;
    let buffer = gpu.alloc(GIB)?;
    println!("{}: medians (and ranges) of {ROUNDS} rounds", gpu.name());

    let lease = buffer.lease(0..4096)?;
    let mut word = [0; 8];
    let scattered: Vec<_> = (0..64).map(|index| (index * 64, &[0_u8; 8][..])).collect();
    time("hit, write", || buffer.write_at(0, &word))?;
    time("hit, auto write", || {
        buffer.write_via(Route::Auto, 0, &word)
    })?;
    time("hit, read", || buffer.read_at(0, &mut word))?;
    time("hit, batch of 64", || buffer.write_batch(&scattered))?;
    time("hit, lease store", || lease.store_u64(0, 1))?;
    time("hit, lease publish", || lease.publish_u64(0, 1))?;
    time("hit, take a lease", || buffer.lease(0..64))?;
    drop(lease);

    // These pages add up to four times the budget, so each is evicted before its next turn.
    let mut offset = 0;
    for route in [Route::Window, Route::Auto] {
        time(&format!("miss, {route}"), || {
            offset = (offset + MIB) % GIB;
            buffer.write_via(route, offset, &word)
        })?;
    }

    gpu.trim();
    let mut host = vec![1; MIB as usize];
    for routine in routines() {
        let slot = BareSlot::new(&buffer, 0, MIB)?.with_routine(routine);
        time(&format!("write 1 MiB, {routine}"), || slot.write(&host))?;
        time(&format!("read 1 MiB, {routine}"), || slot.read(&mut host))?;
    }
    Ok(())
}

//! Checks of scattered and strided copies.

use anyhow::{Context, Result, ensure};
use gdr_window::{KIB, MIB, Route};

use super::harness::{Harness, ROUTES};
use crate::{model::Model, report::size, rng::Rng, scattered};

const LEN: u64 = 6 * MIB;
/// The range of each copy. The window route is slow at narrow runs, so it gets only the shortest.
const LENGTHS: [u64; 6] = [100, 5 * KIB, 64 * KIB, MIB, MIB, 5 * MIB];
const WINDOW_LENGTHS: usize = 3;
const ROUNDS: usize = 2;

type Copy = fn(&mut Model, &mut Rng, u64, u64) -> Result<()>;

/// Makes random copies by every route, and returns how many bytes the kernel moved.
fn by_every_route(harness: &Harness, copy: Copy) -> Result<u64> {
    // A driver that cannot compile the kernel leaves its work to the engine.
    _ = harness.gpu.load_kernel();
    for route in ROUTES {
        let before = harness.gpu.stats().kernel_bytes;
        let buffer = harness.routed(route)?.alloc(LEN)?;
        let mut model = harness.model(&buffer)?;
        let lengths = match route {
            Route::Window => &LENGTHS[..WINDOW_LENGTHS],
            _ => &LENGTHS,
        };
        for (seed, &len) in lengths.repeat(ROUNDS).iter().enumerate() {
            let mut rng = Rng::new(seed);
            let at = rng.below(LEN - len) & !rng.pick(&[0, 255]);
            copy(&mut model, &mut rng, at, len)
                .and_then(|()| model.verify_around(at, len))
                .with_context(|| format!("seed {seed} by {route}"))?;
        }
        model.verify()?;
        ensure!(
            route == Route::Auto || harness.gpu.stats().kernel_bytes == before,
            "{route} launched a kernel"
        );
    }
    Ok(harness.gpu.stats().kernel_bytes)
}

pub fn tables(harness: &Harness) -> Result<String> {
    let by_kernel = size(by_every_route(harness, scattered::rows)?);
    Ok(format!(
        "random tables by every route; the kernel moved {by_kernel}"
    ))
}

pub fn strides(harness: &Harness) -> Result<String> {
    let by_kernel = size(by_every_route(harness, scattered::strided)?);
    Ok(format!(
        "random layouts by every route; the kernel moved {by_kernel}"
    ))
}

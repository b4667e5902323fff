//! How much work the long tests do. By default they run a fixed sample, so that every run is the
//! same. `GDR_TEST_EXHAUSTIVE=1` restores their full counts and sizes.

use std::env;

use super::doubles::BRANCHES;

/// Returns `full` in an exhaustive run, and `quick` otherwise.
pub fn scaled<T>(quick: T, full: T) -> T {
    match env::var("GDR_TEST_EXHAUSTIVE").as_deref() {
        Err(_) | Ok("" | "0") => quick,
        Ok(_) => full,
    }
}

/// Returns all of `items` in an exhaustive run. Otherwise it takes one in every `stride`, and
/// `seed` chooses which. A prime stride does not fall in step with a loop in the code under test.
pub fn sample<T>(
    items: impl IntoIterator<Item = T>,
    stride: usize,
    seed: u32,
) -> impl Iterator<Item = T> {
    let stride = scaled(stride, 1);
    items
        .into_iter()
        .skip(seed as usize % stride)
        .step_by(stride)
}

/// The branches of the kernel driver for a costly test: by default only the oldest and the newest.
pub fn some_branches() -> impl Iterator<Item = u32> {
    sample(BRANCHES, BRANCHES.len() - 1, 0)
}

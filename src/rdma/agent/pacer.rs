//! NIXL has no call that waits, so its programs ask in a loop. Where cores are few, such a loop
//! would keep the endpoint's threads from running for milliseconds at a time.

use std::{
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use crate::process::lock;

/// A server that asks once in each of its steps takes longer than this, and is not held up.
const TIGHT_LOOP: Duration = Duration::from_micros(50);

/// Knows when one question was last asked in vain.
#[derive(Default)]
pub(super) struct Pacer(Mutex<Option<Instant>>);

impl Pacer {
    /// Takes note that the answer was "not yet". In a tight loop, it lets other threads run.
    pub fn found_nothing(&self) {
        let last = *lock(&self.0);
        if last.is_some_and(|at| at.elapsed() < TIGHT_LOOP) {
            thread::yield_now();
        }
        *lock(&self.0) = Some(Instant::now());
    }
}

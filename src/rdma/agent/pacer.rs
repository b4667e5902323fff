//! NIXL has no call that waits, so its programs ask in a loop. Such a loop would take a core from
//! the threads that move the bytes, and where cores are few, hold them up for milliseconds.

use std::{
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use crate::process::lock;

/// A server that asks once in each of its steps takes longer than this, and is not held up.
const TIGHT_LOOP: Duration = Duration::from_micros(50);
/// Once a loop has gone on for this long, a nap adds little to its wait.
const LONG_LOOP: Duration = Duration::from_millis(1);
/// The kernel adds about 50 µs to this.
const NAP: Duration = Duration::from_micros(20);

/// Knows when one question was first and last asked in vain, in the present loop.
#[derive(Default)]
pub(super) struct Pacer(Mutex<Option<(Instant, Instant)>>);

impl Pacer {
    /// Takes note that the answer was "not yet". In a tight loop, it lets other threads run.
    pub fn found_nothing(&self) {
        let times = lock(&self.0).filter(|(_, last)| last.elapsed() < TIGHT_LOOP);
        match times {
            Some((first, _)) if first.elapsed() > LONG_LOOP => thread::sleep(NAP),
            Some(_) => thread::yield_now(),
            None => {}
        }
        let now = Instant::now();
        *lock(&self.0) = Some((times.map_or(now, |(first, _)| first), now));
    }

    /// Ends the present loop, since it has got its answer.
    pub fn found_something(&self) {
        *lock(&self.0) = None;
    }
}

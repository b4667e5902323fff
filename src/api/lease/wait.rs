//! Polling a word of GPU memory until a kernel has set it.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

use crate::{
    error::{Error, Result},
    state::ContextWatch,
};

/// How long a wait polls without a pause. Even the shortest sleep takes 50 µs, so this covers a
/// step of 50 ms and its launch.
const SPIN: Duration = Duration::from_millis(60);
/// The longest pause between two polls. A crash is seen at most two pauses after CUDA knows of it.
const MAX_PAUSE: Duration = Duration::from_millis(10);
/// How often a wait asks whether the context has failed. A shorter wait asks only if its time runs
/// out.
const CONTEXT_PERIOD: Duration = Duration::from_millis(2);

/// What [`Lease::wait_since`](crate::Lease::wait_since) waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// A 32-bit flag equals this.
    U32(u32),
    /// A 64-bit flag equals this.
    U64(u64),
    /// A 32-bit counter, which may wrap around, has reached this.
    AtLeastU32(u32),
    /// A 64-bit counter, which may wrap around, has reached this.
    AtLeastU64(u64),
}

impl Awaited {
    /// Returns the word's size in bytes, and the awaited value.
    fn width_and_value(self) -> (u64, u64) {
        match self {
            Self::U32(value) | Self::AtLeastU32(value) => (4, value.into()),
            Self::U64(value) | Self::AtLeastU64(value) => (8, value),
        }
    }

    fn is_met_by(self, found: u64) -> bool {
        match self {
            Self::U32(value) => found == u64::from(value),
            Self::U64(value) => found == value,
            Self::AtLeastU32(value) => (found as u32).wrapping_sub(value).cast_signed() >= 0,
            Self::AtLeastU64(value) => found.wrapping_sub(value).cast_signed() >= 0,
        }
    }
}

/// Returns how long to sleep before the next poll.
fn pause_after(waited: Duration) -> Duration {
    if waited < SPIN {
        Duration::ZERO
    } else {
        (waited / 100).min(MAX_PAUSE)
    }
}

/// Calls `load` with the word's size until it gives what is awaited. `offset` is for the error.
pub(super) fn poll(
    load: impl Fn(u64) -> Result<u64>,
    context: &ContextWatch,
    offset: u64,
    awaited: Awaited,
    started: Instant,
    timeout: Duration,
) -> Result<u64> {
    let (width, expected) = awaited.width_and_value();
    let mut refresh_at = CONTEXT_PERIOD;
    loop {
        // The load comes last, so that a flag which was set before the deadline or the crash
        // counts.
        let waited = started.elapsed();
        let health = context.check();
        let found = load(width)?;
        if awaited.is_met_by(found) {
            return Ok(found);
        }
        health?;
        if waited >= refresh_at.min(timeout) {
            context.refresh();
            refresh_at = waited + CONTEXT_PERIOD;
        }
        if waited >= timeout {
            return Err(Error::TimedOut {
                offset,
                expected,
                found,
                waited,
            });
        }
        match pause_after(waited) {
            Duration::ZERO => hint::spin_loop(),
            pause => thread::sleep(pause.min(timeout - waited)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_does_not_sleep_for_50_ms_and_then_sleeps_for_a_hundredth_up_to_10_ms() {
        let pauses =
            [8, 50, 100, 700, 600_000].map(|millis| pause_after(Duration::from_millis(millis)));
        assert_eq!(pauses, [0, 0, 1, 7, 10].map(Duration::from_millis));
    }
}

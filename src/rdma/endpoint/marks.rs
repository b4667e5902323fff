//! Following the program's streams. A kernel cannot wake us, so their marks are polled.

use std::time::{Duration, Instant};

use crate::{StreamMark, rdma::error::Result};

/// The shortest and the longest pause between two looks.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

pub(super) fn are_reached(marks: &[StreamMark]) -> Result<bool> {
    for mark in marks {
        if !mark.is_reached()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The requests that are waiting for marks, oldest first, and when to look at those again.
#[derive(Default)]
pub(super) struct Held {
    ids: Vec<u64>,
    /// When the present wait began, and when the next look is due.
    times: Option<(Instant, Instant)>,
}

impl Held {
    pub fn push(&mut self, id: u64) {
        self.ids.push(id);
        self.times
            .get_or_insert_with(|| (Instant::now(), Instant::now()));
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.times.map(|(_, due)| due)
    }

    /// If a look is due, removes and returns the requests for which `is_free` holds.
    pub fn take_free(&mut self, mut is_free: impl FnMut(u64) -> bool) -> Vec<u64> {
        let Some((since, due)) = self.times else {
            return Vec::new();
        };
        let started = Instant::now();
        if started < due {
            return Vec::new();
        }
        let free = Vec::from_iter(self.ids.extract_if(.., |&mut id| is_free(id)));
        let now = Instant::now();
        let since = if free.is_empty() { since } else { now };
        // However many there are, looking takes at most a fifth of the time.
        let pause = ((now - since) / 16)
            .clamp(PAUSES[0], PAUSES[1])
            .max(4 * (now - started));
        self.times = (!self.ids.is_empty()).then_some((since, now + pause));
        free
    }
}

//! Device memory that no buffer holds any more, but that queued kernels may still use.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use super::workers::STACK;
use crate::{
    device::{Memory, QueuedWork},
    process::{lock, report},
};

/// How long a drop polls. An idle GPU answers well within this, so its memory is back at once.
const SPIN: Duration = Duration::from_micros(200);
/// The pause between the later polls.
const PAUSE: Duration = Duration::from_millis(5);

pub(super) struct PendingFree {
    pub(super) work: Arc<dyn QueuedWork>,
    pub(super) _memory: Arc<Memory>,
    /// The bytes that count as allocated by us.
    pub(super) allocated: u64,
}

#[derive(Default)]
struct State {
    /// The oldest is first, and its work ends first.
    queue: VecDeque<PendingFree>,
    allocated: u64,
    has_thread: bool,
}

/// A thread runs for as long as there is such memory, even after the GPU has closed.
#[derive(Clone, Default)]
pub(crate) struct PendingFrees(Arc<Mutex<State>>);

impl PendingFrees {
    /// Keeps the memory until its work has ended.
    pub(super) fn add(&self, free: PendingFree) {
        let started = Instant::now();
        while started.elapsed() < SPIN {
            if free.work.has_ended(false) {
                return;
            }
        }
        let (mut state, frees) = (lock(&self.0), self.clone());
        state.allocated += free.allocated;
        state.queue.push_back(free);
        if !state.has_thread {
            match thread::Builder::new().name("gdr-free".into()).stack_size(4 * STACK).spawn(|| frees.run()) {
                Ok(_) => state.has_thread = true,
                Err(error) => {
                    report(move || tracing::warn!(%error, "fallback: memory stays until a later call"))
                }
            }
        }
    }

    pub(super) fn allocated(&self) -> u64 {
        lock(&self.0).allocated
    }

    /// Frees the memory whose work has ended. That happens under the lock, so no such memory is left on return.
    pub(crate) fn release_finished(&self) {
        let mut state = lock(&self.0);
        while state.queue.front().is_some_and(|free| free.work.has_ended(false)) {
            state.allocated -= state.queue.pop_front().map_or(0, |free| free.allocated);
        }
    }

    fn run(self) {
        loop {
            let mut state = lock(&self.0);
            let Some(work) = state.queue.front().map(|free| free.work.clone()) else {
                state.has_thread = false;
                return;
            };
            drop(state);
            while !work.has_ended(true) {
                thread::sleep(PAUSE);
            }
            self.release_finished();
        }
    }
}

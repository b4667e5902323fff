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

#[derive(Default)]
struct State {
    /// The oldest is first, and its work ends first.
    queue: VecDeque<(Box<dyn QueuedWork>, Arc<Memory>)>,
    has_thread: bool,
}

/// A thread runs for as long as there is such memory, even after the GPU has closed.
#[derive(Clone, Default)]
pub(super) struct PendingFrees(Arc<Mutex<State>>);

impl PendingFrees {
    /// Keeps `memory` until `work` has ended.
    pub(super) fn keep_until(&self, work: Box<dyn QueuedWork>, memory: Arc<Memory>) {
        let started = Instant::now();
        while started.elapsed() < SPIN {
            if work.has_ended(false) {
                return;
            }
        }
        let (mut state, frees) = (lock(&self.0), self.clone());
        state.queue.push_back((work, memory));
        if !state.has_thread {
            match thread::Builder::new().name("gdr-free".into()).stack_size(4 * STACK).spawn(|| frees.run()) {
                Ok(_) => state.has_thread = true,
                Err(error) => {
                    report(move || tracing::warn!(%error, "fallback: memory stays until a later drop"))
                }
            }
        }
    }

    fn run(self) {
        loop {
            let mut state = lock(&self.0);
            let Some((work, _memory)) = state.queue.pop_front() else {
                state.has_thread = false;
                return;
            };
            drop(state);
            while !work.has_ended(true) {
                thread::sleep(PAUSE);
            }
        }
    }
}

//! Device memory that no buffer holds any more, but that queued kernels may still use.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use crate::{
    copy::STACK,
    device::{Device, Memory, QueuedWork, cuda::LONGEST_CAPTURE},
    process::{lock, report, spawn_thread},
};

/// How long a drop polls. An idle GPU answers well within this, so its memory is back at once.
const SPIN: Duration = Duration::from_micros(200);
/// The pause between the later polls.
const PAUSE: Duration = Duration::from_millis(5);

struct PendingFree {
    work: Arc<dyn QueuedWork>,
    _memory: Arc<Memory>,
    /// The bytes that count as allocated by us.
    allocated: u64,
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
    /// Keeps the memory until the work that is queued now has ended. Returns that work, unless it
    /// has ended already. `allocated` is how much of the memory counts as allocated by us.
    pub fn keep(
        &self,
        device: &Arc<dyn Device>,
        memory: &Arc<Memory>,
        allocated: u64,
    ) -> Option<Arc<dyn QueuedWork>> {
        self.release_finished();
        let newest = lock(&self.0).queue.back().map(|free| free.work.clone());
        let is_busy = newest.is_some();
        let work = newest
            .filter(|work| !work.is_marked())
            .or_else(|| device.clone().queued_work())?;
        let mut polling_since = None;
        while !work.has_ended(false) {
            if is_busy
                || !work.is_marked()
                || polling_since.get_or_insert_with(Instant::now).elapsed() > SPIN
            {
                self.add(PendingFree {
                    work: work.clone(),
                    _memory: memory.clone(),
                    allocated,
                });
                return Some(work);
            }
        }
        None
    }

    fn add(&self, free: PendingFree) {
        let mut state = lock(&self.0);
        let frees = self.clone();
        state.allocated += free.allocated;
        state.queue.push_back(free);
        if !state.has_thread {
            match spawn_thread("gdr-free", 4 * STACK, || frees.run()) {
                Ok(_) => state.has_thread = true,
                Err(error) => report(
                    move || tracing::warn!(%error, "fallback: memory stays until a later call"),
                ),
            }
        }
    }

    pub(super) fn allocated(&self) -> u64 {
        lock(&self.0).allocated
    }

    /// Frees the memory whose work has ended. That happens under the lock, so no such memory is
    /// left on return.
    pub fn release_finished(&self) {
        let mut state = lock(&self.0);
        while state
            .queue
            .front()
            .is_some_and(|free| free.work.has_ended(false))
        {
            state.allocated -= state.queue.pop_front().map_or(0, |free| free.allocated);
        }
    }

    /// Makes an `attempt` that has just failed for lack of room again as memory is freed, until it
    /// no longer `lacks_room`. It gives up after `timeout`, which starts later if the frees are
    /// waiting for a capture.
    pub fn retry<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> T,
        lacks_room: impl Fn(&T) -> bool,
    ) -> T {
        let started = Instant::now();
        let mut bound = timeout;
        let mut tried_with = usize::MAX;
        loop {
            self.release_finished();
            let state = lock(&self.0);
            let pending = state.queue.len();
            if !timeout.is_zero()
                && state
                    .queue
                    .back()
                    .is_some_and(|free| !free.work.is_marked())
            {
                bound = timeout.saturating_add(LONGEST_CAPTURE);
            }
            drop(state);
            let is_last = pending == 0 || started.elapsed() >= bound;
            if is_last || pending != tried_with {
                let outcome = attempt();
                if is_last || !lacks_room(&outcome) {
                    return outcome;
                }
                tried_with = pending;
            }
            thread::sleep(PAUSE);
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

//! The copies on callers' streams that a buffer's other accesses must wait for.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use crate::{device::Event, error::Result, intervals::IntervalIndex, process::lock};

/// How many unfinished copies one call asks CUDA about. Asking about all of them in every call
/// would make a long queue of copies quadratic.
pub(super) const QUERIES_PER_CALL: usize = 8;

/// Removes and returns finished items. It stops after `queries` unfinished ones, which go to the
/// back so that the next call looks at others.
pub(super) fn take_finished<T>(
    queue: &mut VecDeque<T>,
    mut queries: usize,
    is_done: impl Fn(&T) -> bool,
) -> Vec<T> {
    let mut finished = Vec::new();
    let mut unseen = queue.len();
    while unseen > 0
        && queries > 0
        && let Some(item) = queue.pop_front()
    {
        unseen -= 1;
        if is_done(&item) {
            finished.push(item);
        } else {
            queue.push_back(item);
            queries -= 1;
        }
    }
    finished
}

#[derive(Default)]
struct State {
    swaps: HashMap<u64, (Range<u64>, Arc<Event>)>,
    by_range: IntervalIndex<u64>,
    /// IDs in the order in which they are to be asked about. Some may have been removed already.
    to_query: VecDeque<u64>,
    last_id: u64,
}

#[derive(Default)]
pub(crate) struct PendingSwaps {
    state: Mutex<State>,
    /// Whether `state` holds any, so that a copy need not take its lock to find none.
    any: AtomicBool,
}

impl PendingSwaps {
    #[inline]
    fn is_empty(&self) -> bool {
        !self.any.load(Acquire)
    }

    /// Remembers a swap until `done`, and returns its ID.
    pub fn add(&self, span: Range<u64>, done: Arc<Event>) -> u64 {
        self.forget([]);
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        state.by_range.insert(&span, id);
        state.swaps.insert(id, (span, done));
        state.to_query.push_back(id);
        self.any.store(true, Release);
        id
    }

    /// Forgets these swaps, which have ended, and some others that turn out to have ended too.
    pub fn forget(&self, ended: impl IntoIterator<Item = u64>) {
        let State {
            swaps,
            by_range,
            to_query,
            ..
        } = &mut *lock(&self.state);
        let is_done = |id: &u64| {
            swaps
                .get(id)
                .is_none_or(|(_, done)| done.is_done().unwrap_or(false))
        };
        for id in take_finished(to_query, QUERIES_PER_CALL, is_done)
            .into_iter()
            .chain(ended)
        {
            if let Some((span, _)) = swaps.remove(&id) {
                by_range.remove(&span, id);
            }
        }
        self.any.store(!swaps.is_empty(), Release);
    }

    /// Waits for the swaps that touch `span`.
    #[inline]
    pub(super) fn wait_for(&self, span: &Range<u64>) -> Result<()> {
        if self.is_empty() {
            Ok(())
        } else {
            self.all(span, |done| done.wait().map(|()| true)).map(drop)
        }
    }

    /// Whether the swaps that touch `span` have ended. It does not wait.
    pub fn have_ended(&self, span: &Range<u64>) -> Result<bool> {
        if self.is_empty() {
            Ok(true)
        } else {
            self.all(span, Event::is_done)
        }
    }

    #[cold]
    fn all(&self, span: &Range<u64>, has_ended: fn(&Event) -> Result<bool>) -> Result<bool> {
        let state = lock(&self.state);
        let with_event = |id| Some((id, state.swaps.get(&id)?.1.clone()));
        let touching: Vec<_> = state
            .by_range
            .overlapping(span)
            .filter_map(with_event)
            .collect();
        drop(state);
        for (_, done) in &touching {
            if !has_ended(done)? {
                return Ok(false);
            }
        }
        self.forget(touching.into_iter().map(|(id, _)| id));
        Ok(true)
    }
}

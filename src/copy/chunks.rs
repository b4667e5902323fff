//! How threads take turns at a copy.

use std::{ops::Range, sync::Mutex};

use super::HostData;
use crate::{
    error::{Error, Result},
    process::lock,
};

/// The side of a copy that is not on the GPU: host memory, or a range of a file.
pub(crate) trait HostSide: Send + Sized {
    fn len(&self) -> u64;
    /// Splits off the next chunk, of at most `size` bytes. `at` is its device address.
    fn take_chunk(&mut self, at: u64, size: u64) -> Self;
}

impl HostSide for HostData<'_> {
    fn len(&self) -> u64 {
        self.len()
    }

    /// The chunk ends on a device address that is a multiple of `size`.
    fn take_chunk(&mut self, at: u64, size: u64) -> Self {
        self.take(size - at % size)
    }
}

/// A copy that threads take in chunks, from the front.
pub(crate) struct Chunks<H> {
    span: Range<u64>,
    state: Mutex<Progress<H>>,
}

struct Progress<H> {
    rest: H,
    /// The lowest address that may not be done, and why.
    failure: Option<(u64, Error)>,
}

impl<H: HostSide> Chunks<H> {
    pub(crate) fn new(at: u64, data: H) -> Self {
        Self {
            span: at..at + data.len(),
            state: Mutex::new(Progress {
                rest: data,
                failure: None,
            }),
        }
    }

    /// The next chunk and its address. A thread that takes one must finish it or call `fail`.
    pub(crate) fn next(&self, size: u64) -> Option<(u64, H)> {
        self.next_by(|at, rest| rest.take_chunk(at, size))
    }

    /// The same, where `take` splits the chunk off what is left, which starts at the address that
    /// it gets.
    pub(crate) fn next_by(&self, take: impl FnOnce(u64, &mut H) -> H) -> Option<(u64, H)> {
        let mut state = lock(&self.state);
        let at = self.span.end - state.rest.len();
        (at < self.span.end && state.failure.is_none()).then(|| (at, take(at, &mut state.rest)))
    }

    /// Stops the copy. Of this thread's chunks, only what lies before `at` is done.
    pub(crate) fn fail(&self, at: u64, error: Error) {
        let mut state = lock(&self.state);
        if state
            .failure
            .as_ref()
            .is_none_or(|(lowest, _)| at < *lowest)
        {
            state.failure = Some((at, error));
        }
    }

    /// Records the outcome of moving the chunk at `at`, and returns how many of its `len` bytes
    /// have moved. If that is not all of them, the copy stops there.
    pub(crate) fn record(&self, at: u64, len: u64, outcome: Result<(), Shortfall>) -> u64 {
        let Err(Shortfall { done, error }) = outcome else {
            return len;
        };
        self.fail(at + done, error);
        done
    }

    /// The outcome, once every thread has left.
    pub(crate) fn finish(&self) -> Result<()> {
        let failure = lock(&self.state).failure.take();
        failure.map_or(Ok(()), |(at, error)| {
            Err(error.after(at - self.span.start, self.span.end - self.span.start))
        })
    }
}

/// Why only the first `done` bytes of a chunk have moved.
pub(crate) struct Shortfall {
    pub(crate) done: u64,
    pub(crate) error: Error,
}

impl From<Error> for Shortfall {
    fn from(error: Error) -> Self {
        Self { done: 0, error }
    }
}

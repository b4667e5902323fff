//! Giving packed chunks to the engine, and measuring what that costs.

use std::{
    sync::{
        Mutex, TryLockError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use super::workload::{EngineCosts, Workload};
use crate::{
    device::{OwnedStream, scatter::Rect},
    error::Result,
    process::Deferral,
    running_median::RunningMedian,
};

/// A call with fewer runs says more about the call than about them.
const SAMPLED_FROM: usize = 16;
/// The engine gets one in this many close calls, so that one slow spell does not decide for ever.
const RETRIED_EVERY: u64 = 32;

/// The driver spends about a microsecond on each run, under a lock of its own. Threads that slept
/// on that lock would leave the engine idle while they woke, so they take turns here, awake. The
/// program's calls then also have only one of ours to wait for.
pub(crate) struct Submitter {
    turn: Mutex<()>,
    has_batch_call: bool,
    /// The nanoseconds for each run, which depend on the host and on the number of threads.
    per_run: RunningMedian,
    /// How many chunks would have gone to the engine at its typical costs, and not at these.
    close_calls: AtomicU64,
}

impl Submitter {
    pub fn new(has_batch_call: bool) -> Self {
        Self {
            turn: Mutex::new(()),
            has_batch_call,
            per_run: RunningMedian::new(EngineCosts::typical(has_batch_call).per_run),
            close_calls: AtomicU64::new(0),
        }
    }

    pub(super) fn costs(&self) -> EngineCosts {
        EngineCosts {
            has_batch_call: self.has_batch_call,
            per_run: self.per_run.get(),
        }
    }

    /// Returns the costs when one thread makes all the calls.
    pub(super) fn typical_costs(&self) -> EngineCosts {
        EngineCosts::typical(self.has_batch_call)
    }

    /// Whether the engine should get a chunk for which the kernel seems better, so that its costs
    /// are measured again.
    pub(super) fn wants_sample(&self, workload: &Workload) -> bool {
        workload.saved_by_kernel(self.typical_costs()).is_none()
            && self.close_calls.fetch_add(1, Relaxed) % RETRIED_EVERY == RETRIED_EVERY - 1
    }

    /// # Safety
    ///
    /// As for [`OwnedStream::submit_rects`]. The host sides must be in a staging buffer.
    pub unsafe fn submit(&self, stream: &OwnedStream, is_read: bool, rects: &[Rect]) -> Result<()> {
        let _deferral = Deferral::new();
        let _turn = loop {
            match self.turn.try_lock() {
                Err(TryLockError::WouldBlock) => thread::yield_now(),
                taken => break taken,
            }
        };
        let started = Instant::now();
        // SAFETY: the caller's promise.
        unsafe { stream.submit_rects(is_read, rects, true) }?;
        if rects.len() >= SAMPLED_FROM && rects.iter().all(|rect| rect.height == 1) {
            self.per_run
                .sample(started.elapsed().as_nanos() as u64 / rects.len() as u64);
        }
        Ok(())
    }
}

//! Sharing a list of tasks among the caller and the workers.

use std::sync::{
    OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Workers;

/// The workers, and how many threads may share a job. The caller's own counts as one.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub workers: &'a Workers,
    pub threads: usize,
}

impl Team<'_> {
    pub fn at_most(self, threads: usize) -> Self {
        Self {
            threads: self.threads.min(threads).max(1),
            ..self
        }
    }

    /// Runs `work` on the caller's thread, and on workers up to `most` threads in all.
    pub fn run(self, most: usize, work: &(dyn Fn() + Sync)) {
        self.workers.run(self.at_most(most).threads - 1, work);
    }

    /// Returns the result of `task` for each number below `count`, in order.
    pub fn map<T: Send + Sync>(self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results = Vec::from_iter((0..count).map(|_| OnceLock::new()));
        let next = AtomicUsize::new(0);
        self.run(count, &|| {
            while let number = next.fetch_add(1, Relaxed)
                && let Some(result) = results.get(number)
            {
                result.get_or_init(|| task(number));
            }
        });
        results
            .into_iter()
            .filter_map(OnceLock::into_inner)
            .collect()
    }
}

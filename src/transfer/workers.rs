//! Threads that help a caller with its transfer, and sleep otherwise.
#![allow(unsafe_code)]

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use crossbeam::channel::{Receiver, Sender, bounded};

use crate::process::{lock, report};

/// How many jobs may be queued for busy workers. Beyond that, callers work with fewer helpers.
const BACKLOG: usize = 256;
/// Small, since stacks count against `ulimit -v`.
pub(super) const STACK: usize = 512 << 10;

type Work<'a> = &'a (dyn Fn() + Sync);

struct JobState {
    /// `None` once the caller has finished: a worker that comes late has nothing to do.
    work: Option<Work<'static>>,
    running: usize,
    panic: Option<Box<dyn Any + Send>>,
}

struct Job {
    state: Mutex<JobState>,
    idle: Condvar,
}

impl Job {
    /// The condition variable needs the standard guard. Nothing under it reaches user code.
    fn lock(&self) -> MutexGuard<'_, JobState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn help(&self) {
        let mut state = self.lock();
        let Some(work) = state.work else { return };
        state.running += 1;
        drop(state);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let mut state = self.lock();
        state.running -= 1;
        state.panic = outcome.err().or(state.panic.take());
        if state.running == 0 {
            self.idle.notify_one();
        }
    }
}

pub(super) struct Workers {
    jobs: Sender<Option<Arc<Job>>>,
    receiver: Receiver<Option<Arc<Job>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Workers {
    pub(super) fn new() -> Self {
        let (jobs, receiver) = bounded(BACKLOG);
        Self { jobs, receiver, threads: Mutex::default() }
    }

    /// Starts threads until there are `wanted`, or the system refuses. Returns how many to use.
    fn spawn_up_to(&self, wanted: usize) -> usize {
        let mut threads = lock(&self.threads);
        while threads.len() < wanted {
            let receiver = self.receiver.clone();
            let serve = move || receiver.iter().map_while(|job| job).for_each(|job| job.help());
            match thread::Builder::new().name("gdr-copy".into()).stack_size(STACK).spawn(serve) {
                Ok(thread) => threads.push(thread),
                Err(error) => {
                    let started = threads.len();
                    report(move || tracing::warn!(%error, started, "fallback: fewer worker threads"));
                    return started;
                }
            }
        }
        wanted
    }

    /// Runs `work` here and on up to `helpers` other threads. It must finish the job by itself if
    /// no helper comes.
    pub(super) fn run(&self, helpers: usize, work: Work) {
        if helpers == 0 {
            return work();
        }
        // SAFETY: workers reach the reference only through the job, and use it only while they are
        // counted as running. Below, even after a panic, it is withdrawn and they are waited for.
        let erased = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let state = Mutex::new(JobState { work: Some(erased), running: 0, panic: None });
        let job = Arc::new(Job { state, idle: Condvar::new() });
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..self.spawn_up_to(helpers) {
                _ = self.jobs.try_send(Some(job.clone()));
            }
            work();
        }));
        let mut state = job.lock();
        state.work = None;
        let mut state =
            job.idle.wait_while(state, |state| state.running > 0).unwrap_or_else(PoisonError::into_inner);
        // A panic would be a bug of ours, and must not pass for a finished transfer.
        if let Some(panic) = outcome.err().or(state.panic.take()) {
            resume_unwind(panic);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut *lock(&self.threads));
        threads.iter().for_each(|_| _ = self.jobs.send(None));
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

//! Threads that help a caller with its transfer. Each stays awake briefly after a job, and then sleeps.
#![allow(unsafe_code)]

use std::{
    any::Any,
    hint,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crossbeam::{
    channel::{Receiver, Sender, bounded},
    queue::SegQueue,
};

use crate::process::{lock, report};

/// How many jobs may be queued for busy workers. Beyond that, callers work with fewer helpers.
const BACKLOG: usize = 256;
/// Small, since stacks count against `ulimit -v`.
pub(super) const STACK: usize = 512 << 10;
/// How long a thread polls before it sleeps. Waking it from a deep sleep takes about as long.
const POLLING: Duration = Duration::from_micros(200);
/// The bit of a job's state which says that its caller has finished.
const CLOSED: usize = 1 << (usize::BITS - 1);

type Work<'a> = dyn Fn() + Sync + 'a;

/// One call's work. Workers join and leave it without a lock, since they all come at once and one that
/// slept on a lock would be late.
struct Job {
    /// It is valid while the job is open or any worker is counted in `state`.
    work: *const Work<'static>,
    /// How many workers are running, and `CLOSED`. A worker that comes to a closed job has nothing to do.
    state: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    idle: Condvar,
}

// SAFETY: the pointer stands for a shared reference to a closure that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: the same.
unsafe impl Sync for Job {}

impl Job {
    /// The condition variable needs the standard guard. Nothing under it reaches user code.
    fn lock(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the work unless the job is closed. Either way, it calls `when_done` once. The caller of a job
    /// that this worker has joined does not return before that.
    fn help(&self, when_done: impl FnOnce()) {
        if self.state.fetch_update(Acquire, Relaxed, |state| (state < CLOSED).then_some(state + 1)).is_err() {
            return when_done();
        }
        // SAFETY: this worker was counted while the job was open, so `close` waits for it.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.work)() })) {
            *self.lock() = Some(panic);
        }
        when_done();
        if self.state.fetch_sub(1, Release) == CLOSED + 1 {
            // Taking the lock ensures that the caller has either not looked yet or is asleep.
            drop(self.lock());
            self.idle.notify_one();
        }
    }

    /// Turns later workers away, waits for those that are running, and returns a panic of theirs.
    fn close(&self) -> Option<Box<dyn Any + Send>> {
        self.state.fetch_or(CLOSED, Relaxed);
        let (is_running, started) = (|| self.state.load(Acquire) != CLOSED, Instant::now());
        while is_running() && started.elapsed() < POLLING {
            hint::spin_loop();
        }
        self.idle.wait_while(self.lock(), |_| is_running()).unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// Where workers get their jobs.
struct Inbox {
    /// Jobs for any worker, which wake one that sleeps. `None` ends a worker.
    queued: Receiver<Option<Arc<Job>>>,
    /// How many workers are polling and have not been claimed.
    unclaimed: AtomicUsize,
    /// One job for each polling worker that has been claimed. Handing it over needs no system call.
    handed_over: SegQueue<Arc<Job>>,
}

impl Inbox {
    /// Claims up to `most` polling workers, and returns how many. They poll until each has a job.
    fn claim(&self, most: usize) -> usize {
        let before = self.unclaimed.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_sub(most)));
        before.unwrap_or(0).min(most)
    }

    /// Polls for a job, on a worker that has been added to `unclaimed`. To stop, it must claim itself.
    fn poll(&self) -> Option<Arc<Job>> {
        let started = Instant::now();
        loop {
            if let Some(job) = self.handed_over.pop() {
                return Some(job);
            }
            if (started.elapsed() >= POLLING || !self.queued.is_empty()) && self.claim(1) == 1 {
                return None;
            }
            // Any other thread that wants this CPU gets it.
            thread::yield_now();
        }
    }

    /// The body of a worker.
    fn serve(&self) {
        let mut handed_over = None;
        while let Some(job) = handed_over.or_else(|| self.queued.recv().ok().flatten()) {
            job.help(|| _ = self.unclaimed.fetch_add(1, Relaxed));
            handed_over = self.poll();
        }
    }
}

pub(super) struct Workers {
    jobs: Sender<Option<Arc<Job>>>,
    inbox: Arc<Inbox>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Workers {
    pub(super) fn new() -> Self {
        let (jobs, queued) = bounded(BACKLOG);
        let inbox = Inbox { queued, unclaimed: AtomicUsize::new(0), handed_over: SegQueue::new() };
        Self { jobs, inbox: Arc::new(inbox), threads: Mutex::default() }
    }

    /// Starts threads until there are `wanted`, or the system refuses. Returns how many to use.
    fn spawn_up_to(&self, wanted: usize) -> usize {
        let mut threads = lock(&self.threads);
        while threads.len() < wanted {
            let inbox = self.inbox.clone();
            match thread::Builder::new()
                .name("gdr-copy".into())
                .stack_size(STACK)
                .spawn(move || inbox.serve())
            {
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
    pub(super) fn run(&self, helpers: usize, work: &Work) {
        if helpers == 0 {
            return work();
        }
        // SAFETY: only the lifetime changes. Workers reach the closure only through the job, and below, even
        // after a panic, the job is closed and they are waited for.
        let erased = unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) };
        let job =
            Arc::new(Job { work: erased, state: 0.into(), panic: Mutex::default(), idle: Condvar::new() });
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let helpers = self.spawn_up_to(helpers);
            let polling = self.inbox.claim(helpers);
            (0..polling).for_each(|_| self.inbox.handed_over.push(job.clone()));
            (polling..helpers).for_each(|_| _ = self.jobs.try_send(Some(job.clone())));
            work();
        }));
        // A panic would be a bug of ours, and must not pass for a finished transfer.
        if let Some(panic) = outcome.err().or(job.close()) {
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Each job needs all of its helpers, so one that is lost between polling and sleeping hangs the test.
    #[test]
    fn every_helper_comes_whether_it_polls_or_sleeps_and_is_waited_for() {
        let workers = Workers::new();
        for turn in 0..300 {
            let helpers = 1 + turn as usize % 3;
            let (all_here, finished) = (Barrier::new(helpers + 1), AtomicUsize::new(0));
            workers.run(helpers, &|| {
                all_here.wait();
                finished.fetch_add(1, Relaxed);
            });
            assert_eq!(finished.into_inner(), helpers + 1);
            thread::sleep(POLLING * (turn % 7) / 4);
        }
    }

    #[test]
    fn callers_share_the_workers_and_all_stop_polling_afterwards() {
        let workers = Workers::new();
        let call = || {
            for _ in 0..500 {
                let running = AtomicUsize::new(0);
                workers.run(3, &|| {
                    running.fetch_add(1, Relaxed);
                    thread::yield_now();
                    running.fetch_sub(1, Relaxed);
                });
                assert_eq!(running.into_inner(), 0);
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call)));
        let inbox = workers.inbox.clone();
        drop(workers);
        assert!(inbox.unclaimed.load(Relaxed) == 0 && inbox.handed_over.is_empty());
    }

    #[test]
    fn a_panic_of_a_helper_reaches_the_caller() {
        let (workers, both_here, caller) = (Workers::new(), Barrier::new(2), thread::current().id());
        let work = || {
            both_here.wait();
            assert_eq!(thread::current().id(), caller);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| workers.run(1, &work))).is_err());
    }
}

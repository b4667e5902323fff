//! Threads that help a caller with its copy. Each stays awake briefly after a job, and then sleeps.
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

use crossbeam::channel::{Receiver, Sender, bounded};

use crate::process::{lock, report, spawn_thread};

/// How many jobs may be queued for one worker. Beyond that, callers work without it.
const BACKLOG: usize = 64;
/// Small, since stacks count against `ulimit -v`.
pub(crate) const STACK: usize = 512 << 10;
/// How long a thread polls before it sleeps. Waking it from a deep sleep takes about as long.
const POLLING: Duration = Duration::from_micros(200);
/// How long to do without more workers after the system has refused one.
const SPAWN_PAUSE: Duration = Duration::from_secs(1);
/// The bit of a job's state which says that its caller has finished.
const CLOSED: usize = 1 << (usize::BITS - 1);

type Work<'a> = dyn Fn() + Sync + 'a;
type Panic = Box<dyn Any + Send>;

/// Polls while `is_waiting`, but only briefly.
fn poll_while(is_waiting: impl Fn() -> bool, pause: fn()) {
    let started = Instant::now();
    while is_waiting() && started.elapsed() < POLLING {
        pause();
    }
}

/// One call's work. Workers join and leave it without a lock, since they all come at once and one
/// that slept on a lock would be late.
struct Job {
    /// It is valid while the job is open or any worker is counted in `state`.
    work: *const Work<'static>,
    /// How many workers are running, and `CLOSED`. A worker that comes to a closed job has nothing
    /// to do.
    state: AtomicUsize,
    panic: Mutex<Option<Panic>>,
    idle: Condvar,
}

// SAFETY: the pointer stands for a shared reference to a closure that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: the same.
unsafe impl Sync for Job {}

impl Job {
    /// The condition variable needs the standard guard. Nothing under it reaches user code.
    fn lock(&self) -> MutexGuard<'_, Option<Panic>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_open(&self) -> bool {
        self.state.load(Relaxed) < CLOSED
    }

    /// Runs the work unless the job is closed.
    fn help(&self) {
        if self
            .state
            .fetch_update(Acquire, Relaxed, |state| {
                (state < CLOSED).then_some(state + 1)
            })
            .is_err()
        {
            return;
        }
        // SAFETY: this worker was counted while the job was open, so `close` waits for it.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.work)() })) {
            *self.lock() = Some(panic);
        }
        if self.state.fetch_sub(1, Release) == CLOSED + 1 {
            // Taking the lock ensures that the caller has either not looked yet or is asleep.
            drop(self.lock());
            self.idle.notify_one();
        }
    }

    /// Turns later workers away, waits for those that are running, and returns a panic of theirs.
    fn close(&self) -> Option<Panic> {
        self.state.fetch_or(CLOSED, Relaxed);
        let is_running = || self.state.load(Acquire) != CLOSED;
        // On a busy machine, yielding would cost the caller a whole time slice.
        poll_while(is_running, hint::spin_loop);
        self.idle
            .wait_while(self.lock(), |_| is_running())
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }
}

struct Worker {
    /// Sending to a worker that is polling takes no system call. Dropping this ends the worker.
    jobs: Sender<Arc<Job>>,
    /// The jobs that it has been offered and that may still be open.
    offered: Vec<Arc<Job>>,
    thread: JoinHandle<()>,
}

/// The body of a worker. While it polls, any other thread that wants its CPU gets it.
fn serve(jobs: &Receiver<Arc<Job>>) {
    while let Ok(job) = jobs.recv() {
        job.help();
        poll_while(|| jobs.is_empty(), thread::yield_now);
    }
}

#[derive(Default)]
struct Started {
    workers: Vec<Worker>,
    refused_at: Option<Instant>,
}

impl Started {
    /// Starts workers until there are `wanted`, or the system refuses.
    fn grow_to(&mut self, wanted: usize) {
        while self.workers.len() < wanted
            && self.refused_at.is_none_or(|at| at.elapsed() >= SPAWN_PAUSE)
        {
            let (jobs, received) = bounded(BACKLOG);
            match spawn_thread("gdr-copy", STACK, move || serve(&received)) {
                Ok(thread) => self.workers.push(Worker {
                    jobs,
                    offered: Vec::new(),
                    thread,
                }),
                Err(error) => {
                    let started = self.workers.len();
                    report(
                        move || tracing::warn!(%error, started, "fallback: fewer worker threads"),
                    );
                    self.refused_at = Some(Instant::now());
                }
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Workers(Mutex<Started>);

impl Workers {
    /// Offers a job to the `wanted` workers that have the fewest open jobs. Among equals it takes
    /// the first, so that a run of jobs keeps the same few awake and lets the others sleep.
    fn offer(&self, job: &Arc<Job>, wanted: usize) {
        let mut started = lock(&self.0);
        started.grow_to(wanted);
        let mut workers = Vec::from_iter(&mut started.workers);
        for worker in &mut workers {
            worker.offered.retain(|job| job.is_open());
        }
        workers.sort_by_key(|worker| worker.offered.len());
        for worker in workers.into_iter().take(wanted) {
            worker.offered.push(job.clone());
            _ = worker.jobs.try_send(job.clone());
        }
    }

    /// Runs `work` here and on up to `helpers` other threads. It must finish the job by itself if
    /// no helper comes.
    pub(crate) fn run(&self, helpers: usize, work: &Work) {
        if helpers == 0 {
            return work();
        }
        // SAFETY: only the lifetime changes. Workers reach the closure only through the job, and
        // below, even after a panic, the job is closed and they are waited for.
        let erased = unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) };
        let job = Arc::new(Job {
            work: erased,
            state: 0.into(),
            panic: Mutex::default(),
            idle: Condvar::new(),
        });
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.offer(&job, helpers);
            work();
        }));
        let helper_panic = job.close();
        // A panic would be a bug of ours, and must not pass for a finished copy.
        if let Some(panic) = outcome.err().or(helper_panic) {
            resume_unwind(panic);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let workers = std::mem::take(&mut lock(&self.0).workers);
        let threads: Vec<_> = workers.into_iter().map(|worker| worker.thread).collect();
        for thread in threads {
            _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, sync::Barrier};

    use super::*;

    /// Runs a job that needs all of its helpers, and returns the threads that had finished it on
    /// return.
    fn meet(workers: &Workers, helpers: usize) -> HashSet<thread::ThreadId> {
        let all_here = Barrier::new(helpers + 1);
        let finished = Mutex::new(HashSet::new());
        workers.run(helpers, &|| {
            all_here.wait();
            lock(&finished).insert(thread::current().id());
        });
        finished.into_inner().unwrap()
    }

    #[test]
    fn every_helper_comes_whether_it_polls_or_sleeps_and_is_waited_for() {
        let workers = Workers::default();
        for turn in 0..300 {
            let helpers = 1 + turn as usize % 3;
            assert_eq!(meet(&workers, helpers).len(), helpers + 1);
            thread::sleep(POLLING * (turn % 7) / 4);
        }
    }

    #[test]
    fn a_run_of_small_jobs_keeps_to_the_same_workers() {
        let workers = Workers::default();
        meet(&workers, 6);
        let used: HashSet<_> = (0..100).flat_map(|_| meet(&workers, 2)).collect();
        assert_eq!(used.len(), 3);
    }

    #[test]
    fn a_job_passes_over_workers_that_are_busy() {
        let workers = Workers::default();
        let steps = Barrier::new(2);
        let caller = thread::current().id();
        meet(&workers, 2);
        workers.run(1, &|| {
            steps.wait();
            if thread::current().id() == caller {
                assert_eq!(meet(&workers, 1).len(), 2);
            }
            steps.wait();
        });
    }

    /// The first job's helper has not even woken when the second job comes.
    #[test]
    fn jobs_that_start_together_get_different_workers() {
        let workers = Workers::default();
        let all_here = Barrier::new(3);
        let caller = thread::current().id();
        meet(&workers, 2);
        thread::sleep(10 * POLLING);
        let wait = || _ = all_here.wait();
        workers.run(1, &|| {
            if thread::current().id() == caller {
                workers.run(1, &wait)
            } else {
                wait()
            }
        });
    }

    #[test]
    fn callers_share_the_workers_and_none_is_in_a_job_that_has_returned() {
        let workers = Workers::default();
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
    }

    #[test]
    fn a_panic_of_a_helper_reaches_the_caller() {
        let workers = Workers::default();
        let both_here = Barrier::new(2);
        let caller = thread::current().id();
        let work = || {
            both_here.wait();
            assert_eq!(thread::current().id(), caller);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| workers.run(1, &work))).is_err());
    }
}

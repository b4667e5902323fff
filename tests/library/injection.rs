//! Fails each call in turn, in a job with copies, read-ahead, NIC leases, a swap and teardown.
//! Every run must end with right data or a clear error, and with nothing left behind.

use std::{
    cell::RefCell,
    fs,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use gdr_window::{
    Buffer, Error, Gpu, GpuBuilder, KIB, MIB, Result, Route, Stream,
    nic::{Registrar, Registration},
    sim::{Call, Counts, Sim},
};

use crate::support::{
    cuda::{self, Context, Kind},
    doubles::{self, BRANCHES, Doubles, Setup, count, gdrcopy},
    effort::sample,
    kit::{Forked, PAGE, eventually, pattern, registrar, sound_nic},
};

/// Long enough for worker threads.
const LEN: u64 = MIB + 256 * KIB;
/// Long enough that a worker feeds the engine itself. The shorter length is split.
const STAGED_LEN: u64 = 8 * MIB + 256 * KIB;
const BUDGET: u64 = 16 * PAGE;

/// The process's threads, descriptors and mappings of memory files.
fn holdings() -> [usize; 3] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [
        entries("/proc/self/task"),
        entries("/proc/self/fd"),
        maps.matches("/memfd:").count(),
    ]
}

/// The errors of one run, and what its buffer must hold.
struct Run {
    errors: Vec<Error>,
    model: Vec<u8>,
}

impl Run {
    /// Does a step, again if it fails. One call fails in a run, so only a lost window stays lost.
    fn persist<T>(&mut self, mut step: impl FnMut() -> Result<T>) -> Option<T> {
        match step()
            .map_err(|error| self.errors.push(error))
            .or_else(|()| step())
        {
            Err(Error::NoWindow { .. }) => None,
            again => Some(again.unwrap()),
        }
    }

    /// Writes, and resumes from where a failure says that it came to.
    fn write(&mut self, buffer: &Buffer, route: Route, seed: u8) {
        self.model = pattern(seed, buffer.len());
        if let Err(error) = buffer.write_via(route, 0, &self.model) {
            let done = self.failed(error);
            buffer
                .write_via(Route::Auto, done as u64, &self.model[done..])
                .unwrap();
        }
    }

    fn read(&mut self, buffer: &Buffer, route: Route) {
        let mut out = vec![0; self.model.len()];
        if let Err(error) = buffer.read_via(route, 0, &mut out) {
            let done = self.failed(error);
            buffer
                .read_via(Route::Auto, done as u64, &mut out[done..])
                .unwrap();
        }
        assert!(
            out == self.model,
            "{route} read wrong bytes after {:?}",
            self.errors
        );
    }

    fn batch(&mut self, buffer: &Buffer) {
        let ranges = [
            (LEN - 100, &[1_u8; 100][..]),
            (0, &[2; 100]),
            (LEN - 50, &[3; 10]),
        ];
        let done = buffer
            .write_batch(&ranges)
            .map_or_else(|error| self.failed(error), |()| 210);
        let bytes = ranges.iter().flat_map(|&(at, bytes)| (at..).zip(bytes));
        for (index, (at, &byte)) in bytes.enumerate() {
            self.model[at as usize] = byte;
            if index >= done {
                buffer.write_at(at, &[byte]).unwrap();
            }
        }
    }

    /// Records an error, and returns how many bytes it says are done.
    fn failed(&mut self, error: Error) -> usize {
        let done = if let Error::Partial { done, .. } = error {
            done as usize
        } else {
            0
        };
        self.errors.push(error);
        done
    }

    fn work(&mut self, gpu: &Gpu, nic: &Arc<dyn Registrar>) {
        // Only this page-lock has no fallback, so only its failure is reported. It comes first so
        // that it is always the same call: the number of staging buffers varies with threads.
        self.persist(|| gpu.alloc_host(LEN as usize)).unwrap();
        let buffer = self.persist(|| gpu.alloc(STAGED_LEN)).unwrap();
        self.write(&buffer, Route::Engine, 3);
        self.read(&buffer, Route::Engine);
        assert!(
            gpu.stats().staging > 0 || !self.errors.is_empty(),
            "the staging buffers were not used"
        );
        drop(buffer);

        let buffer = self.persist(|| gpu.alloc(LEN)).unwrap();
        self.write(&buffer, Route::Window, 1);
        self.read(&buffer, Route::Engine);
        self.write(&buffer, Route::Engine, 2);
        self.read(&buffer, Route::Window);
        self.batch(&buffer);
        self.persist(|| {
            buffer
                .leases(..4 * PAGE)
                .try_for_each(|lease| lease?.flush())
        });
        self.persist(|| {
            buffer
                .register(.., nic.clone())?
                .leases(..)
                .try_for_each(|lease| lease.map(drop))
        });
        let swapped = self.persist(|| {
            Ok(buffer
                .swap_out(0, gpu.alloc_host(LEN as usize)?, Stream::DEFAULT)?
                .wait()?)
        });
        assert!(
            *swapped.unwrap() == self.model,
            "wrong bytes after {:?}",
            self.errors
        );
        // Teardown meets read-ahead.
        self.persist(|| buffer.leases(..).next().unwrap());
    }
}

/// Runs the job. Each error must name a `cause`. Returns how many steps failed, and what `close`
/// said.
fn job(gpu: GpuBuilder, nic: &Arc<dyn Registrar>, cause: &[&str]) -> (usize, Result<()>) {
    let before = holdings();
    let mut run = Run {
        errors: Vec::new(),
        model: Vec::new(),
    };
    let gpu = run.persist(|| gpu.clone().budget(BUDGET).open()).unwrap();
    run.work(&gpu, nic);
    assert!(gpu.stats().peak_mapped <= BUDGET && gpu.stats().mapped == 0);
    let closed = gpu.close();
    for error in run
        .errors
        .iter()
        .chain(closed.as_ref().err())
        .map(Error::to_string)
    {
        assert!(
            cause.iter().any(|cause| error.contains(cause)),
            "the cause is not in: {error}"
        );
    }
    // The double keeps a mapping whose unmap was made to fail.
    let kept = usize::from(
        closed
            .as_ref()
            .is_err_and(|error| error.to_string().contains("gdr_unmap")),
    );
    eventually("no thread, descriptor or mapping was left", || {
        let [threads, descriptors, mappings] = holdings();
        [threads, descriptors] == before[..2] && mappings <= before[2] + kept
    });
    (run.errors.len(), closed)
}

#[track_caller]
fn assert_empty(sim: &Sim) {
    let counts = sim.counts();
    assert!(matches!(
        counts,
        Counts {
            allocated: 0,
            pinned: 0,
            pins: 0,
            mappings: 0,
            page_locked: 0,
            ..
        }
    ));
    assert!(counts.peak_pinned <= BUDGET);
}

#[test]
fn each_call_of_the_simulator_fails_in_turn() {
    use Call::{Alloc, Copy, Free, Map, PageLock, Pin, Unmap, Unpin};
    let calls = [Alloc, Free, Pin, Map, Unmap, Unpin, Copy, PageLock];
    for (call, threads) in calls.into_iter().flat_map(|call| [(call, 0), (call, 1)]) {
        Doubles::none().run(|| {
            let mut seen = 0;
            for skip in 0.. {
                let sim = Sim::new().unwrap();
                sim.fail(call, skip, 1);
                let (errors, closed) = job(
                    Gpu::builder().sim(&sim).threads(threads),
                    &sound_nic(),
                    &["os error 5"],
                );
                assert_empty(&sim);
                if sim.calls(call) <= skip {
                    break;
                }
                assert_eq!(closed.is_err(), matches!(call, Free | Unmap | Unpin));
                seen += errors + usize::from(closed.is_err());
            }
            // A fallback hides some failures, but each kind of call is also made where there is
            // none.
            assert!(
                seen > 0,
                "no failure of {call:?} was reported with {threads} threads"
            );
        });
    }
}

/// Runs `work` once to count its calls of the doubles, and then once for each, which is made to
/// fail. Each run is a child, since a failed teardown step leaves its object in the double.
///
/// `stride` and `seed` choose the [`sample`] of the calls.
fn fail_each_call(least_calls: i64, stride: usize, seed: u32, prepare: impl Fn(), work: impl Fn()) {
    let run = |nth| {
        cuda::call("cuInit", &[0]);
        prepare();
        let before = count("calls.any");
        doubles::set("fail.any", nth);
        work();
        count("calls.any") - before
    };
    let total = tempfile::NamedTempFile::new().unwrap();
    assert!(Forked::run(|| fs::write(&total, run(0).to_string()).unwrap()).succeeded());
    let total: i64 = fs::read_to_string(&total).unwrap().parse().unwrap();
    let failed: Vec<_> = sample(1..=total, stride, seed)
        .filter(|&nth| !Forked::run(|| _ = run(nth)).succeeded())
        .collect();
    assert!(
        total > least_calls && failed.is_empty(),
        "of {total} calls, failing these went wrong: {failed:?}"
    );
}

/// Where CUDA answers a question with an error, the answer is taken to be no.
const DOUBLES_CAUSES: [&str; 6] = [
    "CUDA error 999",
    "os error 5",
    "status 0x40",
    "cannot be mapped",
    "cannot adopt",
    "has no virtual memory",
];

fn each_call_of_the_job_fails_in_turn(doubles: Doubles, stride: usize, seed: u32) {
    let work = || {
        let (_, closed) = job(Gpu::builder().threads(1), &sound_nic(), &DOUBLES_CAUSES);
        let left = doubles::left();
        assert!(
            count("pins") + count("rm_windows") + count("violations") == 0,
            "{left:?}"
        );
        assert!(left.is_empty() || closed.is_err(), "{left:?}");
    };
    doubles.run(|| fail_each_call(300, stride, seed, || {}, work));
}

#[test]
fn each_call_of_the_doubles_fails_in_turn() {
    each_call_of_the_job_fails_in_turn(gdrcopy().knob("race_micros", 0), 7, 0);
}

#[test]
fn each_call_fails_in_turn_on_each_branch_of_the_driver() {
    for branch in BRANCHES {
        each_call_of_the_job_fails_in_turn(Doubles::new(Setup::Driver(branch)), 13, branch);
    }
}

#[test]
fn each_call_fails_in_turn_while_each_kind_of_memory_gets_its_window() {
    let memory = RefCell::new(Vec::new());
    let allocate = || {
        std::mem::forget(Context::of(0));
        memory.replace(Kind::ALL.map(|kind| kind.alloc(3 * MIB)).into());
    };
    // This range crosses a seam in the memory from cuMemCreate.
    let offset = 2 * MIB - 100;
    let len = 200;
    let work = || {
        let open = || Gpu::builder().budget(BUDGET).threads(0).open();
        let gpu = open().or_else(|_| open()).unwrap();
        let mut written = Vec::new();
        for (seed, memory) in (0..).zip(memory.borrow().iter()) {
            let adopt = || cuda::adopt(&gpu, memory.start, memory.len);
            let buffer = adopt().or_else(|_| adopt()).unwrap();
            let bytes = pattern(seed, len);
            if let Err(error) = buffer
                .write_via(Route::Window, offset, &bytes)
                .map_err(|error| error.to_string())
            {
                assert!(
                    DOUBLES_CAUSES
                        .iter()
                        .chain(&["has been freed"])
                        .any(|cause| error.contains(cause)),
                    "{error}"
                );
                buffer.write_via(Route::Auto, offset, &bytes).unwrap();
            }
            written.push((memory.start + offset, bytes));
        }
        _ = gpu.close();
        doubles::set("fail.any", 0);
        assert!(
            written
                .iter()
                .all(|(address, bytes)| cuda::download(*address, len) == *bytes)
        );
        assert_eq!(
            ["rm_clients", "rm_objects", "rm_maps", "rm_windows"].map(count),
            [0; 4]
        );
    };
    for branch in BRANCHES {
        Doubles::new(Setup::Driver(branch)).run(|| fail_each_call(200, 7, branch, allocate, work));
    }
}

/// Panics at the nth time that it, or a clone, is asked.
#[derive(Clone)]
struct Fuse(Arc<AtomicI64>);

impl Fuse {
    fn burn(&self) {
        assert!(self.0.fetch_sub(1, Relaxed) != 1, "the user's fault");
    }
}

struct Guard(Option<Fuse>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.iter().for_each(Fuse::burn);
    }
}

#[test]
fn a_registrar_or_its_guard_panics_at_each_call_in_turn() {
    for in_guard in [false, true] {
        Doubles::none().env("RUST_BACKTRACE", "0").run(|| {
            let mut seen = 0;
            for nth in 1.. {
                let sim = Sim::new().unwrap();
                let fuse = Fuse(Arc::new(AtomicI64::new(nth)));
                let left = fuse.0.clone();
                let nic = registrar(move |piece| {
                    if !in_guard {
                        fuse.burn();
                    }
                    Ok(Registration::new(
                        piece.address(),
                        1,
                        2,
                        Guard(in_guard.then(|| fuse.clone())),
                    ))
                });
                let (errors, closed) =
                    job(Gpu::builder().sim(&sim).threads(1), &nic, &["panicked"]);
                assert_empty(&sim);
                if left.load(Relaxed) > 0 {
                    break;
                }
                assert_eq!(closed.is_err(), in_guard);
                seen += errors + usize::from(in_guard);
            }
            assert!(seen > 0);
        });
    }
}

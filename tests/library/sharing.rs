//! Budgets on one small BAR1, and the administrator's settings.
//!
//! Each simulator on a shared aperture stands for a process: it has its own window, and meets the
//! others only through locks on the file.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use gdr_window::{Buffer, Error, GIB, Gpu, GpuBuilder, Limit, MIB, Route, sim::Sim};
use tempfile::NamedTempFile;

use crate::support::{
    doubles::Doubles,
    kit::{Forked, eventually, refused, round_trip},
};

const DEFAULT: u64 = 188 * MIB;
/// The most that any budget gets.
const MOST: u64 = 220 * MIB;

struct Process {
    sim: Sim,
    gpu: Gpu,
    buffer: Buffer,
}

impl Process {
    fn new(aperture: &NamedTempFile) -> Self {
        Self::with(aperture, Gpu::builder())
    }

    fn with(aperture: &NamedTempFile, builder: GpuBuilder) -> Self {
        Self::on(
            Sim::builder()
                .pin_cap(false)
                .shared_aperture(aperture.path())
                .build()
                .unwrap(),
            builder,
        )
    }

    fn on(sim: Sim, builder: GpuBuilder) -> Self {
        let gpu = builder
            .sim(&sim)
            .route(Route::Window)
            .idle_timeout(None)
            .open()
            .unwrap();
        Self {
            buffer: gpu.alloc(GIB).unwrap(),
            sim,
            gpu,
        }
    }

    /// Maps the buffer from end to end, and touches none of it.
    fn scan(&self) {
        self.buffer
            .leases(..)
            .for_each(|lease| drop(lease.unwrap()));
    }

    fn held(&self) -> u64 {
        self.sim.counts().pinned
    }
}

/// Runs `body` while the processes keep scanning, and checks that 48 MiB stayed free.
fn while_busy(processes: &[Process], body: impl FnOnce()) {
    while_busy_within((252 - 48) * MIB, processes, body);
}

/// The same for processes that may hold `most` together.
fn while_busy_within(most: u64, processes: &[Process], body: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        for process in processes {
            scope.spawn(|| {
                (0..)
                    .take_while(|_: &u64| !stop.load(Relaxed))
                    .for_each(|_| process.scan())
            });
        }
        body();
    });
    assert!(
        processes
            .iter()
            .all(|process| process.sim.counts().peak_pinned_by_all <= most)
    );
}

#[test]
fn eight_busy_processes_each_get_a_share_and_the_last_one_grows_back() {
    let aperture = NamedTempFile::new().unwrap();
    let mut all = vec![Process::new(&aperture)];
    all[0].scan();
    all.extend((1..8).map(|_| Process::new(&aperture)));
    while_busy(&all, || {
        eventually("each had half a share", || {
            all.iter()
                .all(|process| process.gpu.stats().limit >= DEFAULT / 16)
        });
    });
    all.drain(..7);
    while_busy(&all, || {
        eventually("the last had it all", || {
            all[0].gpu.stats().limit == DEFAULT
        })
    });
}

#[test]
fn a_process_whose_copies_all_hit_gives_way_to_a_lease() {
    let aperture = NamedTempFile::new().unwrap();
    let first = Process::new(&aperture);
    // These leases fill the budget. A scan may leave less mapped, since its slots grow where
    // mapping is slow.
    for start in (0..DEFAULT).step_by(4 << 20) {
        drop(first.buffer.lease(start..start + 4 * MIB).unwrap());
    }
    let second = Process::new(&aperture);
    assert!(first.held() > 160 * MIB && second.gpu.stats().budget == DEFAULT);
    eventually("the lease was granted", || {
        second.buffer.lease_contiguous(..100 * MIB).is_ok()
    });
    assert!(second.sim.counts().peak_pinned_by_all <= DEFAULT);
}

#[test]
fn a_process_with_a_doorbell_costs_the_others_only_that() {
    let aperture = NamedTempFile::new().unwrap();
    let [first, second] = [(); 2].map(|()| Process::new(&aperture));
    let _doorbell = first.buffer.lease(..8).unwrap();
    while_busy(std::slice::from_ref(&second), || {
        eventually("the doorbell was seen", || {
            second.gpu.stats().limit == DEFAULT - (64 << 10)
        });
    });
}

#[test]
fn beside_leases_that_hold_the_space_copies_finish_and_a_long_lease_says_why() {
    let aperture = NamedTempFile::new().unwrap();
    let [first, second, third] = [(); 3].map(|()| Process::new(&aperture));
    let _held = [
        first.buffer.lease(..140 * MIB).unwrap(),
        second.buffer.lease(..48 * MIB).unwrap(),
    ];
    for process in [&first, &second, &third] {
        round_trip(&process.buffer, Route::Window, 512 * MIB, 8 * MIB);
        process.gpu.trim();
    }
    let words = ["other processes' windows hold 188.0 MiB", "drop theirs"];
    assert!(matches!(
        refused(third.buffer.try_lease_contiguous(..8 * MIB), &words),
        Error::BarFull {
            limit: Limit::Share,
            ..
        }
    ));
    assert!(third.sim.counts().peak_pinned_by_all <= DEFAULT + 2 * MIB);
}

#[test]
fn a_lease_that_does_not_wait_gets_its_room_from_busy_processes() {
    let aperture = NamedTempFile::new().unwrap();
    let busy = [(); 2].map(|()| Process::new(&aperture));
    busy[0].scan();
    let late = Process::new(&aperture);
    while_busy(&busy, || {
        let longest = || late.buffer.try_lease_contiguous(..late.gpu.max_lease_len());
        eventually("the longest lease was granted", || longest().is_ok());
    });
}

#[test]
fn small_auto_copies_earn_a_share() {
    let aperture = NamedTempFile::new().unwrap();
    let first = Process::new(&aperture);
    first.scan();
    let late = Process::new(&aperture);
    while_busy(std::slice::from_ref(&first), || {
        let is_window = |page: &u64| {
            late.buffer
                .write_via(Route::Auto, page << 17, &[1])
                .unwrap()
                == Route::Window
        };
        eventually("20 MiB stayed mapped", || {
            (0..320).filter(is_window).count() == 320 && late.held() >= 20 * MIB
        });
    });
}

#[test]
fn a_process_that_cannot_give_way_leaves_others_half_of_what_is_free() {
    let aperture = NamedTempFile::new().unwrap();
    let idle = Process::with(&aperture, Gpu::builder().threads(0));
    for index in 0..47 {
        idle.buffer
            .write_at(index * 8 * MIB, &vec![1; 4 << 20])
            .unwrap();
    }
    let late = Process::new(&aperture);
    eventually("a lease was granted", || {
        late.buffer.try_lease(..24 * MIB).is_ok()
    });
    assert_eq!((idle.held(), late.gpu.stats().limit), (DEFAULT, 32 * MIB));
}

#[test]
fn what_a_dead_process_claimed_goes_to_the_others() {
    Doubles::none().run(|| {
        let aperture = NamedTempFile::new().unwrap();
        let dead = Forked::run(|| {
            let process = Process::new(&aperture);
            std::mem::forget((process.buffer.lease(..140 * MIB).unwrap(), process));
        });
        assert!(dead.succeeded());
        assert_eq!(Process::new(&aperture).gpu.stats().limit, DEFAULT);
    });
}

#[test]
fn a_forked_child_does_not_keep_its_dead_parent_s_claims() {
    Doubles::none().run(|| {
        let aperture = NamedTempFile::new().unwrap();
        let (mut here, mut there) = UnixStream::pair().unwrap();
        let parent = Forked::run(|| {
            let process = Process::new(&aperture);
            let lease = process.buffer.lease(..140 * MIB).unwrap();
            let child = Forked::run(|| {
                there
                    .write_all(&[0])
                    .and_then(|()| there.read_exact(&mut [0]))
                    .unwrap()
            });
            std::mem::forget((lease, process, child));
        });
        here.read_exact(&mut [0]).unwrap();
        assert!(parent.succeeded());
        assert_eq!(Process::new(&aperture).gpu.stats().limit, DEFAULT);
        here.write_all(&[0]).unwrap();
    });
}

#[test]
fn explicit_budgets_are_caps_and_share_what_leaves_32_mib_free() {
    let aperture = NamedTempFile::new().unwrap();
    let given = |budget| Process::with(&aperture, Gpu::builder().budget(budget));
    let mut all = vec![given(MOST)];
    for index in 0..55 {
        drop(
            all[0]
                .buffer
                .lease(index * 4 * MIB..(index + 1) * 4 * MIB)
                .unwrap(),
        );
    }
    assert_eq!(all[0].held(), MOST);
    all.extend([given(GIB), given(20 * MIB)]);
    while_busy_within(MOST + 3 * 4 * MIB, &all, || {
        let limits = || {
            all.iter()
                .map(|process| process.gpu.stats().limit / MIB)
                .collect::<Vec<_>>()
        };
        eventually("the large budgets shared the rest", || {
            matches!(limits()[..], [90..=110, 90..=110, 20])
        });
    });
}

#[test]
fn a_default_budget_makes_progress_beside_leases_that_hold_220_mib() {
    let aperture = NamedTempFile::new().unwrap();
    let first = Process::with(&aperture, Gpu::builder().budget(MOST).copy_reserve(0));
    let _held = first.buffer.lease(..MOST).unwrap();
    let second = Process::new(&aperture);
    round_trip(&second.buffer, Route::Window, 0, 8 * MIB);
    assert!(second.sim.counts().peak_pinned_by_all <= MOST + 2 * MIB);
}

#[test]
fn a_mapping_waits_for_another_process_to_give_up_unleased_space() {
    let aperture = NamedTempFile::new().unwrap();
    let [first, second] = [(); 2].map(|()| Process::with(&aperture, Gpu::builder().budget(MOST)));
    eventually("the first had filled BAR1", || {
        first.scan();
        first.held() > 160 * MIB
    });
    // SAFETY: the memory is ours, and nothing frees it meanwhile.
    unsafe { second.gpu.retain(second.buffer.device_ptr(), 100 * MIB) }
        .unwrap()
        .map()
        .unwrap();
}

/// The tenant stands for a process in another container, which has a device node of its own.
#[test]
fn a_process_that_shares_no_ledger_keeps_the_headroom_too() {
    for builder in [Gpu::builder(), Gpu::builder().budget(MOST)] {
        let process = Process::on(
            Sim::builder().pin_cap(false).build().unwrap(),
            builder.threads(0),
        );
        for (tenant, most) in [(200 * MIB, 20 * MIB), (MOST, 2 * MIB)] {
            process.gpu.trim();
            process.sim.set_tenant(tenant);
            let too_long = process.buffer.try_lease_contiguous(..most + MIB);
            assert!(matches!(
                refused(too_long, &["32.0 MiB of BAR1 free"]),
                Error::BarFull { .. }
            ));
            round_trip(&process.buffer, Route::Window, 0, 40 * MIB);
            assert!(process.held() <= most);
        }
        assert!(process.sim.counts().peak_pinned <= 20 * MIB);
    }
}

/// Here the simulators stand for two copies of the library in one process, such as the wheel and
/// the drop-in.
#[test]
fn the_administrator_s_budget_caps_the_process_and_not_each_copy_of_the_library() {
    for pinnable in [MOST, 64 * GIB] {
        Doubles::none().env("GDR_WINDOW_BUDGET", "64M").run(|| {
            let aperture = NamedTempFile::new().unwrap();
            let card = Sim::builder()
                .pinnable(pinnable)
                .pin_cap(false)
                .shared_aperture(aperture.path());
            let copy = || Process::on(card.clone().build().unwrap(), Gpu::builder());
            let copies = [copy(), copy()];
            while_busy_within(64 * MIB, &copies, || {
                let has_half =
                    |copy: &Process| (24 * MIB..=32 * MIB).contains(&copy.gpu.stats().limit);
                eventually("each had half", || copies.iter().all(has_half));
            });
            let other_process = Forked::run(|| drop(copy().buffer.try_lease(..47 * MIB).unwrap()));
            assert!(other_process.succeeded());
        });
    }
}

fn simulated() -> GpuBuilder {
    Gpu::builder().sim(&Sim::new().unwrap())
}

#[test]
fn the_administrator_s_budget_is_the_default_and_a_cap() {
    for text in ["32M", " 32 mib ", "0.03125g", "33554432"] {
        Doubles::none().env("GDR_WINDOW_BUDGET", text).run(|| {
            let builders = [
                simulated(),
                simulated().budget(GIB),
                simulated().budget(MIB),
            ];
            assert_eq!(
                builders.map(|builder| builder.open().unwrap().stats().budget),
                [32 * MIB, 32 * MIB, MIB]
            );
            let again = simulated().budget(GIB);
            let _first = again.clone().open().unwrap();
            again.open().unwrap();
        });
    }
    Doubles::none()
        .env("GDR_WINDOW_BUDGET", " ")
        .run(|| assert_eq!(simulated().open().unwrap().stats().budget, DEFAULT));
}

#[test]
fn an_administrator_s_budget_beyond_all_of_bar1_keeps_the_headroom() {
    Doubles::none().env("GDR_WINDOW_BUDGET", "1G").run(|| {
        let aperture = NamedTempFile::new().unwrap();
        let process = Process::new(&aperture);
        process.scan();
        assert!(process.gpu.stats().budget == GIB && process.sim.counts().peak_pinned <= DEFAULT);
    });
}

#[test]
fn the_administrator_s_threads_are_the_default_and_a_cap() {
    // With any worker there are also two background threads.
    for (text, asked, started) in [
        ("0", None, 0),
        ("0", Some(4), 0),
        (" 3", None, 5),
        ("3", Some(8), 5),
        ("3", Some(1), 3),
    ] {
        Doubles::none().env("GDR_WINDOW_THREADS", text).run(|| {
            let threads = || fs::read_dir("/proc/self/task").unwrap().count();
            let before = threads();
            let builder = asked.map_or_else(simulated, |asked| simulated().threads(asked));
            let buffer = builder.open().unwrap().alloc(16 * MIB).unwrap();
            round_trip(&buffer, Route::Window, 0, 16 * MIB);
            assert_eq!(threads() - before, started);
        });
    }
}

#[test]
fn a_bad_value_is_an_error_that_names_its_variable() {
    for (name, text, cause) in [
        ("GDR_WINDOW_BUDGET", "lots", "\"lots\" is not a size"),
        ("GDR_WINDOW_BUDGET", "-1", "not a size"),
        ("GDR_WINDOW_BUDGET", "220", "less than one GPU page"),
        ("GDR_WINDOW_THREADS", "257", "from 0 to 256"),
        ("GDR_WINDOW_THREADS", "1\x1b[2J", "\\u{1b}"),
        ("GDR_WINDOW_SECCOMP", "maybe", "on, off or force"),
        ("GDR_WINDOW_IPC", "force", "on or off"),
    ] {
        Doubles::none().env(name, text).run(|| {
            assert!(matches!(
                refused(simulated().budget(MIB).open(), &[name, cause]),
                Error::Invalid { .. }
            ));
        });
    }
}

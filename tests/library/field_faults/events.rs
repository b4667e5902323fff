//! The `tracing` events, and subscribers that misbehave.

use std::{
    io,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use gdr_window::{
    Buffer, GIB, Gpu, MIB, Route,
    pool::Pool,
    sim::{Call, Sim},
};
use tracing::Level;

use crate::support::{
    doubles::Doubles,
    kit::{eventually, round_trip, windowed},
};

/// Sends each event's line to `on_line`, for the rest of the process.
fn subscribe(on_line: fn(&str)) {
    struct Lines(fn(&str));

    impl io::Write for Lines {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            self.0(&String::from_utf8_lossy(line));
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(Level::DEBUG)
        .with_writer(move || Lines(on_line))
        .init();
}

fn open(sim: &Sim) -> Gpu {
    windowed(sim)
        .budget(2 * MIB)
        .threads(2)
        .map_after(1)
        .open()
        .unwrap()
}

/// Brings about every kind of event.
fn be_eventful(sim: &Sim, gpu: &Gpu) {
    let buffer = gpu.alloc(GIB).unwrap();
    sim.fail(Call::PageLock, 0, 1);
    sim.fail(Call::Unpin, 0, 1);
    sim.set_tenant(219 * MIB);
    round_trip(&buffer, Route::Window, 0, 4 * MIB);
    sim.set_tenant(220 * MIB);
    round_trip(&buffer, Route::Auto, 8 * MIB, 8);
    Gpu::builder()
        .sim(&Sim::builder().can_pin(false).build().unwrap())
        .open()
        .unwrap()
        .alloc(1)
        .unwrap();
}

#[test]
fn maps_evictions_shrinks_and_fallbacks_are_traced_outside_our_locks() {
    static LINES: Mutex<String> = Mutex::new(String::new());
    static OPEN: OnceLock<(Sim, Gpu)> = OnceLock::new();
    Doubles::none().time_limit(60).run(|| {
        subscribe(|line| {
            // These take the locks of the window, the staging pool, the simulator and the list of
            // open GPUs, so an event under one of them never ends.
            if let Some((sim, gpu)) = OPEN.get() {
                assert!(sim.counts().pinned <= gpu.stats().budget && open(sim).is_simulated());
            }
            LINES.lock().unwrap().push_str(line);
        });
        let sim = Sim::new().unwrap();
        let (sim, gpu) = OPEN.get_or_init(|| (sim.clone(), open(&sim)));
        be_eventful(sim, gpu);

        let lines = LINES.lock().unwrap().clone();
        let stats = gpu.stats();
        let count = |event| lines.matches(&format!(": {event}")).count() as u64;
        assert_eq!(
            ["map ", "evict ", "shrink "].map(count),
            [stats.maps, stats.unmaps, stats.refusals]
        );
        assert!(stats.evictions > 0 && stats.refusals > 0);
        for event in [
            "fallback: smaller staging",
            "fallback: no slot",
            "fallback: no window",
            "teardown step",
        ] {
            assert!(count(event) > 0, "no {event:?} in:\n{lines}");
        }
    });
}

#[test]
fn a_subscriber_that_panics_strands_nothing() {
    Doubles::none().time_limit(60).run(|| {
        subscribe(|line| assert!(line.contains("fallback"), "a subscriber's fault"));
        let sim = Sim::new().unwrap();
        let gpu = open(&sim);
        be_eventful(&sim, &gpu);
        assert_eq!((gpu.stats().mapped, sim.counts().pins), (0, 0));
    });
}

#[test]
fn a_subscriber_may_flush_and_trim_on_hearing_of_a_map_or_an_eviction() {
    static OPEN: OnceLock<(Gpu, Buffer)> = OnceLock::new();
    static CALLS: AtomicU64 = AtomicU64::new(0);
    Doubles::none().time_limit(60).run(|| {
        subscribe(|_| {
            if let Some((gpu, buffer)) = OPEN.get() {
                buffer.flush().unwrap();
                gpu.trim();
                CALLS.fetch_add(1, Relaxed);
            }
        });
        let gpu = open(&Sim::new().unwrap());
        let (_, buffer) = OPEN.get_or_init(|| (gpu.clone(), gpu.alloc(GIB).unwrap()));
        round_trip(buffer, Route::Window, 0, 8 * MIB);
        buffer
            .leases(..4 * MIB)
            .for_each(|lease| drop(lease.unwrap()));
        eventually("every call returned", || {
            CALLS.load(Relaxed) >= gpu.stats().maps + gpu.stats().unmaps
        });
    });
}

#[test]
fn a_subscriber_may_call_the_pool_that_it_hears_from() {
    static POOL: OnceLock<Pool> = OnceLock::new();
    static CALLS: AtomicU64 = AtomicU64::new(0);
    Doubles::none().time_limit(60).run(|| {
        subscribe(|_| {
            if let Some(pool) = POOL.get() {
                assert!(pool.usage().pieces <= 1);
                CALLS.fetch_add(1, Relaxed);
            }
        });
        // A new buffer without a window is traced while the pool grows.
        let sim = Sim::builder().can_pin(false).build().unwrap();
        let pool = POOL.get_or_init(|| {
            Gpu::builder()
                .sim(&sim)
                .open()
                .unwrap()
                .pool()
                .build()
                .unwrap()
        });
        pool.alloc_guarded(100).unwrap().free().unwrap();
        assert!(CALLS.load(Relaxed) > 0);
    });
}

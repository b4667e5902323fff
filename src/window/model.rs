//! loom models of the window's real code, over slots that only keep books. `.ci/loom` runs them.
//!
//! A slot undone under a hold or a lease, or a budget overshot, fails an assertion. loom's timed
//! waits never time out, so a lost wake-up shows as a deadlock.

use std::{ops::Range, sync::Arc, time::Duration};

use loom::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::{self, JoinHandle},
};

use super::{Config, Kind, Layout, Place, Region, Window};
use crate::{
    backend::{MapError, Slot, Source, Translation},
    error::Error,
    range,
};

const FOR_EVER: Duration = Duration::MAX;
/// The pages of each region. A page is one byte.
const PAGES: u64 = 4;

/// The driver's books. Relaxed read-modify-writes see the latest value, and add no ordering that
/// could hide a lack of it in the window.
struct Driver {
    budget: u64,
    /// What it will give, which may be less.
    capacity: u64,
    /// How many calls fail at first.
    failures: u64,
    calls: AtomicU64,
    pinned: AtomicU64,
    /// One bit for each live slot.
    live: AtomicU64,
}

struct Pin {
    driver: Arc<Driver>,
    pages: Range<u64>,
    bit: u64,
}

impl Source for Arc<Driver> {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let (call, len) = (self.calls.fetch_add(1, Relaxed), range::len(&pages));
        if call < self.failures {
            return Err(Error::invalid("call", "it was made to fail").into());
        }
        let pinned = self.pinned.fetch_add(len, Relaxed) + len;
        assert!(pinned <= self.budget, "the budget was overshot");
        if pinned > self.capacity {
            self.pinned.fetch_sub(len, Relaxed);
            return Err(MapError::Full("no room".into()));
        }
        self.live.fetch_or(1 << call, Relaxed);
        Ok(Box::new(Pin { driver: self.clone(), pages, bit: 1 << call }))
    }
}

impl Slot for Pin {
    fn translation(&self) -> Translation {
        Translation { address_offset: self.pages.start, keys: self.bit }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.driver.live.fetch_and(!self.bit, Relaxed);
        self.driver.pinned.fetch_sub(range::len(&self.pages), Relaxed);
    }
}

/// A window with one region on it.
#[derive(Clone)]
struct Rig {
    window: Arc<Window>,
    driver: Arc<Driver>,
    region: Arc<Region>,
}

#[derive(Clone, Copy)]
struct Setup {
    budget: u64,
    capacity: u64,
    failures: u64,
    cached: bool,
    idle_timeout: Option<Duration>,
}

const fn budget(budget: u64) -> Setup {
    Setup { budget, capacity: budget, failures: 0, cached: true, idle_timeout: None }
}

fn add_region(window: &Window, driver: &Arc<Driver>, cached: bool) -> Arc<Region> {
    let layout = Layout { kind: Kind::Cpu, range: 0..PAGES, cuts: Vec::new(), cached };
    window.add_region(layout, Arc::new(driver.clone()))
}

impl Rig {
    fn new(Setup { budget, capacity, failures, cached, idle_timeout }: Setup) -> Self {
        let [calls, pinned, live] = [0; 3].map(AtomicU64::new);
        let driver = Arc::new(Driver { budget, capacity, failures, calls, pinned, live });
        let bar1 = Box::new(|| None);
        let config = Config { page: 1, budget, max_slots: 64, idle_timeout, keep_headroom: false, bar1 };
        let window = Arc::new(Window::new(config));
        Self { region: add_region(&window, &driver, cached), window, driver }
    }

    fn with_another_region(&self) -> Self {
        Self { region: add_region(&self.window, &self.driver, true), ..self.clone() }
    }

    fn spawn(&self, work: fn(&Self)) -> JoinHandle<()> {
        let rig = self.clone();
        thread::spawn(move || work(&rig))
    }

    /// Stands for a load or a store.
    fn touch(&self, place: &Place, at: u64) {
        assert!(
            place.range.contains(&at) && place.translation.address_offset == place.range.start,
            "a wrong slot"
        );
        assert!(
            self.driver.live.fetch_or(0, Relaxed) & place.translation.keys != 0,
            "a slot was undone in use"
        );
    }

    fn try_copy(&self, at: u64) -> Result<(), Error> {
        self.window.hold(&self.region, at, &(at..at + 1), FOR_EVER).map(|hold| self.touch(hold.place(), at))
    }

    fn copy(&self, at: u64) {
        self.try_copy(at).unwrap();
    }

    fn lease(&self, pages: Range<u64>) {
        for claim in self.window.lease(&self.region, &pages, FOR_EVER).unwrap() {
            self.touch(claim.place(), claim.place().range.start);
        }
    }

    fn pinned(&self) -> u64 {
        self.driver.pinned.fetch_add(0, Relaxed)
    }

    /// Runs `work` beside the upkeep thread.
    fn with_upkeep(&self, work: impl FnOnce()) {
        let background = self.spawn(|rig| rig.window.serve(true));
        work();
        self.window.stop();
        background.join().unwrap();
    }

    /// Runs each piece of work on a thread of its own.
    fn race(&self, here: fn(&Self), others: &[fn(&Self)]) {
        let threads: Vec<_> = others.iter().map(|&work| self.spawn(work)).collect();
        here(self);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

/// Explores a scenario up to a number of preemptions, and checks that it leaves nothing behind.
fn check(setup: Setup, preemptions: usize, scenario: fn(&Rig)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let rig = Rig::new(setup);
        scenario(&rig);
        rig.window.remove_region(&rig.region);
        let stats = rig.window.stats();
        assert_eq!((rig.pinned(), stats.mapped, stats.leased, stats.slots), (0, 0, 0, 0));
        assert_eq!(stats.maps, stats.unmaps);
    });
}

#[test]
fn a_hit_races_an_eviction() {
    check(budget(1), 4, |rig| {
        rig.copy(0);
        rig.race(|rig| rig.copy(0), &[|rig| rig.copy(1)]);
    });
}

#[test]
fn a_hit_races_the_reuse_of_its_cell_by_another_region() {
    check(budget(1), 5, |rig| {
        let other = rig.with_another_region();
        rig.copy(0);
        let thread = other.spawn(|other| {
            other.copy(0);
            other.window.remove_region(&other.region);
        });
        rig.copy(0);
        thread.join().unwrap();
    });
}

#[test]
fn three_copies_share_two_pages() {
    check(budget(2), 3, |rig| rig.race(|rig| rig.copy(0), &[|rig| rig.copy(2), |rig| rig.copy(3)]));
}

#[test]
fn a_copy_waits_for_a_lease_and_is_woken() {
    check(budget(1), 6, |rig| rig.race(|rig| rig.lease(0..1), &[|rig| rig.copy(1)]));
}

#[test]
fn a_lease_of_a_resident_slot_races_its_eviction() {
    check(budget(1), 4, |rig| {
        rig.copy(0);
        rig.race(|rig| rig.lease(0..1), &[|rig| rig.copy(1)]);
    });
}

/// With slots of one page, the number of cells alone would keep to the budget.
#[test]
fn large_slots_count_until_they_are_undone() {
    check(budget(5), 4, |rig| {
        let other = rig.with_another_region();
        rig.lease(0..2);
        rig.lease(2..4);
        let thread = other.spawn(|other| other.lease(0..2));
        rig.window.trim();
        thread.join().unwrap();
        rig.window.remove_region(&other.region);
    });
}

#[test]
fn leases_take_turns_beside_a_copy() {
    check(budget(2), 3, |rig| rig.race(|rig| rig.lease(0..1), &[|rig| rig.lease(1..2), |rig| rig.copy(0)]));
}

#[test]
fn leases_of_several_slots_do_not_block_each_other() {
    check(budget(5), 3, |rig| {
        let other = rig.with_another_region();
        rig.copy(0);
        other.copy(0);
        let thread = other.spawn(|other| other.lease(0..2));
        rig.lease(0..2);
        thread.join().unwrap();
        rig.window.remove_region(&other.region);
    });
}

#[test]
fn an_uncached_slot_goes_with_its_last_lease() {
    check(Setup { cached: false, ..budget(2) }, 6, |rig| {
        rig.race(|rig| rig.lease(0..1), &[|rig| rig.lease(0..1)]);
        assert_eq!(rig.pinned(), 0);
    });
}

#[test]
fn trim_spares_what_is_held_or_leased() {
    check(budget(2), 3, |rig| {
        rig.copy(0);
        rig.race(|rig| rig.window.trim(), &[|rig| rig.copy(0), |rig| rig.lease(0..1)]);
    });
}

#[test]
fn a_flush_finds_a_live_slot_or_none_left() {
    check(budget(1), 6, |rig| {
        rig.copy(0);
        let flush = |rig: &Rig| match rig.window.hold_any(&rig.region) {
            Some(hold) => rig.touch(hold.place(), 0),
            None => assert_eq!(rig.pinned(), 0),
        };
        rig.race(flush, &[|rig| rig.window.trim()]);
    });
}

#[test]
fn a_failed_slot_wakes_those_who_wait_for_it() {
    check(Setup { failures: 1, ..budget(1) }, 6, |rig| {
        let persist = |rig: &Rig| rig.try_copy(0).or_else(|_| rig.try_copy(0)).unwrap();
        rig.race(persist, &[persist]);
    });
}

#[test]
fn a_refusal_shrinks_the_window_and_both_copies_finish() {
    check(Setup { capacity: 1, ..budget(2) }, 5, |rig| rig.race(|rig| rig.copy(0), &[|rig| rig.copy(2)]));
}

#[test]
fn read_ahead_races_its_stream() {
    check(budget(2), 3, |rig| {
        rig.with_upkeep(|| {
            for at in 0..3 {
                let claim = rig.window.lease_next(&rig.region, at, &(0..3), FOR_EVER).unwrap();
                rig.touch(claim.place(), at);
            }
        });
    });
}

#[test]
fn two_upkeep_threads_share_one_wish() {
    check(budget(1), 3, |rig| {
        rig.copy(3);
        let second = rig.spawn(|rig| rig.window.serve(false));
        rig.with_upkeep(|| {
            rig.window.read_ahead(&rig.region, 0, &(0..2));
            rig.copy(0);
        });
        second.join().unwrap();
    });
}

#[test]
fn read_ahead_leaves_nothing_after_trim() {
    check(budget(2), 5, |rig| {
        rig.with_upkeep(|| {
            rig.window.read_ahead(&rig.region, 0, &(0..2));
            rig.window.trim();
            assert_eq!(rig.pinned(), 0);
        });
    });
}

#[test]
fn read_ahead_leaves_nothing_after_its_region_is_removed() {
    check(budget(2), 5, |rig| {
        rig.with_upkeep(|| {
            rig.window.read_ahead(&rig.region, 0, &(0..2));
            rig.window.remove_region(&rig.region);
            assert_eq!(rig.pinned(), 0);
        });
    });
}

#[test]
fn the_upkeep_thread_is_woken_to_read_ahead_and_to_give_idle_slots_back() {
    check(Setup { idle_timeout: Some(Duration::ZERO), ..budget(2) }, 3, |rig| {
        let until_undone = |count| {
            let mut table = rig.window.lock();
            while table.counts.unmaps < count {
                table = rig.window.wait(table);
            }
        };
        rig.with_upkeep(|| {
            rig.window.read_ahead(&rig.region, 0, &(0..1));
            until_undone(1);
            rig.copy(1);
            until_undone(2);
            rig.lease(2..3);
            until_undone(3);
        });
    });
}

//! Models of the lease core: fairness, requests that do not block, and slots that overlap.
//!
//! In a budget of four pages, one user's leases may hold two, and both users' leases three.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Wake, Waker},
};

use loom::{
    sync::{
        Condvar, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use super::{FOR_EVER, LeasedSlots, Model, Setup, Shape, add_region, budget, check, span};
use crate::{
    backend::{Cpu, Nic, Overlap},
    window::QueuedLease,
};

/// An event loop that serves one request.
#[derive(Default)]
struct EventLoop {
    is_woken: Mutex<bool>,
    signal: Condvar,
}

impl Wake for EventLoop {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap() = true;
        self.signal.notify_one();
    }
}

struct Pending(QueuedLease<Cpu>, Arc<EventLoop>);

impl Pending {
    /// Makes a request that cannot be granted yet, and so is in the queue.
    fn new(model: &Model, pages: Range<u64>) -> Self {
        let request = QueuedLease::new(
            &model.window,
            &model.region,
            &span(pages),
            Shape::Scattered,
            FOR_EVER,
        );
        let mut pending = Self(request.unwrap(), Arc::default());
        assert!(pending.0.poll(&Waker::from(pending.1.clone())).is_pending());
        pending
    }

    /// Polls only after a wake-up, so a lost one is a deadlock.
    fn finish(mut self) -> LeasedSlots<Cpu> {
        loop {
            let mut is_woken = self.1.is_woken.lock().unwrap();
            while !std::mem::take(&mut *is_woken) {
                is_woken = self.1.signal.wait(is_woken).unwrap();
            }
            drop(is_woken);
            if let Poll::Ready(lease) = self.0.poll(&Waker::from(self.1.clone())) {
                return lease.unwrap();
            }
        }
    }
}

impl Model {
    fn until_queued(&self, waiters: usize) {
        while self.window.lock().queue.len() < waiters {
            thread::yield_now();
        }
    }

    /// Starts a thread that leases `pages`, and checks that `turn` leases were granted before it.
    fn lease_in_turn(
        &self,
        pages: Range<u64>,
        granted: &Arc<AtomicU64>,
        turn: u64,
    ) -> thread::JoinHandle<()> {
        let granted = granted.clone();
        self.spawn(move |model| {
            let lease = model.take(pages, Shape::Scattered);
            assert_eq!(
                granted.fetch_add(1, Relaxed),
                turn,
                "a lease was granted out of turn"
            );
            model.use_lease(&lease);
        })
    }

    fn with_waking_thread(&self, work: impl FnOnce()) {
        let waking = self.spawn(|model| crate::window::wake_requests(&model.window));
        work();
        self.window.stop();
        waking.join().unwrap();
    }

    fn lease_contiguous(&self, pages: Range<u64>) {
        let lease = self.take(pages.clone(), Shape::Contiguous);
        assert!(
            matches!(lease.slots(), [slot] if crate::range::contains(&slot.info.range, &span(pages)))
        );
        self.use_lease(&lease);
    }
}

/// Leases a page while a large request waits: either the one that is free, or the one that is
/// leased.
fn a_small_lease_comes_after_a_large_request(model: &Model, small: Range<u64>) {
    let in_the_way = model.take(0..1, Shape::Scattered);
    let granted = Arc::new(AtomicU64::new(0));
    let large = model.lease_in_turn(2..4, &granted, 0);
    model.until_queued(1);
    let small = model.lease_in_turn(small, &granted, 1);
    drop(in_the_way);
    large.join().unwrap();
    small.join().unwrap();
}

#[test]
fn a_later_lease_does_not_take_the_room_that_a_waiter_needs() {
    check(budget(4), 3, |model| {
        a_small_lease_comes_after_a_large_request(model, 1..2)
    });
}

#[test]
fn later_leases_do_not_keep_a_slot_leased_that_a_waiter_needs() {
    check(budget(4), 3, |model| {
        a_small_lease_comes_after_a_large_request(model, 0..1)
    });
}

#[test]
fn waiters_are_served_in_order_of_arrival() {
    check(budget(2), 3, |model| {
        let in_the_way = model.take(0..1, Shape::Scattered);
        let granted = Arc::new(AtomicU64::new(0));
        let first = model.lease_in_turn(1..2, &granted, 0);
        model.until_queued(1);
        let second = model.lease_in_turn(2..3, &granted, 1);
        model.until_queued(2);
        drop(in_the_way);
        first.join().unwrap();
        second.join().unwrap();
    });
}

#[test]
fn a_polled_request_is_woken_and_keeps_its_place_ahead_of_a_blocking_one() {
    check(budget(4), 2, |model| {
        let in_the_way = model.take(0..1, Shape::Scattered);
        let granted = Arc::new(AtomicU64::new(0));
        let request = Pending::new(model, 2..4);
        model.with_waking_thread(|| {
            let later = model.lease_in_turn(1..2, &granted, 1);
            drop(in_the_way);
            let lease = request.finish();
            granted.fetch_add(1, Relaxed);
            drop(lease);
            later.join().unwrap();
        });
    });
}

#[test]
fn a_poll_races_the_drop_that_makes_room_for_it() {
    check(budget(2), 3, |model| {
        let in_the_way = model.take(0..1, Shape::Scattered);
        model.with_waking_thread(|| {
            let mut request = Pending::new(model, 1..2);
            let dropping = thread::spawn(move || drop(in_the_way));
            let lease = match request.0.poll(&Waker::from(request.1.clone())) {
                Poll::Ready(lease) => lease.unwrap(),
                Poll::Pending => request.finish(),
            };
            model.use_lease(&lease);
            dropping.join().unwrap();
        });
    });
}

#[test]
fn a_cancelled_request_lets_those_behind_it_go() {
    check(budget(4), 5, |model| {
        let _in_the_way = model.take(0..1, Shape::Scattered);
        let request = Pending::new(model, 2..4);
        let later = model.spawn(|model| model.lease(1..2));
        drop(request);
        later.join().unwrap();
    });
}

#[test]
fn a_waiting_cpu_lease_leaves_the_nic_its_share() {
    check(budget(4), 4, |model| {
        let nic = add_region::<Nic>(&model.window, &model.driver, true);
        let in_the_way = model.take(0..1, Shape::Scattered);
        let cpu = model.spawn(|model| model.lease(2..4));
        model.use_lease(
            &model
                .window
                .lease(&nic, &span(0..1), Shape::Contiguous, FOR_EVER)
                .unwrap(),
        );
        drop(in_the_way);
        cpu.join().unwrap();
        model.window.remove_region(&nic);
    });
}

#[test]
fn a_contiguous_lease_replaces_slots_that_a_copy_is_using() {
    check(budget(4), 4, |model| {
        model.copy(1);
        model.copy(0);
        model.race(
            |model| model.lease_contiguous(0..2),
            &[|model| model.copy(1)],
        );
    });
}

#[test]
fn contiguous_leases_overlap_beside_a_copy() {
    for overlap in [Overlap::Independent, Overlap::SharesExtents] {
        check(
            Setup {
                overlap,
                ..budget(7)
            },
            3,
            |model| {
                let others: [fn(&Model); 2] =
                    [|model| model.lease_contiguous(1..3), |model| model.copy(1)];
                model.race(|model| model.lease_contiguous(0..2), &others);
            },
        );
    }
}

#[test]
fn a_small_lease_does_not_keep_a_large_slot() {
    check(budget(16), 4, |model| {
        let large = model.take(0..3, Shape::Scattered);
        let leaving = model.spawn(move |model| {
            drop(large);
            model.copy(1);
        });
        let small = model.take(1..2, Shape::Scattered);
        leaving.join().unwrap();
        model.window.trim();
        model.use_lease(&small);
        assert_eq!(model.pinned(), 1);
    });
}

#[test]
fn a_lease_that_fails_midway_gives_back_its_other_slots() {
    check(
        Setup {
            failures: 1,
            ..budget(5)
        },
        4,
        |model| {
            let persist = |model: &Model| {
                let take = || {
                    model
                        .window
                        .lease(&model.region, &span(0..3), Shape::Scattered, FOR_EVER)
                };
                model.use_lease(&take().or_else(|_| take()).unwrap());
            };
            let copy = |model: &Model| model.try_copy(1).or_else(|_| model.try_copy(1)).unwrap();
            model.race(persist, &[copy]);
        },
    );
}

#[test]
fn a_refused_lease_evicts_and_tries_again_beside_a_copy() {
    check(
        Setup {
            capacity: 3,
            ..budget(4)
        },
        3,
        |model| {
            model.copy(3);
            model.race(
                |model| model.lease_contiguous(0..2),
                &[|model| model.copy(2)],
            );
        },
    );
}

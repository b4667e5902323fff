//! Models of copies, eviction and the background threads.

use std::{ops::Range, sync::Arc, time::Duration};

use super::{Model, PAGE, PAGES, Setup, Shape, budget, check, span};
use crate::window::FlushSlot;

#[test]
fn a_hit_races_an_eviction() {
    check(budget(1), 4, |model| {
        model.copy(0);
        model.race(|model| model.copy(0), &[|model| model.copy(1)]);
    });
}

#[test]
fn a_hit_races_the_reuse_of_its_id_by_another_region() {
    check(budget(1), 5, |model| {
        let other = model.with_another_region();
        model.copy(0);
        let thread = other.spawn(|other| {
            other.copy(0);
            other.window.remove_region(&other.region);
        });
        model.copy(0);
        thread.join().unwrap();
    });
}

#[test]
fn three_copies_share_two_pages() {
    check(budget(2), 3, |model| {
        model.race(
            |model| model.copy(0),
            &[|model| model.copy(2), |model| model.copy(3)],
        )
    });
}

#[test]
fn a_copy_waits_for_a_lease_and_is_woken() {
    check(budget(1), 6, |model| {
        model.race(|model| model.lease(0..1), &[|model| model.copy(1)])
    });
}

#[test]
fn a_lease_of_a_resident_slot_races_its_eviction() {
    check(budget(1), 4, |model| {
        model.copy(0);
        model.race(|model| model.lease(0..1), &[|model| model.copy(1)]);
    });
}

/// With slots of one page, the number of slot IDs alone would keep to the budget.
#[test]
fn large_slots_count_until_they_are_unmapped() {
    check(budget(5), 4, |model| {
        let other = model.with_another_region();
        model.lease(0..2);
        model.lease(2..4);
        let thread = other.spawn(|other| other.lease(0..2));
        model.window.trim();
        thread.join().unwrap();
        model.window.remove_region(&other.region);
    });
}

#[test]
fn leases_take_turns_beside_a_copy() {
    check(budget(2), 3, |model| {
        model.race(
            |model| model.lease(0..1),
            &[|model| model.lease(1..2), |model| model.copy(0)],
        )
    });
}

#[test]
fn leases_of_several_slots_do_not_block_each_other() {
    check(budget(5), 3, |model| {
        let other = model.with_another_region();
        model.copy(0);
        other.copy(0);
        let thread = other.spawn(|other| other.lease(0..2));
        model.lease(0..2);
        thread.join().unwrap();
        model.window.remove_region(&other.region);
    });
}

#[test]
fn an_uncached_slot_goes_with_its_last_lease() {
    check(
        Setup {
            cached: false,
            ..budget(2)
        },
        6,
        |model| {
            model.race(|model| model.lease(0..1), &[|model| model.lease(0..1)]);
            assert_eq!(model.pinned(), 0);
        },
    );
}

#[test]
fn trim_spares_what_is_guarded_or_leased() {
    check(budget(2), 3, |model| {
        model.copy(0);
        model.race(
            |model| model.window.trim(),
            &[|model| model.copy(0), |model| model.lease(0..1)],
        );
    });
}

#[test]
fn a_flush_finds_a_live_slot_or_none_left() {
    check(budget(1), 6, |model| {
        model.copy(0);
        let flush = |model: &Model| match model.window.slot_to_flush(Some(&model.region)) {
            FlushSlot::Readable { guard, .. } => model.touch(guard.info(), 0),
            FlushSlot::OnlyRevocable | FlushSlot::NoSlot => assert_eq!(model.pinned(), 0),
        };
        model.race(flush, &[|model| model.window.trim()]);
    });
}

#[test]
fn a_failed_slot_wakes_those_who_wait_for_it() {
    check(
        Setup {
            failures: 1,
            ..budget(1)
        },
        6,
        |model| {
            let persist = |model: &Model| model.try_copy(0).or_else(|_| model.try_copy(0)).unwrap();
            model.race(persist, &[persist]);
        },
    );
}

#[test]
fn a_refusal_shrinks_the_window_and_both_copies_finish() {
    check(
        Setup {
            capacity: 1,
            ..budget(2)
        },
        5,
        |model| model.race(|model| model.copy(0), &[|model| model.copy(2)]),
    );
}

#[test]
fn read_ahead_races_its_scan() {
    check(budget(2), 3, |model| {
        model.with_background_thread(|| {
            for at in 0..3 {
                model.use_lease(&model.take(0..3, Shape::Next(at * PAGE + 1)));
            }
        });
    });
}

#[test]
fn two_background_threads_share_one_read_ahead() {
    check(budget(1), 3, |model| {
        model.copy(3);
        let second = model.spawn(|model| crate::window::run_background(&model.window, false));
        model.with_background_thread(|| {
            model.window.read_ahead(&model.region, 0, &span(0..2));
            model.copy(0);
        });
        second.join().unwrap();
    });
}

#[test]
fn read_ahead_leaves_nothing_after_trim() {
    check(budget(2), 5, |model| {
        model.with_background_thread(|| {
            model.window.read_ahead(&model.region, 0, &span(0..2));
            model.window.trim();
            assert_eq!(model.pinned(), 0);
        });
    });
}

#[test]
fn read_ahead_leaves_nothing_after_its_region_is_removed() {
    check(budget(2), 5, |model| {
        model.with_background_thread(|| {
            model.window.read_ahead(&model.region, 0, &span(0..2));
            model.window.remove_region(&model.region);
            assert_eq!(model.pinned(), 0);
        });
    });
}

#[test]
fn a_background_thread_is_woken_to_read_ahead_and_to_give_idle_slots_back() {
    check(
        Setup {
            idle_timeout: Some(Duration::ZERO),
            ..budget(2)
        },
        3,
        |model| {
            let until_unmapped = |count| {
                let mut table = model.window.lock();
                while table.counts.unmaps < count {
                    table = model.window.wait_for_slots(table);
                }
            };
            model.with_background_thread(|| {
                model.window.read_ahead(&model.region, 0, &span(0..1));
                until_unmapped(1);
                model.copy(1);
                until_unmapped(2);
                model.lease(2..3);
                until_unmapped(3);
            });
        },
    );
}

/// The closure stands for the driver's reference to adopted memory, which must be gone when the
/// buffer's drop returns. That must also hold if a check has just found all of the memory freed.
#[test]
fn a_check_for_freed_memory_holds_nothing_after_its_region_is_removed() {
    fn race(model: &Model, freed: Range<u64>) {
        let reference = Arc::new(freed);
        let held = Arc::downgrade(&reference);
        model
            .window
            .watch(&model.region, Box::new(move || vec![(*reference).clone()]));
        let thread = model.spawn(|model| _ = model.window.release_freed());
        model.window.remove_region(&model.region);
        assert_eq!(held.strong_count(), 0);
        thread.join().unwrap();
    }
    check(budget(1), 4, |model| race(model, 0..PAGE));
    check(budget(1), 4, |model| race(model, 0..PAGES * PAGE));
}

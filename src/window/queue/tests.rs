//! The queue's rules, on a clock that the tests set.

use super::{super::budget::tests::small_budget, *};

fn cpu_lease(bytes: u64) -> Need {
    Need::Lease(User::Cpu, Amount::one_slot(bytes))
}

/// A queue in which one CPU lease of `bytes` waits while CPU leases hold 10 of their 48 pages.
fn one_waiter(bytes: u64) -> (WaitQueue, Budget, Instant) {
    let mut queue = WaitQueue::default();
    let mut budget = small_budget();
    budget.leased[User::Cpu] += Amount::one_slot(10);
    queue.join(&mut None, cpu_lease(bytes), None);
    (queue, budget, Instant::now())
}

fn room(queue: &mut WaitQueue, budget: &Budget, now: Instant) -> [Option<u64>; 2] {
    [User::Cpu, User::Nic].map(|user| {
        queue
            .ahead_of(None, user, budget, now)
            .unwrap()
            .room(budget, user)
            .map(|room| room.bytes)
    })
}

/// How long a new CPU request would be held back, at most.
fn held_for(queue: &mut WaitQueue, budget: &Budget, now: Instant) -> Option<Duration> {
    queue
        .ahead_of(None, User::Cpu, budget, now)
        .unwrap()
        .changes_at
        .map(|at| at - now)
}

/// Checks that a grace period has ended, and does what the table then does.
fn end_grace(queue: &mut WaitQueue, budget: &mut Budget, now: Instant) {
    assert!(queue.ahead_of(None, User::Cpu, budget, now).is_err());
    budget.long_leased = budget.leased;
    queue.double_grace();
}

#[test]
fn later_requests_get_only_what_a_waiter_does_not_need() {
    let (mut queue, budget, now) = one_waiter(45);
    assert_eq!(room(&mut queue, &budget, now), [None, Some(11)]);
    let (mut queue, budget, now) = one_waiter(30);
    assert_eq!(room(&mut queue, &budget, now), [Some(8), Some(16)]);
}

#[test]
fn a_waiter_steps_aside_for_long_leases_and_then_holds_the_queue_for_twice_as_long() {
    let (mut queue, mut budget, start) = one_waiter(45);
    assert_eq!(held_for(&mut queue, &budget, start), Some(GRACE));
    end_grace(&mut queue, &mut budget, start + GRACE);
    assert_eq!(room(&mut queue, &budget, start + 100 * GRACE)[0], Some(38));

    // The long-lived lease ends, but a newer one is in the way.
    budget.long_leased = Leased::default();
    let later = start + 200 * GRACE;
    assert_eq!(room(&mut queue, &budget, later)[0], None);
    assert_eq!(held_for(&mut queue, &budget, later), Some(2 * GRACE));
}

#[test]
fn later_waiters_use_the_grace_period_of_the_oldest_until_it_leaves() {
    let (mut queue, mut budget, mut now) = one_waiter(45);
    for grace in [GRACE, 2 * GRACE, 4 * GRACE] {
        // A new waiter is one page short, because of a lease that is not long-lived yet.
        let mut ticket = None;
        budget.leased[User::Cpu] += Amount::one_slot(1);
        queue.join(
            &mut ticket,
            cpu_lease(49 - budget.leased[User::Cpu].bytes),
            None,
        );
        assert_eq!(held_for(&mut queue, &budget, now), Some(grace));
        now += grace;
        end_grace(&mut queue, &mut budget, now);
        queue.leave(ticket.unwrap());
    }
    queue.join(&mut None, cpu_lease(1), None);
    queue.leave(1);
    assert_eq!(held_for(&mut queue, &budget, now), Some(GRACE));
}

#[test]
fn a_waiter_that_does_not_take_its_turn_loses_it() {
    let (mut queue, budget, start) = one_waiter(38);
    assert_eq!(room(&mut queue, &budget, start)[0], Some(0));
    assert_eq!(room(&mut queue, &budget, start + GRACE)[0], Some(38));
}

#[test]
fn a_waiter_whose_time_is_up_holds_nobody_back() {
    let (mut queue, budget, start) = one_waiter(1);
    queue.leave(1);
    queue.join(&mut None, cpu_lease(45), Some(start + GRACE / 2));
    assert_eq!(held_for(&mut queue, &budget, start), Some(GRACE / 2));
    assert_eq!(
        room(&mut queue, &budget, start + GRACE / 2),
        [Some(38), Some(46)]
    );
}

#[test]
fn a_walk_visits_few_of_many_waiters_whether_they_hold_the_queue_or_have_stepped_aside() {
    let (mut queue, mut budget, start) = one_waiter(45);
    for _ in 0..1000 {
        _ = queue.join(&mut None, cpu_lease(45), None);
    }
    let visits = |queue: &mut WaitQueue, budget: &Budget| {
        let mut visits = 0;
        let count = |_, _: &mut Waiter, _: &Ahead| {
            visits += 1;
            true
        };
        queue.walk(budget, start, count).unwrap();
        visits
    };
    assert_eq!(visits(&mut queue, &budget), 1);
    end_grace(&mut queue, &mut budget, start + GRACE);
    assert_eq!([(); 2].map(|()| visits(&mut queue, &budget)), [1001, 0]);

    // One that has stepped aside comes back when it needs less.
    assert!(queue.join(&mut Some(500), cpu_lease(30), None));
    assert_eq!(room(&mut queue, &budget, start)[0], Some(8));
}

#[test]
fn waiters_whose_time_is_up_are_passed_over_once() {
    let (mut queue, budget, start) = one_waiter(1);
    for _ in 0..1000 {
        _ = queue.join(&mut None, cpu_lease(45), Some(start));
    }
    queue.join(&mut None, cpu_lease(2), None);
    assert_eq!(room(&mut queue, &budget, start)[0], Some(35));
    assert_eq!((queue.len(), queue.contenders.len()), (1002, 2));
}

//! Requests that succeed.

use std::{
    collections::BTreeSet,
    pin::pin,
    task::{Context, Poll, Wake, Waker},
};

use super::*;

on_every_fabric!(
    whole_arrays_move_both_ways_at_every_size,
    a_table_longer_than_a_fragment_moves_as_if_in_order,
    a_region_of_many_times_the_budget_moves_within_it,
    thousands_of_requests_from_several_threads_each_notify_once,
    long_and_short_notifications_keep_their_order,
    a_small_request_passes_large_ones,
    a_large_request_passes_a_flood_of_small_ones,
    the_owner_makes_requests_of_whoever_has_notified_it,
);

fn whole_arrays_move_both_ways_at_every_size(fabric: Fabric) {
    let pair = Pair::new(fabric);
    for len in [0, 1, 64 * KIB, 64 * KIB + 1, 3 * MIB + 5] {
        let remote = pair.expose("a", len);
        let local = pair.marked(len);
        pair.run(Plan::read().whole("a", &local)).unwrap();
        assert!(contents(&local) == pattern(len), "{len}");
        let host = HostArray::from(frame_bytes(1, len));
        pair.run(Plan::write().whole("a", &host)).unwrap();
        assert!(contents(&remote) == frame_bytes(1, len), "{len}");
        pair.owner.withdraw("a").unwrap();
    }
    let counters = pair.peer.counters();
    let moved = 3 * MIB + 128 * KIB + 7;
    assert_eq!(
        (
            counters.requests,
            counters.bytes_sent,
            counters.bytes_received
        ),
        (10, moved, moved)
    );
    assert_eq!(pair.peer.info().transport, fabric.transport());
}

fn a_table_longer_than_a_fragment_moves_as_if_in_order(fabric: Fabric) {
    let pair = Pair::new(fabric);
    pair.expose("a", MIB);
    let source = pattern(MIB);
    for len in [1, 24] {
        let table = Vec::from_iter((0..30_000).map(|at| [at * 7919 % 200_000, at * 31, len]));
        let local = pair.marked(MIB);
        let mut expected = contents(&local);
        for [to, from, len] in table.iter().map(|row| row.map(|figure| figure as usize)) {
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        // The later rows win across parts too.
        let (first, second) = table.split_at(10_000);
        let plan = Plan::read()
            .rows("a", &local, rows(first))
            .rows("a", &local, rows(second));
        pair.run(plan).unwrap();
        assert!(contents(&local) == expected);
    }
}

fn a_region_of_many_times_the_budget_moves_within_it(fabric: Fabric) {
    const LEN: u64 = 24 * MIB + 3;
    let pair = Pair::new(fabric);
    let remote = pair.expose("a", LEN);
    assert_eq!(pair.gpus[0].stats().maps, 0, "exposing pins nothing");
    let local = pair.marked(LEN);
    pair.run(Plan::read().whole("a", &local)).unwrap();
    assert!(contents(&local) == pattern(LEN));
    pair.run(Plan::write().rows("a", &local, rows(&[[0, 1, LEN - 1]])))
        .unwrap();
    assert!(contents(&remote)[1..] == pattern(LEN - 1));
    for stats in pair.gpus.iter().map(Gpu::stats) {
        assert!(
            stats.peak_mapped <= stats.budget && stats.leased == 0,
            "{stats}"
        );
        // Over verbs every byte has gone directly, slot by slot.
        assert!(
            fabric == Fabric::Tcp || stats.maps > 2 * LEN / stats.budget,
            "{stats}"
        );
    }
    assert_eq!(
        pair.caller.counters().retries + pair.owner.counters().retries,
        0
    );
}

/// A region of 16 GiB is sparse on the simulator, so only its ends are filled.
#[test]
fn rows_reach_both_ends_of_16_gib_within_a_budget_of_16_mib() {
    const LEN: u64 = 16 * crate::GIB;
    const ROW: u64 = 20 * MIB;
    let pair = Pair::new(Fabric::Memory);
    let [remote, local] = [(); 2].map(|()| {
        let sim = Sim::builder().memory(LEN + 64 * MIB).build().unwrap();
        let gpu = Gpu::builder().sim(&sim).budget(16 * MIB).open().unwrap();
        gpu.alloc(LEN).unwrap()
    });
    remote
        .write_via(Route::Engine, LEN - ROW, &pattern(ROW))
        .unwrap();
    pair.owner.expose("a", &remote).unwrap();
    let table = rows(&[[0, LEN - ROW, ROW], [LEN - 100, LEN - ROW, 100]]);
    pair.run(Plan::read().rows("a", &local, table)).unwrap();
    assert!(read(&local, 0, ROW) == pattern(ROW));
    assert_eq!(read(&local, LEN - 100, 100), pattern(100));
    assert!(
        [remote, local]
            .iter()
            .all(|buffer| Gpu::of(buffer).stats().peak_mapped <= 16 * MIB)
    );
}

fn thousands_of_requests_from_several_threads_each_notify_once(fabric: Fabric) {
    const EACH: u64 = 700;
    let pair = Pair::new(fabric);
    let remote = pair.expose("a", 4 * EACH * 8);
    let local = HostArray::from(frame_bytes(1, remote.len()));
    let submit = |number: u64| {
        let plan = Plan::write().rows("a", &local, rows(&[[8 * number, 8 * number, 8]]));
        pair.peer.submit(plan.notify(number.to_le_bytes())).unwrap()
    };
    thread::scope(|scope| {
        for first in (0..4).map(|thread| thread * EACH) {
            scope.spawn(move || {
                let requests = Vec::from_iter((first..first + EACH).map(submit));
                requests
                    .iter()
                    .for_each(|request| request.wait(PATIENT).unwrap());
            });
        }
        let expected = frame_bytes(1, remote.len());
        let mut told = BTreeSet::new();
        while told.len() < 4 * EACH as usize {
            let message = pair
                .owner
                .next_notification(PATIENT)
                .unwrap()
                .unwrap()
                .message;
            let number = u64::from_le_bytes(message.try_into().unwrap());
            assert_eq!(
                read(&remote, 8 * number, 8),
                expected[8 * number as usize..][..8]
            );
            assert!(told.insert(number));
        }
    });
    assert_eq!(pair.next_message(), None);
}

fn long_and_short_notifications_keep_their_order(fabric: Fabric) {
    let pair = Pair::new(fabric);
    let lens = [4 * MIB, 1, 64 << 10, 64 << 10, 200_000, 200_001, 0, MIB, 2];
    let messages = lens.map(|len| frame_bytes(len, len));
    let notify = |message: &Vec<u8>| pair.peer.notify(message.clone()).unwrap();
    for request in messages.each_ref().map(notify) {
        request.wait(PATIENT).unwrap();
    }
    assert!(messages == lens.map(|_| pair.next_message().unwrap()));
}

fn a_small_request_passes_large_ones(fabric: Fabric) {
    let pair = Pair::new(fabric);
    pair.expose("a", MIB);
    let local = pair.marked(MIB);
    // These are far more than may be open at once, and could not all end within the test.
    let source = HostArray::from(vec![0; MIB as usize]);
    let large = Vec::from_iter((0..20_000).map(|_| pair.peer.write("a", &source).unwrap()));
    pair.expose("b", 100);
    pair.run(Plan::read().rows("b", &local, rows(&[[0, 0, 100]])))
        .unwrap();
    assert!(!large[large.len() - 1].is_done());
    assert_eq!(read(&local, 0, 100), pattern(100));
    pair.peer.close();
    assert!(large.iter().all(Request::is_done));
}

fn a_large_request_passes_a_flood_of_small_ones(fabric: Fabric) {
    let pair = Pair::new(fabric);
    pair.expose("a", 64 * KIB);
    pair.expose("b", 64 * KIB + 1);
    let source = HostArray::from(vec![0; 64 * KIB as usize]);
    let small = Vec::from_iter((0..100_000).map(|_| pair.peer.write("a", &source).unwrap()));
    pair.run(Plan::read().whole("b", &pair.marked(64 * KIB + 1)))
        .unwrap();
    assert!(!small[small.len() - 1].is_done());
    pair.peer.close();
}

fn the_owner_makes_requests_of_whoever_has_notified_it(fabric: Fabric) {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    fn block_on<T>(future: impl Future<Output = T>) -> T {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut future = pin!(future);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => thread::park(),
            }
        }
    }

    let pair = Pair::new(fabric);
    let local = pair.marked(MIB);
    pair.caller
        .expose("inbox", Exposure::new(&local).writable(true))
        .unwrap();
    for message in ["first", "second"] {
        pair.peer.notify(message).unwrap();
    }
    let next = || {
        block_on(std::future::poll_fn(|context| {
            pair.owner.poll_notification(context)
        }))
    };
    let [first, second] = [next().unwrap(), next().unwrap()];
    assert_eq!(
        [&first.message[..], &second.message],
        [&b"first"[..], b"second"]
    );
    assert_eq!(first.peer, second.peer);
    let [
        Listing {
            name,
            len: MIB,
            is_writable: true,
        },
    ] = &first.peer.names().unwrap()[..]
    else {
        panic!("the listing is wrong");
    };
    block_on(
        first
            .peer
            .write(name, &HostArray::from(pattern(MIB)))
            .unwrap(),
    )
    .unwrap();
    assert!(contents(&local) == pattern(MIB));
}

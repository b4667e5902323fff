//! Drops, cancelling, withdrawing and closing, and peers that stall or die.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::*;

on_every_fabric!(
    a_request_runs_on_when_every_handle_has_been_dropped,
    memory_is_free_once_a_call_has_taken_it_back,
    a_stalled_peer_delays_no_other_and_cannot_keep_our_memory,
    a_dead_peer_fails_its_requests_and_connecting_again_works,
    an_array_that_fails_its_check_is_never_served,
    an_owner_that_closes_has_been_notified_of_exactly_the_successes,
);

fn a_request_runs_on_when_every_handle_has_been_dropped(fabric: Fabric) {
    let Pair {
        owner,
        caller,
        peer,
        gpus,
    } = Pair::new(fabric);
    let remote = gpus[0].alloc(2 * MIB).unwrap();
    owner
        .expose("a", Exposure::new(&remote).writable(true))
        .unwrap();
    let plan = Plan::write().whole("a", &holding(&gpus[1], &pattern(2 * MIB)));
    peer.submit(plan.notify("done")).unwrap();
    drop((caller, peer));
    let notification = owner.next_notification(PATIENT).unwrap().unwrap();
    assert!(contents(&remote) == pattern(2 * MIB));
    assert_eq!(gpus[1].stats().allocated, 0);
    while notification.peer.is_connected() {
        thread::yield_now();
    }
    check_error(
        notification.peer.names(),
        "the peer has closed the connection",
    );
}

/// `free_now` fails while anything still holds the buffer.
fn memory_is_free_once_a_call_has_taken_it_back(fabric: Fabric) {
    const LEN: u64 = 9 * MIB;
    for (turn, is_read) in (0..4).flat_map(|turn| [(turn, false), (turn, true)]) {
        let pair = Pair::new(fabric);
        let remote = pair.expose("a", LEN);
        let local = pair.marked(LEN);
        let plan = if is_read { Plan::read() } else { Plan::write() };
        let requests = [(); 3].map(|()| pair.peer.submit(plan.clone().whole("a", &local)).unwrap());
        pair.peer.names().unwrap();
        match turn {
            0 => requests.iter().for_each(|request| _ = request.cancel()),
            1 => pair.caller.close(),
            2 => pair.owner.withdraw("a").unwrap(),
            _ => pair.owner.close(),
        }
        if turn >= 2 {
            remote.free_now().unwrap();
            requests
                .iter()
                .for_each(|request| _ = request.wait(PATIENT));
        }
        assert!(requests.iter().all(Request::is_done));
        local.free_now().unwrap();
        assert_eq!(pair.peer.names().is_ok(), turn % 2 == 0, "in turn {turn}");
    }
}

fn a_stalled_peer_delays_no_other_and_cannot_keep_our_memory(fabric: Fabric) {
    let pair = Pair::with(fabric, &fabric.options().timeout(10 * fabric.brief()));
    let remote = pair.expose("a", 40 * MIB);
    pair.expose("b", MIB);
    let stalled = Endpoint::new(&fabric.options()).unwrap();
    let stalled = stalled.connect(&pair.owner.ticket().unwrap()).unwrap();
    let (array, gate, checks) = stalling(&pair.marked(40 * MIB));
    let request = stalled.write("a", array).unwrap();
    // The first check comes before the request is sent, and the second after its first grant.
    checks.iter().take(2).for_each(drop);
    let stall = gate.lock().unwrap();

    let local = pair.marked(MIB);
    pair.run(Plan::read().whole("b", &local)).unwrap();
    assert!(contents(&local) == pattern(MIB));
    pair.owner.withdraw("a").unwrap();
    remote.free_now().unwrap();
    drop(stall);
    _ = request.wait(PATIENT);
    assert!(request.is_done() && pair.peer.is_connected());
}

fn a_dead_peer_fails_its_requests_and_connecting_again_works(fabric: Fabric) {
    let pair = Pair::with(fabric, &fabric.options().timeout(fabric.brief()));
    let (array, gate, _) = stalling(&holding(&pair.gpus[0], b"kept"));
    pair.owner.expose("a", array).unwrap();
    let local = pair.marked(4);
    let stall = gate.lock().unwrap();
    let [cancelled, failed] = [(); 2].map(|()| pair.peer.read("a", &local).unwrap());
    check_error(
        failed.wait(Duration::from_millis(10)),
        "for the request to end",
    );
    assert!(cancelled.cancel() && pair.peer.is_connected());
    check_error(failed.wait(PATIENT), "the peer has not answered");
    assert!(!pair.peer.is_connected());
    check_error(
        pair.run(Plan::read().whole("a", &local)),
        "the peer has not answered",
    );
    drop(stall);
    assert_eq!(contents(&local), [MARK; 4]);

    let peer = pair.caller.connect(&pair.owner.ticket().unwrap()).unwrap();
    peer.read("a", &local).unwrap().wait(PATIENT).unwrap();
    assert_eq!(contents(&local), b"kept");
}

fn an_array_that_fails_its_check_is_never_served(fabric: Fabric) {
    let pair = Pair::new(fabric);
    for len in [8, MIB] {
        let is_current = Arc::new(AtomicBool::new(true));
        let check = is_current.clone();
        let remote = holding(&pair.gpus[0], &pattern(len));
        let array = Array::from(&remote).checked_by(move || check.load(Relaxed));
        pair.owner
            .expose("a", Exposure::new(&array).writable(true))
            .unwrap();
        is_current.store(false, Relaxed);
        let local = pair.marked(len);
        for plan in [Plan::read(), Plan::write()] {
            let outcome = pair.run(plan.clone().whole("a", &local));
            check_error(
                outcome,
                "the peer cannot serve the request: the array's memory has been freed",
            );
        }
        pair.owner.withdraw("a").unwrap();
        pair.expose("a", len);
        for plan in [Plan::read(), Plan::write()] {
            check_error(pair.run(plan.whole("a", &array)), "resized or replaced");
        }
        assert!(contents(&remote) == pattern(len) && contents(&local) == vec![MARK; len as usize]);
        pair.owner.withdraw("a").unwrap();
    }
}

#[test]
fn connecting_uses_a_connection_again_only_once_nothing_else_does() {
    let Pair {
        owner,
        caller,
        peer,
        ..
    } = Pair::new(Fabric::Tcp);
    let ticket = owner.ticket().unwrap();
    let first = peer.info().local;
    let second = caller.connect(&ticket).unwrap();
    assert_ne!(second.info().local, first);
    let request = second.notify("").unwrap();
    drop(second);
    assert!(
        caller.connect(&ticket).unwrap().counters().requests == 0 && request.wait(PATIENT).is_ok()
    );
    drop(peer);
    assert_eq!(caller.connect(&ticket).unwrap().info().local, first);
}

#[test]
fn closing_delivers_the_last_notifications_and_ends_every_wait() {
    let canceller = Canceller::new().unwrap();
    let pair = Pair::with(
        Fabric::Memory,
        &Fabric::Memory.options().canceller(&canceller),
    );
    let sent =
        Vec::from_iter((0..2000).map(|number| pair.peer.notify(format!("{number}")).unwrap()));
    pair.caller.close();
    let arrived = Vec::from_iter(std::iter::from_fn(|| pair.next_message()));
    // A busy machine may not deliver them all within the second that they get.
    let confirmed = sent
        .iter()
        .take_while(|request| request.wait(Duration::ZERO).is_ok());
    assert!((1..=arrived.len()).contains(&confirmed.count()));
    assert!(
        (0..)
            .zip(arrived)
            .all(|(number, message)| message == format!("{number}").as_bytes())
    );
    check_error(pair.peer.notify("late"), "the endpoint is closed");

    let (waited, ()) = together(
        || pair.owner.next_notification(PATIENT),
        || canceller.cancel(),
    );
    check_error(waited, "the endpoint is closed");
}

fn an_owner_that_closes_has_been_notified_of_exactly_the_successes(fabric: Fabric) {
    let pair = Pair::new(fabric);
    pair.expose("a", 4 * KIB);
    let local = HostArray::from(pattern(4 * KIB));
    let write = |number: u64| {
        pair.peer
            .submit(Plan::write().whole("a", &local).notify(number.to_string()))
    };
    let (requests, first) = together(
        || Vec::from_iter((0..3000).flat_map(write)),
        || {
            let first = pair.owner.next_notification(PATIENT).unwrap().unwrap();
            first.peer.close();
            first.message
        },
    );
    let succeeded = (0..)
        .zip(requests)
        .filter(|(_, request)| request.wait(PATIENT).is_ok());
    let succeeded = Vec::from_iter(succeeded.map(|(number, _)| format!("{number}").into_bytes()));
    let told = [first]
        .into_iter()
        .chain(std::iter::from_fn(|| pair.next_message()));
    assert_eq!(Vec::from_iter(told), succeeded);
}

#[test]
fn memory_that_is_replaced_while_its_bytes_move_ends_the_connection_with_that_cause() {
    let pair = Pair::new(Fabric::Tcp);
    let checks = AtomicU64::new(0);
    let array = Array::from(&HostArray::from(pattern(8 * MIB)))
        .checked_by(move || checks.fetch_add(1, Relaxed) < 6);
    pair.owner.expose("a", array).unwrap();
    let local = pair.marked(8 * MIB);
    check_error(
        pair.run(Plan::read().whole("a", &local)),
        "replaced while bytes were moving",
    );
    assert!(
        contents(&local)
            .into_iter()
            .zip(pattern(8 * MIB))
            .all(|(found, sent)| found == sent || found == MARK)
    );
}

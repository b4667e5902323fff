//! Who gets in, what they can reach, and the limits.

use super::*;

on_every_fabric!(a_bad_request_moves_nothing_and_leaves_the_connection_usable);

fn a_bad_request_moves_nothing_and_leaves_the_connection_usable(fabric: Fabric) {
    let pair = Pair::new(fabric);
    for len in [100, MIB] {
        let remote = pair.expose("a", len);
        pair.owner.expose("constant", &remote).unwrap();
        let local = pair.marked(len);
        // Each has a good part first.
        let read = || Plan::read().notify("never").whole("a", &local);
        let write = || Plan::write().notify("never").whole("a", &local);
        let past = rows(&[[0, 0, 1], [0, len, 1], [0, 0, 1]]);
        for (plan, words) in [
            (
                read().whole("b\n", &local),
                r#"the name "b\n" is not exposed"#.into(),
            ),
            (
                write().whole("constant", &local),
                r#""constant" as read-only"#.into(),
            ),
            (
                read().rows("a", &local, past.clone()),
                format!(
                    "row 1 for \"a\" ends at byte {}, but the peer's array has only {len}",
                    len + 1
                ),
            ),
            (write().rows("a", &local, past), "row 1 for".into()),
            (
                read().rows("a", &local, rows(&[[1, 0, u64::MAX]])),
                "the local array has only".into(),
            ),
            (
                write().rows("a", &local, rows(&[[0, u64::MAX, 1]])),
                "past any array's end".into(),
            ),
            (
                write().whole("a", &pair.marked(7)),
                format!("has 7 bytes, but the peer's \"a\" has {len}"),
            ),
        ] {
            check_error(pair.run(plan), &words);
        }
        assert!(contents(&remote) == pattern(len) && contents(&local) == vec![MARK; len as usize]);
        assert_eq!(pair.next_message(), None);
        pair.run(Plan::read().whole("constant", &local)).unwrap();
        assert!(contents(&local) == pattern(len));
        ["a", "constant"]
            .iter()
            .for_each(|name| pair.owner.withdraw(name).unwrap());
    }
}

#[test]
fn a_peer_needs_this_endpoints_ticket_or_the_shared_key() {
    let pair = Pair::new(Fabric::Tcp);
    let address = pair.owner.address().unwrap().to_string();
    pair.caller
        .connect(&address)
        .unwrap()
        .notify("by key")
        .unwrap()
        .wait(PATIENT)
        .unwrap();

    let options = Fabric::Tcp.options().key(&Key::new(&[1; 32]).unwrap());
    let stranger = Endpoint::listen(&options, &Fabric::Tcp.any_port().into()).unwrap();
    check_error(stranger.connect(&address), "the peer has another key");
    let other_ticket = stranger.ticket_advertising(&address).unwrap();
    check_error(
        stranger.connect(&other_ticket),
        "good only for the endpoint that made it",
    );
    let peer = stranger.connect(&pair.owner.ticket().unwrap()).unwrap();
    peer.notify("by ticket").unwrap().wait(PATIENT).unwrap();
    let messages = [(); 2].map(|()| pair.next_message().unwrap());
    assert_eq!(messages, [&b"by key"[..], b"by ticket"]);

    let secret = &pair.owner.ticket().unwrap()[6..70];
    assert!(!format!("{:?} {peer:?}", pair.owner).contains(secret));
    check_error(
        pair.owner.ticket_advertising("0.0.0.0"),
        "name this machine",
    );
    check_error(pair.caller.ticket(), "it does not listen");
}

#[test]
fn an_endpoint_and_a_sender_tell_each_other_apart() {
    let pair = Pair::new(Fabric::Tcp);
    let words = "only one of the two ends is an endpoint";
    check_error(
        Fabric::Tcp
            .options()
            .connect_from_host(pair.owner.address().unwrap()),
        words,
    );
    let station = Station::new(Fabric::Tcp);
    check_error(pair.caller.connect(&station.address.to_string()), words);
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let pair = Pair::new(Fabric::Tcp);
    let local = HostArray::from(vec![0; 8]);
    let longest = "n".repeat(limits::NAME_LEN);
    pair.owner.expose(&longest, &local).unwrap();
    check_error(
        pair.owner.expose(&longest, &local),
        "exposed already; withdraw it first",
    );
    check_error(
        pair.owner.expose(&format!("{longest}n"), &local),
        "it has 513 bytes",
    );
    check_error(pair.owner.withdraw("b"), "is not exposed");
    check_error(
        pair.peer.notify(vec![0; limits::MESSAGE_LEN + 1]),
        "the limit is 4194304",
    );
    let table = |count| Plan::read().rows(&longest, &local, vec![Row::default(); count]);
    check_error(pair.run(table(limits::ROWS + 1)), "it has 2097153 rows");
    pair.run(table(limits::ROWS)).unwrap();

    for number in 1..limits::NAMES {
        pair.owner.expose(&number.to_string(), &local).unwrap();
    }
    check_error(pair.owner.expose("one more", &local), "which is the limit");
    assert_eq!(pair.peer.names().unwrap().len(), limits::NAMES);
}

#[test]
fn a_full_inbox_refuses_a_request_before_its_bytes_move() {
    let pair = Pair::new(Fabric::Tcp);
    let remote = pair.expose("a", 8);
    let fill = |_| pair.peer.notify(vec![0; limits::MESSAGE_LEN]).unwrap();
    for request in Vec::from_iter((0..limits::NOTIFICATION_BYTES / limits::MESSAGE_LEN).map(fill)) {
        request.wait(PATIENT).unwrap();
    }
    let write = || pair.run(Plan::write().whole("a", &pair.marked(8)).notify("x"));
    check_error(write(), "that its program has not taken");
    assert_eq!(contents(&remote), pattern(8));
    pair.next_message().unwrap();
    write().unwrap();
}

//! Two ends that keep to the protocol.

use std::{io, panic::AssertUnwindSafe};

use proptest::prelude::*;

use super::*;

fn transfer(source: &Host, target: &Host) -> (Report, Report) {
    let (mut sender, mut receiver) = connect(source, target);
    let (sent, received) = together(
        move || source.send(&mut sender).unwrap(),
        move || target.receive(&mut receiver).unwrap(),
    );
    target.check_arrived();
    source.check_released();
    target.check_released();
    (sent, received)
}

/// A mode, a budget in pages, an offset, and how many pages the NIC will take.
fn side() -> impl Strategy<Value = (Mode, u64, u64, Option<u64>)> {
    let mode = prop_oneof![2 => Just(Mode::Direct), 1 => Just(Mode::Staged), 1 => Just(Mode::Host), 1 => Just(Mode::Auto)];
    (
        mode,
        prop_oneof![1..5u64, 5..100u64],
        0..2 * PAGE,
        prop::option::of(1..12u64),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::seeded(4) })]

    #[test]
    fn any_two_sides_agree(sides in [side(), side()], len in prop_oneof![1 => 0..3u64, 8 => 0..3 * MIB]) {
        let [source, target] = sides.map(|(mode, pages, offset, limit)| {
            let host = Host::new(mode, pages, offset, len);
            host.nic.state().limit = limit.map(|pages| pages * PAGE);
            host
        });
        let (sent, received) = transfer(&source.filled(), &target);
        prop_assert_eq!((sent.len, received.len), (len, len));
    }
}

#[test]
fn long_parts_fill_the_send_queue_and_no_more() {
    let [source, target] = [5, 6].map(|offset| Host::new(Mode::Direct, 3000, offset, 48 * MIB));
    transfer(&source.filled(), &target);
}

#[test]
fn both_ends_can_share_one_budget() {
    let sim = Sim::new().unwrap();
    let builder = Gpu::builder().budget(16 * PAGE);
    let [source, target] =
        [1, 2].map(|offset| Host::on(&sim, builder.clone(), Mode::Direct, offset, 4 * MIB));
    transfer(&source.filled(), &target);
}

#[test]
fn a_nic_that_cannot_reach_the_gpu_stages_through_the_host_and_says_so() {
    let [source, target] = [1, 2].map(|offset| Host::new(Mode::Auto, 16, offset, MIB));
    target.nic.state().is_blind = true;
    target.nic.state().limit = Some(30 * KIB);
    let (sent, received) = transfer(&source.filled(), &target);
    assert_eq!((sent.path, received.path), (Path::Pointer, Path::HostRing));
}

#[test]
fn an_error_before_the_transfer_leaves_the_connection_usable() {
    let source = Host::new(Mode::Direct, 16, 1, MIB).filled();
    let target = Host::new(Mode::Direct, 16, 2, MIB);
    let (mut sender, mut receiver) = connect(&source, &target);
    let flag = target.buffer.lease(0..64).unwrap();
    assert!(matches!(
        sender.send(&source.buffer, 0..2 * MIB),
        Err(Error::Gpu(crate::Error::OutOfBounds { .. }))
    ));
    let misaligned =
        receiver.receive_with(&target.buffer, .., Incoming::new().publish_u32(&flag, 1, 1));
    assert!(matches!(
        misaligned,
        Err(Error::Gpu(crate::Error::Misaligned { .. }))
    ));
    source.nic.state().is_blind = true;
    check_error(
        sender.send(&source.buffer, ..),
        "dma-buf support or nvidia-peermem",
    );
    source.nic.state().is_blind = false;

    let send = || source.send(&mut sender).unwrap();
    together(send, || target.receive(&mut receiver).unwrap());
    target.check_arrived();
}

#[test]
fn ranges_arrive_in_order_and_the_flag_comes_last() {
    for mode in [Mode::Direct, Mode::Staged] {
        let source = Host::new(mode, 16, 1, MIB).filled();
        let target = Host::new(mode, 24, 77, MIB);
        let (mut sender, mut receiver) = connect(&source, &target);
        let flag = target.gpu.alloc(4).unwrap().lease(..).unwrap();
        let expected = pattern(MIB);
        let mut confirmed = 1;
        let mut consumed = 77;
        let mut calls = 0;
        let send = || {
            let how = Outgoing::new().tag(42).on_delivery(|range| {
                assert_eq!(std::mem::replace(&mut confirmed, range.end), range.start);
                Ok(())
            });
            sender
                .send_with(&source.buffer, source.range.clone(), how)
                .unwrap();
            drop(sender);
        };
        let how = Incoming::new()
            .publish_u32(&flag, 0, 9)
            .on_delivery(|range| {
                assert_eq!((range.start, flag.load_u32(0)?), (consumed, 0));
                assert!(
                    target.contents()[77..range.end as usize]
                        == expected[..range.end as usize - 77]
                );
                consumed = range.end;
                calls += 1;
                Ok(())
            });
        let ((), report) = together(send, || {
            receiver.receive_with(&target.buffer, target.range.clone(), how)
        });
        assert_eq!((report.unwrap().tag, flag.load_u32(0).unwrap()), (42, 9));
        assert_eq!((confirmed, consumed), (source.range.end, target.range.end));
        assert!(calls > 4);
        assert_eq!(
            [receiver.offer().unwrap(), receiver.offer().unwrap()],
            [None; 2]
        );
    }
}

#[test]
fn a_callback_that_fails_or_panics_stops_both_sides_in_order() {
    for panics in [false, true] {
        let source = Host::new(Mode::Direct, 8, 0, MIB).filled();
        let target = Host::new(Mode::Direct, 8, 0, MIB);
        let (mut sender, mut receiver) = connect(&source, &target);
        let flag = target.gpu.alloc(4).unwrap().lease(..).unwrap();
        let how = Incoming::new()
            .publish_u32(&flag, 0, 1)
            .on_delivery(|range| match range.end {
                ..=PAGE => Ok(()),
                _ if panics => panic!("the consumer"),
                _ => Err(io::Error::other("disk full")),
            });
        let receive = AssertUnwindSafe(|| receiver.receive_with(&target.buffer, 0..MIB, how));
        let (sent, received) = together(
            || source.send(&mut sender),
            || std::panic::catch_unwind(receive),
        );
        assert!(
            matches!(
                sent,
                Err(Error::Transfer {
                    delivered: ..=PAGE,
                    ..
                })
            ),
            "{sent:?}"
        );
        let text = received
            .ok()
            .map(|received| received.unwrap_err().to_string());
        assert_eq!(text.is_none(), panics);
        assert!(text.is_none_or(
            |text| text.contains("first 131072 of 1048576") && text.contains("disk full")
        ));
        assert!(matches!(receiver.offer(), Err(Error::Ended)));
        assert_eq!(flag.load_u32(0).unwrap(), 0);
        source.check_released();
        target.check_released();
    }
}

#[test]
fn a_registration_that_fails_midway_is_told_to_the_peer() {
    let source = Host::new(Mode::Direct, 8, 0, MIB).filled();
    let target = Host::new(Mode::Auto, 8, 0, MIB);
    source.nic.state().fails_after = Some(9);
    let (mut sender, mut receiver) = connect(&source, &target);
    let (sent, received) = together(
        || source.send(&mut sender),
        || target.receive(&mut receiver),
    );
    assert!(matches!(sent.unwrap_err().reason(), Error::Gpu(_)));
    let Err(Error::Transfer {
        delivered, cause, ..
    }) = received
    else {
        panic!("{received:?}")
    };
    assert!(
        matches!(*cause, Error::PeerFailed { .. }) && delivered > 0,
        "{cause}"
    );
    assert!(target.contents()[..delivered as usize] == pattern(delivered));
    source.check_released();
    target.check_released();
}

#[test]
fn a_ring_serves_a_sender_that_knows_only_its_address_and_key() {
    for (is_blind, path) in [(false, Path::GpuRing), (true, Path::HostRing)] {
        let sensor = Host::new(Mode::Direct, 16, 0, 1000).filled();
        let target = Host::new(Mode::Staged, 16, 3, 1000);
        target.nic.state().is_blind = is_blind;
        let mut ring = Ring::best_available(&target.gpu, 2000, target.nic.clone()).unwrap();
        assert_eq!(ring.path(), path);
        assert_eq!(
            target.nic.reach(ring.rkey()),
            Some(ring.address()..ring.address() + 2000)
        );

        let frame = sensor
            .buffer
            .register(.., sensor.nic.clone())
            .unwrap()
            .lease(0..1000)
            .unwrap();
        let bytes = sensor
            .nic
            .read(frame.lkey(), frame.address(), 1000)
            .unwrap();
        target
            .nic
            .write(ring.rkey(), ring.address() + 500, &bytes)
            .unwrap();

        assert!(
            ring.unload(1500..2001, &target.buffer, 0).is_err()
                && ring.unload(.., &target.buffer, 0).is_err()
        );
        assert!(ring.load(1999, &target.buffer, 0..2).is_err());
        ring.unload(500..1500, &target.buffer, 3).unwrap();
        target.check_arrived();
        drop(ring);
        target.check_released();
    }
}

#[test]
fn small_transfers_are_registered_once_and_a_passing_failure_does_not_last() {
    let [source, target] = [1, 2].map(|offset| Host::new(Mode::Auto, 64, offset, MIB));
    let source = source.filled();
    let (mut sender, mut receiver) = connect(&source, &target);
    let mut exchange = |len| {
        let send = || sender.send(&source.buffer, 1..1 + len).unwrap().path;
        together(send, || {
            receiver.receive(&target.buffer, 2..2 + len).unwrap().path
        })
    };
    target.nic.state().is_blind = true;
    assert_eq!(exchange(4 * KIB), (Path::GpuRing, Path::HostRing));
    (0..2000).for_each(|_| _ = exchange(4 * KIB));
    assert_eq!(
        [&source, &target].map(|host| host.nic.state().last_key),
        [1, 1]
    );

    assert_eq!(exchange(MIB).1, Path::HostRing);
    target.nic.state().is_blind = false;
    for (len, recovered) in [(MIB, Path::Pointer), (4 * KIB, Path::GpuRing)] {
        while exchange(len).1 != recovered {
            thread::sleep(Duration::from_millis(20));
        }
    }
    target.check_arrived();
}

#[test]
fn each_path_that_fails_gives_its_own_cause() {
    let source = Host::new(Mode::Auto, 64, 0, MIB);
    let target = Host::new(Mode::Auto, 64, 0, MIB);
    let (mut sender, _receiver) = connect(&source, &target);
    source.nic.state().is_blind = true;
    source.nic.state().limit = Some(0);
    let error = sender.send(&source.buffer, ..).unwrap_err().to_string();
    let causes = [
        "[direct] registering with the NIC failed: Bad address",
        "[gpu-ring] ",
        "[host-ring] ",
        "ulimit -l",
    ];
    assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
}

#[test]
fn host_bytes_can_be_declined_and_then_taken_into_a_longer_range() {
    let target = Host::new(Mode::Auto, 16, 5, MIB);
    let (near, far) = Cable::pair(&Arc::default(), &target.nic);
    let send = || {
        let mut sender = sender(near, None, &target.settings).unwrap();
        assert!(matches!(
            sender.send_bytes(b"unwanted"),
            Err(Error::Declined)
        ));
        assert_eq!(
            sender.send_bytes(&pattern(MIB)).unwrap().path,
            Path::HostRing
        );
        let error = sender
            .send_from(&b"short"[..], 6, Outgoing::new())
            .unwrap_err();
        assert!(matches!(error.reason(), Error::Callback { .. }), "{error}");
    };
    together(send, || {
        let mut receiver = target.receiver(far).unwrap();
        receiver.decline().unwrap();
        let mut receive =
            || receiver.receive_with(&target.buffer, 5.., Incoming::new().allow_shorter());
        assert_eq!(receive().unwrap().len, MIB);
        assert!(matches!(
            receive().unwrap_err().reason(),
            Error::PeerFailed { .. }
        ));
    });
    target.check_arrived();
    target.check_released();
}

#[test]
fn every_wait_can_be_cancelled() {
    let cancelled = |wait: &(dyn Fn(&mut Sender, &mut Receiver, &Host) -> Error + Sync)| {
        let mut host = Host::new(Mode::Direct, 8, 0, MIB);
        let canceller = Canceller::new().unwrap();
        host.settings.canceller = Some(canceller.clone());
        let (mut sender, mut receiver) = connect(&host, &host);
        let cancel = || {
            thread::sleep(Duration::from_millis(20));
            canceller.cancel();
        };
        let ((), error) = together(cancel, || wait(&mut sender, &mut receiver, &host));
        assert!(matches!(error.reason(), Error::Cancelled), "{error}");
    };
    cancelled(&|sender, _, host| sender.send(&host.buffer, ..).unwrap_err());
    cancelled(&|_, receiver, _| receiver.offer().unwrap_err());
    cancelled(&|_, receiver, host| {
        let registered = host.buffer.register(.., host.nic.clone()).unwrap();
        let _all_the_room = [0, 3 * PAGE].map(|at| registered.lease(at..at + 3 * PAGE).unwrap());
        receiver.receive(&host.buffer, ..).unwrap_err()
    });
    cancelled(&|_, _, host| host.listen(Switch::new()).accept(PATIENT).unwrap_err());
    cancelled(&|_, _, host| {
        let (ours, _silent) = host.cable();
        host.sender(ours).unwrap_err()
    });
}

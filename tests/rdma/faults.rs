//! Peers that die, stall or disagree. The library's own tests cover malformed messages.

use std::{
    io,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use gdr_window::{
    MIB,
    rdma::{Error, Incoming, Outgoing, Result},
};
use rustix::process::Signal;

use crate::rig::{Side, TIMEOUT, address, alone, apart, both, options, raise};

const LEN: u64 = 32 * MIB;
/// Where a side fails.
const MIDWAY: u64 = 8 * MIB;

/// A callback that signals its own process midway.
fn signal_midway(signal: Signal) -> impl FnMut(Range<u64>) -> io::Result<()> {
    move |range| {
        if range.end >= MIDWAY {
            raise(signal);
        }
        Ok(())
    }
}

/// Checks that a transfer failed about midway, and returns how far it came and why.
fn failed_midway<T: std::fmt::Debug>(outcome: Result<T>) -> (u64, Error) {
    match outcome.unwrap_err() {
        Error::Transfer {
            delivered,
            len: LEN,
            cause,
            ..
        } if delivered.abs_diff(MIDWAY) <= 4 * MIB => (delivered, *cause),
        other => panic!("{other}"),
    }
}

fn receive_from_a_failing_sender(
    port: u16,
    signal: Signal,
    timeout: Duration,
    is_right: fn(&Error) -> bool,
) {
    let receiver = || {
        let side = Side::new(6 * MIB, 7, LEN);
        let mut receiver = side.accept(options().timeout(timeout), port);
        let (delivered, cause) = failed_midway(receiver.receive(&side.buffer, side.range.clone()));
        assert!(is_right(&cause), "{cause}");
        side.check(delivered);
        side.check_released();
        assert!(matches!(receiver.offer(), Err(Error::Ended)));
    };
    let sender = || {
        let side = Side::new(4 * MIB, 9, LEN).filled();
        let mut sender = options().connect(&side.gpu, address(port)).unwrap();
        _ = sender.send_with(
            &side.buffer,
            side.range.clone(),
            Outgoing::new().on_delivery(signal_midway(signal)),
        );
    };
    if let Some([receiver, _sender]) = apart(receiver, sender) {
        receiver.expect_success();
    }
}

fn is_gone(error: &Error) -> bool {
    matches!(error, Error::Disconnected | Error::Completion { .. })
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sender_is_killed() {
    receive_from_a_failing_sender(7511, Signal::KILL, TIMEOUT, is_gone);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sender_stalls() {
    let is_late = |error: &Error| matches!(error, Error::TimedOut { .. });
    receive_from_a_failing_sender(7512, Signal::STOP, Duration::from_secs(15), is_late);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_receiver_is_killed() {
    let receiver = || {
        let side = Side::new(6 * MIB, 7, LEN);
        let how = Incoming::new().on_delivery(signal_midway(Signal::KILL));
        _ = side
            .accept(options(), 7513)
            .receive_with(&side.buffer, side.range.clone(), how);
    };
    let sender = || {
        let side = Side::new(4 * MIB, 9, LEN).filled();
        let mut sender = options().connect(&side.gpu, address(7513)).unwrap();
        let (_, cause) = failed_midway(sender.send(&side.buffer, side.range.clone()));
        assert!(is_gone(&cause), "{cause}");
        side.check_released();
    };
    if let Some([_receiver, sender]) = apart(receiver, sender) {
        sender.expect_success();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sizes_differ() {
    let check = |error: Error, side: &Side| {
        assert!(
            matches!(
                error.reason(),
                Error::SizeMismatch {
                    offered: 1000,
                    expected: 999,
                    ..
                }
            ),
            "{error}"
        );
        side.check_released();
    };
    let receiver = || {
        let side = Side::new(MIB, 0, 999);
        check(
            side.accept(options(), 7514)
                .receive(&side.buffer, 0..999)
                .unwrap_err(),
            &side,
        );
    };
    let sender = || {
        let side = Side::new(MIB, 0, 1000);
        check(
            options()
                .connect(&side.gpu, address(7514))
                .unwrap()
                .send(&side.buffer, 0..1000)
                .unwrap_err(),
            &side,
        );
    };
    both(receiver, sender);
}

/// Each side refuses such a range before the peer hears of it, so the connection stays usable.
#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_range_is_registered_with_another_connection() {
    alone(|| {
        let source = Side::new(MIB, 0, MIB).filled();
        let target = Side::new(MIB, 0, MIB);
        let address = address(7515);
        let listener = options().listen(&target.gpu, address).unwrap();
        let check = |error: Error| {
            assert!(
                error
                    .to_string()
                    .contains("this connection's `registrar()`"),
                "{error}"
            )
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let [other, mut sender] =
                    [(); 2].map(|()| options().connect(&source.gpu, address).unwrap());
                let register = |registrar| source.buffer.register(0..MIB, registrar).unwrap();
                check(
                    sender
                        .send_registered(&register(other.registrar()))
                        .unwrap_err(),
                );
                sender
                    .send_registered(&register(sender.registrar()))
                    .unwrap();
            });
            let [other, mut receiver] = [(); 2].map(|()| listener.accept(TIMEOUT).unwrap());
            let register = |registrar| target.buffer.register(0..MIB, registrar).unwrap();
            check(
                receiver
                    .receive_registered(&register(other.registrar()))
                    .unwrap_err(),
            );
            receiver
                .receive_registered(&register(receiver.registrar()))
                .unwrap();
        });
        target.check(MIB);
        source.check_released();
        target.check_released();
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn nobody_listens_or_nobody_accepts() {
    let side = Side::new(MIB, 0, 1);
    let address = address(7516);
    let error = options().connect(&side.gpu, address).unwrap_err();
    assert!(
        error.to_string().contains("nothing listens there"),
        "{error}"
    );

    let listener = options().listen(&side.gpu, address).unwrap();
    let timeout = Duration::from_millis(500);
    let started = Instant::now();
    let error = options()
        .timeout(timeout)
        .connect(&side.gpu, address)
        .unwrap_err();
    assert!(
        matches!(error, Error::Connect { .. }) && started.elapsed() >= timeout,
        "{error}"
    );
    // The request that was given up costs one error, and the listener still serves.
    assert!(listener.accept(Duration::from_secs(1)).is_err());
    thread::scope(|scope| {
        scope.spawn(|| options().connect(&side.gpu, address).unwrap());
        assert_eq!(listener.accept(TIMEOUT).unwrap().offer().unwrap(), None);
    });
}

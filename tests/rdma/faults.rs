//! Peers that die, stall or disagree. The library's own tests cover malformed messages.

use std::{
    io,
    ops::Range,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use gdr_window::{
    MIB,
    rdma::{Error, Incoming, Outgoing, Result},
};
use rustix::process::{Signal, getpid, kill_process};

use crate::rig::{Side, TIMEOUT, address, apart, both, options};

const LEN: u64 = 32 * MIB;
/// Where a side fails.
const MIDWAY: u64 = 8 * MIB;

/// A callback that signals its own process midway.
fn signal_midway(signal: Signal) -> impl FnMut(Range<u64>) -> io::Result<()> {
    move |range| if range.end < MIDWAY { Ok(()) } else { Ok(kill_process(getpid(), signal)?) }
}

/// Checks that a transfer failed about midway, and returns how far it came and why.
fn failed_midway<T: std::fmt::Debug>(outcome: Result<T>) -> (u64, Error) {
    match outcome.unwrap_err() {
        Error::Transfer { delivered, len: LEN, cause, .. } if delivered.abs_diff(MIDWAY) <= 4 * MIB => {
            (delivered, *cause)
        }
        other => panic!("{other}"),
    }
}

fn receive_from_a_failing_sender(
    test: &str,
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
    if let Some([receiver, _sender]) = apart(test, receiver, sender) {
        receiver.expect_success();
    }
}

fn is_gone(error: &Error) -> bool {
    matches!(error, Error::Disconnected | Error::Completion { .. })
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sender_is_killed() {
    receive_from_a_failing_sender("faults::the_sender_is_killed", 7511, Signal::KILL, TIMEOUT, is_gone);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sender_stalls() {
    let is_late = |error: &Error| matches!(error, Error::TimedOut { .. });
    receive_from_a_failing_sender(
        "faults::the_sender_stalls",
        7512,
        Signal::STOP,
        Duration::from_secs(15),
        is_late,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_receiver_is_killed() {
    let receiver = || {
        let side = Side::new(6 * MIB, 7, LEN);
        let how = Incoming::new().on_delivery(signal_midway(Signal::KILL));
        _ = side.accept(options(), 7513).receive_with(&side.buffer, side.range.clone(), how);
    };
    let sender = || {
        let side = Side::new(4 * MIB, 9, LEN).filled();
        let mut sender = options().connect(&side.gpu, address(7513)).unwrap();
        let (_, cause) = failed_midway(sender.send(&side.buffer, side.range.clone()));
        assert!(is_gone(&cause), "{cause}");
        side.check_released();
    };
    if let Some([_receiver, sender]) = apart("faults::the_receiver_is_killed", receiver, sender) {
        sender.expect_success();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn the_sizes_differ() {
    let check = |error: Error, side: &Side| {
        assert!(
            matches!(error.reason(), Error::SizeMismatch { offered: 1000, expected: 999, .. }),
            "{error}"
        );
        side.check_released();
    };
    let receiver = || {
        let side = Side::new(MIB, 0, 999);
        check(side.accept(options(), 7514).receive(&side.buffer, 0..999).unwrap_err(), &side);
    };
    let sender = || {
        let side = Side::new(MIB, 0, 1000);
        check(
            options().connect(&side.gpu, address(7514)).unwrap().send(&side.buffer, 0..1000).unwrap_err(),
            &side,
        );
    };
    both("faults::the_sizes_differ", receiver, sender);
}

/// The receiver grants keys of another connection's protection domain, so its NIC refuses them.
#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_write_completes_in_error() {
    let (source, target, address) = (Side::new(MIB, 0, MIB).filled(), Side::new(MIB, 0, MIB), address(7515));
    let listener = options().listen(&target.gpu, address).unwrap();
    let (done, wait) = mpsc::channel();
    thread::scope(|scope| {
        let (source, connect) = (&source, || options().connect(&source.gpu, address).unwrap());
        scope.spawn(move || {
            let (_other, mut sender) = (connect(), connect());
            done.send(sender.send(&source.buffer, 0..MIB).unwrap_err()).unwrap();
        });
        let (other, mut receiver) = (listener.accept(TIMEOUT).unwrap(), listener.accept(TIMEOUT).unwrap());
        let foreign = target.buffer.register(0..MIB, other.registrar()).unwrap();
        let error = receiver.receive_registered(&foreign).unwrap_err();
        assert!(matches!(error, Error::Transfer { delivered: 0, .. }), "{error}");
        let error = wait.recv().unwrap();
        assert!(matches!(error, Error::Transfer { delivered: 0, .. }) && is_gone(error.reason()), "{error}");
    });
    let mut first = [1; 64];
    target.sim.read(target.buffer.device_ptr(), &mut first).unwrap();
    assert_eq!((first, source.gpu.stats().mapped, target.gpu.stats().mapped), ([0; 64], 0, 0));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn nobody_listens_or_nobody_accepts() {
    let (side, address) = (Side::new(MIB, 0, 1), address(7516));
    let error = options().connect(&side.gpu, address).unwrap_err();
    assert!(error.to_string().contains("nothing listens there"), "{error}");

    let listener = options().listen(&side.gpu, address).unwrap();
    let (timeout, started) = (Duration::from_millis(500), Instant::now());
    let error = options().timeout(timeout).connect(&side.gpu, address).unwrap_err();
    assert!(matches!(error, Error::Connect { .. }) && started.elapsed() >= timeout, "{error}");
    // The request that was given up costs one error, and the listener still serves.
    assert!(listener.accept(Duration::from_secs(1)).is_err());
    thread::scope(|scope| {
        scope.spawn(|| options().connect(&side.gpu, address).unwrap());
        assert_eq!(listener.accept(TIMEOUT).unwrap().offer().unwrap(), None);
    });
}

//! Transfers that succeed.

use std::{net::Ipv4Addr, thread, time::Duration};

use gdr_window::{
    KIB, MIB,
    rdma::{Error, Incoming, Mode, Options, Outgoing, Path},
    sim::Sim,
};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{
    rig::{Side, TIMEOUT, address, both, options, vm_pin},
    support::effort::scaled,
};

/// Moves `len` bytes between two processes, at odd offsets, under budgets of 6 and 4 MiB.
fn transfer(
    port: u16,
    len: u64,
    (mode, path): (Mode, Path),
    prepare: fn() -> Sim,
    check: fn(&Side),
) {
    let finish = |side: &Side| {
        side.check_released();
        check(side);
    };
    let receiver = || {
        let side = Side::on(prepare(), 6 * MIB, 70_001, len);
        let report = side
            .accept(options().mode(mode), port)
            .receive(&side.buffer, side.range.clone())
            .unwrap();
        assert_eq!((report.len, report.path), (len, path));
        side.check(len);
        finish(&side);
    };
    let sender = || {
        let side = Side::on(prepare(), 4 * MIB, 12_345, len).filled();
        let mut sender = options()
            .mode(mode)
            .connect(&side.gpu, address(port))
            .unwrap();
        assert_eq!(
            sender.send(&side.buffer, side.range.clone()).unwrap().path,
            path
        );
        assert!(
            vm_pin() > 0,
            "VmPin does not show the connection's own registration"
        );
        drop(sender);
        finish(&side);
    };
    both(receiver, sender);
}

/// Several times either side's budget.
fn long_len() -> u64 {
    scaled(24 * MIB, 128 * MIB)
}

fn a4000() -> Sim {
    Sim::new().unwrap()
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn both_sides_slide() {
    let slid = |side: &Side| {
        let stats = side.gpu.stats();
        assert!(
            stats.maps > long_len() / MIB && stats.engine_bytes == 0,
            "{stats}"
        );
    };
    transfer(7501, long_len(), (Mode::Auto, Path::Pointer), a4000, slid);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn both_sides_stage() {
    let once = |side: &Side| assert_eq!(side.gpu.stats().maps, 1);
    transfer(7502, long_len(), (Mode::Staged, Path::GpuRing), a4000, once);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn gpus_that_cannot_pin() {
    let geforce = || Sim::builder().can_pin(false).build().unwrap();
    let never = |side: &Side| assert_eq!(side.gpu.stats().maps, 0);
    transfer(
        7503,
        32 * MIB + 1,
        (Mode::Auto, Path::HostRing),
        geforce,
        never,
    );
}

/// Becomes a user for whom the kernel pins no more than 1 MiB.
fn under_memlock() -> Sim {
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current: Some(MIB),
            maximum: Some(MIB),
        },
    )
    .unwrap();
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
    a4000()
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn memlock_shrinks_the_window() {
    let refused = |side: &Side| assert!(side.gpu.stats().refusals > 0, "{}", side.gpu.stats());
    transfer(
        7504,
        long_len(),
        (Mode::Direct, Path::Pointer),
        under_memlock,
        refused,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn memlock_shrinks_the_staging_ring() {
    let refused = |side: &Side| assert!(side.gpu.stats().refusals > 0, "{}", side.gpu.stats());
    transfer(
        7505,
        8 * MIB,
        (Mode::Staged, Path::GpuRing),
        under_memlock,
        refused,
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn one_connection_carries_frames_with_flags() {
    const FRAMES: u64 = 200;
    const FRAME: u64 = 20 * KIB + 1;
    let frame = |side: &Side, index: u64| {
        side.range.start + index * FRAME..side.range.start + (index + 1) * FRAME
    };
    let receiver = || {
        let side = Side::new(6 * MIB, 3, FRAMES * FRAME);
        let doorbell = side.gpu.alloc(8).unwrap().lease(..).unwrap();
        let mut receiver = side.accept(options().mode(Mode::Direct), 7506);
        let idle = vm_pin();
        let mut count = 0;
        while let Some(offer) = receiver.offer().unwrap() {
            assert_eq!((offer.tag, offer.len), (count, FRAME));
            count += 1;
            let how = Incoming::new().publish_u64(&doorbell, 0, count);
            receiver
                .receive_with(&side.buffer, frame(&side, offer.tag), how)
                .unwrap();
            assert_eq!(doorbell.load_u64(0).unwrap(), count);
            // After the last one, the sender's BYE may have been read too, which frees the message
            // buffers.
            assert!(
                vm_pin() == idle || (count, vm_pin()) == (FRAMES, 0),
                "{} KiB are pinned",
                vm_pin()
            );
        }
        assert_eq!(count, FRAMES);
        side.check(FRAMES * FRAME);
    };
    let sender = || {
        let side = Side::new(4 * MIB, 5, FRAMES * FRAME).filled();
        let mut sender = options()
            .mode(Mode::Staged)
            .connect(&side.gpu, address(7506))
            .unwrap();
        for index in 0..FRAMES {
            sender
                .send_with(
                    &side.buffer,
                    frame(&side, index),
                    Outgoing::new().tag(index),
                )
                .unwrap();
        }
    };
    both(receiver, sender);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn receivers_share_a_listener_and_outlive_it() {
    let source = Side::new(4 * MIB, 1, 3 * MIB).filled();
    let address = address(7507);
    let targets = [2, 3, 4].map(|offset| Side::new(MIB, offset, 3 * MIB));
    let listener = options().listen(&targets[0].gpu, address).unwrap();
    assert!(matches!(
        listener.accept(Duration::from_millis(20)),
        Err(Error::TimedOut { .. })
    ));
    assert!(matches!(
        options().listen(&source.gpu, address),
        Err(Error::Listen { .. })
    ));
    thread::scope(|scope| {
        for _ in &targets {
            let send = || {
                options()
                    .connect(&source.gpu, address)?
                    .send(&source.buffer, source.range.clone())
            };
            scope.spawn(move || send().unwrap());
        }
        let receivers = [(); 3].map(|()| listener.accept(TIMEOUT).unwrap());
        drop(listener);
        for (mut receiver, target) in receivers.into_iter().zip(&targets) {
            scope.spawn(move || {
                receiver
                    .receive(&target.buffer, target.range.clone())
                    .unwrap();
                assert_eq!(receiver.offer().unwrap(), None);
                target.check(3 * MIB);
            });
        }
    });
}

#[test]
fn bad_settings_are_refused_before_any_device_is_needed() {
    let side = Side::new(MIB, 0, 1);
    for (options, port, word) in [
        (Options::new(), 0, "port 0"),
        (Options::new().timeout(Duration::ZERO), 7471, "timeout"),
        (Options::new().ring_len(1), 7471, "ring length"),
        (Options::new().ring_len(u64::MAX), 7471, "ring length"),
    ] {
        let error = options
            .listen(&side.gpu, (Ipv4Addr::LOCALHOST, port).into())
            .unwrap_err();
        assert!(
            matches!(error, Error::Gpu(_)) && error.to_string().contains(word),
            "{error}"
        );
    }
}

//! Peers that hang or stay idle must not take the BAR1 that a healthy one needs.

use super::{service::*, *};
use crate::GIB;

/// Lets scripted peers begin transfers of `len` bytes and hang. Then a healthy sender sends 1 MiB,
/// whose path it returns.
fn healthy_after_hung(mut service: Service, hung: usize, len: u64) -> Path {
    let buffer = service.gpu.alloc(hung as u64 * len + MIB).unwrap();
    let network = service.network.clone();
    let peers: Vec<_> = (0..hung as u64)
        .map(|index| {
            let peer = network.script(&[Message::Offer { len, tag: 0 }]);
            expect_event!(service, Event::Connected { .. });
            expect_event!(service, Event::Offered { connection, .. });
            service
                .server
                .receive(connection, &buffer, MIB + index * len..)
                .unwrap();
            service.expect_quiet();
            peer
        })
        .collect();
    let (sender, path) = together(
        || {
            let mut sender = network.sender();
            sender.send_bytes(&pattern(MIB)).map(|_| sender).unwrap()
        },
        || {
            expect_event!(service, Event::Connected { .. });
            expect_event!(service, Event::Offered { connection, .. });
            service.server.receive(connection, &buffer, ..MIB).unwrap();
            expect_event!(service, Event::Received { report, .. });
            report.path
        },
    );
    assert!(read(&buffer, 0, MIB) == pattern(MIB));
    drop((peers, sender));
    for _ in 0..=hung {
        expect_event!(service, Event::Closed { .. });
    }
    service.check_released();
    path
}

/// A server with the default settings, on an RTX A4000.
fn a4000(mode: Mode, builder: GpuBuilder) -> Service {
    let gpu = builder.sim(&Sim::new().unwrap()).open().unwrap();
    Service::on(
        gpu,
        &Settings {
            mode,
            ..Settings::default()
        },
    )
}

#[test]
fn two_hung_senders_leave_room_for_a_direct_transfer() {
    for mode in [Mode::Direct, Mode::Auto] {
        let service = a4000(mode, Gpu::builder());
        assert_eq!(healthy_after_hung(service, 2, GIB), Path::Pointer);
    }
}

#[test]
fn when_hung_senders_hold_all_the_room_a_transfer_goes_through_the_host() {
    let service = Service::new(16 * PAGE, &settings(Mode::Auto));
    assert_eq!(healthy_after_hung(service, 16, 4 * MIB), Path::HostRing);
}

#[test]
fn staging_rings_leave_room_and_then_move_to_the_host() {
    for (mode, path) in [(Mode::Auto, Path::Pointer), (Mode::Staged, Path::HostRing)] {
        let service = a4000(mode, Gpu::builder().budget(32 * MIB));
        assert_eq!(healthy_after_hung(service, 3, 4 * KIB), path);
    }
}

#[test]
fn a_side_that_waits_for_its_peer_leases_nothing() {
    let mut host = Host::new(Mode::Direct, 64, 0, 64 * MIB);
    host.settings.canceller = Some(Canceller::new().unwrap());
    let (mut sender, silent_receiver) = host.scripted(Host::sender);
    let (mut receiver, _silent) = host.scripted(Host::receiver);
    thread::scope(|scope| {
        scope.spawn(|| sender.send(&host.buffer, ..).unwrap_err());
        scope.spawn(|| receiver.receive(&host.buffer, ..).unwrap_err());
        while !silent_receiver
            .heard()
            .iter()
            .any(|message| matches!(message, Message::Offer { .. }))
        {
            thread::yield_now();
        }
        thread::sleep(Duration::from_millis(100));
        let has_let_go = (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            host.gpu.leased_by_nics() == 0
        });
        host.settings.canceller.iter().for_each(Canceller::cancel);
        assert!(has_let_go);
    });
}

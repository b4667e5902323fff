//! Frames through a ring.

use std::{collections::VecDeque, time::Instant};

use proptest::prelude::*;

use super::{service::*, *};
use crate::nic::NicLease;

fn mode() -> impl Strategy<Value = Mode> {
    prop::sample::select(vec![Mode::Auto, Mode::Direct, Mode::Staged, Mode::Host])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded(13) })]

    /// The consumer holds frames for as long as it can, and checks each only when it lets go.
    #[test]
    fn frames_stay_whole_until_they_are_released(
        (receiving, sending) in (mode(), prop::option::of(mode())),
        pages in prop_oneof![1..5u64, 5..40u64],
        ring_len in prop_oneof![1..8u64, 8..4096u64].prop_map(|units| units * 256),
        max_frames in 1..20u64,
        shares in prop::collection::vec(prop_oneof![Just(0.0), Just(1.0), 0.0..0.02, 0.0..1.0], 1..40),
    ) {
        let mut service = Service::new(pages * PAGE, &settings(receiving));
        let buffer = service.gpu.alloc(ring_len + 1024).unwrap();
        let network = service.network.clone();
        buffer.fill(.., MARK).unwrap();
        let ring = FrameRing::builder(&buffer, 512..512 + ring_len).max_frames(max_frames).build().unwrap();
        let lens: Vec<_> = shares.iter().map(|share: &f64| (share * ring_len as f64) as u64).collect();
        let send = || {
            let source = Host::new(sending.unwrap_or(Mode::Auto), 6, 0, ring_len);
            let mut stream = source.sender(network.dial()).unwrap().into_stream(0).unwrap();
            for (tag, &len) in (0..).zip(&lens) {
                source.buffer.write_at(3, &frame_bytes(tag, len)).unwrap();
                match sending {
                    Some(_) => drop(stream.send(&source.buffer, 3..3 + len, tag).unwrap()),
                    None => stream.send_bytes(&frame_bytes(tag, len), tag).unwrap(),
                }
            }
            stream.flush().unwrap();
        };
        let ((), seen) = together(send, || {
            service.accept_stream(&ring);
            let mut held = VecDeque::new();
            let mut seen = Vec::new();
            loop {
                match service.server.next_event(Duration::from_millis(1)).unwrap() {
                    Some(Event::Frame { frame, .. }) => {
                        assert_eq!([frame.number, frame.tag], [seen.len() as u64; 2]);
                        seen.push(frame.len);
                        held.push_back(frame);
                    }
                    Some(Event::Closed { error: None, .. }) => break,
                    Some(other) => panic!("{other:?}"),
                    None => held.pop_front().into_iter().for_each(|frame| {
                        check_frame(&buffer, &frame);
                        ring.release(frame.number).unwrap();
                    }),
                }
                assert!(held.len() as u64 <= max_frames);
            }
            held.iter().for_each(|frame| check_frame(&buffer, frame));
            seen
        });
        prop_assert_eq!(seen, lens);
        let margins = [0, 512 + ring_len].map(|offset| read(&buffer, offset, 512));
        prop_assert_eq!(margins, [[MARK; 512]; 2]);
        service.check_released();
    }
}

#[test]
fn a_ring_that_fits_is_registered_once_and_a_larger_one_slides() {
    for (ring_len, fits) in [(MIB / 2, true), (4 * MIB, false)] {
        let mut service = Service::small();
        let (buffer, ring) = service.ring(ring_len);
        let mut stream = service.open_stream(&ring);
        together(
            move || send_frames(&mut stream, 0..40, 300_000),
            || {
                while let Event::Frame { frame, .. } = service.next() {
                    check_frame(&buffer, &frame);
                    assert_eq!(frame.path, Path::Pointer);
                    ring.release(frame.number).unwrap();
                }
            },
        );
        assert_eq!(
            service.network.nics.lock().unwrap()[0].state().last_key == 1,
            fits
        );
        assert!(service.gpu.stats().peak_mapped <= MIB);
    }
}

#[test]
fn a_slow_consumer_makes_the_sender_wait_past_every_timeout_and_a_kernel_releases_it() {
    let brief = Duration::from_millis(300);
    let mut service = Service::new(
        MIB,
        &Settings {
            timeout: brief,
            idle_timeout: Some(brief),
            ..settings(Mode::Auto)
        },
    );
    let buffer = service.gpu.alloc(1024).unwrap();
    let bell = service.gpu.alloc(FrameRing::doorbell_len(2)).unwrap();
    let ring = FrameRing::builder(&buffer, ..)
        .max_frames(2)
        .doorbell(bell.lease(..).unwrap())
        .build()
        .unwrap();
    let kernel = bell.lease(..).unwrap();
    let network = service.network.clone();
    let send = || {
        let impatient = Settings {
            timeout: brief,
            ..settings(Mode::Auto)
        };
        let mut stream = sender(network.dial(), None, &impatient)
            .unwrap()
            .into_stream(0)
            .unwrap();
        check_error(stream.send_bytes(&[0; 1025], 0), "ring has only 1024");
        send_frames(&mut stream, 10..12, 300);
        for _ in 0..2 {
            assert!(matches!(
                stream.send_bytes(b"", 0),
                Err(Error::TimedOut { .. })
            ));
        }
        let words = [0, 160, 168, 176, 184].map(|offset| kernel.load_u64(offset).unwrap());
        assert_eq!(words, [2, buffer.device_ptr() + 512, 300, 11, 1]);
        kernel.store_u64(64, 1).unwrap();
        send_frames(&mut stream, 12..13, 300);
        stream.flush().unwrap();
        assert_eq!(
            [0, 144].map(|offset| kernel.load_u64(offset).unwrap()),
            [3, 12]
        );
        kernel.store_u64(64, 4).unwrap();
        assert!(matches!(
            stream.send_bytes(b"", 0),
            Err(Error::PeerFailed { .. })
        ));
    };
    together(send, || {
        service.accept_stream(&ring);
        for _ in 0..3 {
            expect_event!(service, Event::Frame { .. });
        }
        expect_event!(
            service,
            Event::Closed {
                error: Some(error),
                ..
            }
        );
        assert!(
            error.to_string().contains("released 4 frames, but only 3"),
            "{error}"
        );
    });
}

#[test]
fn a_sender_that_reconnects_goes_on_behind_the_frames_that_are_held() {
    for dies in [true, false] {
        let mut service = Service::small();
        let (buffer, ring) = service.ring(4096);
        let cable = service.network.dial();
        let mut plug = Some(cable.plug_to_pull());
        let (mut first, old) = service.open_stream_on(&ring, cable, &settings(Mode::Auto));
        let mut frames = Vec::new();
        for tag in 0..3 {
            first.send_bytes(&frame_bytes(tag, 1000), tag).unwrap();
            expect_event!(service, Event::Frame { frame, .. });
            frames.push(frame);
        }
        let network = service.network.clone();
        let second = || send_frames(&mut network.frame_sender(0), 3..5, 1000);
        together(second, || {
            expect_event!(service, Event::Connected { .. });
            expect_event!(service, Event::StreamRequested { connection, .. });
            let refusal = service.server.offer_ring(connection, &ring);
            assert!(matches!(
                refusal,
                Err(Error::Gpu(crate::Error::InUse { .. }))
            ));
            plug.take_if(|_| dies);
            service
                .server
                .close(old)
                .and_then(|()| service.server.offer_ring(connection, &ring))
                .unwrap();
            expect_event!(service, Event::Closed { error, .. });
            assert_eq!(error.is_some(), dies);
            expect_event!(service, Event::Frame { frame, .. });
            frames.push(frame);
            // Space comes back oldest first.
            ring.release(1).unwrap();
            service.expect_quiet();
            frames.iter().for_each(|frame| check_frame(&buffer, frame));
            assert!(ring.release(1).is_err() && ring.release(4).is_err());
            ring.release(0).unwrap();
            expect_event!(service, Event::Frame { frame, .. });
            assert_eq!((frame.number, frame.offset), (4, 0));
            expect_event!(service, Event::Closed { error: None, .. });
        });
        assert!(first.send_bytes(b"", 0).is_err());
        service.check_released();
    }
}

#[test]
fn a_ring_and_its_doorbell_are_checked() {
    let service = Service::small();
    let buffer = service.gpu.alloc(MIB).unwrap();
    let ring = |range| FrameRing::builder(&buffer, range);
    let lease = |range| buffer.lease(range).unwrap();
    for (builder, words) in [
        (ring(0..0), "not zero"),
        (ring(1..257), "multiples of 256"),
        (ring(0..1000), "multiples of 256"),
        (ring(0..2 * MIB), "2097152"),
        (ring(0..256).max_frames(0), "from 1 to 65536"),
        (ring(0..256).doorbell(lease(256..512)), "need 8320"),
        (ring(0..256).doorbell(lease(248..9000)), "overlaps"),
        (ring(0..256).doorbell(lease(260..9000)), "multiple of 8"),
    ] {
        check_error(builder.build(), words);
    }
}

/// Leases `len` bytes for another NIC.
fn take_room(service: &Service, len: u64) -> NicLease {
    let buffer = service.gpu.alloc(len).unwrap();
    let registered = buffer.register(.., Arc::<FakeNic>::default()).unwrap();
    registered.lease(..).unwrap()
}

/// Sends a lap of frames, and returns the last one's path.
fn send_lap(
    service: &mut Service,
    stream: &mut FrameSender,
    ring: &FrameRing,
    buffer: &Buffer,
) -> Path {
    let count = buffer.len() / (16 * KIB);
    let mut path = Path::DmaBuf;
    let send = || send_frames(stream, 0..count, 16 * KIB);
    together(send, || {
        for _ in 0..count {
            expect_event!(service, Event::Frame { frame, .. });
            check_frame(buffer, &frame);
            ring.release(frame.number).unwrap();
            path = frame.path;
        }
    });
    path
}

#[test]
fn a_stream_that_began_without_room_takes_it_once_it_is_free() {
    for (mode, at_first, at_last) in [
        (Mode::Auto, Path::Pointer, Path::Pointer),
        (Mode::Staged, Path::HostRing, Path::GpuRing),
    ] {
        let mut service = Service::new(8 * MIB, &settings(mode));
        let (buffer, ring) = service.ring(2 * MIB);
        let in_the_way = take_room(&service, 5 * MIB);
        let mut stream = service.open_stream(&ring);
        assert_eq!(
            send_lap(&mut service, &mut stream, &ring, &buffer),
            at_first
        );
        assert!(service.gpu.leased_by_nics() < 7 * MIB);
        drop(in_the_way);
        let has_recovered = (0..200).any(|_| {
            thread::sleep(Duration::from_millis(50));
            let path = send_lap(&mut service, &mut stream, &ring, &buffer);
            path == at_last && (mode == Mode::Staged || service.gpu.leased_by_nics() == 2 * MIB)
        });
        assert!(has_recovered, "{mode:?}");
        drop(stream);
    }
}

#[test]
fn a_stream_that_once_could_not_be_staged_is_staged_later() {
    let mut service = Service::small();
    let (buffer, ring) = service.ring(4 * MIB);
    let in_the_way = take_room(&service, service.gpu.max_lease_len());
    let cable = service.network.dial();
    let nic = service.network.nics.lock().unwrap()[0].clone();
    nic.state().limit = Some(0);
    let (mut stream, _) = service.open_stream_on(&ring, cable, &settings(Mode::Auto));
    nic.state().limit = None;
    drop(in_the_way);
    assert_eq!(
        send_lap(&mut service, &mut stream, &ring, &buffer),
        Path::Pointer
    );
    nic.state().is_blind = true;
    assert_eq!(
        send_lap(&mut service, &mut stream, &ring, &buffer),
        Path::HostRing
    );
}

/// The sender reports the end of each grant, so a long frame keeps its connection from seeming
/// idle.
#[test]
fn a_ring_that_is_registered_once_is_still_granted_in_parts() {
    let mut service = Service::new(128 * MIB, &settings(Mode::Auto));
    let (_, ring) = service.ring(80 * MIB);
    let peer = service.network.script(&[Message::Open { tag: 0 }]);
    service.accept_stream(&ring);
    service.expect_quiet();
    let grants = peer
        .heard()
        .into_iter()
        .filter_map(|message| match message {
            Message::Grant(grant) => Some((grant.rkey, grant.len / MIB)),
            _ => None,
        });
    assert_eq!(
        grants.take(3).collect::<Vec<_>>(),
        [(1, 32), (1, 32), (1, 16)]
    );
}

#[test]
fn the_wait_for_the_last_frames_in_a_drop_can_be_cancelled() {
    let mut service = Service::small();
    let (_, ring) = service.ring(PAGE);
    let cable = service.network.dial();
    let canceller = Canceller::new().unwrap();
    let plug = cable.plug_to_pull();
    let cancellable = Settings {
        canceller: Some(canceller.clone()),
        ..settings(Mode::Auto)
    };
    let (mut stream, _) = service.open_stream_on(&ring, cable, &cancellable);
    plug.stall();
    stream.send_bytes(b"stuck", 0).unwrap();
    let started = Instant::now();
    let dropping = thread::spawn(move || drop(stream));
    thread::sleep(Duration::from_millis(50));
    assert!(!dropping.is_finished());
    canceller.cancel();
    dropping.join().unwrap();
    assert!(started.elapsed() < PATIENT);
    expect_event!(
        service,
        Event::Closed {
            error: Some(Error::Disconnected),
            ..
        }
    );
}

#[test]
fn a_sender_that_panics_has_not_closed_in_good_order() {
    let mut service = Service::small();
    let (_, ring) = service.ring(PAGE);
    let stream = service.open_stream(&ring);
    let panicking = thread::spawn(move || {
        let _stream = stream;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(panicking.join().is_err());
    expect_event!(
        service,
        Event::Closed {
            error: Some(Error::PeerFailed { .. }),
            ..
        }
    );
}

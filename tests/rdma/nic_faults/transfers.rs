//! The paths by which a NIC reaches memory, and what keeps it from them.

use gdr_window::{
    Gpu, MIB,
    rdma::{Error, Event, FrameRing, Incoming, Mode, Path, Transport},
};

use super::{ANY_PORT, LEN, PATTERN, Pair, assert_says, machine, mode, verbs};
use crate::{
    net::TIMEOUT,
    rig::{bytes, together},
    support::doubles::{self, count},
};

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn each_registration_path_carries_the_bytes_on_roce_and_iwarp() {
    for iwarp in [0, 1] {
        for (dma_buf, peermem, path) in [
            (1, 0, Path::DmaBuf),
            (0, 1, Path::Pointer),
            (0, 0, Path::HostRing),
        ] {
            machine()
                .knob("iwarp", iwarp)
                .knob("dma_buf", dma_buf)
                .knob("peermem", peermem)
                .run_cleanly(|| {
                    let mut pair = Pair::alike(verbs());
                    assert_eq!(pair.transfer(), [path; 2]);
                    let ((), offer) = together(|| drop(pair.sender), || pair.receiver.offer());
                    assert_eq!(offer.unwrap(), None);
                });
        }
    }
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn frames_flow_into_gpu_and_host_memory_on_roce_and_iwarp() {
    for (iwarp, is_in_host) in [(0, false), (1, false), (0, true), (1, true)] {
        machine().knob("iwarp", iwarp).run_cleanly(|| {
            let gpu = (!is_in_host).then(|| Gpu::builder().open().unwrap());
            let (ring, path) = match &gpu {
                Some(gpu) => (
                    FrameRing::builder(&gpu.alloc(MIB).unwrap(), ..),
                    Path::DmaBuf,
                ),
                None => (FrameRing::in_host(MIB), Path::HostRing),
            };
            let ring = ring.build().unwrap();
            let mut server = verbs().serve_at(gpu.as_ref(), &ANY_PORT.into()).unwrap();
            let address = server.address();
            let bytes = bytes(0..MIB);
            let frame_of = |tag: u64| &bytes[tag as usize..][..(tag * tag % 9000) as usize];
            let send = || {
                let mut frame_stream = verbs()
                    .connect_from_host(address)
                    .unwrap()
                    .into_stream(5)
                    .unwrap();
                (0..5000).for_each(|tag| frame_stream.send_bytes(frame_of(tag), tag).unwrap());
            };
            let ((), received) = together(send, || {
                let mut received = 0;
                loop {
                    match server.next_event(TIMEOUT).unwrap().unwrap() {
                        Event::Connected { .. } => {}
                        Event::StreamRequested {
                            connection, tag: 5, ..
                        } => server.offer_ring(connection, &ring).unwrap(),
                        Event::Frame { frame, .. } => {
                            let mut found = vec![0; frame.len as usize];
                            ring.read(&frame, &mut found).unwrap();
                            ring.release(frame.number).unwrap();
                            assert!(found == frame_of(received) && frame.path == path);
                            received += 1;
                        }
                        Event::Closed { error: None, .. } => return received,
                        other => panic!("{other:?}"),
                    }
                }
            });
            assert_eq!(received, 5000);
        });
    }
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn a_nic_that_is_blocked_from_the_gpu_names_the_host_mode_which_works() {
    machine().knob("acs_blocks", 1).run_cleanly(|| {
        for blocked in [Mode::Auto, Mode::Staged] {
            let error = Pair::new(mode(blocked), mode(Mode::Host))
                .try_transfer()
                .0
                .unwrap_err();
            assert!(
                matches!(
                    error.reason(),
                    Error::Completion {
                        status: 4,
                        vendor_err: 0x51,
                        ..
                    }
                ),
                "{error}"
            );
            assert_says(&error, &["vendor_err 0x51", "`--mode host`) on this side"]);
            let (sent, received) = Pair::new(mode(Mode::Host), mode(blocked)).try_transfer();
            assert_says(&sent.unwrap_err(), &["`--mode host`) on the receiver"]);
            assert_says(&received.unwrap_err(), &["--mode host"]);
        }
        let before = count("nic_gpu_registrations");
        assert_eq!(
            Pair::alike(mode(Mode::Host)).transfer(),
            [Path::HostRing; 2]
        );
        assert_eq!(count("nic_gpu_registrations"), before);
    });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn data_has_relaxed_ordering_unless_it_is_turned_off_and_messages_never_do() {
    for (options, is_relaxed) in [(verbs(), true), (verbs().relaxed_ordering(false), false)] {
        machine().run_cleanly(|| {
            Pair::new(options.clone(), options.mode(Mode::Host)).transfer();
            let data_regions = count("nic_gpu_registrations") + 1;
            assert_eq!(
                count("nic_relaxed_regions"),
                u64::from(is_relaxed) * data_regions
            );
            assert_eq!(count("nic_relaxed_receives"), 0);
        });
    }
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn the_first_slot_shrinks_in_a_fragmented_bar1_but_not_for_a_missing_module() {
    let fragmented = machine()
        .knob("dma_buf", 0)
        .knob("bar1_largest_run", MIB as i64);
    fragmented.run_cleanly(|| {
        assert_eq!(
            Pair::alike(mode(Mode::Direct)).transfer(),
            [Path::Pointer; 2]
        );
        assert!(count("refused_pins") > 0);
    });
    fragmented.knob("peermem", 0).run_cleanly(|| {
        let mut pair = Pair::alike(mode(Mode::Direct));
        assert_says(
            &pair.sender.send(&pair.source, ..).unwrap_err(),
            &["needs dma-buf support or nvidia-peermem"],
        );
    });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn when_every_registration_path_fails_each_gives_its_own_cause() {
    machine()
        .knob("dma_buf", 0)
        .knob("peermem", 0)
        .run_cleanly(|| {
            let mut pair = Pair::alike(verbs());
            doubles::set("memlock_bytes", 0);
            let causes = [
                "[direct] ",
                "as a dma-buf: Operation not supported",
                "by pointer: Bad address",
                "[gpu-ring] ",
                "[host-ring] ",
                "Cannot allocate memory",
            ];
            assert_says(&pair.sender.send(&pair.source, ..).unwrap_err(), &causes);
        });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn a_coherent_platform_is_direct_only_with_the_pcie_mapping() {
    let grace = doubles::gdrcopy().with_nic().knob("needs_pcie_mapping", 1);
    grace.run_cleanly(|| {
        assert_eq!(Pair::alike(verbs()).transfer(), [Path::HostRing; 2]);
        assert_eq!(
            Pair::alike(mode(Mode::Direct).pcie_mapping(true)).transfer(),
            [Path::DmaBuf; 2]
        );
    });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn on_iwarp_a_peer_that_has_gone_is_not_taken_for_a_blocked_nic() {
    machine().knob("iwarp", 1).run_cleanly(|| {
        let mut pair = Pair::alike(verbs());
        doubles::fail("ibv_post_send", 1, libc::EIO.into());
        pair.sender.send(&pair.source, ..).unwrap_err();
        let error = pair.receiver.offer().unwrap_err();
        assert!(matches!(error, Error::Disconnected), "{error}");
    });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn a_transfer_arrives_in_host_memory() {
    machine().run_cleanly(|| {
        let mut pair = Pair::new(mode(Mode::Host), verbs());
        let mut found = vec![0; LEN as usize];
        let (sent, received) = together(
            || pair.sender.send(&pair.source, ..).unwrap(),
            || {
                pair.receiver
                    .receive_bytes(&mut found, Incoming::new())
                    .unwrap()
            },
        );
        assert!(found == *PATTERN);
        assert_eq!([sent.transport, received.transport], [Transport::Verbs; 2]);
        assert_eq!(
            (received.path, count("nic_gpu_registrations")),
            (Path::HostRing, 0)
        );
    });
}

#[test]
#[ignore = "needs the headers of libibverbs: run .ci/rdma"]
fn a_path_that_drops_the_large_packets_of_the_ports_names_the_mtu() {
    let narrow = machine().knob("path_ip_mtu", 1500);
    narrow.run_cleanly(|| {
        let error = Pair::alike(verbs()).try_transfer().0.unwrap_err();
        assert_says(&error, &["MTU is below that of the RoCE ports", "mtu 1500"]);
    });
    // The error's advice works.
    narrow.knob("port_ip_mtu", 1500).run_cleanly(|| {
        Pair::alike(verbs()).transfer();
        assert_eq!(count("nic_path_mtu"), 1024);
    });
}

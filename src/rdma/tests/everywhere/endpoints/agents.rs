//! Agents, through the calls that the NIXL plug-in makes. `nixl/tests` has NIXL itself make them.

use std::{net::TcpListener, time::Instant};

use super::*;
use crate::rdma::agent::{self, Agent, Descriptor, Memory, Parameters, RegionId, Transfer};

on_every_fabric!(
    an_agent_reads_a_region_of_many_times_the_budget_within_it,
    an_agent_reaches_its_own_memory,
);

fn start(fabric: Fabric, name: &str) -> Agent {
    let parameters = Parameters {
        options: fabric.options(),
        address: Some(fabric.any_port().to_string()),
        advertise: None,
    };
    Agent::new(name, &parameters).unwrap()
}

/// Returns a descriptor of all of the array.
fn register(agent: &Agent, array: impl Into<Array>) -> Descriptor {
    let array = array.into();
    let memory = Memory::from(&array);
    Descriptor {
        address: memory.address(),
        len: array.len(),
        device: 0,
        region: agent.register(memory).unwrap(),
    }
}

/// Returns the owner's descriptor as the caller has it, once that has loaded the owner's metadata.
fn load(caller: &Agent, owner: &Agent, theirs: Descriptor) -> Descriptor {
    caller
        .add_remote("owner", owner.metadata().as_bytes())
        .unwrap();
    let name = owner.region_name(theirs.region).unwrap();
    let region = caller.load_region(&name, theirs.address).unwrap();
    Descriptor { region, ..theirs }
}

fn wait(transfer: &Transfer) -> agent::Result<()> {
    let started = Instant::now();
    while !transfer.is_done()? {
        assert!(started.elapsed() < PATIENT);
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn next_notification(agent: &Agent) -> (String, Vec<u8>) {
    let started = Instant::now();
    loop {
        if let Some(notification) = agent.next_notification().unwrap() {
            return notification;
        }
        assert!(started.elapsed() < PATIENT);
        thread::sleep(Duration::from_millis(1));
    }
}

/// Splits metadata that has one address into that and what precedes it.
fn split_address(agent: &Agent) -> (String, SocketAddr) {
    let metadata = agent.metadata();
    let (start, address) = metadata.rsplit_once(' ').unwrap();
    (start.into(), address.parse().unwrap())
}

fn an_agent_reads_a_region_of_many_times_the_budget_within_it(fabric: Fabric) {
    const LEN: u64 = 48 * MIB + 3;
    let [owner, caller] = ["owner", "caller"].map(|name| start(fabric, name));
    let gpus = [(); 2].map(|()| simulated_gpu());
    let cache = holding(&gpus[0], &pattern(LEN));
    let local = holding(&gpus[1], &vec![MARK; LEN as usize]);
    let ours = register(&caller, &local);
    let theirs = load(&caller, &owner, register(&owner, &cache));
    assert!(
        gpus.iter().all(|gpu| gpu.stats().maps == 0),
        "registering pins nothing"
    );

    let mut transfer = caller.prepare("owner", true, &[ours], &[theirs]).unwrap();
    caller.post(&mut transfer, Some(b"read")).unwrap();
    wait(&transfer).unwrap();
    assert!(contents(&local) == pattern(LEN));
    assert_eq!(next_notification(&owner), ("caller".into(), b"read".into()));
    for stats in gpus.iter().map(Gpu::stats) {
        assert!(
            LEN > 12 * stats.budget && stats.peak_mapped <= stats.budget,
            "{stats}"
        );
        // Over verbs every byte has gone directly, slot by slot.
        assert!(
            fabric == Fabric::Tcp || stats.maps > LEN / stats.budget,
            "{stats}"
        );
    }
}

fn an_agent_reaches_its_own_memory(fabric: Fabric) {
    let agent = start(fabric, "alone");
    let source = HostArray::from(pattern(MIB));
    let destination = holding(&simulated_gpu(), &vec![MARK; MIB as usize]);
    let [from, to] = [register(&agent, &source), register(&agent, &destination)];
    let to = Descriptor {
        region: agent.load_own_region(to.region).unwrap(),
        ..to
    };
    let mut transfer = agent.prepare("alone", false, &[from], &[to]).unwrap();
    agent.post(&mut transfer, Some(b"")).unwrap();
    wait(&transfer).unwrap();
    assert!(contents(&destination) == pattern(MIB));
    assert_eq!(next_notification(&agent), ("alone".into(), Vec::new()));
}

#[test]
fn the_first_address_that_has_the_right_agent_is_used() {
    let [owner, other, caller] = ["owner", "other", "caller"].map(|name| start(Fabric::Tcp, name));
    // A listener whose queue is full answers nothing, as a host behind a firewall does.
    let silent = TcpListener::bind(Fabric::Tcp.any_port()).unwrap();
    socket2::SockRef::from(&silent).listen(0).unwrap();
    let silent_address = silent.local_addr().unwrap();
    let _queued = std::net::TcpStream::connect(silent_address).unwrap();

    let (start, right) = split_address(&owner);
    let metadata = format!(
        "{start} {silent_address} {} {right}",
        split_address(&other).1
    );
    caller.add_remote("owner", metadata.as_bytes()).unwrap();
    for message in ["first", "second"] {
        caller.notify("owner", message.as_bytes()).unwrap();
    }
    // They are still waiting for their connection.
    caller.remove_remote("owner").unwrap();
    for message in ["first", "second"] {
        assert_eq!(next_notification(&owner).1, message.as_bytes());
    }
    assert_eq!(other.next_notification().unwrap(), None);
}

#[test]
fn a_stalled_agent_costs_one_timeout_however_many_addresses_it_has() {
    let parameters = Parameters {
        options: Fabric::Tcp.options().timeout(Duration::from_millis(100)),
        address: Some(Fabric::Tcp.any_port().to_string()),
        advertise: None,
    };
    let caller = Agent::new("caller", &parameters).unwrap();
    let stalled = [(); 2].map(|()| TcpListener::bind(Fabric::Tcp.any_port()).unwrap());
    let [first, second] = stalled.each_ref().map(|each| each.local_addr().unwrap());
    let metadata = format!("{} {first} {second}", split_address(&caller).0);
    caller.add_remote("owner", metadata.as_bytes()).unwrap();
    check_error(caller.connect("owner"), "no answer came");
    stalled[1].set_nonblocking(true).unwrap();
    assert!(stalled[1].accept().is_err());
}

#[test]
fn a_cut_connection_is_made_again() {
    let [owner, caller] = ["owner", "caller"].map(|name| start(Fabric::Tcp, name));
    let (start, address) = split_address(&owner);
    let proxy = Proxy::new(address, None);
    let metadata = format!("{start} {}", proxy.address);
    caller.add_remote("owner", metadata.as_bytes()).unwrap();
    caller.connect("owner").unwrap();
    proxy.cut();
    // A transfer that is posted before the cut has been noticed fails, and the next one dials.
    let mut transfer = caller.prepare("owner", false, &[], &[]).unwrap();
    let mut run = || {
        caller
            .post(&mut transfer, Some(b"x"))
            .and_then(|()| wait(&transfer))
    };
    if let Err(error) = run() {
        assert!(matches!(error, agent::Error::Unreachable { .. }), "{error}");
        run().unwrap();
    }
    assert_eq!(next_notification(&owner).1, b"x");
}

#[test]
fn a_transfer_that_waits_for_its_connection_can_be_taken_back() {
    let [owner, caller] = ["owner", "caller"].map(|name| start(Fabric::Tcp, name));
    let arrays = [(); 2].map(|()| HostArray::from(pattern(8)));
    let ours = register(&caller, &arrays[0]);
    let theirs = load(&caller, &owner, register(&owner, &arrays[1]));
    // This listener never takes the handshake any further.
    let stalled = TcpListener::bind(Fabric::Tcp.any_port()).unwrap();
    let metadata = format!(
        "{} {}",
        split_address(&owner).0,
        stalled.local_addr().unwrap()
    );
    caller.add_remote("owner", metadata.as_bytes()).unwrap();

    let mut with_memory = caller.prepare("owner", true, &[ours], &[theirs]).unwrap();
    let mut without = caller.prepare("owner", true, &[], &[]).unwrap();
    check_error(without.is_done(), "has not been posted");
    caller.post(&mut with_memory, None).unwrap();
    caller.post(&mut without, None).unwrap();
    caller.deregister(ours.region).unwrap();
    check_error(with_memory.is_done(), "cancelled");
    check_error(caller.post(&mut with_memory, None), "has been deregistered");
    assert!(!without.is_done().unwrap());
    caller.remove_remote("owner").unwrap();
    check_error(without.is_done(), "cancelled");
    check_error(caller.post(&mut without, None), "\"owner\" is not known");
}

#[test]
fn descriptors_that_do_not_fit_their_regions_move_nothing() {
    let [owner, caller] = ["owner", "caller"].map(|name| start(Fabric::Tcp, name));
    let arrays = [pattern(8), vec![MARK; 8]].map(HostArray::from);
    let ours = register(&caller, &arrays[0]);
    let theirs = load(&caller, &owner, register(&owner, &arrays[1]));
    let run = |ours, theirs| {
        let mut transfer = caller.prepare("owner", false, &[ours], &[theirs])?;
        caller
            .post(&mut transfer, None)
            .and_then(|()| wait(&transfer))
    };
    let moved = |descriptor: Descriptor, by: i64| Descriptor {
        address: descriptor.address.wrapping_add_signed(by),
        ..descriptor
    };
    check_error(
        run(moved(ours, -1), theirs),
        "the local array has only 8 bytes",
    );
    check_error(
        run(ours, moved(theirs, 1)),
        "the peer's array has only 8 bytes",
    );
    check_error(run(ours, moved(theirs, -1)), "past any array's end");
    check_error(
        run(ours, Descriptor { len: 7, ..theirs }),
        "differ in a length",
    );
    check_error(
        run(
            ours,
            Descriptor {
                region: RegionId(0),
                ..theirs
            },
        ),
        "unloaded",
    );
    let mut found = [0; 8];
    arrays[1].read_at(0, &mut found).unwrap();
    assert_eq!(found, [MARK; 8]);
}

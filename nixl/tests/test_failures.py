"""Peers that die, stall or are strangers, and requests that are given up."""

import os
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

import pytest
from node import LONG, MIB, Node, noise

from nixl import _bindings as nixl


def address_in(metadata: bytes) -> str:
    return re.search(rb"127\.0\.0\.1:\d+", metadata).group().decode()


def test_a_killed_peer_is_a_disconnection(near: Node, spawn: Callable[..., Any], kind: str) -> None:
    far = spawn()
    ours, theirs = near.holding(kind, bytes(LONG)), far.holding("DRAM", bytes(LONG))
    handles = [near.prepare(way, ours, theirs, near.meet(far)) for way in ("READ", "WRITE")]
    near.agent.make_connection("far")
    far.stop()
    assert list(map(near.agent.transfer, handles)) == ["PROC", "PROC"]
    far.kill()
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        near.wait(handles[0])
    for handle in handles:
        handle.release()
    # Older releases of NIXL have forgotten it by themselves.
    if near.agent.check_remote_metadata("far"):
        near.agent.remove_remote_agent("far")

    successor = spawn()
    theirs = successor.holding("DRAM", noise(MIB))
    near.run("READ", ours.part(0, MIB), theirs, near.meet(successor))
    assert near.contents(ours.part(0, MIB)) == noise(MIB)


def test_each_call_tells_of_a_peer_that_died_earlier(near: Node, far: Any) -> None:
    ours, theirs, metadata = near.holding("DRAM", b"1"), far.holding("DRAM", b"2"), far.metadata()
    far.kill()
    near.agent.add_remote_agent(metadata)
    for call in [
        lambda: near.agent.make_connection("far"),
        lambda: near.agent.send_notif("far", b"hello"),
        lambda: near.run("READ", ours, theirs, "far"),
    ]:
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            call()


def test_a_silent_peer_times_out_and_holds_up_no_other(spawn: Callable[..., Any]) -> None:
    near, silent, healthy = Node("near", timeout="3"), spawn("silent"), spawn("healthy")
    ours = near.holding("DRAM", bytes(8))
    regions = [far.holding("DRAM", noise(8)) for far in (silent, healthy)]
    metadata = silent.metadata()
    silent.stop()
    near.agent.add_remote_agent(metadata)
    handle = near.prepare("READ", ours, regions[0], "silent")
    assert near.agent.transfer(handle) == "PROC"
    near.run("READ", ours, regions[1], near.meet(healthy))
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        near.wait(handle)


def test_an_agent_is_not_taken_for_the_one_that_had_its_port(spawn: Any, capfd: Any) -> None:
    near, old = Node("near"), spawn()
    ours, theirs, metadata = near.holding("DRAM", b"1"), old.holding("DRAM", b"2"), old.metadata()
    old.kill()
    new = spawn(address=address_in(metadata))
    new.holding("DRAM", b"3")
    near.agent.add_remote_agent(metadata)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        near.run("READ", ours, theirs, "far", b"not for the new one")
    assert "another agent listens there" in capfd.readouterr().err
    assert (near.contents(ours), new.notifications(0)) == (b"1", [])


def test_metadata_without_the_key_reaches_nothing(far: Any, monkeypatch: Any, capfd: Any) -> None:
    theirs = far.holding("DRAM", b"secret")
    key = os.environ["GDR_WINDOW_KEY"]
    assert key.encode() not in far.metadata() and bytes.fromhex(key) not in far.metadata()
    monkeypatch.setenv("GDR_WINDOW_KEY", secrets.token_hex(32))
    stranger = Node("stranger")
    ours = stranger.holding("DRAM", bytes(6))
    for operation in ("READ", "WRITE"):
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            stranger.run(operation, ours, theirs, stranger.meet(far), b"hello")
    log = capfd.readouterr().err
    assert "the peer has another key" in log and key not in log
    assert (stranger.contents(ours), far.contents(theirs)) == (bytes(6), b"secret")
    assert far.notifications(0) == []


def test_a_peer_that_overstates_a_region_gets_no_byte_beside_it(near: Node, far: Any) -> None:
    whole = far.allocate("DRAM", noise(0x2000))
    far.register(whole.part(0, 0x1234))
    ours = near.holding("DRAM", bytes(0x2000))
    true, false = (length.to_bytes(8, "little") for length in (0x1234, 0x2000))
    near.agent.add_remote_agent(far.metadata().replace(true, false))
    for operation in ("READ", "WRITE"):
        with pytest.raises(nixl.nixlInvalidParamError):
            near.run(operation, ours, whole, "far")
    assert (near.contents(ours), far.contents(whole)) == (bytes(0x2000), noise(0x2000))


def test_damaged_metadata_is_refused(near: Node, far: Any, capfd: Any) -> None:
    with pytest.raises(nixl.nixlInvalidParamError):
        near.agent.add_remote_agent(far.metadata().replace(b"GDRW1 ", b"GDRW9 "))
    assert "from another release" in capfd.readouterr().err


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_releasing_a_request_cancels_it(near: Node, far: Any, kind: str, operation: str) -> None:
    ours, theirs = near.holding(kind, b"\1" * LONG), far.holding("DRAM", b"\2" * LONG)
    handle = near.prepare(operation, ours, theirs, near.meet(far), b"never")
    near.agent.make_connection("far")
    far.stop()
    assert near.agent.transfer(handle) == "PROC"
    handle.release()
    far.resume()
    near.run("READ", ours.part(0, 0), theirs.part(0, 0), "far", b"next")
    assert far.notifications(1) == [("near", b"next")]
    assert near.contents(ours) == b"\1" * LONG and far.contents(theirs) == b"\2" * LONG


def test_removing_a_peer_ends_its_transfers(near: Node, far: Any) -> None:
    ours, theirs = near.holding("DRAM", bytes(LONG)), far.holding("DRAM", b"\1" * LONG)
    handle = near.prepare("READ", ours, theirs, near.meet(far))
    near.agent.make_connection("far")
    near.agent.transfer(handle)
    near.agent.remove_remote_agent("far")
    left = near.contents(ours)
    near.run("READ", ours.part(0, 0), theirs.part(0, 0), near.meet(far))
    assert near.contents(ours) == left


def test_a_paused_peer_gets_its_notification_after_its_removal(near: Node, far: Any) -> None:
    near.agent.make_connection(near.meet(far))
    far.stop()
    near.agent.send_notif("far", b"patient")
    near.agent.remove_remote_agent("far")
    # This is longer than a connection that is closing waits.
    time.sleep(1.2)
    far.resume()
    assert far.notifications(1) == [("near", b"patient")]


def test_a_full_inbox_gives_an_error_and_loses_nothing(near: Node, far: Any) -> None:
    near.agent.make_connection(near.meet(far))
    for _ in range(21):
        near.agent.send_notif("far", bytes(3 * MIB))
    with pytest.raises(nixl.nixlBackendError):
        near.agent.send_notif("far", bytes(3 * MIB))
    assert len(far.notifications(21)) == 21
    near.agent.send_notif("far", b"there is room again")
    assert far.notifications(1) == [("near", b"there is room again")]


def test_a_message_past_the_limit_is_refused(near: Node, capfd: Any) -> None:
    with pytest.raises(nixl.nixlInvalidParamError):
        near.agent.send_notif("near", bytes(4 * MIB))
    assert "it has 4194304 bytes, and the limit is 4194298" in capfd.readouterr().err


def test_what_the_back_end_lacks_is_refused(near: Node) -> None:
    region = near.holding("DRAM", bytes(8))
    with pytest.raises(nixl.nixlNotSupportedError):
        near.agent.estimate_xfer_cost(near.prepare("READ", region, region, "near"))
    with pytest.raises(nixl.nixlNotSupportedError):
        near.agent.query_memory(region.registration(), "GDRW", "DRAM")
    with pytest.raises(nixl.nixlBackendError):
        near.agent.register_memory([(0, 8, 0, "")], "FILE", ["GDRW"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_agent_alone(near: Node, far: Any) -> None:
    ours, theirs = near.holding("DRAM", bytes(8)), far.holding("DRAM", noise(8))
    handle = near.prepare("READ", ours, theirs, near.meet(far))
    if (child := os.fork()) == 0:
        try:
            near.agent.transfer(handle)
        except nixl.nixlBackendError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    near.agent.transfer(handle)
    near.wait(handle)
    assert near.contents(ours) == noise(8)

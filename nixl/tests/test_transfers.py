"""Transfers and notifications that succeed."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from cuda_driver import Cuda
from node import MIB, Node, eventually, gpu, locking, noise


def test_every_pairing_of_memory_moves_both_ways(near: Node, far: Any, kind: str) -> None:
    length = 5 * MIB + 3
    for our_kind, their_kind in {(kind, kind), (kind, "DRAM"), ("DRAM", kind)}:
        ours, theirs = near.holding(our_kind, bytes(length)), far.holding(their_kind, bytes(length))
        near.meet(far)
        for size in [1, 4096, 64 << 10, (64 << 10) + 1, length - 3]:
            far.fill(theirs, noise(length))
            near.fill(ours, bytes(length))
            near.run("READ", ours.part(1, size), theirs.part(2, size), "far")
            read = noise(length)[2 : 2 + size]
            assert near.contents(ours) == b"\0" + read + bytes(length - size - 1)
            near.run("WRITE", ours.part(1, size), theirs.part(0, size), "far")
            assert far.contents(theirs) == read + noise(length)[size:]
    assert far.notifications(0) == []


def test_one_list_may_go_back_and_forth_between_regions(near: Node, far: Any, kind: str) -> None:
    block, count = 4099, 64
    ours = [near.holding(kind, bytes(block * count)) for _ in range(3)]
    theirs = [far.holding(kind, noise(block * count, seed)) for seed in range(3)]
    sources, destinations = (
        [each for region in regions for each in region.blocks(block, range(count))]
        for regions in (theirs, ours)
    )
    order = np.random.default_rng(0).permutation(3 * count)
    near.run("READ", destinations, [sources[index] for index in order], near.meet(far))
    blocks = np.frombuffer(b"".join(map(far.contents, theirs)), np.uint8).reshape(-1, block)
    assert b"".join(map(near.contents, ours)) == blocks[order].tobytes()


def test_a_reposted_request_moves_the_new_bytes(near: Node, far: Any, kind: str) -> None:
    ours, theirs = near.holding(kind, bytes(MIB)), far.holding(kind, bytes(MIB))
    handle = near.prepare("WRITE", ours, theirs, near.meet(far), b"first")
    assert near.agent.query_xfer_backend(handle) == "GDRW"
    for seed, (message, expected) in enumerate([(b"", b"first"), (b"next", b"next")]):
        near.fill(ours, noise(MIB, seed))
        near.agent.transfer(handle, message)
        # The notification comes only once the bytes are there.
        assert far.notifications(1) == [("near", expected)]
        assert far.contents(theirs) == noise(MIB, seed)
        near.wait(handle)


def test_notifications_keep_their_sender_their_bytes_and_their_order(far: Any) -> None:
    near = Node("décode\n7")
    near.meet(far)
    messages = [b"", b"\0\xff", noise(3 * MIB), b"last"]
    for message in messages:
        near.agent.send_notif("far", message)
    # They arrive even though the sender leaves at once, and the receiver never had its metadata.
    near.agent.remove_remote_agent("far")
    assert far.notifications(4) == [(near.name, message) for message in messages]


@pytest.mark.parametrize("is_leaked", [False, True])
def test_a_notification_outlives_its_process(near: Node, far: Any, is_leaked: bool) -> None:
    if is_leaked:
        far.leak()
    far.call("add_remote_agent", near.metadata())
    far.call("send_notif", "near", b"goodbye")
    far.end()
    assert near.notifications(0) == [("far", b"goodbye")]


def test_an_agent_is_its_own_peer(near: Node, kind: str) -> None:
    first, second = near.holding("DRAM", noise(MIB)), near.holding(kind, bytes(2 * MIB))
    near.run("WRITE", first, second.part(0, MIB), "near", b"written")
    near.run("READ", second.part(MIB, MIB), second.part(0, MIB), "near")
    near.agent.send_notif("near", b"by itself")
    assert near.contents(second) == 2 * noise(MIB)
    assert near.notifications(2) == [("near", b"written"), ("near", b"by itself")]


def test_one_transfer_may_use_several_gpus(near: Node, far: Any, cuda: Cuda) -> None:
    try:
        gpu(1)
    except OSError:
        pytest.skip("needs two GPUs")
    ours = [near.holding("VRAM", bytes(MIB), device) for device in (0, 1)]
    theirs = [far.holding("VRAM", noise(MIB, device), device) for device in (1, 0)]
    near.run("READ", ours, theirs, near.meet(far))
    assert list(map(near.contents, ours)) == [noise(MIB, 1), noise(MIB, 0)]
    near.run("WRITE", ours[0], ours[1], "near")
    assert near.contents(ours[1]) == noise(MIB, 1)


def test_threads_share_an_agent(far: Any) -> None:
    near = Node("near", locking("RW"))
    size, count = 70_000, 200
    ours, theirs = (
        near.holding("DRAM", noise(size * count)),
        far.holding("DRAM", bytes(size * count)),
    )
    near.meet(far)

    def write(number: int) -> None:
        at = size * number
        near.run("WRITE", ours.part(at, size), theirs.part(at, size), "far", b"%d" % number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(count)))
    assert sorted(int(message) for _, message in far.notifications(count)) == list(range(count))
    assert far.contents(theirs) == noise(size * count)


def test_agents_and_connections_leave_nothing_behind(far: Any) -> None:
    theirs = far.holding("DRAM", noise(MIB))

    def come_and_go() -> None:
        near = Node("near")
        ours = near.holding("DRAM", bytes(MIB))
        for _ in range(2):
            near.run("READ", ours, theirs, near.meet(far))
            near.agent.remove_remote_agent("far")
        near.run("READ", ours.part(0, 8), ours.part(8, 8), "near")

    def holdings() -> np.ndarray:
        return np.array([len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")])

    come_and_go()
    before = holdings()
    for _ in range(10):
        come_and_go()
    eventually(lambda: (holdings() <= before).all())

"""The calls that vLLM 0.36 and SGLang 1.0 make, in their order. Neither server runs here."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from node import Node, Region, locking, noise

from nixl import _bindings as nixl

LAYERS, BLOCKS, BLOCK = 4, 32, 16 << 10


def cache(node: Any, kind: str, is_filled: bool) -> list[Region]:
    size = BLOCKS * BLOCK
    data = [noise(size, layer) if is_filled else bytes(size) for layer in range(LAYERS)]
    return [node.allocate(kind, each) for each in data]


def register(node: Any, layers: list[Region], backends: list[str]) -> None:
    ranges = [each for layer in layers for each in layer.registration()]
    node.call("register_memory", ranges, layers[0].kind, backends)


def prepare_blocks(node: Node, peer: str, layers: list[Region]) -> Any:
    blocks = [block for layer in layers for block in layer.blocks(BLOCK, range(BLOCKS))]
    return node.agent.prep_xfer_dlist(peer, node.descriptors(blocks))


def prepare_strided(node: Node, peer: str, layers: list[Region]) -> Any:
    """Newer releases take a row for each layer, with the stride and the count of its blocks."""
    rows = [(layer.address, BLOCK, layer.device, BLOCK, BLOCKS) for layer in layers]
    try:
        return node.agent.prep_xfer_dlist(peer, np.array(rows, np.uint64), layers[0].kind)
    except TypeError:
        return prepare_blocks(node, peer, layers)


def indices(blocks: list[int]) -> np.ndarray:
    return (BLOCKS * np.arange(LAYERS)[:, None] + blocks).ravel().astype(np.int32)


def check(node: Any, layers: list[Region], sources: list[int], destinations: list[int]) -> None:
    for number, layer in enumerate(layers):
        source = np.frombuffer(noise(layer.len, number), np.uint8).reshape(BLOCKS, BLOCK)
        expected = np.zeros_like(source)
        expected[destinations] = source[sources]
        assert node.contents(layer) == expected.tobytes()


def test_vllm_reads_blocks_and_notifies(spawn: Callable[..., Any], kind: str) -> None:
    config = {"backends": ["GDRW"], "capture_telemetry": True, **locking("RW")}
    prefill, decode = spawn(str(uuid.uuid4()), config), Node(str(uuid.uuid4()), config)
    theirs, ours = cache(prefill, kind, True), cache(decode, kind, False)
    register(prefill, theirs, ["GDRW"])
    register(decode, ours, ["GDRW"])
    local = prepare_blocks(decode, "NIXL_INIT_AGENT", ours)

    # Only the decode worker loads metadata, and it does so on another thread.
    with ThreadPoolExecutor(1) as handshakes:
        peer = handshakes.submit(decode.meet, prefill).result()
        remote = handshakes.submit(prepare_blocks, decode, peer, theirs).result()
    decode.agent.send_notif(peer, notif_msg=b"HB:first,second")
    requests = {b"first:1": ([3, 4, 5, 20], [0, 1, 2, 9]), b"second:1": ([31], [30])}
    handles = []
    for message, (sources, destinations) in requests.items():
        sides = local, indices(destinations), remote, indices(sources)
        handles.append(decode.agent.make_prepped_xfer("READ", *sides, notif_msg=message))
        decode.agent.transfer(handles[-1])
    # A request whose blocks are all cached is only a notification.
    decode.agent.send_notif(peer, notif_msg=b"cached:1")
    for handle, (sources, _) in zip(handles, requests.values(), strict=True):
        decode.wait(handle)
        telemetry = decode.agent.get_xfer_telemetry(handle)
        assert telemetry.totalBytes == LAYERS * len(sources) * BLOCK
        assert telemetry.xferDuration >= telemetry.postDuration
        decode.agent.release_xfer_handle(handle)
    check(decode, ours, [3, 4, 5, 20, 31], [0, 1, 2, 9, 30])
    messages = [b"HB:first,second", *requests, b"cached:1"]
    assert sorted(prefill.notifications(4)) == sorted((decode.name, each) for each in messages)

    # By this error, vLLM learns that it must make the handshake again.
    prefill.kill()
    handle = decode.agent.make_prepped_xfer("READ", local, [0], remote, [0], notif_msg=b"third:1")
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        decode.agent.transfer(handle)
        decode.wait(handle)
    decode.agent.release_xfer_handle(handle)
    for side in (remote, local):
        decode.agent.release_dlist_handle(side)
    for layer in ours:
        decode.deregister(layer)


def test_sglang_writes_blocks_and_then_host_data(spawn: Callable[..., Any], kind: str) -> None:
    config = {"num_threads": 8, **locking("STRICT")}
    prefill, decode = Node(str(uuid.uuid4()), config), spawn(str(uuid.uuid4()), config)
    assert "GDRW" in prefill.agent.get_plugin_list()
    ours, theirs = cache(prefill, kind, True), cache(decode, kind, False)
    register(prefill, ours, [])
    register(decode, theirs, [])
    our_token, their_token = prefill.holding("DRAM", b"token"), decode.holding("DRAM", bytes(5))
    peer = prefill.meet(decode)

    def write_prepared(sources: list[int], destinations: list[int]) -> None:
        local, remote = prepare_strided(prefill, "", ours), prepare_strided(prefill, peer, theirs)
        sides = local, indices(sources), remote, indices(destinations)
        handle = prefill.agent.make_prepped_xfer("WRITE", *sides)
        prefill.agent.transfer(handle)
        prefill.wait(handle)

    def write_listed(source: int, destination: int) -> None:
        lists = [
            [layer.part(BLOCK * block, BLOCK) for layer in layers]
            for layers, block in [(ours, source), (theirs, destination)]
        ]
        prefill.run("WRITE", *lists, peer)

    # It tells of the end over a socket of its own, so the bytes must be there once a write is done.
    with ThreadPoolExecutor(2) as workers:
        jobs = [
            workers.submit(write_prepared, [0, 1, 7], [8, 9, 2]),
            workers.submit(write_listed, 4, 5),
        ]
        assert [job.result() for job in jobs] == [None, None]
    check(decode, theirs, [0, 1, 7, 4], [8, 9, 2, 5])
    # Older releases end a request with a notification instead.
    prefill.run("WRITE", our_token, their_token, peer, b"7_aux")
    assert decode.notifications(1) == [(prefill.name, b"7_aux")]
    assert decode.contents(their_token) == b"token"

    # After a failure it loads the same metadata again, and prepares its lists anew.
    prefill.agent.remove_remote_agent(peer)
    prefill.meet(decode)
    write_prepared([6], [6])
    check(decode, theirs, [0, 1, 7, 4, 6], [8, 9, 2, 5, 6])

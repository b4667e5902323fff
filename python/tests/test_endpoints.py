"""Endpoints within one process."""

import asyncio
import gc
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gdr_window as gw
import numpy as np
import pytest
from cuda_driver import Cuda, DlpackArray, InterfaceArray
from kit import MIB, eventually, holding, noise

EXAMPLES = Path(__file__).parent.parent / "examples"


def message(endpoint: gw.Endpoint, timeout: float = 60) -> bytes | None:
    notification = endpoint.next_notification(timeout)
    return notification and notification.message


@pytest.mark.parametrize("length", [0, 100, 3 * MIB + 1])
def test_any_pairing_of_gpu_and_host_moves_both_ways(
    gpu: gw.Gpu, server: gw.Endpoint, peer: gw.Peer, length: int
) -> None:
    def contents(array: Any) -> bytes:
        return array.read(0, length) if isinstance(array, gw.Buffer) else bytes(array)

    kinds: list[Callable[[bytes], Any]] = [bytearray, lambda data: holding(gpu, data)]
    for make_remote in kinds:
        for make_local in kinds:
            remote, local = make_remote(noise(length)), make_local(bytes(length))
            server.expose("a", remote, writable=True)
            peer.read("a", local).wait(60)
            assert contents(local) == noise(length)
            peer.write("a", make_local(noise(length, 1)), notify=b"\0written").wait(60)
            assert (message(server, 0), contents(remote)) == (b"\0written", noise(length, 1))
            server.withdraw("a")
    assert message(server, 0) is None


def test_every_form_of_parts_and_rows(server: gw.Endpoint, peer: gw.Peer) -> None:
    server.expose("a", b"abcdef")
    server.expose("é\n", np.frombuffer(b"ABCDEF", np.uint16))
    assert peer.names() == {"a": 6, "é\n": 6}
    first, second = bytearray(6), bytearray(6)
    peer.read({"a": first, "é\n": second}).wait(60)
    assert first + second == b"abcdefABCDEF"
    peer.read({"a": first, "é\n": second}, ranges=np.array([[0, 5, 1]], np.int32)).wait(60)
    assert first + second == b"fbcdefFBCDEF"
    peer.read([("a", second, [(0, 0, 3), (1, 5, 1)]), ["é\n", first]]).wait(60)
    assert first + second == b"ABCDEFafcDEF"
    peer.read("a", first, ranges=[]).wait(60)
    assert first == b"ABCDEF"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda peer: peer.read("b", bytearray(4)), KeyError, "is not exposed"),
        (lambda peer: peer.write("a", b"1234"), PermissionError, "read-only"),
        (lambda peer: peer.read("a", bytearray(3)), ValueError, "has 3 bytes"),
        (lambda peer: peer.read("a", bytearray(9), [(0, 4, 1)]), IndexError, "row 0 .* peer's"),
        (lambda peer: peer.read("a", bytearray(1), [(1, 0, 1)]), IndexError, "row 0 .* local"),
        (lambda peer: peer.read("a", bytearray(1), [(0, -1, 1)]), ValueError, "in row 0"),
        (lambda peer: peer.read("a", bytearray(1), [(0, 1)]), ValueError, "a remote offset"),
        (lambda peer: peer.read("a", b"1234"), ValueError, "read-only"),
        (lambda peer: peer.read("a", np.zeros(8, np.uint8)[::2]), ValueError, "not contiguous"),
        (
            lambda peer: peer.write([("a", b"")] * 400, ranges=np.zeros((100_000, 3), int)),
            ValueError,
            "over 2097152 rows",
        ),
        (lambda peer: peer.read("a"), TypeError, "local array is missing"),
        (lambda peer: peer.read(b"a", bytearray(4)), TypeError, "a name cannot be this bytes"),
        (lambda peer: peer.read(["a", bytearray(4)]), TypeError, "a part cannot be this str"),
        (lambda peer: peer.notify("text"), TypeError, "must be bytes"),
        (lambda peer: peer.notify(bytes(4 * MIB + 1)), ValueError, "the limit is 4194304"),
    ],
)
def test_a_bad_request_names_its_cause_and_leaves_the_connection_usable(
    server: gw.Endpoint, peer: gw.Peer, call: Any, error: type[Exception], words: str
) -> None:
    server.expose("a", b"kept")
    with pytest.raises(error, match=words):
        call(peer).wait(60)
    peer.read("a", out := bytearray(4)).wait(60)
    assert out == b"kept"


def test_tickets_addresses_and_settings(server: gw.Endpoint) -> None:
    assert server.address
    peer = gw.Endpoint(transport=" TCP ").connect(f" {server.address}\n")  # type: ignore[arg-type]
    assert (peer.address, peer.transport, peer.encrypted) == (server.address, "tcp", True)
    with pytest.raises(PermissionError, match="another key"):
        gw.Endpoint(key="12" * 32).connect(server.address)
    assert gw.Endpoint(key="12" * 32).connect(server.ticket).connected
    advertising = gw.Endpoint("127.0.0.1:0", advertise="node7")
    assert advertising.ticket.endswith(str(advertising.address).replace("127.0.0.1", "@node7"))
    with pytest.raises(ValueError, match="does not listen"):
        _ = gw.Endpoint().ticket
    with pytest.raises(OSError, match="cannot listen"):
        gw.Endpoint(server.address)
    server.close()
    with pytest.raises(ConnectionError, match="nothing listens"):
        gw.Endpoint().connect(server.ticket)
    with pytest.raises(ValueError, match="closed"):
        server.expose("a", b"")


def test_a_notification_carries_its_peer(server: gw.Endpoint) -> None:
    client = gw.Endpoint()
    client.expose("reply", reply := bytearray(2), writable=True)
    peer = client.connect(server.ticket)
    for _ in range(2):
        peer.notify(b"hello")
    first, second = (server.next_notification(60) for _ in range(2))
    assert first and second and len({first.peer, second.peer}) == 1
    first.peer.write("reply", b"hi", notify=b"answered").wait(60)
    assert (message(client), reply) == (b"answered", b"hi")
    assert server.counters()["bytes_sent"] == first.peer.counters()["bytes_sent"] == 2


def test_arrays_are_kept_exactly_as_long_as_the_network_needs_them(
    server: gw.Endpoint, peer: gw.Peer
) -> None:
    remote, local = bytearray(8 * MIB), np.frombuffer(noise(8 * MIB), np.uint8)
    server.expose("a", remote, writable=True)
    with pytest.raises(BufferError):
        remote.clear()
    kept = weakref.ref(local)
    peer.write("a", local, notify=b"done")
    del local
    assert (message(server), remote) == (b"done", noise(8 * MIB))
    server.withdraw("a")
    remote.clear()
    assert kept() is None


def test_an_endpoint_that_is_dropped_lets_go_of_its_port_and_its_arrays() -> None:
    endpoint = gw.Endpoint("127.0.0.1:0")
    endpoint.expose("a", remote := bytearray(8))
    address = endpoint.address
    del endpoint
    gw.Endpoint(address).close()
    remote.clear()


def test_thousands_of_requests_are_awaited_at_once(server: gw.Endpoint, peer: gw.Peer) -> None:
    server.expose("a", noise(3000))
    out = bytearray(3000)

    async def main() -> None:
        await asyncio.gather(*(peer.read("a", out, [(at, at, 1)]) for at in range(3000)))
        with pytest.raises(KeyError):
            await peer.read("b", out)

    for _ in range(2):
        asyncio.run(main())
    assert out == noise(3000)


def test_ctrl_c_ends_a_wait_for_a_notification(
    server: gw.Endpoint, press_ctrl_c: Callable[[], None]
) -> None:
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        server.next_notification()


@pytest.mark.parametrize("kind", [InterfaceArray, DlpackArray])
def test_requests_follow_the_streams_of_both_ends(
    cuda: Cuda, server: gw.Endpoint, peer: gw.Peer, kind: Any
) -> None:
    remote, local = kind(cuda), kind(cuda)
    remote.queue_fill(1)
    server.expose("a", remote, writable=True)
    local.queue_fill(2)
    peer.read("a", local).wait(60)
    assert local.contents() == b"\1" * 24
    local.queue_fill(3)
    peer.write("a", local).wait(60)
    assert remote.contents() == b"\3" * 24


def test_freed_memory_is_never_served(cuda: Cuda, server: gw.Endpoint, peer: gw.Peer) -> None:
    freed = InterfaceArray(cuda)
    freed.address = cuda.get("cuMemAlloc_v2", MIB)
    server.expose("a", freed)
    cuda.call("cuMemFree_v2", freed.address)
    with pytest.raises(gw.Error, match="cannot serve the request: .*freed"):
        peer.read("a", bytearray(24)).wait(60)
    assert peer.names() == {"a": 24}


def test_the_collector_leaves_an_exposed_array_alone(
    cuda: Cuda, server: gw.Endpoint, peer: gw.Peer
) -> None:
    array: Any = InterfaceArray(cuda)
    array.buffer = gw.adopt(array)
    server.expose("a", array.buffer)
    kept = weakref.ref(array)
    del array
    gc.collect()
    assert kept() is not None
    server.withdraw("a")
    gc.collect()
    assert kept() is None


def test_an_idle_endpoint_never_wakes(server: gw.Endpoint, peer: gw.Peer) -> None:
    def switches() -> list[str]:
        threads = (path.read_text() for path in Path("/proc/self/task").glob("*/status"))
        ours = (status for status in threads if "gdr-endpoint" in status)
        return [status[status.index("voluntary_ctxt") :] + status.split("\n")[2] for status in ours]

    def is_asleep() -> bool:
        before = switches()
        time.sleep(0.3)
        return before == switches() and all("sleeping" in thread for thread in before)

    server.expose("a", bytes(MIB))
    peer.read("a", bytearray(MIB), notify=b"x").wait(60)
    assert len(switches()) >= 2
    eventually(is_asleep)


@pytest.mark.parametrize(("name", "lines"), [("prefill_decode", 4), ("push_weights", 3)])
def test_the_examples_run(name: str, lines: int) -> None:
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, lines), done.stderr

"""Endpoints whose peer is another process, which stops, dies, exits or holds the GIL."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import gdr_window as gw
import pytest
from kit import MIB, eventually, run_script

# It holds the GIL for as long as it lives.
OWNER = """
import ctypes, gdr_window as gw
endpoint = gw.Endpoint("127.0.0.1:0", transport="tcp")
endpoint.expose("a", bytearray(b"x" * (64 << 20)), writable=True)
print(endpoint.ticket, flush=True)
ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
"""


@dataclass
class Owner:
    process: subprocess.Popen[str]
    ticket: str

    def stop(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)


@pytest.fixture
def owner() -> Iterator[Owner]:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=pipe, stdout=pipe, text=True) as it:
        assert it.stdout
        yield Owner(it, it.stdout.readline())
        it.kill()


def test_a_program_that_holds_the_gil_still_serves(owner: Owner) -> None:
    gw.Endpoint().connect(owner.ticket).read("a", out := bytearray(64 * MIB)).wait(60)
    assert out == b"x" * 64 * MIB


def test_waits_for_a_stopped_peer_can_be_ended(
    owner: Owner, press_ctrl_c: Callable[[], None]
) -> None:
    endpoint = gw.Endpoint()
    peer = endpoint.connect(owner.ticket)
    owner.stop()
    cancelled, kept = bytearray(64 * MIB), bytearray(4)
    requests = peer.read("a", cancelled, notify=b"no"), peer.read("a", kept, [(0, 0, 4)])
    with pytest.raises(TimeoutError, match="runs on"):
        requests[0].wait(0.01)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(requests[1], 0.01))
    for wait in [requests[0].wait, peer.names, lambda: endpoint.connect(owner.ticket)]:
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c()
            wait()
    assert not requests[0].done() and requests[0].cancel() and not requests[0].cancel()
    with pytest.raises(gw.Error, match="cancelled"):
        requests[0].wait()
    owner.process.send_signal(signal.SIGCONT)
    requests[1].wait(60)
    assert (kept, cancelled) == (b"xxxx", bytes(64 * MIB))


def test_a_stopped_peer_times_out_and_connecting_again_works(owner: Owner) -> None:
    endpoint = gw.Endpoint(timeout=2)
    peer = endpoint.connect(owner.ticket)
    owner.stop()
    request = peer.write("a", bytes(64 * MIB))
    with pytest.raises(TimeoutError, match="has not answered") as raised:
        request.wait(60)
    assert isinstance(raised.value, ConnectionError)
    assert request.done() and not peer.connected
    owner.process.send_signal(signal.SIGCONT)
    assert endpoint.connect(owner.ticket).names() == {"a": 64 * MIB}


def test_a_write_is_cancelled_only_by_the_peers_word_or_the_end_of_the_connection(
    owner: Owner,
) -> None:
    peer = gw.Endpoint(timeout=10).connect(owner.ticket)
    owner.stop()
    request = peer.write("a", b"late", [(0, 0, 4)])
    with pytest.raises(TimeoutError):
        request.wait(0.2)
    assert request.cancel() and not peer.connected


def test_a_daemon_thread_that_waits_at_exit_prints_nothing() -> None:
    script = """
    import atexit, threading, time
    atexit.register(time.sleep, 0.2)
    threading.Thread(target=gw.Endpoint().next_notification, daemon=True).start()
    """
    assert run_script(script) == ""


def test_a_killed_peer_fails_every_request(owner: Owner) -> None:
    peer = gw.Endpoint().connect(owner.ticket)
    out = bytearray(64 * MIB)
    requests = [peer.read("a", out) for _ in range(2000)]
    eventually(lambda: any(out[::MIB]))
    owner.process.kill()
    with pytest.raises(ConnectionError, match="has gone"):
        requests[-1].wait(60)
    eventually(lambda: all(request.done() for request in requests))
    out.clear()


@pytest.mark.parametrize("keep", ["", "request = "])
def test_a_last_notification_arrives_though_its_program_exits(
    server: gw.Endpoint, keep: str
) -> None:
    run_script(f"{keep}gw.Endpoint().connect({server.address!r}).notify(b'bye')")
    notification = server.next_notification(0)
    assert notification and notification.message == b"bye"


def test_a_forked_child_gets_errors_and_disturbs_nothing() -> None:
    script = """
    import os, sys, warnings
    warnings.simplefilter("ignore")
    server = gw.Endpoint("127.0.0.1:0", transport="tcp")
    peer = gw.Endpoint().connect(server.ticket)
    request = peer.notify(b"")
    if os.fork() == 0:
        for call in [peer.names, request.wait, server.next_notification, lambda: peer.notify(b"")]:
            try:
                call()
            except gw.Error as error:
                print("fork" in str(error))
        sys.exit()
    os.wait()
    print(peer.names())
    """
    assert run_script(script) == "True\n" * 4 + "{}\n"

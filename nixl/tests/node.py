"""A NIXL agent with memory of its own, in this process or in another."""

import ctypes
import functools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from cuda_driver import Cuda

from nixl import _api as api

MIB = 1 << 20
# The length of a transfer that cannot end while its peer is stopped.
LONG = 96 * MIB


def noise(length: int, seed: int = 0) -> bytes:
    return np.random.default_rng([length, seed]).bytes(length)


def eventually(attempt: Callable[[], Any]) -> Any:
    """Return the first result of `attempt` that is true."""
    deadline = time.monotonic() + 60
    while not (result := attempt()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result


def locking(mode: str) -> dict[str, Any]:
    """Return the setting that makes NIXL lock its agent. Older releases leave that to the GIL."""
    modes = getattr(api, "nixl_thread_sync_t", None)
    return {"sync_mode": modes[f"NIXL_THREAD_SYNC_{mode}"]} if modes else {}


@functools.cache
def gpu(index: int) -> Cuda:
    return Cuda(index)


@dataclass(frozen=True)
class Region:
    kind: str
    address: int
    len: int
    device: int = 0

    def registration(self) -> list[tuple[int, int, int, str]]:
        return [(self.address, self.len, self.device, "")]

    def part(self, offset: int, length: int) -> "Region":
        return Region(self.kind, self.address + offset, length, self.device)

    def blocks(self, length: int, numbers: Iterable[int]) -> list["Region"]:
        return [self.part(length * number, length) for number in numbers]


class Node:
    def __init__(self, name: str, config: dict[str, Any] | None = None, **parameters: str) -> None:
        self.name = name
        self.arrays: list[np.ndarray] = []
        self.inbox: list[tuple[str, bytes]] = []
        self.agent = api.nixl_agent(
            name, api.nixl_agent_config(**{"backends": [], **(config or {})})
        )
        if not self.agent.backends:
            self.agent.create_backend("GDRW", parameters)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.agent, method)(*arguments)

    def leak(self) -> None:
        """Keep Python from ever destroying the agent."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def metadata(self) -> bytes:
        return self.agent.get_agent_metadata()

    def meet(self, other: "Node") -> str:
        self.agent.add_remote_agent(other.metadata())
        return other.name

    def allocate(self, kind: str, data: bytes, device: int = 0) -> Region:
        if kind == "DRAM":
            self.arrays.append(np.empty(len(data), np.uint8))
            address = self.arrays[-1].ctypes.data
        else:
            cuda = gpu(device)
            cuda.call("cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", device))
            address = cuda.get("cuMemAlloc_v2", len(data))
        region = Region(kind, address, len(data), device)
        self.fill(region, data)
        return region

    def register(self, region: Region) -> Region:
        self.agent.register_memory(region.registration(), region.kind)
        return region

    def deregister(self, region: Region) -> None:
        self.agent.deregister_memory(self.agent.get_reg_descs(region.registration(), region.kind))

    def holding(self, kind: str, data: bytes, device: int = 0) -> Region:
        return self.register(self.allocate(kind, data, device))

    def fill(self, region: Region, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8).ctypes.data
        if region.kind == "DRAM":
            ctypes.memmove(region.address, source, len(data))
        else:
            gpu(region.device).call("cuMemcpyHtoD_v2", region.address, source, len(data))
            gpu(region.device).call("cuStreamSynchronize", 0)

    def contents(self, region: Region) -> bytes:
        if region.kind == "DRAM":
            return ctypes.string_at(region.address, region.len)
        return gpu(region.device).download(region.address, region.len)

    def free(self, region: Region) -> None:
        gpu(region.device).call("cuMemFree_v2", region.address)

    def descriptors(self, ranges: Region | list[Region]) -> Any:
        ranges = ranges if isinstance(ranges, list) else [ranges]
        rows = [(each.address, each.len, each.device) for each in ranges]
        return self.agent.get_xfer_descs(rows, ranges[0].kind)

    def prepare(
        self, operation: str, ours: Any, theirs: Any, peer: str, message: bytes = b""
    ) -> Any:
        lists = self.descriptors(ours), self.descriptors(theirs)
        return self.agent.initialize_xfer(operation, *lists, peer, message)

    def wait(self, handle: Any) -> None:
        eventually(lambda: self.agent.check_xfer_state(handle) == "DONE")

    def run(self, *arguments: Any) -> None:
        """Prepare a transfer, post it and wait for it."""
        handle = self.prepare(*arguments)
        self.agent.transfer(handle)
        self.wait(handle)
        handle.release()

    def notifications(self, count: int) -> list[tuple[str, bytes]]:
        """Wait for at least `count`, and return all that have come."""

        def has_enough() -> bool:
            for sender, messages in self.agent.get_new_notifs().items():
                self.inbox += [(sender, message) for message in messages]
            return len(self.inbox) >= count

        eventually(has_enough)
        taken, self.inbox = self.inbox, []
        return taken


def serve(pipe: Connection, name: str, config: Any, parameters: dict[str, str]) -> None:
    node = Node(name, config, **parameters)
    while call := pipe.recv():
        try:
            pipe.send(getattr(node, call[0])(*call[1]))
        except Exception as error:  # noqa: BLE001
            pipe.send(RuntimeError(repr(error)))


class OtherProcess:
    """Has the methods of a `Node`. Between two of them, that process makes no call into NIXL."""

    def __init__(self, name: str, config: Any = None, **parameters: str) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, config, parameters))
        self.process.start()
        theirs.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self.pipe.send((method, arguments))
            if isinstance(result := self.pipe.recv(), RuntimeError):
                raise result
            return result

        return call

    def stop(self) -> None:
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self) -> None:
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def end(self) -> None:
        """Let it exit as a program does, which must go well."""
        if self.process.is_alive():
            self.resume()
            self.pipe.send(None)
            self.process.join(60)
            status = self.process.exitcode
            self.kill()
            assert status == 0

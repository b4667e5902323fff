"""Memory that is registered, removed and refused."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from cuda_driver import Cuda
from node import LONG, MIB, Node, Region, noise

from nixl import _bindings as nixl


def test_registering_pins_nothing(near: Node, doubles: Cuda) -> None:
    near.holding("VRAM", b"this opens the GPU")
    counters = ["rm_mapped_bytes", "host_locked_bytes"]
    before = list(map(doubles.count, counters))
    # It is four times the size of this GPU's BAR1.
    cache = Region("VRAM", doubles.get("cuMemAlloc_v2", 1024 * MIB), 1024 * MIB)
    near.register(cache)
    near.holding("DRAM", bytes(MIB))
    assert all(doubles.count(name) <= count for name, count in zip(counters, before, strict=True))
    near.deregister(cache)
    near.free(cache)


def test_memory_may_come_and_go_after_the_peers_have_met(near: Node, far: Any, kind: str) -> None:
    first, ours = far.holding(kind, noise(MIB, 1)), near.holding(kind, bytes(MIB))
    near.run("READ", ours, first, near.meet(far))
    later = far.holding(kind, noise(MIB, 2))
    with pytest.raises(nixl.nixlNotFoundError):
        near.run("READ", ours, later, "far")
    near.run("READ", ours, later, near.meet(far))

    far.deregister(first)
    with pytest.raises(nixl.nixlNotFoundError):
        near.run("READ", ours, first, "far", b"never")
    assert (near.contents(ours), far.notifications(0)) == (noise(MIB, 2), [])
    # An allocator gives the same range again, and the peer loads the metadata without a removal.
    far.register(first)
    near.run("READ", ours, first, near.meet(far))
    assert near.contents(ours) == noise(MIB, 1)


def test_an_agent_reaches_a_range_of_its_own_that_it_has_registered_again(near: Node) -> None:
    source, destination = near.holding("DRAM", noise(8)), near.holding("DRAM", bytes(8))
    near.deregister(source)
    near.run("READ", destination, near.register(source), "near")
    assert near.contents(destination) == noise(8)


def test_an_empty_region_may_be_in_a_list(near: Node, kind: str) -> None:
    source, destination = near.holding(kind, noise(8)), near.holding(kind, bytes(8))
    empty = near.register(Region(kind, 4096, 0))
    near.run("READ", [empty, destination], [empty, source], "near")
    assert near.contents(destination) == noise(8)


def test_the_address_says_which_gpu_has_the_memory(near: Node, cuda: Cuda) -> None:
    source = near.allocate("VRAM", noise(8))
    by_rank = near.register(Region("VRAM", source.address, 8, device=7))
    destination = near.holding("DRAM", bytes(8))
    near.run("READ", destination, by_rank, "near")
    assert near.contents(destination) == noise(8)


def test_memory_that_is_registered_twice_stays_until_both_are_undone(near: Node, far: Any) -> None:
    ours, theirs = near.holding("DRAM", bytes(8)), far.register(far.holding("DRAM", noise(8)))
    near.meet(far)
    far.deregister(theirs)
    near.run("READ", ours, theirs, "far")
    assert near.contents(ours) == noise(8)
    far.deregister(theirs)
    with pytest.raises(nixl.nixlNotFoundError):
        near.run("READ", ours, theirs, "far")


def test_a_prepared_list_that_outlives_its_memory_gives_an_error(near: Node, far: Any) -> None:
    ours, theirs = near.holding("DRAM", bytes(8)), far.holding("DRAM", noise(8))
    near.meet(far)

    def lists() -> list[Any]:
        sides = [("", ours), ("far", theirs)]
        return [near.agent.prep_xfer_dlist(name, near.descriptors(each)) for name, each in sides]

    def reload() -> None:
        near.agent.remove_remote_agent("far")
        near.meet(far)

    for outdate in [reload, lambda: near.deregister(ours)]:
        local, remote = lists()
        outdate()
        with pytest.raises((nixl.nixlNotFoundError, nixl.nixlInvalidParamError)):
            near.agent.make_prepped_xfer("READ", local, [0], remote, [0])


def test_deregistering_takes_memory_back_from_a_transfer(near: Node, far: Any, kind: str) -> None:
    ours, theirs = near.holding(kind, bytes(LONG)), far.holding("DRAM", b"\1" * LONG)
    handle = near.prepare("READ", ours, theirs, near.meet(far), b"never")
    near.agent.make_connection("far")
    far.stop()
    near.agent.transfer(handle)
    near.deregister(ours)
    far.resume()
    with pytest.raises(nixl.nixlCancelledError):
        near.wait(handle)
    with pytest.raises(nixl.nixlNotFoundError):
        near.agent.transfer(handle)
    near.agent.send_notif("far", b"afterwards")
    assert far.notifications(1) == [("near", b"afterwards")]
    assert near.contents(ours) == bytes(LONG)


def test_freed_gpu_memory_is_never_served(near: Node, far: Any, cuda: Cuda, capfd: Any) -> None:
    ours, theirs = near.holding("DRAM", bytes(4 * MIB)), far.holding("VRAM", noise(4 * MIB))
    near.meet(far)
    far.free(theirs)
    other = far.allocate("VRAM", noise(4 * MIB, 1))
    with pytest.raises(nixl.nixlBackendError):
        near.run("READ", ours, theirs, "far")
    assert "freed" in capfd.readouterr().err
    # As a rule the new memory has the same address, and the old metadata must not reach it.
    far.deregister(theirs)
    far.register(other)
    with pytest.raises(nixl.nixlNotFoundError):
        near.run("READ", ours, theirs, "far")
    assert "has deregistered or replaced that memory" in capfd.readouterr().err
    assert near.contents(ours) == bytes(4 * MIB)


def test_read_only_memory_can_only_be_a_source(near: Node, tmp_path: Path) -> None:
    (tmp_path / "weights").write_bytes(noise(8))
    with open(tmp_path / "weights", "rb") as file:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 8, prot=mmap.PROT_READ), np.uint8)
    read_only = near.register(Region("DRAM", weights.ctypes.data, 8))
    writable = near.holding("DRAM", bytes(8))
    with pytest.raises(nixl.nixlNotAllowedError):
        near.run("WRITE", writable, read_only, "near")
    with pytest.raises(nixl.nixlInvalidParamError):
        near.run("READ", read_only, writable, "near")
    near.run("READ", writable, read_only, "near")
    assert near.contents(writable) == noise(8)


def test_what_is_not_such_memory_is_refused_with_its_cause(
    near: Node, cuda: Cuda, capfd: Any
) -> None:
    on_host, on_gpu = near.allocate("DRAM", bytes(8)), near.allocate("VRAM", bytes(8))
    for region, words in [
        (Region("DRAM", 0, 8), "cannot read the 8 bytes at 0x0"),
        (Region("DRAM", on_host.address, 2**64 - 1), "cannot read the"),
        (Region("DRAM", on_gpu.address, 8), "register a GPU's memory as VRAM"),
        (Region("VRAM", on_host.address, 8), "pass device memory"),
        (Region("VRAM", on_gpu.address, 1 << 40), "pass device memory"),
    ]:
        with pytest.raises(nixl.nixlBackendError):
            near.register(region)
        assert words in capfd.readouterr().err, region

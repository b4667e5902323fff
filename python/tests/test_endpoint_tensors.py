"""Endpoints with the arrays of PyTorch, CuPy and JAX. Most of these need a real GPU."""

from collections.abc import Callable
from typing import Any

import gdr_window as gw
import pytest
from kit import MIB

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    if request.param == "cuda":
        request.getfixturevalue("real_cuda")
    return request.param


def give_other_data(tensor: Any) -> None:
    tensor.data = tensor.clone()


@pytest.mark.parametrize("length", [64, MIB])
@pytest.mark.parametrize(
    "replace",
    [
        lambda tensor: tensor.resize_(8 * MIB),
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.set_(tensor.clone()),
        lambda tensor: tensor.set_(tensor.untyped_storage(), 1, (8,)),
        give_other_data,
    ],
)
def test_a_tensor_that_has_lost_its_memory_is_never_served(
    server: gw.Endpoint, peer: gw.Peer, device: str, length: int, replace: Callable[[Any], object]
) -> None:
    tensor = torch.ones(length, dtype=torch.uint8, device=device)
    server.expose("a", tensor, writable=True)
    peer.read("a", out := bytearray(length)).wait(60)
    assert out == b"\1" * length
    try:
        replace(tensor)
    except RuntimeError as error:
        assert device == "cpu" and "not resizable" in str(error)
        return
    for move in [peer.read, peer.write]:
        with pytest.raises(gw.Error, match="resized or replaced"):
            move("a", out).wait(60)
    assert peer.connected


def test_a_cpu_tensor_cannot_be_freed_under_a_copy(server: gw.Endpoint) -> None:
    server.expose("a", tensor := torch.ones(8, dtype=torch.bfloat16, requires_grad=True))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)


def test_a_tensor_that_is_swapped_is_never_served(
    server: gw.Endpoint, peer: gw.Peer, device: str
) -> None:
    tensor = torch.ones(8, device=device)
    server.expose("a", tensor)
    # Some releases refuse the swap itself.
    with pytest.raises(RuntimeError, match=r"weakref|use_count|resized or replaced"):
        torch.utils.swap_tensors(tensor, torch.zeros(8, device=device))
        peer.read("a", bytearray(32)).wait(60)


def test_a_state_dict_moves_and_autograd_hears_of_it(
    server: gw.Endpoint, peer: gw.Peer, device: str
) -> None:
    theirs, ours = (torch.nn.Linear(300, 300).to(device, torch.bfloat16) for _ in range(2))
    for name, parameter in theirs.named_parameters():
        server.expose(name, parameter)
    version = ours.weight._version
    peer.read(ours.state_dict()).wait(60)
    assert torch.equal(ours.weight, theirs.weight) and torch.equal(ours.bias, theirs.bias)
    assert ours.weight._version > version


@pytest.mark.usefixtures("real_cuda")
@pytest.mark.parametrize("length", [1000, 8 * MIB])
def test_nobody_blocks_for_a_stream_and_nobody_gets_half_computed_bytes(
    server: gw.Endpoint, peer: gw.Peer, length: int
) -> None:
    remote, local = (torch.zeros(length, dtype=torch.uint8, device="cuda") for _ in range(2))
    out, pinned = bytearray(length), torch.zeros(length, dtype=torch.uint8).pin_memory()
    server.expose("other", bytearray(1), writable=True)
    # Loading a kernel would wait for the GPU.
    torch.cuda._sleep(1)
    local.fill_(0)
    torch.cuda.synchronize()

    def fill_slowly(tensor: Any, byte: int) -> None:
        torch.cuda._sleep(int(6e8))
        tensor.fill_(byte)

    for stream in [torch.cuda.Stream(), torch.cuda.default_stream()]:
        with torch.cuda.stream(stream):
            fill_slowly(remote, 1)
            server.expose("a", remote, writable=True)
            request = peer.read("a", out)
            peer.write("other", b"x").wait(60)
            assert not stream.query()
            request.wait(60)
            assert out == b"\1" * length

            fill_slowly(local, 2)
            request = peer.write("a", local)
            assert not stream.query()
            request.wait(60)
            assert bool((remote == 2).all())

            fill_slowly(local, 4)
            request = peer.write("a", pinned.copy_(local, non_blocking=True))
            assert not stream.query()
            request.wait(60)
            assert bool((remote == 4).all())

            fill_slowly(remote, 3)
            peer.notify(b"first")
            peer.notify(b"second", wait=False)
            assert not stream.query()
            notifications = [server.next_notification(60) for _ in range(2)]
            assert stream.query()
            assert [it and it.message for it in notifications] == [b"first", b"second"]
            server.withdraw("a")


@pytest.mark.usefixtures("real_cuda")
def test_cupy_and_jax_arrays(server: gw.Endpoint, peer: gw.Peer) -> None:
    cupy, jnp = pytest.importorskip("cupy"), pytest.importorskip("jax.numpy")
    computed = (jnp.ones((2048, 2048)) @ jnp.ones((2048, 2048))).astype(jnp.int32)
    with pytest.raises(ValueError, match="read-only"):
        server.expose("a", computed, writable=True)
    server.expose("a", computed)
    peer.read("a", out := cupy.zeros((2048, 2048), cupy.int32)).wait(60)
    assert bool((out == 2048).all())

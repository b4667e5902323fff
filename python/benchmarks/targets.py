"""Time the package against PyTorch and safetensors, as ratios in one run. It needs a GPU.

Usage: PYTHONPATH=python/examples python3 python/benchmarks/targets.py

It writes a file of 4 GiB to the temporary folder, and checks every byte that it copies.
"""

import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import gdr_window as gw
import numpy as np
import safetensors.torch
import torch
from load_safetensors import load_file

GIB = 1 << 30
ROUNDS = 9


def compare(what: str, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    """Print the medians of alternating rounds, after one untimed round. Each side times itself."""
    rounds = [(ours(), theirs()) for _ in range(ROUNDS + 1)][1:]
    our_time, their_time = (statistics.median(side) * 1e6 for side in zip(*rounds, strict=True))
    ratios = [their / our for our, their in rounds]
    print(
        f"{what:32} {our_time:12,.2f} us {their_time:12,.2f} us {their_time / our_time:6.1f} times"
        f" (rounds {min(ratios):.1f} to {max(ratios):.1f})"
    )


def each_of_many(statement: str, **names: object) -> Callable[[], float]:
    """Time a short statement, as the mean of many."""
    return lambda: timeit.timeit(statement, number=5000, globals=names) / 5000


def once(action: Callable[[], object]) -> Callable[[], float]:
    """Time a call until the GPU has finished. Freeing its result is not timed."""

    def timed() -> float:
        torch.cuda.empty_cache()
        started = time.perf_counter()
        _result = action()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    return timed


def words() -> None:
    x, small = torch.zeros(16, dtype=torch.int32, device="cuda"), np.ones(16, np.int32)
    names = {"x": x, "gw": gw, "small": small, "host": torch.from_numpy(small)}
    with gw.adopt(x) as buffer, buffer.lease(0, 64) as flag:
        names |= {"buffer": buffer, "flag": flag}
        for ours, theirs in [
            ("flag.load_u32(0)", "x[0].item()"),
            ("flag.store_u32(0, 1)", "x[0] = 1"),
            ("buffer.write(0, small)", "x.copy_(host)"),
            ("gw.copy(x, small)", "x.copy_(host)"),
        ]:
            compare(ours, each_of_many(ours, **names), each_of_many(theirs, **names))
        flag.store_u32(4, 7)
        assert x[:3].tolist() == [1, 7, 1] and flag.load_u32(0) == 1


def arrays() -> None:
    array = np.arange(2 * GIB // 8)
    host, tensor = (
        torch.from_numpy(array),
        torch.zeros(len(array), dtype=torch.int64, device="cuda"),
    )
    assert torch.equal(gw.copy(tensor, array).cpu(), host)
    assert np.array_equal(gw.copy(np.empty_like(array), tensor), array)
    compare(
        "2 GiB from NumPy", once(lambda: gw.copy(tensor, array)), once(lambda: tensor.copy_(host))
    )
    compare(
        "2 GiB to a new NumPy array",
        once(lambda: gw.copy(np.empty_like(array), tensor)),
        once(tensor.cpu),
    )


def files() -> None:
    """The file has 128 matrices of 32 MiB, and as many vectors."""
    shapes = {"weight": (4096, 4096), "bias": (4096,)}
    model = {
        f"{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(128)
        for name, shape in shapes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        safetensors.torch.save_file(model, path)
        loaded = load_file(path)
        assert loaded.keys() == model.keys() and all(
            torch.equal(loaded[k], model[k]) for k in model
        )
        compare(
            "4 GiB of safetensors",
            once(lambda: load_file(path)),
            once(lambda: safetensors.torch.load_file(path, device="cuda")),
        )


if __name__ == "__main__":
    print(f"{gw.Gpu(0, budget='220M').name}, PyTorch {torch.__version__}: ours, theirs, ratio")
    words()
    arrays()
    files()

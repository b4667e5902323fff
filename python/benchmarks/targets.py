"""Time the package against PyTorch and safetensors, as ratios in one run. It needs a GPU.

Usage: PYTHONPATH=python/examples python3 python/benchmarks/targets.py

It writes a file of 4 GiB to the temporary folder, and checks every byte that it copies.
"""

import os
import queue
import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gdr_window as gw
import numpy as np
import numpy.typing as npt
import safetensors.torch
import torch
from load_safetensors import load_file, read_header

MIB = 1 << 20
GIB = 1 << 30
ROUNDS = 9
DECODE_STEPS = 1000


def compare(what: str, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    """Print the medians of alternating rounds, after one untimed round. Each side times itself."""
    rounds = [(ours(), theirs()) for _ in range(ROUNDS + 1)][1:]
    our_time, their_time = (statistics.median(side) * 1e6 for side in zip(*rounds, strict=True))
    ratios = [their / our for our, their in rounds]
    print(
        f"{what:36} {our_time:12,.2f} us {their_time:12,.2f} us {their_time / our_time:6.2f} times"
        f" (rounds {min(ratios):.2f} to {max(ratios):.2f})"
    )


def each_of_many(statement: str, **names: object) -> Callable[[], float]:
    """Time a short statement, as the mean of many."""
    return lambda: timeit.timeit(statement, number=5000, globals=names) / 5000


def repeated(statement: str, **names: object) -> Callable[[], float]:
    """Time a statement of some milliseconds until the GPU has finished, as the mean of ten.

    It first lets the other side's threads stop spinning, and runs once untimed.
    """
    timer = timeit.Timer(f"{statement}; torch.cuda.synchronize()", globals=names | {"torch": torch})

    def timed() -> float:
        time.sleep(0.05)
        timer.timeit(1)
        return timer.timeit(10) / 10

    return timed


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
    """The stream is idle. PyTorch's calls wait for it, and a lease's do not."""
    x = torch.zeros(16, dtype=torch.int32, device="cuda")
    small = np.ones(16, np.int32)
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


def decode() -> None:
    """Time a decode step from its launch until Python holds its token, so both sides wait for it.

    The step is one CUDA graph: an embedding, two layers of 1,024 by 1,024, and 8,192 logits.
    A lease saves a fixed time, so the ratio falls as the step grows.
    """
    embedding, head = torch.randn(2, 8192, 1024, dtype=torch.bfloat16, device="cuda")
    layers = torch.randn(2, 1024, 1024, dtype=torch.bfloat16, device="cuda") / 32
    position = torch.zeros(1, dtype=torch.int64, device="cuda")
    token = torch.zeros(1, dtype=torch.int64, device="cuda")

    def step() -> None:
        hidden = embedding.index_select(0, position.add_(1))
        for layer in layers:
            hidden = torch.nn.functional.linear(hidden, layer).relu_()
        torch.argmax(torch.nn.functional.linear(hidden, head), dim=1, out=token)

    step()  # cuBLAS cannot start up during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def by_item() -> int:
        graph.replay()
        return int(token.item())

    def by_lease() -> int:
        # This is -1, which a counter that wraps takes to be behind every token.
        flag.store_u64(0, 0xFFFF_FFFF_FFFF_FFFF)
        graph.replay()
        return flag.wait_at_least_u64(0, 0, 5.0)

    def each_step(next_token: Callable[[], int]) -> float:
        position.zero_()
        torch.cuda.synchronize()
        started = time.perf_counter()
        tokens = [next_token() for _ in range(DECODE_STEPS)]
        elapsed = time.perf_counter() - started
        assert tokens == expected
        return elapsed / DECODE_STEPS

    position.zero_()
    expected = [by_item() for _ in range(DECODE_STEPS)]
    assert len(set(expected)) > 10, "a stale token would go unnoticed"
    with gw.adopt(token) as buffer, buffer.lease(0, 8) as flag:
        compare(
            "a decode step, against .item()",
            lambda: each_step(by_lease),
            lambda: each_step(by_item),
        )


def arrays() -> None:
    array = np.arange(2 * GIB // 8)
    host = torch.from_numpy(array)
    tensor = torch.zeros(len(array), dtype=torch.int64, device="cuda")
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


def table_of_blocks(places: npt.NDArray[np.int64], block_len: int) -> npt.NDArray[np.int64]:
    """Return the rows for blocks that lie side by side on the host, and at these places."""
    rows = np.stack([np.arange(len(places)), places, np.ones_like(places)], axis=1)
    rows *= block_len
    return rows


def blocks() -> None:
    """Swap 2,000 blocks of 32 KiB, out of 20,000. Our time includes making the table."""
    block_len = 32 << 10
    cache = torch.zeros(20_000, block_len // 8, dtype=torch.int64, device="cuda")
    buffer = gw.adopt(cache)
    chosen = np.random.default_rng(0).permutation(len(cache))[:2000]
    pageable = torch.randint(1 << 60, (len(chosen), cache.shape[1]))
    pinned = torch.empty_like(pageable).pin_memory()

    def rows() -> npt.NDArray[np.int64]:
        return table_of_blocks(chosen, block_len)

    def scatter(host: torch.Tensor) -> None:
        staged = pinned if host is pinned else pinned.copy_(host)
        cache[torch.from_numpy(chosen).cuda()] = staged.to("cuda", non_blocking=True)

    def gather(host: torch.Tensor) -> None:
        pinned.copy_(cache.index_select(0, torch.from_numpy(chosen).cuda()))
        if host is not pinned:
            host.copy_(pinned)

    buffer.write_batch(pageable, rows())
    buffer.read_batch(pinned, rows())
    assert torch.equal(cache[chosen].cpu(), pageable) and torch.equal(pinned, pageable)
    for kind, host in [("pageable", pageable), ("page-locked", pinned)]:
        names = {"buffer": buffer, "rows": rows, "host": host, "gather": gather, "scatter": scatter}
        for way, ours, theirs in [
            ("in", "buffer.write_batch(host, rows())", "scatter(host)"),
            ("out", "buffer.read_batch(host, rows())", "gather(host)"),
        ]:
            compare(
                f"2,000 blocks {way}, {kind}", repeated(ours, **names), repeated(theirs, **names)
            )


def images() -> None:
    """The GPU's tensor is channels-last, and the pageable one is contiguous."""
    for shape, dtype in [
        ((256, 3, 224, 224), torch.uint8),
        ((64, 3, 224, 224), torch.float32),
        ((64, 256, 56, 56), torch.float16),
    ]:
        host = torch.randint(100, shape).to(dtype)
        x = torch.zeros_like(host, device="cuda", memory_format=torch.channels_last)
        assert torch.equal(gw.copy(x, host).cpu(), host)
        assert torch.equal(gw.copy(torch.zeros_like(host), x), host)
        names = {"gw": gw, "x": x, "host": host}
        for way, ours, theirs in [
            ("in", "gw.copy(x, host)", "x.copy_(host)"),
            ("out", "gw.copy(host, x)", "host.copy_(x)"),
        ]:
            what = f"{shape[1]} channels of {dtype} {way}"
            compare(what, repeated(ours, **names), repeated(theirs, **names))


def guest() -> None:
    """Print how much of their speed matrix products keep while another thread writes batches."""
    buffer = gw.adopt(torch.zeros(GIB, dtype=torch.uint8, device="cuda"), wait=False)
    host = np.ones(256 * MIB, np.uint8)
    gw.Gpu(0).load_kernel()

    def products(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        count = 0
        while time.perf_counter() - started < 0.4:
            for _ in range(50):
                torch.mm(matrix, matrix)
            torch.cuda.current_stream().synchronize()
            count += 1
        return count / (time.perf_counter() - started)

    def write(block_len: int, started: threading.Event, stop: threading.Event) -> None:
        places = np.random.default_rng(0).permutation(GIB // block_len)
        rows = table_of_blocks(places[: len(host) // block_len], block_len)
        while not stop.is_set():
            buffer.write_batch(host, rows)
            started.set()

    for side in [2048, 4096, 8192]:
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
        products(matrix)
        for block_len in [4 << 10, 32 << 10, 512 << 10]:
            alone = products(matrix)
            started, stop = threading.Event(), threading.Event()
            with ThreadPoolExecutor(1) as threads:
                writer = threads.submit(write, block_len, started, stop)
                started.wait(10)
                kept = products(matrix) / alone
                stop.set()
                writer.result()
            print(
                f"products of {side} by {side} keep {kept:.2f} beside {block_len >> 10} KiB blocks"
            )


class PageLockedLoader:
    """The loader that a careful user writes with PyTorch alone.

    Threads read chunks into page-locked buffers, each of which has a stream that copies it to the
    GPU. There are two buffers for each thread, so that reads and copies overlap. The threads and
    the buffers are kept between loads, so starting them is not timed.
    """

    def __init__(self, threads: int, chunk_len: int) -> None:
        self.description = f"{threads} threads and chunks of {chunk_len // MIB} MiB"
        self.chunk_len = chunk_len
        self.threads = ThreadPoolExecutor(threads)
        self.buffers: queue.SimpleQueue[tuple[torch.Tensor, torch.cuda.Stream]]
        self.buffers = queue.SimpleQueue()
        for _ in range(2 * threads):
            buffer = torch.empty(chunk_len, dtype=torch.uint8, pin_memory=True)
            self.buffers.put((buffer, torch.cuda.Stream()))

    def load_chunk(self, descriptor: int, offset: int, chunk: torch.Tensor) -> None:
        buffer, stream = self.buffers.get()
        try:
            stream.synchronize()
            staged = buffer[: len(chunk)]
            if os.preadv(descriptor, [staged.numpy().data], offset) != len(chunk):
                raise EOFError(f"the file ends within the chunk at {offset}")
            with torch.cuda.stream(stream):
                chunk.copy_(staged, non_blocking=True)
        finally:
            self.buffers.put((buffer, stream))

    def load_file(self, path: Path) -> dict[str, torch.Tensor]:
        """Each tensor is allocated while the earlier ones load."""
        torch.cuda.synchronize()
        tensors = {}
        jobs = []
        with open(path, "rb") as file:
            data_offset, entries = read_header(file)
            for entry in entries:
                data = torch.empty(entry.end - entry.start, dtype=torch.uint8, device="cuda")
                tensors[entry.name] = data.view(entry.dtype).view(entry.shape)
                for index, chunk in enumerate(data.split(self.chunk_len)):
                    offset = data_offset + entry.start + index * self.chunk_len
                    jobs.append(self.threads.submit(self.load_chunk, file.fileno(), offset, chunk))
            for job in jobs:
                job.result()
        torch.cuda.synchronize()
        return tensors


def fastest_loader(path: Path) -> PageLockedLoader:
    """Return the page-locked loader whose settings suit this machine best."""

    def best_time(loader: PageLockedLoader) -> float:
        timed = once(lambda: loader.load_file(path))
        return min(timed() for _ in range(3))

    loaders = (
        PageLockedLoader(threads, chunk_len)
        for threads in [8, 12, 16]
        for chunk_len in [4 * MIB, 8 * MIB, 16 * MIB]
    )
    return min(loaders, key=best_time)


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
        by_hand = fastest_loader(path)
        for load in [load_file, by_hand.load_file]:
            # Freed memory may still hold an earlier load, so leave only zeroes in PyTorch's cache.
            torch.cuda.empty_cache()
            torch.zeros(5 * GIB, dtype=torch.uint8, device="cuda")
            loaded = load(path)
            assert loaded.keys() == model.keys()
            assert all(torch.equal(loaded[name], model[name]) for name in model)
            del loaded
        compare(
            "4 GiB of safetensors",
            once(lambda: load_file(path)),
            once(lambda: safetensors.torch.load_file(path, device="cuda")),
        )
        compare(
            "4 GiB, against a page-locked loader",
            once(lambda: load_file(path)),
            once(lambda: by_hand.load_file(path)),
        )
        print(f"The fastest page-locked loader had {by_hand.description}.")


if __name__ == "__main__":
    print(f"{gw.Gpu(0, budget='220M').name}, PyTorch {torch.__version__}: ours, theirs, ratio")
    words()
    decode()
    arrays()
    blocks()
    images()
    guest()
    files()

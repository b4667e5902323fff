"""Our endpoint and other engines, from GPU to GPU between two processes over loopback TCP.

Each moves 1 GiB, then 2,000 scattered blocks of 32 KiB, then 4 KiB. Name engines as arguments to
run only those: `gdrw` and `ucx` are NIXL with our back end and with its own. It needs PyTorch, and
skips an engine that is not installed. Each is tried with several settings. With IDLE, NIXL's passive
end does not poll. None may use CUDA IPC or shared memory, since the run stands in for two machines.
Some engines listen on every address, so give it a network of its own:

    unshare --net sh -c 'ip link set lo up && python benches/engines.py'
"""

import importlib.util
import multiprocessing
import os
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import torch
import torch.distributed

LEN = 1 << 30
TIME_LIMIT = 90


@dataclass
class Work:
    """Blocks of one size, by their numbers in the source and in the destination."""

    block: int
    sources: list[int]
    destinations: list[int]
    rounds: int
    # How many requests one round makes, one after another.
    requests: int = 1

    def offsets(self, sends: bool) -> list[int]:
        return [self.block * number for number in (self.sources if sends else self.destinations)]


def works() -> list[Work]:
    pieces = list(range(int(os.environ.get("PIECES", "1"))))
    random = np.random.default_rng(0)
    sources, destinations = (random.permutation(LEN >> 15)[:2000].tolist() for _ in range(2))
    return [
        Work(LEN // len(pieces), pieces, pieces, rounds=5),
        Work(32 << 10, sources, destinations, rounds=15),
        Work(4096, [0], [0], rounds=5, requests=200),
    ]


@dataclass
class End:
    """One of the two processes."""

    tensor: torch.Tensor
    sends: bool
    peer: Connection

    @property
    def calls(self) -> bool:
        """Whether this end makes the requests of a one-sided engine."""
        return self.sends != ("READ" in os.environ)

    def swap(self, ours: object) -> object:
        self.peer.send(ours)
        return self.peer.recv()


# It returns what makes one request and waits for it. At the passive end of a one-sided engine,
# that does only what the engine needs to make progress.
Engine = Callable[[End], Callable[[Work], Callable[[], object]]]


def wait_passively(end: End) -> Callable[[], object]:
    return lambda: end.peer.poll(None)


def ours(end: End) -> Callable[[Work], Callable[[], object]]:
    gw = importlib.import_module("gdr_window")
    endpoint = gw.Endpoint("127.0.0.1:0", plaintext="PLAINTEXT" in os.environ)
    buffer = gw.adopt(end.tensor)
    endpoint.expose("a", buffer, writable=True)
    peer = endpoint.connect(end.swap(endpoint.ticket))
    move = peer.write if end.sends else peer.read

    def prepare(work: Work) -> Callable[[], object]:
        columns = work.offsets(end.sends), work.offsets(not end.sends)
        rows = np.array([(*offsets, work.block) for offsets in zip(*columns, strict=True)])
        return (lambda: move("a", buffer, rows).wait()) if end.calls else wait_passively(end)

    return prepare


def broadcast(backend: str, end: End) -> Callable[[Work], Callable[[], object]]:
    store = os.path.join(tempfile.mkdtemp(), "store")
    theirs = end.swap(store)
    torch.distributed.init_process_group(
        backend,
        init_method=f"file://{store if end.sends else theirs}",
        rank=int(not end.sends),
        world_size=2,
    )

    def send(pieces: list[torch.Tensor]) -> None:
        for work in [torch.distributed.broadcast(piece, 0, async_op=True) for piece in pieces]:
            work.wait()

    def prepare(work: Work) -> Callable[[], object]:
        blocks = end.tensor.view(-1, work.block)
        numbers = work.sources if end.sends else work.destinations
        index = torch.tensor(numbers, device="cuda")
        packed = blocks[index] if len(numbers) > 100 else None
        words = blocks.view(torch.int64)

        def move() -> None:
            if packed is None:
                send([blocks[number] for number in numbers])
            else:
                if end.sends:
                    torch.index_select(words, 0, index, out=packed.view(torch.int64))
                send(list(packed.chunk(int(os.environ.get("PIECES", "1")))))
                if not end.sends:
                    words.index_copy_(0, index, packed.view(torch.int64))
            torch.cuda.synchronize()

        return move

    return prepare


def gloo(end: End) -> Callable[[Work], Callable[[], object]]:
    return broadcast("gloo", end)


def nccl(end: End) -> Callable[[Work], Callable[[], object]]:
    # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"host{int(end.sends)}"
    return broadcast("nccl", end)


def through_nixl(backend: str, end: End) -> Callable[[Work], Callable[[], object]]:
    api = importlib.import_module("nixl_cu13._api")
    threads = int(os.environ.get("THREADS", "0"))
    config = api.nixl_agent_config(backends=[backend], num_threads=threads)
    agent = api.nixl_agent(f"agent{int(end.sends)}", config)
    agent.register_memory(end.tensor)
    name = agent.add_remote_agent(end.swap(agent.get_agent_metadata()))
    theirs = end.swap(end.tensor.data_ptr())
    assert isinstance(theirs, int)

    def make_progress() -> None:
        for _ in range(500):
            agent.get_new_notifs()

    def prepare(work: Work) -> Callable[[], object]:
        if not end.calls:
            return wait_passively(end) if "IDLE" in os.environ else make_progress
        local, remote = (
            agent.get_xfer_descs([(base + at, work.block, 0) for at in work.offsets(sends)], "VRAM")
            for base, sends in [(end.tensor.data_ptr(), end.sends), (theirs, not end.sends)]
        )
        handle = agent.initialize_xfer("WRITE" if end.sends else "READ", local, remote, name)

        def move() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE", state

        return move

    return prepare


def ucx(end: End) -> Callable[[Work], Callable[[], object]]:
    return through_nixl("UCX", end)


def gdrw(end: End) -> Callable[[Work], Callable[[], object]]:
    os.environ.setdefault(
        "NIXL_PLUGIN_DIR", importlib.import_module("gdr_window").nixl_plugin_dir()
    )
    os.environ["GDR_WINDOW_NIXL_ADDRESS"] = "127.0.0.1"
    return through_nixl("GDRW", end)


def mooncake(end: End) -> Callable[[Work], Callable[[], object]]:
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(end.tensor.data_ptr(), LEN) == 0
    name = end.swap(f"127.0.0.1:{engine.get_rpc_port()}")
    theirs = end.swap(end.tensor.data_ptr())
    assert isinstance(theirs, int)

    def prepare(work: Work) -> Callable[[], object]:
        local = [end.tensor.data_ptr() + at for at in work.offsets(True)]
        remote = [theirs + at for at in work.offsets(False)]
        lens = [work.block] * len(local)

        def move() -> None:
            assert engine.batch_transfer_sync_write(name, local, remote, lens) == 0

        return move if end.calls else wait_passively(end)

    return prepare


UCX = "UCX_TLS=tcp,cuda_copy UCX_NET_DEVICES=lo"
UCX_TUNED = (
    f"{UCX} UCX_TCP_TX_SEG_SIZE=1M UCX_TCP_RX_SEG_SIZE=1M "
    "UCX_TCP_TX_BUFS_GROW=8 UCX_TCP_RX_BUFS_GROW=8"
)
NCCL = "NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo"
MOONCAKE = "MC_FORCE_TCP=1 MC_TCP_ENABLE_CONNECTION_POOL=1 MC_TCP_SLICE_SIZE=2097152"
# Each is an engine, the package that it needs, and its environment.
RUNS: list[tuple[Engine, str, str]] = [
    (ours, "gdr_window", ""),
    (ours, "gdr_window", "READ=1"),
    (ours, "gdr_window", "PLAINTEXT=1"),
    (gloo, "torch", "GLOO_SOCKET_IFNAME=lo"),
    (gloo, "torch", "PIECES=32 GLOO_SOCKET_IFNAME=lo"),
    (gloo, "torch", "PIECES=32 GLOO_SOCKET_IFNAME=lo,lo,lo,lo,lo,lo,lo,lo"),
    (nccl, "torch", NCCL),
    (nccl, "torch", f"{NCCL} NCCL_SOCKET_NTHREADS=4 NCCL_NSOCKS_PERTHREAD=2"),
    (gdrw, "nixl_cu13", ""),
    (gdrw, "nixl_cu13", "READ=1"),
    (gdrw, "nixl_cu13", "IDLE=1"),
    (ucx, "nixl_cu13", UCX),
    (ucx, "nixl_cu13", UCX_TUNED),
    (ucx, "nixl_cu13", f"READ=1 {UCX_TUNED}"),
    (ucx, "nixl_cu13", f"IDLE=1 {UCX_TUNED}"),
    (ucx, "nixl_cu13", f"THREADS=8 {UCX_TUNED}"),
    (mooncake, "mooncake", MOONCAKE),
]


def time_round(end: End, move: Callable[[], object], requests: int, is_one_sided: bool) -> float:
    """Returns the time for each request, at the slower of the ends that take part."""
    end.swap(None)
    if is_one_sided and not end.calls:
        while not end.peer.poll():
            move()
        seconds = 0.0
    else:
        started = time.perf_counter()
        for _ in range(requests):
            move()
        seconds = (time.perf_counter() - started) / requests
    theirs = end.swap(seconds)
    assert isinstance(theirs, float)
    return max(seconds, theirs)


def play(engine: Engine, settings: str, sends: bool, peer: Connection) -> None:
    """Plays one end. The first round of each work is checked, and not timed."""
    os.environ.update(dict(setting.split("=") for setting in settings.split()))
    torch.manual_seed(0)
    pattern = torch.randint(256, (LEN,), dtype=torch.uint8, device="cuda")
    end = End(pattern.clone(), sends, peer)
    torch.cuda.synchronize()
    prepare = engine(end)
    figures = []
    for work in works():
        if not sends:
            end.tensor.zero_()
        move = prepare(work)
        torch.cuda.synchronize()
        is_one_sided = engine not in (gloo, nccl)
        time_round(end, move, work.requests, is_one_sided)
        found = end.tensor.view(-1, work.block)[work.destinations]
        assert sends or torch.equal(found, pattern.view(-1, work.block)[work.sources])
        torch.cuda.synchronize()
        rounds = (time_round(end, move, work.requests, is_one_sided) for _ in range(work.rounds))
        seconds = statistics.median(rounds)
        rate = work.block * len(work.sources) / 1e9 / seconds
        figures.append(f"{rate:5.1f} GB/s" if work.requests == 1 else f"{seconds * 1e6:5.0f} µs")
    if not sends:
        print(f"{engine.__name__:8}", *figures, settings, sep="  ", flush=True)
    end.swap(None)
    os._exit(0)


def main() -> None:
    context = multiprocessing.get_context("fork")
    os.environ["GDR_WINDOW_KEY"] = secrets.token_hex(32)
    print(f"{'':8}  {'1 GiB':>10}  {'blocks':>10}  {'4 KiB':>8}", flush=True)
    for engine, package, settings in RUNS:
        if sys.argv[1:] and engine.__name__ not in sys.argv[1:]:
            continue
        if importlib.util.find_spec(package) is None:
            print(f"{engine.__name__:8} skipped: {package} is not installed", flush=True)
            continue
        ends = [
            context.Process(target=play, args=(engine, settings, sends, pipe))
            for sends, pipe in zip((True, False), context.Pipe(), strict=True)
        ]
        for end in ends:
            end.start()
        deadline = time.monotonic() + TIME_LIMIT
        while all(end.exitcode is None for end in ends) and time.monotonic() < deadline:
            time.sleep(0.05)
        for end in ends:
            end.join(2)
            end.kill()
        if any(end.exitcode != 0 for end in ends):
            print(f"{engine.__name__:8} failed: {settings}", flush=True)


if __name__ == "__main__":
    main()

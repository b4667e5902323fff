"""A trainer pushes its state dict to several inference servers, with or without a GPU.

Each push is one request for each server, and they all run at once. Its notification tells the
server which step it now has. Run it with `python push_weights.py`.
"""

import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import gdr_window as gw
import numpy as np
from devices import to_device, to_numpy

SHAPES = {"embedding.weight": (4096, 512), "head.weight": (512, 512), "head.bias": (512,)}
SERVERS = 3
STEPS = 3
TIMEOUT = 60


def state_dict(step: int) -> dict[str, Any]:
    """Stands for the model after a step of training."""
    random = np.random.default_rng(step)
    return {name: to_device(random.random(shape, np.float32)) for name, shape in SHAPES.items()}


def serve(trainer: Connection) -> None:
    weights = state_dict(0)
    with gw.Endpoint("127.0.0.1:0") as endpoint:
        for name, tensor in weights.items():
            endpoint.expose(name, tensor, writable=True)
        trainer.send(endpoint.ticket)
        while (push := endpoint.next_notification(TIMEOUT)) and push.message != b"stop":
            for name, expected in state_dict(int(push.message)).items():
                assert np.array_equal(to_numpy(weights[name]), to_numpy(expected))
            # The trainer must not write while these weights are in use.
            push.peer.notify(b"ready for the next")


def train(tickets: list[str]) -> None:
    with gw.Endpoint() as endpoint:
        servers = [endpoint.connect(ticket) for ticket in tickets]
        for step in range(1, STEPS + 1):
            weights = state_dict(step)
            for request in [server.write(weights, notify=b"%d" % step) for server in servers]:
                request.wait(TIMEOUT)
            if not all(endpoint.next_notification(TIMEOUT) for _ in servers):
                raise TimeoutError("a server has gone silent")
            print(f"step {step}: {len(servers)} servers have the weights")
        for server in servers:
            server.notify(b"stop").wait(TIMEOUT)


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(SERVERS)]
    servers = [spawn.Process(target=serve, args=(theirs,), daemon=True) for _, theirs in pipes]
    for server, (_, theirs) in zip(servers, pipes, strict=True):
        server.start()
        theirs.close()
    train([ours.recv() for ours, _ in pipes])
    for server in servers:
        server.join()
    raise SystemExit(any(server.exitcode for server in servers))


if __name__ == "__main__":
    main()

"""A prefill worker hands the KV blocks of each prompt to a decode worker, with or without a GPU.

The decode worker pulls the blocks of every layer in one request. That request's notification tells
the prefill worker that it may use them again. Run it with `python prefill_decode.py`.
"""

import json
import multiprocessing
from typing import Any

import gdr_window as gw
import numpy as np
from devices import to_device, to_numpy

LAYERS = 8
BLOCKS = 128
BLOCK_BYTES = 32 << 10
PROMPTS = 4
TIMEOUT = 60


def new_cache() -> dict[str, Any]:
    shape = (BLOCKS, BLOCK_BYTES // 2)
    return {f"layer.{layer}": to_device(np.zeros(shape, np.float16)) for layer in range(LAYERS)}


def values_of(prompt: int, layer: int, count: int) -> Any:
    """Stands for the model: it gives the blocks that a prompt has in one layer."""
    random = np.random.default_rng([prompt, layer])
    return random.random((count, BLOCK_BYTES // 2)).astype(np.float16)


def next_notification(endpoint: gw.Endpoint) -> gw.Notification:
    notification = endpoint.next_notification(TIMEOUT)
    if notification is None:
        raise TimeoutError("the other worker has gone silent")
    return notification


def prefill(decode_ticket: str) -> None:
    cache = new_cache()
    free = np.random.default_rng(0).permutation(BLOCKS).tolist()
    with gw.Endpoint() as endpoint:
        for name, layer in cache.items():
            endpoint.expose(name, layer)
        decoder = endpoint.connect(decode_ticket)
        for prompt in range(PROMPTS):
            blocks = [free.pop() for _ in range(10 + 5 * prompt)]
            for number, layer in enumerate(cache.values()):
                layer[blocks] = to_device(values_of(prompt, number, len(blocks)))
            # This is sent once the kernels that are queued have ended.
            decoder.notify(json.dumps({"prompt": prompt, "blocks": blocks}).encode())
        for _ in range(PROMPTS):
            free += json.loads(next_notification(endpoint).message)["blocks"]
    assert len(free) == BLOCKS


def decode(endpoint: gw.Endpoint) -> None:
    cache = new_cache()
    free = list(range(BLOCKS))
    for _ in range(PROMPTS):
        offer = next_notification(endpoint)
        prompt, theirs = json.loads(offer.message).values()
        ours = [free.pop() for _ in theirs]
        rows = BLOCK_BYTES * np.array([ours, theirs, [1] * len(ours)]).T
        offer.peer.read(cache, ranges=rows, notify=offer.message).wait(TIMEOUT)
        for number, layer in enumerate(cache.values()):
            assert np.array_equal(to_numpy(layer[ours]), values_of(prompt, number, len(ours)))
        print(f"prompt {prompt}: {len(ours)} blocks in each of {LAYERS} layers have arrived")


def main() -> None:
    with gw.Endpoint("127.0.0.1:0") as endpoint:
        spawn = multiprocessing.get_context("spawn")
        worker = spawn.Process(target=prefill, args=(endpoint.ticket,), daemon=True)
        worker.start()
        decode(endpoint)
        worker.join()
    raise SystemExit(worker.exitcode)


if __name__ == "__main__":
    main()

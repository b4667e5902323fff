"""Reach PyTorch tensors from the CPU through a window in BAR1. It needs a GPU.

Usage: python3 pytorch.py
"""

import gdr_window as gw
import numpy as np
import torch

GIB = 1 << 30


def main() -> None:
    gpu = gw.Gpu(0)

    # Whole arrays go in one call, which first waits for the tensor's current stream.
    array = np.arange(GIB // 8)
    tensor = torch.empty(array.shape, dtype=torch.int64, device="cuda")
    gw.copy(tensor, array)
    tensor.neg_()
    assert (gw.copy(np.empty_like(array), tensor) == -array).all()

    # A buffer reaches any part of a tensor, and a lease does so in a microsecond.
    with gw.adopt(tensor) as buffer, buffer.lease(0, 64) as flags:
        buffer.write(4096, np.array([20, 22]))
        flags.publish_u64(0, 1)
        tensor[1:2] = tensor[0:1] * (tensor[512:513] + tensor[513:514])
        flags.wait_u64(8, 42, timeout=5)

    # Memory of ours becomes a tensor without a copy.
    large = gpu.alloc(8 * GIB)
    large.write(5 * GIB, b"past 4 GiB", route="window")
    print(bytes(torch.from_dlpack(large)[5 * GIB :][:10].tolist()).decode())
    print(f"BAR1 in use was at most {gpu.stats()['peak_mapped'] >> 20} MiB")


if __name__ == "__main__":
    main()

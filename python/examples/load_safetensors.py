"""Load a safetensors file into PyTorch tensors on a GPU, with no copy of it in host memory.

Usage: python3 load_safetensors.py FILE
"""

import argparse
import json
import math
import os

import gdr_window as gw
import torch

MAX_HEADER = 100_000_000  # the format's own limit
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
# PyTorch's fastest kernels expect at least this alignment.
ALIGNMENT = 16


def load_file(path: str | os.PathLike[str], device: str = "cuda") -> dict[str, torch.Tensor]:
    """Return the file's tensors. They share one allocation, which lives as long as any of them."""
    with open(path, "rb") as file:
        # The file is the length of its header, the header in JSON, and then the data.
        header_len = int.from_bytes(file.read(8), "little")
        data_len = os.fstat(file.fileno()).st_size - 8 - header_len
        if header_len > MAX_HEADER or data_len < 0:
            raise ValueError(f"{file.name!r} is not a safetensors file")
        header = json.loads(file.read(header_len))
        data = torch.empty(data_len, dtype=torch.uint8, device=device)
        gw.adopt(data).copy_from_file(file, 8 + header_len)

    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name!r} has the unknown type {entry['dtype']!r}")
        dtype, shape, (start, end) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        if not 0 <= start <= end <= data_len or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(
                f"{name!r} of shape {shape} is not at {start}:{end} of {data_len} bytes"
            )
        part = data[start:end]
        tensors[name] = (part.clone() if start % ALIGNMENT else part).view(dtype).view(shape)
    return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    for name, tensor in load_file(parser.parse_args().file).items():
        print(f"{name!r}: {tensor.dtype} {list(tensor.shape)}")

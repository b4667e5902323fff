"""Load a safetensors file into PyTorch tensors on a GPU, with no copy of it in host memory.

Usage: python3 load_safetensors.py FILE
"""

import argparse
import itertools
import json
import math
import os
from typing import Any, BinaryIO, NamedTuple

import gdr_window as gw
import torch

MAX_HEADER = 100_000_000  # the format's own limit
# Neighbouring tensors are read together, since one long copy is faster than many short ones.
GROUP_LEN = 256 << 20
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


class Entry(NamedTuple):
    """A tensor, and where its bytes are in the file's data."""

    name: str
    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


def check_entry(name: str, fields: dict[str, Any], data_len: int) -> Entry:
    dtype = DTYPES.get(fields["dtype"])
    shape = fields["shape"]
    start, end = fields["data_offsets"]
    if dtype is None:
        raise ValueError(f"{name!r} has the unknown type {fields['dtype']!r}")
    if not 0 <= start <= end <= data_len or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name!r} of shape {shape} is not at {start}:{end} of {data_len} bytes")
    return Entry(name, dtype, shape, start, end)


def read_header(file: BinaryIO) -> tuple[int, list[Entry]]:
    """Return the offset of the file's data, and the tensors in the order of their bytes."""
    # The file is the length of its header, the header in JSON, and then the data.
    header_len = int.from_bytes(file.read(8), "little")
    data_len = os.fstat(file.fileno()).st_size - 8 - header_len
    if header_len > MAX_HEADER or data_len < 0:
        raise ValueError(f"{file.name!r} is not a safetensors file")
    header = json.loads(file.read(header_len))
    header.pop("__metadata__", None)
    entries = [check_entry(name, fields, data_len) for name, fields in header.items()]
    return 8 + header_len, sorted(entries, key=lambda entry: entry.start)


def load_file(path: str | os.PathLike[str], device: str = "cuda") -> dict[str, torch.Tensor]:
    """Return the file's tensors by their names. One group at a time is on the GPU twice."""
    with open(path, "rb") as file:
        data_offset, entries = read_header(file)
        tensors = {}
        for _, members in itertools.groupby(entries, lambda entry: entry.start // GROUP_LEN):
            group = list(members)
            start = group[0].start
            end = max(entry.end for entry in group)
            data = torch.empty(end - start, dtype=torch.uint8, device=device)
            gw.adopt(data).copy_from_file(file, data_offset + start)
            for entry in group:
                # The clone gives each tensor aligned memory of its own.
                own = data[entry.start - start : entry.end - start].clone()
                tensors[entry.name] = own.view(entry.dtype).view(entry.shape)
            del data
        return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    for name, tensor in load_file(parser.parse_args().file).items():
        print(f"{name!r}: {tensor.dtype} {list(tensor.shape)}")

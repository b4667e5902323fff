"""Load a safetensors file into PyTorch tensors on a GPU, with no copy of it in host memory.

Usage: python3 load_safetensors.py FILE
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, TypeGuard

import gdr_window as gw
import torch

MAX_HEADER = 100_000_000  # the format's own limit
# Neighbouring tensors are read together, since one long copy is faster than many short ones.
GROUP_LEN = 512 << 20
# A load allocates at most this much GPU memory beyond that of the tensors that it returns.
SPARE_LEN = 16 << 20
# PyTorch's name for each type of the format. Its older releases lack some of them.
DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
SIX_BIT_TYPES = ["F6_E2M3", "F6_E3M2"]


class Entry(NamedTuple):
    """A tensor as PyTorch holds it, and where its bytes are in the file's data."""

    name: str
    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


def is_list_of_sizes(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def find_dtype(name: str, code: object) -> torch.dtype:
    if code in SIX_BIT_TYPES:
        raise ValueError(f"{name!r} has the type {code}, and PyTorch has no type of six bits")
    if not isinstance(code, str) or code not in DTYPES:
        raise ValueError(f"{name!r} has the unknown type {code!r}")
    dtype: torch.dtype | None = getattr(torch, DTYPES[code], None)
    if dtype is None:
        raise ValueError(
            f"{name!r} has the type {code}, which needs torch.{DTYPES[code]}; "
            f"upgrade PyTorch from {torch.__version__}"
        )
    return dtype


def check_shape(name: str, shape: object) -> list[int]:
    if not is_list_of_sizes(shape):
        raise ValueError(f"{name!r} has the shape {shape!r}, which is not a list of sizes")
    # PyTorch's strides must fit 64 bits even if the tensor is empty.
    stride = 1
    for size in shape:
        stride *= max(size, 1)
        if stride >= 1 << 63:
            raise ValueError(f"{name!r} has the shape {shape}, which is too large")
    return shape


def check_entry(name: str, fields: Any) -> Entry:
    if not isinstance(fields, dict) or not fields.keys() >= {"dtype", "shape", "data_offsets"}:
        raise ValueError(f"{name!r} must have the fields dtype, shape and data_offsets")
    dtype = find_dtype(name, fields["dtype"])
    shape = check_shape(name, fields["shape"])
    if fields["dtype"] == "F4":
        # The file counts values of four bits, and PyTorch counts pairs along the last dimension.
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"{name!r} has the type F4 and the shape {shape}, "
                "but PyTorch needs an even last dimension"
            )
        shape = [*shape[:-1], shape[-1] // 2]
    offsets = fields["data_offsets"]
    if not is_list_of_sizes(offsets) or len(offsets) != 2:
        raise ValueError(f"{name!r} has the offsets {offsets!r}, which are not a start and an end")
    start, end = offsets
    nbytes = math.prod(shape) * dtype.itemsize
    if end - start != nbytes:
        raise ValueError(f"{name!r} needs {nbytes} bytes, but its offsets are {offsets}")
    return Entry(name, dtype, shape, start, end)


def read_header(file: BinaryIO) -> tuple[int, list[Entry]]:
    """Return the offset of the file's data, and the tensors in the order of their bytes."""
    # The file is the length of its header, the header in JSON, and then the data.
    header_len = int.from_bytes(file.read(8), "little")
    data_len = os.fstat(file.fileno()).st_size - 8 - header_len
    not_safetensors = f"{file.name!r} is not a safetensors file"
    if header_len > MAX_HEADER or data_len < 0:
        raise ValueError(f"{not_safetensors}: it does not start with the length of a header")
    try:
        header = json.loads(file.read(header_len).decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{not_safetensors}: its header is not valid JSON: {error}") from error
    if not isinstance(header, dict):
        raise ValueError(f"{not_safetensors}: its header is not a JSON object")  # noqa: TRY004
    header.pop("__metadata__", None)
    entries = [check_entry(name, fields) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.start, entry.end))
    # The format allows no gap and no overlap, so a model is never larger than its file.
    end = 0
    for entry in entries:
        if entry.start != end:
            raise ValueError(
                f"{entry.name!r} starts at {entry.start}, but the tensors before it end at {end}"
            )
        end = entry.end
    if end != data_len:
        raise ValueError(f"{file.name!r} has {data_len} bytes of data, but its tensors have {end}")
    return 8 + header_len, entries


def groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Divide the tensors into runs that are each read with one call.

    A run of several is on the GPU twice for a moment. It borrows the room of the tensors that are
    still to come, so the runs get shorter towards the end of the file.
    """
    group: list[Entry] = []
    for entry in entries:
        room = min(GROUP_LEN, entries[-1].end - entry.end + SPARE_LEN)
        if group and entry.end - group[0].start > room:
            yield group
            group = []
        group.append(entry)
    if group:
        yield group


def load_group(
    file: BinaryIO, data_offset: int, group: list[Entry], device: str
) -> Iterator[tuple[str, torch.Tensor]]:
    start = group[0].start
    data = torch.empty(group[-1].end - start, dtype=torch.uint8, device=device)
    gw.adopt(data).copy_from_file(file, data_offset + start)
    for entry in group:
        # A clone gives each tensor aligned memory of its own, which a lone one has already.
        own = data if len(group) == 1 else data[entry.start - start : entry.end - start].clone()
        yield entry.name, own.view(entry.dtype).view(entry.shape)


def load_file(path: str | os.PathLike[str], device: str = "cuda") -> dict[str, torch.Tensor]:
    """Return the file's tensors by their names. A malformed file raises ValueError."""
    with open(path, "rb") as file:
        data_offset, entries = read_header(file)
        tensors: dict[str, torch.Tensor] = {}
        for group in groups(entries):
            tensors.update(load_group(file, data_offset, group, device))
        return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    for name, tensor in load_file(parser.parse_args().file).items():
        print(f"{name!r}: {tensor.dtype} {list(tensor.shape)}")

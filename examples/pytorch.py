"""Reach PyTorch tensors from the CPU through a 220 MiB window, with no kernel module.

Usage: python3 pytorch.py [path of libgdr_window.so]
"""

import ctypes as ct
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

MIB = 1 << 20
ROUTE_WINDOW = 1
LIBRARY = sys.argv[1] if len(sys.argv) > 1 else "libgdr_window.so.0"
PTR = ct.c_void_p
U32, U64, SIZE = ct.c_uint32, ct.c_uint64, ct.c_size_t

lib = ct.CDLL(LIBRARY)
lib.gdrw_last_error.restype = ct.c_char_p


class Options(ct.Structure):
    """`gdrw_gpu_options`, in which zero is the default."""

    _fields_ = (("device", U32), ("sim", U32), ("budget", U64), ("rest", U32 * 6))


def bind(name: str, *argtypes: type) -> Callable[..., None]:
    """Wrap the C function `gdrw_<name>`, so that it raises its error text."""
    function = lib[f"gdrw_{name}"]
    if argtypes:
        function.argtypes = argtypes

    def checked(*args: object) -> None:
        if function(*args):
            raise RuntimeError(lib.gdrw_last_error().decode())

    return checked


gpu_open, gpu_close = bind("gpu_open", PTR, SIZE, PTR), bind("gpu_close", PTR)
adopt_raw = bind("gpu_adopt_raw", PTR, U64, U64, PTR)
wait_for = bind("buffer_wait_for", PTR, PTR)
write_at = bind("buffer_write_at", PTR, U64, PTR, SIZE)
read_at = bind("buffer_read_at", PTR, U64, PTR, SIZE)
write_via = bind("buffer_write_via", PTR, U32, U64, PTR, SIZE)
read_via = bind("buffer_read_via", PTR, U32, U64, PTR, SIZE)
hooks = torch.cuda.CUDAPluggableAllocator(LIBRARY, "gdrw_torch_alloc", "gdrw_torch_free")


@contextmanager
def opened(budget: int) -> Iterator[PTR]:
    """Open GPU 0."""
    gpu = PTR()
    gpu_open(ct.byref(Options(budget=budget)), ct.sizeof(Options), ct.byref(gpu))
    try:
        yield gpu
    finally:
        gpu_close(gpu)


@contextmanager
def adopted(gpu: PTR, tensor: torch.Tensor) -> Iterator[PTR]:
    """Adopt a tensor and keep it alive, once the work queued on it has ended."""
    if not tensor.is_contiguous():
        raise ValueError("only a contiguous tensor is one range of bytes")
    buffer = PTR()
    adopt_raw(gpu, tensor.data_ptr(), tensor.nbytes, ct.byref(buffer))
    try:
        wait_for(buffer, torch.cuda.current_stream().cuda_stream)
        yield buffer
    finally:
        lib.gdrw_buffer_drop(buffer)


def micros(action: Callable[[], object]) -> float:
    """Time one call, as the median of 11 rounds."""
    return sorted(timeit.repeat(action, number=1000, repeat=11))[5] * 1000


def compare(what: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    """Print two timings and their ratio."""
    our_time, their_time = micros(ours), micros(theirs)
    print(f"{what}: {our_time:.2f} and {their_time:.2f} us, {their_time / our_time:.1f}x")


def demonstrate(pool: torch.cuda.MemPool) -> None:
    """Fill a tensor, read a kernel's result, and time small copies."""
    host = torch.arange(4096 * MIB // 8)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.zeros_like(host, device="cuda")

    with opened(220 * MIB) as gpu, adopted(gpu, tensor) as buffer:
        write_via(buffer, ROUTE_WINDOW, 0, host.data_ptr(), host.nbytes)
        assert torch.equal(tensor, torch.arange(len(host), device="cuda"))
        print("PyTorch sees the 4 GiB that were written through the window")

        tensor.neg_()
        wait_for(buffer, torch.cuda.current_stream().cuda_stream)
        read_via(buffer, ROUTE_WINDOW, 0, host.data_ptr(), host.nbytes)
        assert torch.equal(host, torch.arange(0, -len(host), -1))
        print("The window reads what a PyTorch kernel wrote")

        # Converting arguments costs more than the copy, so these calls take ready-made ones.
        write, read = bind("buffer_write_at"), bind("buffer_read_at")
        cell, word, value = tensor[:1], torch.tensor([7]), U64(42)
        args = (buffer, U64(0), ct.byref(value), SIZE(8))
        compare("8-byte write against copy_", lambda: write(*args), lambda: cell.copy_(word))
        compare("8-byte read against item", lambda: read(*args), cell.item)
        assert value.value == 7
        write_at(buffer, 0, ct.byref(U64(42)), 8)
        assert cell.item() == 42

        ordinary = torch.zeros(1000, dtype=torch.int64, device="cuda")
        with adopted(gpu, ordinary) as other:
            write_via(other, ROUTE_WINDOW, 0, host.data_ptr(), ordinary.nbytes)
        assert torch.equal(ordinary.cpu(), host[:1000])
        print("An ordinary tensor has a window too")


if __name__ == "__main__":
    mappable = torch.cuda.MemPool(hooks.allocator())
    demonstrate(mappable)
    del mappable  # after its tensors, and before the hooks

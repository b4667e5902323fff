"""The C library through ctypes, for the checks against PyTorch. Its path is the first argument."""

import ctypes as ct
import sys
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

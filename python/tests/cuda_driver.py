"""The CUDA driver through ctypes, and GPU arrays on it that each have one protocol."""

import ctypes as ct
import weakref
from typing import Any

NON_BLOCKING = 1
DLPACK_CUDA = 2


class Cuda:
    """A GPU's primary context, current on the thread that made this."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.library = ct.CDLL("libcuda.so.1")
        self.is_double = hasattr(self.library, "double_set")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.get("cuDevicePrimaryCtxRetain", index))

    def call(self, name: str, *numbers: int) -> None:
        if code := self.library[name](*map(ct.c_uint64, numbers)):
            raise OSError(f"{name} gave CUDA error {code}")

    def get(self, name: str, *numbers: int) -> int:
        """Call a function whose first argument is its result."""
        result = ct.c_uint64()
        self.call(name, ct.addressof(result), *numbers)
        return result.value

    def download(self, address: int, nbytes: int) -> bytes:
        out = ct.create_string_buffer(nbytes)
        self.call("cuMemcpyDtoH_v2", ct.addressof(out), address, nbytes)
        return out.raw

    def set(self, knob: str, value: int) -> None:
        assert self.library.double_set(knob.encode(), ct.c_long(value)) == 0

    def count(self, counter: str) -> int:
        return int(self.library.double_count(counter.encode()))


class GpuArray:
    """Zeroed `int32` elements from `cuMemAlloc`, with a stream of their own."""

    def __init__(self, cuda: Cuda, count: int = 6) -> None:
        self.cuda = cuda
        self.nbytes = 4 * count
        self.shape: tuple[int, ...] = (count,)
        self.strides: tuple[int, ...] | None = None  # in elements
        self.is_read_only = False
        self.address = cuda.get("cuMemAlloc_v2", self.nbytes)
        self.stream = cuda.get("cuStreamCreate", NON_BLOCKING)
        self.queue_fill(0)
        cuda.call("cuStreamSynchronize", self.stream)
        weakref.finalize(self, cuda.call, "cuMemFree_v2", self.address).atexit = False

    def queue_fill(self, byte: int) -> None:
        self.cuda.call("cuMemsetD8Async", self.address, byte, self.nbytes, self.stream)

    def contents(self) -> bytes:
        return self.cuda.download(self.address, self.nbytes)


class InterfaceArray(GpuArray):
    overrides: dict[str, Any] | None = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, self.is_read_only),
            "shape": self.shape,
            "strides": self.strides and tuple(4 * stride for stride in self.strides),
            "typestr": "<i4",
            "stream": self.stream,
        } | (self.overrides or {})


class Tensor(ct.Structure):
    _fields_ = (
        ("data", ct.c_uint64),
        ("device", ct.c_int32 * 2),
        ("ndim", ct.c_int32),
        ("code", ct.c_uint8),
        ("bits", ct.c_uint8),
        ("lanes", ct.c_uint16),
        ("shape", ct.POINTER(ct.c_int64)),
        ("strides", ct.POINTER(ct.c_int64)),
        ("byte_offset", ct.c_uint64),
    )


class LegacyTensor(ct.Structure):
    _fields_ = (("tensor", Tensor), ("context", ct.c_void_p), ("deleter", ct.c_void_p))


class VersionedTensor(ct.Structure):
    _fields_ = (
        ("version", ct.c_uint32 * 2),
        ("context", ct.c_void_p),
        ("deleter", ct.c_void_p),
        ("flags", ct.c_uint64),
        ("tensor", Tensor),
    )


# What each live capsule keeps, by the capsule's address.
EXPORTS: dict[int, object] = {}
Destructor = ct.CFUNCTYPE(None, ct.c_void_p)
new_capsule = ct.PYFUNCTYPE(ct.py_object, ct.c_void_p, ct.c_char_p, Destructor)(
    ("PyCapsule_New", ct.pythonapi)
)
capsule_pointer = ct.PYFUNCTYPE(ct.c_void_p, ct.py_object, ct.c_char_p)(
    ("PyCapsule_GetPointer", ct.pythonapi)
)


@Destructor
def forget_export(capsule: int) -> None:
    del EXPORTS[capsule]


class LegacyDlpackArray(GpuArray):
    """It has DLPack 0.8, as JAX does."""

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.cuda.index

    def export(self, managed: Any, name: bytes, stream: int | None) -> object:
        if stream != -1:
            event = self.cuda.get("cuEventCreate", 0)
            self.cuda.call("cuEventRecord", event, self.stream)
            self.cuda.call("cuStreamWaitEvent", stream or 0, event, 0)
            self.cuda.call("cuEventDestroy_v2", event)
        numbers = ct.c_int64 * len(self.shape)
        managed.tensor = Tensor(
            data=self.address - 256,
            byte_offset=256,
            device=self.__dlpack_device__(),
            ndim=len(self.shape),
            bits=32,
            lanes=1,
            shape=numbers(*self.shape),
            strides=self.strides and numbers(*self.strides),
        )
        capsule = new_capsule(ct.addressof(managed), name, forget_export)
        EXPORTS[id(capsule)] = (self, managed, name)
        return capsule

    def __dlpack__(self, *, stream: int | None = None) -> object:
        return self.export(LegacyTensor(), b"dltensor", stream)


class DlpackArray(LegacyDlpackArray):
    version = (1, 1)

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        managed = VersionedTensor(version=self.version, flags=self.is_read_only)
        return self.export(managed, b"dltensor_versioned", stream)

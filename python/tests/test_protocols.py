"""DLPack and the CUDA array interface, in both directions.

The doubles run queued work only when something waits for it, so a missing wait gives wrong bytes.
"""

import ctypes as ct
import gc
import os
import tempfile
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gdr_window as gw
import numpy as np
import pytest
from cuda_driver import (
    Cuda,
    DlpackArray,
    GpuArray,
    InterfaceArray,
    LegacyDlpackArray,
    LegacyTensor,
    VersionedTensor,
    capsule_pointer,
)
from kit import MIB, ROUTES, eventually, holding, noise, run_script

each_protocol = pytest.mark.parametrize("kind", [DlpackArray, LegacyDlpackArray, InterfaceArray])


@each_protocol
def test_an_array_is_reached_by_every_route(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda, 2 * MIB)
    buffer = gw.adopt(array)
    assert (buffer.nbytes, buffer.device_ptr) == (8 * MIB, array.address)
    for seed, route in enumerate(ROUTES):
        buffer.write(0, noise(8 * MIB, seed), route=route)
        assert array.contents() == noise(8 * MIB, seed)
    with pytest.raises(TypeError, match="on a GPU"):
        buffer.write(0, array)


def test_an_array_that_holds_its_own_buffer_is_collected(cuda: Cuda) -> None:
    array: Any = InterfaceArray(cuda)
    array.buffer = gw.adopt(array)
    array.others = [gw.adopt(array.buffer), array.buffer.lease(0, 4)]
    watched = weakref.ref(array)
    capsule = array.buffer.__dlpack__()
    del array
    gc.collect()
    assert watched() is not None, "an export must keep the array"
    del capsule
    gc.collect()
    assert watched() is None


@each_protocol
def test_adopt_and_copy_wait_for_the_stream(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    other = kind(cuda)
    array.queue_fill(1)
    assert gw.adopt(array).read(0, 2) == b"\1\1"
    array.queue_fill(2)
    assert gw.copy(bytearray(24), array) == b"\2" * 24
    array.queue_fill(3)
    other.queue_fill(4)
    gw.copy(other, array)
    array.queue_fill(5)
    gw.copy(array, np.arange(6, dtype="i4"))
    cuda.call("cuCtxSynchronize")
    assert (array.contents(), other.contents()) == (np.arange(6, dtype="i4").tobytes(), b"\3" * 24)


@each_protocol
def test_a_kept_buffer_s_copies_wait_for_the_stream(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    out = bytearray(24)
    buffer = gw.adopt(array)
    with tempfile.TemporaryFile() as file:

        def saved() -> bytes:
            buffer.copy_to_file(file, 0)
            return os.pread(file.fileno(), 24, 0)

        reads = [
            lambda: buffer.read(0, 24),
            lambda: buffer.read_into(0, out) or out,
            lambda: gw.copy(out, buffer),
            saved,
        ]
        for byte, read in enumerate(reads, 1):
            array.queue_fill(byte)
            assert read() == bytes([byte]) * 24
        for write in [
            lambda: buffer.write(0, b"\4" * 24),
            lambda: gw.copy(buffer, b"\4" * 24),
            lambda: buffer.copy_from_file(file, 0),
        ]:
            array.queue_fill(9)
            write()
            cuda.call("cuStreamSynchronize", array.stream)
            assert array.contents() == b"\4" * 24


def test_an_exported_buffer_s_copies_wait_unless_told_not_to(doubles: Cuda) -> None:
    for settings, expected in [({}, b"\1"), ({"wait": False}, b"\0")]:
        buffer = gw.copy(gw.Gpu(0).alloc(1, **settings), b"\0")
        doubles.call("cuMemsetD8Async", buffer.device_ptr, 1, 1, 0)
        assert buffer.read(0, 1, wait=False) == b"\0"
        assert gw.copy(bytearray(1), buffer) == buffer.read(0, 1) == expected
        assert buffer.read(0, 1, wait=True) == b"\1"


def test_ctrl_c_ends_the_wait_for_a_stream(doubles: Cuda, press_ctrl_c: Callable[[], None]) -> None:
    array = InterfaceArray(doubles)
    array.stream = 1  # the default stream
    buffer = gw.adopt(array)
    doubles.set("kernel_spinning", 1)
    for call in [lambda: buffer.read(0, 1), lambda: gw.adopt(array), lambda: buffer.wait_for(0)]:
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c()
            call()
    doubles.set("kernel_spinning", 0)


def test_memory_that_its_owner_replaces_raises(cuda: Cuda) -> None:
    address = cuda.get("cuMemAlloc_v2", 4 * MIB)
    interface = {"version": 3, "data": (address, False), "shape": (8,), "typestr": "|u1"}
    buffer = gw.adopt(SimpleNamespace(__cuda_array_interface__=interface))
    lease = buffer.lease(0, 8)
    cuda.call("cuMemFree_v2", address)
    new = cuda.get("cuMemAlloc_v2", 4 * MIB)
    for call in [
        lambda: buffer.read(0, 1),
        lambda: buffer.write(0, b"1", route="window"),
        lambda: buffer.device_ptr,
        lambda: lease.load_u32(0),
        lambda: lease.publish_u64(0, 1),
        lambda: lease.wait_u32(0, 1),
        lease.flush,
    ]:
        with pytest.raises(gw.Error, match="has been freed"):
            call()
    cuda.call("cuMemFree_v2", new)


@each_protocol
def test_an_array_that_has_moved_raises(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    other = kind(cuda)
    buffer = gw.adopt(array)
    array.address = other.address
    with pytest.raises(gw.Error, match="resized or moved"):
        buffer.read(0, 1)


@each_protocol
def test_nothing_else_waits(doubles: Cuda, kind: type[GpuArray]) -> None:
    array = kind(doubles)
    # The doubles abort if anything now waits for the default stream or the whole GPU.
    doubles.set("kernel_spinning", 1)
    buffer = gw.adopt(array)
    array.queue_fill(1)
    assert gw.copy(bytearray(24), array, wait=False) == bytes(24)
    assert gw.adopt(array, wait=False).lease(0, 4).load_u32(0) == 0
    assert buffer.read(0, 1, wait=False) == gw.adopt(array, wait=False).read(0, 1) == b"\0"
    buffer.flush()
    assert buffer.lease(0, 4).load_u32(0) == 0

    streams = [
        array.stream,
        SimpleNamespace(cuda_stream=array.stream),
        SimpleNamespace(ptr=array.stream, wait_event=None),
        SimpleNamespace(__cuda_stream__=lambda: (0, array.stream)),
    ]
    for byte, stream in enumerate(streams, 2):
        array.queue_fill(byte)
        buffer.wait_for(stream)
        assert buffer.read(0, 1, wait=False)[0] == byte
    with pytest.raises(TypeError, match="not a CUDA stream"):
        buffer.wait_for(SimpleNamespace(ptr=array.address))
    doubles.set("kernel_spinning", 0)


def test_an_old_interface_means_the_default_stream(cuda: Cuda) -> None:
    array = InterfaceArray(cuda)
    array.stream = 0
    array.overrides = {"version": 2, "stream": None}
    array.queue_fill(1)
    assert gw.adopt(array).read(0, 1) == b"\1"


@each_protocol
def test_a_buffer_keeps_its_array_and_a_lease_its_buffer(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    alive = weakref.ref(array)
    buffer = gw.adopt(array)
    gw.copy(array, bytes(24))
    del array
    lease = buffer.lease(0, 4)
    capsule = buffer.__dlpack__()
    del buffer
    lease.store_u32(0, 1)
    lease.close()
    assert alive().contents()[0] == 1
    del capsule
    assert alive() is None


@each_protocol
def test_mismatches_are_refused_with_figures(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    array.shape = (2, 3)
    for host, exception, words in [
        (np.ones((2, 3), "f4"), TypeError, "float32 .* element types differ"),
        (np.ones((2, 3), ">i4"), TypeError, ">i4 .* element types differ"),
        (np.ones(24, "u1"), TypeError, "uint8 .* element types differ"),
        (np.ones((2, 4), "i4"), ValueError, r"\(2, 4\) \(32 bytes\).* sizes differ"),
        (np.ones((3, 2), "i4"), ValueError, r"\(3, 2\).* shapes differ"),
        (bytearray(b"\1" * 23), ValueError, r"\(23 bytes\).* sizes differ"),
    ]:
        before = bytes(host)
        for pair in [(array, host), (host, array)]:
            with pytest.raises(exception, match=words):
                gw.copy(*pair)
        assert bytes(host) == before and array.contents() == bytes(24)

    array.strides = (1, 2)
    with pytest.raises(ValueError, match=r"not contiguous: its strides are \(4, 8\) bytes"):
        gw.adopt(array)
    array.strides = (0, 1)
    with pytest.raises(ValueError, match="its elements overlap"):
        gw.copy(array, np.ones((2, 3), "i4"))
    array.shape = (1, 6)
    array.strides = (99, 1)
    assert gw.adopt(array).nbytes == 24
    array.shape = (0, 6)
    array.strides = (1, 7)
    assert gw.copy(np.ones((0, 6), "i4"), array).size == 0
    array.shape = (1 << 30,)
    array.strides = None
    with pytest.raises(ValueError, match="allocation ends"):
        gw.adopt(array)


@pytest.mark.parametrize("kind", [DlpackArray, InterfaceArray])
def test_a_read_only_array_is_never_written(cuda: Cuda, kind: type[GpuArray]) -> None:
    array = kind(cuda)
    array.is_read_only = True
    buffer = gw.adopt(array)
    lease = buffer.lease(0, 8)
    with open("/dev/urandom", "rb") as file:
        for write in [
            lambda: gw.copy(array, b"\1" * 24),
            lambda: gw.copy(buffer, holding(gw.Gpu(0), b"\1" * 24)),
            lambda: buffer.write(0, b"\1"),
            lambda: buffer.copy_from_file(file, 0),
            lambda: lease.write(0, b"\1"),
            *(lambda verb=verb: getattr(lease, verb)(0, 1) for verb in ["store_u32", "store_u64"]),
            *(
                lambda verb=verb: getattr(lease, verb)(0, 1)
                for verb in ["publish_u32", "publish_u64"]
            ),
        ]:
            with pytest.raises(ValueError, match="24 bytes is read-only"):
                write()
    assert buffer.readonly and buffer.read(0, 24) == bytes(24)
    assert buffer.__cuda_array_interface__["data"] == (array.address, True)
    with pytest.raises(BufferError):
        buffer.__dlpack__()


@pytest.mark.parametrize(
    ("overrides", "exception", "words"),
    [
        ({"mask": object()}, ValueError, "mask"),
        ({"shape": (-1,)}, ValueError, "impossible size"),
        ({"shape": (1 << 62, 4)}, ValueError, "impossible size"),
        ({"data": (0, False)}, ValueError, "no memory"),
        ({"data": (4096, False)}, ValueError, "CUDA does not know it"),
        ({"data": None}, TypeError, "no address"),
        ({"typestr": "é"}, TypeError, "not understood"),
    ],
)
def test_a_bad_interface_is_refused(cuda: Cuda, overrides: Any, exception: Any, words: str) -> None:
    array = InterfaceArray(cuda)
    array.overrides = overrides
    with pytest.raises(exception, match=words):
        gw.adopt(array)


def test_other_devices_and_versions_of_dlpack_are_refused(cuda: Cuda) -> None:
    with pytest.raises(ValueError, match=r"device \(10, 0\)"):
        gw.adopt(SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0)))
    array = DlpackArray(cuda)
    array.version = (2, 0)
    with pytest.raises(BufferError, match="version 2"):
        gw.adopt(array)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_describes_and_keeps_its_memory(cuda: Cuda, max_version: Any) -> None:
    gpu = gw.Gpu(0)
    gc.collect()
    eventually(lambda: gpu.stats()["pending_free"] == 0)
    before = gpu.stats()["allocated"]
    with holding(gpu, noise(100)) as buffer:
        capsule = buffer.__dlpack__(stream=1, max_version=max_version, dl_device=(2, 0), copy=False)
        for impossible in [{"copy": True}, {"dl_device": (1, 0)}]:
            with pytest.raises(BufferError):
                buffer.__dlpack__(**impossible)
    name, managed = (
        (b"dltensor_versioned", VersionedTensor) if max_version else (b"dltensor", LegacyTensor)
    )
    tensor = ct.cast(capsule_pointer(capsule, name), ct.POINTER(managed)).contents.tensor
    assert (tensor.ndim, tensor.shape[0], tensor.code, tensor.bits) == (1, 100, 1, 8)
    assert list(tensor.device) == [2, 0] and cuda.download(tensor.data, 100) == noise(100)
    del capsule
    eventually(lambda: gpu.stats()["allocated"] == before)


def test_the_interface_s_memory_outlives_close(cuda: Cuda) -> None:
    with holding(gw.Gpu(0), noise(100)) as buffer:
        interface = buffer.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"], interface["version"]) == ((100,), "|u1", 3)
    assert cuda.download(interface["data"][0], 100) == noise(100)


def test_exported_memory_outlasts_running_kernels(doubles: Cuda) -> None:
    private = gw.Gpu(0).alloc(MIB)
    exported = gw.Gpu(0).alloc(MIB).__dlpack__()
    before = doubles.count("segments")
    doubles.set("kernel_spinning", 1)
    del private, exported
    assert doubles.count("segments") == before - 1
    doubles.set("kernel_spinning", 0)
    eventually(lambda: doubles.count("segments") == before - 2)


def test_free_now_waits_for_no_kernel(doubles: Cuda) -> None:
    free = gw.Gpu(0).alloc(MIB)
    exported = gw.Gpu(0).alloc(MIB)
    before = doubles.count("segments")
    _capsule = exported.__dlpack__()
    doubles.set("kernel_spinning", 1)
    assert free.device_ptr
    free.free_now()
    with pytest.raises(gw.Error, match="still uses it"):
        exported.free_now()
    assert doubles.count("segments") == before - 1


def test_memory_from_another_process_is_copied_and_a_lease_names_its_kind(cuda: Cuda) -> None:
    array = InterfaceArray(cuda, MIB)
    handle = ct.create_string_buffer(64)
    cuda.call("cuIpcGetMemHandle", ct.addressof(handle), array.address)
    output = run_script(f"""
        import ctypes as ct
        from cuda_driver import Cuda, InterfaceArray

        class Handle(ct.Structure):
            _fields_ = [("bytes", ct.c_ubyte * 64)]

        array = InterfaceArray(Cuda(), {MIB})
        address = ct.c_uint64()
        handle = Handle.from_buffer_copy({handle.raw!r})
        assert array.cuda.library.cuIpcOpenMemHandle_v2(ct.byref(address), handle, 1) == 0
        array.address = address.value
        buffer = gw.adopt(array)
        buffer.write(5, b"shared")
        assert array.contents()[5:11] == buffer.read(5, 6) == b"shared"
        try:
            buffer.lease(0, 8)
        except gw.Error as error:
            print(error)
    """)
    assert "opened with cuIpcOpenMemHandle; map it in the process that allocated it" in output
    assert cuda.is_double or array.contents()[5:11] == b"shared"

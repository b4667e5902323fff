"""Buffers, and the host arrays that they take."""

import array
import ctypes
import mmap
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gdr_window as gw
import ml_dtypes
import numpy as np
import pytest
from kit import GIB, MIB, ROUTES, holding, noise


class OnlyDlpack:
    def __init__(self, inner: np.ndarray) -> None:
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


def read_only(inner: np.ndarray) -> np.ndarray:
    inner.flags.writeable = False
    return inner


@pytest.mark.parametrize("route", ROUTES)
def test_an_offset_past_4_gib_lands_there(gpu: gw.Gpu, route: Any) -> None:
    buffer = gpu.alloc("6G")
    data = noise(7 * MIB + 1)
    buffer.write(GIB, bytes(len(data) + 3))
    buffer.write(np.int64(5 * GIB + 3), data, route=route)
    assert all(buffer.read(5 * GIB + 3, len(data), route=other) == data for other in ROUTES)
    assert buffer.read(GIB + 3, len(data)) == bytes(len(data))


def test_a_route_is_the_one_that_runs(gpu: gw.Gpu) -> None:
    buffer = gpu.alloc(40 * MIB)
    before = gpu.stats()
    buffer.write(0, bytes(40 * MIB), route=" Window")
    assert gpu.stats()["engine_bytes"] == before["engine_bytes"]
    assert 0 < gpu.stats()["mapped"] <= 32 * MIB
    buffer.read(0, 5, route="engine")
    assert gpu.stats()["engine_bytes"] == before["engine_bytes"] + 5
    with pytest.raises(ValueError, match=r'"auto", "window" or "engine", not "dma"'):
        buffer.read(0, 0, route="dma")


@pytest.mark.parametrize(
    "dtype",
    ["?", "i1", "<u8", ">i4", "f2", "c16", "g", "S3", "U2", "M8[ns]", "m8[s]", [("Offset", "i4")]]
    + [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, [("when", "M8[s]"), ("size", "u1")]],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (2, 1, 3)], ids=str)
def test_numpy_arrays_of_any_type_and_shape(dtype: Any, shape: tuple[int, ...]) -> None:
    out = np.zeros(shape, dtype)
    data = np.ndarray(shape, dtype, buffer=noise(out.nbytes))
    buffer = holding(gw.Gpu("sim"), bytes(out.nbytes + 2))
    buffer.write(1, data)
    assert buffer.read(0, len(buffer)) == b"\0" + noise(out.nbytes) + b"\0"
    buffer.read_into(1, out)
    assert out.tobytes() == data.tobytes()


def test_other_host_arrays(gpu: gw.Gpu) -> None:
    data = noise(8)
    inner = np.zeros(2, np.float32)
    buffer = holding(gpu, data)
    kinds = [
        bytearray(8),
        memoryview(bytearray(9))[1:],
        array.array("h", [0] * 4),
        mmap.mmap(-1, 8),
    ]
    for out in [*kinds, (ctypes.c_int32 * 2)(), ctypes.c_double(), OnlyDlpack(inner)]:
        buffer.read_into(0, out)
        other = holding(gpu, bytes(8))
        other.write(0, out)
        assert other.read(0, 8) == data
    assert inner.tobytes() == data


@pytest.mark.parametrize(
    ("unsuitable", "exception", "words"),
    [
        (np.zeros((2, 3), "i4").T, ValueError, r"\(3, 2\) is not contiguous.*\(4, 12\) bytes"),
        (np.zeros(6, "i2")[::-1], ValueError, r"\(-2,\) bytes"),
        (np.zeros(6, ml_dtypes.bfloat16)[::2], ValueError, "not contiguous"),
        (np.broadcast_to(np.zeros(1), (3,)), ValueError, "not contiguous"),
        (OnlyDlpack(np.zeros(6)[::2]), ValueError, r"\(16,\) bytes"),
        (memoryview(bytearray(6))[::2], ValueError, "not contiguous"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "has a mask"),
        (np.array([None]), TypeError, "Python objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), TypeError, "Python objects"),
        (np.zeros(1, [("a", "M8[s]"), ("b", "O")]), TypeError, "Python objects"),
        (np.array(["text"], np.dtypes.StringDType()), TypeError, "type string|Python objects"),
        ([1, 2], TypeError, "list is not an array"),
        ("text", TypeError, "str is not an array"),
        (None, TypeError, "not an array"),
    ],
)
def test_unsuitable_arrays_are_refused(unsuitable: object, exception: Any, words: str) -> None:
    buffer = holding(gw.Gpu("sim"), noise(64))
    lease = buffer.lease(0, 64)
    for call in [buffer.write, buffer.read_into, lease.write, lease.read_into]:
        with pytest.raises(exception, match=words):
            call(0, unsuitable)
    assert buffer.read(0, 64) == noise(64)


def test_a_read_only_destination_is_left_alone(gpu: gw.Gpu) -> None:
    buffer = holding(gpu, b"1234")
    zeros = read_only(np.zeros(1, "i4"))
    halves = read_only(np.zeros(2, ml_dtypes.bfloat16))
    for out in [bytes(4), zeros, halves, OnlyDlpack(zeros), np.int32(0)]:
        with pytest.raises(ValueError, match="destination of 4 bytes is read-only"):
            buffer.read_into(0, out)
        with pytest.raises(ValueError, match="read-only"):
            gw.copy(out, buffer)
    assert not zeros.any() and not halves.any()


def test_a_scalar_that_shows_a_temporary_copy_is_kept_and_never_written() -> None:
    class Scalar:
        @property
        def __array_interface__(self) -> dict[str, Any]:
            copy = np.full(2, 7, "u1")
            weakref.finalize(copy, lambda: seen.append(buffer.read(0, 2)))
            return copy.__array_interface__ | {"__ref": copy}

    buffer = holding(gw.Gpu("sim"), bytes(2))
    seen = []
    buffer.write(0, Scalar())
    assert seen == [b"\7\7"]
    buffer.write(0, ml_dtypes.bfloat16(1.5))
    assert buffer.read(0, 2) == b"\xc0\x3f"
    with pytest.raises(ValueError, match="read-only"):
        buffer.read_into(0, ml_dtypes.bfloat16(0))


def test_numbers_out_of_range_are_refused_with_figures(gpu: gw.Gpu) -> None:
    buffer = holding(gpu, noise(100))
    with pytest.raises(IndexError, match="2 bytes at offset 99.*only 100 bytes"):
        buffer.write(99, b"ab")
    for offset, nbytes in [(0, 1 << 60), (101, 0), ((1 << 64) - 1, 2)]:
        for call in [buffer.read, buffer.lease]:
            with pytest.raises(IndexError, match=f"{nbytes} bytes at offset {offset}.*only 100"):
                call(offset, nbytes)
    for offset in [-1, 1 << 64]:
        with pytest.raises(ValueError, match=f"not {offset}"):
            buffer.write(offset, b"a")
    with pytest.raises(TypeError, match="float"):
        buffer.write(1.0, b"a")
    assert buffer.read(0, 100) == noise(100) and buffer.read(100, 0) == b""


def test_a_buffer_is_freed_by_close_or_by_its_last_reference() -> None:
    gpu = gw.Gpu("sim")
    with gpu.alloc(MIB) as buffer:
        assert (gpu.stats()["allocated"], len(buffer), buffer.readonly) == (MIB, MIB, False)
    assert gpu.stats()["allocated"] == 0 and "closed" in repr(buffer)
    buffer.close()
    with pytest.raises(ValueError, match="the buffer is closed"):
        buffer.read(0, 1)
    gpu.alloc(MIB)
    assert gpu.stats()["allocated"] == 0


def test_a_buffer_cannot_be_pickled_or_made_directly() -> None:
    with pytest.raises(TypeError):
        pickle.dumps(gw.Gpu("sim").alloc(1))
    with pytest.raises(TypeError):
        gw.Buffer()


def test_threads_share_a_buffer(gpu: gw.Gpu) -> None:
    buffer = gpu.alloc(48 * MIB)
    each = 8 * MIB

    def round_trip(index: int) -> bool:
        buffer.write(index * each, noise(each, index), route=ROUTES[index % 3])
        return buffer.read(index * each, each) == noise(each, index)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(round_trip, range(6)))


def test_copy_takes_buffers_as_plain_bytes(gpu: gw.Gpu) -> None:
    data = np.arange(6.0).reshape(2, 3)
    buffer = gw.copy(gpu.alloc(48), gw.copy(gpu.alloc(48), data))
    assert (gw.copy(np.zeros((2, 3)), gw.adopt(buffer)) == data).all()
    assert gw.copy(bytearray(), gpu.alloc(0)) == b""
    with pytest.raises(ValueError, match=r"\(40 bytes\) to .* \(48 bytes\): the sizes differ"):
        gw.copy(buffer, np.zeros(5))
    with pytest.raises(ValueError, match="overlaps"):
        gw.copy(buffer, buffer)
    with pytest.raises(ValueError, match="another GPU"):
        gw.copy(buffer, gw.Gpu("sim").alloc(48))
    with pytest.raises(TypeError, match="both arrays are in host memory"):
        gw.copy(np.zeros((2, 3)), data)
    with pytest.raises(TypeError, match="48 bytes is in host memory"):
        gw.adopt(data)


def test_simulated_memory_is_not_exported() -> None:
    buffer = gw.Gpu("sim").alloc(8)
    assert not hasattr(buffer, "__cuda_array_interface__")
    for call in [buffer.__dlpack__, buffer.__dlpack_device__]:
        with pytest.raises(BufferError, match="simulated"):
            call()

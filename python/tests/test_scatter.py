"""Batches, strided arrays and lists of arrays, against what NumPy does with the same views."""

from collections.abc import Callable
from typing import Any

import gdr_window as gw
import ml_dtypes
import numpy as np
import pytest
from cuda_driver import Cuda, DlpackArray, InterfaceArray
from kit import MIB, ROUTES, holding, noise

DTYPES = ["u1", ml_dtypes.bfloat16, "f4", "i8", "c16", "S3"]


def array_of(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Any:
    data = noise(int(np.prod(shape)) * np.dtype(dtype).itemsize, seed)
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def random_view(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> tuple[Any, Any]:
    """Return a dense array, and a function that gives a view of it with this shape."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, -1, 2, -3], len(shape))
    whole = tuple(shape[axis] * abs(steps[axis]) for axis in order)
    slices = tuple(slice(None, None, step) for step in steps)
    dense = array_of(whole, dtype, int(rng.integers(1000)))
    return dense, lambda array: array.transpose(np.argsort(order))[(*slices, ...)]


@pytest.mark.parametrize("route", ROUTES)
def test_random_tables_match_a_loop(gpu: gw.Gpu, route: Any) -> None:
    rng = np.random.default_rng(1)
    model = bytearray(noise(MIB))
    buffer = holding(gpu, bytes(model))
    for count, longest in [(0, 1), (3, 9), (50, 100_000), (3000, 300)]:
        lengths = rng.integers(0, longest, count)
        rows = np.stack([*rng.integers(0, MIB - lengths, (2, count)), lengths], axis=1)
        data = noise(MIB, count)
        out = bytearray(MIB)
        expected = bytearray(MIB)
        for host, device, length in rows:
            model[device : device + length] = data[host : host + length]
        for host, device, length in rows:
            expected[host : host + length] = model[device : device + length]
        buffer.write_batch(data, rows, route=route)
        buffer.read_batch(out, rows.tolist(), route=route)
        assert buffer.read(0, MIB) == model and out == expected


ROWS = [(0, 6, 2), (2, 0, 3)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: tuple(map(list, ROWS)),
        lambda: zip([0, 2], np.array([6, 0]), [2, 3], strict=True),
        lambda: list(np.array(ROWS)),
        lambda: np.array(ROWS, "u1"),
        lambda: np.array(ROWS, "i4", order="F"),
        lambda: np.array(ROWS[::-1], "u8")[::-1],
    ],
)
def test_a_table_may_come_in_any_usual_form(make: Callable[[], Any]) -> None:
    buffer = holding(gw.Gpu("sim"), b"........")
    buffer.write_batch(b"abcde", make())
    for empty in [[], np.array([]), np.zeros((0, 3), int)]:
        buffer.write_batch(b"", empty)
    assert buffer.read(0, 8) == b"cde...ab"


@pytest.mark.parametrize(
    ("rows", "exception", "words"),
    [
        ([(0, 0, 1), (0, 7, 2)], IndexError, "2 bytes at offset 7 in row 1: there are only 8"),
        ([(0, 0, 1), (3, 0, 2)], IndexError, "host array 2 bytes at offset 3 in row 1"),
        ([(0, 0, 1), (0, -1, 1)], ValueError, "in row 1, .* not -1"),
        ([(0, 0, 1), (0, 0, 1 << 64)], ValueError, "in row 1"),
        (np.array([(0, 0, 1), (0, -2, 1)], "i2"), ValueError, "in row 1, .* not -2"),
        ([(0, 0, 1), (0, 0)], ValueError, "row 1 does not have three"),
        ([(0, 0, 1), (0, 0, 1, 1)], ValueError, "row 1 does not have three"),
        ([(0, 0, 1), (0, 0, 1.0)], TypeError, "row 1 has 1.0, which is not an integer"),
        ((0, 0, 1), TypeError, "row 0 is not a sequence"),
        ([(0, 0, 1), {0, 2, 1}], TypeError, "row 1 is not a sequence"),
        ([{0: 0, 2: 0, 1: 0}], TypeError, "row 0 is not a sequence"),
        ({(0, 0, 1)}, TypeError, "have no order"),
        (np.ones((1, 3), np.dtype("i8").newbyteorder()), TypeError, "this machine's byte order"),
        (np.ones((3, 2), int), ValueError, r"shape \(3, 2\), and not \(n, 3\)"),
        (np.ones((1, 3)), TypeError, "float64; use an integer type"),
        (np.ones((1, 3), bool), TypeError, "bool; use an integer type"),
        (None, TypeError, "not iterable"),
    ],
)
def test_a_bad_table_moves_no_byte(rows: Any, exception: Any, words: str) -> None:
    buffer = holding(gw.Gpu("sim"), bytes(8))
    host = bytearray(b"abcd")
    for call in [buffer.write_batch, buffer.read_batch]:
        with pytest.raises(exception, match=words):
            call(host, rows)
    assert (buffer.read(0, 8), host) == (bytes(8), b"abcd")


def test_a_batch_waits_for_the_stream_of_its_array(cuda: Cuda) -> None:
    array = InterfaceArray(cuda)
    buffer = gw.adopt(array)
    array.queue_fill(9)
    out = bytearray(2)
    buffer.read_batch(out, [(0, 20, 1), (1, 3, 1)])
    assert out == bytes([9, 9])


@pytest.mark.parametrize("dtype", DTYPES)
def test_plain_bytes_hold_a_view_in_row_major_order(gpu: gw.Gpu, dtype: Any) -> None:
    rng = np.random.default_rng(2)
    for shape in [(), (7,), (3, 0), (20, 33), (2, 3, 9, 17)]:
        dense, view = random_view(rng, shape, dtype)
        buffer = gw.copy(gpu.alloc(view(dense).nbytes), view(dense))
        assert buffer.read(0, len(buffer)) == view(dense).tobytes()

        other, other_view = random_view(rng, shape, dtype)
        expected = other.copy()
        other_view(expected)[...] = view(dense)
        gw.copy(other_view(other), buffer)
        assert other.tobytes() == expected.tobytes()


def test_plain_bytes_may_have_a_stride_themselves(cuda: Cuda) -> None:
    array = InterfaceArray(cuda, 2)
    gw.copy(array, memoryview(b"aAbBcCdDeEfFgGhH")[::-2])
    assert array.contents() == b"HGFEDCBA"


@pytest.mark.parametrize("kind", [InterfaceArray, DlpackArray])
def test_random_views_of_gpu_arrays_match_numpy(cuda: Cuda, kind: Any) -> None:
    rng = np.random.default_rng(3)
    for shape in [(5,), (20, 33), (2, 3, 9, 17)] * 3:
        model, view = random_view(rng, shape, "i4")
        array = kind(cuda, model.size)
        whole = gw.copy(gw.adopt(array), model.tobytes())
        array.shape = shape
        array.strides = tuple(stride // 4 for stride in view(model).strides)
        array.address += view(model).ctypes.data - model.ctypes.data

        source, source_view = random_view(rng, shape, "i4")
        view(model)[...] = source_view(source)
        gw.copy(array, source_view(source))
        assert whole.read(0, model.nbytes, wait=False) == model.tobytes()
        assert np.array_equal(gw.copy(np.zeros(shape, "i4", order="F"), array), view(model))


def test_a_broadcast_array_is_a_source_but_no_destination() -> None:
    buffer = gw.copy(gw.Gpu("sim").alloc(6), np.broadcast_to(np.array([1, 2], "u1"), (3, 2)))
    assert buffer.read(0, 6) == bytes([1, 2] * 3)
    dense = np.zeros(4, "u1")
    windows = np.lib.stride_tricks.as_strided(dense, (3, 2), (1, 1))
    with pytest.raises(ValueError, match="its elements overlap"):
        gw.copy(windows, buffer)
    assert not dense.any()


def test_lists_and_dictionaries_are_copied_as_if_in_order(gpu: gw.Gpu) -> None:
    sources = {"a": array_of((4, 5), "f4").T, "b": b"bytes", "c": array_of((0,), "i2")}
    contents = [memoryview(source).tobytes() for source in sources.values()]
    buffers = {key: gpu.alloc(memoryview(sources[key]).nbytes) for key in "cab"}
    assert gw.copy(buffers, sources) is buffers
    outs = tuple(bytearray(len(data)) for data in contents)
    gw.copy(outs, {key: buffers[key] for key in sources}.values())
    assert list(outs) == contents

    first, second = gpu.alloc(2), gpu.alloc(2)
    table = np.zeros((2, 2), "u1")
    gw.copy(
        [first, first, second, table[:, 0], first, table[:, 1]],
        [b"xx", b"ab", first, second, b"cd", first],
    )
    assert table.tobytes() == b"acbd" and gw.copy([], []) == []


def test_a_bad_pair_is_named_and_no_pair_is_copied() -> None:
    buffer = holding(gw.Gpu("sim"), bytes(4))
    for destinations, sources, exception, words in [
        ([buffer, buffer], [b"abcd", b"abc"], ValueError, "in pair 1, .* the sizes differ"),
        ([buffer, b"abcd"], [b"abcd", buffer], ValueError, "in pair 1, .* read-only"),
        ([buffer, bytearray(1)], [b"abcd", b"a"], TypeError, "in pair 1, both .* host memory"),
        ([buffer, buffer], [b"abcd", buffer], ValueError, "in pair 1, it overlaps"),
        ([buffer], [b"abcd", b"abcd"], ValueError, "1 destinations and 2 sources"),
        ({"w": buffer, "b": buffer}, {"w": b"abcd", "b": None}, TypeError, "in pair 'b'"),
        ({"w": buffer}, {"w": b"abcd", "b": b""}, ValueError, "no destination for the key 'b'"),
        ({"w": buffer, "b": buffer}, {"w": b"abcd"}, ValueError, "no source for the key 'b'"),
        ([buffer], b"abcd", TypeError, "from a bytes to a list; give two arrays"),
        ({"w": buffer}, [b"abcd"], TypeError, "from a list to a dict"),
    ]:
        with pytest.raises(exception, match=words):
            gw.copy(destinations, sources)
    assert buffer.read(0, 4) == bytes(4)

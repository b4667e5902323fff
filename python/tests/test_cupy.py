"""CuPy on a real GPU."""

from typing import Any

import gdr_window as gw
import ml_dtypes
import numpy as np
import pytest
from kit import MIB, noise

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("real_cuda")

KERNELS = """
// Returns nanoseconds. clock64() will not do, since a kernel that crashes in any process resets it.
__device__ long long now() {
    long long nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}

extern "C" __global__ void slow_fill(int *out, int value) {
    for (long long start = now(); now() - start < 250000000;) {}
    *out = value;
}

// Doubles the number at words[2] in each round. It gives up after some ten seconds.
extern "C" __global__ void serve(volatile int *words, int rounds) {
    long long start = now();
    for (int round = 1; round <= rounds; round++) {
        while (words[0] != round)
            if (now() - start > 10000000000) return;
        __threadfence_system();
        words[3] = 2 * words[2];
        __threadfence_system();
        words[1] = round;
    }
}
"""


def launch(name: str, array: Any, number: int) -> None:
    cupy.RawKernel(KERNELS, name)((1,), (1,), (array, np.int32(number)))


@pytest.mark.parametrize("dtype", ["?", "u2", "f8", "c8", ml_dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, MIB)], ids=str)
def test_arrays_go_both_ways(dtype: Any, shape: tuple[int, ...]) -> None:
    host = np.asarray(np.random.default_rng(0).integers(0, 5, shape)).astype(dtype)
    array = gw.copy(cupy.empty(shape, dtype), host)
    assert array.get().tobytes() == host.tobytes()
    assert gw.copy(np.empty_like(host), array).tobytes() == host.tobytes()
    assert gw.adopt(array).read(0, host.nbytes, route="window") == host.tobytes()


def test_records_are_copied() -> None:
    host = np.frombuffer(noise(60), [("a", "i4"), ("b", "i2")])
    assert gw.copy(cupy.empty(10, host.dtype), host).get().tobytes() == noise(60)


def test_unsuitable_arrays_are_refused() -> None:
    with pytest.raises(ValueError, match="not contiguous"):
        gw.adopt(cupy.zeros((2, 3), order="F"))
    with pytest.raises(ValueError, match=r"its strides are \(6,\) bytes"):
        gw.adopt(cupy.ndarray(4, "i4", cupy.cuda.alloc(24), strides=(6,)))
    managed = cupy.ndarray(4, "i4", cupy.cuda.malloc_managed(16))
    with pytest.raises(ValueError, match="managed memory"):
        gw.adopt(managed)


@pytest.mark.parametrize("settings", [{"null": True}, {"ptds": True}, {}, {"non_blocking": True}])
def test_adopt_and_copy_wait_for_a_slow_kernel(settings: dict[str, bool]) -> None:
    with cupy.cuda.Stream(**settings) as stream:
        array = cupy.zeros(1, "i4")
        launch("slow_fill", array, 1)
        lease = gw.adopt(array).lease(0, 4)
        assert lease.load_u32(0) == 1
        launch("slow_fill", array, 2)
        assert gw.copy(np.zeros(1, "i4"), array) == 2
        launch("slow_fill", array, 3)
        buffer = gw.adopt(array, wait=False)
        assert lease.load_u32(0) == 2
        buffer.wait_for(stream)
        assert lease.load_u32(0) == 3
        kept = gw.adopt(array)
        launch("slow_fill", array, 4)
        assert kept.read(0, 1) == b"\4"
        exported = gw.Gpu(0).alloc(4)
        launch("slow_fill", cupy.from_dlpack(exported), 5)
        assert exported.read(0, 1) == b"\5"


def test_python_talks_to_a_persistent_kernel_and_copies_beside_it() -> None:
    words = cupy.zeros(4, "i4")
    other = cupy.zeros(4 * MIB, "i4")
    host = np.ones(4 * MIB, "i4")
    buffer = gw.adopt(words, wait=False)
    launch("serve", words, 2000)
    with buffer.lease(0, 16) as flag, cupy.cuda.Stream(non_blocking=True):
        for turn in range(1, 2001):
            if turn % 500 == 0:
                gw.copy(other, host)
                cupy.from_dlpack(gw.Gpu(0).alloc(MIB))
            buffer.write(8, np.int32(turn + 7))
            flag.publish_u32(0, turn)
            flag.wait_u32(4, turn, timeout=5)
            assert flag.load_u32(12) == 2 * turn + 14
    assert other.sum() == 4 * MIB


@pytest.mark.parametrize("take", ["from_dlpack", "asarray"])
def test_an_exported_array_shares_and_keeps_its_memory(take: str) -> None:
    with gw.copy(gw.Gpu(0).alloc(4), bytes(4)) as buffer:
        array = getattr(cupy, take)(buffer)
        buffer.write(1, b"\7")
    del buffer
    assert array.tolist() == [0, 7, 0, 0]


def test_views_with_negative_strides_are_copied_element_by_element() -> None:
    whole = cupy.zeros((50, 60), "i2")
    source = np.arange(25 * 20, dtype="i2").reshape(20, 25).T
    expected = whole.get()
    expected[::-2, ::-3] = source
    gw.copy(whole[::-2, ::-3], source)
    assert np.array_equal(whole.get(), expected)
    assert np.array_equal(gw.copy(np.empty((60, 50), "i2"), whole[::-1].T), expected[::-1].T)

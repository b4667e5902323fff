"""JAX on a real GPU."""

from typing import Any

import gdr_window as gw
import numpy as np
import pytest
from kit import MIB, noise

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.usefixtures("real_cuda")


@pytest.mark.parametrize("dtype", ["bool", "int32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, MIB)], ids=str)
def test_arrays_are_read(dtype: Any, shape: tuple[int, ...]) -> None:
    host = np.asarray(np.random.default_rng(0).integers(0, 5, shape)).astype(jnp.dtype(dtype))
    array = jnp.asarray(host)
    assert gw.copy(np.empty_like(host), array).tobytes() == host.tobytes()
    assert gw.adopt(array).read(0, host.nbytes, route="window") == host.tobytes()


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_arrays_are_never_written(platform: str) -> None:
    array = jax.device_put(np.ones(2, jnp.bfloat16), jax.devices(platform)[0])
    buffer = gw.copy(gw.Gpu(0).alloc(4), array)
    assert buffer.read(0, 4) == np.ones(2, jnp.bfloat16).tobytes()
    with pytest.raises(ValueError, match="read-only"):
        gw.copy(array, buffer)


@pytest.mark.parametrize("wait", [True, False])
def test_a_slow_result_is_always_waited_for(wait: bool) -> None:
    @jax.jit
    def slow(matrix: Any) -> Any:
        for _ in range(100):
            matrix = matrix @ matrix / 8192
        return matrix[0, :4] + 41

    ones = jnp.ones((8192, 8192))
    slow(2 * ones).block_until_ready()
    result = slow(ones)
    assert not result.is_ready()
    assert gw.copy(np.zeros(4, "f4"), result, wait=wait).tolist() == [42] * 4


def test_a_buffer_keeps_an_array_that_is_deleted() -> None:
    array = jnp.full(MIB, 7, "int32")
    buffer = gw.adopt(array)
    array.delete()
    jnp.zeros(MIB, "int32").block_until_ready()
    assert buffer.readonly and buffer.lease(0, 4).load_u32(0) == 7


def test_a_buffer_becomes_an_array() -> None:
    array = jnp.from_dlpack(gw.copy(gw.Gpu(0).alloc(MIB), noise(MIB)))
    assert np.asarray(array + 0).tobytes() == noise(MIB)

"""Leases, their words and their waits."""

import math
import resource
import threading
from collections.abc import Callable
from typing import Any

import gdr_window as gw
import numpy as np
import pytest
from cuda_driver import Cuda
from kit import MIB, holding, noise, run_script


@pytest.fixture
def flags(gpu: gw.Gpu) -> gw.Lease:
    return holding(gpu, bytes(128)).lease(64, 64)


def test_words_and_bytes_count_from_the_start_of_the_lease(gpu: gw.Gpu) -> None:
    buffer = holding(gpu, bytes(MIB))
    with buffer.lease(64, MIB - 64) as lease:
        assert (lease.offset, lease.nbytes, len(lease)) == (64, MIB - 64, MIB - 64)
        lease.store_u32(0, 2**32 - 1)
        lease.publish_u32(4, np.uint8(2))
        lease.store_u64(8, 2**64 - 1)
        lease.publish_u64(16, 2**40)
        words = [lease.load_u32(0), lease.load_u64(0), lease.load_u64(8), lease.load_u32(20)]
        assert words == [2**32 - 1, 3 * 2**32 - 1, 2**64 - 1, 256]
        assert np.frombuffer(buffer.read(60, 28), "<i4").tolist() == [0, -1, 2, -1, -1, 0, 256]
        for length in [3, 100_000]:
            out = bytearray(length)
            lease.write(1, noise(length))
            lease.flush()
            lease.read_into(1, out)
            assert out == lease.read(1, length) == buffer.read(65, length) == noise(length)


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("verb", ["store", "publish", "wait"])
def test_a_value_that_does_not_fit_is_refused(flags: gw.Lease, verb: str, bits: int) -> None:
    call = getattr(flags, f"{verb}_u{bits}")
    for value in [-1, 2**bits, 2**100]:
        with pytest.raises(OverflowError, match=f"from 0 to {2**bits - 1}, not {value}"):
            call(0, value)
    with pytest.raises(TypeError, match="float"):
        call(0, 1.0)
    with pytest.raises(ValueError, match=f"offset 2.*multiple of {bits // 8}"):
        call(2, 1)
    with pytest.raises(IndexError, match="offset 64: there are only 64 bytes"):
        call(64, 1)
    assert flags.read(0, 64) == bytes(64)


def test_a_lease_keeps_its_buffer_and_ends_with_its_block() -> None:
    gpu = gw.Gpu("sim", budget="1M")
    buffer = holding(gpu, noise(2 * MIB))
    with pytest.raises(ValueError, match="cannot lease 2097152 bytes at once"):
        buffer.lease(0, 2 * MIB)
    with buffer.lease(0, 8) as lease:
        buffer.close()
        assert lease.read(0, 8) == noise(2 * MIB)[:8] and gpu.stats()["leased"] > 0
    assert (gpu.stats()["leased"], gpu.stats()["allocated"]) == (0, 0)
    with pytest.raises(ValueError, match="the lease is closed"):
        lease.load_u32(0)


def test_a_wait_times_out_with_the_last_value(flags: gw.Lease) -> None:
    flags.store_u32(4, 7)
    flags.wait_u32(4, 7, timeout=0)
    with pytest.raises(TimeoutError, match="offset 4 is 0x7, not 0x1"):
        flags.wait_u32(4, 1, timeout=0)
    with pytest.raises(TimeoutError, match=r"after (\d{3}\.\dms|\d+\.\ds)"):
        flags.wait_u64(0, 7, timeout=0.12)
    for timeout in [-1, math.nan]:
        with pytest.raises(ValueError, match="0 seconds or more"):
            flags.wait_u32(4, 7, timeout)


@pytest.mark.parametrize("timeout", [None, math.inf, 1e300, 60])
def test_a_wait_lets_other_threads_run(flags: gw.Lease, timeout: Any) -> None:
    threading.Timer(0.01, flags.publish_u64, (8, 2**40)).start()
    flags.wait_u64(8, 2**40, timeout)
    assert flags.load_u32(12) == 256


def test_a_counter_may_pass_its_value_and_wrap(flags: gw.Lease) -> None:
    flags.store_u64(0, 2**64 - 3)
    for wait, bits in [(flags.wait_at_least_u32, 32), (flags.wait_at_least_u64, 64)]:
        assert wait(0, 2**bits - 5, timeout=0) == 2**bits - 3
        with pytest.raises(TimeoutError):
            wait(0, 2, timeout=0)
    threading.Timer(0.01, flags.store_u64, (0, 4)).start()
    assert flags.wait_at_least_u32(0, 2**32 - 1) == flags.wait_at_least_u64(0, 2) == 4


def test_a_long_wait_sleeps_between_polls(flags: gw.Lease) -> None:
    def sleeps() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    before = sleeps()
    with pytest.raises(TimeoutError):
        flags.wait_u32(0, 1, timeout=1)
    assert sleeps() - before > 25


def test_a_wait_ends_once_a_kernel_has_crashed(doubles: Cuda) -> None:
    output = run_script("""
        from cuda_driver import Cuda
        lease = gw.copy(gw.Gpu(0).alloc(4), bytes(4)).lease(0, 4)
        Cuda().set("context_error", 719)
        try:
            lease.wait_u32(0, 1)
        except gw.Error as error:
            print(error)
    """)
    assert "context has failed with CUDA error 719" in output


def test_ctrl_c_ends_a_wait(flags: gw.Lease, press_ctrl_c: Callable[[], None]) -> None:
    with pytest.raises(KeyboardInterrupt) as raised:
        press_ctrl_c()
        flags.wait_u32(0, 1, timeout=60)
    assert raised.value.__context__ is None


def test_closing_the_lease_ends_a_wait(flags: gw.Lease) -> None:
    threading.Timer(0.05, flags.close).start()
    with pytest.raises(ValueError, match="the lease is closed"):
        flags.wait_u32(0, 1, timeout=60)

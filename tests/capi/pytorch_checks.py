"""Checks of the C library against PyTorch's allocators. Needs a GPU.

Usage: PYTHONPATH=examples python3 tests/capi/pytorch_checks.py [path of libgdr_window.so]
Run it again with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.
"""

import ctypes as ct
import gc
import unittest

import torch
from pytorch import (
    MIB,
    PTR,
    ROUTE_WINDOW,
    SIZE,
    U64,
    adopt_raw,
    adopted,
    bind,
    hooks,
    lib,
    opened,
    read_at,
    read_via,
    wait_for,
    write_at,
    write_via,
)

BUDGET = 220 * MIB
PEAK_MAPPED = 3
gpu_stats = bind("gpu_stats", PTR, PTR, SIZE)


def noise(length: int) -> torch.Tensor:
    """Make seeded random bytes on the host."""
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, 256, (length,), dtype=torch.uint8, generator=generator)


def zeros(length: int) -> torch.Tensor:
    """Make zero bytes on the GPU."""
    return torch.zeros(length, dtype=torch.uint8, device="cuda")


def release_cache() -> None:
    """Make PyTorch free what no tensor uses."""
    gc.collect()
    torch.cuda.empty_cache()


class Checks(unittest.TestCase):
    """Each check has the GPU open, and closes it without a teardown error."""

    def setUp(self) -> None:
        release_cache()
        self.gpu = self.enterContext(opened(BUDGET))

    def mappable(self, length: int) -> tuple[torch.cuda.MemPool, torch.Tensor]:
        """Make a tensor with the hooks, in a pool of its own."""
        pool = torch.cuda.MemPool(hooks.allocator())
        with torch.cuda.use_mem_pool(pool):
            return pool, zeros(length)

    def assert_window_round_trip(self, whole: torch.Tensor) -> None:
        """Write and read all but the ends of `whole`, which must stay zero."""
        inner = whole[3:-5]
        sent, back = noise(len(inner)), torch.zeros(len(inner), dtype=torch.uint8)
        with adopted(self.gpu, inner) as buffer:
            write_via(buffer, ROUTE_WINDOW, 0, sent.data_ptr(), len(sent))
            self.assertTrue(torch.equal(inner.cpu(), sent))
            inner.bitwise_not_()
            wait_for(buffer, torch.cuda.current_stream().cuda_stream)
            read_via(buffer, ROUTE_WINDOW, 0, back.data_ptr(), len(back))
        self.assertTrue(torch.equal(back, ~sent))
        self.assertFalse(whole[:3].any() or whole[-5:].any())

    def test_a_large_tensor_slides_within_the_budget(self) -> None:
        _pool, tensor = self.mappable(500 * MIB)
        self.assert_window_round_trip(tensor)
        stats = (U64 * 17)()
        gpu_stats(self.gpu, stats, ct.sizeof(stats))
        self.assertTrue(0 < stats[PEAK_MAPPED] <= BUDGET)

    def test_small_tensors_in_one_block_leave_each_other_alone(self) -> None:
        pool, first = self.mappable(40)
        with torch.cuda.use_mem_pool(pool):
            second = zeros(40)
        self.assertEqual(second.data_ptr() - first.data_ptr(), 512)
        with adopted(self.gpu, first) as buffer:
            write_via(buffer, ROUTE_WINDOW, 0, b"\7" * 40, 40)
            self.assert_window_round_trip(second)
        self.assertEqual(first.tolist(), [7] * 40)

    def test_any_tensor_takes_auto_and_gives_a_window_or_a_reason(self) -> None:
        _before, tensor = zeros(3 * MIB), zeros(70 * MIB)  # spans several expandable segments
        sent, back = noise(len(tensor)), torch.zeros(len(tensor), dtype=torch.uint8)
        with adopted(self.gpu, tensor) as buffer:
            write_at(buffer, 0, sent.data_ptr(), len(sent))
            self.assertTrue(torch.equal(tensor.cpu(), sent))
            read_at(buffer, 0, back.data_ptr(), len(back))
            self.assertTrue(torch.equal(back, sent))
        try:
            self.assert_window_round_trip(tensor.zero_())
            print("\nan ordinary tensor has a window")
        except RuntimeError as refusal:
            self.assertIn("cannot be mapped through BAR1", str(refusal))
            print(f"\nan ordinary tensor has no window: {refusal}")

    def test_a_freed_tensor_is_refused_even_if_its_address_is_reused(self) -> None:
        for hooked in (True, False):
            with self.subTest(hooked=hooked):
                pool, tensor = self.mappable(64 * MIB) if hooked else (None, zeros(64 * MIB))
                torch.cuda.synchronize()
                buffer, address = PTR(), tensor.data_ptr()
                adopt_raw(self.gpu, address, tensor.nbytes, ct.byref(buffer))
                self.addCleanup(lib.gdrw_buffer_drop, buffer)
                for _ in range(1000):  # enough for auto to map the page, if it can
                    write_at(buffer, 0, b"old", 3)
                del tensor, pool
                release_cache()
                self.assertRaisesRegex(RuntimeError, "been freed", write_at, buffer, 0, b"new", 3)
                pool, tensor = self.mappable(64 * MIB) if hooked else (None, zeros(64 * MIB))
                print(f"\nhooked: {hooked}, address reused: {tensor.data_ptr() == address}")
                self.assertRaisesRegex(RuntimeError, "been freed", write_at, buffer, 0, b"new", 3)
                self.assertFalse(tensor.any())
                del tensor, pool
                release_cache()

    def test_the_free_hook_waits_for_queued_kernels_and_returns_the_memory(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            pool, tensor = self.mappable(1024 * MIB)
            for _ in range(200):
                tensor.add_(1)
            free = torch.cuda.mem_get_info()[0]
            del tensor, pool
            release_cache()
        torch.cuda.synchronize()
        self.assertGreaterEqual(torch.cuda.mem_get_info()[0] - free, 1000 * MIB)

    def test_a_host_tensor_is_refused(self) -> None:
        for tensor in (noise(64), noise(64).pin_memory()):
            with self.assertRaisesRegex(RuntimeError, "host"), adopted(self.gpu, tensor):
                pass


if __name__ == "__main__":
    unittest.main(argv=["pytorch_checks", "-v"])

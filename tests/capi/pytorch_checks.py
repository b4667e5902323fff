"""Checks of the C library against PyTorch's allocators. Needs a GPU.

Usage: python3 tests/capi/pytorch_checks.py [path of libgdr_window.so]
Run it again with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and backend:cudaMallocAsync.
"""

import ctypes as ct
import gc
import time
import unittest
from types import SimpleNamespace

import torch
from binding import (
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


class Checks(unittest.TestCase):
    """Each check has the GPU open, and closes it without a teardown error."""

    def setUp(self) -> None:
        self.gpu = self.enterContext(opened(BUDGET))
        self.pools: list[torch.cuda.MemPool] = []
        self.addCleanup(self.release_memory)

    def release_memory(self) -> None:
        """Make PyTorch free what no tensor uses."""
        gc.collect()
        self.pools.clear()
        torch.cuda.empty_cache()

    def mappable(self, length: int) -> torch.Tensor:
        """Make zero bytes with the hooks."""
        if torch.cuda.get_allocator_backend() != "native":
            self.skipTest("only the native allocator takes hooks")
        if not self.pools:
            self.pools.append(torch.cuda.MemPool(hooks.allocator()))
        with torch.cuda.use_mem_pool(self.pools[0]):
            return zeros(length)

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
        self.assert_window_round_trip(self.mappable(500 * MIB))
        stats = (U64 * 17)()
        gpu_stats(self.gpu, stats, ct.sizeof(stats))
        self.assertTrue(0 < stats[PEAK_MAPPED] <= BUDGET)

    def test_small_tensors_in_one_block_leave_each_other_alone(self) -> None:
        first, second = self.mappable(40), self.mappable(40)
        self.assertEqual(second.data_ptr() - first.data_ptr(), 512)
        with adopted(self.gpu, first) as buffer:
            write_via(buffer, ROUTE_WINDOW, 0, b"\7" * 40, 40)
            self.assert_window_round_trip(second)
        self.assertEqual(first.tolist(), [7] * 40)

    def test_any_tensor_takes_auto_and_has_a_window(self) -> None:
        _before, tensor = zeros(3 * MIB), zeros(70 * MIB)  # spans several expandable segments
        sent, back = noise(len(tensor)), torch.zeros(len(tensor), dtype=torch.uint8)
        with adopted(self.gpu, tensor) as buffer:
            write_at(buffer, 0, sent.data_ptr(), len(sent))
            self.assertTrue(torch.equal(tensor.cpu(), sent))
            read_at(buffer, 0, back.data_ptr(), len(back))
            self.assertTrue(torch.equal(back, sent))
        self.assert_window_round_trip(tensor.zero_())

    def test_a_first_slot_does_not_disturb_a_graph_capture(self) -> None:
        tensor, graph = zeros(MIB), torch.cuda.CUDAGraph()
        with adopted(self.gpu, tensor) as buffer:
            with torch.cuda.graph(graph):
                tensor.add_(1)
                write_via(buffer, ROUTE_WINDOW, 0, b"\7", 1)
            graph.replay()
        self.assertEqual(tensor[:2].tolist(), [8, 1])

    def test_a_freed_tensor_s_memory_returns_with_no_further_call(self) -> None:
        tensor, buffer = zeros(1024 * MIB), PTR()
        torch.cuda.synchronize()
        adopt_raw(self.gpu, tensor.data_ptr(), tensor.nbytes, ct.byref(buffer))
        self.addCleanup(lib.gdrw_buffer_drop, buffer)
        write_via(buffer, ROUTE_WINDOW, 0, b"old", 3)
        wanted, deadline = torch.cuda.mem_get_info()[0] + 900 * MIB, time.monotonic() + 60
        del tensor
        self.release_memory()
        while torch.cuda.mem_get_info()[0] < wanted:
            self.assertLess(time.monotonic(), deadline)
        self.assertRaisesRegex(RuntimeError, "been freed", write_at, buffer, 0, b"new", 3)

    def test_a_freed_tensor_is_refused_even_if_its_address_is_reused(self) -> None:
        for make in (self.mappable, zeros):
            with self.subTest(make.__name__):
                tensor = make(64 * MIB)
                torch.cuda.synchronize()
                buffer, address = PTR(), tensor.data_ptr()
                adopt_raw(self.gpu, address, tensor.nbytes, ct.byref(buffer))
                self.addCleanup(lib.gdrw_buffer_drop, buffer)
                for _ in range(1000):  # enough for auto to map the page, if it can
                    write_at(buffer, 0, b"old", 3)
                del tensor
                self.release_memory()
                self.assertRaisesRegex(RuntimeError, "been freed", write_at, buffer, 0, b"new", 3)
                tensor = make(64 * MIB)
                print(f"\n{make.__name__}: address reused: {tensor.data_ptr() == address}")
                self.assertRaisesRegex(RuntimeError, "been freed", write_at, buffer, 0, b"new", 3)
                self.assertFalse(tensor.any())
                del tensor
                self.release_memory()

    def test_the_free_hook_waits_for_queued_kernels_and_returns_the_memory(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = self.mappable(1024 * MIB)
            for _ in range(200):
                tensor.add_(1)
            free = torch.cuda.mem_get_info()[0]
            del tensor
            self.release_memory()
        torch.cuda.synchronize()
        self.assertGreaterEqual(torch.cuda.mem_get_info()[0] - free, 1000 * MIB)

    def test_a_kernel_that_overruns_a_piece_is_found_out(self) -> None:
        pool, piece, address = PTR(), PTR(), U64()
        bind("gpu_pool", PTR, PTR, SIZE, PTR)(self.gpu, None, 0, ct.byref(pool))
        self.addCleanup(lib.gdrw_pool_drop, pool)
        bind("pool_alloc_guarded", PTR, U64, PTR)(pool, 1001, ct.byref(piece))
        bind("piece_device_ptr", PTR, PTR)(piece, ct.byref(address))
        layout = {"shape": (1002,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        too_long = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
        self.assertEqual(too_long[:-1].add_(1).sum(), 1001)
        bind("piece_check", PTR)(piece)
        self.assertFalse(too_long.zero_().any())
        self.assertRaisesRegex(RuntimeError, "at offset 1001", bind("piece_free", PTR), piece)

    def test_a_host_tensor_is_refused(self) -> None:
        for tensor in (noise(64), noise(64).pin_memory()):
            with self.assertRaisesRegex(RuntimeError, "host"), adopted(self.gpu, tensor):
                pass


if __name__ == "__main__":
    unittest.main(argv=["pytorch_checks", "-v"])

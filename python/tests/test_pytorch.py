"""PyTorch on a real GPU. Run it with each of its allocators, through PYTORCH_CUDA_ALLOC_CONF."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gdr_window as gw
import ml_dtypes
import numpy as np
import pytest
from kit import GIB, MIB, ROUTES, eventually, noise, run_script

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("real_cuda")
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(params=["default", "side"])
def stream(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Make a stream current. The kernels are loaded first, since loading one waits for the GPU."""
    torch.zeros(MIB, dtype=torch.int32, device="cuda").fill_(1).add_(1).sum().item()
    torch.zeros(MIB, dtype=torch.uint8, device="cuda").fill_(1).max().item()
    torch.cuda._sleep(1)
    gw.adopt(torch.zeros(1, device="cuda")).lease(0, 4)
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield chosen
    torch.cuda.synchronize()


def queue_slow_kernel(seconds: float = 0.2) -> None:
    torch.cuda._sleep(int(seconds * 2e9))


def zeros(count: int) -> Any:
    return torch.zeros(count, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64", "float8_e5m2"]
)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (3, 1, 5), (3 * MIB + 1,)], ids=str)
def test_tensors_of_any_type_and_shape(name: str, shape: tuple[int, ...]) -> None:
    values = np.random.default_rng(0).integers(0, 5, shape)
    array = np.asarray(values).astype(getattr(ml_dtypes, name, name))
    expected = torch.tensor(values, dtype=torch.float32).to(getattr(torch, name))
    tensor = gw.copy(torch.empty_like(expected, device="cuda"), array)
    assert torch.equal(tensor.cpu().to(torch.complex64), expected.to(torch.complex64))
    assert gw.copy(np.empty_like(array), tensor).tobytes() == array.tobytes()
    for host in [torch.empty_like(expected), torch.empty_like(expected).pin_memory()]:
        other = gw.copy(torch.empty_like(tensor), gw.copy(host, tensor))
        assert gw.adopt(other).read(0, tensor.nbytes) == array.tobytes()


@pytest.mark.parametrize("route", ROUTES)
def test_a_slice_is_reached_past_4_gib_and_its_neighbours_are_not(route: Any) -> None:
    whole = torch.zeros(6 * GIB, dtype=torch.uint8, device="cuda")
    data = noise(70 * MIB)
    buffer = gw.adopt(whole[3:])
    buffer.write(5 * GIB, data, route=route)
    assert whole[5 * GIB + 3 :][: len(data)].cpu().numpy().tobytes() == data
    assert not whole[: 5 * GIB + 3].max() and not whole[5 * GIB + 3 + len(data) :].max()
    assert buffer.read(5 * GIB, len(data), route=route) == data


def test_adopt_and_copy_wait_for_a_slow_kernel(stream: Any) -> None:
    tensor = zeros(MIB)
    queue_slow_kernel()
    tensor.fill_(1)
    assert gw.adopt(tensor).lease(0, 4).load_u32(0) == 1
    queue_slow_kernel()
    tensor.fill_(2)
    assert (gw.copy(np.zeros(MIB, np.int32), tensor) == 2).all()


@pytest.mark.parametrize("wait", [True, False])
def test_a_new_tensor_may_still_have_its_last_owner_s_kernels(stream: Any, wait: bool) -> None:
    old = zeros(MIB)
    ones = np.ones(MIB, np.int32)
    address = old.data_ptr()
    stream.synchronize()
    queue_slow_kernel(0.5)
    old.fill_(9)
    del old
    new = torch.empty(MIB, dtype=torch.int32, device="cuda")
    assert new.data_ptr() == address
    gw.copy(new, ones, wait=wait)
    assert new.sum().item() == (MIB if wait else 9 * MIB)


def test_leases_flushes_and_copies_that_opt_out_do_not_wait(stream: Any) -> None:
    tensor = zeros(MIB)
    buffer = gw.adopt(tensor)
    queue_slow_kernel(1)
    tensor.add_(1)
    with buffer.lease(0, 64) as flag:
        flag.publish_u32(0, 41)
        buffer.flush()
        assert (flag.load_u32(0), buffer.read(4, 1, wait=False)) == (41, b"\0")
        assert not stream.query()
        flag.wait_u32(0, 42, timeout=30)
    queue_slow_kernel()
    tensor.fill_(7)
    buffer.wait_for(stream)
    assert buffer.read(4, 1, wait=False) == b"\7"


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_kept_buffer_s_copies_wait(stream: Any, is_exported: bool, tmp_path: Path) -> None:
    buffer = gw.Gpu(0).alloc(MIB) if is_exported else None
    tensor = torch.from_dlpack(buffer) if is_exported else zeros(MIB // 4).view(torch.uint8)
    buffer = buffer or gw.adopt(tensor)
    for turn in range(1, 101):
        queue_slow_kernel(0.001)
        tensor.fill_(turn)
        assert buffer.read(0, 8) == bytes([turn]) * 8
        queue_slow_kernel(0.001)
        tensor.fill_(0)
        buffer.write(0, b"\xff")
        assert tensor[0].item() == 255
    with (tmp_path / "checkpoint").open("wb") as file:
        queue_slow_kernel()
        tensor.fill_(7)
        buffer.copy_to_file(file, 0)
    assert (tmp_path / "checkpoint").read_bytes() == b"\7" * MIB


def test_wait_for_takes_the_device_neutral_stream(stream: Any) -> None:
    tensor = torch.zeros(MIB, dtype=torch.uint8, device="cuda")
    buffer = gw.adopt(tensor)
    for value, neutral in enumerate([torch.accelerator.current_stream(), torch.Stream("cuda")], 1):
        with neutral:
            queue_slow_kernel()
            tensor.fill_(value)
        buffer.wait_for(neutral)
        assert buffer.read(0, 1, wait=False)[0] == value
    with pytest.raises(TypeError, match="on cpu, and not a CUDA stream"):
        buffer.wait_for(torch.Stream("cpu"))


def test_ctrl_c_ends_the_wait_for_a_slow_kernel(
    stream: Any, press_ctrl_c: Callable[[], None]
) -> None:
    buffer = gw.adopt(zeros(1))
    queue_slow_kernel(1)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        buffer.read(0, 1)
    assert not stream.query()


def test_captures_are_left_alone() -> None:
    output = run_script("""
        import gc, threading, time, torch
        from kit import eventually
        gpu = gw.Gpu(0)
        counter = torch.zeros(1, device="cuda")
        buffer = gw.adopt(counter)
        def work(tensor, exported):
            gw.copy(tensor, b"1" * tensor.nbytes)
            print(gw.adopt(tensor).lease(0, 4).read(0, 1).decode(), end="")
            exported.pop()
        for mode in ["global", "thread_local", "relaxed"]:
            tensor = torch.zeros(8 << 20, device="cuda")
            graph = torch.cuda.CUDAGraph()
            exported = [torch.from_dlpack(gpu.alloc(8)) for _ in range(2)]
            with torch.cuda.graph(graph, capture_error_mode=mode):
                counter.add_(1)
                thread = threading.Thread(target=work, args=(tensor, exported))
                thread.start()
                thread.join()
                exported.pop()
                try:
                    buffer.read(0, 4)
                except gw.Error as error:
                    print("capture" in str(error), end="")
                time.sleep(0.1)
            graph.replay()
        print(gpu.stats()["pending_free"], counter.item())
        eventually(lambda: gpu.stats()["allocated"] == 0)
    """)
    assert output == "1True" * 3 + "48 3.0\n"


def test_autograd_sees_every_write(tmp_path: Path) -> None:
    (tmp_path / "zeros").write_bytes(bytes(8))
    with (tmp_path / "zeros").open("rb") as file:
        for device, write in [
            ("cuda", lambda x: gw.copy(x, bytes(8))),
            ("cuda", lambda x: gw.copy(x, torch.zeros(2, device="cuda"))),
            ("cuda", lambda x: gw.adopt(x).write(0, bytes(8))),
            ("cuda", lambda x: gw.adopt(x).copy_from_file(file, 0)),
            ("cuda", lambda x: gw.adopt(x).lease(0, 8).store_u32(0, 0)),
            ("cuda", lambda x: gw.adopt(x).lease(0, 8).write(0, bytes(8))),
            ("cpu", lambda x: gw.copy(x, torch.zeros(2, device="cuda"))),
            ("cpu", lambda x: gw.adopt(zeros(2)).read_into(0, x)),
        ]:
            saved = torch.ones(2, device=device, requires_grad=True)
            loss = (saved * saved).sum()
            gw.copy(gw.Gpu(0).alloc(8), saved)
            loss.backward(retain_graph=True)
            write(saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    with torch.inference_mode():
        assert gw.copy(zeros(1), np.ones(1, np.int32)).item() == 1


def test_other_streams_are_not_waited_for(stream: Any) -> None:
    tensor = zeros(MIB)
    default = torch.cuda.default_stream()
    other = torch.cuda.Stream() if stream == default else default
    with torch.cuda.stream(other):
        queue_slow_kernel(1)
    gw.copy(tensor, np.ones(MIB, np.int32))
    assert not other.query()


def test_a_buffer_keeps_its_tensor_s_memory() -> None:
    gc.collect()
    before = torch.cuda.memory_allocated()
    parameter = torch.nn.Parameter(torch.ones(MIB, device="cuda"))
    lease = gw.adopt(parameter).lease(0, 4)
    del parameter
    assert not zeros(MIB).any() and lease.read(0, 4) == np.float32(1).tobytes()
    assert torch.cuda.memory_allocated() == before + 4 * MIB
    lease.close()
    assert torch.cuda.memory_allocated() == before


def test_a_tensor_that_holds_its_own_buffer_is_collected() -> None:
    gc.collect()
    before = torch.cuda.memory_allocated()
    tensor = zeros(MIB)
    tensor.buffer = gw.adopt(tensor)
    tensor.flag = flag = tensor.buffer.lease(0, 4)
    del tensor
    gc.collect()
    assert flag.load_u32(0) == 0 and torch.cuda.memory_allocated() == before + 4 * MIB
    del flag
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_a_parameter_that_has_moved_raises_and_its_old_memory_is_free() -> None:
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = torch.nn.Linear(1024, 1024, bias=False).cuda()
    buffer = gw.adopt(model.weight)
    lease = buffer.lease(0, 4)
    model.cpu()
    assert torch.cuda.memory_allocated() == before
    bystander = zeros(MIB)
    model.cuda()
    for call in [lambda: buffer.write(0, b"\1"), lambda: lease.store_u32(0, 1)]:
        with pytest.raises(gw.Error, match="moved"):
            call()
    assert not bystander.any()


def test_an_array_from_a_buffer_keeps_the_adopted_storage() -> None:
    tensor = zeros(MIB)
    exported = torch.from_dlpack(gw.adopt(tensor))
    tensor.data = zeros(1)
    assert zeros(MIB).fill_(1).all() and not exported.any()


@pytest.mark.parametrize("empties_cache", [True, False])
def test_storage_that_is_freed_and_comes_back_raises_or_is_reached(empties_cache: bool) -> None:
    for _ in range(12):
        tensor = zeros(64 * MIB)
        buffer = gw.adopt(tensor)
        storage = tensor.untyped_storage()
        lease = buffer.lease(0, 8)
        buffer.write(0, b"\1", route="window")
        storage.resize_(0)
        if empties_cache:
            torch.cuda.empty_cache()
        storage.resize_(256 * MIB)
        tensor.fill_(2)
        torch.cuda.synchronize()
        with contextlib.suppress(gw.Error):
            assert lease.load_u32(0) == 2
            lease.store_u32(0, 3)
            assert tensor[0].item() == 3
        with contextlib.suppress(gw.Error):
            assert buffer.read(4, 1, route="window") == b"\2"
            buffer.write(4, b"\4", route="window")
            assert tensor[1].item() == 4


def test_a_resized_tensor_is_refused() -> None:
    def shrink_in_place(tensor: Any) -> None:
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(3 * MIB)

    for resize in [lambda tensor: tensor.resize_(4 * MIB), shrink_in_place]:
        tensor = zeros(MIB)
        buffer = gw.adopt(tensor)
        lease = buffer.lease(0, 4)
        resize(tensor)
        for call, arguments in [(buffer.write, (0, b"\1")), (lease.store_u32, (0, 1))]:
            with pytest.raises(gw.Error, match="resized"):
                call(*arguments)
    with pytest.raises(ValueError, match="storage does not hold"):
        gw.adopt(tensor)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_tensors_whose_bytes_are_not_their_values_are_refused(device: str) -> None:
    number = torch.ones(1, dtype=torch.complex64, device=device)
    buffer = gw.Gpu(0).alloc(8)
    for tensor, exception, words in [
        (number.conj(), ValueError, "resolve_conj"),
        (number.conj().imag, ValueError, "resolve_neg"),
        (
            torch.ones(2, device=device).to_sparse(),
            (BufferError, RuntimeError),
            "(?i)sparse|storage",
        ),
        (torch.ones(2, device="meta"), (BufferError, RuntimeError), "meta"),
    ]:
        with pytest.raises(exception, match=words):
            gw.copy(buffer, tensor)
    with pytest.raises(TypeError, match="float16 .* to bfloat16"):
        gw.copy(torch.ones(2, dtype=torch.bfloat16, device="cuda"), np.ones(2, np.float16))


def test_an_exported_tensor_keeps_its_memory_until_its_kernels_end(stream: Any) -> None:
    gpu = gw.Gpu(0)
    assert torch.from_dlpack(gpu.alloc(0)).shape == (0,)
    tensor = torch.from_dlpack(gpu.alloc(GIB))
    assert (tensor.dtype, tensor.shape, tensor.is_cuda) == (torch.uint8, (GIB,), True)
    tensor[:MIB].max().item()
    free = torch.cuda.mem_get_info()[0]
    queue_slow_kernel(1)
    largest = tensor[:MIB].fill_(7).max()
    del tensor
    assert not stream.query()
    assert largest.item() == 7
    eventually(lambda: torch.cuda.mem_get_info()[0] > free + 900 * MIB)

    with gw.copy(gpu.alloc(3), b"\1\2\3") as buffer:
        by_interface = torch.as_tensor(buffer, device="cuda")
    del buffer
    assert by_interface.tolist() == [1, 2, 3]


def test_a_forked_data_loader_worker_gets_an_error() -> None:
    output = run_script("""
        import gc, warnings, torch
        warnings.simplefilter("ignore")
        tensor = torch.zeros(4, dtype=torch.int32, device="cuda")
        def in_worker(call):
            loader = torch.utils.data.DataLoader(
                [0], num_workers=1, collate_fn=lambda _: call(), multiprocessing_context="fork"
            )
            try:
                list(loader)
            except gw.Error as error:
                print("fork" in str(error).split("gdr_window.Error:")[-1])
            gc.collect()  # or the next worker would collect this one's loader
        in_worker(lambda: gw.adopt(tensor))
        lease = gw.adopt(tensor).lease(0, 16)
        in_worker(lambda: gw.copy(tensor, b"1" * 16))
        in_worker(lambda: lease.store_u32(0, 1))
        lease.store_u32(4, 2)
        print(tensor.tolist())
    """)
    assert output == "True\nTrue\nTrue\n[0, 2, 0, 0]\n"


def test_the_tour_runs() -> None:
    script = f"import runpy; runpy.run_path({str(EXAMPLES / 'pytorch.py')!r}, run_name='__main__')"
    assert run_script(script).startswith("past 4 GiB\n")


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
def test_strided_tensors_are_copied_element_by_element(dtype: str) -> None:
    def channels_last(x: Any) -> Any:
        return x.view(4, 300, 100, 24).permute(0, 3, 1, 2)

    views = [channels_last, lambda x: x.transpose(2, 3), lambda x: x[1:, ::2, 5:-5, ::3]]
    for view in views:
        whole = torch.randint(100, (4, 24, 300, 100), device="cuda").to(getattr(torch, dtype))
        source = torch.randint(100, view(whole).shape).to(whole.dtype)
        expected = whole.clone()
        view(expected).copy_(source)
        gw.copy(view(whole), source)
        assert torch.equal(whole, expected) and whole._version == 1
        assert torch.equal(gw.copy(torch.empty_like(source), view(whole)), source)
        on_gpu = torch.empty(source.shape, dtype=whole.dtype, device="cuda")
        assert torch.equal(gw.copy(on_gpu, view(whole)).cpu(), source)
    expanded = torch.arange(3, device="cuda").expand(1000, 3)
    assert torch.equal(gw.copy(torch.empty(1000, 3, dtype=torch.int64), expanded), expanded.cpu())
    with pytest.raises(ValueError, match="its elements overlap"):
        gw.copy(expanded, torch.zeros(1000, 3, dtype=torch.int64))


def test_a_state_dict_is_copied_in_one_call() -> None:
    def model() -> Any:
        return torch.nn.Sequential(
            torch.nn.Conv2d(8, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Linear(1000, 3000)
        )

    source = model().state_dict()
    on_gpu = model().to("cuda", memory_format=torch.channels_last).state_dict()
    back = gw.copy(model().state_dict(), gw.copy(on_gpu, source))
    for name, tensor in source.items():
        assert torch.equal(on_gpu[name].cpu(), tensor) and torch.equal(back[name], tensor)


def test_blocks_of_a_cache_follow_the_current_stream(stream: Any) -> None:
    layers = [torch.zeros(2, 64, 1024, dtype=torch.int32, device="cuda") for _ in range(4)]
    buffer = gw.adopt(layers[0])
    torch.cuda._sleep(50_000_000)
    for layer in layers:
        layer.fill_(5)
    blocks = torch.zeros(4, 2, 1024, dtype=torch.int32)
    gw.copy(list(blocks), [layer[:, 9] for layer in layers])
    assert blocks.unique().tolist() == [5]
    torch.cuda._sleep(50_000_000)
    layers[0].fill_(6)
    buffer.read_batch(blocks, torch.tensor([[0, 8192, 4096], [4096, 0, 4096]]))
    assert blocks[0].unique().tolist() == [6] and blocks[1:].unique().tolist() == [5]

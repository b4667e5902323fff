"""The safetensors example. Its checks of a header need only PyTorch, and a load needs a real GPU."""

import gc
import json
import runpy
from pathlib import Path
from typing import Any

import pytest
from kit import GIB, MIB, noise

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.usefixtures("real_cuda")
example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "load_safetensors.py"))
load_file = example["load_file"]
# These are the types that safetensors 0.8 can save from PyTorch.
TYPES = [
    *["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
    *["float4_e2m1fn_x2", "float16", "bfloat16", "float32", "float64", "complex64"],
]


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "model.safetensors"


@pytest.fixture
def reference() -> Any:
    pytest.importorskip("safetensors", minversion="0.8")
    return pytest.importorskip("safetensors.torch")


def fields(dtype: Any = "U8", shape: Any = (4,), offsets: Any = (0, 4)) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def file_of(header: Any, data: bytes = b"1234") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def random_tensor(dtype: Any, shape: tuple[int, ...], seed: int = 0) -> Any:
    generator = torch.Generator().manual_seed(seed)
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    values = 2 if dtype == torch.bool else 256
    data = torch.randint(values, (nbytes,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape)


def bytes_of(tensor: Any) -> Any:
    """Some types cannot be compared, and a NaN differs from itself."""
    return tensor.view(-1).view(torch.uint8).cpu()


def assert_same(loaded: dict[str, Any], expected: dict[str, Any]) -> None:
    assert loaded.keys() == expected.keys()
    for name, tensor in loaded.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(bytes_of(tensor), bytes_of(expected[name])), name
        assert tensor.is_cuda and tensor.data_ptr() % 256 == 0, name
        assert tensor.untyped_storage().nbytes() == tensor.nbytes, name


@needs_gpu
@pytest.mark.parametrize("name", TYPES)
def test_each_type_agrees_with_safetensors(name: str, path: Path, reference: Any) -> None:
    if not hasattr(torch, name):
        pytest.skip(f"needs a PyTorch that has {name}")
    shapes = [(0, 2), (2, 0), (3,), (5, 1, 7), (1000, 1001)]
    if name != "float4_e2m1fn_x2":
        shapes.append(())
    model = {str(shape): random_tensor(getattr(torch, name), shape) for shape in shapes}
    reference.save_file(model, path, metadata={"format": "pt"})
    loaded = load_file(path)
    assert_same(loaded, model)
    assert_same(loaded, reference.load_file(path))


@needs_gpu
def test_tensors_at_odd_offsets_are_aligned(path: Path) -> None:
    data = noise(3 + 16 + 2)
    header = {
        "short": fields("I16", [], [19, 21]),
        "long": fields("I64", [2], [3, 19]),
        "empty": fields("F32", [0], [3, 3]),
        "bytes": fields("U8", [3], [0, 3]),
    }
    path.write_bytes(file_of(header, data))
    expected = {
        "bytes": torch.frombuffer(bytearray(data[:3]), dtype=torch.uint8),
        "empty": torch.empty(0),
        "long": torch.frombuffer(bytearray(data[3:19]), dtype=torch.int64),
        "short": torch.frombuffer(bytearray(data[19:]), dtype=torch.int16).view(()),
    }
    assert_same(load_file(path), expected)


@needs_gpu
def test_a_file_may_have_no_data(path: Path) -> None:
    path.write_bytes(file_of({}, b""))
    assert load_file(path) == {}
    path.write_bytes(file_of({"empty": fields("F32", [0, 3], [0, 0])}, b""))
    assert_same(load_file(path), {"empty": torch.empty(0, 3)})


@needs_gpu
@pytest.mark.parametrize(
    "sizes",
    [[200 * MIB], [5, 600 * MIB + 1, 7], [100 * MIB] * 2, [2 * MIB - 1, 301] * 100],
    ids=["one", "mostly one", "two", "many"],
)
def test_a_load_needs_little_more_memory_than_its_model(
    sizes: list[int], path: Path, reference: Any
) -> None:
    model = {
        f"{index:03}": random_tensor(torch.uint8, (size,), index)
        for index, size in enumerate(sizes)
    }
    reference.save_file(model, path)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded = load_file(path)
    # The loader may take 16 MiB, and the allocator rounds each tensor up.
    assert torch.cuda.max_memory_allocated() - before <= sum(sizes) + 32 * MIB
    assert_same(loaded, model)
    for name, saved in model.items():
        held = torch.cuda.memory_allocated()
        del loaded[name]
        assert held - torch.cuda.memory_allocated() >= saved.nbytes
    assert torch.cuda.memory_allocated() == before


def test_a_large_model_is_read_with_few_calls() -> None:
    entries = []
    end = 0
    for size in [8192, 32 * MIB] * 128:
        entries.append(example["Entry"](str(end), torch.uint8, [size], end, end + size))
        end += size
    groups = list(example["groups"](entries))
    assert [entry for group in groups for entry in group] == entries
    assert end > 4 * GIB and len(groups) <= 16


MALFORMED = {
    "nothing": (b"", "not a safetensors file"),
    "text": (b"not a safetensors file", "length of a header"),
    "cut header": (file_of({"a": fields()})[:20], "length of a header"),
    "cut data": (file_of({"a": fields()}, b"123"), "has 3 bytes of data, but its tensors have 4"),
    "more data": (file_of({"a": fields()}, b"12345"), "has 5 bytes of data"),
    "bad JSON": (file_of(b"{"), "not valid JSON"),
    "bad UTF-8": (file_of(b'{"\xff": 1}'), "not valid JSON"),
    "deep JSON": (file_of(b"[" * 200_000), "not valid JSON"),
    "list": (file_of([]), "not a JSON object"),
    "number": (file_of({"a": 1}), "'a' must have the fields"),
    "no shape": (file_of({"a": {"dtype": "U8", "data_offsets": [0, 4]}}), "must have the fields"),
    "unknown type": (file_of({"a": fields("U7")}), "unknown type 'U7'"),
    "list as type": (file_of({"a": fields(["U8"])}), "unknown type"),
    "F6_E2M3": (file_of({"a": fields("F6_E2M3", [4], [0, 3])}, b"123"), "no type of six bits"),
    "F6_E3M2": (file_of({"a": fields("F6_E3M2", [4], [0, 3])}, b"123"), "no type of six bits"),
    "negative shape": (file_of({"a": fields(shape=[-2, -2])}), "not a list of sizes"),
    "float in shape": (file_of({"a": fields(shape=[4.0])}), "not a list of sizes"),
    "bool in shape": (file_of({"a": fields(shape=[True, 4])}), "not a list of sizes"),
    "huge shape": (file_of({"a": fields("U8", [0, 1 << 63], [0, 0])}, b""), "too large"),
    "wrong shape": (file_of({"a": fields(shape=[5])}), "needs 5 bytes"),
    "one offset": (file_of({"a": fields(offsets=[4])}), "not a start and an end"),
    "negative offset": (file_of({"a": fields(offsets=[-4, 0])}), "not a start and an end"),
    "reversed offsets": (file_of({"a": fields(offsets=[4, 0])}), "needs 4 bytes"),
    "gap": (file_of({"a": fields(offsets=[1, 5])}, b"12345"), "'a' starts at 1"),
    "overlap": (file_of({"a": fields(), "b": fields()}), "'b' starts at 0"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_file_is_refused(case: str, path: Path) -> None:
    contents, message = MALFORMED[case]
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        load_file(path)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs a PyTorch that has F4")
@pytest.mark.parametrize("shape", [[], [3], [8, 1]], ids=str)
def test_four_bit_values_must_come_in_pairs(shape: list[int], path: Path) -> None:
    path.write_bytes(file_of({"a": fields("F4", shape)}))
    with pytest.raises(ValueError, match="even last dimension"):
        load_file(path)


def test_a_type_that_pytorch_lacks_stops_only_a_file_that_has_it(
    path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    path.write_bytes(file_of({"a": fields("F8_E8M0")}))
    with pytest.raises(ValueError, match="needs torch.float8_e8m0fnu; upgrade PyTorch"):
        load_file(path)
    path.write_bytes(file_of({"a": fields()}))
    with open(path, "rb") as file:
        assert example["read_header"](file)[1] == [("a", torch.uint8, [4], 0, 4)]

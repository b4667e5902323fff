"""Fixtures. A test that needs CUDA runs on a real GPU or on the doubles, and else is skipped."""

import os
from collections.abc import Iterator

import gdr_window as gw
import pytest
from cuda_driver import Cuda

# JAX would otherwise take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def cuda() -> Cuda:
    try:
        return Cuda()
    except OSError as error:
        pytest.skip(f"needs a GPU or the doubles: {error}")


@pytest.fixture(scope="session")
def real_cuda(cuda: Cuda) -> Cuda:
    if cuda.is_double:
        pytest.skip("needs a real GPU")
    return cuda


@pytest.fixture
def doubles(cuda: Cuda) -> Iterator[Cuda]:
    if not cuda.is_double:
        pytest.skip("needs the doubles")
    yield cuda
    cuda.set("kernel_spinning", 0)


@pytest.fixture(params=["sim", "cuda"])
def gpu(request: pytest.FixtureRequest) -> gw.Gpu:
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return gw.Gpu(0 if request.param == "cuda" else "sim", budget="32M", threads=3)

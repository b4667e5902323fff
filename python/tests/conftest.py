"""Fixtures. A test that needs CUDA runs on a real GPU or on the doubles, and else is skipped."""

import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator

import gdr_window as gw
import pytest
from cuda_driver import Cuda

# JAX would otherwise take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# No test may use or make the user's own key file.
os.environ["GDR_WINDOW_KEY"] = secrets.token_hex(32)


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


@pytest.fixture
def press_ctrl_c() -> Iterator[Callable[[], None]]:
    """Give a function that has this process interrupted 50 ms later."""
    # A shell starts its background jobs with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(params=["sim", "cuda"])
def gpu(request: pytest.FixtureRequest) -> gw.Gpu:
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return gw.Gpu(0 if request.param == "cuda" else "sim", budget="32M", threads=3)


@pytest.fixture
def server() -> Iterator[gw.Endpoint]:
    with gw.Endpoint("127.0.0.1:0", transport="tcp") as endpoint:
        yield endpoint


@pytest.fixture
def peer(server: gw.Endpoint) -> Iterator[gw.Peer]:
    with gw.Endpoint() as endpoint:
        yield endpoint.connect(server.ticket)

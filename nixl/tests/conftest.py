"""Fixtures. NIXL_PLUGIN_DIR must name the plug-in's folder.

A test of VRAM runs on a real GPU or on the doubles, and else is skipped.
"""

import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import pytest

# No test may use or make the user's own key file, or listen beyond this machine.
os.environ["GDR_WINDOW_KEY"] = secrets.token_hex(32)
os.environ["GDR_WINDOW_NIXL_ADDRESS"] = "127.0.0.1"

from cuda_driver import Cuda
from node import Node, OtherProcess, gpu


@pytest.fixture(scope="session")
def cuda() -> Cuda:
    try:
        return gpu(0)
    except OSError as error:
        pytest.skip(f"needs a GPU or the doubles: {error}")


@pytest.fixture
def doubles(cuda: Cuda) -> Cuda:
    if not cuda.is_double:
        pytest.skip("needs the doubles")
    return cuda


@pytest.fixture(params=["DRAM", "VRAM"])
def kind(request: pytest.FixtureRequest) -> str:
    if request.param == "VRAM":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def spawn() -> Iterator[Callable[..., Any]]:
    """Give a function that starts an agent in another process."""
    started: list[OtherProcess] = []

    def start(name: str = "far", config: Any = None, **parameters: str) -> OtherProcess:
        started.append(OtherProcess(name, config, **parameters))
        return started[-1]

    yield start
    for process in started:
        process.end()


@pytest.fixture
def near() -> Node:
    return Node("near")


@pytest.fixture
def far(spawn: Callable[..., Any]) -> Any:
    return spawn()

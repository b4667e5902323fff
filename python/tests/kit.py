"""Small tools that the tests share."""

import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import gdr_window as gw
import numpy as np

MIB = 1 << 20
GIB = 1 << 30
ROUTES = ["auto", "window", "engine"]


def noise(length: int, seed: int = 0) -> bytes:
    return np.random.default_rng([length, seed]).bytes(length)


def holding(gpu: gw.Gpu, data: bytes) -> gw.Buffer:
    return gw.copy(gpu.alloc(len(data)), data)


def eventually(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_script(source: str, status: int = 0) -> str:
    """Run code in a new process, which must give `status` and no error. Return its output."""
    command = [sys.executable, "-c", "import gdr_window as gw\n" + textwrap.dedent(source)]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (status, ""), done.stderr
    return done.stdout

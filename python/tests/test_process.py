"""Opening a GPU, the GIL, forks and exit."""

import importlib.metadata
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import gdr_window as gw
import pytest
from cuda_driver import Cuda
from kit import GIB, MIB, run_script


def test_the_package_is_documented_and_imports_no_array_library() -> None:
    assert gw.__version__ == importlib.metadata.version("gdr-window")
    classes = [gw.Gpu, gw.Buffer, gw.Lease]
    members = [value for kind in classes for name, value in vars(kind).items() if name[0] != "_"]
    assert all(map(inspect.getdoc, [gw, gw.adopt, gw.copy, gw.Error, *classes, *members]))
    script = "import sys; print({'numpy', 'torch', 'cupy', 'jax'} & set(sys.modules))"
    assert run_script(script) == "set()\n"


@pytest.mark.parametrize("budget", ["220M", " 220 mib ", "220MB", "0.21484375G", 220 * MIB + 1])
def test_a_budget_is_taken_as_people_type_it(budget: Any) -> None:
    gpu = gw.Gpu(" Sim ", budget=budget)
    assert gpu.stats()["budget"] == 220 * MIB and gpu.is_simulated and "A4000" in gpu.name


@pytest.mark.parametrize(
    ("settings", "exception", "words"),
    [
        ({"device": "cpu"}, ValueError, 'or "sim", not "cpu"'),
        ({"device": -1}, ValueError, "not -1"),
        ({"device": 99}, gw.Error, "cannot open GPU 99|no NVIDIA GPU"),
        ({"budget": "lots"}, ValueError, '"lots" is not a size'),
        ({"budget": 220}, ValueError, "220 bytes is less than one GPU page"),
        ({"budget": 2.2e8}, TypeError, "float"),
        ({"threads": -1}, ValueError, "from 0 to 256, not -1"),
        ({"threads": 257}, ValueError, "257 is more than 256"),
    ],
)
def test_bad_settings_are_named(settings: Any, exception: Any, words: str) -> None:
    with pytest.raises(exception, match=words):
        gw.Gpu(**{"device": "sim"} | settings)


def test_too_large_a_buffer_is_a_memory_error() -> None:
    with pytest.raises(MemoryError, match=f"cannot allocate {17 * GIB} bytes"):
        gw.Gpu("sim").alloc("17G")


def test_a_budget_can_follow_the_first_adopt_but_cannot_rise(cuda: Cuda) -> None:
    output = run_script("""
        import warnings
        from cuda_driver import Cuda, DlpackArray
        buffer = gw.adopt(DlpackArray(Cuda(), 8 << 20))
        buffer.write(0, bytes(32 << 20), route="window")
        gpu = gw.Gpu("cuda:0", budget="8M")
        buffer.write(0, bytes(32 << 20), route="window")
        assert gpu.stats()["mapped"] <= gpu.stats()["budget"] == 8 << 20
        with warnings.catch_warnings(record=True) as caught:
            gw.Gpu(0, budget="8M")
            assert gw.Gpu(0, budget="16M").stats()["budget"] == 8 << 20
        print(*(warning.message for warning in caught))
        buffer.close()
    """)
    assert output.startswith("GPU 0 is open already, so its budget stays at 8388608 bytes and")


def test_an_array_opens_its_own_gpu(doubles: Cuda, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("DOUBLE_KNOBS", os.environ["DOUBLE_KNOBS"] + ",gpus=2")
    output = run_script("""
        from cuda_driver import Cuda, DlpackArray, InterfaceArray
        cuda = Cuda(1)
        for kind in [DlpackArray, InterfaceArray]:
            array = kind(cuda)
            array.queue_fill(7)
            with gw.adopt(array) as buffer:
                print(buffer.__dlpack_device__(), buffer.lease(0, 1).read(0, 1)[0])
        print(cuda.count("total_retains.0"))
    """)
    assert output == "(2, 1) 7\n(2, 1) 7\n0\n"


def lets_others_run(call: Callable[[], object]) -> bool:
    """Say whether a thread that is waiting for the GIL gets it during some of these calls."""
    gate = threading.Lock()
    ran = []
    interval = sys.getswitchinterval()
    gate.acquire()
    thread = threading.Thread(target=lambda: ran.append(gate.acquire()))
    sys.setswitchinterval(1000)
    try:
        thread.start()
        gate.release()
        return any((call(), ran)[1] for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_large_copies_release_the_gil() -> None:
    buffer = gw.Gpu("sim").alloc(8 * MIB)
    data = bytearray(8 * MIB)
    lease = buffer.lease(0, 8 * MIB)
    assert not lets_others_run(lambda: lease.read(0, 4096))
    for owner in [buffer, lease]:
        assert lets_others_run(lambda owner=owner: owner.write(0, data))
        assert lets_others_run(lambda owner=owner: owner.read(0, len(data)))
        assert lets_others_run(lambda owner=owner: owner.read_into(0, data))
    assert lets_others_run(lambda: gw.copy(buffer, data))
    assert lets_others_run(lambda: gw.copy(data, buffer))


FORK = """
    import os, sys, warnings
    from cuda_driver import Cuda, DlpackArray, InterfaceArray
    warnings.simplefilter("ignore", DeprecationWarning)
    gpu = gw.Gpu({device})
    buffer = gw.copy(gpu.alloc(8), b"parent's")
    lease = buffer.lease(0, 8)
    calls = [
        lambda: gpu.alloc(1),
        lambda: buffer.write(0, b"child"),
        lambda: buffer.read(0, 8),
        lambda: buffer.lease(0, 8),
        lambda: buffer.device_ptr,
        lambda: buffer.copy_from_file(os.open("/dev/zero", os.O_RDONLY), 0),
        lambda: gw.copy(buffer, bytes(8)),
        lambda: lease.store_u32(0, 1),
        lambda: lease.wait_u32(0, 1),
    ]
    if not gpu.is_simulated:
        arrays = DlpackArray(Cuda()), InterfaceArray(Cuda())
        calls += [lambda: gw.Gpu(0), buffer.__dlpack__]
        calls += [lambda: gw.adopt(arrays[0]), lambda: gw.adopt(arrays[1])]
    if not os.fork():
        for call in calls:
            try:
                sys.exit(f"a call gave {{call()}}")
            except gw.Error as error:
                assert "fork" in str(error), error
        lease.close()
        buffer.close()
        assert gw.copy(gw.Gpu("sim").alloc(3), b"own").read(0, 3) == b"own"
        sys.exit()
    print(os.wait()[1], lease.read(0, 8), buffer.read(0, 8, route="engine"))
"""


def test_a_forked_child_gets_errors_and_does_no_harm(gpu: gw.Gpu) -> None:
    output = run_script(FORK.format(device="'sim'" if gpu.is_simulated else 0))
    assert output == '0 b"parent\'s" b"parent\'s"\n'


def test_the_process_exits_beside_daemon_threads(gpu: gw.Gpu) -> None:
    output = run_script(f"""
        import threading, time
        buffer = gw.copy(gw.Gpu({"'sim'" if gpu.is_simulated else 0}).alloc("8M"), bytes(8 << 20))
        def keep_copying():
            while True:
                buffer.read(0, 8 << 20)
        threading.Thread(target=buffer.lease(0, 4).wait_u32, args=(0, 1), daemon=True).start()
        threading.Thread(target=keep_copying, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """)
    assert output == "done\n"


@pytest.mark.parametrize(
    "call",
    [
        "buffer.copy_to_file(written, 0)",
        "buffer.copy_to_file(updated, 0)",
        "buffer.copy_from_file(updated, 0)",
        "buffer.write(0, Slow())",
        "buffer.read(Slow(), 1)",
        "buffer.wait_for(Slow())",
        "gw.copy(buffer, Slow())",
    ],
)
def test_the_process_exits_while_a_daemon_thread_s_call_runs_python_code(call: str) -> None:
    script = f"""
        import sys, tempfile, threading, time

        class Slow:
            def __index__(self):
                while True:
                    time.sleep(0.001)
            __array_interface__ = cuda_stream = property(__index__)

        # This keeps the exit going until the thread has asked for the GIL again.
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        sys.modules["lingering"] = Lingering()
        buffer = gw.Gpu("sim").alloc(8)
        written = tempfile.TemporaryFile("wb")
        updated = tempfile.TemporaryFile("w+b")
        updated.write(bytes(8))

        def keep_calling():
            while True:
                {call}

        for _ in range(4):
            threading.Thread(target=keep_calling, daemon=True).start()
        time.sleep(0.05)
        sys.exit(7)
    """
    assert run_script(script, status=7) == ""

"""CUDA graph captures. Each test has a process of its own, since a capture delays later frees."""

import pytest
from cuda_driver import Cuda
from kit import run_script

CAPTURE = """
    import contextlib, ctypes, gc, threading, time
    from cuda_driver import NON_BLOCKING, Cuda, DlpackArray, InterfaceArray
    from kit import eventually
    cuda = Cuda()

    @contextlib.contextmanager
    def capture(stream, mode):
        cuda.call("cuStreamBeginCapture_v2", stream, mode)
        yield
        graph = ctypes.c_uint64()
        cuda.call("cuStreamEndCapture", stream, ctypes.addressof(graph))

    def on_another_thread(call):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
"""


@pytest.mark.parametrize("mode", [0, 1], ids=["global", "thread-local"])
def test_no_adoption_copy_or_lease_disturbs_a_capture(cuda: Cuda, mode: int) -> None:
    script = f"""
    arrays = [InterfaceArray(cuda), DlpackArray(cuda)]
    def work():
        cuda.call("cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", 0))
        for array in arrays:
            gw.copy(array, b"1" * 24)
            print(gw.adopt(array).lease(0, 4).read(0, 1))
    with capture(cuda.get("cuStreamCreate", NON_BLOCKING), {mode}):
        on_another_thread(work)
    """
    assert run_script(CAPTURE + script) == "b'1'\n" * 2


def test_a_stream_that_is_capturing_raises(cuda: Cuda) -> None:
    script = """
    array = InterfaceArray(cuda)
    buffer = gw.adopt(array)
    with capture(array.stream, 0):
        for call in [lambda: buffer.read(0, 1), lambda: gw.adopt(array)]:
            try:
                call()
            except gw.Error as error:
                print("capture" in str(error))
        print(buffer.read(0, 1, wait=False))
    """
    assert run_script(CAPTURE + script) == "True\nTrue\nb'\\x00'\n"


def test_a_release_during_a_capture_is_put_off_until_it_has_ended(cuda: Cuda) -> None:
    script = """
    gpu = gw.Gpu(0)
    cycle = [gpu.alloc(8).__dlpack__()]
    cycle.append(cycle)
    with capture(cuda.get("cuStreamCreate", NON_BLOCKING), 0):
        del cycle
        gc.collect()
        time.sleep(0.2)
        print(gpu.stats()["pending_free"])
    eventually(lambda: gpu.stats()["allocated"] == 0)
    """
    assert run_script(CAPTURE + script) == "8\n"

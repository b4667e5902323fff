"""Loading the plug-in, its parameters, and its defaults between two hosts."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from node import MIB, Node, noise

from nixl import _bindings as nixl

PLUGIN = Path(os.environ["NIXL_PLUGIN_DIR"], "libplugin_GDRW.so")
LIBRARIES = next(Path(nixl.__file__).parent.parent.glob(".nixl_*.mesonpy.libs"))


def run_python(source: str, *prefix: str, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, check=False
    )


def test_it_lists_its_memory_and_takes_its_own_parameters_back(near: Node) -> None:
    assert near.agent.get_plugin_mem_types("GDRW") == ["DRAM_SEG", "VRAM_SEG"]
    assert near.agent.get_backend_mem_types("GDRW") == ["DRAM_SEG", "VRAM_SEG"]
    defaults = near.agent.get_plugin_params("GDRW")
    assert {"address", "transport", "plaintext"} <= set(defaults)
    assert Node("other", **defaults).agent.get_backend_params("GDRW") == defaults


def test_a_bad_parameter_is_refused_with_its_cause(capfd: Any) -> None:
    for parameters, words in [
        ({"plaintxt": "1"}, '"plaintxt" is not one of address, advertise'),
        ({"transport": "udp"}, "must be auto, verbs or tcp"),
        ({"address": "127.0.0.1:http"}, "is not a host name or IP address"),
        ({"advertise": "0.0.0.0"}, "no peer can connect to"),
        ({"sockets": "0"}, "0 is not from 1 to 64"),
    ]:
        with pytest.raises(nixl.nixlBackendError):
            Node("near", **parameters)
        assert words in capfd.readouterr().err


@pytest.mark.parametrize(("ours", "is_encrypted"), [("", "true"), (" On", "false")])
def test_plaintext_needs_both_ends(
    spawn: Callable[..., Any], monkeypatch: Any, capfd: Any, ours: str, is_encrypted: str
) -> None:
    near = Node("near", plaintext=ours, transport="TCP", advertise="localhost")
    monkeypatch.setenv("GDR_WINDOW_NIXL_PLAINTEXT", "1")
    monkeypatch.setenv("NIXL_LOG_LEVEL", "info")
    far = spawn()
    source, destination = near.holding("DRAM", noise(MIB)), far.holding("DRAM", bytes(MIB))
    far.call("add_remote_agent", near.metadata())
    far.run("READ", destination, source, "near")
    assert far.contents(destination) == noise(MIB)
    far.end()
    assert re.search(f"transport: Tcp, .* is_encrypted: {is_encrypted}", capfd.readouterr().err)


def test_the_defaults_work_between_two_hosts() -> None:
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs iproute2 and network namespaces")
    done = run_python("import two_hosts; two_hosts.main()", *isolated, GDR_WINDOW_NIXL_ADDRESS="")
    assert done.returncode == 0, done.stderr


def test_a_later_release_is_refused_in_words(tmp_path: Path) -> None:
    library = (LIBRARIES / "libnixl_common.so").read_bytes()
    altered = re.sub(rb"(NIXL version: \0+)1\.\d", rb"\g<1>1.9", library)
    # It keeps its soname, so NIXL uses it. Its own libraries are found from its folder.
    folder = tmp_path / LIBRARIES.name
    folder.mkdir()
    (folder / "libnixl_common.so").write_bytes(altered)
    for others in LIBRARIES.parent.glob("nixl_*.libs"):
        (tmp_path / others.name).symlink_to(others)
    done = run_python(
        f"""
        import ctypes
        ctypes.CDLL("{folder}/libnixl_common.so")
        from node import Node
        Node("near")
        """
    )
    assert done.returncode == 1, done.stderr
    assert re.search("nixlNotFoundError|No plugins available", done.stderr)
    assert re.search(r'this is NIXL "1\.9\.\d+", and GDRW knows .*; install nixl==', done.stderr)


def test_it_may_lie_beside_nixls_own_plug_ins() -> None:
    link = LIBRARIES / "plugins" / PLUGIN.name
    link.symlink_to(PLUGIN)
    try:
        done = run_python(
            """
            import os
            del os.environ["NIXL_PLUGIN_DIR"]
            from node import Node
            node = Node("near", {"backends": ["POSIX", "GDRW"]})
            assert list(node.agent.backends) == ["POSIX", "GDRW"]
            """
        )
    finally:
        link.unlink()
    assert done.returncode == 0, done.stderr

"""Maturin's build back end, with one more library in the wheel: the NIXL plug-in."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

PROJECT = Path(__file__).resolve().parent.parent
MANIFEST = PROJECT.parent / "nixl" / "Cargo.toml"
# Maturin takes it from here, as pyproject.toml says.
PLUGIN = PROJECT / "gdr_window" / "nixl" / "libplugin_GDRW.so"

# Maturin warns of any back end but its own.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

build_sdist = maturin.build_sdist
get_requires_for_build_editable = maturin.get_requires_for_build_editable
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def build_plugin() -> None:
    """Build the plug-in, or leave it out if there is no C++ compiler."""
    PLUGIN.unlink(missing_ok=True)
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler) or not MANIFEST.exists():
        print(f"The NIXL plug-in is left out, since it needs {compiler} and {MANIFEST}.")
        return
    command = ["cargo", "build", "--release", "--manifest-path", str(MANIFEST)]
    messages = subprocess.check_output([*command, "--message-format=json-render-diagnostics"])
    artifacts = [json.loads(line).get("filenames", []) for line in messages.splitlines()]
    built = next(path for paths in artifacts for path in paths if path.endswith("_nixl.so"))
    PLUGIN.parent.mkdir(exist_ok=True)
    shutil.copy(built, PLUGIN)


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    build_plugin()
    return str(maturin.build_wheel(*arguments, **keywords))


def build_editable(*arguments: Any, **keywords: Any) -> str:
    build_plugin()
    return str(maturin.build_editable(*arguments, **keywords))

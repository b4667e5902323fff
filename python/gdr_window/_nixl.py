"""Where the NIXL plug-in is installed."""

from pathlib import Path


def nixl_plugin_dir() -> str:
    """Return the folder that has the NIXL back end `GDRW`, for `NIXL_PLUGIN_DIR`.

    It raises `FileNotFoundError` if this package was built without the back end.
    """
    folder = Path(__file__).resolve().parent / "nixl"
    if not (folder / "libplugin_GDRW.so").exists():
        raise FileNotFoundError(
            "gdr_window was built without its NIXL plug-in, which needs a C++ compiler; install "
            "g++, and run `pip install --force-reinstall ./python` in gdr-window's repository"
        )
    return str(folder)

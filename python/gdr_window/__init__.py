"""Reach GPU memory from Python in microseconds, and copy arrays and files at the link's speed.

    buffer = gdr_window.adopt(tensor)      # a PyTorch, CuPy or JAX array on a GPU
    buffer.write(offset, array)            # any host array, or bytes
    gdr_window.copy(tensor, array)         # one call, in either direction
    with buffer.lease(0, 64) as flag:      # an offset and a length, in bytes
        flag.publish_u32(0, 1)

`adopt`, `copy` and a buffer's copies first wait for the array's current stream, unless you pass
`wait=False`. A lease never waits for a kernel. `Gpu("sim")` works without a GPU.

An `Endpoint` reads and writes the arrays of other processes and machines by name.
"""

from ._native import (
    Buffer,
    Endpoint,
    Error,
    Gpu,
    Lease,
    Notification,
    Peer,
    Request,
    __version__,
    adopt,
    copy,
)
from ._nixl import nixl_plugin_dir

__all__ = [
    "Buffer",
    "Endpoint",
    "Error",
    "Gpu",
    "Lease",
    "Notification",
    "Peer",
    "Request",
    "__version__",
    "adopt",
    "copy",
    "nixl_plugin_dir",
]

import io
from collections.abc import Generator, Iterable, Mapping
from typing import IO, Any, Literal, Self, SupportsIndex, TypeAlias, TypeVar, final

__all__ = [
    "Buffer",
    "Doorbell",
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
]

# Arrays are told by any of four protocols, and not all libraries declare theirs.
_Array: TypeAlias = object
_Destination = TypeVar("_Destination")
_File: TypeAlias = int | IO[bytes] | io.IOBase
_Ranges: TypeAlias = Iterable[Iterable[SupportsIndex]]
_Message: TypeAlias = bytes | bytearray | memoryview
_Part: TypeAlias = tuple[str, _Array] | tuple[str, _Array, _Ranges | None]
_Parts: TypeAlias = Mapping[str, _Array] | Iterable[_Part]
_Route: TypeAlias = Literal["auto", "window", "engine"]
_Size: TypeAlias = SupportsIndex | str

__version__: str

class Error(RuntimeError):
    """The GPU failed or ran short, a request was cancelled or not served, or this is a fork."""

def adopt(array: _Array, *, wait: bool | None = None) -> Buffer:
    """Return the bytes of a contiguous GPU array, after waiting for its current stream."""

def copy(destination: _Destination, source: _Array, *, wait: bool | None = None) -> _Destination:
    """Copy an array of any strides, or a list or dictionary of them, to, from or within a GPU."""

@final
class Gpu:
    """An open GPU, by its CUDA number, or "sim" for a new simulated one."""

    def __new__(
        cls,
        device: SupportsIndex | str = 0,
        *,
        budget: _Size | None = None,
        threads: SupportsIndex | None = None,
    ) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def is_simulated(self) -> bool: ...
    def alloc(self, nbytes: _Size, *, wait: bool = True) -> Buffer:
        """Allocate a buffer with unspecified contents."""
    def stats(self) -> dict[str, int]:
        """Return what this process holds and has done on the GPU."""
    def load_kernel(self) -> None:
        """Load the kernel for batches of small ranges, which waits for every running kernel."""
    def trim(self) -> None:
        """Give back all BAR1 space that is not leased."""

@final
class Buffer:
    """A range of GPU memory. Offsets and lengths are in bytes."""

    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def device_ptr(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def write(
        self,
        offset: SupportsIndex,
        data: _Array,
        *,
        route: _Route = "auto",
        wait: bool | None = None,
    ) -> None:
        """Copy the bytes of a host array to the GPU."""
    def read(
        self,
        offset: SupportsIndex,
        nbytes: SupportsIndex,
        *,
        route: _Route = "auto",
        wait: bool | None = None,
    ) -> bytes:
        """Return bytes from the GPU."""
    def read_into(
        self,
        offset: SupportsIndex,
        out: _Array,
        *,
        route: _Route = "auto",
        wait: bool | None = None,
    ) -> None:
        """Fill a host array from the GPU."""
    def write_batch(
        self, data: _Array, ranges: _Ranges, *, route: _Route = "auto", wait: bool | None = None
    ) -> None:
        """Copy ranges to the GPU. Each row is a host offset, a buffer offset and a length."""
    def read_batch(
        self, out: _Array, ranges: _Ranges, *, route: _Route = "auto", wait: bool | None = None
    ) -> None:
        """Copy ranges from the GPU. Each row is a host offset, a buffer offset and a length."""
    def copy_from_file(
        self,
        file: _File,
        file_offset: SupportsIndex,
        *,
        offset: SupportsIndex = 0,
        nbytes: SupportsIndex | None = None,
        wait: bool | None = None,
    ) -> None:
        """Fill the buffer, or a range of it, from an open file."""
    def copy_to_file(
        self,
        file: _File,
        file_offset: SupportsIndex,
        *,
        offset: SupportsIndex = 0,
        nbytes: SupportsIndex | None = None,
        wait: bool | None = None,
    ) -> None:
        """Write the buffer, or a range of it, to an open file."""
    def lease(self, offset: SupportsIndex, nbytes: SupportsIndex) -> Lease:
        """Keep a range mapped, for the lowest latency."""
    def wait_for(self, stream: object) -> None:
        """Wait for the work that is queued on a CUDA stream."""
    def flush(self) -> None:
        """Make every finished write visible to running kernels."""
    def close(self) -> None:
        """Let go of the memory. Leases and exported arrays keep it."""
    def free_now(self) -> None:
        """Close the buffer, and free its memory without waiting for queued kernels."""
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Lease:
    """A range of a buffer that stays mapped. Offsets count from its start, in bytes."""

    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def load_u32(self, offset: SupportsIndex) -> int:
        """Return a 32-bit word."""
    def load_u64(self, offset: SupportsIndex) -> int:
        """Return a 64-bit word."""
    def store_u32(self, offset: SupportsIndex, value: SupportsIndex) -> None:
        """Store a 32-bit word."""
    def store_u64(self, offset: SupportsIndex, value: SupportsIndex) -> None:
        """Store a 64-bit word."""
    def publish_u32(self, offset: SupportsIndex, value: SupportsIndex) -> None:
        """Flush all finished writes, and then store a 32-bit flag."""
    def publish_u64(self, offset: SupportsIndex, value: SupportsIndex) -> None:
        """Flush all finished writes, and then store a 64-bit flag."""
    def wait_u32(
        self, offset: SupportsIndex, value: SupportsIndex, timeout: float | None = None
    ) -> None:
        """Wait until a 32-bit word equals a value, or raise TimeoutError."""
    def wait_u64(
        self, offset: SupportsIndex, value: SupportsIndex, timeout: float | None = None
    ) -> None:
        """Wait until a 64-bit word equals a value, or raise TimeoutError."""
    def wait_at_least_u32(
        self, offset: SupportsIndex, value: SupportsIndex, timeout: float | None = None
    ) -> int:
        """Wait until a 32-bit counter, which may wrap, has reached a value, and return it."""
    def wait_at_least_u64(
        self, offset: SupportsIndex, value: SupportsIndex, timeout: float | None = None
    ) -> int:
        """Wait until a 64-bit counter, which may wrap, has reached a value, and return it."""
    def write(self, offset: SupportsIndex, data: _Array) -> None:
        """Copy the bytes of a host array to the GPU."""
    def read(self, offset: SupportsIndex, nbytes: SupportsIndex) -> bytes:
        """Return bytes from the GPU."""
    def read_into(self, offset: SupportsIndex, out: _Array) -> None:
        """Fill a host array from the GPU."""
    def flush(self) -> None:
        """Make every finished write visible to running kernels."""
    def close(self) -> None:
        """End the lease."""
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Endpoint:
    """Exposes arrays to peers by name, and reads and writes theirs."""

    def __new__(
        cls,
        address: str | None = None,
        *,
        advertise: str | None = None,
        key: str | None = None,
        transport: Literal["auto", "verbs", "tcp"] = "auto",
        plaintext: bool = False,
        timeout: float | None = 30.0,
        wait_for_listener: bool = False,
        sockets: SupportsIndex | None = None,
        max_connections: SupportsIndex | None = None,
        mode: Literal["auto", "direct", "staged", "host"] = "auto",
        traffic_class: SupportsIndex | None = None,
        pcie_mapping: bool = False,
    ) -> Self: ...
    @property
    def address(self) -> str | None: ...
    @property
    def ticket(self) -> str: ...
    def connect(self, target: str) -> Peer:
        """Connect to the endpoint that has this ticket or this address."""
    def expose(
        self, name: str, array: _Array, *, writable: bool = False, wait: bool | None = None
    ) -> None:
        """Let every peer read a contiguous array, and with `writable` write to it too."""
    def withdraw(self, name: str) -> None:
        """Take a name back, and return once the network touches its array no more."""
    def next_notification(self, timeout: float | None = None) -> Notification | None:
        """Return the oldest notification, or None if there is none in time."""
    def counters(self) -> dict[str, int]:
        """Return what its connections have done so far."""
    def close(self) -> None:
        """End every connection, and withdraw every name."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Notification:
    """A message from a peer."""

    @property
    def message(self) -> bytes: ...
    @property
    def peer(self) -> Peer: ...

@final
class Peer:
    """Another endpoint that is connected to ours."""

    @property
    def address(self) -> str: ...
    @property
    def transport(self) -> Literal["verbs", "tcp"]: ...
    @property
    def encrypted(self) -> bool: ...
    @property
    def connected(self) -> bool: ...
    def read(
        self,
        name: str | _Parts,
        local: _Array | None = None,
        ranges: _Ranges | None = None,
        *,
        notify: _Message | None = None,
        wait: bool | None = None,
    ) -> Request:
        """Begin to copy from the peer's arrays to local ones."""
    def write(
        self,
        name: str | _Parts,
        local: _Array | None = None,
        ranges: _Ranges | None = None,
        *,
        notify: _Message | None = None,
        wait: bool | None = None,
    ) -> Request:
        """Begin to copy from local arrays to the peer's."""
    def notify(self, message: _Message, *, wait: bool = True) -> Request:
        """Begin to send a notification by itself."""
    def names(self) -> dict[str, int]:
        """Return the names that the peer has exposed, with their sizes in bytes."""
    def counters(self) -> dict[str, int]:
        """Return what this connection has done so far."""
    def close(self) -> None:
        """End the connection."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Request:
    """A read, a write or a notification that is under way."""

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it has ended, and raise its failure or TimeoutError."""
    def done(self) -> bool:
        """Say whether it has ended, with success or not."""
    def cancel(self) -> bool:
        """End it, and say whether that has made it fail."""
    def __await__(self) -> Generator[Any]: ...

@final
class Doorbell:
    """Tells an event loop which requests have ended. It is not part of the package's interface."""

    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def watch(self, request: Request, token: int) -> None: ...
    def take(self) -> list[int]: ...

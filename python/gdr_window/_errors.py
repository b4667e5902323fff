"""The exceptions that have two bases."""


class PeerTimeoutError(TimeoutError, ConnectionError):
    """A peer has been silent for too long, and its connection has ended."""

"""With no CUDA version, NIXL uses whichever of its wheels is installed."""

cuda = None

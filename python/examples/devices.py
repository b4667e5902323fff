"""Arrays for the examples: PyTorch's on a GPU if there is one, and otherwise NumPy's."""

import importlib
import importlib.util
from typing import Any

import numpy as np

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def to_device(array: np.ndarray[Any, Any]) -> Any:
    return torch.from_numpy(array).cuda() if torch and torch.cuda.is_available() else array


def to_numpy(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()

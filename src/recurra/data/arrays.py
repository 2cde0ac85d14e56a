"""Users' arrays of numbers, from NumPy files or from memory."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from recurra.errors import InputError


def read_array(path: Path, text: bool = False) -> np.ndarray:
    """A read-only map of a .npy file of numbers, or with `text` of strings too. A pickle is refused."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not a whole array of numbers ({error}). Save it with numpy.save."
        ) from error
    return array if text and array.dtype.kind in "US" else as_numbers(array, str(path))


def as_numbers(values: Any, origin: str) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError as error:
        raise InputError(f"{origin} has rows of different lengths. Give examples of one size.") from error
    if array.dtype.kind not in "buif" or array.size == 0:
        raise InputError(f"{origin} holds no numbers. Give at least one example, as an array of numbers.")
    return array

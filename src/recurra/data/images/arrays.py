"""Arrays in any of the usual layouts, and their labels, as image sets."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.data.arrays import as_numbers
from recurra.data.images.folders import natural
from recurra.data.images.sets import ImageSet, Shape, check_memory
from recurra.errors import InputError

MOST_COLOURS = 4


def from_array(values: Any, origin: str, size: tuple[int, int] | None, shape: Shape | None) -> ImageSet:
    """`size` is the recipe's, and `shape` the model's if there is one. With that, one image will do."""
    if isinstance(values, Tensor) and values.is_floating_point():
        values = values.float()  # NumPy has no bfloat16.
    array = as_numbers(values, origin)
    array = _laid_out(array, origin, size) if shape is None else _laid_out_as(array, origin, shape)
    is_bytes = array.dtype.kind == "b" or array.dtype == np.uint8
    is_bytes = is_bytes or (array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255)
    check_memory(len(array), array.shape[1:], 1 if is_bytes else 4, origin)
    with np.errstate(over="ignore"):
        images = torch.from_numpy(np.array(array, np.uint8 if is_bytes else np.float32, order="C"))
    if not is_bytes and not torch.stack(images.aminmax()).isfinite().all():
        row = int(images.isfinite().flatten(1).all(dim=1).byte().argmin())
        raise InputError(
            f"{origin} has missing or infinite pixel values, first in image {row}. Replace them with numbers."
        )
    return ImageSet(images, origin=origin)


def labelled(found: ImageSet, values: Any, origin: str) -> ImageSet:
    """Labels are whole numbers or names, in a row or a column, or one-hot rows."""
    labels = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.dtype.kind == "O":
        kinds = {type(label) for label in labels.flat}
        labels = np.array(labels.tolist()) if len(kinds) == 1 else labels
    is_whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all()
    if labels.ndim != 1 or not (is_whole or labels.dtype.kind in "biuUS"):
        raise InputError(f"{origin} does not hold labels. It needs one whole number or name an image.")
    if len(labels) != len(found):
        raise InputError(
            f"{found.origin} has {len(found):,} images but {origin} has {len(labels):,} labels. "
            "Use images and labels of the same set."
        )
    is_text = labels.dtype.kind in "US"
    classes, indices = np.unique(labels.astype(str if is_text else np.int64), return_inverse=True)
    found = replace(found, labels=torch.from_numpy(indices).long(), classes=classes.tolist())
    return found.among(sorted(classes.tolist(), key=natural)) if is_text else found


def _laid_out(array: np.ndarray, origin: str, size: tuple[int, int] | None) -> np.ndarray:
    if array.ndim == 2:
        length, side = array.shape[1], math.isqrt(array.shape[1])
        if size and length == math.prod(size):
            return array.reshape(-1, 1, *size)
        if size and side**2 != length:
            raise InputError(
                f"the rows of {origin} have {length:,} values, which data.size={list(size)} does not fit. "
                "Reshape the array to [count, height, width] or [count, height, width, channels]."
            )
        return array.reshape(-1, 1, side, side) if side**2 == length else array[:, None, None]
    if array.ndim == 3:
        return array[:, None]
    if array.ndim == 4:
        is_last = array.shape[3] <= MOST_COLOURS and array.shape[1] not in (1, 3, array.shape[3])
        return array.transpose(0, 3, 1, 2) if is_last else array
    raise InputError(
        f"{origin} has the shape {list(array.shape)}. Images need [count, height, width], with channels "
        "second or last if they have any, or [count, values]."
    )


def _laid_out_as(array: np.ndarray, origin: str, shape: Shape) -> np.ndarray:
    channels, height, width = shape
    for batch in (array, array[None]):
        each = batch.shape[1:]
        if each == shape or (channels == 1 and each in ((height, width), (height * width,))):
            return batch.reshape(-1, *shape)
        if each == (height, width, channels):
            return batch.transpose(0, 3, 1, 2)
    is_one = array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (1, 3))
    is_one = is_one or (array.ndim == 3 and len(array) == channels > 1)
    side = math.isqrt(array.shape[-1]) if array.ndim else 0
    if array.ndim == 2 and side**2 == array.shape[1] > max(4 * len(array), 64):
        is_one = False  # Far wider than high: rows of flattened squares.
    if array.ndim not in (2, 3, 4) or height == 1 or array.shape[1:] == (math.prod(shape),):
        raise InputError(
            f"{origin} has the shape {list(array.shape)}, but the model reads {height}×{width} images. "
            f"Give [count, {channels}, {height}, {width}]."
        )
    return _laid_out(array[None] if is_one else array, origin, None)

"""Arrays in any of the usual layouts, and their labels, as image sets."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.data.arrays import as_numbers
from recurra.data.images.folders import class_order
from recurra.data.images.sets import ImageSet, Wanted, check_memory
from recurra.errors import InputError

MOST_COLOURS = 4


def from_array(values: Any, origin: str, size: tuple[int, int] | None, wanted: Wanted | None) -> ImageSet:
    """`size` is the recipe's, which can tell how to fold flat rows. Values are not scaled."""
    if isinstance(values, Tensor) and values.is_floating_point():
        values = values.float()  # NumPy has no bfloat16.
    array = as_numbers(values, origin)
    array = _laid_out(array, origin, size) if wanted is None else _laid_out_as(array, origin, wanted)
    is_bytes = array.dtype in (np.uint8, np.bool_)
    check_memory(len(array), array.shape[1:], 1 if is_bytes else 4, origin)
    with np.errstate(over="ignore"):
        images = torch.from_numpy(np.array(array, np.uint8 if is_bytes else np.float32, order="C"))
    if not is_bytes and not torch.stack(images.aminmax()).isfinite().all():
        row = int(images.isfinite().flatten(1).all(dim=1).byte().argmin())
        raise InputError(
            f"{origin} has missing or infinite pixel values, first in image {row}. Replace them with numbers."
        )
    return ImageSet(images, origin=origin, integral=array.dtype.kind in "iu")


def labelled(found: ImageSet, values: Any, origin: str) -> ImageSet:
    """Labels are whole numbers or names, in a row or a column, or one-hot rows."""
    refusal = InputError(f"{origin} does not hold labels. It needs one whole number or name an image.")
    try:
        labels = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError as error:
        raise refusal from error
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.dtype.kind == "O":
        kinds = {type(label) for label in labels.flat}
        labels = np.array(labels.tolist()) if len(kinds) == 1 else labels
    is_whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all()
    if labels.ndim != 1 or not (is_whole or labels.dtype.kind in "biuUS"):
        raise refusal
    if len(labels) != len(found):
        raise InputError(
            f"{found.origin} has {len(found):,} images but {origin} has {len(labels):,} labels. "
            "Use images and labels of the same set."
        )
    is_text = labels.dtype.kind in "US"
    distinct, indices = np.unique(labels.astype(str if is_text else np.int64), return_inverse=True)
    classes = distinct.tolist()
    found = replace(found, labels=torch.from_numpy(indices).long(), classes=classes)
    return found.among(class_order(classes)) if is_text else found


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


def _laid_out_as(array: np.ndarray, origin: str, wanted: Wanted) -> np.ndarray:
    channels, height, width = wanted.shape
    for batch in (array, array[None]) if wanted.predicting else (array,):
        each = batch.shape[1:]
        if each == wanted.shape or (channels == 1 and each in ((height, width), (height * width,))):
            return batch.reshape(-1, *wanted.shape)
        if each == (height, width, channels):
            return batch.transpose(0, 3, 1, 2)
    if not wanted.predicting or array.ndim == 4:
        return _laid_out(array, origin, None)
    if array.ndim == 3:
        is_one = array.shape[2] in (1, 3) or len(array) == channels > 1
        return _laid_out(array[None] if is_one else array, origin, None)
    if array.ndim == 2 and height > 1 and len(array) == array.shape[1]:
        return array[None, None]
    # Any other table may be one picture, or rows of flattened ones.
    raise InputError(
        f"{origin} has the shape {list(array.shape)}, but the model reads {height}×{width} images. "
        f"Give [count, {channels}, height, width]."
    )

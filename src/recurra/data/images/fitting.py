"""One size and one number of channels, reached in the same way from files and from arrays."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from recurra.data.images.config import Sizing
from recurra.data.images.sets import ImageSet, Shape, check_memory
from recurra.errors import InputError

LUMA = (0.299, 0.587, 0.114)  # Pillow's weights, from ITU-R 601.
SMOOTH = Image.Resampling.BILINEAR  # It averages when it shrinks, and never leaves the range.


def fit(image: Image.Image, size: tuple[int, int], sizing: Sizing, black: float = 0) -> Image.Image:
    """`size` is a height and a width. "crop" and "pad" scale too, but keep the proportions."""
    if sizing.resizing is not None:
        return sizing.resizing(image, size)
    (height, width), method = size, sizing.method
    if image.size == (width, height):
        return image
    if method == "crop":
        return ImageOps.fit(image, (width, height), SMOOTH)
    if method == "resize":
        return image.resize((width, height), SMOOTH)
    ratio = min(width / image.width, height / image.height)
    inner = image.resize((max(1, round(image.width * ratio)), max(1, round(image.height * ratio))), SMOOTH)
    canvas = Image.new(
        image.mode, (width, height), black if image.mode == "F" else (int(black),) * len(image.mode)
    )
    canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return canvas


def fitted(found: ImageSet, sizing: Sizing, shape: Shape | None = None) -> ImageSet:
    """In a model's `shape`, or without one as the recipe says."""
    shape = shape or (sizing.planes or found.shape[0], *(sizing.size or found.shape[1:]))
    if found.shape == shape:
        return found
    images, channels, size = found.images, shape[0], shape[1:]
    check_memory(len(images), shape, images.element_size(), found.origin)
    if images.shape[1] != channels and {images.shape[1], channels} != {1, 3}:
        raise InputError(
            f"the images of {found.origin} have {images.shape[1]} channels, but the model reads {channels}. "
            "Give grey or RGB images, which are converted to each other."
        )
    if images.shape[1] > channels:
        images = _grey(images)
    if images.shape[2:] != size:
        if sizing.method == "refuse":
            raise other_size(f"each image of {found.origin}", images.shape[2:], size)
        black = (found.span or found.extremes())[0]
        planes = (images if black in range(256) else images.float()).flatten(0, 1).numpy()
        resized = np.empty((len(planes), *size), planes.dtype)
        for index, plane in enumerate(planes):
            resized[index] = fit(Image.fromarray(plane), size, sizing, black)
        if sizing.resizing is not None:  # A bicubic filter overshoots.
            resized = resized.clip(*(found.span or found.extremes())).astype(planes.dtype)
        images = torch.from_numpy(resized).unflatten(0, (len(images), -1))
    return replace(found, images=images.expand(-1, *shape).contiguous())


def other_size(name: str, size: tuple[int, ...], needed: tuple[int, ...]) -> InputError:
    return InputError(
        f"{name} measures {measures(size)}, but the model reads {measures(needed)} images (height × width). "
        "Give images of that size, or train with data.fit set to resize, crop or pad."
    )


def measures(size: tuple[int, ...]) -> str:
    return "×".join(map(str, size))


def _grey(images: Tensor) -> Tensor:
    if images.is_floating_point():
        # Held between the channels, which rounding could leave.
        grey = torch.einsum("nchw,c->nhw", images, torch.tensor(LUMA))
        return grey.clamp(*images.aminmax(dim=1))[:, None]
    pictures = (Image.fromarray(image).convert("L") for image in images.permute(0, 2, 3, 1).numpy())
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))[:, None]

"""One size and one number of channels, reached in the same way from files and from arrays."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from recurra.data.images.sets import Shape, check_memory
from recurra.errors import InputError

LUMA = (0.299, 0.587, 0.114)  # Pillow's weights, from ITU-R 601.
SMOOTH = Image.Resampling.BILINEAR  # It averages when it shrinks, and never leaves the range.


def fit(image: Image.Image, size: tuple[int, int], method: str, black: float = 0) -> Image.Image:
    """`size` is a height and a width. "crop" and "pad" scale too, but keep the proportions."""
    height, width = size
    if image.size == (width, height):
        return image
    if method == "crop":
        return ImageOps.fit(image, (width, height), SMOOTH)
    if method == "resize":
        return image.resize((width, height), SMOOTH)
    ratio = min(width / image.width, height / image.height)
    inner = image.resize((max(1, round(image.width * ratio)), max(1, round(image.height * ratio))), SMOOTH)
    canvas = Image.new(image.mode, (width, height), black if image.mode == "F" else int(black))
    canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return canvas


def fit_array(images: Tensor, shape: Shape, method: str, black: float, origin: str) -> Tensor:
    """[N, C, H, W] to [N, *shape]."""
    channels, height, width = shape
    check_memory(len(images), shape, images.element_size(), origin)
    if images.shape[1] != channels and {images.shape[1], channels} != {1, 3}:
        raise InputError(
            f"the images of {origin} have {images.shape[1]} channels, but {channels} are needed. "
            "Only grey and RGB are converted to each other."
        )
    if images.shape[1] > channels:
        images = _grey(images)
    if images.shape[2:] != (height, width):
        if method == "refuse":
            raise other_size(origin, images.shape[2:], (height, width))
        planes = images.flatten(0, 1).numpy()
        fitted = np.empty((len(planes), height, width), planes.dtype)
        for index, plane in enumerate(planes):
            fitted[index] = fit(Image.fromarray(plane), (height, width), method, black)
        images = torch.from_numpy(fitted).unflatten(0, (len(images), -1))
    return images.expand(-1, *shape).contiguous()


def other_size(name: str, size: tuple[int, ...], needed: tuple[int, ...]) -> InputError:
    return InputError(
        f"{name} measures {measures(size)}, but the model reads {measures(needed)} (height × width). "
        "Resize it, or train with data.fit set to resize, crop or pad."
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

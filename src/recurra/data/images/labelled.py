"""Small grey images with class labels: scikit-learn's digits, MNIST, and users' files of the same kind."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.data.arrays import as_numbers, read_array
from recurra.data.download import Download
from recurra.data.idx import find_idx, read_idx
from recurra.data.images.sets import ImageSet
from recurra.errors import InputError

MNIST = Download(
    "mnist",
    mirrors=(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    sha256={
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)


class LabelledImages(NamedTuple):
    images: Tensor  # [N, height, width], in the file's own units
    labels: Tensor  # [N], whole numbers

    def select(self, rows: Tensor) -> "LabelledImages":
        return LabelledImages(self.images[rows], self.labels[rows])


def bundled_digits() -> tuple[LabelledImages, LabelledImages]:
    """Training and test images. The test set is a fixed, stratified fifth."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    digits = LabelledImages(torch.from_numpy(pixels).byte().view(-1, 8, 8), torch.from_numpy(labels).long())
    train, test = train_test_split(np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    return digits.select(torch.from_numpy(train)), digits.select(torch.from_numpy(test))


def read_labelled(folder: Path, split: str) -> LabelledImages:
    """The "train" or "test" pair of IDX files in `folder`."""
    image_file, label_file = (find_idx(folder, split, content) for content in ("images", "labels"))
    images, labels = as_pixels(read_idx(image_file), str(image_file)), read_idx(label_file)
    if images.ndim != 3:
        raise InputError(
            f"{image_file} has the shape {list(images.shape)}. Images need [count, height, width]."
        )
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise InputError(f"{label_file} does not hold labels. It needs one whole number an image.")
    if len(images) != len(labels):
        raise InputError(
            f"{image_file} has {len(images):,} images but {label_file} has {len(labels):,} labels. "
            "Use two files of the same set."
        )
    return LabelledImages(images, torch.from_numpy(labels).long())


def read_pixels(path: Path) -> Tensor:
    """Unlabelled images from a NumPy or an IDX file."""
    return as_pixels(read_array(path) if path.suffix.lower() == ".npy" else read_idx(path), str(path))


def as_pixels(values: Any, origin: str) -> Tensor:
    """Finite numbers as a tensor. Bytes stay bytes, a quarter of the memory of floats."""
    array = as_numbers(values, origin)
    pixels = torch.from_numpy(np.array(array, np.uint8 if array.dtype == np.uint8 else np.float32, order="C"))
    if pixels.is_floating_point() and not pixels.isfinite().all():
        raise InputError(f"{origin} has missing or infinite pixel values. Replace them with numbers.")
    return pixels


def digit_readers() -> dict[str, Any]:
    def reader(digits: LabelledImages) -> Any:
        found = ImageSet(digits.images[:, None], digits.labels, list(range(10)), None, (0.0, 16.0), "digits")
        return lambda shape: found

    return dict(zip(("train", "test"), map(reader, bundled_digits()), strict=True))

"""The public sets that need no path: MNIST, and scikit-learn's digits."""

from pathlib import Path

import numpy as np
import torch

from recurra.data.download import Download
from recurra.data.images.config import Sizing
from recurra.data.images.sets import ImageSet
from recurra.data.images.sources import Reader, readers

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


def public_readers(path: Path | None, name: str, sizing: Sizing) -> dict[str, Reader]:
    """Those of `path`, or without one those of the set called `name`."""
    if path is None and name == "digits":
        train, test = bundled_digits()
        return {"train": lambda wanted: train, "test": lambda wanted: test}
    return readers(path or MNIST.fetch(), sizing)


def bundled_digits() -> tuple[ImageSet, ImageSet]:
    """Training and test images. The test set is a fixed, stratified fifth."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    images, classes = torch.from_numpy(pixels).byte().view(-1, 1, 8, 8), torch.from_numpy(labels).long()
    digits = ImageSet(images, classes, list(range(10)), span=(0.0, 16.0), origin="the digits")
    train, test = train_test_split(np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    return digits.select(torch.from_numpy(train)), digits.select(torch.from_numpy(test))

import hashlib

import numpy as np
import pytest
import torch

from recurra import InputError
from recurra.data import images
from recurra.data.augment import Jitter
from tests.samples import bars, write_idx_folder


def test_the_digits_split_is_fixed():
    train, test = images.bundled_digits()
    assert (train.images.shape, test.images.shape) == ((1437, 8, 8), (360, 8, 8))
    assert test.labels[:10].tolist() == [7, 6, 3, 7, 7, 3, 2, 8, 9, 3]


def test_real_mnist_has_the_published_sums_and_sizes(real_data):
    folder = real_data("mnist")
    for name, expected in images.MNIST.sha256.items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == expected
    test = images.read_labelled(folder, "test")
    assert test.images.shape == (10_000, 28, 28)
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]


PIXELS, LABELS = bars(6)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((PIXELS, LABELS[:5]), "6 images but .* 5 labels"),
        ((LABELS, LABELS), "Images need"),
        ((PIXELS, PIXELS), "does not hold labels"),
        ((PIXELS[:0], LABELS[:0]), "holds no numbers"),
        ((PIXELS * np.float32("nan"), LABELS), "missing or infinite"),
    ],
)
def test_files_that_do_not_fit_together(tmp_path, pair, message):
    with pytest.raises(InputError, match=message):
        images.read_labelled(write_idx_folder(tmp_path, train=pair), "train")


@pytest.mark.parametrize(
    "saved", [PIXELS, np.asfortranarray(PIXELS), PIXELS.astype(">f8"), PIXELS.astype(int)]
)
def test_numpy_files_of_any_layout(tmp_path, saved):
    np.save(tmp_path / "x.npy", saved)
    assert images.read_pixels(tmp_path / "x.npy").tolist() == PIXELS.tolist()


def test_pickled_and_truncated_numpy_files_are_refused(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.array([{}]))
    pickled = path.read_bytes()
    np.save(path, PIXELS)
    for content in (pickled, b"", path.read_bytes()[:50], path.read_bytes()[:-1]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a whole array"):
            images.read_pixels(path)


def centres(pictures):
    rows, columns = torch.meshgrid(*(torch.arange(size) for size in pictures.shape[1:]), indexing="ij")
    return torch.stack([(pictures * axis).sum((1, 2)) / pictures.sum((1, 2)) for axis in (rows, columns)], 1)


def test_jitter_is_measured_in_pixels_on_oblong_images():
    torch.manual_seed(0)
    dots = torch.zeros(500, 15, 31)
    dots[:, 7, 19] = 1
    moves = (centres(Jitter(shift=2)(dots)) - torch.tensor([7, 19])).abs().amax(0)
    assert moves.tolist() == pytest.approx([2, 2], abs=0.05)
    turned = centres(Jitter(rotate=180)(dots)) - torch.tensor([7, 15])
    assert turned.norm(dim=1).tolist() == pytest.approx([4] * 500, abs=0.2)
    assert turned[:, 1].min() < -3.9

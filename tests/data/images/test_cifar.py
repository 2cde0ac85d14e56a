import numpy as np
import pytest
import torch

from recurra import InputError
from recurra.data.images.config import Conversion
from recurra.data.images.sources import readers

NAMES = ["plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "lorry"]


def write_batch(path, *labels):
    """Returns the images [N, H, W, C]."""
    path.parent.mkdir(exist_ok=True)
    images = np.random.RandomState(labels[-1]).randint(256, size=(len(labels[0]), 32, 32, 3), dtype=np.uint8)
    planes = [b"".join(image[:, :, colour].tobytes() for colour in range(3)) for image in images]
    path.write_bytes(b"".join(bytes(each) + pixels for *each, pixels in zip(*labels, planes, strict=True)))
    return torch.from_numpy(images)


def read(path):
    return {split: reader(None) for split, reader in readers(path, Conversion()).items()}


def labels(found):
    return [found.classes[label] for label in found.labels]


def test_cifar_10_is_read_in_order_with_its_names(tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    images = [write_batch(folder / f"data_batch_{n}.bin", [n, 9]) for n in (1, 2)]
    write_batch(folder / "test_batch.bin", [0])
    (folder / "batches.meta.txt").write_bytes(("\r\n".join(NAMES) + "\r\n\r\n").encode("utf-8-sig"))
    (tmp_path / "cifar-10-batches-py").mkdir()
    for path in (folder, tmp_path):
        found = read(path)
        assert found["train"].images.permute(0, 2, 3, 1).equal(torch.cat(images))
        assert labels(found["train"]) == ["car", "lorry", "bird", "lorry"]
        assert labels(found["test"]) == ["plane"]
    assert labels(read(folder / "test_batch.bin")["train"]) == ["plane"]


def test_cifar_100_gives_its_fine_labels(tmp_path):
    images = write_batch(tmp_path / "train.bin", [3, 19], [99, 42])
    found = read(tmp_path)["train"]
    assert found.images.permute(0, 2, 3, 1).equal(images)
    assert labels(found) == [99, 42]


@pytest.mark.parametrize("content", [b"", bytes(3072), bytes([10]) * 3073])
def test_a_damaged_batch_is_named(tmp_path, content):
    (tmp_path / "data_batch_1.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"data_batch_1\.bin is not a whole binary batch"):
        read(tmp_path)


@pytest.mark.parametrize("names", [["data_batch_1"], ["train", "test", "meta"], ["cifar-10-python.tar.gz"]])
def test_pickles_are_refused_with_the_remedy(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"pickle.*cifar-10-binary"):
        read(tmp_path)

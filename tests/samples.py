"""Small image files."""

import gzip
import struct

import numpy as np
from PIL import Image

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def bars(count, seed=0):
    """Noisy 3×4 images. The labels 2, 5 and 7 say which row is bright."""
    rows = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 60, (count, 3, 4), dtype=np.uint8)
    images[np.arange(count), rows] += 190
    return images, np.array([2, 5, 7], dtype=np.uint8)[rows]


def write_idx_folder(folder, train=None, test=None, gzipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for split, (images, labels) in {"train": train or bars(60), "t10k": test or bars(21, seed=1)}.items():
        for name, array in {
            f"{split}-images-idx3-ubyte": images,
            f"{split}-labels-idx1-ubyte": labels,
        }.items():
            content = idx_bytes(array)
            (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(content) if gzipped else content)
    return folder


def write_image_folder(folder, images, labels=None):
    for row, image in enumerate(images):
        place = folder if labels is None else folder / str(labels[row])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{row}.png")
    return folder

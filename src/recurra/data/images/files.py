"""Encoded images that stay on disk: in folders, listed in a table, or in ingested shards."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recurra.config import user_path
from recurra.data.files import read_bytes
from recurra.data.images import folders, shards
from recurra.data.images.decoding import MAX_FILE_BYTES
from recurra.data.images.manifests import listings_of
from recurra.data.images.sets import relabelled
from recurra.errors import InputError


@dataclass(frozen=True, eq=False)
class ImageFiles:
    root: Path
    names: Sequence[str]  # Paths from `root`, or for shards from the source that was ingested.
    labels: Tensor | None = None  # [N], indices into `classes`
    classes: Sequence[int] | Sequence[str] = ()
    statistics: shards.Statistics | None = None  # Of the training split, if it was ingested.
    archives: Sequence[Path] = ()
    places: np.ndarray | None = None  # [N, 4]: archive, offset, length and CRC-32

    def __len__(self) -> int:
        return len(self.names)

    @property
    def origin(self) -> str:
        return str(self.root)

    def describe(self, row: int) -> str:
        """Where the image is, for messages."""
        if self.places is None:
            return str(self.root / self.names[row])
        return f"{self.names[row]} in {self.archives[self.places[row, 0]]}"

    def read(self, row: int) -> bytes:
        if self.places is None:
            return read_bytes(self.root / self.names[row], MAX_FILE_BYTES)
        archive, offset, length, crc = self.places[row].tolist()
        return shards.read_member(self.archives[archive], offset, length, crc, self.describe(row))

    def select(self, rows: Tensor | slice) -> "ImageFiles":
        """`rows` is a mask, indices or a slice."""
        kept = torch.arange(len(self))[rows]
        return replace(
            self,
            names=[self.names[row] for row in kept.tolist()],
            labels=None if self.labels is None else self.labels[kept],
            places=None if self.places is None else self.places[kept.numpy()],
        )

    def unlabelled(self) -> "ImageFiles":
        return replace(self, labels=None, classes=())

    def among(self, classes: Sequence[int] | Sequence[str]) -> "ImageFiles":
        """With labels that index `classes`."""
        return replace(
            self, labels=relabelled(self.labels, self.classes, classes, self.origin), classes=classes
        )

    def fingerprint(self) -> str:
        """A sum of names, labels, and the images' checksums in shards or else their lengths."""
        total = hashlib.sha256(os.fsencode("\0".join([*self.names, *map(str, self.classes)])))
        if self.labels is not None:
            total.update(self.labels.numpy().tobytes())
        if self.places is None:
            total.update(np.fromiter(folders.lengths(self.root, self.names), np.int64).tobytes())
        else:
            total.update(self.places.tobytes())
        return total.hexdigest()


def open_image_files(path: str | os.PathLike[str]) -> dict[str, ImageFiles]:
    """By split: "train", "valid" and "test", where there are such. Each has its own `classes`."""
    path = user_path(path)
    if manifest := shards.finished_manifest(path):
        folder = shards.folder_of(path)
        return {name: _of_shards(folder, manifest, split) for name, split in manifest.splits.items()}
    return {split: of_listing(listing) for split, listing in listings_of(path).items()}


def of_listing(listing: folders.Listing) -> ImageFiles:
    if listing.classes is None:
        return ImageFiles(listing.root, listing.names)
    classes = folders.class_order(listing.classes)
    places = {str(name): place for place, name in enumerate(classes)}
    return ImageFiles(
        listing.root, listing.names, torch.tensor([places[n] for n in listing.classes]), classes
    )


def _of_shards(folder: Path, manifest: shards.Manifest, split: shards.Split) -> ImageFiles:
    archives = [folder / name for name in split.shards]
    names: list[str] = []
    labels: list[int] = []
    places = [np.empty((0, 4), np.int64)]
    for number, archive in enumerate(archives):
        index = shards.read_index(archive)
        names += index.names
        labels += index.labels
        places.append(np.insert(np.array(index.places, np.int64).reshape(-1, 3), 0, number, axis=1))
    fits = not labels or (len(labels) == len(names) and max(labels) < len(manifest.classes))
    if not fits or not 0 < len(names) == split.images:
        raise InputError(f"the shards of {folder} do not match its manifest. Copy the folder again.")
    found = ImageFiles(folder, names, None, (), manifest.statistics, archives, np.concatenate(places))
    return replace(found, labels=torch.tensor(labels), classes=manifest.classes) if labels else found

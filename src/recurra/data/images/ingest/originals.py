"""The images that go into shards: where each lies, and its class."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recurra.data.files import read_bytes
from recurra.data.images import shards
from recurra.data.images.decoding import MAX_FILE_BYTES
from recurra.data.images.folders import Listing, lengths
from recurra.errors import InputError


class Original(NamedTuple):
    root: Path  # A folder, or a tar. In a tar, the name is only ever shown.
    name: str
    offset: int | None
    length: int

    def __str__(self) -> str:
        return str(self.root / self.name) if self.offset is None else f"{self.name} in {self.root}"

    def read(self) -> bytes:
        if self.length > MAX_FILE_BYTES:
            raise InputError(f"{self} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit. Shrink it.")
        if self.offset is None:
            return read_bytes(self.root / self.name, MAX_FILE_BYTES)
        return shards.read_member(self.root, self.offset, self.length, None, str(self))


class Originals(NamedTuple):
    """Of one split."""

    listing: Listing
    lengths: np.ndarray
    offsets: np.ndarray | None = None

    @classmethod
    def of_files(cls, listing: Listing) -> "Originals":
        return cls(listing, np.fromiter(lengths(listing.root, listing.names), np.int64))

    def at(self, rows: Sequence[int] | np.ndarray) -> list[Original]:
        root, names, _ = self.listing
        offsets = [None] * len(rows) if self.offsets is None else self.offsets[rows].tolist()
        return [
            Original(root, names[row], offset, int(self.lengths[row]))
            for row, offset in zip(rows, offsets, strict=True)
        ]


def listing_sum(splits: dict[str, Originals]) -> str:
    """Of names, classes and lengths, so a copy of the source has the same."""
    total = hashlib.sha256()
    for split, (listing, sizes, _) in splits.items():
        for words in ([split], listing.names, listing.classes or ()):
            for word in words:
                total.update(os.fsencode(f"{word}\0"))
        total.update(sizes.astype("<i8").tobytes())
    return total.hexdigest()

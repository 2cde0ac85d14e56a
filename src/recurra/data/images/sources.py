"""Whatever a user gives as images, a path or data in memory, as sets by split."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recurra.config import user_path
from recurra.data.images import folders, stored
from recurra.data.images.arrays import from_array, labelled
from recurra.data.images.config import Conversion
from recurra.data.images.decoding import Source
from recurra.data.images.loading import load
from recurra.data.images.sets import BYTES, ImageSet, Shape
from recurra.errors import InputError

# Reads one split, given the model's shape if there is one yet. Files are decoded to it; arrays only laid out.
Reader = Callable[[Shape | None], ImageSet]


def readers(source: Any, conversion: Conversion) -> dict[str, Reader]:
    """By split. A source that has no splits is all "train"."""
    if isinstance(source, str | os.PathLike):
        return _of_path(user_path(source), conversion)
    if _is_pair(source):
        read = readers(source[0], conversion)["train"]
        return {"train": lambda shape: labelled(read(shape), source[1], "the input")}
    return {"train": partial(_in_memory, source, conversion)}


def read_all(source: Any, conversion: Conversion, shape: Shape) -> ImageSet:
    """For predicting: every picture of a folder, or else what `held_back` gives."""
    is_folder = isinstance(source, Path) and source.is_dir() and not stored.in_folder(source)
    if is_folder and (names := folders.image_files(source)):
        return _of_listing(folders.Listing(source, names, None), conversion, shape)
    return held_back(source, conversion, shape)


def held_back(source: Any, conversion: Conversion, shape: Shape) -> ImageSet:
    """For scoring: the test split if there is one, else the validation split, else everything."""
    found = readers(source, conversion)
    return next(found[split] for split in ("test", "valid", "train") if split in found)(shape)


def _of_path(path: Path, conversion: Conversion) -> dict[str, Reader]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name IDX files' folder, an image folder or a NumPy file.")
    if not path.is_dir():
        if folders.is_image(path) or path.suffix.lower() in folders.SUFFIXES:
            return {
                "train": partial(_of_listing, folders.Listing(path.parent, [path.name], None), conversion)
            }
        pairs = stored.in_file(path)
    elif not (pairs := stored.in_folder(path)):
        listings = folders.split_listings(path)
        # A picture or two beside arrays is a preview.
        is_few = sum(len(listing.names) for listing in listings.values()) < 3
        if not (is_few and (pairs := stored.numpy_files(path))):
            if not listings:
                raise InputError(
                    f"{path} has no images. Add image files, a NumPy file, or IDX files such as "
                    "train-images-idx3-ubyte, gzipped or not."
                )
            return {split: partial(_of_listing, listing, conversion) for split, listing in listings.items()}
    return {split: partial(_of_pair, pair, conversion) for split, pair in pairs.items()}


def _of_pair(pair: stored.Pair, conversion: Conversion, shape: Shape | None) -> ImageSet:
    found = from_array(pair.images.read(), pair.images.origin, conversion.size, shape)
    return found if pair.labels is None else labelled(found, pair.labels.read(), pair.labels.origin)


def _of_listing(listing: folders.Listing, conversion: Conversion, shape: Shape | None) -> ImageSet:
    paths = [listing.root / name for name in listing.names]
    origin = str(paths[0] if len(paths) == 1 else listing.root)
    images, kept = load([(path, str(path)) for path in paths], conversion, shape, origin)
    found = ImageSet(images, names=[listing.names[row] for row in kept], span=BYTES, origin=origin)
    return (
        found if listing.classes is None else labelled(found, [listing.classes[row] for row in kept], origin)
    )


def _in_memory(source: Any, conversion: Conversion, shape: Shape | None) -> ImageSet:
    members = source if isinstance(source, list | tuple) else [source]
    if members and all(isinstance(member, str | os.PathLike) for member in members):
        names = [str(user_path(member)) for member in members]
        found = _of_listing(folders.Listing(Path(), names, None), _strict(conversion), shape)
        return replace(found, origin="the input")
    if _are_ragged_bytes(members):
        members = [Image.fromarray(member) for member in members]
    if members and all(isinstance(member, Image.Image | bytes) for member in members):
        sources: list[tuple[Source, str]] = [(each, f"image {row}") for row, each in enumerate(members)]
        return ImageSet(load(sources, _strict(conversion), shape, "the input")[0], span=BYTES)
    if isinstance(source, Mapping):
        raise InputError("the input is a mapping. Give an array of images, or (images, labels).")
    return from_array(source, "the input", conversion.size, shape)


def _strict(conversion: Conversion) -> Conversion:
    """The results for a list must match it row for row."""
    return conversion.model_copy(update={"skip_corrupt": False})


def _are_ragged_bytes(members: Sequence[Any]) -> bool:
    are_pictures = all(
        isinstance(each, np.ndarray)
        and each.dtype == np.uint8
        and each.shape[2:] in ((), (3,), (4,))
        and each.ndim > 1
        for each in members
    )
    return are_pictures and len({each.shape for each in members}) > 1


def _is_pair(source: Any) -> bool:
    """(images, labels), as opposed to a tuple of two images."""
    if not isinstance(source, tuple) or len(source) != 2:
        return False
    first, second = source
    if isinstance(second, Image.Image | bytes | str | os.PathLike):
        return False
    return not hasattr(first, "shape") or first.shape != getattr(second, "shape", None)

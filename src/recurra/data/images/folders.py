"""The image files of a folder, with their classes and splits, in an order that no file system changes."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from recurra.data.images.decoding import CorruptImageError, read_header
from recurra.errors import InputError

log = logging.getLogger(__name__)

MAX_DEPTH = 32
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp gif tif tiff webp pbm pgm ppm pnm jp2 avif heic heif".split()
)
SPLITS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "val": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}
_LEFT_BY_TOOLS = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")


class Listing(NamedTuple):
    root: Path
    names: list[str]  # Paths from the root, with forward slashes.
    classes: list[str] | None  # Each file's class.


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a person put there, with 2.png before 10.png."""
    try:
        with os.scandir(folder) as found:
            kept = [each for each in found if each.name[0] != "." and each.name.lower() not in _LEFT_BY_TOOLS]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}. Check the path.") from error
    return sorted(kept, key=lambda each: natural(each.name))


def natural(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", _composed(name))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def image_files(root: Path) -> list[str]:
    """Every image at any depth, as paths from `root`."""
    return list(_walk(root, "", (root.resolve(),)))


def split_listings(root: Path) -> dict[str, Listing]:
    """By split. A folder without train/, valid/ or test/ is all "train"."""
    root, names = _unwrapped(root, image_files(root))
    groups = _by_folder(names)
    if not SPLITS.keys() & {folder.lower() for folder in groups}:
        return {"train": _listing(root, names)} if names else {}
    splits: dict[str, Listing] = {}
    for folder, members in groups.items():
        split = SPLITS.get(folder.lower())
        if split in splits:
            raise InputError(f"{root} has both {splits[split].root.name} and {folder}. Keep one of them.")
        if split is not None:
            splits[split] = _listing(*_unwrapped(root / folder, members))
    others = [folder for folder in groups if folder.lower() not in SPLITS]
    if any(others) and len(splits) == 1:  # Trains are a class of vehicles.
        log.warning("Reading %s as a class, like the folders beside it.", next(iter(splits.values())).root)
        return {"train": _listing(root, names)}
    for folder in others:
        log.warning("Left out %d images of %s, which are in no split.", len(groups[folder]), root / folder)
    return splits


def _listing(root: Path, names: list[str]) -> Listing:
    groups = _by_folder(names)
    if "" in groups:
        if len(groups) > 1:
            log.warning("%s lies in no class folder, so %s has no labels.", root / groups[""][0], root)
        return Listing(root, names, None)
    for entry in entries(root):
        if _is_folder(entry) and entry.name not in groups:
            log.warning("%s holds no images, so it is not a class.", entry.path)
    return Listing(root, names, [_composed(name.partition("/")[0]) for name in names])


def _unwrapped(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Unpacking an archive often puts one folder around the classes or splits."""
    while len(groups := _by_folder(names)) == 1:
        [(folder, members)] = groups.items()
        if folder.lower() in SPLITS or not all("/" in name for name in members):
            break
        root, names = root / folder, members
    return root, names


def _by_folder(names: list[str]) -> dict[str, list[str]]:
    """Files at the top come under ""."""
    groups: dict[str, list[str]] = {}
    for name in names:
        folder, rest = name.split("/", 1) if "/" in name else ("", name)
        groups.setdefault(folder, []).append(rest)
    return groups


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    if len(above) > MAX_DEPTH:
        raise InputError(f"{folder} lies more than {MAX_DEPTH} folders deep, the limit. Move its images up.")
    for entry in entries(folder):
        if not _is_folder(entry):
            if _is_image(entry):
                yield prefix + entry.name
            continue
        real = Path(entry.path).resolve()
        if not any(each.is_relative_to(real) for each in above):  # Else it is a link that leads back here.
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry.path).is_dir() if entry.is_symlink() else entry.is_dir()


def _is_image(entry: os.DirEntry[str]) -> bool:
    """A file named as an image must be one, so it is listed even if broken. Others go by their content."""
    if entry.name[entry.name.rfind(".") :].lower() in SUFFIXES:
        return entry.is_symlink() or entry.is_file()
    return is_image(Path(entry.path))


def is_image(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_header(path, str(path)))
    except CorruptImageError:
        return False


def _composed(name: str) -> str:
    """macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name)

"""The image files of a folder, with their classes and splits, in an order that no file system changes."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from recurra.data.images.decoding import CorruptImageError, read_header
from recurra.errors import InputError

log = logging.getLogger(__name__)

MAX_DEPTH = 32
NAMED_AS_IMAGE = re.compile(
    r"\.(jp(e?g|e|2)|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|avif|hei[cf])\Z", re.IGNORECASE
)
SPLITS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "val": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
    "t10k": "test",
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
    pieces = re.split(r"([0-9]{1,255})", _composed(name))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def class_order(labels: Iterable[str]) -> list[int] | list[str]:
    """The distinct labels, as numbers if they all are such."""
    names = set(labels)
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names):
        return sorted(map(int, names))
    return sorted(names, key=natural)


def lengths(root: Path, names: Iterable[str]) -> Iterator[int]:
    """Of the files, in bytes."""
    for name in names:
        try:
            status = (root / name).stat()
        except OSError as error:
            raise InputError(f"cannot read {root / name}: {error.strerror}. Check the path.") from error
        yield status.st_size


def image_files(root: Path) -> list[str]:
    """Every image at any depth, as paths from `root`."""
    return list(_walk(root, "", (root.resolve(),)))


def split_listings(root: Path) -> dict[str, Listing]:
    """By split. A folder without train/, valid/ or test/ is all "train"."""
    root, names = _unwrapped(root, image_files(root))
    groups = _by_folder(names)
    splits: dict[str, Listing] = {}
    named = _split_folders(groups)
    if not named:
        return {"train": _listing(root, names)} if names else {}
    for folder, members in groups.items():
        if folder not in named:
            log.warning("Left out %d images of %s, which are in no split.", len(members), root / folder)
        elif named[folder] in splits:
            twins = " and ".join(each for each in named if named[each] == named[folder])
            raise InputError(f"{root} has {twins} for one split. Keep one of them.")
        else:
            splits[named[folder]] = _listing(*_unwrapped(root / folder, members))
    return splits


def words(name: str) -> list[str]:
    """Of names such as x_train, Xtrain, trainImages or test1."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|^([XxYy])(?=train|test|val)", r"\1 ", name)
    return re.findall(r"t10k|[^\W\d_]+|\d+", spaced.lower())


def split_of(name: str) -> str | None:
    return next((SPLITS[word] for word in words(name) if word in SPLITS), None)


def _split_folders(groups: dict[str, list[str]]) -> dict[str, str]:
    """The folders that are splits. Among many classes, there may be trains and test tubes."""
    others = groups.keys() - {""}
    exact = {folder: SPLITS[folder.lower()] for folder in groups if folder.lower() in SPLITS}
    loose = {folder: split for folder in groups if (split := split_of(folder))}
    if len(set(loose.values())) == len(loose) > max(1, len(others - loose.keys())):
        return loose
    has_classes = any("/" in name for folder in exact for name in groups[folder])
    return exact if len(exact) > 1 or has_classes or others == exact.keys() else {}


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
    if NAMED_AS_IMAGE.search(entry.name):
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

"""The folder of shards, while it is written. A shard is finished once its index is there."""

import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from pydantic import BaseModel

from recurra.data.images import shards
from recurra.data.images.ingest.shrinking import Shrunk
from recurra.durable import replacing, write_atomically
from recurra.errors import InputError

LOCK = ".ingest.lock"
_NOBODYS = {LOCK, f".{shards.UNFINISHED}.partial", ".DS_Store", "lost+found"}


class Entry(NamedTuple):
    key: int
    name: str
    label: int | None
    shrunk: Shrunk


def earlier_manifest(folder: Path) -> shards.Manifest | None:
    """None for a new or empty folder. One with others' files is refused."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a new folder.")
    found = shards.stored_manifest(folder / shards.MANIFEST) or shards.stored_manifest(
        folder / shards.UNFINISHED
    )
    if found is None and any(path.name not in _NOBODYS for path in folder.iterdir()):
        raise InputError(
            f"{folder} holds files that `recurra ingest` did not write. Give --out a new folder."
        )
    return found


@contextmanager
def claimed(folder: Path, planned: shards.Manifest) -> Iterator[None]:
    """Holds `folder`, which is new or was begun with the same source and settings."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}. Give --out another folder.") from error
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another `recurra ingest` is writing {folder}. Wait for it to end.") from None
    try:
        earlier = earlier_manifest(folder)
        is_finished = (folder / shards.MANIFEST).exists()
        if earlier and (is_finished or any(folder.glob("*-[0-9]*.tar"))):
            _check_same(earlier, planned, folder)
        else:
            write_record(folder / shards.UNFINISHED, planned, indent=2)
        (folder / shards.INDEXES).mkdir(exist_ok=True)
        yield
    finally:
        lock.release()


def _check_same(earlier: shards.Manifest, planned: shards.Manifest, folder: Path) -> None:
    for key, value in planned.settings.items():
        if (old := earlier.settings.get(key)) != value:
            raise InputError(
                f"{folder} was begun with --{key.replace('_', '-')} {old}, not {value}. "
                "Use that, or give --out a new folder."
            )
    if earlier.source != planned.source:
        raise other_source(folder)


def other_source(folder: Path) -> InputError:
    return InputError(
        f"{folder} was made from other images or labels than the source has now. "
        "Give --out a new folder, or delete this one."
    )


def finished_index(shard: Path) -> shards.Index | None:
    try:
        return shards.read_index(shard)
    except InputError:
        return None


def write_record(path: Path, record: BaseModel, indent: int | None = None) -> None:
    write_atomically(path, f"{record.model_dump_json(indent=indent)}\n".encode())


def write_shard(path: Path, entries: Iterable[Entry]) -> None:
    names, labels, places, skipped, checksums = [], [], [], [], []
    moments = np.zeros((3, 3), object)  # Python's integers, which are exact at any size.
    shards.index_path(path).unlink(missing_ok=True)
    with replacing(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for key, name, label, shrunk in entries:
            checksums.append(shrunk.checksum)
            if shrunk.fault:
                skipped.append(name)
                continue
            names.append(name)
            moments += shrunk.moments
            places.append((tar.offset + tarfile.BLOCKSIZE, len(shrunk.jpeg), zlib.crc32(shrunk.jpeg)))
            _add(tar, f"{key:09d}.jpg", shrunk.jpeg)
            if label is not None:
                labels.append(label)
                _add(tar, f"{key:09d}.cls", str(label).encode())
    index = shards.Index(
        length=path.stat().st_size,
        names=names,
        labels=labels,
        places=places,
        skipped=skipped,
        originals=combined(checksums),
        moments=[tuple(channel) for channel in moments],
    )
    write_record(shards.index_path(path), index)


def combined(checksums: Iterable[int]) -> int:
    return zlib.crc32(np.fromiter(checksums, "<u4").tobytes())


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)  # With no owner and no time.
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))

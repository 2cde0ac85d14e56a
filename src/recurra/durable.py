"""Files that survive a crash."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, name: str | None = None) -> Iterator[BinaryIO]:
    """After a crash or a power cut, `path` holds all of its old content or all that was written."""
    partial = path.with_name(f".{name or path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """`replacing` for a file that the user names. Links and permissions stay, and no lock is needed."""
    if path.exists() and not path.is_file():  # A pipe or a device has no content to lose.
        with path.open("wb") as stream:
            yield stream
        return
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with replacing(Path(os.path.realpath(path)), secrets.token_hex(8)) as file:
        with suppress(OSError):  # A new file, or a file system without permissions.
            shutil.copymode(path, file.name)
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows cannot open a folder to do so."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

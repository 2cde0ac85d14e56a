"""Whole files of a bounded size, as bytes or as JSON. Each fault names the file."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from recurra.errors import InputError

MAX_BYTES = 2**28


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explains the system's refusal of `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error


@contextmanager
def open_unpacked(path: Path) -> Iterator[BinaryIO]:
    """The bytes of a file that may be compressed. Its content decides, not its name."""
    from xopen import xopen

    # xopen would go by a file's name, so it gets one without.
    with reading(path), path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        try:
            with xopen(file, "rb", threads=0) as stream:
                yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise InputError(
                f"{path} is truncated or damaged ({error}). Copy or download it again."
            ) from error


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    with reading(path):
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB. Split it.")
        return path.read_bytes()


def read_json(path: Path, limit: int = MAX_BYTES) -> Any:
    content = read_bytes(path, limit)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: broken JSON: {error.msg}. Correct it.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not JSON in UTF-8. Save it as that.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply. Check that it is the file you meant.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}. Correct it.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would silently keep the last."""
    if len(fields := dict(pairs)) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {reprlib.repr(key)} comes {count} times")
    return fields

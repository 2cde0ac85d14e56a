"""Whole files of a bounded size, as bytes or as JSON. Each fault names the file."""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recurra.errors import InputError

MAX_BYTES = 2**28


def files_under(folder: Path) -> Iterator[Path]:
    """Follows links to folders, and visits each folder once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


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

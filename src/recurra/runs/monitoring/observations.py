"""`observations.jsonl`: what was seen of a run besides its metrics, and a reader that follows such files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recurra.training import Record

Observation = dict[str, Any]


class Lines:
    """The JSON lines of a file that may be absent, or still growing. A pass starts where the last ended."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0

    def __iter__(self) -> Iterator[Record]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                try:
                    yield json.loads(line)
                except (ValueError, RecursionError):  # Torn by a power cut.
                    continue


def rewind(path: Path, step: int, records: int) -> None:
    """Drop what was seen after the checkpoint at `step`, when the run had made `records` records."""
    lines, kept = Lines(path), 0
    for observation in lines:
        if observation["step"] > step or observation["records"] > records:
            break
        kept = lines.offset
    with path.open("ab") as file:
        file.truncate(kept)

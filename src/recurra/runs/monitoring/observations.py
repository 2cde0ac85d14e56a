"""`observations.jsonl`: what was seen of a run besides its metrics."""

from pathlib import Path
from typing import Any

from recurra.training.journal import Lines

Observation = dict[str, Any]


def rewind(path: Path, step: int, records: int) -> None:
    """Drop what was seen after the checkpoint at `step`, when the run had made `records` records."""
    lines, kept = Lines(path), 0
    for observation in lines:
        if observation["step"] > step or observation["records"] > records:
            break
        kept = lines.offset
    with path.open("ab") as file:
        file.truncate(kept)

"""What `recurra sample` asks of a task, and what the task gives back."""

import os
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from recurra.config import user_path
from recurra.durable import saving
from recurra.errors import InputError

TEXT = ".txt"
# All but tab, line feed and the CR of a CRLF: a terminal would obey them.
CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


@dataclass(frozen=True)
class Request:
    length: int | None = None  # In the task's own unit: bytes, frames, images. None is its usual amount.
    temperature: float = 1.0  # Divides the logits. 0 takes the likeliest choice.
    prompt: str | None = None

    def length_within(self, most: int, *, default: int, unit: str) -> int:
        if self.length is not None and self.length > most:
            raise InputError(f"a sample holds at most {most:,} {unit}, not {self.length:,}. Ask for fewer.")
        return default if self.length is None else self.length

    def refuse_prompt(self, task: str) -> None:
        if self.prompt is not None:
            raise InputError(f"the task {task} takes no prompt. Leave it out.")


@dataclass(frozen=True)
class Generated:
    """The content of a file, and its suffix, such as ".wav". A ".txt" is shown on the terminal."""

    content: bytes
    suffix: str

    @property
    def text(self) -> str:
        if self.suffix != TEXT:
            raise InputError(f"this sample is a {self.suffix} file, not text. Write it with `save`.")
        return printable(self.content)

    def save(self, out: str | os.PathLike[str] | None = None, overwrite: bool = False) -> Path:
        """Without a path, to the first free one of sample.EXT, sample-2.EXT and so on."""
        names = (Path(f"sample{f'-{number}' * (number > 1)}{self.suffix}") for number in count(1))
        path = next(name for name in names if not name.exists()) if out is None else user_path(out)
        if self.suffix != TEXT and path.suffix and not path.suffix.lower().startswith(self.suffix):
            raise InputError(f"the sample is a {self.suffix} file. Name it {path.with_suffix(self.suffix)}.")
        try:
            if not overwrite and self._would_destroy(path):
                raise InputError(f"{path} exists. Choose another name, or allow it with --overwrite.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with saving(path) as file:
                file.write(self.content)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Choose another name.") from error
        return path

    def _would_destroy(self, path: Path) -> bool:
        size = path.stat().st_size if path.is_file() else 0
        return size > 0 and (size != len(self.content) or path.read_bytes() != self.content)


def printable(content: bytes) -> str:
    """Read as UTF-8, with � for other bytes and for control characters."""
    return CONTROLS.sub("\ufffd", content.decode(errors="replace"))

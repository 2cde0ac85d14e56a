"""Text files, as people save them, to text or to numbered lines."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from recurra.data.files import MAX_BYTES, read_bytes
from recurra.errors import InputError

ENCODINGS = "UTF-8, UTF-16 or Windows-1252"
_BINARY = re.compile("[\0-\x08\x0e-\x19]")


class Decoded(NamedTuple):
    text: str  # In NFC, without a byte-order mark.
    encoding: str


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def error(self, fault: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {fault}")


def decode(content: bytes, encoding: str | None = None) -> Decoded | None:
    """None for what is not text."""
    from charset_normalizer import from_bytes

    # The library's judgement of how natural a text looks misleads it on tables and lists. With next to no
    # text to judge, it takes the first encoding in which the whole file is valid.
    allowed = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    found = from_bytes(content, 1, 1, threshold=99, cp_isolation=allowed, preemptive_behaviour=False).best()
    if found is None or _BINARY.search(text := str(found), 0, 20_000):
        return None
    return Decoded(_composed(text), found.encoding)


def as_read(text: str) -> str:
    """What `read_string` gives for a file that holds `text`."""
    return _with_line_feeds(_composed(text))


def read_string(path: Path, limit: int = MAX_BYTES) -> str:
    """With a line feed for every kind of line end."""
    decoded = decode(read_bytes(path, limit))
    if decoded is None:
        raise InputError(f"{path} is not text in {ENCODINGS}. Save it as UTF-8.")
    return _with_line_feeds(decoded.text)


def read_lines(path: Path, limit: int = MAX_BYTES) -> list[Line]:
    """Blank lines are kept."""
    text = read_string(path, limit)
    rows = text.removesuffix("\n").split("\n") if text else []
    return [Line(path, number, row) for number, row in enumerate(rows, start=1)]


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")

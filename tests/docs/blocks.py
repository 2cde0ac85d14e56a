"""The fenced blocks of a Markdown page."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")])
FENCED = re.compile(r"^ *(`{3,}|~{3,}) *(\w*).*\n((?:.*\n)*?) *\1 *$", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int  # That of the opening fence.
    language: str
    text: str

    @property
    def is_shell(self):
        return self.language in ("sh", "bash") or (not self.language and self.text.startswith("recurra "))

    @property
    def commands(self):
        """A shell block's lines, with those that go on after a backslash or inside brackets joined."""
        joined = re.sub(r"\\\n", " ", self.text)
        joined = re.sub(r"(?ms)^\w+=\(.*?\)$", lambda array: array[0].replace("\n", " "), joined)
        return [line for line in map(str.strip, joined.splitlines()) if line and not line.startswith("#")]


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], dedent(found[3]))
        for found in FENCED.finditer(text)
    ]

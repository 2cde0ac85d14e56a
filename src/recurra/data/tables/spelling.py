"""How people write numbers, and how a cell looks. The patterns suit both `re` and Arrow."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recurra.data.tables.grid import flags, matches

MISSING = (
    r"n\.?/?a\.?|#n/a n/a|[+-]?nan|nat|<na>|null|\(null\)|none|nil|missing|unknown|no data|not available"
    r"|n[./]d\.?|k\.a\.|\\n|\?+|[-–—]+|[$€£] *-|- *€|\.+|…|:|\*+"
    r"|#(?:n/?a|n/d|nv|div/0!|value!|wert!|ref!|num!|name\?|null!)"
)
TRUTHS = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
UNIT = (
    r"(?:us|au|ca|nz|hk|[rcas])?\$|[€£¥₹₽₩₺₪฿%‰]"
    r"|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|[sn]ek|nok|dkk|pln|zł|kč|kr\.?"
)
GAP = "[ \u00a0\u202f\u2009]"
GROUP_SIGN = "[ \u00a0\u202f\u2009'’]"
MINUS = "[-−–]"
SIGN = "[-+−–]"


def _digits(point: str, group: str) -> str:
    """Groups are of three, or of two and then three as in India."""
    threes = rf"[1-9]\d{{0,2}}(?:(?:{GROUP_SIGN}\d{{3}})+|(?:[{group}]\d{{3}})+)"
    whole = rf"\d+|{threes}|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return rf"(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?"


def _number(point: str, group: str) -> str:
    """With a sign before or after, or in an accountant's brackets, and perhaps a unit on one side."""
    digits, unit = _digits(point, group), f"(?:{UNIT})"
    amount = rf"(?:{unit}{GAP}*{digits}|{digits}(?:{GAP}*{unit})?)"
    return rf"(?:{SIGN} ?)?{amount}|{amount}-|\({amount}\)|{unit}{GAP}*(?:{SIGN}{digits}|\({digits}\))"


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
PLAIN = {mark: rf"-?\d+(?:[{mark}]\d+)?(?:e[+-]?\d+)?" for mark in NUMBER}
MONTH = r"(?:jan|feb|m[aä]r|apr|ma[iy]|ju[nl]|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
DATE = (
    r"(?:[a-z]{2,9}\.?,? )?\d{1,4}(?:[-/.] ?\d{1,2}[-/.] ?\d{1,4}|:\d\d)"
    r"(?:[-+:./ t\d]|, ?\d+:)*[a-z./_ ]{0,30}"
    rf"|(?:[a-z]{{2,9}}\.?,? )?(?:\d{{1,4}}[a-z.]{{0,2}}[-/ ]?{MONTH}|{MONTH}[-/ ']*\d+(?:st|nd|rd|th)?)"
    r"(?:[-+:./ t\d]|, ?\d)*(?:[ap]m|gmt|utc|z)?"
    r"|\d{1,4}[-/]\d{1,4}|\d{4}[- ]?[qwmh]\d[-\d]*|q[1-4][-/ ]?\d+|\d{8}[t ][\d:]+z?|\d{4}年.*"
)


class Look(IntEnum):
    EMPTY = 0
    MISSING = 1
    TEXT = 2
    NUMBER = 3
    DATE = 4


_LOOKS = re.compile(
    f"(?P<EMPTY>)|(?P<MISSING>{MISSING})|(?P<NUMBER>{NUMBER['.']}|{NUMBER[',']})|(?P<DATE>{DATE})", re.I
)


@lru_cache(maxsize=4096)
def look(cell: str) -> Look:
    found = _LOOKS.fullmatch(cell) if len(cell) < 80 else None
    return Look[found.lastgroup] if found and found.lastgroup else Look.TEXT


@dataclass
class Spelling:
    """A column's cells, sorted by how they read. `reads[mark]` are numbers with that decimal mark."""

    cells: pa.Array
    missing: np.ndarray
    reads: dict[str, np.ndarray]
    plain: bool  # Nothing but digits, a leading minus and one kind of mark.

    @property
    def numeric(self) -> np.ndarray:
        return self.reads["."] | self.reads[","]

    def only(self, mark: str) -> np.ndarray:
        """The cells that prove `mark` to be the decimal mark."""
        return self.reads[mark] & ~self.reads[other_mark(mark)]

    def holding(self, mark: str) -> np.ndarray:
        return self.numeric & flags(pc.match_substring(self.cells, mark))

    def units(self) -> pa.Array:
        """Each number's currency or percent sign, or null."""
        found = pc.extract_regex(self.cells, f"(?i)(?P<unit>{UNIT})")
        return pc.if_else(self.numeric, pc.struct_field(found, "unit"), None)

    def values(self, mark: str) -> np.ndarray:
        """NaN for every cell that is no number with this decimal mark."""
        digits = pc.if_else(self.reads[mark], self.cells, None)
        negative = np.zeros(len(digits), bool)
        if not self.plain:
            negative = matches(digits, rf"[^\d]*(?:{MINUS}|\().*|.*-")
            around = rf"(?i){UNIT}|{GROUP_SIGN}|[()]"
            digits = pc.utf8_trim(pc.replace_substring_regex(digits, around, ""), "-+−–")
        digits = pc.replace_substring(digits, other_mark(mark), "")
        if mark == ",":
            digits = pc.replace_substring(digits, ",", ".")
        values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(negative, -values, values)


def spell(cells: pa.Array, markers: list[str]) -> Spelling:
    """`markers` are the user's own words for a missing value."""
    reads = {mark: matches(cells, pattern) for mark, pattern in NUMBER.items()}
    missing = flags(pc.or_(cells.is_null(), pc.is_in(cells, pa.array(markers, cells.type))))
    reads = {mark: rows & ~missing for mark, rows in reads.items()}
    numeric = reads["."] | reads[","]
    missing[~numeric] |= matches(cells.filter(~numeric), MISSING)
    plain = bool(matches(cells, "|".join(PLAIN.values()))[numeric].all())
    return Spelling(cells, missing, reads, plain)


def other_mark(mark: str) -> str:
    return "," if mark == "." else "."

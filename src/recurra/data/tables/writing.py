"""Writes frames so that text stays text when a spreadsheet opens them."""

import io
import re
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from recurra.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

FORMULA = re.compile(r"(?![-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)(\s*[-=+@]|[\t\r\n])")
DELIMITERS = {".tsv": "\t", ".tab": "\t"}
UNWRITTEN = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".json", ".jsonl", ".feather", ".npy", ".npz"}
UNWRITTEN |= {".zip", ".gz", ".bz2", ".xz", ".zst"}


def write_csv(frame: "DataFrame", file: Path | IO[str], delimiter: str = ",") -> None:
    """A file that is not plain ASCII starts with a byte-order mark, without which Excel garbles it."""
    safe = frame.rename(columns=_inert)
    for at, (_, cells) in enumerate(frame.items()):
        if cells.dtype.kind not in "biufMm":
            safe.isetitem(at, cells.astype(object).map(_inert, na_action="ignore"))
    text = safe.to_csv(index=False, sep=delimiter, lineterminator="\n")
    if isinstance(file, Path):
        file.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig")
    else:
        file.write(text)


def check_format(path: Path) -> None:
    if path.suffix.lower() in UNWRITTEN:
        raise InputError(
            f"cannot write {path.suffix} files. Choose a name that ends in .csv, which a spreadsheet opens, "
            ".tsv or .parquet."
        )


def write_table(frame: "DataFrame", path: Path) -> None:
    """As Parquet or TSV where the name says so, and otherwise as CSV."""
    check_format(path)
    if path.suffix.lower() in (".parquet", ".pq"):
        content = io.BytesIO()
        frame.to_parquet(content, index=False)
        path.write_bytes(content.getvalue())
    else:
        write_csv(frame, path, DELIMITERS.get(path.suffix.lower(), ","))


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does. A lone CR would start a new row."""
    if not isinstance(cell, str):
        return cell
    return re.sub("\r\n?", "\n", f"'{cell}" if FORMULA.match(cell) else cell)

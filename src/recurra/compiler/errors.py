"""What the compiler says when it cannot fuse a step."""

import os
import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_warned: set[str] = set()


class CompileError(RuntimeError):
    """A step that cannot be fused: the place, the operation and a remedy."""

    def __init__(self, what: str, remedy: str = 'Use backend="eager".', place: str = "") -> None:
        super().__init__(what, remedy, place)
        self.what, self.remedy, self.place = what, remedy, place

    def __str__(self) -> str:
        return f"{self.place}{': ' if self.place else ''}cannot fuse {self.what}. {self.remedy}"

    def at(self, place: str) -> "CompileError":
        return self if self.place else CompileError(self.what, self.remedy, place)


def users_line() -> str:
    """The innermost line on the stack that is neither torch's nor the compiler's."""
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def warn_once(error: CompileError) -> None:
    if str(error) not in _warned:
        _warned.add(str(error))
        warnings.warn(f"{error} Running the plain loop.", RuntimeWarning, stacklevel=_users_frame()[1])


def _users_frame() -> tuple[FrameType | None, int]:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def mixes_rows(operation: object) -> CompileError:
    return CompileError(
        f"{operation}, which mixes the rows of the batch",
        "Keep rows independent: return the value as an output and combine rows after the scan.",
    )

"""What differs between the shells of POSIX and of Windows: quotes, and the end of a pipe."""

import errno
import os
import re
import shlex
import stat
import sys


def quote(argument: str | os.PathLike[str]) -> str:
    """As the user must type it. Only double quotes suit both cmd.exe and PowerShell."""
    text = os.fspath(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w\\/:.-]+", text) else f'"{text}"'


def is_closed_pipe(error: OSError) -> bool:
    """Whether the reader of standard output, such as `head`, has left. Windows reports that as EINVAL."""
    if sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None:
        return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def discard_output() -> None:
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())

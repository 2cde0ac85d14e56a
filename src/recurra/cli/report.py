"""`recurra report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import recurra
from recurra.cli.commands import app


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The page to write.", show_default="RUN/report.html or comparison.html"),
    ] = None,
) -> None:
    """Write an HTML page on one run, or one that compares several."""
    print(recurra.report(*runs, out=out))

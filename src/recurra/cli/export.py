"""`recurra export` and `recurra trust`: a run leaves for another program, or arrives from someone else."""

from pathlib import Path
from typing import Annotated

from typer import Option

import recurra
from recurra.cli.commands import RunPath, app, print_table


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.", show_default=False)],
    stream: Annotated[
        bool, Option("--stream", help="Write one step, with its state passed in and out.")
    ] = False,
) -> None:
    """Write a trained model as ONNX, with free length and batch, checked in ONNX Runtime."""
    written = recurra.export(run, out=out, stream=stream)
    rows = {f"input {name}": form for name, form in written.inputs.items()}
    rows |= {f"output {name}": form for name, form in written.outputs.items()}
    checked = f"within {written.largest_difference:.1e} of torch at {'; '.join(map(str, written.checked))}"
    print_table(rows | {"checked": checked, "file": str(written.path)})


@app.command()
def trust(run: RunPath) -> None:
    """Allow the cell or task code that someone else's run names. Read that code first."""
    recurra.trust(run)
    print(f"{run} can now be opened.")

"""`recurra sample`: text, music or sound from a trained model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import recurra
from recurra.cli.commands import RunPath, app


@app.command()
def sample(
    run: RunPath,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new file.", show_default="print text, else sample.EXT")
    ] = None,
    length: Annotated[
        int | None, Option(metavar="N", help="Bytes of text, frames of music.", show_default="the task's")
    ] = None,
    temperature: Annotated[
        float, Option(metavar="T", help="Lower is tamer; 0 takes the likeliest choice.")
    ] = 1.0,
    seed: Annotated[
        int | None, Option(metavar="S", help="The same seed gives the same sample.", show_default="random")
    ] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="A start for the model to continue.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Generate from a trained model: text, a MIDI file or a WAV file, as its task makes."""
    from recurra.tasks.generation import TEXT

    made = recurra.load(run).sample(length=length, temperature=temperature, seed=seed, prompt=prompt)
    if out is None and made.suffix == TEXT:
        encoding = sys.stdout.encoding or "utf-8"
        print(made.text.encode(encoding, errors="replace").decode(encoding))
    else:
        print(made.save(out, overwrite))

"""`recurra ingest`: a large set of images becomes shards that stream into training."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import recurra
from recurra.cli.commands import Quiet, app, print_table


@app.command()
def ingest(
    source: Annotated[
        Path,
        Argument(metavar="SOURCE", help="Class folders, a CSV manifest, or the folder of ImageNet's tars."),
    ],
    out: Annotated[
        Path, Option(metavar="FOLDER", help="A new folder, or one to finish.", show_default=False)
    ],
    size: Annotated[int, Option(metavar="PIXELS", help="The short side. Nothing is enlarged.")] = 256,
    quality: Annotated[int, Option(metavar="N", help="Of the JPEGs, from 1 to 100.")] = 90,
    shard_images: Annotated[int, Option(metavar="N", help="The most images in a shard.")] = 3000,
    background: Annotated[str, Option(metavar="white|black", help="Behind transparent pixels.")] = "white",
    skip_corrupt: Annotated[
        bool, Option("--skip-corrupt", help="Name and leave out damaged images.")
    ] = False,
    workers: Annotated[int | None, Option(metavar="N", help="Processes.", show_default="all cores")] = None,
    quiet: Quiet = False,
) -> None:
    """Resize images into WebDataset shards, with a manifest and channel statistics."""
    manifest = recurra.ingest(
        source,
        out,
        size=size,
        quality=quality,
        shard_images=shard_images,
        background=background,  # type: ignore[arg-type]
        skip_corrupt=skip_corrupt,
        workers=workers,
        quiet=quiet,
    )
    rows = {
        name: f"{split.images:,} images in {len(split.shards):,} shard{'s' * (len(split.shards) > 1)}"
        + f", {len(split.skipped):,} skipped" * bool(split.skipped)
        for name, split in manifest.splits.items()
    }
    rows["classes"] = f"{len(manifest.classes):,}"
    for name, values in manifest.statistics or ():
        rows[name] = " ".join(f"{value:.4f}" for value in values)
    print_table(rows | {"folder": str(out)})

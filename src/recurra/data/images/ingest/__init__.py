"""`recurra ingest`: images to resized WebDataset shards. No part of it loads torch.

`originals` and `imagenet` list the source, `workers` run `shrinking` on each image, and `output` writes
the results in order, so the bytes do not depend on the number of workers.
"""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from recurra.config import user_path
from recurra.data.images import shards
from recurra.data.images.config import Background
from recurra.data.images.decoding import CorruptImageError
from recurra.data.images.folders import class_order
from recurra.data.images.ingest import imagenet, output
from recurra.data.images.ingest.originals import Original, Originals, listing_sum
from recurra.data.images.ingest.shrinking import Settings, Shrunk, checksums, shrink
from recurra.data.images.ingest.workers import CHUNK, Map, working
from recurra.data.images.manifests import listings_of
from recurra.errors import InputError

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    path: Path
    split: str
    originals: Originals
    rows: np.ndarray
    first_key: int


def ingest(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int = 256,
    quality: int = 90,
    shard_images: int = 3000,
    background: Background = "white",
    skip_corrupt: bool = False,
    workers: int | None = None,
    quiet: bool = False,
) -> shards.Manifest:
    """Write class folders, a CSV manifest or ImageNet's tars as shards, or finish doing so.

    Each image's short side is shrunk to `size`. `workers` defaults to all cores.
    """
    settings = _settings(size=size, quality=quality, shard_images=shard_images, background=background)
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}. Give 1 or more, or leave it out for all cores.")
    folder = user_path(out).absolute()
    output.earlier_manifest(folder)  # To refuse before a long listing.
    splits, words = _read_source(user_path(source).absolute())
    classes = _classes(splits)
    labels = {str(name): label for label, name in enumerate(classes)}
    manifest = shards.Manifest(
        source=listing_sum(splits),
        settings=settings.model_dump(),
        classes=[_storable(name) for name in classes if isinstance(name, str)] or classes,
        descriptions={name: words[name] for name in labels if name in words},
    )
    plan = [shard for split in splits for shard in _plan(folder, split, splits[split], shard_images)]
    with output.claimed(folder, manifest):
        with working(workers, sum(len(shard.rows) for shard in plan)) as spread:
            left = _unfinished(plan, spread, folder)
            results = spread(partial(shrink, settings=settings), _chunks(left))
            for count, shard in enumerate(left, len(plan) - len(left) + 1):
                output.write_shard(shard.path, _entries(shard, results, labels, skip_corrupt))
                if not quiet:
                    log.info("Wrote %s, %d of %d.", shard.path.name, count, len(plan))
        _complete(manifest, plan)
        output.write_record(folder / shards.MANIFEST, manifest, indent=2)
        (folder / shards.UNFINISHED).unlink(missing_ok=True)
    return manifest


def _settings(**given: object) -> Settings:
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{option} is {first['input']}. {first['msg']}.") from None


def _read_source(source: Path) -> tuple[dict[str, Originals], dict[str, str]]:
    if shards.finished_manifest(source):
        raise InputError(f"{source} holds shards already. Train on it, or ingest the original images.")
    if source.exists() and (tars := imagenet.find_tars(source)):
        splits, words = imagenet.read_imagenet(tars)
    else:
        splits, words = {name: Originals.of_files(each) for name, each in listings_of(source).items()}, {}
    return {name: splits[name] for name in ("train", "valid", "test") if name in splits}, words


def _classes(splits: dict[str, Originals]) -> list[int] | list[str]:
    """Those of all splits, so that a number means one class throughout."""
    found = {name: set(originals.listing.classes or ()) for name, originals in splits.items()}
    every = set().union(*found.values())
    if found.get("train") and (unseen := every - found["train"]):
        split = next(name for name in found if min(unseen) in found[name])
        raise InputError(
            f"the {split} split has the class {min(unseen)}, which the train split lacks. "
            "Spell the classes alike, or remove those images."
        )
    return class_order(every)


def _plan(folder: Path, split: str, originals: Originals, shard_images: int) -> Iterator[Shard]:
    """Training images are shuffled, so that any few shards are a fair sample."""
    count, first_key = len(originals.lengths), 0
    order = np.random.RandomState(0).permutation(count) if split == "train" else np.arange(count)
    for number, rows in enumerate(np.array_split(order, math.ceil(count / shard_images))):
        yield Shard(folder / f"{split}-{number:06d}.tar", split, originals, rows, first_key)
        first_key += len(rows)


def _chunks(plan: Sequence[Shard]) -> Iterator[list[Original]]:
    for shard in plan:
        for start in range(0, len(shard.rows), CHUNK):
            yield shard.originals.at(shard.rows[start : start + CHUNK])


def _unfinished(plan: Sequence[Shard], spread: Map, folder: Path) -> list[Shard]:
    """The originals of finished shards are read again: an image may change and keep its length."""
    done = {shard.path: index.originals for shard in plan if (index := output.finished_index(shard.path))}
    finished = [shard for shard in plan if shard.path in done]
    found = spread(checksums, _chunks(finished))
    for shard in finished:
        if output.combined(islice(found, len(shard.rows))) != done[shard.path]:
            raise output.other_source(folder)
    return [shard for shard in plan if shard.path not in done]


def _entries(
    shard: Shard, results: Iterator[Shrunk], labels: dict[str, int], skip_corrupt: bool
) -> Iterator[output.Entry]:
    _, names, classes = shard.originals.listing
    for key, row in enumerate(shard.rows.tolist(), shard.first_key):
        shrunk = next(results)
        if shrunk.fault and not skip_corrupt:
            raise CorruptImageError(f"{shrunk.fault} To go on without such files, add --skip-corrupt.")
        if shrunk.fault:
            log.warning("Skipped: %s", shrunk.fault)
        yield output.Entry(key, _storable(names[row]), labels[classes[row]] if classes else None, shrunk)


def _complete(manifest: shards.Manifest, plan: Sequence[Shard]) -> None:
    """Adds what the indexes tell, one at a time."""
    moments = np.zeros((3, 3), object)
    for shard in plan:
        index = shards.read_index(shard.path)
        split = manifest.splits.setdefault(shard.split, shards.Split(images=0, shards=[], skipped=[]))
        split.images += len(index.names)
        split.shards.append(shard.path.name)
        split.skipped += index.skipped
        if shard.split == "train":
            moments += np.array(index.moments, object)
    for name, split in manifest.splits.items():
        if not split.images:
            raise InputError(f"the {name} split has no image that can be read. Replace the damaged files.")
    if "train" in manifest.splits:
        count, sums, squares = moments.T
        deviation = (count * squares - sums**2) ** 0.5 / (255 * count)
        manifest.statistics = shards.Statistics(mean=tuple(sums / (255 * count)), deviation=tuple(deviation))


def _storable(name: str) -> str:
    """A file's name need not be valid UTF-8, but JSON must be."""
    return os.fsencode(name).decode(errors="backslashreplace")

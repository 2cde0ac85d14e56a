"""Whether `recurra ingest` keeps the cores busy in flat memory, and how fast its shards stream."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.measure import describe_machine, figure, print_head, print_row
from recurra.data.images.streaming import StreamedBatches, open_image_files

DISTINCT, CLASSES, CROP, BATCH = 20, 10, 224, 64


def make_source(folder, count):
    """JPEGs of ImageNet's usual 500×375 and about 100 kB. Most are links to the first few."""
    random = np.random.RandomState(0)
    paths = [folder / f"class{number % CLASSES}" / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT:
            coarse = Image.fromarray(random.randint(256, size=(75, 100, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
        else:
            path.hardlink_to(paths[number % DISTINCT])


def timed_ingest(source, out):
    """Wall seconds, processor seconds, and the peak of all its processes' resident bytes together."""
    before, start, peak = os.times(), time.perf_counter(), 0
    line = [sys.executable, "-m", "recurra", "ingest", source, "--out", out, "--quiet"]
    command = psutil.Popen(line, stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (command, *command.children())))
        time.sleep(0.05)
    wall, after = time.perf_counter() - start, os.times()
    if command.returncode:
        sys.exit("recurra ingest failed")
    return wall, sum(after[2:4]) - sum(before[2:4]), peak


def crop(picture, random):
    left, top = (int(random.integers(side - CROP + 1)) for side in picture.size)
    return np.asarray(picture.crop((left, top, left + CROP, top + CROP)))


class Plain(torch.utils.data.Dataset):
    """The same bytes and the same crop, for torch's loader."""

    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        picture = Image.open(io.BytesIO(self.files.read(row)))
        return crop(picture, np.random.default_rng(row)).copy(), self.files.labels[row]


def images_a_second(batches):
    start = time.perf_counter()
    return sum(len(images) for images, _ in batches) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=700, help="in the smaller set")
    count = parser.parse_args().images
    print(describe_machine())
    print_head("Ingest", "Images", "Wall, s", "Images/s", "Processor ÷ wall", "Peak memory, MiB")
    with tempfile.TemporaryDirectory() as scratch:
        for images in (count, 10 * count):
            make_source(source := Path(scratch, f"source{images}"), images)
            wall, processor, peak = timed_ingest(source, out := Path(scratch, f"shards{images}"))
            print_row(f"{images:,}", *map(figure, (wall, images / wall, processor / wall, peak / 2**20)))
        files = open_image_files(out)["train"]
        loader = torch.utils.data.DataLoader(Plain(files), BATCH, shuffle=True, num_workers=os.cpu_count())
        print_head(f"An epoch of random {CROP}×{CROP} crops", "Reader", "Images/s")
        print_row("recurra", figure(images_a_second(StreamedBatches(files, crop, BATCH, 0).epoch(0))))
        print_row("torch's DataLoader, a worker a core", figure(images_a_second(loader)))


if __name__ == "__main__":
    main()

"""The benchmark of `make gpu-check`: builds our kernels on all cores, then times the cases one by one."""

import multiprocessing
import sys

from benchmarks import ours, scan
from benchmarks.case import Case

DEFAULTS = [
    *("--device", "cuda", "--modes", "training", "--rounds", "3"),
    *("--cells", "gru", "lstm", "lmn", "ln_lstm", "lem", "slstm"),
    *("--shapes", "small", "long", "128,64,256,256", "wide"),
    *("--peers", "torch.nn", "eager", "cuda-graph", "jax"),
]


def fill_caches(*fields):
    ours.contender(Case(*fields))()


def main(arguments):
    options = scan.parse(arguments)
    jobs = [
        (name, shape, mode == "training", options.device, options.bfloat16)
        for mode in options.modes
        for name in options.cells
        for shape in options.shapes
    ]
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 16)) as pool:
        pool.starmap(fill_caches, jobs, chunksize=1)
    scan.main(arguments)


if __name__ == "__main__":
    main(DEFAULTS + sys.argv[1:])

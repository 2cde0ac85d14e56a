"""Processes that work on originals, and whose results come in order."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

from recurra.data.ahead import ahead
from recurra.data.images.ingest.originals import Original
from recurra.errors import RunError

CHUNK = 24  # Images that are sent to a worker at once.
Map = Callable[[Callable[[list[Original]], list[Any]], Iterable[list[Original]]], Iterator[Any]]


@contextmanager
def working(workers: int | None, images: int) -> Iterator[Map]:
    """Gives a function that maps work over chunks, and yields the result for each image."""
    # Unlike the standard library's, these processes neither fork threads nor run the caller's script again.
    from joblib.externals import loky

    count = min(workers or loky.cpu_count(), -(-images // CHUNK))
    if count == 1:
        yield lambda work, chunks: chain.from_iterable(map(work, chunks))
        return
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_follow, initargs=(os.getpid(),), env=one_thread)

    def spread(
        work: Callable[[list[Original]], list[Any]], chunks: Iterable[list[Original]]
    ) -> Iterator[Any]:
        for future in ahead((pool.submit(work, chunk) for chunk in chunks), 4 * count):
            yield from future.result()

    try:
        yield spread
    except BrokenExecutor as error:
        raise RunError(
            "a worker was ended, perhaps for lack of memory. Run the same command to go on, with fewer "
            "--workers if it happens again."
        ) from error
    finally:
        pool.shutdown()


def _follow(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # On Windows a launcher may stand between the two.
        threading.Thread(target=watch, daemon=True).start()

"""A damaged file is read or refused: it raises nothing but InputError, and claims no memory by a false size.

For a wider search, set RECURRA_FUZZ_ROUNDS.
"""

import os
import random
import re
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from recurra import InputError
from tests.damage import damage
from tests.data.readers import CASES

ROUNDS = int(os.environ.get("RECURRA_FUZZ_ROUNDS", 80))
SPARE_BYTES = 2**30


@contextmanager
def little_memory():
    """The system lends untouched memory freely, so only a limit shows a claim that is too large."""
    if sys.platform != "linux":
        yield
        return
    import resource

    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def ran_out_of_memory(error):
    if error is None:
        return False
    return isinstance(error, MemoryError) or "allocate" in str(error) or ran_out_of_memory(error.__context__)


def outcome_of(read):
    try:
        with little_memory():
            read()
    except InputError as error:
        assert not ran_out_of_memory(error)
        return "refused"
    return "read"


def damaged_files(name, files, rounds):
    """Yields each file while it is damaged. The files take turns, and each round has its own seed."""
    files = sorted(file for file in files if file.is_file() and file.stat().st_size)
    for number in rounds:
        file = files[number % len(files)]
        whole = file.read_bytes()
        file.write_bytes(damage(whole, random.Random(f"{name} {number}")))
        yield number, file
        file.write_bytes(whole)


@pytest.mark.parametrize("name", CASES)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    files, read = CASES[name](tmp_path)
    read()
    outcomes = Counter()
    for number, file in damaged_files(name, files, range(20 * ROUNDS)):
        try:
            outcomes[outcome_of(read)] += 1
        except Exception as error:
            error.add_note(f"Round {number} damaged {file}, which is left as it failed.")
            raise
        if outcomes.total() >= ROUNDS and len(outcomes) == 2:  # Little gets past a checksum.
            return
    pytest.fail(f"The damage is too mild or too harsh to test much: {outcomes}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_a_large_claim_shows_even_behind_a_refusal():
    def read():
        try:
            np.empty(2 * SPARE_BYTES, np.uint8)
        except MemoryError:
            raise InputError("damaged") from None

    with pytest.raises(AssertionError):
        outcome_of(read)

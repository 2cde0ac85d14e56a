import os
import platform
import subprocess
import sys

import pytest

# In a new process, since the settings outlast the block.
SCRIPT = """
import resource, runpy, sys

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(b"x") * 2**23 for _ in range(12)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["keeping_freed_memory"]():
    first, again = faults(), faults()
print(first, again, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_is_kept_inside_the_block_and_given_back_after_it():
    from recurra.training import allocator

    plain = {name: value for name, value in os.environ.items() if not allocator._tunes_malloc(name)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, allocator.__file__], env=plain)
    first, again, afterwards = map(int, output.split())
    assert again < first / 10 < afterwards

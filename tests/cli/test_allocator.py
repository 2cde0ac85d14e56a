import os
import platform
import subprocess
import sys

import pytest

from recurra.cli import allocator

# In a new process, since the settings cannot be undone.
SCRIPT = """
import contextlib, resource, sys
from recurra.cli import main

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(b"x") * 2**23 for _ in range(12)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

for arguments in (["recipes"], None):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        main(arguments)
    faults()
    print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_in_the_commands_own_process():
    plain = {name: value for name, value in os.environ.items() if not allocator._tunes_malloc(name)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, "recipes"], env=plain)
    as_library, as_command = map(int, output.split())
    assert as_command < as_library / 10

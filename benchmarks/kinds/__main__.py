import sys

from benchmarks.kinds.table import main
from benchmarks.measure import OURS

if __name__ == "__main__":
    sys.exit(any(OURS in timings.excuses for timings in main().values()))

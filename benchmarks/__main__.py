"""Print the benchmark tables. Name suites, or words from a row's name, to run only those."""

import importlib
import sys
import warnings

from benchmarks.timing import HEADER, compare

SUITES = ("traced", "constrained", "scalar", "fitting", "analysis")
SUITES += ("tensors", "pytrees", "networks", "processes", "cuda")

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    words = [word for word in sys.argv[1:] if word not in SUITES]
    for name in [word for word in sys.argv[1:] if word in SUITES] or SUITES:
        suite = importlib.import_module(f"benchmarks.{name}")
        print(f"\n### {suite.__doc__}\n\n{HEADER}")
        for race in suite.races():
            if all(word in race.name for word in words):
                print(compare(race), flush=True)

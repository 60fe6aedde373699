"""python -m benchmarks [name ...]"""

import importlib
import sys

NAMES = ("turns", "flat", "middleware", "concurrency", "footprint", "recall", "search", "prefix")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]).difference(NAMES):
        sys.exit(f"Unknown: {', '.join(unknown)}. The benchmarks are {', '.join(NAMES)}.")
    for name in sys.argv[1:] or NAMES:
        importlib.import_module(f"benchmarks.{name}").main()

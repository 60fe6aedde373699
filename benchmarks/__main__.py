"""python -m benchmarks [name ...] [options]"""

import argparse
import importlib

from benchmarks.harness import options
from benchmarks.turns import CELLS

NAMES = (
    "turns",
    "flat",
    "folding",
    "middleware",
    "watchers",
    "concurrency",
    "footprint",
    "recall",
    "notes",
    "facts",
    "search",
    "store",
    "groups",
    "prefix",
    "calls",
    "usage",
    "retention",
    "erase",
    "upgrade",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"{', '.join(NAMES)}; by default all")
    parser.add_argument("--db", choices=["sqlite", "postgres"], help="only this database")
    parser.add_argument("--cell", nargs="+", choices=CELLS, help="turns: only these cells")
    parser.add_argument(
        "--saver", nargs="+", choices=["floor", "stock", "delta", "ours"], help="turns: only these"
    )
    parser.add_argument("--turns", type=int, help="the number of turns that are timed")
    parser.add_argument(
        "--stored",
        nargs="+",
        type=int,
        help="flat, search, erase, upgrade, store, groups, watchers, usage: how many are stored",
    )
    parser.parse_args(namespace=options)
    if unknown := set(options.names).difference(NAMES):
        parser.error(f"Unknown: {', '.join(unknown)}. The benchmarks are {', '.join(NAMES)}.")
    for name in options.names or NAMES:
        importlib.import_module(f"benchmarks.{name}").main()

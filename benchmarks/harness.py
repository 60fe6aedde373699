"""What the benchmarks share: the data, fresh databases, fresh processes and tables."""

import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from integration_tests.servers import Postgres

options = Namespace(db=None, cell=None, saver=None, turns=None, stored=None)
"""The command line. Only the main process has it."""


def data(name):
    folder = os.environ.get("SESSION_MEMORY_DATA")
    if not folder:
        raise SystemExit(
            "Set SESSION_MEMORY_DATA to the folder of conversations: docs/performance.md"
        )
    return Path(folder, name)


@contextmanager
def databases():
    """For each kind of database, a function that gives the location of a new, empty one."""
    kinds = {}
    with ExitStack() as stack:
        if options.db != "postgres":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            kinds["SQLite"] = lambda: str(Path(tempfile.mkdtemp(dir=folder), "bench.db"))
        if options.db != "sqlite":
            kinds["PostgreSQL"] = stack.enter_context(Postgres()).create_database
        yield kinds


def is_postgres(location):
    return location.startswith("postgresql://")


def apart(function, *arguments):
    """The function's result, from a process of its own."""
    with processes() as pool:
        return pool.submit(function, *arguments).result()


def processes(count=1):
    """Workers that are forked from one that has made the imports, which take seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.turns"])
    # Full collections of the imported modules' objects would land on contestants at random.
    return ProcessPoolExecutor(count, context, initializer=gc.freeze)


def milliseconds(action):
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def median_ms(action, times):
    return statistics.median(milliseconds(action) for _ in range(times))


def table(title, header, rows):
    """Prints Markdown."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)

"""What the benchmarks share: the data, fresh databases, fresh processes, timing and tables."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg

from integration_tests.servers import Postgres

TURNS = 21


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
    with tempfile.TemporaryDirectory() as folder, Postgres() as server:
        yield {
            "SQLite": lambda: str(Path(tempfile.mkdtemp(dir=folder), "bench.db")),
            "PostgreSQL": server.create_database,
        }


def is_postgres(location):
    return location.startswith("postgresql://")


def disk_bytes(location):
    """A closed SQLite file, or all tables of a PostgreSQL database with their indexes."""
    if not is_postgres(location):
        return sum(file.stat().st_size for file in Path(location).parent.iterdir())
    with psycopg.connect(location) as connection:
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(connection.execute(query).fetchone()[0])


def apart(function, *arguments):
    """The function's result, from a process of its own."""
    with _process() as pool:
        return pool.submit(function, *arguments).result()


def side_by_side(setup, contestants):
    """The median time of each contestant's action, which `setup(*arguments)` yields.

    Each has a process of its own. They take turns, three actions at a time, so that a drift in
    the machine's speed touches all alike.
    """
    with ExitStack() as stack:
        pools = [stack.enter_context(_process()) for _ in contestants]
        for pool, arguments in zip(pools, contestants, strict=True):
            pool.submit(_enter, setup, arguments).result()
        times = [[] for _ in pools]
        for _ in range(TURNS // 3):
            for pool, own in zip(pools, times, strict=True):
                own += pool.submit(_time_three).result()
    return list(map(statistics.median, times))


def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _enter(setup, arguments):
    global _open, _action
    _open = setup(*arguments)
    _action = next(_open)


def _time_three():
    return [milliseconds(_action) for _ in range(3)]


def milliseconds(action):
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def median_ms(action, times=TURNS):
    return statistics.median(milliseconds(action) for _ in range(times))


def table(title, header, rows):
    """Prints Markdown."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)

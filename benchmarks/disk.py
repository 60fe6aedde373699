"""Disk use against the number of turns, and against the text that they hold."""

import itertools
from pathlib import Path

import psycopg

from benchmarks.harness import is_postgres, processes, table
from benchmarks.workload import SAVERS, past_turns, talker_of

TURNS = (10, 30, 100, 300, 1000)
MOST_TURNS = {"ours": 1000, "stock": 100, "delta": 300}
"""The official savers would take many minutes and gigabytes to go further."""


def disk_bytes(location):
    """A closed SQLite file, or all tables of a PostgreSQL database with their indexes."""
    if not is_postgres(location):
        return sum(file.stat().st_size for file in Path(location).parent.iterdir())
    with psycopg.connect(location) as connection:
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(connection.execute(query).fetchone()[0])


def megabytes(saver, location, most):
    sizes, done = {}, 0
    for turns in (turns for turns in TURNS if turns <= min(most, MOST_TURNS[saver])):
        with talker_of(saver, location) as talker:
            talker.numbers = itertools.count(done)
            for _ in range(done, turns):
                talker.turn()
            talker.catch_up()
        sizes[turns], done = disk_bytes(location) / 1e6, turns
    return sizes


def measure(kinds, savers, most):
    """Prints and returns the megabytes by kind of database, saver and number of turns."""
    with processes(2) as pool:
        jobs = {
            (kind, saver): pool.submit(megabytes, saver, new(), most)
            for saver in MOST_TURNS
            for kind, new in kinds.items()
            if saver in savers
        }
    sizes = {key: job.result() for key, job in jobs.items()}
    counts = [turns for turns in TURNS if turns <= most]
    texts = {n: sum(len(message.text.encode()) for message in past_turns(n)) / 1e6 for n in counts}
    rows = [["The text", *(f"{texts[n]:.2f}" for n in counts)]]
    for (kind, saver), found in sorted(sizes.items(), key=lambda item: item[0][0] != "SQLite"):
        cells = (
            f"{found[n]:.2f} ({found[n] / texts[n]:.1f}×)" if n in found else "" for n in counts
        )
        rows.append([f"{kind}, {SAVERS[saver]}", *cells])
    table("MB on disk, and as a multiple of the text, by turns", ["", *counts], rows)
    return sizes

"""The time and the memory that it takes to bring schema version 1 up to date."""

import resource
from contextlib import closing

from benchmarks.harness import apart, databases, milliseconds, options, table
from integration_tests.lists import connected
from integration_tests.released.v1 import application as app
from langchain_session_memory.storage.locations import open_database

MOVED = ("sm_nodes", "sm_checkpoints", "sm_writes")


def fill(location, messages):
    """The released fixture, with the rows that have to move repeated under new session keys."""
    is_postgres = location.startswith("postgresql")
    if not is_postgres:
        with open(location, "wb") as file:
            file.write(app.fixture("plain.sqlite"))
    with connected(location) as connection:
        run = connection.connection.driver_connection.execute
        if is_postgres:
            run(app.fixture("postgres.sql"))
        copies = messages // run("SELECT count(*) FROM sm_nodes").fetchone()[0]
        numbers = (
            f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {copies})"
        )
        for name in MOVED:
            rest = ", ".join(c[0] for c in run(f"SELECT * FROM {name} LIMIT 0").description[1:])
            run(f"INSERT INTO {name} {numbers} SELECT session + 1000 * n, {rest} FROM c, {name}")
        return [run(f"SELECT count(*) FROM {name}").fetchone()[0] for name in MOVED]


def upgrade(location):
    before = resource.getrusage(resource.RUSAGE_SELF)
    with closing(open_database(location)) as database:
        seconds = milliseconds(database.migrate) / 1000
    after = resource.getrusage(resource.RUSAGE_SELF)
    return seconds, after.ru_utime - before.ru_utime, (after.ru_maxrss - before.ru_maxrss) / 1024


def main():
    rows = []
    with databases() as kinds:
        for kind, new in kinds.items():
            for messages in options.stored or [1_000_000]:
                location = new()
                rows.append([kind, *fill(location, messages), *apart(upgrade, location)])
    header = ["", "Messages", "Checkpoints", "Writes", "Seconds", "CPU seconds", "MiB added"]
    table("Upgrading from schema version 1", header, rows)

"""The disk that the records of calls take, over a real coding conversation."""

import sqlite3
from contextlib import closing

import psycopg

from benchmarks.harness import data, databases, is_postgres, table
from benchmarks.prefix import SETTINGS, summary_of
from benchmarks.replaying import conversations, replay
from benchmarks.workload import reply
from langchain_session_memory import Compaction, SessionMemory

TABLES = {
    "sm_calls": "number, created_at, data",
    "sm_seals": "answer, digest",
    "sm_call_parts": "digest, data",
}
SESSIONS = 30
PAGES = "SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%' || ? || '%'"
RELATION = "SELECT pg_relation_size(%(name)s::text) + pg_indexes_size(%(name)s::text)"


def with_metadata(messages):
    """Each answer gets the id, the metadata and the usage that ChatOpenAI would give it."""
    for number, message in enumerate(messages):
        if message.type == "ai":
            real = reply(number, False, number)
            fields = ("id", "response_metadata", "usage_metadata")
            message = message.model_copy(update={name: getattr(real, name) for name in fields})
        yield message


def sizes(location):
    if is_postgres(location):
        with psycopg.connect(location) as database:
            return [database.execute(RELATION, {"name": name}).fetchone()[0] for name in TABLES]
    with closing(sqlite3.connect(location)) as database:
        return [database.execute(PAGES, [name]).fetchone()[0] for name in TABLES]


def multiply(location):
    """Store the rows again as those of other sessions.

    One conversation fills so few pages that the half-empty last ones would swell the figure.
    """
    postgres = is_postgres(location)
    with closing((psycopg if postgres else sqlite3).connect(location)) as database:
        for name, columns in TABLES.items():
            for copy in range(1, SESSIONS):
                select = f"SELECT session + {copy}, {columns} FROM {name}"
                first = f"session = (SELECT min(session) FROM {name})"
                database.execute(f"INSERT INTO {name} (session, {columns}) {select} WHERE {first}")
        database.commit()


def main():
    (messages,) = conversations(data("coding.jsonl"))
    rows = []
    with databases() as kinds:
        for kind, new in kinds.items():
            for name, settings in SETTINGS.items():
                compaction = Compaction(summary_of, **settings)
                with SessionMemory(location := new(), compaction=compaction) as memory:
                    memory.sessions()
                    empty = sizes(location)
                    replay(memory, "t", list(with_metadata(messages)), lambda _: None)
                    count = SESSIONS * len(memory.session("t").calls())
                multiply(location)
                grown = [(n - was) // count for n, was in zip(sizes(location), empty, strict=True)]
                rows.append([kind, name, count, *grown])
    header = ["Database", "Settings", "Calls", "Record", "Seal", "Prompts"]
    table("Bytes a call, in pages with their indexes", header, rows)

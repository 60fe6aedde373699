"""The disk that the records of calls take, over a real coding conversation."""

import sqlite3
from contextlib import closing

import psycopg

from benchmarks.harness import data, databases, is_postgres, table
from benchmarks.prefix import SETTINGS, summary_of
from benchmarks.replaying import conversations, replay
from benchmarks.workload import reply
from langchain_session_memory import Compaction, SessionMemory

TABLES = ("sm_calls", "sm_seals", "sm_call_parts")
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
                    count = len(memory.session("t").calls())
                grown = [(n - was) // count for n, was in zip(sizes(location), empty, strict=True)]
                rows.append([kind, name, count, *grown])
    header = ["Database", "Settings", "Calls", "Record", "Seal", "Prompts"]
    table("Bytes a call, in pages with their indexes", header, rows)

"""The store beside LangGraph's own, in one owner's 1,000 items among everyone's.

PostgresStore searches by meaning only if the server has pgvector. POSTGRES_BIN may name the folder
of the programs of one that does.
"""

import itertools
import statistics
import warnings
from contextlib import ExitStack
from functools import partial

import psycopg
from langchain_core.runnables import RunnableLambda
from langgraph.store.base import PutOp
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from benchmarks.harness import databases, is_postgres, milliseconds, options, table
from benchmarks.search import Instant
from benchmarks.workload import text
from langchain_session_memory import SessionMemory

OWN_ITEMS, ROUNDS, TIMES = 1000, 10, 10
OWN = ("memories", "user0")
OWNED = [("memories", "{user_id}")]


class Lists(Instant):
    def embed_query(self, text):
        return super().embed_query(text).tolist()


def index():
    # Only the owner's items have the field, since embedding everyone's takes many minutes.
    # PostgresStore searches exactly: an approximate index misses one owner's items among all.
    fields = {"fields": ["text"], "text_fields": ["text"]}
    return {"embed": Lists(), "dims": 384, **fields, "ann_index_config": {"kind": "flat"}}


def value(number, field="text"):
    said = " ".join(text("human", number).split()[:30])
    return {field: f"{number} {said}", "kind": f"kind{number % 10}", "number": number}


def fill(store, stored):
    """Owners write in turns, so that each one's rows are spread over the table."""
    owners = stored // OWN_ITEMS
    for start in range(0, OWN_ITEMS, 10):
        store.batch(
            PutOp(("memories", f"user{o}"), f"k{n}", value(n, "other" if o else "text"))
            for n in range(start, start + 10)
            for o in range(owners)
        )


def has_pgvector(url):
    with psycopg.connect(url) as connection:
        return connection.execute(
            "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
        ).rowcount


def operations(store):
    numbers = itertools.count()

    def picked():
        return next(numbers) * 37 % OWN_ITEMS

    return {
        "get": lambda: store.get(OWN, f"k{picked()}"),
        "put": lambda: store.put(OWN, f"plain{picked() % 10}", value(0, "other")),
        "newest 10": lambda: store.search(OWN),
        "filter, 1 in 10 match": lambda: store.search(OWN, filter={"kind": "kind3"}),
        "filter, 1 matches": lambda: store.search(OWN, filter={"number": picked()}),
        "by meaning": lambda: store.search(OWN, query=value(picked())["text"]),
    }


def medians(contestants):
    """They take turns, so that a drift in the machine's speed touches all alike."""
    times = [[] for _ in contestants]
    for _ in range(ROUNDS):
        for own, timed in zip(times, contestants, strict=True):
            own += timed()
    return [f"{statistics.median(own):.2f}" if own else "-" for own in times]


def repeated(action):
    return [milliseconds(action) for _ in range(TIMES)]


def in_a_run(action):
    return RunnableLambda(lambda _: repeated(action)).invoke(
        0, {"configurable": {"user_id": OWN[1]}}
    )


def rows(name, new, stored):
    with ExitStack() as stack:
        theirs, ours = new(), new()
        has_vectors = not is_postgres(theirs) or has_pgvector(theirs)
        kind = PostgresStore if is_postgres(theirs) else SqliteStore
        official = stack.enter_context(
            kind.from_conn_string(theirs, index=index() if has_vectors else None)
        )
        official.setup()
        fill(official, stored)
        with SessionMemory(ours) as memory:
            fill(memory.store(OWNED), stored)
        for location in filter(is_postgres, (theirs, ours)):
            with psycopg.connect(location, autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")
        warm, cold = (
            operations(stack.enter_context(SessionMemory(ours, **more)).store(OWNED, index=index()))
            for more in ({}, {"cache_bytes": 0})
        )
        warm["by meaning"]()
        for label, action in operations(official).items():
            contestants = [
                partial(repeated, action) if has_vectors or label != "by meaning" else list,
                partial(repeated, warm[label]),
                partial(in_a_run, warm[label]),
                partial(repeated, cold[label]),
            ]
            yield name, f"{stored:,}", label, *medians(contestants)


def main():
    warnings.simplefilter("ignore", DeprecationWarning)
    with databases() as kinds:
        table(
            "The store: median ms in one owner's 1,000 items",
            [
                "Database",
                "Items",
                "Operation",
                "Official",
                "Ours",
                "Ours, in a run",
                "Ours, no cache",
            ],
            [
                row
                for name, new in kinds.items()
                for stored in options.stored or (OWN_ITEMS, 100_000)
                for row in rows(name, new, stored)
            ],
        )

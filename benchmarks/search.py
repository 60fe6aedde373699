"""The time of a warm search, by words and by meaning, and how it depends on other users' data."""

import itertools
import zlib

import numpy as np
from langchain_core.embeddings import Embeddings
from sqlalchemy import insert, literal, select

from benchmarks.harness import databases, is_postgres, median_ms, options, table
from benchmarks.workload import past_turns, text
from integration_tests.lists import connected
from langchain_session_memory import SessionMemory
from langchain_session_memory.storage import schema

TURNS_EACH, SAVED_SESSIONS, OWN_SESSIONS, QUERIES = 50, 20, 100, 21


class Instant(Embeddings):
    """Random vectors of all-MiniLM-L6-v2's size, so that the model's own time is left out."""

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def embed_query(self, text):
        return np.random.default_rng(zlib.crc32(text.encode())).standard_normal(384)


def search_ms(search, **scope):
    queries = itertools.cycle(" ".join(text("human", n).split()[:10]) for n in range(QUERIES))
    search("warm", **scope)
    return median_ms(lambda: search(next(queries), **scope), QUERIES)


def copy_sessions(location, copies):
    """Give each number in `copies` a copy of the first sessions, with their index and vectors.

    Saving, indexing and embedding that many messages would take many minutes.
    """
    with connected(location if is_postgres(location) else f"sqlite:///{location}") as connection:
        for copied, key in (
            (schema.sessions, "key"),
            (schema.blobs, "session"),
            (schema.nodes, "session"),
            (schema.message_index, "shelf"),
            (schema.message_vectors, "shelf"),
        ):
            for copy in copies:
                new_key = copied.c[key] + copy * SAVED_SESSIONS
                values = {column.name: column for column in copied.c} | {key: new_key}
                if copied is schema.sessions:
                    owner = "ann" if copy * SAVED_SESSIONS < OWN_SESSIONS else f"user {copy}"
                    values |= {"id": copied.c.id + f" {copy}", "user_id": literal(owner)}
                if copied is schema.message_index:
                    values["stamp"] = copied.c.stamp + copy
                rows = select(*values.values()).where(copied.c[key] <= SAVED_SESSIONS)
                connection.execute(insert(copied).from_select(list(values), rows))
        if is_postgres(location):
            connection.exec_driver_sql("ANALYZE")


def times(location):
    with (
        SessionMemory(location) as by_words,
        SessionMemory(location, embeddings=Instant()) as by_meaning,
    ):
        for number in range(SAVED_SESSIONS):
            by_words.session(number, "ann").append(past_turns(TURNS_EACH, number * TURNS_EACH))
        by_meaning.reindex()
        filled = 1
        for stored in options.stored or (20_000, 200_000):
            wanted = stored // (4 * TURNS_EACH * SAVED_SESSIONS)
            copy_sessions(location, range(filled, filled := wanted))
            for name, memory in (("words", by_words), ("meaning", by_meaning)):
                session = search_ms(memory.session(0).search)
                own = search_ms(memory.search, user_id="ann")
                yield [f"{stored:,}", name, session, own, search_ms(memory.search)]


def main():
    with databases() as kinds:
        rows = [[kind, *row] for kind, new in kinds.items() for row in times(new())]
    header = ["", "messages stored", "by", "a session of 200", "a user's 20,000", "everyone's"]
    table("A warm search, in ms", header, rows)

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

SAVED_SESSIONS, OWN_MESSAGES, QUERIES = 20, 20_000, 21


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


def save_sessions(memory, length):
    turns = length // 4
    for number in range(SAVED_SESSIONS):
        memory.session(number, "ann").append(past_turns(turns, number * turns))


def copy_sessions(location, length, copies):
    """Give each number in `copies` a copy of the saved sessions, with their index and vectors.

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
                    is_own = copy * SAVED_SESSIONS * length < OWN_MESSAGES
                    owner = "ann" if is_own else f"user {copy}"
                    values |= {"id": copied.c.id + f" {copy}", "user_id": literal(owner)}
                if copied is schema.message_index:
                    values["stamp"] = copied.c.stamp + copy
                rows = select(*values.values()).where(copied.c[key] <= SAVED_SESSIONS)
                connection.execute(insert(copied).from_select(list(values), rows))
        if is_postgres(location):
            connection.exec_driver_sql("ANALYZE")


def times(location, length):
    with (
        SessionMemory(location) as by_words,
        SessionMemory(location, embeddings=Instant()) as by_meaning,
    ):
        save_sessions(by_words, length)
        by_meaning.reindex()
        filled = 1
        for stored in options.stored or (20_000, 200_000):
            wanted = stored // (length * SAVED_SESSIONS)
            copy_sessions(location, length, range(filled, filled := wanted))
            for name, memory in (("words", by_words), ("meaning", by_meaning)):
                session = search_ms(memory.session(0).search)
                own = search_ms(memory.search, user_id="ann")
                yield [f"{stored:,}", length, name, session, own, search_ms(memory.search)]


def main():
    with databases() as kinds:
        rows = [
            [kind, *row]
            for (kind, new), length in itertools.product(kinds.items(), (200, 20))
            for row in times(new(), length)
        ]
    header = ["", "messages", "in sessions of", "by", "a session", "a user's 20,000", "everyone's"]
    table("A warm search, in ms", header, rows)

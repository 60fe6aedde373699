"""The time of a warm search, by words and by meaning, and how it depends on other users' data."""

import itertools
import zlib

import numpy as np
from langchain_core.embeddings import Embeddings

from benchmarks.harness import databases, median_ms, options, table
from benchmarks.workload import past_turns, text
from langchain_session_memory import SessionMemory

TURNS_EACH, OWN_SESSIONS, QUERIES = 50, 100, 21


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


def times(location):
    filled = 0
    for stored in options.stored or (20_000, 100_000):
        with SessionMemory(location, embeddings=Instant(), provider_timeout=3600) as by_meaning:
            with SessionMemory(location) as by_words:
                for number in range(filled, filled := stored // (4 * TURNS_EACH)):
                    user = "ann" if number < OWN_SESSIONS else f"user {number}"
                    by_words.session(number, user).append(
                        past_turns(TURNS_EACH, number * TURNS_EACH)
                    )
            by_meaning.reindex()
            for name, memory in (("words", by_words), ("meaning", by_meaning)):
                session = memory.session(0).search
                own = search_ms(memory.search, user_id="ann")
                yield [f"{stored:,}", name, search_ms(session), own, search_ms(memory.search)]
        by_words.close()


def main():
    with databases() as kinds:
        rows = [[kind, *row] for kind, new in kinds.items() for row in times(new())]
    header = ["", "messages stored", "by", "a session of 200", "a user's 20,000", "everyone's"]
    table("A warm search, in ms", header, rows)

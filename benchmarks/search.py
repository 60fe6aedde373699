"""The time of a search in one session, alone and among a thousand."""

import itertools

from benchmarks.harness import databases, median_ms, table
from benchmarks.workload import past_turns, text
from langchain_session_memory import SessionMemory

SESSIONS, TURNS_EACH, QUERIES = 1000, 50, 101


def search_ms(search):
    queries = itertools.cycle(" ".join(text("human", n).split()[:10]) for n in range(QUERIES))
    median_ms(lambda: search(next(queries)), QUERIES)
    return median_ms(lambda: search(next(queries)), QUERIES)


def times(location):
    with SessionMemory(location) as memory:
        session = memory.session("searched", "user 0")
        session.append(past_turns(TURNS_EACH))
        alone = search_ms(session.search)
        for number in range(1, SESSIONS):
            other = memory.session(number, f"user {number % 100}")
            other.append(past_turns(TURNS_EACH, number * TURNS_EACH))
        return (
            alone,
            search_ms(session.search),
            search_ms(lambda query: memory.search(query, user_id="user 0")),
            search_ms(memory.search),
        )


def main():
    with databases() as kinds:
        rows = [[kind, *times(new())] for kind, new in kinds.items()]
    header = ["", "one session, alone", "among 1,000", "one user's 10 sessions", "all 1,000"]
    table("A search in ms, with 200 messages a session", header, rows)

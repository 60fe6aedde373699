"""With compaction, a turn and a cold open at 2,000 and at 100,000 stored messages."""

import statistics

from benchmarks.harness import TURNS, apart, databases, milliseconds, table
from benchmarks.workload import Talker, past_turns
from integration_tests.scripted import thread
from langchain_session_memory import Compaction, SessionMemory

STORED = (2000, 100_000)
_BATCH_TURNS = 250


def opened(location):
    compaction = Compaction(
        lambda _: "What happened so far.", protect_head=4, tail_tokens=0, min_tail_messages=200
    )
    return SessionMemory(location, compaction=compaction)


def fill(location, messages):
    """Both sizes end on the same thousand messages, so that their windows are the same."""
    with opened(location) as memory:
        session = memory.session("t")
        for start in reversed(range(0, messages // 4, _BATCH_TURNS)):
            session.append(past_turns(_BATCH_TURNS, start))
            session.compact()


def cold_open(location):
    with opened(location) as memory:
        memory.checkpointer.get_tuple(thread())


def times(locations):
    """The sizes take turns, so that a drift in the machine's speed touches both."""

    def medians(actions):
        rounds = [list(map(milliseconds, actions)) for _ in range(TURNS + 3)]
        return [statistics.median(column) for column in zip(*rounds[3:], strict=True)]

    memories = list(map(opened, locations))
    talkers = [Talker(m.checkpointer, middleware=[m.middleware()]) for m in memories]
    turns = medians([talker.turn for talker in talkers])
    return *turns, *medians([lambda at=at: cold_open(at) for at in locations])


def main():
    rows = []
    with databases() as kinds:
        for kind, new in kinds.items():
            locations = [new() for _ in STORED]
            for location, messages in zip(locations, STORED, strict=True):
                apart(fill, location, messages)
            rows.append([kind, *apart(times, locations)])
    header = ["", *(f"{what} at {count:,}" for what in ("turn", "cold open") for count in STORED)]
    table("With compaction, in ms, by stored messages", header, rows)

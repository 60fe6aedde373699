"""With compaction, a turn and a cold open at 2,000 and at 100,000 stored messages."""

from benchmarks.harness import apart, databases, side_by_side, table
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


def a_turn(location):
    with opened(location) as memory:
        talker = Talker(memory.checkpointer, middleware=[memory.middleware()])
        talker.turn()
        yield talker.turn


def a_cold_open(location):
    def read():
        with opened(location) as memory:
            memory.checkpointer.get_tuple(thread())

    yield read


def main():
    rows = []
    with databases() as kinds:
        for kind, new in kinds.items():
            locations = [new() for _ in STORED]
            for location, messages in zip(locations, STORED, strict=True):
                apart(fill, location, messages)
            each = [(location,) for location in locations]
            rows.append([kind, *side_by_side(a_turn, each), *side_by_side(a_cold_open, each)])
    header = ["", *(f"{what} at {count:,}" for what in ("turn", "cold open") for count in STORED)]
    table("With compaction, in ms, by stored messages", header, rows)

"""With compaction, a turn and a cold open from 2,000 to 1,000,000 stored messages."""

from functools import partial

from benchmarks.harness import apart, databases, options, table
from benchmarks.timing import Contestant, side_by_side
from benchmarks.workload import Talker, past_turns
from integration_tests.scripted import thread
from langchain_session_memory import Compaction, SessionMemory

STORED = (2000, 100_000, 1_000_000)
_BATCH_TURNS = 250


def opened(location):
    compaction = Compaction(
        lambda _: "What happened so far.", protect_head=4, tail_tokens=0, min_tail_messages=200
    )
    return SessionMemory(location, compaction=compaction)


def fill(location, messages):
    """All sizes end on the same thousand messages, so that their windows are the same."""
    with opened(location) as memory:
        session = memory.session("t")
        for start in reversed(range(0, messages // 4, _BATCH_TURNS)):
            session.append(past_turns(_BATCH_TURNS, start))
            session.compact()


def turns(location):
    with opened(location) as memory:
        talker = Talker(memory.checkpointer, memory=memory, middleware=[memory.middleware()])
        talker.turn()
        while True:
            yield talker.turn, talker.catch_up


def cold_opens(location):
    def read():
        with opened(location) as memory:
            memory.checkpointer.get_tuple(thread())

    while True:
        yield read, lambda: None


def main():
    sizes, rows = options.stored or STORED, []
    with databases() as kinds:
        for kind, new in kinds.items():
            locations = [new() for _ in sizes]
            for location, messages in zip(locations, sizes, strict=True):
                apart(fill, location, messages)
            for name, actions in (("cold open", cold_opens), ("turn", turns)):
                costs = side_by_side([Contestant([partial(actions, at)]) for at in locations])
                rows.append([f"{kind}, {name}", *(cost.ms for cost in costs)])
                rows.append([f"{kind}, {name}, CPU", *(cost.cpu_ms for cost in costs)])
    table("With compaction, in ms, by stored messages", ["", *map("{:,}".format, sizes)], rows)

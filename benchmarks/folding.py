"""A turn of a chat that grows for long, when the state is folded late and when at once."""

import statistics
import time

from benchmarks.harness import apart, databases, options, table
from benchmarks.workload import Talker
from langchain_session_memory import Compaction, SessionMemory


def row(location, fold_after, turns):
    compaction = Compaction(lambda _: "What happened so far.", after_tokens=20_000)
    with SessionMemory(location, compaction=compaction) as memory:
        middleware = [memory.middleware(fold_after=fold_after)]
        talker, costs = Talker(memory.checkpointer, memory=memory, middleware=middleware), []
        for _ in range(turns):
            start = time.process_time()
            talker.turn()
            costs.append(1000 * (time.process_time() - start))
    quarter = turns // 4
    return [statistics.mean(costs[n * quarter : (n + 1) * quarter]) for n in range(4)]


def main():
    turns = options.turns or 1000
    with databases() as kinds:
        rows = [
            [name, fold_after, *apart(row, new(), fold_after, turns)]
            for name, new in kinds.items()
            for fold_after in (1000, 0)
        ]
    header = ["", "fold_after", *(f"turns to {n * turns // 4}" for n in range(1, 5))]
    table("The mean CPU time of a turn of four messages, in ms", header, rows)

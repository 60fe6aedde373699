"""Recall at 10: the share of a question's evidence among the top hits, averaged over questions."""

import json
import statistics

from benchmarks.harness import data, databases, table
from langchain_session_memory import SessionMemory


def recall(location):
    shares = []
    with SessionMemory(location) as memory, data("recall.jsonl").open(encoding="utf-8") as lines:
        for chat in map(json.loads, lines):
            session = memory.session(chat["id"])
            session.append(chat["messages"])
            for case in chat["questions"]:
                found = {hit.message.id for hit in session.search(case["question"], limit=10)}
                shares.append(statistics.mean(name in found for name in set(case["evidence"])))
    return len(shares), 100 * float(statistics.mean(shares))


def main():
    with databases() as kinds:
        rows = [[kind, *recall(new())] for kind, new in kinds.items()]
    table("Search quality", ["", "questions", "recall at 10"], rows)

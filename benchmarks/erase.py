"""The time that an erasure takes on SQLite, by what the other users have stored."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import median_ms, options, table
from benchmarks.search import SAVED_SESSIONS, copy_sessions, save_sessions
from benchmarks.workload import Talker
from langchain_session_memory import SessionMemory

TIMES, LENGTH = 5, 200


def times(path, stored):
    with SessionMemory(path) as memory:
        save_sessions(memory, LENGTH)
        memory.reindex()
        copy_sessions(str(path), LENGTH, range(1, stored // (LENGTH * SAVED_SESSIONS)))
        talker, session = Talker(memory.checkpointer), memory.session("t", "bob")
        for _ in range(25):
            talker.turn()
        answers = (node.id for node in session.nodes()[3::4])
        erase = median_ms(lambda: session.erase(next(answers)), TIMES)
        vacuum = median_ms(partial(memory.delete_user, "bob"), TIMES)
    return [f"{stored:,}", path.stat().st_size / 1e6, erase, vacuum]


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [times(Path(folder, f"{n}.db"), n) for n in options.stored or (4000, 200_000)]
    table("Erasure on SQLite, median ms", ["Messages", "MB", "erase", "delete_user"], rows)

"""The time that an erasure takes on SQLite, by what the other users have stored."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import median_ms, options, table
from benchmarks.search import SAVED_SESSIONS, TURNS_EACH, copy_sessions
from benchmarks.workload import Talker, past_turns
from langchain_session_memory import SessionMemory

TIMES = 5


def times(path, stored):
    with SessionMemory(path) as memory:
        for number in range(SAVED_SESSIONS):
            memory.session(number, "ann").append(past_turns(TURNS_EACH, number * TURNS_EACH))
        memory.reindex()
        copy_sessions(str(path), range(1, stored // (4 * TURNS_EACH * SAVED_SESSIONS)))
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

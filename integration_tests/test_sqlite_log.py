"""No WAL checkpoint overlaps a write, since older versions of SQLite can then lose commits."""

import fcntl
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from sqlalchemy import create_engine, event

from langchain_session_memory import SessionMemory, StorageError


@contextmanager
def log_locked(path):
    """Stands for another process, since each opening of a file has a lock of its own."""
    with open(f"{path}-wal") as log:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def test_every_write_and_checkpoint_holds_the_lock_of_the_log(tmp_path):
    path, seen = tmp_path / "m.db", set()
    with closing(sqlite3.connect(path)) as other:
        other.execute("PRAGMA journal_mode=WAL")
    engine = create_engine(f"sqlite:///{path}")

    @event.listens_for(engine, "before_cursor_execute")
    def look(_connection, _cursor, statement, *_):
        if statement.startswith(("BEGIN IMMEDIATE", "VACUUM", "PRAGMA wal_checkpoint")):
            is_held = True
            with suppress(BlockingIOError), log_locked(path):
                is_held = False
            seen.add((statement.split()[0], is_held))

    with SessionMemory(engine) as memory:
        (node,) = memory.session("t").append("Hello")
        memory.session("t").erase([node.id])
    engine.dispose()
    assert seen == {("BEGIN", True), ("VACUUM", True), ("PRAGMA", True)}


def test_a_write_waits_for_another_process_until_the_busy_timeout(tmp_path):
    with SessionMemory(f"sqlite:///{tmp_path}/m.db?timeout=0.2") as memory:
        memory.session("t").append("one")
        with log_locked(tmp_path / "m.db"):
            with pytest.raises(StorageError, match="is locked"):
                memory.session("t").append("lost")
            assert len(memory.session("t").transcript()) == 1
        memory.session("t").append("two")
        assert len(memory.session("t").transcript()) == 2


def test_the_log_is_emptied_once_another_process_has_ended_its_write(tmp_path):
    log = tmp_path / "m.db-wal"
    with SessionMemory(f"sqlite:///{tmp_path}/m.db?timeout=0.2") as memory:
        memory.session("t").append("one")
        with log_locked(tmp_path / "m.db"):
            memory._trees.database.empty_log()
            assert log.stat().st_size
        while log.stat().st_size:
            threading.Event().wait(0.01)

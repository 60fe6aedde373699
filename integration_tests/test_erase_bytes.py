"""After an erasure, no byte of the text is left in a SQLite file or its log."""

import random
import re
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from langchain_core.messages import AIMessage

from langchain_session_memory import Block, DatabaseSearch, SessionMemory


@pytest.fixture
def memory(tmp_path):
    blocks = [Block("kb", provider=DatabaseSearch(), scope="user")]
    with SessionMemory(tmp_path / "memory.db", blocks=blocks) as memory:
        yield memory


def markers(folder):
    """Closing the live file in this process would drop SQLite's locks, so `cat` reads it."""
    data = subprocess.run(["cat", *folder.iterdir()], capture_output=True, check=True).stdout
    return set(re.findall(r"MK\d{6}KM", data.decode("latin-1")))


def test_thousands_of_erased_markers_leave_the_files_and_the_others_stay(memory, tmp_path):
    rng, names = random.Random(0), [f"MK{n:06}KM" for n in range(3000)]
    for start in range(0, len(names), 50):
        batch = enumerate(names[start : start + 50], start)
        messages = [
            AIMessage(m + rng.randbytes(rng.randrange(60)).hex(), id=str(n)) for n, m in batch
        ]
        memory.session(start // 50 % 3).append(messages)
    doomed = rng.sample(range(len(names)), 2000)

    for session in range(3):
        memory.session(session).erase([str(n) for n in doomed if n // 50 % 3 == session])

    assert markers(tmp_path) == set(names) - {names[n] for n in doomed}


@pytest.mark.parametrize("call", ["erase", "erase_block", "delete_user"])
def test_copies_that_sqlite_left_when_it_moved_rows_are_gone(memory, tmp_path, call):
    """Our own tables get such a copy for about one row in thousands, so this one is made to."""
    (node,) = memory.session("t", "ann").append("hi")
    rng, rows = random.Random(1), range(4000)
    with closing(sqlite3.connect(tmp_path / "memory.db")) as other:
        other.execute("PRAGMA secure_delete=ON")
        other.execute("CREATE TABLE moved (a, n, text, PRIMARY KEY (a, n)) WITHOUT ROWID")
        with other:
            texts = ((n % 10, n, f"MK{n:06}KM" + "x" * rng.randrange(300)) for n in rows)
            other.executemany("INSERT INTO moved VALUES (?, ?, ?)", texts)
            order = ((n % 10, n) for n in rng.sample(rows, len(rows)))
            other.executemany("UPDATE moved SET text = '' WHERE a = ? AND n = ?", order)
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    if not markers(tmp_path):
        pytest.skip("This version of SQLite leaves no copy behind.")

    {
        "erase": lambda: memory.session("t").erase(node.id),
        "erase_block": lambda: memory.user("ann").erase_block("kb"),
        "delete_user": lambda: memory.delete_user("ann"),
    }[call]()

    assert markers(tmp_path) == set()


@pytest.mark.parametrize("in_transaction", [False, True])
def test_the_text_goes_with_a_reader_open_or_once_its_transaction_ends(
    memory, tmp_path, in_transaction
):
    session = memory.session("t")
    gone, _ = session.append(["MK000001KM", "MK000002KM"])
    with closing(sqlite3.connect(tmp_path / "memory.db", isolation_level=None)) as reader:
        reader.execute("BEGIN" if in_transaction else "SELECT 1")
        reader.execute("SELECT count(*) FROM sm_sessions").fetchall()

        session.erase(gone.id)
        session.append("Writers go on.")

        deadline = time.monotonic() + 60 * in_transaction
        reader.rollback()
        while markers(tmp_path) != {"MK000002KM"}:
            assert time.monotonic() < deadline
            time.sleep(0.05)

"""After an erasure, no byte of the text is left in a SQLite file or its log."""

import random
import re
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from sqlalchemy import NullPool, create_engine, event

from integration_tests.lists import sql
from integration_tests.released.v1.application import fixture
from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import Block, Compaction, DatabaseSearch, SessionMemory
from langchain_session_memory.cli.consistency import check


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


def pages_changed(path, action):
    def pages():
        data = subprocess.run(["cat", path], capture_output=True, check=True).stdout
        return {(at, data[at : at + 4096]) for at in range(0, len(data), 4096)}

    sql(f"sqlite:///{path}", "PRAGMA wal_checkpoint(TRUNCATE)")
    before = pages()
    action()
    return len(pages() - before), len(before)


def crowd(memory, sessions=30):
    """Sessions of 100 marked messages, whose rows are interleaved."""
    rng = random.Random(0)
    for start in range(0, 100 * sessions, 20):
        texts = {n: f"MK{n:06}KM" + "." * rng.randrange(40) for n in range(start, start + 20)}
        messages = [HumanMessage(text, id=str(n)) for n, text in texts.items()]
        memory.session(start // 20 % sessions).append(messages)
    memory.reindex()


def test_an_erasure_leaves_the_pages_of_other_sessions_alone(memory, tmp_path):
    crowd(memory, 60)
    memory.session(1).delete()

    changed, total = pages_changed(tmp_path / "memory.db", lambda: memory.session(0).erase("0"))

    assert changed < 40 < total / 5
    assert "MK000000KM" not in markers(tmp_path)
    assert list(check(memory._trees)) == []


def test_erasures_among_appends_and_deletions_leave_no_marker(memory, tmp_path):
    crowd(memory)
    rng, live = random.Random(0), list(range(30))
    for step in range(30):
        if step % 3 == 0:
            memory.session(live.pop(rng.randrange(len(live)))).delete()
        session = memory.session(rng.choice(live))
        doomed = rng.sample(session.transcript(), 25)
        session.append(f"Step {step}")

        session.erase([message.id for message in doomed])

        assert markers(tmp_path).isdisjoint(message.text[:10] for message in doomed)


def test_the_space_of_deleted_sessions_is_used_again(memory, tmp_path):
    sizes = []
    for _ in range(3):
        crowd(memory)
        for session in range(30):
            memory.session(session).delete()
        sizes += sql(f"sqlite:///{tmp_path / 'memory.db'}", "PRAGMA page_count")[0]

    assert sizes[2] < 1.1 * sizes[0]


def plant_a_stray(path, table):
    """Leave a marker in the unused part of one of the table's pages, as moving a row can."""
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("PRAGMA secure_delete=OFF")
        key, *rest = (column[1] for column in other.execute(f"PRAGMA table_info({table})"))
        values = ", ".join(["'....MK000001KM'"] * len(rest))
        other.execute(f"INSERT INTO {table} VALUES (-1, {values})")
        other.execute(f'DELETE FROM {table} WHERE "{key}" = -1')
    assert markers(path.parent)


@pytest.mark.parametrize(
    "table, erased",
    [
        ("sm_blobs", 3),
        ("sm_sessions", 0),
        ("sm_checkpoints", 1),
        ("sm_task_writes", 1),
        ("sm_node_metadata", 3),
        ("sm_call_parts", 5),
    ],
)
def test_a_table_that_held_the_text_loses_its_stray_copies(tmp_path, table, erased):
    compaction = Compaction(Scripted(otherwise=lambda _: "A summary."), tail_tokens=1)
    with SessionMemory(tmp_path / "memory.db", compaction=compaction) as memory:
        model = Scripted(
            replies=[calling("search_history", query="cats")], otherwise=lambda _: "ok"
        )
        agent = agent_of(memory, model, middleware=[memory.middleware()])
        for n in range(4):
            agent.invoke({"messages": f"Question {n}"}, thread("t"))
        session = memory.session("t")
        assert session.compact()
        nodes = session.nodes()
        session.set_metadata({"rating": "bad"}, at=nodes[3].id)
        plant_a_stray(tmp_path / "memory.db", table)

        session.erase(nodes[erased].id)

        assert markers(tmp_path) == set()


@pytest.mark.parametrize(
    "table", ["sm_block_revisions", "sm_entries", "sm_prompts", "sm_call_parts"]
)
def test_a_table_that_held_a_block_loses_its_stray_copies(memory, tmp_path, table):
    memory.user("ann").write_block("kb", "A fact.", key="k")
    plant_a_stray(tmp_path / "memory.db", table)

    memory.user("ann").erase_block("kb")

    assert markers(tmp_path) == set()


def test_checkpoints_that_were_pruned_lose_their_stray_copies(memory, tmp_path):
    for question in ("One", "Two"):
        agent_of(memory).invoke({"messages": question}, thread("t", user_id="ann"))
    plant_a_stray(tmp_path / "memory.db", "sm_task_writes")
    memory.prune_checkpoints()

    memory.session("t").erase(memory.session("t").nodes()[2].id)

    assert markers(tmp_path) == set()


@pytest.mark.parametrize("writer", ["your VACUUM", "your engine"])
def test_what_was_written_without_secure_delete_is_reached_too(memory, tmp_path, writer):
    engine = create_engine(f"sqlite:///{tmp_path / 'memory.db'}", poolclass=NullPool)
    event.listen(engine, "connect", lambda opened, _: opened.execute("PRAGMA secure_delete=OFF"))
    memory.sessions()
    with SessionMemory(engine) as borrowing:
        crowd(borrowing if writer == "your engine" else memory, 60)
    if writer == "your VACUUM":
        with engine.connect() as other:
            other.exec_driver_sql("VACUUM")
    first, second = ([str(n) for n in numbers] for numbers in (range(20), range(20, 40)))

    memory.session(0).erase(first)
    changed, _ = pages_changed(tmp_path / "memory.db", lambda: memory.session(1).erase(second))

    assert min(markers(tmp_path)) == "MK000040KM"
    assert changed < 40


def test_the_first_erasure_after_an_upgrade_reaches_all_that_the_old_release_left(tmp_path):
    (tmp_path / "memory.db").write_bytes(fixture("plain.sqlite"))
    plant_a_stray(tmp_path / "memory.db", "sm_prompts")
    with SessionMemory(tmp_path / "memory.db") as memory:
        _, second = memory.session("new").append(["One", "Two"])

        memory.session("new").erase(second.id)

        assert markers(tmp_path) == set()


def test_a_users_trigger_sees_no_deletion_when_a_title_is_erased(memory, tmp_path):
    url = f"sqlite:///{tmp_path / 'memory.db'}"
    (node,) = memory.session("t").append("MK000001KM")
    sql(url, "CREATE TABLE mine AS SELECT id FROM sm_sessions")
    sql(url, "CREATE TRIGGER tidy AFTER DELETE ON sm_sessions BEGIN DELETE FROM mine; END")

    memory.session("t").erase(node.id)

    assert (sql(url, "SELECT * FROM mine"), markers(tmp_path)) == ([("t",)], set())


@pytest.mark.parametrize("call", ["erase on your engine", "delete_user"])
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

    engine = create_engine(f"sqlite:///{tmp_path / 'memory.db'}", poolclass=NullPool)
    {
        "erase on your engine": lambda: SessionMemory(engine).session("t").erase(node.id),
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

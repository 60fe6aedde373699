"""Every wait for the database ends, and one session's wait holds up no other."""

import asyncio
import contextvars
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import quote

import psycopg
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from sqlalchemy import create_engine, event, text

from integration_tests.lists import sql
from integration_tests.relay import Relay
from integration_tests.scripted import agent_of, texts, thread
from langchain_session_memory import SessionMemory, StorageError
from langchain_session_memory.storage.locations import parse_url

IMPATIENT = "?tcp_user_timeout=1000"


@contextmanager
def holding(url, statement="SELECT FROM sm_sessions FOR UPDATE"):
    with psycopg.connect(url) as other:
        other.execute(statement)
        yield


@pytest.fixture(params=["url", "engine"])
def opened(request):
    """Opens a memory on its own pool, or on a user's engine."""

    @contextmanager
    def open_at(url):
        engine = create_engine(parse_url(url), connect_args={"prepare_threshold": None})
        with SessionMemory(url if request.param == "url" else engine) as memory:
            yield memory
        engine.dispose()

    return open_at


def setting(memory, name):
    query = text(f"SELECT current_setting('{name}')")
    database = memory._trees.database
    return database.write("t", lambda tx: tx.value(query)), database.read(lambda t: t.value(query))


def test_the_default_limits_hold_only_inside_a_write(opened, pgbouncer, postgres_url):
    with opened(pgbouncer.url_for(postgres_url)) as memory:
        assert setting(memory, "lock_timeout") == ("20s", "0")
        assert setting(memory, "idle_in_transaction_session_timeout") == ("30s", "0")


def test_the_url_sets_the_lock_limit(opened, postgres_url):
    with opened(f"{postgres_url}?options={quote('-c lock_timeout=200')}") as memory:
        memory.session("t").append("one")
        with holding(postgres_url), pytest.raises(StorageError, match="lock timeout"):
            memory.session("t").append("lost")
        memory.session("t").append("two")
        assert texts(memory.session("t").transcript()) == ["one", "two"]


async def test_runs_that_queue_for_a_locked_session_leave_workers_for_others(postgres_url):
    async with SessionMemory(postgres_url) as memory:
        agent = agent_of(memory)
        await agent.ainvoke({"messages": "hi"}, thread("locked"))
        config = (await agent.aget_state(thread("locked"))).config
        with holding(postgres_url):
            writes = (
                memory.checkpointer.aput_writes(config, [("x", n)], str(n)) for n in range(40)
            )
            queued = asyncio.gather(*writes)
            await agent.ainvoke({"messages": "hi"}, thread("free"))
            assert not queued.done()
        await queued


async def test_more_locked_sessions_than_connections_leave_some_for_others(postgres_url):
    async with SessionMemory(postgres_url) as memory:
        sessions = [memory.session(number) for number in range(24)]
        for session in sessions:
            await session.aappend("one")
        with holding(postgres_url):
            queued = [asyncio.create_task(session.aappend("two")) for session in sessions]
            for _ in range(3):
                await memory.session("free").aappend("hi")
            assert not any(task.done() for task in queued)
        await asyncio.gather(*queued)
        assert all(texts(session.transcript()) == ["one", "two"] for session in sessions)


def test_a_write_gives_up_behind_one_that_is_stuck(open_memory, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.storage.group_commit._STUCK_SECONDS", 0.2)
    memory, stuck, freed = open_memory(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(memory._trees.database.write, "t", lambda tx: stuck.set() or freed.wait(60))
        assert stuck.wait(60)
        with pytest.raises(StorageError, match="has not ended"):
            memory.session("t").append("lost")
        freed.set()
    assert memory.session("t").transcript() == []


def test_a_silent_connection_is_replaced(opened, postgres_url):
    with Relay(postgres_url) as relay, opened(relay.url + IMPATIENT) as memory:
        session = memory.session("t")
        session.append("one")
        relay.go_silent()
        session.append("two")
        relay.go_silent()
        assert texts(session.transcript()) == ["one", "two"]


@pytest.mark.parametrize("pooled", [False, True])
def test_a_long_statement_is_not_taken_for_silence(opened, pgbouncer, postgres_url, pooled):
    with opened(
        (pgbouncer.url_for(postgres_url) if pooled else postgres_url) + IMPATIENT
    ) as memory:
        slow = text("SELECT 7 FROM pg_sleep(1.8)")
        assert memory._trees.database.write("t", lambda tx: tx.value(slow)) == 7


def test_a_read_gives_up_on_a_locked_table(postgres_url):
    with SessionMemory(postgres_url + IMPATIENT) as memory:
        memory.sessions()
        with holding(postgres_url, "LOCK sm_sessions"), pytest.raises(StorageError, match="answer"):
            memory.sessions()


def test_queued_sqlite_writers_share_one_wait(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/m.db?timeout=2")
    memory, begun = SessionMemory(engine), []
    memory.sessions()
    event.listen(engine, "before_cursor_execute", lambda *call: begun.append(call[2]))
    with closing(sqlite3.connect(tmp_path / "m.db")) as other, ThreadPoolExecutor(20) as pool:
        other.execute("BEGIN IMMEDIATE")
        writes = [pool.submit(memory.session(n).append, "hi") for n in range(20)]
        assert all("locked" in str(write.exception()) for write in writes)
    assert begun.count("BEGIN IMMEDIATE") < 5
    memory.session("t").append("hi")
    memory.close()
    engine.dispose()


def test_a_search_does_not_wait_out_sqlites_write_lock(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("langchain_session_memory.search.indexing._STORE_SECONDS", 0.1)
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("Deploy on Monday.")
        with closing(sqlite3.connect(tmp_path / "m.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            assert len(memory.search("deploy")) == 1
    assert "locked" not in caplog.text


def test_writes_that_share_a_commit_keep_their_own_contexts(open_memory):
    tenant, seen = contextvars.ContextVar("tenant"), set()
    holds, queued = threading.Event(), threading.Event()

    class Keyed(JsonPlusSerializer):
        def dumps_typed(self, value):
            kind, data = super().dumps_typed(value)
            seen.update((n, tenant.get(None)) for n in range(4) if b"secret %d" % n in data)
            return kind, data

    def write(number):
        tenant.set(number)
        memory.session("t").append(f"secret {number}")

    memory = open_memory(serde=Keyed())
    database = memory._trees.database
    with ThreadPoolExecutor(5) as pool:
        pool.submit(database.write, "t", lambda tx: holds.set() or queued.wait(60))
        assert holds.wait(60)
        writes = [pool.submit(write, number) for number in range(4)]
        while sum(map(len, list(database._queue._waiting.values()))) < 4:
            queued.wait(0.01)
        queued.set()
    assert [write.result() for write in writes] == [None] * 4
    assert {(number, number) for number in range(4)} <= seen


def test_values_are_not_part_of_the_sql(postgres_url):
    with SessionMemory(postgres_url) as memory:
        memory.session("code 48151").append("hi")
        memory.session("code 48151").transcript()
        shown = sql(postgres_url, "SELECT query FROM pg_stat_activity")
    assert "sm_" in str(shown) and "code 48151" not in str(shown)

"""Opening databases, good and bad, and the limits of what they store."""

import asyncio
import hashlib
import sqlite3
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from sqlalchemy import create_engine, make_url

from integration_tests.lists import all_rows, put, sql
from integration_tests.scripted import agent_of, texts, thread
from langchain_session_memory import (
    Block,
    InvalidInputError,
    MissingExtraError,
    SessionMemory,
    StorageError,
)
from langchain_session_memory.storage.locations import parse_url
from langchain_session_memory.storage.migrations import script_of

pytestmark = pytest.mark.unmigrated


def assert_works(database, **options):
    with SessionMemory(database, **options) as memory:
        agent, name = agent_of(memory), uuid.uuid4()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: agent.invoke({"messages": "hi"}, thread(n)), [name, 1, 2]))
        assert texts(memory.session(name).transcript()) == ["hi", "re: hi"]
        assert memory.session(name).search("hi")
        memory.session(name).delete()


@pytest.mark.parametrize(
    "form", ["{}", "sqlite:///{}", "sqlite+aiosqlite:///{}", ":memory:", "sqlite://", Path]
)
def test_every_sqlite_location_opens(tmp_path, form):
    path = tmp_path / "memory é.db"
    assert_works(path if form is Path else form.format(path))


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg2"])
def test_every_postgres_scheme_opens(postgres_url, scheme):
    assert_works(postgres_url.replace("postgresql", scheme, 1))


def test_sqlite_is_in_wal_mode_and_fully_synchronous(tmp_path):
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("hi")
        with memory._trees.database.engine.connect() as connection:
            names = ("journal_mode", "synchronous")
            found = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names]
    assert found == ["wal", 2]


def test_a_users_engine_is_neither_reconfigured_nor_disposed(url):
    engine = create_engine(parse_url(url), pool_size=1, max_overflow=0)
    pool = engine.pool
    assert_works(engine)

    with engine.connect() as connection:
        connection.exec_driver_sql("DELETE FROM sm_sessions")
        connection.rollback()
        assert connection.exec_driver_sql("SELECT count(*) FROM sm_sessions").scalar() == 2
        if engine.name == "sqlite":
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "delete"
    assert engine.pool is pool
    engine.dispose()


@pytest.mark.parametrize("schema", ["Tenant-B", 'a"b; %s :x'])
def test_a_schema_is_quoted_and_needs_no_create_right_once_current(postgres_url, schema):
    assert_works(postgres_url, schema=schema)
    role, quoted = f"r{uuid.uuid4().hex}", schema.replace('"', '""').replace(":", r"\:")
    sql(postgres_url, f"CREATE ROLE {role} LOGIN")
    sql(postgres_url, f'GRANT USAGE ON SCHEMA "{quoted}" TO {role}')
    rights = "SELECT, INSERT, UPDATE, DELETE"
    sql(postgres_url, f'GRANT {rights} ON ALL TABLES IN SCHEMA "{quoted}" TO {role}')
    sql(postgres_url, f'GRANT USAGE ON ALL SEQUENCES IN SCHEMA "{quoted}" TO {role}')
    limited = make_url(postgres_url).set(username=role)

    assert_works(limited, schema=schema)
    assert all_rows(postgres_url) == {}
    with pytest.raises(StorageError, match="migrate --sql"):
        assert_works(limited, schema="new")


def test_pgbouncer_in_transaction_mode_works(pgbouncer, postgres_url):
    for _ in range(3):
        assert_works(pgbouncer.url_for(postgres_url), schema="pooled")


@pytest.mark.parametrize(
    ("database", "cause"),
    [
        ("mysql://host/db", "mysql"),
        ("postgresql://u:secret@host:port/db", "cannot be parsed"),
        ("sqlite://memory.db", "three slashes"),
        ("/no/such/folder/memory.db", "/no/such/folder"),
        ("", "does not name a database"),
        (None, "does not name a database"),
    ],
)
def test_a_bad_location_names_the_cause(database, cause):
    with pytest.raises(InvalidInputError, match=cause) as error:
        SessionMemory(database)
    assert "secret" not in str(error.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(MissingExtraError, match=r"\[postgres\]"):
        SessionMemory("postgresql:///unused")


def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes " * 50)

    with SessionMemory(path) as memory, pytest.raises(StorageError, match="not a database"):
        memory.session("t").append("hi")
    assert path.read_text() == "my notes " * 50


def test_a_database_from_a_newer_release_is_refused(open_memory, url):
    open_memory().session("t").append("hi")
    sql(url, "INSERT INTO sm_migrations VALUES (99, 'future')")
    before = all_rows(url)

    with pytest.raises(StorageError, match="Upgrade"):
        open_memory().session("t").append("more")
    assert all_rows(url) == before


def test_the_sql_of_released_migrations_never_changes(url):
    dialect = create_engine(parse_url(url)).dialect
    released = {
        "sqlite": {2: "b31dab8c507529d6", 3: "d0e0323cd2f95a0c"},
        "postgresql": {2: "97c0ae39e14f531e", 3: "f0a82a44dacbaf5e"},
    }

    for number, digest in released[dialect.name].items():
        script = "".join(";".join(script_of(number, dialect, None)).split())
        assert hashlib.sha256(script.encode()).hexdigest()[:16] == digest, number


def test_the_official_tables_get_a_warning_and_stay_untouched(tmp_path):
    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as connection:
        theirs = SqliteSaver(connection)
        put(theirs, thread(), ["old"])
        with pytest.warns(UserWarning, match="session-memory import"):
            assert_works(path)
        assert theirs.get_tuple(thread()).checkpoint["channel_values"]["messages"] == ["old"]


def test_one_object_serves_sync_calls_and_several_event_loops(memory):
    agent = agent_of(memory)

    async def turn():
        await agent.ainvoke({"messages": "async"}, thread())
        agent.invoke({"messages": "sync"}, thread())

    asyncio.run(turn())
    asyncio.run(turn())
    assert len(memory.session("t").transcript()) == 8


@pytest.mark.parametrize("odd", ["a\x00b", "a\ud800b"])
def test_nul_and_lone_surrogates_are_saved_as_the_serde_saves_them(open_memory, odd):
    serde = JsonPlusSerializer()
    expected = serde.loads_typed(serde.dumps_typed(odd))
    memory = open_memory(blocks=[Block("notes")])
    session = memory.session("t")
    session.write_block("notes", odd)
    agent_of(memory).invoke({"messages": HumanMessage(odd, name=odd)}, thread(note=odd))
    session.rename(odd)

    cold = open_memory(blocks=[Block("notes")])
    assert cold.session("t").transcript()[0].content == cold.sessions()[0].title == expected
    assert cold.session("t").read_block("notes") == expected
    with pytest.raises(InvalidInputError, match="NUL"):
        memory.session(odd)


def test_a_row_that_cannot_be_decoded_is_named(open_memory, url):
    open_memory().session("t").append(HumanMessage("hi", id="the-id"))
    sql(url, "UPDATE sm_blobs SET data = :junk WHERE kind = 'content'", junk=b"\x01junk")

    with pytest.raises(StorageError, match=r"sm_blobs.*the-id"):
        open_memory().session("t").transcript()


def test_a_large_result_is_stored_once_and_a_larger_one_is_refused(open_memory, url):
    memory = open_memory(max_message_bytes=3_000_000)
    session, large = memory.session("t"), hashlib.sha256().hexdigest() * 30_000
    session.append(ToolMessage(large, tool_call_id="c"))
    for _ in range(2):
        agent_of(memory).invoke({"messages": "hi"}, thread())

    assert sql(
        url, "SELECT count(*) FROM sm_blobs WHERE length(data) > 200 AND kind = 'content'"
    ) == [(1,)]
    with pytest.raises(InvalidInputError, match="max_message_bytes"):
        session.append(large * 2)
    assert len(session.transcript()) == 5


def test_a_chain_longer_than_any_page_or_recursion_limit_reads_whole(open_memory):
    said = [str(n) for n in range(12_000)]
    open_memory().session("t").append(said)

    session = open_memory().session("t")
    assert texts(session.transcript()) == texts(session.history()) == said

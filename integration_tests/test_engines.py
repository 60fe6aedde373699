"""A user's own engine, and connections that something else has wrapped or set up."""

import contextvars
import secrets
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from sqlalchemy import create_engine, event, make_url, text

from integration_tests.lists import sql
from integration_tests.relay import Relay
from integration_tests.running import PATIENCE
from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import InvalidInputError, SessionMemory, StorageError
from langchain_session_memory.storage.locations import parse_url

needs_autocommit = pytest.mark.skipif(sys.version_info < (3, 12), reason="It came in Python 3.12")


@pytest.fixture
def engine_of():
    with ExitStack() as stack:

        def make(url, **options):
            engine = create_engine(parse_url(url), **options)
            stack.callback(engine.dispose)
            return engine

        yield make


def new_role(url, options=""):
    role = f"r{secrets.token_hex(6)}"
    sql(url, f"CREATE ROLE {role} LOGIN {options}")
    sql(url, f"GRANT ALL ON SCHEMA public TO {role}")
    return role


class Traced:
    """Forwards all attributes, as the proxies of Datadog and New Relic do."""

    __class__ = psycopg.Connection

    def __init__(self, wrapped):
        vars(self)["wrapped"] = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __setattr__(self, name, value):
        setattr(self.wrapped, name, value)


@pytest.mark.parametrize("own_engine", [False, True], ids=["url", "engine"])
def test_a_wrapped_connection_works_and_is_watched(
    postgres_url, engine_of, monkeypatch, own_engine
):
    connect = psycopg.connect
    with Relay(postgres_url) as relay, monkeypatch.context() as patch:
        patch.setattr(psycopg, "connect", lambda *args, **more: Traced(connect(*args, **more)))
        url = f"{relay.url}?tcp_user_timeout=500"
        with SessionMemory(engine_of(url) if own_engine else url) as memory:
            agent_of(memory).invoke({"messages": "hi"}, thread())
            relay.go_silent()
            assert texts(memory.session("t").transcript()) == ["hi", "re: hi"]


@pytest.mark.parametrize("schema", [None, "tenant"])
def test_a_schema_translate_map_chooses_the_schema(postgres_url, engine_of, schema):
    engine = engine_of(postgres_url)
    for name in ("acme", "globex"):
        translating = engine.execution_options(schema_translate_map={schema: name})
        with SessionMemory(translating, schema=schema) as memory:
            memory.session("t").append(name)
            assert len(memory.search("acme globex")) == 1
    for name in ("acme", "globex"):
        with SessionMemory(postgres_url, schema=name) as memory:
            assert texts(memory.session("t").transcript()) == [name]


def test_a_schema_translate_map_is_refused_on_sqlite(tmp_path, engine_of):
    engine = engine_of(tmp_path / "m.db", execution_options={"schema_translate_map": {None: "a"}})
    with pytest.raises(InvalidInputError, match="schema_translate_map"):
        SessionMemory(engine)


def test_what_a_begin_event_sets_holds_for_reads_and_writes(postgres_url, engine_of, tmp_path):
    engine = engine_of(make_url(postgres_url).set(username=new_role(postgres_url)))
    tenant, looked = contextvars.ContextVar("tenant", default=""), threading.Event()

    @event.listens_for(engine, "begin")
    def set_tenant(connection):
        connection.execute(text("SELECT set_config('app.tenant', :t, true)"), {"t": tenant.get()})
        looked.set()

    def answer(_):
        for _ in range(4):  # The thread that keeps the leases looks at this one meanwhile.
            looked.clear()
            assert looked.wait(PATIENCE)
        return "Done."

    def chat(name):
        tenant.set(name)
        with memory.session(name, "ann").run() as run:
            agent_of(memory, Scripted(otherwise=answer)).invoke({"messages": name}, run.config)
        assert texts(memory.session(name).transcript()) == [name, "Done."]
        assert [hit.session_id for hit in memory.search("done")] == [name]
        assert memory.user("ann").export(tmp_path / name) == 1
        snapshot = memory._trees.database.read(lambda tx: tx.column(ids), snapshot=True)
        return [info.id for info in memory.sessions()], snapshot

    ids, mine = text("SELECT id FROM sm_sessions"), "current_setting('app.tenant', true)"
    with SessionMemory(engine) as memory, ThreadPoolExecutor(2) as pool:
        memory.sessions()
        sql(postgres_url, f"ALTER TABLE sm_sessions ADD tenant text DEFAULT {mine}")
        sql(postgres_url, f"CREATE POLICY own ON sm_sessions USING (tenant = {mine})")
        for verb in ("ENABLE", "FORCE"):
            sql(postgres_url, f"ALTER TABLE sm_sessions {verb} ROW LEVEL SECURITY")

        assert list(pool.map(chat, "ab")) == [(["a"], ["a"]), (["b"], ["b"])]
        assert memory.session("a").transcript() == []


@pytest.mark.parametrize("begins", [False, True])
def test_a_failed_write_stores_nothing_on_an_autocommit_engine(postgres_url, engine_of, begins):
    engine = engine_of(postgres_url, isolation_level="AUTOCOMMIT")
    if begins:
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("SELECT 1"))
    with SessionMemory(engine, max_message_bytes=1000) as memory:
        with pytest.raises(InvalidInputError):
            memory.session("t").append(["Hello", "x" * 2000])
        assert memory.sessions() == []
    with engine.connect() as connection:
        assert connection.connection.dbapi_connection.autocommit


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"connect_args": {"autocommit": False}}, marks=needs_autocommit),
        pytest.param({"connect_args": {"autocommit": True}}, marks=needs_autocommit),
        {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None},
        {"connect_args": {"isolation_level": None}},
        {},
    ],
    ids=str,
)
def test_a_sqlite_engine_works_in_every_mode_and_keeps_it(tmp_path, engine_of, options):
    def mode():
        with engine.connect() as connection:
            driver = connection.connection.dbapi_connection
            return getattr(driver, "autocommit", None), driver.isolation_level

    engine = engine_of(tmp_path / "m.db", **options)
    if options == {"connect_args": {"isolation_level": None}}:  # SQLAlchemy's older recipe.
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    before = mode()
    with SessionMemory(engine, max_message_bytes=1000) as memory:
        (node,) = memory.session("t").append("Hello")
        with pytest.raises(InvalidInputError):
            memory.session("lost").append("x" * 2000)
        with closing(sqlite3.connect(tmp_path / "m.db", timeout=0)) as other:
            other.execute("BEGIN EXCLUSIVE")
        memory.session("t").erase([node.id])
        assert [info.id for info in memory.sessions()] == ["t"]
    assert b"Hello" not in (tmp_path / "m.db").read_bytes()
    assert mode() == before


@pytest.mark.parametrize(
    "setting", ["SET role TO {group}", "SET track_activities TO off", "CONNECTION LIMIT 1"]
)
def test_a_long_statement_is_told_from_silence_however_the_role_is_set_up(postgres_url, setting):
    group = new_role(postgres_url)
    login = new_role(postgres_url, f"IN ROLE {group}")
    sql(postgres_url, f"ALTER ROLE {login} {setting.format(group=group)}")
    with Relay(postgres_url) as relay:
        url = make_url(f"{relay.url}?tcp_user_timeout=500").set(username=login)
        with SessionMemory(url) as memory:
            slow = text("SELECT 7 FROM pg_sleep(1.5)")
            assert memory._trees.database.write("t", lambda tx: tx.value(slow)) == 7
            if "LIMIT" not in setting:
                relay.go_silent()
                assert memory.sessions() == []


def test_the_wait_ends_though_the_server_refuses_every_question(postgres_url, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.storage.wire._MOST_REFUSALS", 2)
    login = new_role(postgres_url)
    with Relay(postgres_url) as relay:
        url = make_url(f"{relay.url}?tcp_user_timeout=500").set(username=login)
        with SessionMemory(url) as memory:
            memory.sessions()
            sql(postgres_url, f"ALTER ROLE {login} CONNECTION LIMIT 0")
            relay.go_silent()
            with pytest.raises(StorageError, match="too many connections"):
                memory.sessions()


@pytest.mark.parametrize("pooled", [False, True])
def test_only_behind_a_pooler_on_rds_do_the_limits_take_statements_of_their_own(
    postgres_url, pgbouncer, engine_of, request, pooled
):
    sql(postgres_url, "CREATE ROLE rdsadmin")
    request.addfinalizer(lambda: sql(postgres_url, "DROP ROLE rdsadmin"))
    url = pgbouncer.url_for(postgres_url) if pooled else postgres_url
    engine, sent = engine_of(url, connect_args={"prepare_threshold": None}), []
    event.listen(engine, "before_cursor_execute", lambda *call: sent.append(call[2]))
    limit = text("SHOW lock_timeout")
    for location in (engine, url):
        with SessionMemory(location) as memory:
            agent_of(memory).invoke({"messages": "hi"}, thread())
            assert memory._trees.database.write("t", lambda tx: tx.value(limit)) == "20s"
    settings = {statement.split()[1] for statement in sent if statement.startswith("SET")}
    assert settings == ({"LOCAL"} if pooled else set())
    assert any("set_config" in statement for statement in sent) != pooled


def test_a_read_that_a_deletion_tears_is_made_again_on_a_snapshot(postgres_url):
    ids = text("SELECT id FROM sm_sessions ORDER BY id")

    def read(tx):
        first = tx.column(ids)[0]
        memory.session(first).delete()
        return {name: name for name in tx.column(ids)}[first]

    with SessionMemory(postgres_url) as memory:
        for name in "ab":
            memory.session(name).append("Hello")
        assert memory._trees.database.read(read) == "b"


def test_discarding_plans_does_not_disturb_a_snapshot(postgres_url, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.storage.wire._REPLAN_EVERY", 1)
    level = text("SHOW transaction_isolation")
    with SessionMemory(postgres_url) as memory:
        read = memory._trees.database.read
        levels = {read(lambda tx: tx.value(level), snapshot=True) for _ in range(4)}
    assert levels == {"repeatable read"}

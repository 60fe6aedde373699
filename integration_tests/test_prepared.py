"""Statements are prepared on a direct connection to PostgreSQL, and never behind a pooler."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import text

from integration_tests.scripted import agent_of, texts, thread
from langchain_session_memory import SessionMemory, StorageError

PREPARED = text("SELECT count(*) FROM pg_prepared_statements")


@pytest.mark.parametrize("pooled", [False, True])
def test_only_a_direct_connection_prepares(postgres_url, pgbouncer, pooled):
    with SessionMemory(pgbouncer.url_for(postgres_url) if pooled else postgres_url) as memory:
        for question in "abc":
            agent_of(memory).invoke({"messages": question}, thread())

        count = memory._trees.database.read(lambda tx: tx.value(PREPARED))
        assert (count == 0) is pooled
        assert texts(memory.session("t").transcript())[-2:] == ["c", "re: c"]


def test_a_statement_that_could_not_be_prepared_works_later(postgres_url):
    query = text("SELECT count(*) FROM later")
    with SessionMemory(postgres_url) as memory:
        database = memory._trees.database
        for _ in range(3):
            with pytest.raises(StorageError, match='"later" does not exist'):
                database.read(lambda tx: tx.value(query))
        with psycopg.connect(postgres_url) as other:
            other.execute("CREATE TABLE later AS SELECT 1 AS n")

        assert [database.read(lambda tx: tx.value(query)) for _ in range(600)] == [1] * 600


def test_a_column_may_change_its_type_under_a_running_memory(postgres_url):
    with SessionMemory(postgres_url) as memory:
        for question in "abc":
            agent_of(memory).invoke({"messages": question}, thread())
        with psycopg.connect(postgres_url) as other:
            other.execute("ALTER TABLE sm_sessions ALTER COLUMN erasures TYPE bigint")

        memory.session("t").append("d")
        agent_of(memory).invoke({"messages": "e"}, thread())

        assert texts(memory.session("t").transcript())[-4:] == ["re: c", "d", "e", "re: e"]


def test_a_first_run_may_lose_the_race_for_its_row_at_any_default_isolation(postgres_url):
    strict = f"{postgres_url}?options=-c%20default_transaction_isolation%3Dserializable"
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with SessionMemory(strict) as memory, ThreadPoolExecutor() as pool:
        memory.session("old").rename("Old")
        with psycopg.connect(postgres_url) as other:
            other.execute("UPDATE sm_sessions SET id = 't'")
            run = pool.submit(agent_of(memory).invoke, {"messages": "a"}, thread())
            while not (run.done() or other.execute(blocked).fetchone()):
                time.sleep(0.01)

        assert texts(run.result()["messages"]) == ["a", "re: a"]

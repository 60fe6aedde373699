"""Bringing items over: from any store, from an official store's table, and from an export."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from integration_tests.command import run, sql
from integration_tests.storing import NS, OWNED, keys
from integration_tests.writing import one_database
from langchain_session_memory import InvalidInputError, SessionMemory

ANNS = ("memories", "ann")


@pytest.fixture
def memory(open_memory):
    return open_memory(groups=["tenant_id"])


@contextmanager
def official(url):
    kind = SqliteStore if url.startswith("sqlite") else PostgresStore
    with kind.from_conn_string(url.removeprefix("sqlite:///")) as store:
        store.setup()
        yield store


def everything(store):
    def utc(moment):
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    found = store.search((), limit=9999, refresh_ttl=False)
    return {(i.namespace, i.key): (i.value, utc(i.created_at), utc(i.updated_at)) for i in found}


def fill(store):
    # One batch gives them all one time, so their order is not total.
    store.batch([PutOp(ANNS, f"k{n}", {"n": n, "text": "Åse"}) for n in range(1100)])
    store.put((*ANNS, "work"), "k0", {"nested": {"list": [1, None]}})
    store.put(("files", "acme"), "/a.md", {"content": "Plan"})
    store.put(("faq",), "", {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_official_store_in_the_same_database_is_copied_with_its_times(memory, url):
    store = memory.store(OWNED)
    with official(url) as old:
        fill(old)
        assert store.import_from(old) == 1103
        assert everything(store) == everything(old)
        store.put(ANNS, "k1", {"text": "newer"})
        assert store.import_from(old) == 1103

    assert store.get(ANNS, "k1").value == {"text": "newer"}
    assert run("user", "ann", "--db", url, "--delete", "--yes").ok
    assert keys(store.search(())) in (["", "/a.md"], ["/a.md", ""])


@one_database
async def test_an_async_store_is_copied_and_gets_the_default_ttl(memory, url):
    store = memory.store(OWNED, ttl={"default_ttl": 60})
    async with AsyncSqliteStore.from_conn_string(":memory:") as old:
        await old.aput(ANNS, "k", {"text": "Tea"})
        assert await store.aimport_from(old) == 1

    assert store.get(ANNS, "k").value == {"text": "Tea"}
    assert sql(url, "SELECT ttl FROM sm_items") == [(3600 * 10**6,)]


@one_database
def test_an_item_that_cannot_be_stored_is_named_and_stops_no_other(memory):
    old, store = InMemoryStore(), memory.store([])
    old.put(NS, "bad", {"value": object()})
    old.put(NS, "good", {})

    with pytest.raises(InvalidInputError, match=r"1 of the items .* item 'bad'"):
        store.import_from(old)
    assert keys(store.search(NS)) == ["good"]
    with pytest.raises(InvalidInputError, match="not a store"):
        store.import_from("store.db")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_reads_an_official_stores_table_with_its_expiry(memory, url):
    with official(url) as old:
        fill(old)
        old.put(NS, "brief", {}, ttl=60)
        expected = everything(old)
        old.put(NS, "expired", {}, ttl=1e-5)

    said = run("import", url, "--db", url).ok
    assert "Imported 1,104 items" in said and "No owner is named for 1,104" in said
    assert everything(memory.store([])) == expected
    assert sql(url, "SELECT key FROM sm_items WHERE expires_at IS NOT NULL") == [("brief",)]

    assert run("import", url, "--db", url, "--owned", "files.{user_id}").ok  # A mistake.
    owned = "--owned", "memories.{user_id}", "--owned", "files.{tenant_id}"
    assert "No owner is named for 2 " in run("import", url, "--db", url, *owned).ok
    assert len(run("user", "ann", "--db", url, "--json").json["items"]) == 1101
    assert len(run("group", "tenant_id", "acme", "--db", url, "--json").json["items"]) == 1
    assert run("user", "acme", "--db", url, "--json").json["items"] == []


def test_items_read_the_same_after_export_and_import(memory, url, tmp_path):
    with SessionMemory(source := tmp_path / "old.db", groups=["tenant_id"]) as old:
        store = old.store(OWNED)
        store.put(ANNS, "odd", {"at": datetime(2020, 1, 1, tzinfo=UTC), "raw": b"\xff", 1: {2}})
        store.put(("files", "acme"), "/a.md", {"title": "Plan", "text": "Tea"}, ["title"], ttl=60)
        expected = everything(store)
    assert not run("export", "--db", source, "-o", path := tmp_path / "all.jsonl").ok

    assert "Imported 2 items" in run("import", path, "--db", url).ok
    assert run("export", "--db", url).ok == path.read_text(encoding="utf-8")
    assert everything(memory.store([])) == expected
    assert memory.store([]).search((), query="tea") == []


def test_an_import_neither_replaces_nor_takes_another_owners_item(memory, url, tmp_path):
    memory.store(lambda _: {"tenant_id": "acme"}).put(NS, "k", {"of": "acme"})
    with SessionMemory(tmp_path / "old.db", groups=["tenant_id"]) as old:
        old.store(lambda _: {"tenant_id": "globex"}).put(NS, "k", {"of": "globex"})
        old.group("tenant_id", "globex").export(path := tmp_path / "globex.jsonl")

    assert run("import", path, "--db", url).ok
    (item,) = run("group", "tenant_id", "acme", "--db", url, "--json").json["items"]
    assert item["value"] == {"of": "acme"}


def test_an_expired_item_here_gives_way_to_an_older_one(memory):
    old, store = InMemoryStore(), memory.store([])
    old.put(NS, "k", {"text": "old"})
    store.put(NS, "k", {"text": "expired"}, ttl=0)

    assert store.import_from(old) == 1
    assert store.get(NS, "k").value == {"text": "old"}

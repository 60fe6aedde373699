"""The store as LangGraph's interface describes it: items, filters, namespaces, batches and TTL."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import pytest
from langchain_core.messages import HumanMessage
from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    PutOp,
    SearchOp,
)
from langgraph.store.memory import InMemoryStore

from integration_tests.command import run, sql
from integration_tests.running import until
from integration_tests.storing import NS, keys
from integration_tests.writing import one_database
from langchain_session_memory import InvalidInputError, StorageError
from langchain_session_memory.store import batch as batch_module
from langchain_session_memory.store import store as store_module
from langchain_session_memory.times import now


@pytest.fixture
def store(memory):
    return memory.store([])


@pytest.fixture
def wait(monkeypatch):
    """Moves the store's clock on by some minutes."""
    ahead = [0]
    for module in (batch_module, store_module):
        monkeypatch.setattr(module, "now", lambda: now() + sum(ahead) * 60 * 10**6)
    return ahead.append


def test_an_item_reads_back_as_the_serde_gives_it_and_keeps_its_first_time(open_memory):
    value = {"text": "NUL \x00 部署", "at": datetime(2020, 1, 1, tzinfo=UTC), "raw": b"\xff"}
    value["said"] = HumanMessage("Hi")
    store = open_memory().store([])
    store.put(NS, "k", {"old": True})
    first = store.get(NS, "k")
    store.put(NS, "k", value)

    item = open_memory().store([]).get(NS, "k")
    assert (item.namespace, item.key, item.value) == (NS, "k", value)
    assert item.created_at == first.created_at == first.updated_at < item.updated_at
    *_, anew = store.batch([PutOp(NS, "k", None), PutOp(NS, "k", {}), GetOp(NS, "k")])
    assert anew == store.get(NS, "k") and anew.created_at > item.updated_at
    store.delete(NS, "k")
    assert (store.get(NS, "k"), store.list_namespaces()) == (None, [])


async def test_one_object_serves_sync_and_async_callers(store):
    await asyncio.gather(*(store.aput(NS, f"k{n}", {"n": n}) for n in range(20)))
    await store.adelete(NS, "k0")

    assert store.get(NS, "k1") == await store.aget(NS, "k1")
    assert len(await store.asearch(NS, filter={"n": {"$lt": 5}})) == 4
    assert await store.alist_namespaces() == [NS]


def test_changing_a_value_changes_nothing_that_is_stored_or_cached(store):
    store.put(NS, "k", value := {"tags": ["a"]})
    value["tags"].append("given")
    store.search(NS, filter={"tags": ["a"]})[0].value["tags"].append("found")

    assert store.search(NS, filter={"tags": ["a"]})[0].value == {"tags": ["a"]}


def test_a_search_sees_what_another_process_has_changed(open_memory):
    one, other = open_memory().store([]), open_memory().store([])
    one.put(NS, "a", {"drink": "tea"})
    one.put(NS, "b", {"drink": "tea"})
    assert len(one.search(NS, query="tea", filter={"drink": "tea"})) == 2

    other.put(NS, "a", {"drink": "coffee"})
    other.delete(NS, "b")
    other.put(NS, "c", {"drink": "tea"})
    assert (
        keys(one.search(NS, filter={"drink": "tea"})) == keys(one.search(NS, query="tea")) == ["c"]
    )


VALUES = {
    "nine": {"n": 9, "s": "9", "user": {"name": "Ann", "age": 30}, "tags": ["a", "b"]},
    "ten": {"n": 10.0, "s": "10", "user": {"name": "Bob"}, "on": True, "day": date(2024, 5, 1)},
    "text": {"n": "11", "on": 1, "none": None, "it's.a key": 1},
    "empty": {},
}


def test_filters_compare_as_json_does(store):
    store.batch([PutOp(NS, key, value) for key, value in VALUES.items()])
    for wanted, expected in [
        ({}, "empty nine ten text"),
        ({"n": 10}, "ten"),
        ({"n": {"$gt": 9}}, "ten"),
        ({"n": {"$gte": 9, "$lt": 10}}, "nine"),
        ({"n": {"$lte": "2"}}, "text"),
        ({"s": {"$gt": "10"}}, "nine"),
        ({"n": {"$ne": 9}}, "empty ten text"),
        ({"on": True}, "ten"),
        ({"on": {"$gte": 1}}, "text"),
        ({"none": None}, "text"),
        ({"none": {"$ne": None}}, "empty nine ten"),
        ({"user": {"name": "Ann"}}, "nine"),
        ({"user": {"$eq": {"name": "Ann"}}}, ""),
        ({"user": {"age": {"$gt": 18}}, "n": 9}, "nine"),
        ({"user.name": "Bob"}, "ten"),
        ({"user.age": {"$ne": 30}}, "empty ten text"),
        ({"user": {"age": {"$ne": 30}}}, "empty ten text"),
        ({"user": {}}, "nine ten"),
        ({"it's.a key": 1}, "text"),
        ({"tags": ("a", "b")}, "nine"),
        ({"tags": ["a"]}, ""),
        ({"day": {"$lt": date(2025, 1, 1)}}, "ten"),
        ({"n": float("nan")}, ""),
    ]:
        assert sorted(keys(store.search(NS, filter=wanted))) == expected.split(), wanted


@pytest.mark.parametrize("wanted", [None, {"even": True}])
def test_pages_are_last_updated_first_and_miss_nothing(store, wanted):
    store.batch([PutOp((*NS, f"part{n % 3}"), f"k{n}", {"even": n % 2 == 0}) for n in range(300)])
    store.put((*NS, "part0"), "k0", {"even": True})

    pages = (store.search(NS, filter=wanted, limit=70, offset=n) for n in range(0, 350, 70))
    order = ["k0", *(f"k{n}" for n in range(299, 0, -1) if not (wanted and n % 2))]
    assert [key for page in pages for key in keys(page)] == order


def test_a_prefix_is_whole_labels_and_no_pattern(store):
    for namespace in [
        ("a",),
        ("a", "b"),
        ("ab",),
        ("a-",),
        ("a/",),
        ("A",),
        ("%",),
        ("\U0010ffff",),
    ]:
        store.put(namespace, "k", {})

    assert {item.namespace for item in store.search(("a",))} == {("a",), ("a", "b")}
    assert [item.namespace for item in store.search(("%",))] == [("%",)]
    assert len(store.search(())) == 8


def test_namespaces_are_listed_as_langgraphs_own_store_lists_them(store):
    rng, model = random.Random(1), InMemoryStore()

    def labels(*more):
        return tuple(rng.choices(["a", "a-", "b", "é", *more], k=rng.randint(1, 4)))

    for namespace in (labels() for _ in range(60)):
        for target in (store, model):
            target.put(namespace, "k", {})
    for _ in range(100):
        asked = {
            "prefix": labels("*")[:2],
            "suffix": labels("*")[:2],
            "max_depth": rng.randint(1, 3),
        }
        asked |= {"limit": rng.randint(0, 9), "offset": rng.randint(0, 3)}
        asked = dict(rng.sample(sorted(asked.items()), rng.randint(0, 4)))
        assert store.list_namespaces(**asked) == model.list_namespaces(**asked), asked


def test_a_batch_gives_what_its_operations_give_one_by_one(open_memory):
    rng, store = random.Random(2), open_memory().store([])

    def operation(root, state):
        rng.setstate(state)
        namespace, key = (root, rng.choice("ab")), rng.choice("xyz")
        value = {"text": rng.choice(["tea", "coffee"])}
        return rng.choice(
            [
                *[PutOp(namespace, key, value)] * 3,
                PutOp(namespace, key, None),
                GetOp(namespace, key),
                SearchOp((root,), limit=2, offset=rng.randint(0, 1)),
                SearchOp((root,), filter=value),
                SearchOp(namespace, query="tea"),
                ListNamespacesOp((MatchCondition("prefix", (root,)),)),
            ]
        )

    def plain(result):
        if isinstance(result, list):
            return list(map(plain, result))
        if hasattr(result, "key"):
            return result.namespace[1:], result.key, result.value
        return result and result[1:]

    for _ in range(12):
        together, apart = [], []
        for _ in range(10):
            state = rng.getstate()
            together.append(operation("together", state))
            apart += store.batch([operation("apart", state)])
        assert plain(store.batch(together)) == plain(apart)


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (PutOp("notes", "k", {}), "A namespace is a tuple"),
        (PutOp((), "k", {}), "cannot be empty"),
        (GetOp(("a.b",), "k"), "periods"),
        (SearchOp(("a", 1)), "must be strings"),
        (PutOp(("a\x00",), "k", {}), "NUL"),
        (PutOp(("\ud800",), "k", {}), "surrogate"),
        (PutOp(("a" * 1024,), "k", {}), "longer than"),
        (PutOp(NS, "k" * 1025, {}), "longer than"),
        (GetOp(NS, "\x00"), "NUL"),
        (PutOp(NS, "k", ["a"]), "must be a dict"),
        (PutOp(NS, "k", {"a": object()}), "cannot store the value of item 'k'"),
        (PutOp(NS, "k", {"a": "x" * 2000}), "max_message_bytes"),
        (PutOp(NS, "k", {}, index="text"), "list of paths"),
        (PutOp(NS, "k", {}, ttl=float("nan")), "minutes"),
        (SearchOp(NS, filter="a"), "A filter is a dict"),
        (SearchOp(NS, filter={"a": {"$in": [1]}}), r"Unsupported operator '\$in'"),
        (SearchOp(NS, filter={"a": {"$gt": None}}), "takes a number"),
        (SearchOp(NS, filter={"a": {"$gt": 1, "b": 2}}), "Invalid filter key"),
        (SearchOp(NS, filter={"$or": []}), "Invalid filter key"),
        (SearchOp(NS, limit=-1), "limit"),
        (SearchOp(NS, query=5), "A query is text"),
        ("get", "not an operation"),
    ],
)
@one_database
def test_a_bad_operation_is_named_and_its_batch_writes_nothing(open_memory, op, cause):
    store = open_memory(max_message_bytes=1000).store([])

    with pytest.raises(InvalidInputError, match=cause):
        store.batch([PutOp(NS, "good", {}), op])
    assert store.search(()) == []


@one_database
def test_a_bad_namespace_is_also_langgraphs_error(store):
    with pytest.raises(InvalidNamespaceError):
        store.batch([GetOp(("",), "k")])


def test_a_batch_that_meets_a_damaged_row_writes_nothing_and_check_names_the_row(store, url):
    store.put(NS, "damaged", {})
    sql(url, "UPDATE sm_items SET data = :data", data=b"\x09")

    with pytest.raises(StorageError, match="row 1 of sm_items"):
        store.batch([PutOp(NS, "good", {}), GetOp(NS, "damaged")])
    assert store.get(NS, "good") is None
    assert "row 1 of sm_items" in run("check", "--db", url).out


def test_batches_that_write_the_same_items_at_once_each_land_whole(open_memory):
    stores = [open_memory().store([]) for _ in range(4)]

    def write(number):
        names = random.Random(number).sample(range(8), 8)
        stores[number % 4].batch([PutOp(NS, f"k{name}", {"by": number}) for name in names])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(24)))
    assert len({item.value["by"] for item in stores[0].search(NS)}) == 1


def test_an_expired_item_is_gone_before_any_sweep_and_its_key_starts_anew(memory, wait):
    store = memory.store([], ttl={"default_ttl": 10})
    store.put(NS, "brief", {"text": "tea"})
    store.put(("kept",), "kept", {}, ttl=None)
    first = store.get(NS, "brief")
    wait(11)

    assert store.get(NS, "brief") is None
    assert store.search(NS) == store.search(NS, query="tea") == []
    assert store.list_namespaces() == [("kept",)]
    store.put(NS, "brief", {})
    assert store.get(NS, "brief").created_at > first.created_at


@pytest.mark.parametrize(
    ("config", "left"), [(None, ["found", "got"]), ({"refresh_on_read": False}, [])]
)
def test_a_read_refreshes_only_what_it_returns(memory, wait, config, left):
    store = memory.store([], ttl=config)
    for key in ("got", "found", "peeked", "unread"):
        store.put(NS, key, {"name": key}, ttl=10)
    wait(6)
    store.get(NS, "got")
    store.search(NS, filter={"name": "found"})
    store.get(NS, "peeked", refresh_ttl=False)
    wait(6)

    assert store.sweep_ttl() == 4 - len(left)
    assert keys(store.search(NS)) == left


def test_expired_items_are_swept_with_no_call_also_after_a_restart(open_memory, url, wait):
    open_memory().store([]).batch([PutOp(NS, f"k{n}", {}, ttl=n or None) for n in range(1200)])
    store = open_memory().store([], ttl={"sweep_interval_minutes": 0.001})
    wait(2000)

    until(lambda: sql(url, "SELECT count(*) FROM sm_items") == [(1,)])
    assert keys(store.search(NS)) == ["k0"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ttl": 5}, "ttl is a dict"),
        ({"ttl": {"default": 5}}, "default_ttl"),
        ({"ttl": {"default_ttl": "5"}}, "minutes"),
        ({"index": {"dims": 3}}, '"embed"'),
        ({"index": {"embed": len, "fields": 5}}, "list of paths"),
        ({"index": {"embed": len, "distance_type": "l2"}}, "cosine"),
    ],
)
@one_database
def test_a_bad_setting_is_named(memory, settings, cause):
    with pytest.raises(InvalidInputError, match=cause):
        memory.store([], **settings)

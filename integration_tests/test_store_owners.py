"""Whose an item is: what a run reaches, and what goes with a user or a group."""

import json
from dataclasses import dataclass
from urllib.parse import unquote

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StoreBackend
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.config import get_config, get_store
from langgraph.store.base import PutOp
from langmem import create_manage_memory_tool, create_search_memory_tool
from sqlalchemy import create_engine

from integration_tests.command import run
from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.storing import OWNED, Meanings, in_run, keys
from integration_tests.writing import one_database
from langchain_session_memory import InvalidInputError, NotFoundError, OwnershipError, SessionMemory

ANN = {"user_id": "ann", "tenant_id": "acme"}
PLACES = {
    "faq": ("faq",),
    "anns": ("memories", "ann", "work"),
    "bobs": ("memories", "bob"),
    "acmes": ("files", "acme"),
    "globexs": ("files", "globex"),
}


@pytest.fixture
def memory(open_memory):
    return open_memory(groups=["tenant_id"])


@pytest.fixture
def elsewhere(open_memory):
    """Makes a store of another process."""
    return lambda owned: open_memory(groups=["tenant_id", "project"]).store(owned)


def filled(store):
    store.batch([PutOp(place, key, {"text": f"tea of {key}"}) for key, place in PLACES.items()])
    return store


def reached(store):
    """The keys that each way of reading gives, which must agree."""
    got = [key for key, place in PLACES.items() if store.get(place, key)]
    listed = [key for key, place in PLACES.items() if place in store.list_namespaces()]
    paged = [key for n in range(5) for key in keys(store.search((), limit=1, offset=n))]
    filtered = keys(store.search((), filter={"text": {"$gt": ""}}))
    ways = got, listed, paged, filtered, keys(store.search((), query="tea"))
    assert all(sorted(way) == sorted(got) for way in ways), ways
    return got


@pytest.mark.parametrize(
    ("written_with", "read_with"), [(OWNED, OWNED), (OWNED, []), ([], OWNED)], ids=str
)
def test_in_a_run_the_items_of_others_do_not_exist(memory, elsewhere, written_with, read_with):
    filled(elsewhere(written_with))
    store = memory.store(read_with)

    assert in_run(memory, lambda: reached(store), **ANN) == ["faq", "anns", "acmes"]
    assert in_run(memory, lambda: reached(store), "u", user_id="bob") == ["faq", "bobs"]
    assert in_run(memory, lambda: reached(store), "v", tenant_id="acme") == ["faq", "acmes"]
    for key in ("bobs", "globexs"):
        for value in ({"text": "mine"}, None):
            ops = [PutOp(("faq",), "new", {}), PutOp(PLACES[key], key, value)]
            with pytest.raises(OwnershipError, match="does not name"):
                in_run(memory, lambda ops=ops: store.batch(ops), **ANN)
    assert reached(store) == list(PLACES)


@one_database
def test_a_search_by_meaning_sends_no_other_owners_text_to_the_model(memory):
    filled(memory.store(OWNED))
    store = memory.store(OWNED, index={"embed": (model := Meanings()), "fields": ["text"]})

    assert in_run(memory, lambda: reached(store), user_id="bob") == ["faq", "bobs"]
    assert sorted(model.seen) == ["tea of bobs", "tea of faq"]


@one_database
def test_a_run_that_names_nobody_acts_for_its_sessions_owner(memory):
    store = filled(memory.store(OWNED))
    memory.session("t", "ann", {"tenant_id": "acme"}).append("Hello")

    assert in_run(memory, lambda: reached(store)) == ["faq", "anns", "acmes"]
    assert in_run(memory, lambda: reached(store), "nobodys") == list(PLACES)


@one_database
def test_under_require_user_a_run_must_name_everyone_and_the_program_need_not(open_memory):
    store = filled(open_memory(groups=["tenant_id"], require_user=True).store(OWNED))
    chain = RunnableLambda(lambda _: reached(store))

    for named, cause in (({}, "no user"), ({"user_id": "ann"}, "no tenant_id")):
        with pytest.raises(OwnershipError, match=cause):
            chain.invoke("go", {"configurable": named})
    assert chain.invoke("go", {"configurable": ANN}) == ["faq", "anns", "acmes"]
    assert reached(store) == list(PLACES)


@dataclass
class Context:
    user_id: str
    tenant_id: str


async def test_an_async_run_is_named_by_its_context(memory):
    @tool
    async def look():
        """List the items."""
        return str(sorted(keys(await get_store().asearch(()))))

    store, model = filled(memory.store(OWNED)), Scripted(replies=[calling("look")])
    agent = agent_of(memory, model, [look], store=store, context_schema=Context)
    state = await agent.ainvoke({"messages": "Look"}, thread(), context=Context("bob", "acme"))

    assert state["messages"][2].text == "['acmes', 'bobs', 'faq']"


@pytest.mark.parametrize(
    ("owned", "namespace", "owner"),
    [
        ([("{user_id}",)], ("ann", "x"), {"user_id": "ann"}),
        ([("*", "user_{user_id}")], ("x", "user_ann"), {"user_id": "ann"}),
        ([("a", "{user_id}")], ("a",), {}),
        ([("a", "{tenant_id}", "{user_id}")], ("a", "acme"), {"tenant_id": "acme"}),
        ([("{user_id}", "a")], ("faq",), {}),
        ([("a+", "{user_id}")], ("aa", "ann"), {}),
        ([("{tenant_id}",), ("*", "{user_id}")], ("acme", "ann"), ANN),
        (lambda labels: {"user_id": unquote(labels[0])}, ("a%2Eb",), {"user_id": "a.b"}),
        (lambda labels: None, ("ann",), {}),
    ],
)
@one_database
def test_patterns_and_functions_name_the_owner(memory, url, owned, namespace, owner):
    memory.store(owned).put(namespace, "k", {})

    line = json.loads(run("export", "--db", url).ok)
    assert {"user_id": line["user_id"], **line["groups"]} == {"user_id": None} | owner


@pytest.mark.parametrize(
    ("owned", "cause"),
    [
        (("memories", "{user_id}"), "list of namespace prefixes"),
        ([("memories", "user_id")], "key in braces"),
        ([("a.b", "{user_id}")], "no dot"),
        ([("{org_id}",)], "'org_id' is not among the keys"),
        ([("{user_id}", "{user_id}")], "each key once"),
        ([("{tenant_id}:{user_id}",)], "one key to a label"),
        ("", "list of namespace prefixes"),
        (lambda labels: labels[1], r"function failed on \('a',\): IndexError"),
        (None, "list of namespace prefixes"),
        (lambda labels: "ann", "Give a dict"),
        (lambda labels: {"user": "ann"}, "'user' is not among the keys"),
    ],
)
@one_database
def test_a_bad_pattern_is_named(memory, owned, cause):
    with pytest.raises(InvalidInputError, match=cause):
        memory.store(owned).put(("a",), "k", {})


@pytest.mark.parametrize("written_with", [OWNED, []], ids=["with patterns", "without"])
async def test_items_go_with_their_user_or_their_group(
    memory, elsewhere, url, tmp_path, written_with
):
    filled(elsewhere(written_with))
    store = memory.store(OWNED)

    await memory.group("tenant_id", "globex").aexport(path := tmp_path / "globex.jsonl")
    assert json.loads(path.read_text())["value"]["data"] == {"text": "tea of globexs"}
    await memory.adelete_user("ann")
    await memory.group("tenant_id", "acme").adelete()
    assert reached(store) == ["faq", "bobs", "globexs"]
    assert b"anns" not in stored_bytes(url) and b"acmes" not in stored_bytes(url)


def test_the_command_shows_and_deletes_items_without_the_patterns(memory, elsewhere, url):
    store = filled(memory.store(OWNED))
    elsewhere([]).put(PLACES["anns"], "anns", {"text": "tea \x1b[2J again"})

    shown = run("user", "ann", "--db", url).ok
    assert "memories.ann.work" in shown and "again" in shown and "\x1b" not in shown
    listed = run("group", "tenant_id", "acme", "--db", url, "--json").json["items"]
    assert [(item["key"], item["value"]) for item in listed] == [
        ("acmes", {"text": "tea of acmes"})
    ]
    assert "0 blocks, 1 item" in run("user", "ann", "--db", url, "--delete", "--yes").ok
    for mistyped in (("tenant", "acme"), ("tenant_id", "Acme")):
        assert "Nothing is stored" in run("group", *mistyped, "--db", url, "--delete", "-y").error
        assert (
            "Nothing is stored" in run("export", "--group", "=".join(mistyped), "--db", url).error
        )
    assert run("group", "tenant_id", "acme", "--db", url, "--delete", "--yes").ok
    assert reached(store) == ["faq", "bobs", "globexs"]


@pytest.mark.parametrize("key", ANN)
def test_a_run_whose_owner_is_deleted_meanwhile_puts_nothing_back(memory, open_memory, key):
    store, other = memory.store(OWNED), open_memory(groups=["tenant_id"])

    def late():
        (other.user("ann") if key == "user_id" else other.group(key, "acme")).delete()
        store.batch([PutOp(PLACES[name], name, {}) for name in ("anns", "acmes")])

    with pytest.raises(NotFoundError, match="deleted or cleared"):
        in_run(memory, late, **ANN)
    assert store.search(()) == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_langmems_tools_keep_and_find_a_users_memories(memory, is_async):
    # The search covers all users' namespaces, so only ownership keeps them apart.
    tools = [
        create_manage_memory_tool(("memories", "{user_id}")),
        create_search_memory_tool("memories"),
    ]
    store = memory.store(OWNED)

    async def call(user, name, **args):
        agent = agent_of(memory, Scripted(replies=[calling(name, **args)]), tools, store=store)
        given = {"messages": "Go"}, thread(user, user_id=user)
        state = await agent.ainvoke(*given) if is_async else agent.invoke(*given)
        return state["messages"][-2].text

    for user, content in (("ann", "Drives a Volvo"), ("ann", "Likes tea"), ("bob", "Sold a Volvo")):
        await call(user, "manage_memory", content=content)
    (found,) = json.loads(await call("ann", "search_memory", query="volvo"))
    assert found["value"] == {"content": "Drives a Volvo"}
    await call("ann", "manage_memory", action="delete", id=found["key"])
    assert await call("ann", "search_memory", query="volvo") == "[]"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_deep_agent_keeps_a_tenants_files_in_the_store(memory, is_async):
    store = memory.store(OWNED)
    backend = StoreBackend(namespace=lambda _: ("files", get_config()["configurable"]["tenant_id"]))
    store.batch([PutOp(("files", "acme"), f"/old/{n}.md", {"content": "old"}) for n in range(150)])

    async def results(user, tenant, *calls):
        model = Scripted(replies=list(calls))
        agent = create_deep_agent(
            model, backend=backend, store=store, checkpointer=memory.checkpointer
        )
        given = {"messages": "Go"}, thread(user, user_id=user, tenant_id=tenant)
        state = await agent.ainvoke(*given) if is_async else agent.invoke(*given)
        return [message.text for message in state["messages"] if message.type == "tool"]

    edit = calling("edit_file", file_path="/plan.md", old_string="May", new_string="June")
    await results(
        "ann", "acme", calling("write_file", file_path="/plan.md", content="In May"), edit
    )
    read, listed = calling("read_file", file_path="/plan.md"), calling("ls", path="/old")
    text, names = await results("bob", "acme", read, listed)
    assert "In June" in text and names.count(".md") == 150
    assert "not found" in (await results("cy", "globex", read))[0]


@one_database
def test_what_a_run_reads_does_not_grow_with_the_items_of_others(memory):
    store, steps = filled(memory.store(OWNED)), []
    chain = RunnableLambda(lambda _: reached(store))

    def cost():
        steps.clear()
        chain.invoke("go", {"configurable": ANN})
        return len(steps)

    with memory._trees.database.engine.connect() as connection:
        connection.connection.set_progress_handler(lambda: steps.append(1), 1)
    before = cost()
    store.batch([PutOp(("memories", f"user{n % 50}"), f"k{n}", {}) for n in range(2000)])
    assert 0 < cost() < 1.1 * before


@one_database
def test_a_second_store_of_the_memory_keeps_to_the_patterns_of_the_first(memory, url):
    memory.store(OWNED)
    cache = filled(memory.store([], ttl={"default_ttl": 60}))

    assert in_run(memory, lambda: reached(cache), **ANN) == ["faq", "anns", "acmes"]
    assert len(run("user", "bob", "--db", url, "--json").json["items"]) == 1


@pytest.mark.parametrize("inner", ["runnable", "graph"])
@one_database
def test_what_a_node_calls_with_a_config_of_its_own_still_acts_for_the_run(memory, inner):
    store = filled(memory.store(OWNED))

    def call():
        if inner == "graph":
            return in_run(memory, lambda: reached(store), "helper")
        return RunnableLambda(lambda _: reached(store)).invoke("go", {"configurable": {"k": 1}})

    assert in_run(memory, call, **ANN) == ["faq", "anns", "acmes"]


@one_database
def test_a_chain_acts_for_the_user_of_its_history_or_its_session(open_memory):
    lax, strict = (open_memory(groups=["tenant_id"], require_user=flag) for flag in (False, True))
    history = strict.chat_history("t", "ann", {"tenant_id": "acme"})
    history.add_user_message("Hello")

    for memory, named in ((strict, {"message_history": history}), (lax, {"session_id": "t"})):
        store = filled(memory.store(OWNED))
        chain = RunnableLambda(lambda _, store=store: reached(store))
        assert chain.invoke("go", {"configurable": named}) == ["faq", "anns", "acmes"]


def test_a_put_that_knows_fewer_groups_leaves_the_item_in_all(memory, elsewhere, url):
    place = ("files", "acme", "p1")
    elsewhere([("files", "{tenant_id}", "{project}")]).put(place, "k", {})
    memory.store(OWNED).put(place, "k", {"text": "new"})

    assert "1 item" in run("group", "project", "p1", "--db", url, "--delete", "--yes").ok


@one_database
def test_a_function_that_fails_on_a_foreign_namespace_stops_no_deletion(memory, elsewhere):
    other = filled(elsewhere([]))
    memory.store(lambda labels: {"user_id": labels[1]})
    memory.delete_user("bob")

    assert reached(other) == ["faq", "anns", "acmes", "globexs"]


@one_database
def test_a_run_that_acts_for_a_deleted_owner_does_not_become_the_programs(memory):
    store = filled(memory.store(OWNED))
    memory.session("t", "ann").append("Hello")

    with pytest.raises(NotFoundError, match="deleted or cleared"):
        in_run(memory, lambda: memory.delete_user("ann") or store.search(()))


def test_it_all_works_on_an_engine_of_the_users_and_in_a_schema(url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    schema = None if url.startswith("sqlite") else "Tenant-B"
    with SessionMemory(engine, schema=schema, groups=["tenant_id"]) as memory:
        store = filled(
            filled(memory.store(OWNED, index={"embed": Meanings()}, ttl={"default_ttl": 9}))
        )
        assert in_run(memory, lambda: reached(store), **ANN) == ["faq", "anns", "acmes"]
        assert store.import_from(store) == 5 and store.sweep_ttl() == 0
        assert [info.id for info in memory.group("tenant_id", "acme").sessions()] == ["t"]
        memory.group("tenant_id", "acme").delete()
        assert reached(store) == ["faq", "anns", "bobs", "globexs"]
    engine.dispose()

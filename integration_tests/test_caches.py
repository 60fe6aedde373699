"""What a process keeps saves it work, and never changes an answer."""

import gc
import threading
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph, add_messages
from sqlalchemy import MetaData, create_engine

from benchmarks.proxy import Proxy
from integration_tests.command import run
from integration_tests.lists import put, sql
from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import SessionMemory
from langchain_session_memory.storage.locations import parse_url


class Counting(JsonPlusSerializer):
    dumped = loaded = 0

    def dumps_typed(self, obj):
        typed = super().dumps_typed(obj)
        self.dumped += len(typed[1])
        return typed

    def loads_typed(self, data):
        self.loaded += len(data[1])
        return super().loads_typed(data)


class State(TypedDict):
    messages: Annotated[list, add_messages]
    files: dict


def steps(memory, *nodes):
    graph = StateGraph(State).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    return graph.add_edge(START, "n0").compile(checkpointer=memory.checkpointer)


def work(state):
    return {"messages": [("ai", "Working.")]}


def test_a_large_channel_is_serialized_only_when_it_changes(open_memory):
    def edit_in_place(state):
        state["files"]["a"].append("more")

    serde, size = Counting(), 200_000
    graph = steps(open_memory(serde=serde), *[work] * 10, edit_in_place, *[work] * 10)
    graph.invoke({"messages": "hi", "files": {"a": ["x" * size]}}, thread(), durability="sync")

    # The input, its write, up to two steps before the value is known, and the edit.
    assert serde.dumped < 6 * size
    history = steps(open_memory(), work).get_state_history(thread())
    lengths = [len(state.values["files"]["a"]) for state in history if "files" in state.values]
    assert lengths == [2] * 11 + [1] * 11


@pytest.mark.parametrize("pruner", ["same", "other"])
def test_a_large_value_that_was_pruned_is_stored_again(open_memory, pruner):
    memory, files = open_memory(), {"a": "x" * 20_000}
    graph = steps(memory, work, work)
    graph.invoke({"messages": "hi", "files": files}, thread())
    graph.invoke({"messages": "hi", "files": {}}, thread())
    (memory if pruner == "same" else open_memory()).prune_checkpoints()
    graph.update_state(thread(), {"files": files})

    assert steps(open_memory(), work).get_state(thread()).values["files"] == files


def test_a_window_larger_than_the_cache_is_kept_only_while_a_run_holds_it(open_memory):
    serde, size = Counting(), 1_000_000
    memory = open_memory(serde=serde, cache_bytes=size // 2)
    memory.session("t").append([HumanMessage(str(n) * (size // 10)) for n in range(10)])
    graph, serde.dumped = steps(memory, *[work] * 10), 0

    for _ in range(2):
        serde.loaded = 0
        graph.invoke({"messages": "Go on."}, thread())
        assert size < serde.loaded + serde.dumped < 2.5 * size
        gc.collect()
        assert not memory._trees.caches.windows._oversized


def test_a_turn_after_another_workers_decodes_only_what_that_added(open_memory):
    serde = Counting()
    ours, theirs = agent_of(open_memory(serde=serde)), agent_of(open_memory())
    ours.invoke({"messages": ["x" * 100_000, "first"]}, thread())
    theirs.invoke({"messages": "second"}, thread())
    serde.loaded = 0

    said = ours.invoke({"messages": "third"}, thread())["messages"]

    assert texts(said[-4:]) == ["second", "re: second", "third", "re: third"]
    assert serde.loaded < 20_000


def rows_of(url):
    """A function that puts the database back as it is now, as promoting a late standby would."""
    engine, tables = create_engine(parse_url(url)), MetaData()
    tables.reflect(engine, only=lambda name, _: "index" not in name)
    with engine.begin() as connection:
        saved = {t: connection.execute(t.select()).mappings().all() for t in tables.sorted_tables}

    def restore():
        with engine.begin() as connection:
            for table, rows in saved.items():
                connection.execute(table.delete())
                if rows:
                    connection.execute(table.insert(), rows)
        engine.dispose()

    return restore


@pytest.mark.parametrize("others", [0, 1, 2])
def test_messages_that_a_failover_lost_are_not_served_from_the_cache(open_memory, url, others):
    ours, lost = agent_of(open_memory()), HumanMessage("lost", id="lost")
    ours.invoke({"messages": "kept"}, thread())
    fail_over = rows_of(url)
    ours.invoke({"messages": lost}, thread())
    fail_over()
    for _ in range(others):
        agent_of(open_memory()).invoke({"messages": "theirs"}, thread())

    expected = ["kept", "re: kept", *["theirs", "re: theirs"] * others]
    assert texts(ours.get_state(thread()).values["messages"]) == expected
    ours.invoke({"messages": lost}, thread())
    assert texts(open_memory().session("t").transcript()) == [*expected, "lost", "re: lost"]


def test_a_large_tool_argument_is_stored_once_and_erased_with_its_message(open_memory, url):
    @tool
    def save(text: str) -> str:
        """Save a text."""
        return str(len(text))

    memory, text = open_memory(), "".join(uuid.uuid4().hex for _ in range(3000))
    call = {"name": "save", "args": {"text": text}, "id": "c"}
    model = Scripted(replies=[AIMessage("", id="asks", tool_calls=[call]), "Saved."])
    agent = create_agent(
        model, [save], checkpointer=memory.checkpointer, interrupt_before=["tools"]
    )
    agent.invoke({"messages": "Save it."}, thread())
    resumed = create_agent(model, [save], checkpointer=open_memory().checkpointer)

    assert texts(resumed.invoke(None, thread())["messages"][-2:]) == [str(len(text)), "Saved."]
    assert sql(url, "SELECT kind FROM sm_blobs WHERE length(data) > 10000") == [("ai",)]
    memory.session("t").erase("asks")
    assert text not in str(list(memory.checkpointer.list(thread())))
    assert run("check", "--db", url, "--json").json == []


def test_a_warm_load_and_a_save_take_one_round_trip_each(postgres_url):
    with Proxy(postgres_url, delay=0) as proxy, SessionMemory(proxy.url) as memory:
        saver = memory.checkpointer
        saver.trees._index = lambda _: None  # Indexing would add round trips at any moment.
        agent_of(memory).invoke({"messages": "hi"}, thread())
        before = proxy.round_trips

        saved = saver.get_tuple(thread())
        messages = [*saved.checkpoint["channel_values"]["messages"], HumanMessage("more", id="m")]
        saver.put_writes(saved.config, [("messages", messages[-1:])], "task")
        put(saver, saved.config, messages)

        assert proxy.round_trips == before + 3
        assert texts(memory.session("t").transcript()) == ["hi", "re: hi", "more"]


@pytest.mark.parametrize("behind", [False, True])
@pytest.mark.parametrize("edit", ["in place", "replaced", "removed"])
def test_a_saver_that_is_behind_its_graph_misses_no_edit(memory, monkeypatch, edit, behind):
    """When behind, the saver gets to the first checkpoint only after the graph has ended."""
    ended, save = threading.Event(), memory.checkpointer.put

    def editing(state):
        first = state["messages"][0]
        if edit == "in place":
            first.response_metadata["seen"] = True
            return {}
        new = RemoveMessage(first.id) if edit == "removed" else HumanMessage("new", id=first.id)
        return {"messages": [new]}

    def late(*args):
        assert not behind or ended.wait(60)
        return save(*args)

    memory.session("t").append([f"message {n}" for n in range(40)])
    monkeypatch.setattr(memory.checkpointer, "put", late)
    graph = steps(memory, work, editing, work, lambda _: ended.set())

    result = graph.invoke(
        {"messages": "hi"},
        {**thread(), "max_concurrency": 20},
        durability="async" if behind else "sync",
    )

    assert graph.get_state(thread()).values["messages"] == result["messages"]


def test_a_new_session_costs_its_first_run_one_round_trip(postgres_url):
    with Proxy(postgres_url, delay=0) as proxy, SessionMemory(proxy.url) as memory:
        memory.checkpointer.trees._index = lambda _: None
        memory.sessions()
        before = proxy.round_trips

        steps(memory, work).invoke({"messages": "hi"}, thread(), durability="exit")

        assert proxy.round_trips == before + 3

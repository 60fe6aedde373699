"""Finding what went wrong: sessions by their status, and messages by their metadata."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from integration_tests.command import run
from integration_tests.running import Streaming, ainvoke, invoke, stream, tool_that
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.test_calls_usage import QUESTION, fail, in_a_row
from integration_tests.writing import one_database
from langchain_session_memory import InvalidInputError, NotFoundError, SessionBusyError

STATUSES = ("idle", "running", "paused", "failed")


def status(memory, name="t"):
    """The session's status, on which `info` and the filters must agree."""
    listed = [s for s in STATUSES if name in [info.id for info in memory.sessions(status=s)]]
    assert listed == [memory.session(name).info().status]
    return listed[0]


def unleased(session, agent, given, **options):
    agent.invoke(given, thread(session.id), **options)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("turn", [unleased, invoke, ainvoke])
def test_a_session_is_failed_from_a_run_that_raised_until_the_next(open_memory, turn, durability):
    memory, other = open_memory(), open_memory()
    session, agent = memory.session("t"), agent_of(memory, Scripted(replies=[OSError(), OSError()]))

    for given in (QUESTION, None):
        with pytest.raises(OSError):
            turn(session, agent, given, durability=durability)
        assert status(other) == "failed"
    assert [call.error for call in session.calls()] == ["OSError"] * 2
    session.append("Sorry about that.")
    assert status(other) == "failed"

    unleased(session, agent, QUESTION, durability=durability)
    assert status(other) == "idle"


def test_a_pause_a_lease_and_a_failure_after_an_approval(memory):
    def pay():
        if interrupt("Sure?") == "fail":
            raise OSError

    session = memory.session("t", "ann")
    agent = agent_of(memory, Scripted(replies=[calling("pay")]), [tool_that(pay)])
    invoke(session, agent, QUESTION)
    assert status(memory) == "paused"
    with session.run():
        assert status(memory) == "running"
    with suppress(KeyError), session.run():
        raise KeyError
    assert status(memory) == "paused"

    version, before = session.wait_for_change(), datetime.now(UTC)
    with pytest.raises(OSError):
        unleased(session, agent, Command(resume="fail"))
    assert status(memory) == "failed" and session.wait_for_change(version, 0) != version
    assert [info.id for info in memory.user("ann").sessions(status="failed")] == ["t"]
    assert session.info().updated_at >= before
    session.clear()
    assert status(memory) == "idle"


@one_database
def test_a_leased_run_is_failed_by_any_error_but_a_stop_or_a_refusal(memory):
    session = memory.session("t")
    looping = agent_of(memory, Scripted(otherwise=lambda _: calling("pay")), [tool_that(int)])
    with session.run() as leased, pytest.raises(GraphRecursionError):
        looping.invoke(QUESTION, {**leased.config, "recursion_limit": 3})
    assert status(memory) == "failed"

    stream(session, agent_of(memory, Streaming(replies=[["Half", session.stop, "!"]])), QUESTION)
    assert status(memory) == "idle"
    with pytest.raises(SessionBusyError):
        invoke(session, looping, Command(resume="late"))
    assert status(memory) == "idle"

    with suppress(KeyError), session.run():
        raise KeyError
    assert status(memory) == "failed"
    with session.run() as leased:
        session.append(Scripted().invoke("Hello", leased.config))
    assert status(memory) == "idle"


@one_database
def test_a_chain_that_gets_to_its_end_ends_a_failure(memory):
    with suppress(OSError):
        in_a_row(memory.checkpointer, fail).invoke(QUESTION, thread())
    with pytest.warns(match="deprecated"):
        chain = RunnableWithMessageHistory(Scripted(), memory.chat_history)

    chain.invoke("Hello", {"configurable": {"session_id": "t"}})

    assert status(memory) == "idle"


@one_database
def test_an_error_that_the_graph_handles_is_no_failure(memory):
    @entrypoint(memory.checkpointer)
    def catching(_):
        with suppress(OSError):
            task(fail)(None).result()

    handling = StateGraph(MessagesState).add_node(fail, error_handler=lambda _: {})
    handling.add_edge(START, "fail").compile(memory.checkpointer).invoke(QUESTION, thread("a"))
    catching.invoke(1, thread("b"))
    with pytest.raises(OSError):
        in_a_row(memory.checkpointer, in_a_row(None, fail)).invoke(QUESTION, thread("c"))

    assert [status(memory, name) for name in "abc"] == ["idle", "idle", "failed"]


def test_the_command_lists_failed_sessions_and_an_export_keeps_them_so(memory, url, tmp_path):
    memory.session("fine").append("Hello")
    with suppress(OSError):
        in_a_row(memory.checkpointer, fail).invoke(QUESTION, thread())

    assert run("export", "--db", url, "-o", tmp_path / "all.jsonl").status == 0
    assert run("import", tmp_path / "all.jsonl", "--db", tmp_path / "copy.db").status == 0
    for db in (url, tmp_path / "copy.db"):
        assert [s["id"] for s in run("list", "--db", db, "--status", "failed", "--json").json] == [
            "t"
        ]
    assert "failed" in run("list", "--db", url, "--status", "broken").error
    with pytest.raises(InvalidInputError, match="failed"):
        memory.sessions(status="broken")


def rate(memory, name, user, day, **values):
    session = memory.session(name, user)
    (node,) = session.append(
        f"day {day}", created_at=datetime(2020, 1, 1, tzinfo=UTC) + timedelta(day)
    )
    session.set_metadata(values, at=node.id)
    return node


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_nodes_are_found_by_their_metadata_on_any_branch_newest_first(open_memory, encrypted):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None
    memory = open_memory(serde=serde)
    third = rate(memory, "a", "ann", 3, rating="down", seen=True)
    memory.session("a").checkout(None)
    rate(memory, "a", "ann", 4, rating="up")
    first, second = (rate(memory, "b", "bob", day, rating="down") for day in (1, 2))
    down = {"rating": "down"}

    found = memory.nodes(down)
    assert found == [third, second, first]
    assert [(node.session_id, node.metadata) for node in found[1:]] == [("b", down)] * 2
    assert memory.nodes(down, user_id="ann") == memory.nodes(down, limit=1) == [third]
    assert memory.nodes({**down, "seen": None}) == [second, first]
    for before in (second, second.id, second.created_at):
        assert memory.nodes(down, before=before) == [first]

    memory.session("b").fork("copy", at=first.id)
    memory.session("b").erase(second.id)
    memory.session("a").delete()
    assert [node.session_id for node in memory.nodes(down, before=third)] == ["copy", "b"]


@one_database
def test_a_rare_value_is_found_behind_many_that_only_share_its_key(open_memory, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.session.records._PAGE", 2)
    memory = open_memory(serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    nodes = [rate(memory, "a", None, day, stars=5 if day else 1) for day in range(20)]

    assert memory.nodes({"stars": 1.0}, limit=1) == nodes[:1]


@one_database
def test_a_search_for_nodes_refuses_bad_input(memory):
    for wanted in ({}, {"rating": None}, "down"):
        with pytest.raises(InvalidInputError):
            memory.nodes(wanted)
    with pytest.raises(InvalidInputError, match="before"):
        memory.nodes({"a": 1}, before="some message")
    with pytest.raises(NotFoundError):
        memory.nodes({"a": 1}, before="node:7:7")


@one_database
def test_the_command_lists_nodes(memory, url):
    rate(memory, "a", "ann", 1, rating="down", stars=1)
    newer = rate(memory, "b", "bob", 2, rating="down", stars="1")

    listed = run("nodes", "rating=down", "--db", url, "-n", 1)
    assert "day 2" in listed.ok and newer.id in listed.err
    for pair, name in (("stars=1", "a"), ('stars="1"', "b")):
        assert [n["session_id"] for n in run("nodes", pair, "--db", url, "--json").json] == [name]
    assert "rating=down" in run("nodes", "rating", "--db", url).error

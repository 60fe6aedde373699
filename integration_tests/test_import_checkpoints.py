"""Moving from the official savers, with the command and with `import_checkpoints`."""

import operator
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from benchmarks.replaying import conversations, replay
from integration_tests.command import run, sql
from integration_tests.scripted import Scripted, calling, texts, thread
from langchain_session_memory import InvalidInputError, SessionMemory, StorageError

KEY = "k" * 32
pytestmark = pytest.mark.filterwarnings("ignore:.* no owner")


@dataclass
class Ticket:
    number: int


class State(MessagesState):
    log: Annotated[list, operator.add]


@pytest.fixture(params=["SqliteSaver", "PostgresSaver"])
def source(request, tmp_path):
    """An official saver, and where it is."""
    with ExitStack() as stack:
        if request.param == "SqliteSaver":
            where = str(tmp_path / "old #1 100%.db")
            saver = stack.enter_context(SqliteSaver.from_conn_string(where))
        else:
            postgres = request.getfixturevalue("postgres")
            where = postgres.create_database()
            stack.callback(postgres.drop_database, where)
            saver = stack.enter_context(PostgresSaver.from_conn_string(where))
        saver.setup()
        yield SimpleNamespace(saver=saver, where=where)


@pytest.fixture(params=["command", "python"])
def move(request, source, url, memory):
    if request.param == "command":
        return lambda: run("import", source.where, "--db", url).ok
    return lambda: memory.import_checkpoints(source.saver)


def chat(saver):
    return create_agent(Scripted(), checkpointer=saver)


def say(saver, *said, **config):
    for text in said:
        chat(saver).invoke({"messages": text}, thread(**config))


def approval(saver):
    """Two parallel tasks, of which one pauses inside a subgraph."""

    def ask(state):
        return {"messages": [AIMessage(f"approved: {interrupt('ok?')}")]}

    inner = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
    graph = StateGraph(State).add_node("inner", inner)
    graph.add_node("note", lambda state: {"log": ["noted"]})
    return graph.add_edge(START, "inner").add_edge(START, "note").compile(checkpointer=saver)


def states(build, saver, thread_id="t"):
    history = list(build(saver).get_state_history(thread(thread_id)))
    assert history
    return history


def stored(saver):
    return sorted(saver.list(None), key=lambda item: item.checkpoint["id"])


@pytest.mark.parametrize(
    ("source", "url"), [("SqliteSaver", "postgres"), ("PostgresSaver", "sqlite")], indirect=True
)
def test_ten_real_conversations_have_the_same_state_history(source, url, memory, data_dir):
    recorded = conversations(data_dir / "support.jsonl")[:10]
    official = SimpleNamespace(checkpointer=source.saver, middleware=AgentMiddleware)
    for number, messages in enumerate(recorded):
        replay(official, str(number), messages, lambda request: None)

    assert "into 10 sessions" in run("import", source.where, "--db", url).ok
    assert stored(memory.checkpointer) == stored(source.saver)
    for number, messages in enumerate(recorded):
        name = str(number)
        assert states(chat, memory.checkpointer, name) == states(chat, source.saver, name)
        assert texts(memory.session(name).transcript()) == texts(messages)


def test_a_deep_agent_has_the_same_state_history_and_goes_on(source, move, url, memory):
    from deepagents import create_deep_agent

    def deep(saver, replies=()):
        return create_deep_agent(Scripted(replies=list(replies)), checkpointer=saver)

    files = [calling("write_file", file_path=f"/{n}.txt", content=f"text {n}") for n in range(5)]
    parallel = AIMessage("", tool_calls=[message.tool_calls[0] for message in files])
    task = calling("task", description="Look it up", subagent_type="general-purpose")
    agent = deep(source.saver, [parallel, task, "only the subagent says this", "done"])
    agent.invoke({"messages": [{"role": "user", "content": "work", "id": "q1"}]}, thread())
    said = agent.invoke({"messages": [{"role": "user", "content": "more", "id": "q2"}]}, thread())
    move()

    assert states(deep, memory.checkpointer) == states(deep, source.saver)
    assert stored(memory.checkpointer) == stored(source.saver)
    assert memory.session("t").transcript() == said["messages"]
    after = deep(memory.checkpointer).invoke({"messages": "again"}, thread())
    assert after["messages"][:-2] == said["messages"]
    assert len(after["files"]) == 5
    assert run("check", "--db", url).ok


def test_a_thread_paused_in_a_subgraph_resumes(source, move, url, memory):
    approval(source.saver).invoke({"messages": "refund"}, thread())
    move()

    assert stored(memory.checkpointer) == stored(source.saver)
    result = approval(memory.checkpointer).invoke(Command(resume="yes"), thread())
    assert (texts(result["messages"]), result["log"]) == (["refund", "approved: yes"], ["noted"])
    assert sql(url, "SELECT count(*) FROM sm_nodes") == [(2,)]
    before = stored(memory.checkpointer)
    move()
    assert stored(memory.checkpointer) == before


def test_a_second_import_brings_what_the_source_has_gained(source, move, memory):
    approval(source.saver).invoke({"messages": "refund"}, thread())
    move()
    approval(source.saver).invoke(Command(resume="yes"), thread())
    move()

    assert states(approval, memory.checkpointer) == states(approval, source.saver)
    assert texts(memory.session("t").transcript()) == ["refund", "approved: yes"]


def test_branches_owners_and_times_are_kept(source, move, memory):
    say(source.saver, "one", "two", user_id="ann")
    history = states(chat, source.saver)
    chat(source.saver).invoke(None, history[1].config)
    times = [datetime.fromisoformat(state.created_at) for state in states(chat, source.saver)]
    move()

    (info,) = memory.sessions()
    assert (info.user_id, info.title) == ("ann", "one")
    assert (info.created_at, info.updated_at) == (times[-1], times[0])
    answers = memory.session("t").branches(history[1].values["messages"][-1].id)
    first = datetime.fromisoformat(history[0].created_at)
    assert [node.created_at for node in answers] == [first, times[0]]


def test_an_import_that_was_stopped_is_completed_by_the_next(memory, monkeypatch):
    saver = InMemorySaver()
    say(saver, *map(str, range(15)))
    get_tuple, allowed = saver.get_tuple, iter(range(40))

    def failing(config):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return get_tuple(config)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saver, "get_tuple", failing)
        memory.import_checkpoints(saver)
    done = len(stored(memory.checkpointer))

    assert 0 < done < 45
    assert memory.import_checkpoints(saver) == 45 - done
    assert states(chat, memory.checkpointer) == states(chat, saver)
    assert len(memory.session("t").transcript()) == 30


def test_pruned_checkpoints_and_erased_text_do_not_come_back(memory):
    saver = InMemorySaver()
    say(saver, "a secret", "two")
    memory.import_checkpoints(saver)
    session = memory.session("t")
    session.erase(session.transcript()[0].id)
    memory.prune_checkpoints()

    assert memory.import_checkpoints(saver) == 0
    assert len(stored(memory.checkpointer)) == 1
    assert session.transcript()[0].text == "[erased]"


def test_a_thread_that_went_on_in_both_places_is_left_alone(memory):
    saver = InMemorySaver()
    say(saver, "one")
    memory.import_checkpoints(saver)
    say(memory.checkpointer, "here")
    say(saver, "there")
    before = stored(memory.checkpointer)

    with pytest.warns(UserWarning, match="'t' has another history"):
        assert memory.import_checkpoints(saver) == 0
    assert stored(memory.checkpointer) == before


def test_importing_into_the_savers_own_database_leaves_its_tables(source):
    say(source.saver, "one", "two")
    before = stored(source.saver)

    assert "6 checkpoints into 1 session" in run("import", source.where, "--db", source.where).ok
    assert stored(source.saver) == before
    with SessionMemory(source.where) as memory:
        assert stored(memory.checkpointer) == before


def test_an_old_sqlite_file_is_read_and_not_written(tmp_path):
    path = tmp_path / "old.db"
    with SqliteSaver.from_conn_string(str(path)) as saver:
        say(saver, "one")
        saver.conn.executescript("ALTER TABLE writes DROP task_path; PRAGMA journal_mode=DELETE")
    before = path.read_bytes()

    assert "3 checkpoints" in run("import", path, "--db", tmp_path / "new.db").ok
    assert path.read_bytes() == before


def test_sends_of_an_old_checkpoint_format_are_kept(source, url, memory):
    config = thread(checkpoint_ns="")
    for sends in ([Send("node", 1)], []):
        config = source.saver.put(config, {**empty_checkpoint(), "v": 3}, {}, {})
        source.saver.put_writes(config, [("__pregel_tasks", send) for send in sends], "task")

    assert run("import", source.where, "--db", url).ok
    ours, theirs = (s.get(config)["channel_values"] for s in (memory.checkpointer, source.saver))
    assert ours == theirs


def test_a_missing_or_unknown_source_creates_nothing(tmp_path):
    sql(tmp_path / "other.db", "CREATE TABLE theirs (id INTEGER)")

    assert "no file" in run("import", tmp_path / "typo.db", "--db", tmp_path / "new.db").error
    assert "no SqliteSaver" in run("import", tmp_path / "other.db", "--db", tmp_path / "n.db").error
    assert [path.name for path in tmp_path.iterdir()] == ["other.db"]


def test_an_object_whose_class_is_missing_is_refused_and_not_flattened(
    source, tmp_path, monkeypatch
):
    approval(source.saver).invoke({"messages": "x", "log": [Ticket(7)]}, thread("custom"))
    say(source.saver, "one", thread_id="plain")
    command = ("import", source.where, "--db", tmp_path / "new.db")

    with monkeypatch.context() as patch, SessionMemory(tmp_path / "new.db") as memory:
        patch.delattr(sys.modules[__name__], "Ticket")
        assert f"{__name__}:Ticket" in run(*command).error
        assert [info.id for info in memory.sessions()] == ["plain"]
        patch.undo()
        assert run(*command).ok
        assert Ticket(7) in states(approval, memory.checkpointer, "custom")[0].values["log"]


def test_an_encrypted_source_needs_its_key_and_stays_encrypted(source, tmp_path):
    source.saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    say(source.saver, "a secret")
    command = ("import", source.where, "--db", tmp_path / "new.db")

    assert "Set LANGGRAPH_AES_KEY" in run(*command).error
    assert "another key" in run(*command, LANGGRAPH_AES_KEY="x" * 32).error
    assert run(*command, LANGGRAPH_AES_KEY=KEY).ok
    with SessionMemory(tmp_path / "new.db", serde=source.saver.serde) as memory:
        assert stored(memory.checkpointer) == stored(source.saver)
    with SessionMemory(tmp_path / "new.db") as memory, pytest.raises(StorageError):
        memory.session("t").transcript()


class AsyncOnly(BaseCheckpointSaver):
    def __init__(self, inner):
        self.alist, self.aget_tuple = inner.alist, inner.aget_tuple


async def test_a_saver_with_only_async_methods_is_imported(memory):
    saver = InMemorySaver()
    say(saver, "one", thread_id=1)
    say(saver, "two", thread_id=2)

    assert memory.import_checkpoints(AsyncOnly(saver), thread_ids=["2"]) == 3
    assert await memory.aimport_checkpoints(AsyncOnly(saver)) == 3
    assert texts(memory.session(1).transcript()) == ["one", "re: one"]


async def test_a_saver_bound_to_the_callers_loop_is_imported(memory, tmp_path):
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "old.db")) as saver:
        await chat(saver).ainvoke({"messages": "one"}, thread())

        assert await memory.aimport_checkpoints(saver) == 3


def test_what_is_not_a_checkpointer_is_refused(memory):
    with pytest.raises(InvalidInputError, match="session-memory import"):
        memory.import_checkpoints("old.db")


def test_erased_text_does_not_come_back_into_a_session_that_was_cleared(memory):
    say(saver := InMemorySaver(), "My code is 48151.", user_id="ann")
    memory.import_checkpoints(saver)
    memory.session("t").erase(containing="48151")
    memory.session("t").clear()

    with pytest.warns(UserWarning, match="another history"):
        assert memory.import_checkpoints(saver) == 0
    assert memory.session("t").transcript() == []

"""The records of model calls: their views, their usage, and what broke the prefix."""

import sqlite3
import traceback
from contextlib import closing
from dataclasses import replace

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.tools import tool
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState

from integration_tests.compacting import (
    compacting,
    exchanges,
    graph_of,
    on_demand,
    padded,
    size,
    talk,
    work,
)
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from langchain_session_memory import (
    Block,
    CompactionError,
    DatabaseSkills,
    InvalidInputError,
    NotFoundError,
    SessionMemory,
    Truncation,
)
from langchain_session_memory.calls.log import CallLog
from langchain_session_memory.calls.pending import RunCalls
from langchain_session_memory.cli.consistency import check
from langchain_session_memory.runs.context import RunContext
from langchain_session_memory.storage.sql import Transaction
from langchain_session_memory.store.ownership import Ownership
from langchain_session_memory.transfer.export import export_sessions
from langchain_session_memory.transfer.restore import read_export, restore


def metered(name="big", text="ok", **options):
    """A model that reports its name and its usage."""

    def answer(request):
        usage = {
            "input_tokens": size(request),
            "output_tokens": 3,
            "total_tokens": size(request) + 3,
            "input_token_details": {"cache_read": len(request)},
        }
        return AIMessage(text, usage_metadata=usage, response_metadata={"model_name": name})

    return Scripted(otherwise=answer, **options)


def views(session, purpose="answer"):
    return [session.view(call) for call in session.calls() if call.purpose == purpose]


def changes(session):
    return [call.prefix_change for call in session.calls() if call.purpose == "answer"]


def test_a_call_has_its_answer_its_usage_and_our_count(open_memory):
    memory, model = open_memory(blocks=[Block("soul", provider="Be kind.")]), metered()
    answer = talk(agent_of(memory, model, system_prompt="Rules."), [0, 1])["messages"][-1]

    session = open_memory().session("t")
    first, call = session.calls()

    assert (call.purpose, call.model, call.message_id) == ("answer", "big", answer.id)
    assert call.usage == answer.usage_metadata
    assert [name for name, count in call.tokens.items() if count] == ["system", "tools", "messages"]
    assert session.view() == session.view(answer.id) == session.view(call.id) == model.requests[1]
    assert session.view(session.nodes()[1].id) == model.requests[0]
    assert session.calls(limit=1) == [call]
    assert session.calls(before=call) == session.calls(limit=5, before=call.id) == [first]
    assert len({first, call, replace(call)}) == 2


def test_another_sessions_call_is_not_taken_for_ones_own(memory):
    for name in ("t", "other"):
        talk(agent_of(memory), [0], thread(name))

    with pytest.raises(NotFoundError, match="not a call of session 't'"):
        memory.session("t").view(*memory.session("other").calls())


def test_an_unknown_call_is_an_error_and_a_cleared_session_has_none(memory):
    talk(agent_of(memory), [0])
    session = memory.session("t")
    for name in ("call:2", "call:0", "call:x", "nothing"):
        with pytest.raises(NotFoundError):
            session.view(name)
    with pytest.raises(InvalidInputError):
        session.view(1)

    session.clear()

    assert (session.calls(), session.view(), session.usage()) == ([], [], {})
    talk(agent_of(memory), [1])
    assert changes(session) == [None]


@pytest.mark.parametrize("restarts", [False, True])
def test_each_change_of_the_prefix_is_named_and_no_old_view_changes(open_memory, restarts):
    blocks = [Block("notes"), Block("skills", provider=DatabaseSkills())]
    settings = {**on_demand(), "blocks": blocks, "truncation": Truncation(2, 20, batch_tokens=30)}
    memory, model = open_memory(**settings), metered()
    session, tools = memory.session("t"), [work]
    session.write_block("skills", "Steps.", key="deploy", description="How")
    skill = {"block": "skills", "key": "deploy"}

    def turn(*replies, then=model):
        start = len(session.calls())
        model.replies = list(replies)
        talk(agent_of(open_memory(**settings) if restarts else memory, then, tools), [start])
        return [call.prefix_change for call in session.calls()[start:]]

    assert turn() + turn(calling("load_context", **skill)) == [None] * 3
    assert turn(calling("unload_context", **skill)) == [None, "unload"]
    assert turn(calling("work", number=1)) + turn() == [None, None, "truncation"]
    tools = []
    assert turn() == ["tools"]
    session.write_block("notes", "New.")
    session.refresh_system_prompt()
    assert turn() == ["prompt"]
    session.update(HumanMessage("changed", id=session.transcript()[2].id))
    assert turn() == ["edit"]
    session.checkout(session.transcript()[-5].id)
    assert turn() == ["branch"]
    assert session.compact()
    assert turn() + turn() == ["compaction", None]
    memory.prune_checkpoints()
    assert views(open_memory().session("t")) == model.requests
    session.erase(session.transcript()[-2].id)
    assert turn() == ["edit"]
    assert turn(then=metered("small")) == ["model"]


def test_usage_is_what_the_callback_counts_and_a_fork_has_none(open_memory):
    memory = open_memory(**compacting(metered("small") | StrOutputParser()))
    helper = create_agent(metered("sub"), middleware=[memory.middleware()])

    @tool
    def ask() -> str:
        """Asks a subagent."""
        return helper.invoke({"messages": "help"})["messages"][-1].text

    counter, session = UsageMetadataCallbackHandler(), memory.session("t")
    agent = agent_of(memory, metered(replies=[calling("ask")] * 2), [ask])
    state = talk(agent, range(9), {**thread(), "callbacks": [counter]})
    agent.invoke(None, {**session.config_at(state["messages"][-2].id), "callbacks": [counter]})

    assert set(counter.usage_metadata) == {"big", "small", "sub"}
    assert session.usage() == counter.usage_metadata
    assert set(changes(session)) == {None, "compaction"}
    memory.checkpointer.copy_thread("t", "copy")
    assert session.fork("fork").usage() == memory.session("copy").usage() == {}


def test_a_summarisers_calls_are_recorded_also_in_chunks_and_when_it_fails(open_memory):
    summariser = metered("small", profile={"max_input_tokens": 1000})
    memory = open_memory(**on_demand(summariser))
    session = memory.session("t")
    session.append(exchanges(12))
    session.compact()
    session.append(exchanges(3, 12))
    summariser.replies = [" "]
    with pytest.raises(CompactionError):
        session.compact()

    assert len(summariser.requests) > 2
    assert views(session, "summary") == summariser.requests
    assert session.usage()["small"]["input_tokens"] == sum(map(size, summariser.requests[:-1]))


def by_graph(memory, model, **options):
    answer = memory.prompt() | model | (lambda message: {"messages": [message]})
    return talk(graph_of(memory, answer, MessagesState, memory.checkpointer), range(8), **options)


def by_chain(memory, model):
    with pytest.warns(match="deprecated"):
        chain = RunnableWithMessageHistory(memory.prompt() | model, memory.chat_history)
    for number in range(8):
        chain.invoke([HumanMessage(padded(f"q{number}"))], {"configurable": {"session_id": "t"}})


def by_another_checkpointer(memory, model):
    talk(
        create_agent(model, checkpointer=InMemorySaver(), middleware=[memory.middleware()]),
        range(8),
    )


@pytest.mark.parametrize(
    "way",
    [by_graph, lambda *both: by_graph(*both, durability="exit"), by_chain, by_another_checkpointer],
    ids=["graph", "saved at exit", "chain", "another checkpointer"],
)
def test_each_way_to_call_a_model_is_recorded_with_its_answer(open_memory, way):
    model = metered()
    way(open_memory(**compacting()), model)

    session = open_memory().session("t")

    assert views(session) == model.requests
    assert session.usage()["big"]["input_tokens"] == sum(map(size, model.requests))
    assert set(changes(session)) == {None, "compaction"}
    session.erase(session.transcript()[0].id)
    assert "q0" not in str(views(session))


def test_a_failed_call_and_one_whose_answer_is_never_saved_have_what_is_known(memory):
    model = Scripted(replies=[OSError("down")])
    with pytest.raises(OSError, match="down"):
        talk(agent_of(memory, model), [0])
    model.invoke(memory.prompt().invoke(["Hello"], thread()))

    session = memory.session("t")

    assert [(call.message_id, call.usage) for call in session.calls()] == [(None, None)] * 2
    assert views(session) == model.requests


def test_erased_text_is_in_no_view_and_the_usage_stays(open_memory):
    memory = open_memory(**compacting(metered("small", "The PIN is xyzzy.")))
    agent, session = agent_of(memory, metered()), memory.session("t")
    talk(agent, [0, 1])
    agent.invoke({"messages": HumanMessage("PIN xyzzy", id="pin")}, thread())
    talk(agent, range(2, 12))
    usage = session.usage()
    assert all("xyzzy" in str(view) for view in views(session, "summary"))

    session.erase("pin")

    assert "xyzzy" not in str(views(session) + views(session, "summary"))
    assert session.usage() == usage


def test_records_are_encrypted_and_survive_an_export_to_another_serializer(tmp_path, memory):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    settings = {**compacting(metered("small")), "blocks": [Block("soul", provider="Be kindly.")]}
    with SessionMemory(tmp_path / "secret.db", serde=serde, **settings) as secret:
        talk(agent_of(secret, metered("biggest"), system_prompt="My rules."), range(8))
        source = secret.session("t")
        source.update(HumanMessage("changed", id=source.transcript()[0].id))
        (tmp_path / "t.jsonl").write_text("".join(export_sessions(secret._trees, ["t"])))
        lines = read_export(tmp_path / "t.jsonl", 1)
        (report,) = restore(memory._trees, lines, None, Ownership([], ()))
        report.raise_if_failed()

        session = memory.session("t")
        assert session.calls() == source.calls()
        assert list(map(session.view, session.calls())) == list(map(source.view, source.calls()))
        assert list(check(memory._trees)) == []
    stored = (tmp_path / "secret.db").read_bytes()
    assert not any(text in stored for text in (b"My rules", b"kindly", b"biggest", b"word word"))


def test_a_turn_is_saved_when_its_record_cannot_be(tmp_path, caplog):
    with SessionMemory(tmp_path / "memory.db") as memory:
        talk(agent_of(memory), [0])
        with closing(sqlite3.connect(tmp_path / "memory.db")) as database:
            database.execute("DROP TABLE sm_calls")

        talk(agent_of(memory), [1])

        assert len(memory.session("t").transcript()) == 4
        assert "not recorded" in caplog.text


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["ours", "another"])
def test_a_record_is_small_however_long_the_thread_and_a_prompt_is_stored_once(tmp_path, saver):
    with SessionMemory(tmp_path / "memory.db") as memory:
        middleware = [dynamic_prompt(lambda _: padded("Rules.", 500)), memory.middleware()]
        agent = create_agent(
            metered(), checkpointer=saver or memory.checkpointer, middleware=middleware
        )
        talk(agent, range(30))

    with closing(sqlite3.connect(tmp_path / "memory.db")) as database:
        assert database.execute("SELECT max(length(data)) FROM sm_calls").fetchone()[0] < 200
        assert database.execute("SELECT count(*) FROM sm_call_parts").fetchone()[0] == 2


def test_recording_adds_no_read_and_no_commit(memory, monkeypatch):
    agent, readers, rows = agent_of(memory, metered()), set(), Transaction.rows
    talk(agent, [0])

    def noting(*arguments, **parameters):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        readers.update(frame.f_code.co_qualname.partition(".")[0] for frame in frames)
        return rows(*arguments, **parameters)

    monkeypatch.setattr(Transaction, "rows", noting)
    monkeypatch.setattr(RunCalls, "flush", None)  # That would be a commit of its own.
    talk(agent, range(1, 4), durability="sync")

    assert RunContext.__name__ in readers
    assert not readers & {CallLog.__name__, RunCalls.__name__}
    assert len(memory.session("t").calls()) == 4


def test_a_worker_does_not_read_a_setup_that_it_wrote(open_memory, monkeypatch):
    agents = [agent_of(open_memory(), metered()) for _ in range(2)]
    for number, agent in enumerate(agents):
        talk(agent, [number])

    with monkeypatch.context() as patch:
        patch.setattr("langchain_session_memory.storage.tables.calls.Calls.parts", None)
        talk(agents[0], [2])

    assert changes(open_memory().session("t")) == [None] * 3


async def test_two_workers_that_take_turns_with_a_deep_agent_keep_one_record(open_memory):
    model, counter = metered(), UsageMetadataCallbackHandler()
    workers = open_memory(), open_memory()
    for number in range(4):
        memory = workers[number % 2]
        helper = {"name": "helper", "description": "Helps.", "system_prompt": "Help."}
        agent = create_deep_agent(
            model,
            subagents=[{**helper, "middleware": [memory.middleware()]}],
            middleware=[memory.middleware()],
            checkpointer=memory.checkpointer,
        )
        model.replies = [calling("task", description="Help.", subagent_type="helper")]
        await agent.ainvoke({"messages": f"q{number}"}, {**thread(), "callbacks": [counter]})

    session = open_memory().session("t")

    assert changes(session) == [None] * 12
    assert await session.ausage() == counter.usage_metadata
    assert sorted(map(texts, views(session))) == sorted(map(texts, model.requests))

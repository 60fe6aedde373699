"""Subgraphs, deep agents, pruning and copying, through real graphs."""

from datetime import timedelta

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from integration_tests.lists import all_rows, put, stored_bytes
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from langchain_session_memory import Block, DatabaseSearch, InvalidInputError, SessionBusyError

DURABILITY = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


def nested(memory):
    """A subgraph that thinks aloud and asks for approval. Its parent keeps only the verdict."""

    def decide(state):
        return {"messages": AIMessage(f"verdict {interrupt('ok?')}")}

    inner = StateGraph(MessagesState).add_node("think", lambda _: {"messages": AIMessage("musing")})
    inner = inner.add_node(decide).add_edge(START, "think").add_edge("think", "decide").compile()
    outer = StateGraph(MessagesState)
    outer.add_node("ask", lambda state: {"messages": inner.invoke(state)["messages"][-1]})
    return outer.add_edge(START, "ask").compile(checkpointer=memory.checkpointer)


def deep(memory, *replies):
    return create_deep_agent(Scripted(replies=list(replies)), checkpointer=memory.checkpointer)


def state_of(graph, name="t"):
    return texts(graph.get_state(thread(name)).values["messages"])


@DURABILITY
def test_a_subgraph_resumes_after_a_restart_and_stays_out_of_the_transcript(
    open_memory, url, durability
):
    question = "." * 400 + " needle"
    nested(open_memory()).invoke({"messages": question}, thread(), durability=durability)
    memory = open_memory()
    memory.prune_checkpoints()
    nested(memory).invoke(Command(resume="yes"), thread(), durability=durability)

    session = memory.session("t")
    assert texts(session.transcript()) == [question, "verdict yes"]
    assert len(session.branches(session.transcript()[0].id)) == 1
    assert session.search("musing") == []
    assert stored_bytes(url).count(b"needle") == 1


@DURABILITY
def test_a_deep_agent_has_a_transcript_without_its_subagent(open_memory, durability):
    task = calling("task", description="dig", subagent_type="general-purpose")
    agent = deep(open_memory(), task, calling("ls", path="/"), "found", "done")
    for text in ("one", "one"):
        agent.invoke({"messages": text}, thread(), durability=durability)

    memory = open_memory()
    said = ["one", "", "found", "done", "one", "re: one"]
    assert texts(memory.session("t").transcript()) == state_of(deep(memory)) == said


def test_a_deep_agent_takes_outside_appends_and_branches(memory):
    agent, session = deep(memory, "a1", "a2", "a2 again", "a3"), memory.session("t")
    agent.invoke({"messages": [{"role": "user", "content": "q1"}]}, thread())
    session.append(AIMessage("outside"))
    agent.invoke({"messages": [{"role": "user", "content": "q2"}]}, thread())
    question = session.transcript()[3]

    agent.invoke(None, session.config_at(question.id))
    first, _ = session.branches(question.id)
    assert (
        texts(session.transcript()) == state_of(agent) == ["q1", "a1", "outside", "q2", "a2 again"]
    )

    session.checkout(first.id)
    agent.invoke({"messages": "q3"}, thread())
    assert texts(session.transcript())[4:] == state_of(agent)[4:] == ["a2", "q3", "a3"]


@pytest.mark.parametrize("turns", [3, 30])
def test_pruning_keeps_a_deep_agents_state(open_memory, turns):
    memory = open_memory()
    agent = deep(memory, calling("write_file", file_path="/a.txt", content="kept"))
    for turn in range(turns):
        agent.invoke({"messages": f"q{turn}"}, thread())
    before = state_of(agent)

    memory.checkpointer.prune(["t"])
    memory.checkpointer.copy_thread("t", "copy")

    agent = deep(open_memory())
    assert len(list(agent.get_state_history(thread()))) == 1
    for name in ("t", "copy"):
        state = agent.invoke({"messages": "last"}, thread(name))
        assert texts(state["messages"]) == [*before, "last", "re: last"]
        assert "kept" in str(state["files"])


def test_pruning_drops_checkpoints_and_never_messages(memory):
    agent = agent_of(memory)
    for turn in range(3):
        agent.invoke({"messages": f"q{turn}"}, thread())
    count = len(list(agent.get_state_history(thread())))

    assert memory.prune_checkpoints(keep=2, dry_run=True) == count - 2
    assert memory.prune_checkpoints(keep=2) == count - 2
    assert len(list(agent.get_state_history(thread()))) == 2
    memory.checkpointer.prune(["t"], strategy="delete")
    assert memory.checkpointer.get_tuple(thread()) is None
    assert len(memory.session("t").transcript()) == 6


def test_only_idle_sessions_are_pruned(memory):
    memory.session("t").append("hi")

    assert memory.prune_sessions(timedelta(days=1)) == []
    assert memory.prune_sessions(timedelta(0), dry_run=True) == ["t"] and memory.sessions()
    assert memory.prune_sessions(timedelta(0)) == ["t"] and not memory.sessions()


def test_delete_thread_leaves_no_row(open_memory, url):
    memory = open_memory(blocks=[Block("notes"), Block("facts", provider=DatabaseSearch())])
    model = Scripted(replies=[calling("set_context", block="facts", key="k", content="fact")])
    agent_of(memory, model).invoke({"messages": "hi"}, thread())
    memory.session("t").write_block("notes", "note")
    assert sum(bool(rows) for name, rows in all_rows(url).items() if name != "sm_strays") >= 11

    memory.checkpointer.delete_thread("t")

    left = all_rows(url)
    # SQLite's notes on the file itself name a table or a version, and nothing of a session.
    assert all(note in left or note.isdigit() for (note,) in left.pop("sm_strays", ()))
    assert {name: rows for name, rows in left.items() if rows} == {}


def test_a_cache_never_serves_a_deleted_and_recreated_session(open_memory):
    reader, writer = open_memory(), open_memory()
    writer.session("t").append("first life")
    assert texts(reader.session("t").history()) == ["first life"]

    writer.session("t").delete()
    writer.session("t").append("second life")

    assert texts(reader.session("t").history()) == ["second life"]


@pytest.mark.parametrize(
    ("where", "found"),
    [({"it's.a key": 1}, 1), ({"nested": {"a": [1]}}, 1), ({"nested": {}}, 0), ({"no": 1}, 0)],
)
def test_list_filters_by_any_key_and_value(memory, where, found):
    saver = memory.checkpointer
    config = put(saver, thread(), [])
    checkpoint = saver.get_tuple(config).checkpoint | {"id": "z"}
    saver.put(config, checkpoint, {"it's.a key": 1, "nested": {"a": [1]}}, {})

    assert len(list(saver.list(thread(), filter=where))) == found


@pytest.mark.parametrize("checkpointed", [True, False])
def test_a_run_with_no_thread_id_names_the_cause(memory, checkpointed):
    agent = agent_of(memory)
    agent.checkpointer = agent.checkpointer if checkpointed else None

    with pytest.raises(InvalidInputError, match="thread_id"):
        agent.invoke({"messages": "hi"}, {"configurable": {"user_id": "ada"}})


def test_a_deep_agent_keeps_its_messages_when_its_checkpoint_is_pruned_mid_run(memory):
    def meanwhile(_):
        memory.session("t").append("note")
        memory.prune_checkpoints()
        return "a2"

    model = Scripted(replies=["a1"], otherwise=meanwhile)
    agent = create_deep_agent(model, checkpointer=memory.checkpointer)
    for text in ("q1", "q2"):
        agent.invoke({"messages": text}, thread(), durability="sync")

    assert state_of(agent) == ["q1", "a1", "q2", "note", "a2"]


def test_an_append_is_refused_when_it_would_repeat_a_finished_task(memory):
    def flaky(_):
        while not any(
            w[1] == "messages" for w in memory.checkpointer.get_tuple(thread()).pending_writes
        ):
            pass
        raise TimeoutError

    graph = StateGraph(MessagesState).add_node(flaky).add_edge(START, "flaky")
    graph.add_node("pay", lambda _: {"messages": "paid"}).add_edge(START, "pay")
    with pytest.raises(TimeoutError):
        graph.compile(memory.checkpointer).invoke({"messages": "go"}, thread(), durability="sync")

    with pytest.raises(SessionBusyError, match="halfway"):
        memory.session("t").append("note")

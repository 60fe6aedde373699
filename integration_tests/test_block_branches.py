"""A session block in the database follows the branch."""

import time

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import Writable, named, noting, one_database, prompts, turn
from langchain_session_memory import Block, Compaction, DatabaseSkills


@pytest.fixture
def memory(open_memory):
    return open_memory(blocks=[Block("notes")])


@pytest.fixture
def session(memory):
    return memory.session("t")


def at_last_question(session):
    return session.config_at([m for m in session.transcript() if m.type == "human"][-1].id)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_regenerating_rewinds_what_the_answer_wrote_and_checkout_restores_it(
    memory, session, durability
):
    turn(memory, noting("first"), durability=durability)
    turn(memory, noting("old"))
    old = session.transcript()[-1].id
    turn(memory, noting("new"), config=at_last_question(session), say=None, durability=durability)

    assert session.read_block("notes") == "first\nnew"
    assert [r.on_branch for r in session.block_history("notes")] == [True, False, True]
    session.checkout(old)
    assert session.read_block("notes") == "first\nold"
    session.checkout(None)
    assert session.read_block("notes") == ""


def test_a_write_from_outside_holds_on_every_branch_without_carrying_a_branch_along(
    memory, session
):
    turn(memory, noting("tea"))
    question, *_, answer = session.transcript()
    session.write_block("notes", "outside", "append")
    session.write_block("notes", "coffee", "edit", old="tea")
    session.checkout(question.id)
    assert session.read_block("notes") == "outside"
    session.checkout(answer.id)
    assert session.read_block("notes") == "coffee\noutside"
    session.write_block("notes", "all new")
    session.checkout(question.id)
    assert session.read_block("notes") == "all new"


@one_database
def test_other_blocks_never_rewind(open_memory):
    blocks = [
        Block("user", scope="user"),
        Block("own", provider=Writable()),
        Block("skills", provider=DatabaseSkills()),
    ]
    memory = open_memory(blocks=blocks)
    skill = calling("set_context", block="skills", key="k", content="x")
    writes = [noting("x", block="user"), noting("x", block="own"), skill]
    turn(memory, *writes, config=thread(user_id="u"))
    session = memory.session("t")
    session.checkout(None)
    assert [session.read_block(block.label) for block in blocks] == ["x", "x", "- k"]


def test_a_fork_takes_the_writes_of_its_branch_and_then_goes_its_own_way(memory, session):
    turn(memory, noting("one"))
    turn(memory, noting("two"))
    fork = session.fork("f", at=session.transcript()[3].id)
    turn(memory, noting("three"), config=thread("f"))
    assert (fork.read_block("notes"), session.read_block("notes")) == ("one\nthree", "one\ntwo")
    fork.checkout(None)
    assert fork.read_block("notes") == ""


def test_clear_takes_what_messages_wrote_and_keeps_what_came_from_outside(memory, session):
    session.write_block("notes", "outside")
    turn(memory, noting("tea"))
    session.refresh_system_prompt()
    session.clear()
    assert session.read_block("notes") == "outside"
    assert "tea" not in prompts(turn(memory))[0]


@one_database
def test_a_write_outlives_the_compaction_of_its_message(open_memory):
    compaction = Compaction(lambda _: "gist", protect_head=0, tail_tokens=1, min_tail_messages=1)
    memory = open_memory(blocks=[Block("notes")], compaction=compaction)
    turn(memory, noting("tea"), say="hi " * 200)
    turn(memory)
    assert memory.session("t").compact()
    turn(memory, noting("jam"))
    assert memory.session("t").read_block("notes") == "tea\njam"


def test_the_prompt_is_rendered_again_when_a_rewind_changes_what_it_shows(memory, session):
    turn(memory, noting("tea"))
    answer = session.transcript()[-1].id
    assert "tea" in session.refresh_system_prompt()
    assert "tea" not in prompts(turn(memory, config=at_last_question(session), say=None))[0]
    session.checkout(answer)
    assert "tea" in session.freeze_system_prompt()


@one_database
def test_rewinding_a_write_that_the_prompt_never_showed_leaves_it_frozen(memory, session):
    before = prompts(turn(memory, noting("tea")))[0]
    session.write_block("notes", "outside", "append")
    assert prompts(turn(memory, config=at_last_question(session), say=None)) == [before]


@one_database
def test_a_call_in_a_hand_written_loop_belongs_to_its_message_and_counts_once(session):
    question, asking = session.append(["hi", noting("tea")])
    for _ in range(2):
        result = named(session)["set_context"].invoke(asking.message.tool_calls[0])
    assert isinstance(result, ToolMessage)
    assert session.read_block("notes") == "tea"
    session.checkout(question.id)
    assert session.read_block("notes") == ""


@one_database
def test_regenerating_under_another_checkpointer_rewinds_too(memory, session):
    model = Scripted(replies=[noting("first"), "a", noting("old"), "b", noting("new"), "c"])
    agent = create_agent(model, checkpointer=InMemorySaver(), middleware=[memory.middleware()])
    agent.invoke({"messages": "one"}, thread())
    agent.invoke({"messages": "two"}, thread())
    assert session.read_block("notes") == "first\nold"
    states = agent.get_state_history(thread())
    agent.invoke(None, next(s for s in states if s.values["messages"][-1].text == "two").config)
    assert session.read_block("notes") == "first\nnew"


@one_database
def test_an_agent_with_no_checkpointer_keeps_its_notes_and_leaves_the_history_alone(
    memory, session
):
    session.append(["earlier"])
    for note in ("tea", "jam"):
        model = Scripted(replies=[noting(note), calling("search_history", query="earlier")])
        create_agent(model, middleware=[memory.middleware()]).invoke({"messages": "hi"}, thread())
    assert session.read_block("notes") == "tea\njam"
    assert [message.text for message in session.history()] == ["earlier"]


@one_database
def test_an_agent_that_is_a_node_of_a_graph_writes_on_the_graphs_branch(memory, session):
    model = Scripted(replies=[noting("first"), "a", noting("old"), "b", noting("new"), "c"])
    agent = create_agent(model, middleware=[memory.middleware(refresh="turn")])
    builder = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    graph = builder.compile(memory.checkpointer)
    graph.invoke({"messages": "one"}, thread())
    graph.invoke({"messages": "two"}, thread())
    graph.invoke(None, at_last_question(session))
    assert session.read_block("notes") == "first\nnew"
    assert prompts(model)[-1].endswith("first")


def deep_turn(memory, note, config, say="hi", **options):
    helper = {
        "name": "helper",
        "description": "Takes notes",
        "system_prompt": "Take notes.",
        "model": Scripted(replies=[noting(note), noting(f"{note}!"), "noted"]),
        "tools": memory.tools(),
    }
    model = Scripted(replies=[calling("task", description="Note it", subagent_type="helper")])
    agent = create_deep_agent(
        model,
        subagents=[helper],
        checkpointer=memory.checkpointer,
        middleware=[memory.middleware()],
    )
    agent.invoke(say and {"messages": say}, config, **options)


def test_what_a_subagent_wrote_rewinds_with_the_task_even_if_the_root_saves_late(
    memory, session, monkeypatch
):
    put = type(memory.checkpointer).put

    def late(self, config, *rest):
        time.sleep(0 if config["configurable"]["checkpoint_ns"] else 0.08)
        return put(self, config, *rest)

    monkeypatch.setattr("langchain_session_memory.tools.base._SAVE_SECONDS", 60)
    monkeypatch.setattr(type(memory.checkpointer), "put", late)
    deep_turn(memory, "first", thread())
    deep_turn(memory, "old", thread())
    assert session.read_block("notes").split() == ["first", "first!", "old", "old!"]
    deep_turn(memory, "new", at_last_question(session), say=None)
    assert session.read_block("notes").split() == ["first", "first!", "new", "new!"]


@one_database
def test_a_subagent_whose_root_is_not_saved_yet_loses_no_write(memory, session):
    deep_turn(memory, "old", thread())
    deep_turn(memory, "new", at_last_question(session), say=None, durability="exit")
    assert session.read_block("notes").split() == ["new", "new!"]


def test_an_edited_call_replaces_the_write_of_its_sibling(memory, session):
    agent = agent_of(memory, Scripted(replies=[noting("first")]))
    agent.invoke({"messages": "go"}, thread())
    _, call, _, answer = session.transcript()
    call.tool_calls[0]["args"]["content"] = "edited"

    agent.invoke(None, agent.update_state(session.config_at(call.id), {"messages": [call]}))

    assert session.read_block("notes") == "edited"
    session.checkout(answer.id)
    assert session.read_block("notes") == "first"

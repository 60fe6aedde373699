"""The newest messages, dropped by a node: a guardrail, a summariser, or one with no reducer."""

from threading import Event
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Overwrite

from integration_tests.scripted import calling, texts, thread
from langchain_session_memory.runs import saving


class NoReducer(TypedDict):
    messages: list


ANSWER = AIMessage("a", id="a")
STEPS = pytest.mark.parametrize(
    ("state", "write", "transcript"),
    [
        (NoReducer, [ANSWER], ["q", "a"]),
        (NoReducer, [], []),
        (MessagesState, [RemoveMessage("q"), ANSWER], ["a"]),
        (MessagesState, Overwrite([ANSWER]), ["a"]),
    ],
    ids=["answered", "emptied", "removed", "overwritten"],
)


def graph_of(memory, state, write):
    builder = StateGraph(state).add_node("step", lambda _: {"messages": write})
    return builder.add_edge(START, "step").compile(memory.checkpointer)


@STEPS
async def test_a_first_question_leaves_unless_it_was_answered(memory, state, write, transcript):
    graph = graph_of(memory, state, write)
    await graph.ainvoke({"messages": [HumanMessage("q", id="q")]}, thread())
    assert texts(memory.session("t").transcript()) == transcript


@STEPS
def test_the_same_holds_if_the_checkpoint_overtakes_its_writes(
    memory, monkeypatch, state, write, transcript
):
    tried = Event()
    save_checkpoint, put_writes = saving.save_checkpoint, memory.checkpointer.put_writes

    def telling(tree, parent, checkpoint, metadata, **options):
        try:
            save_checkpoint(tree, parent, checkpoint, metadata, **options)
        finally:
            if metadata["step"] == 1:
                tried.set()

    def late(config, writes, task_id, task_path=""):
        assert START in task_path or tried.wait(60)
        put_writes(config, writes, task_id, task_path)

    monkeypatch.setattr(saving, "_WRITES_SECONDS", 60)
    monkeypatch.setattr(saving, "save_checkpoint", telling)
    monkeypatch.setattr(memory.checkpointer, "put_writes", late)
    graph_of(memory, state, write).invoke({"messages": [HumanMessage("q", id="q")]}, thread())
    assert texts(memory.session("t").transcript()) == transcript


@pytest.mark.parametrize(("note", "stay"), [(HumanMessage("gist"), True), (AIMessage("no"), False)])
def test_the_tool_steps_of_one_turn_stay_if_a_node_sums_them_up(memory, note, stay):
    session, call = memory.session("t"), calling("look")
    result = ToolMessage("seen", tool_call_id=call.tool_calls[0]["id"])
    question, *steps = (node.message for node in session.append(["q", call, result, ANSWER]))

    write = [*(RemoveMessage(message.id) for message in steps), note]
    graph_of(memory, MessagesState, write).invoke({"messages": []}, thread())
    assert texts(session.history()) == ["q", note.text]
    assert texts(session.transcript()) == texts([question, *steps * stay, note])


def test_a_checkpoint_whose_writes_never_come_is_saved(memory, monkeypatch):
    monkeypatch.setattr(saving, "_WRITES_SECONDS", 0.05)
    memory.session("t").append(HumanMessage("q", id="q"))
    graph = graph_of(memory, MessagesState, [RemoveMessage("q"), ANSWER])
    graph.invoke({"messages": []}, thread(), durability="exit")
    assert texts(memory.session("t").transcript()) == ["a"]

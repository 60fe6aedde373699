"""LangGraph's `TranscriptChannel` gives the same state here as with its own saver."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from integration_tests.scripted import texts, thread
from integration_tests.test_graphs import DURABILITY

TranscriptChannel = pytest.importorskip("langgraph.channels.transcript").TranscriptChannel


class State(TypedDict):
    messages: Annotated[list, TranscriptChannel]
    log: Annotated[list, TranscriptChannel]


def graph_on(saver):
    def draft(state):
        name = state["messages"][-1].id
        return {"messages": [AIMessage(t, id=f"{t} {name}") for t in ("draft", "aside")]}

    def review(state):
        *_, answer, aside = state["messages"]
        final = AIMessage("final", id=answer.id)
        return {"messages": [final, RemoveMessage(aside.id)], "log": AIMessage("ok", id=aside.id)}

    def approve(state):
        return {"log": AIMessage(interrupt("send?"), id=f"log {len(state['log'])}")}

    builder = StateGraph(State).add_sequence([draft, review, ("idle", lambda _: None), approve])
    return builder.add_edge(START, "draft").compile(saver)


def talk(graph, *names, **options):
    for name in names:
        graph.invoke({"messages": HumanMessage(name, id=name)}, thread(), **options)
        graph.invoke(Command(resume="sent"), thread(), **options)


def states(graph):
    return [state.values for state in graph.get_state_history(thread())]


@DURABILITY
def test_every_checkpoint_holds_what_the_official_saver_gives(open_memory, durability):
    official = graph_on(InMemorySaver())
    for graph in (official, graph_on(open_memory().checkpointer)):
        talk(graph, "q1", "q2", durability=durability)

    memory = open_memory()
    assert states(graph_on(memory.checkpointer)) == states(official)
    assert texts(memory.session("t").transcript()) == ["q1", "final", "q2", "final"]


def test_its_threads_can_be_imported_and_go_on(memory):
    official, ours = graph_on(InMemorySaver()), graph_on(memory.checkpointer)
    talk(official, "q1", "q2")

    memory.import_checkpoints(official.checkpointer)

    assert states(ours) == states(official)
    talk(ours, "q3")
    assert texts(memory.session("t").transcript())[-3:] == ["final", "q3", "final"]

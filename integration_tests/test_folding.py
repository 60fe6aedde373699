"""What a client that draws the state, or reads a stream, sees of a compaction."""

import operator
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import MessagesState
from langgraph.types import Overwrite

from integration_tests.compacting import (
    answering,
    compacting,
    exchanges,
    graph_of,
    labels,
    padded,
    said,
    talk,
)
from integration_tests.running import Streaming
from integration_tests.scripted import agent_of, thread
from integration_tests.writing import one_database
from langchain_session_memory import InvalidInputError, is_summary

pytestmark = one_database


def state(graph, name="t"):
    return graph.get_state(thread(name)).values["messages"]


def question(number):
    return {"messages": [HumanMessage(padded(f"q{number}"))]}


def test_the_state_shows_the_conversation_while_the_model_gets_the_summary(open_memory):
    memory, model = open_memory(**compacting()), answering()
    agent = agent_of(memory, model)
    for number in range(12):
        for values in agent.stream(question(number), thread(), stream_mode="values"):
            assert not any(map(is_summary, values["messages"]))

    assert labels(state(agent)) == said(12)
    assert any(map(is_summary, model.requests[-1])) and len(model.requests[-1]) < 12


def test_changes_from_outside_the_graph_fold_no_sooner(open_memory):
    memory = open_memory(**compacting())
    agent, session = agent_of(memory, answering()), memory.session("t")
    talk(agent, range(12))
    nodes = session.nodes()
    for change in (
        lambda: session.append(exchanges(6, start=12)),
        lambda: session.checkout(nodes[-3].id),
        lambda: session.switch(nodes[-1].id),
        lambda: session.append("Aside", parent=nodes[1].id),
        lambda: session.checkout(nodes[-2].id),
    ):
        change()
        assert state(agent) == session.transcript()
    assert any(map(is_summary, session.history()))
    assert state(agent, session.fork("copy").id) == session.transcript()


@pytest.mark.parametrize(
    ("options", "is_folded"),
    [({}, True), ({"fold_after": 1002}, False), ({"fold_after": None}, False)],
)
def test_the_state_is_folded_once_it_holds_more_than_so_many(open_memory, options, is_folded):
    memory = open_memory(**compacting())
    agent = agent_of(memory, answering(), middleware=[memory.middleware(**options)])
    agent.invoke({"messages": exchanges(500)[:-1]}, thread())
    assert len(state(agent)) == 1000

    talk(agent, [500])
    assert (len(state(agent)) < 12) == is_folded == any(map(is_summary, state(agent)))
    assert labels(memory.session("t").transcript()) == said(501)


class Listed(TypedDict):
    messages: Annotated[list, operator.add]


def folding(memory, kind):
    model, middleware = answering(), [memory.middleware(fold_after=0)]
    if kind == "agent":
        return agent_of(memory, model, middleware=middleware)
    if kind == "deep agent":
        return create_deep_agent(model, checkpointer=memory.checkpointer, middleware=middleware)
    answer = memory.prompt() | model | (lambda message: {"messages": [message]})
    return graph_of(memory, answer, kind, memory.checkpointer)


@pytest.mark.parametrize(
    ("kind", "written"),
    [("agent", list), ("deep agent", list), (MessagesState, list), (Listed, Overwrite)],
)
def test_a_fold_is_a_list_where_the_reducer_takes_one_and_streams_no_message(
    open_memory, kind, written
):
    memory = open_memory(**compacting())
    graph, folds, streamed = folding(memory, kind), [], []
    for number in range(12):
        modes = ["updates", "messages"]
        for mode, event in graph.stream(question(number), thread(), stream_mode=modes):
            if mode == "messages":
                streamed.append(event[0])
            elif fold := event.get("compact") or event.get("SessionMemory.before_agent"):
                folds.append(fold["messages"])

    assert folds and {type(fold) for fold in folds} == {written}
    assert labels(streamed) == said(12)[1::2]
    assert any(map(is_summary, state(graph))) and len(state(graph)) < 12
    assert labels(memory.session("t").transcript()) == said(12)


class Tracer(BaseCallbackHandler):
    def __init__(self):
        self.answers = []

    def on_llm_end(self, response, **_):
        self.answers.append(response.generations[0][0].text)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: RunnableLambda(m.invoke), lambda m: m.invoke]
)
async def test_no_event_is_about_the_summariser_but_a_tracer_hears_it(open_memory, wrap):
    summariser = Streaming(otherwise=lambda _: "GIST", streaming=True)
    memory, tracer = open_memory(**compacting(wrap(summariser))), Tracer()
    agent, config = agent_of(memory, Streaming()), {**thread(), "callbacks": [tracer]}
    for number in range(12):
        async for event in agent.astream_events(question(number), config):
            # A model's own start and end also tell what it was sent.
            data = {name: value for name, value in event["data"].items() if name != "input"}
            assert "GIST" not in str(data)
    assert "GIST" in tracer.answers


@pytest.mark.parametrize("fold_after", [-1, "10", True])
def test_a_wrong_fold_after_is_refused(memory, fold_after):
    with pytest.raises(InvalidInputError, match="fold_after"):
        memory.middleware(fold_after=fold_after)

"""`compaction_node()` and `prompt()`, in hand-built graphs and in chains."""

import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableFieldSpec
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from pydantic import BaseModel

from integration_tests.compacting import (
    Summariser,
    answering,
    compacting,
    graph_of,
    labels,
    padded,
    said,
    size,
    talk,
)
from integration_tests.scripted import thread
from integration_tests.writing import one_database
from langchain_session_memory import Block, InvalidInputError, is_summary

pytestmark = pytest.mark.filterwarnings("ignore:.*(RunnableWithMessageHistory|ChatMessageHistory)")


class Added(TypedDict):
    messages: Annotated[list, operator.add]


class Validated(BaseModel):
    messages: Annotated[list, add_messages]


@dataclass
class Data:
    messages: Annotated[list, add_messages]


class Replaced(TypedDict):
    messages: list


def node(memory, model, key="messages"):
    return memory.prompt() | model | (lambda answer: {key: [answer]})


@one_database
@pytest.mark.parametrize("schema", [MessagesState, Added, Validated, Data])
@pytest.mark.parametrize("form", [lambda text: ("user", text), lambda text: text])
async def test_the_node_folds_any_kind_of_state(open_memory, schema, form):
    summariser, model = Summariser(), answering()
    memory = open_memory(**compacting(summariser))
    graph = graph_of(memory, node(memory, model), schema, memory.checkpointer)
    for number in range(0, 10, 2):
        graph.invoke({"messages": [form(padded(f"q{number}"))]}, thread())
        state = await graph.ainvoke({"messages": [form(padded(f"q{number + 1}"))]}, thread())

    assert len(summariser.prompts) <= 4
    assert max(map(size, model.requests)) <= 400
    assert sum(map(is_summary, state["messages"])) == 1
    assert labels(memory.session("t").transcript()) == said(10)


@one_database
def test_the_node_folds_state_that_has_no_reducer_and_streams_only_answers(open_memory):
    memory, model = open_memory(**compacting()), answering()

    def answer(state):
        return {"messages": [*state["messages"], model.invoke(state["messages"])]}

    graph, held = graph_of(memory, answer, Replaced, memory.checkpointer), []
    for number in range(10):
        given = {"messages": add_messages(held, [padded(f"q{number}")])}
        streamed = [message for message, _ in graph.stream(given, thread(), stream_mode="messages")]
        assert labels(streamed) == [f"a{number}"]
        held = graph.get_state(thread()).values["messages"]

    assert sum(map(is_summary, held)) == 1
    assert labels(memory.session("t").transcript()) == said(10)


def test_the_node_saves_the_originals_under_another_checkpointer(open_memory):
    memory, model = open_memory(**compacting()), answering()

    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    state = talk(graph_of(memory, answer, MessagesState, InMemorySaver()), range(5))

    assert labels(state["messages"]) == ["q0", "a0", "summary 1", "a3", "q4", "a4"]
    assert labels(memory.session("t").transcript()) == said(5)[:-1]


def test_the_node_can_end_a_turn_and_use_another_key(open_memory):
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    memory = open_memory(**compacting(), messages_key="chat")
    steps = [("answer", node(memory, answering(), "chat")), ("compact", memory.compaction_node())]
    builder = StateGraph(State).add_sequence(steps).add_edge(START, "answer")
    graph = builder.compile(checkpointer=memory.checkpointer)
    for number in range(4):
        state = graph.invoke({"chat": padded(f"q{number}")}, thread())

    assert labels(state["chat"]) == ["q0", "a0", "summary 1", "q3", "a3"]


@one_database
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_prompt_alone_compacts_the_view_and_leaves_the_state(open_memory, durability):
    summariser, model = Summariser(), answering()
    memory = open_memory(**compacting(summariser), blocks=[Block("soul", provider="Be kind.")])
    builder = StateGraph(MessagesState).add_node("answer", node(memory, model))
    graph = builder.add_edge(START, "answer").compile(checkpointer=memory.checkpointer)

    state = talk(graph, range(10), durability=durability)

    assert labels(state["messages"]) == said(10)
    assert len(summariser.prompts) <= 4
    assert max(map(size, model.requests)) <= 400
    assert all("Be kind." in request[0].text for request in model.requests)


@one_database
@pytest.mark.parametrize("templated", [False, True])
async def test_a_chain_with_history_gets_the_prompt_and_stays_small(open_memory, templated):
    summariser, model = Summariser(), answering()
    memory = open_memory(**compacting(summariser), blocks=[Block("soul", provider="Be kind.")])
    chain = memory.prompt() | model
    if templated:
        chain = ChatPromptTemplate([("system", "Rules."), ("placeholder", "{messages}")]) | chain
    chain = RunnableWithMessageHistory(chain, memory.chat_history, input_messages_key="messages")
    config = {"configurable": {"session_id": "t"}}
    for number in range(0, 12, 2):
        chain.invoke({"messages": padded(f"q{number}")}, config)
        await chain.ainvoke({"messages": padded(f"q{number + 1}")}, config)

    assert len(summariser.prompts) <= 6
    assert max(map(size, model.requests)) <= 400
    system, *rest = model.requests[-1]
    assert "Be kind." in system.text
    assert ("Rules." in system.text) is templated
    assert sum(map(is_summary, rest)) == 1
    assert labels(memory.session("t").transcript()) == said(12)


def test_the_prompt_finds_the_session_of_a_chain_with_its_own_config_keys(open_memory):
    memory, model = open_memory(blocks=[Block("notes")]), answering()
    memory.session("web:7").write_block("notes", "Likes tea.")
    chain = RunnableWithMessageHistory(
        memory.prompt() | model,
        lambda chat: memory.chat_history(f"web:{chat}"),
        history_factory_config=[ConfigurableFieldSpec(id="chat", annotation=str)],
    )

    chain.invoke("q0", {"configurable": {"chat": "7"}})

    assert "Likes tea." in model.requests[0][0].text


def test_misuse_is_named(memory):
    with pytest.raises(InvalidInputError, match="compaction="):
        memory.compaction_node()
    with pytest.raises(InvalidInputError, match="thread_id"):
        memory.prompt().invoke(["hello"])
    with pytest.raises(InvalidInputError, match="messages_key"):
        memory.prompt().invoke({"input": "hello"}, thread())

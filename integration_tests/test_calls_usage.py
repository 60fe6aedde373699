"""Calls whose answers are not simply the next message to be saved."""

from contextlib import suppress

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from integration_tests.scripted import Scripted, agent_of, thread
from integration_tests.test_calls import metered, views

QUESTION = {"messages": "Hello"}


def saved(message):
    return {"messages": [message]}


def in_a_row(saver, *nodes):
    named = [(f"n{number}", node) for number, node in enumerate(nodes)]
    return StateGraph(MessagesState).add_sequence(named).add_edge(START, "n0").compile(saver)


def side_by_side(saver, *nodes):
    builder = StateGraph(MessagesState)
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node).add_edge(START, f"n{number}")
    return builder.compile(saver)


def fail(_):
    raise OSError("down")


def unpiped(memory, model):
    return lambda state: saved(model.invoke(memory.prompt().invoke(state)))


class Pausing(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return interrupt(handler(request).result[0].text)

    async def awrap_model_call(self, request, handler):
        return interrupt((await handler(request)).result[0].text)


GRAPHS = {
    "equal answers": lambda m, model: in_a_row(m.checkpointer, *[unpiped(m, model)] * 3),
    "never saved": lambda m, model: in_a_row(m.checkpointer, m.prompt() | model | (lambda _: {})),
    "parallel": lambda m, model: side_by_side(m.checkpointer, *[m.prompt() | model | saved] * 3),
    "failed": lambda m, model: in_a_row(m.checkpointer, m.prompt() | model | fail),
    "paused": lambda m, model: in_a_row(
        m.checkpointer, m.prompt() | model | (lambda _: interrupt("?"))
    ),
    "paused agent": lambda m, model: agent_of(m, model, middleware=[Pausing(), m.middleware()]),
    "another saver": lambda m, model: in_a_row(InMemorySaver(), m.prompt() | model | saved),
}


@pytest.mark.parametrize("name", GRAPHS)
async def test_usage_is_what_the_callback_counts(memory, name):
    for durability in ("sync", "async", "exit"):
        model, counter = metered(), UsageMetadataCallbackHandler()
        graph, config = GRAPHS[name](memory, model), {**thread(durability), "callbacks": [counter]}
        with suppress(OSError):
            graph.invoke(QUESTION, config, durability=durability)
        with suppress(OSError):
            await graph.ainvoke(QUESTION, config, durability=durability)

        assert memory.session(durability).usage() == counter.usage_metadata != {}
        assert views(memory.session(durability)) == model.requests


def test_a_parsed_answer_has_the_models_usage_and_the_saved_id(memory):
    model = metered()
    node = memory.prompt() | model | StrOutputParser() | (lambda text: saved(AIMessage(text)))
    answer = in_a_row(memory.checkpointer, node).invoke(QUESTION, thread())["messages"][-1]

    (call,) = memory.session("t").calls()

    assert (call.message_id, call.model, call.usage["output_tokens"]) == (answer.id, "big", 3)


def test_a_chains_failed_call_is_recorded(memory):
    model = Scripted(replies=[OSError("down")])
    with pytest.warns(match="deprecated"):
        chain = RunnableWithMessageHistory(memory.prompt() | model, memory.chat_history)
    with pytest.raises(OSError, match="down"):
        chain.invoke([HumanMessage("Hello")], {"configurable": {"session_id": "t"}})

    assert views(memory.session("t")) == model.requests


class Streaming(Scripted):
    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("Half"))
        self.otherwise(messages)
        yield ChatGenerationChunk(message=AIMessageChunk(" and the rest"))


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("piped", [False, True], ids=["middleware", "prompt"])
def test_a_stopped_call_has_the_id_of_its_partial_answer(memory, durability, piped):
    session = memory.session("t")
    model = Streaming(otherwise=lambda _: session.stop())
    node = memory.prompt() | model | saved
    graph = in_a_row(memory.checkpointer, node) if piped else agent_of(memory, model)

    with session.run() as run:
        list(graph.stream(QUESTION, run.config, stream_mode="messages", durability=durability))

    partial = session.transcript()[-1]
    assert partial.text == "Half"
    assert [call.message_id for call in session.calls()] == [partial.id]

"""What the stream, the log and `on_error` are told, and what a failed summary leaves."""

import logging

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState

from integration_tests.compacting import (
    answering,
    compacting,
    exchanges,
    folding_agent,
    graph_of,
    labels,
    on_demand,
    padded,
    said,
    talk,
    work,
    working,
)
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import one_database
from langchain_session_memory import CompactionError

STREAMING = FakeListChatModel(responses=["SECRET"])
FAILURES = {
    "raises": RuntimeError("down"),
    "blank": " \n",
    "tool call": calling("work"),
    "cut off by OpenAI": AIMessage("The user", response_metadata={"finish_reason": "length"}),
    "cut off by Anthropic": AIMessage("The user", response_metadata={"stop_reason": "max_tokens"}),
    "longer than its messages": padded("long", 5000),
}


async def awaiting(prompt):
    return (await STREAMING.ainvoke(prompt)).text


@pytest.fixture(params=["sync", "async"])
def stream(request):
    async def run(graph, text, mode):
        given = {"messages": [("user", text)]}
        if request.param == "async":
            return [item async for item in graph.astream(given, thread(), stream_mode=mode)]
        return list(graph.stream(given, thread(), stream_mode=mode))

    return run


@one_database
@pytest.mark.parametrize(
    "summariser",
    [STREAMING, lambda prompt: STREAMING.invoke(prompt).text, awaiting],
    ids=["model", "function", "async function"],
)
@pytest.mark.parametrize("kind", ["agent", "graph"])
async def test_only_new_answers_are_streamed(open_memory, stream, summariser, kind):
    memory, model = open_memory(**compacting(summariser)), answering()
    answer = memory.prompt() | model | (lambda message: {"messages": [message]})
    graph = graph_of(memory, answer, MessagesState, memory.checkpointer)
    graph = folding_agent(memory, model) if kind == "agent" else graph
    memory.session("t").append(exchanges(3))

    for number in (3, 4, 5):
        streamed = await stream(graph, padded(f"q{number}"), "messages")
        assert labels(message for message, _ in streamed) == [f"a{number}"]
    assert "SECRET" in labels(graph.get_state(thread()).values["messages"])


@one_database
async def test_start_and_end_are_streamed_and_logged_with_counts(open_memory, stream, caplog):
    caplog.set_level(logging.INFO, "langchain_session_memory")
    agent = agent_of(open_memory(**compacting()), working(6), [work])

    start, end = await stream(agent, padded("q0"), "custom")

    assert (start["type"], start["status"], start["session_id"]) == ("compaction", "start", "t")
    assert end["status"] == "end"
    assert start["tokens_before"] == end["tokens_before"] > 400 > end["tokens_after"]
    assert f"'tokens_after': {end['tokens_after']}" in caplog.text


@one_database
@pytest.mark.parametrize("reply", FAILURES.values(), ids=FAILURES)
async def test_a_failed_summary_is_reported_and_the_turn_goes_on(open_memory, caplog, reply):
    errors = []
    memory = open_memory(**compacting(Scripted(replies=[reply]), on_error=errors.append))
    agent = agent_of(memory, answering())
    talk(agent, range(3))

    events = list(agent.stream({"messages": padded("q3", 200)}, thread(), stream_mode="custom"))

    assert [event["status"] for event in events] == ["start", "error"]
    (error,) = errors
    assert error is reply or isinstance(error, CompactionError)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert memory.session("t").summaries() == []
    assert labels(memory.session("t").history()) == said(4)


def test_retries_back_off_and_then_recover(open_memory):
    summariser = Scripted(replies=[RuntimeError("down")] * 3, otherwise=lambda messages: "summary")
    session = open_memory(**compacting(summariser)).session("t")
    session.append(exchanges(4))

    for message in exchanges(8, 4):
        session.append(message)
    assert len(summariser.requests) == 3
    session.append("one more")
    assert [summary.text for summary in session.summaries()] == ["summary"]
    assert len(session.transcript()) == 25


def test_a_failing_on_error_cannot_break_an_append(open_memory):
    settings = compacting(lambda prompt: 1 / 0, on_error=lambda error: [][0])
    session = open_memory(**settings).session("t")

    assert len(session.append(exchanges(6))) == len(session.history()) == 12


async def test_compact_raises_with_the_cause_and_tells_on_error(open_memory):
    errors = []

    async def on_error(error):
        errors.append(error)

    session = open_memory(**on_demand(lambda prompt: 1 / 0, on_error=on_error)).session("t")
    await session.aappend(exchanges(4))

    with pytest.raises(CompactionError) as raised:
        await session.acompact()
    assert errors == [raised.value.__cause__]
    assert isinstance(errors[0], ZeroDivisionError)

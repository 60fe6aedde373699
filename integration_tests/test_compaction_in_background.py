"""Summaries that a turn does not wait for, and waits for a summariser that end."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.exceptions import ContextOverflowError

from integration_tests.compacting import (
    answering,
    compacting,
    exchanges,
    folding_agent,
    labels,
    on_demand,
    padded,
    said,
    size,
    talk,
)
from integration_tests.lists import get
from integration_tests.scripted import Scripted, agent_of, thread
from langchain_session_memory import Compaction, CompactionError, is_summary
from langchain_session_memory.compaction import summarizer


class Held:
    """A summariser that answers when it is told to."""

    def __init__(self):
        self.calls, self.started, self.go = 0, threading.Event(), threading.Event()

    def __call__(self, prompt):
        self.calls += 1
        self.started.set()
        assert self.go.wait(60)
        return "summary"


def settle(memory, held=None):
    """Let the summary in flight finish."""
    if held:
        held.go.set()
    with memory._parts.compactor.flights.turn("t"):
        pass


def test_turns_go_on_and_a_later_one_picks_the_summary_up(open_memory):
    held, model = Held(), answering()
    memory = open_memory(**compacting(held, background=True))
    agent = folding_agent(memory, model)
    for turn in range(6):
        with memory.session("t").run() as run:
            talk(agent, [turn], run.config)
    assert labels(model.requests[-1]) == said(6)[:-1]
    assert held.started.wait(60) and held.calls == 1

    settle(memory, held)
    state = talk(agent, [6])
    assert labels(model.requests[-1])[2] == labels(state["messages"])[2] == "summary"
    assert labels(memory.session("t").transcript()) == said(7)


def test_a_history_is_folded_by_the_next_append(open_memory):
    held = Held()
    memory = open_memory(**compacting(held, background=True))
    memory.session("t").append(exchanges(6))
    settle(memory, held)
    memory.session("t").append("more")

    assert labels(get(memory.checkpointer, thread()))[2] == "summary"


@pytest.mark.parametrize("profile", [{"max_input_tokens": 740}, None], ids=["stated", "refused"])
def test_a_request_that_does_not_fit_waits_for_the_summary_in_flight(open_memory, profile):
    def answer(messages):
        return ContextOverflowError("long") if size(messages) > 600 else "fits"

    held, model = Held(), Scripted(otherwise=answer, profile=profile)
    memory = open_memory(**compacting(held, background=True))
    memory.session("t").append(exchanges(6))
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(talk, agent_of(memory, model), [6])
        with pytest.raises(TimeoutError):
            turn.result(0.3)
        held.go.set()
        assert turn.result()["messages"][-1].text == "fits"
    assert held.calls == 1 and any(map(is_summary, model.requests[-1]))


@pytest.mark.parametrize("change", ["erase", "delete"])
def test_a_summary_is_dropped_if_meanwhile_you(open_memory, change):
    held = Held()
    memory = open_memory(**compacting(held, background=True))
    session = memory.session("t")
    session.append(exchanges(6))
    assert held.started.wait(60)
    {"erase": lambda: session.erase("q2"), "delete": session.delete}[change]()
    settle(memory, held)

    assert session.summaries() == []


def test_an_async_summariser_outlives_the_event_loop_of_its_turn(open_memory):
    started, loops = threading.Event(), []

    async def summarise(prompt):
        loops.append(asyncio.get_running_loop())
        started.set()
        await asyncio.sleep(60 if len(loops) == 1 else 0)
        return "summary"

    async def turn():
        await memory.session("t").aappend(exchanges(6))
        await asyncio.to_thread(started.wait, 60)

    memory = open_memory(**compacting(summarise, background=True))
    asyncio.run(turn())
    settle(memory)
    assert [summary.text for summary in memory.session("t").summaries()] == ["summary"]


async def test_a_sync_call_does_not_wait_for_a_summary_that_needs_its_event_loop(open_memory):
    started, loop = asyncio.Event(), asyncio.get_running_loop()

    async def summarise(prompt):
        if asyncio.get_running_loop() is loop:
            started.set()
            await asyncio.Event().wait()
        return "summary"

    session = open_memory(**compacting(summarise, background=True)).session("t")
    await session.aappend(exchanges(6))
    await started.wait()
    assert session.compact().text == "summary"


def test_the_default_threshold_follows_the_model(open_memory):
    settings = {**compacting(), "compaction": Compaction(lambda prompt: "summary")}
    model = Scripted(otherwise=lambda _: padded("a"), profile={"max_input_tokens": 1000})
    talk(agent_of(open_memory(**settings), model), range(12))

    assert 600 < max(map(size, model.requests)) <= 800
    assert any(map(is_summary, model.requests[-1]))


@pytest.mark.parametrize("ended_by", ["cancelling", "the limit"])
async def test_an_async_summariser_is_cancelled_by(open_memory, monkeypatch, ended_by):
    started, ended = asyncio.Event(), asyncio.Event()

    async def summarise(prompt):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    if ended_by == "the limit":
        monkeypatch.setattr(summarizer, "_ANSWER_SECONDS", 0.5)
    session = open_memory(**on_demand(summarise)).session("t")
    await session.aappend(exchanges(4))
    task = asyncio.create_task(session.acompact())
    await started.wait()
    if ended_by == "cancelling":
        task.cancel()
    with pytest.raises(asyncio.CancelledError if ended_by == "cancelling" else CompactionError):
        await task
    await asyncio.wait_for(ended.wait(), 60)

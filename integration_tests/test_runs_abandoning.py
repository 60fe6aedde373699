"""What a leased run leaves behind when it is cancelled or abandoned."""

import asyncio
import threading
import time

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.types import Command

from integration_tests.running import Gate, Streaming, invoke, tool_that
from integration_tests.scripted import agent_of, calling, texts
from integration_tests.test_runs_stopping import HI, assert_goes_on, deep_agent_of, nested_agent_of
from langchain_session_memory import SessionMemory

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@pytest.fixture
def lite(tmp_path):
    """For rules that do not depend on the database."""
    with SessionMemory(tmp_path / "memory.db") as memory:
        yield memory


def test_what_was_erased_meanwhile_is_not_saved_with_the_partial_answer(lite):
    session, gate = lite.session("t"), Gate()
    secret, *_ = session.append(["door xyzzy", ("ai", "Noted")])
    model = Streaming(replies=[calling("search_history", query="door"), ["Once", gate]])
    with session.run() as run:
        tokens = agent_of(lite, model).stream(
            HI, run.config, stream_mode="messages", durability="exit"
        )
        assert "xyzzy" in next(token for token, _ in tokens if token.type == "tool").text
        assert next(tokens)[0].text == "Once"
        session.erase(secret.id)
    gate.opened.set()
    tokens.close()

    assert texts(session.transcript())[-1] == "Once"
    assert "xyzzy" not in repr(session.transcript())
    assert session.calls()[0].message_id == session.transcript()[3].id


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("build", [agent_of, deep_agent_of])
def test_an_abandoned_stream_keeps_its_text_and_writes_no_more(lite, build, durability):
    session, gate = lite.session("t"), Gate()
    model = Streaming(replies=[["Once", gate, " upon"]])
    agent = build(lite, model)
    with pytest.raises(ConnectionError), session.run() as run:
        tokens = agent.stream(HI, run.config, stream_mode="messages", durability=durability)
        assert next(tokens)[0].text == "Once"
        raise ConnectionError
    gate.opened.set()
    tokens.close()

    assert texts(session.transcript()) == ["Hi", "Once"]
    assert_goes_on(session, agent, model)


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("build", [agent_of, deep_agent_of, nested_agent_of])
def test_breaking_out_of_a_sync_stream_ends_the_answer(lite, build, durability):
    session, endless = lite.session("t"), ["", lambda: time.sleep(0.01)] * 6000
    model = Streaming(replies=[["Once", *endless, " upon"]])
    agent, options = build(lite, model), {"durability": durability, "subgraphs": True}
    with session.run() as run:
        for _ in agent.stream(HI, run.config, stream_mode="messages", **options):
            break

    assert texts(session.transcript()) == ["Hi", "Once"]
    assert session.transcript()[-1].response_metadata == {"stopped": True}
    assert_goes_on(session, agent, model)


def test_a_graph_that_the_block_starts_next_follows_the_partial_answer(lite):
    session, endless = lite.session("t"), ["", lambda: time.sleep(0.01)] * 6000
    agent = agent_of(lite, Streaming(replies=[["Once", *endless]]))
    with session.run() as run:
        next(agent.stream(HI, run.config, stream_mode="messages"))
        agent.invoke({"messages": "Next"}, run.config)

    assert texts(session.transcript()) == ["Hi", "Once", "Next", "re: Next"]


@pytest.mark.parametrize("held", [False, True])
def test_leaving_before_the_first_node_keeps_the_question(lite, held):
    session, model = lite.session("t"), Streaming()
    agent = agent_of(lite, model)
    with session.run() as run:
        states = agent.stream(HI, run.config, stream_mode="values", durability="sync")
        next(states)
        if not held:
            states.close()
    states.close()

    assert texts(session.transcript()) == ["Hi"]
    assert_goes_on(session, agent, model)


async def test_a_client_that_disconnects_keeps_its_partial_answer(memory):
    session, gate, heard = memory.session("t"), Gate(), asyncio.Event()
    model = Streaming(replies=[["Once", gate, " upon"]])
    agent = agent_of(memory, model)

    async def respond():
        async with session.arun() as run:
            async for _ in agent.astream(HI, run.config, stream_mode="messages"):
                heard.set()

    request = asyncio.create_task(respond())
    await heard.wait()
    while not request.done():  # A server's cancel scope cancels again at each await.
        request.cancel()
        await asyncio.sleep(0)
    gate.opened.set()
    async with session.arun(if_busy="wait"):
        assert texts(session.transcript()) == ["Hi", "Once"]

    assert request.cancelled() and session.transcript()[-1].response_metadata == {"stopped": True}
    assert_goes_on(session, agent, model)


class Stalling(Streaming):
    async def _astream(self, *args, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("Once"))
        await asyncio.Event().wait()


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("build", [agent_of, deep_agent_of, nested_agent_of])
async def test_breaking_out_of_an_async_stream_keeps_its_text(lite, build, durability):
    session, model = lite.session("t"), Stalling()
    agent, options = build(lite, model), {"durability": durability, "subgraphs": True}
    async with session.arun() as run:
        async for _ in agent.astream(HI, run.config, stream_mode="messages", **options):
            break

    assert texts(session.transcript()) == ["Hi", "Once"]
    assert len(session.calls()) == 1
    assert_goes_on(session, agent, model)


@pytest.mark.parametrize("static", [False, True])
def test_leaving_at_an_approval_keeps_the_pause(lite, static):
    session, paid = lite.session("t"), threading.Event()
    pause = {"middleware": [HumanInTheLoopMiddleware({"pay": True})]}
    pause = {"interrupt_before": ["tools"]} if static else pause
    agent = agent_of(lite, Streaming(replies=[calling("pay")]), [tool_that(paid.set)], **pause)
    with session.run() as run:
        for update in agent.stream(HI, run.config, stream_mode="updates"):
            if "__interrupt__" in update:
                break
    assert not paid.is_set() and not session.stop()

    invoke(session, agent, None if static else APPROVE)
    assert paid.is_set()

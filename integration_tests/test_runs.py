"""Who gets a session's lease, and what it keeps out."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident

import pytest
import sqlalchemy
from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.proxy import Proxy
from integration_tests.running import Gate, Streaming, ainvoke, invoke, stream, tool_that, until
from integration_tests.scripted import agent_of, calling, texts, thread
from langchain_session_memory import (
    InvalidInputError,
    NotFoundError,
    OwnershipError,
    SessionBusyError,
    SessionMemory,
    SessionMemoryError,
)
from langchain_session_memory.runs import lease as leases

HI = {"messages": "Hi"}


def is_free(session):
    try:
        with session.run():
            return True
    except SessionBusyError:
        return False


@pytest.mark.parametrize("if_busy", ["reject", "wait"])
def test_a_second_run_is_refused_until_the_first_ends(open_memory, if_busy):
    other = open_memory()
    with open_memory().session("t").run():
        with pytest.raises(SessionBusyError), other.session("t").run(if_busy=if_busy, timeout=0.1):
            pass
        assert is_free(other.session("another"))
    assert is_free(other.session("t"))


def test_a_run_that_interrupts_follows_the_partial_answer(memory):
    session = memory.session("t")

    def send_again():
        with session.run(if_busy="interrupt") as run:
            agent.invoke({"messages": "Never mind"}, run.config)

    def be_interrupted():
        second.append(pool.submit(send_again))
        until(lambda: first.stopped)

    agent, second = agent_of(memory, Streaming(replies=[["Once", be_interrupted, " upon"]])), []
    with ThreadPoolExecutor() as pool, session.run() as first:
        list(agent.stream(HI, first.config, stream_mode="messages"))
    second[0].result()

    assert texts(session.transcript()) == ["Hi", "Once", "Never mind", "re: Never mind"]


async def test_a_hundred_waiters_hold_no_connection_and_no_worker(postgres_url):
    engine = sqlalchemy.create_engine(
        postgres_url.replace("postgresql:", "postgresql+psycopg:"), pool_size=2, max_overflow=0
    )
    memory, served = SessionMemory(engine), []

    async def wait():
        async with memory.session("t").arun(if_busy="wait", timeout=200):
            served.append(len(served))

    async with memory.session("t").arun():
        waiters = [asyncio.create_task(wait()) for _ in range(100)]
        await agent_of(memory).ainvoke(HI, thread("another"))
        assert not served and not any(waiter.done() for waiter in waiters)
        for waiter in waiters[3:]:
            waiter.cancel()
    await asyncio.wait(waiters)

    assert served == [0, 1, 2]
    until(lambda: is_free(memory.session("t")))
    memory.close()
    engine.dispose()


async def test_waiting_sends_share_a_few_threads(tmp_path, monkeypatch):
    gate, workers = Gate(), set()

    def take(_):  # It blocks, as it does while another writer holds the file.
        workers.add(get_ident())
        gate()
        return True

    monkeypatch.setattr(leases.Lease, "take", take)
    with SessionMemory(tmp_path / "memory.db") as memory:
        sends = [asyncio.create_task(memory.session("t").arun().__aenter__()) for _ in range(200)]
        await asyncio.to_thread(gate.wait)
        assert await memory.session("t").ainfo() is None
        assert len(workers) <= 16
        gate.opened.set()
        await asyncio.gather(*sends)


async def test_a_run_that_is_cancelled_as_it_takes_the_lease_gives_it_back(memory, monkeypatch):
    gate, take = Gate(), leases.Lease.take
    monkeypatch.setattr(leases.Lease, "take", lambda lease: (take(lease), gate())[0])
    entering = asyncio.ensure_future(memory.session("t").arun().__aenter__())
    await asyncio.to_thread(gate.wait)
    entering.cancel()
    await asyncio.wait([entering])
    gate.opened.set()

    async with memory.session("t").arun(if_busy="wait", timeout=15):
        assert entering.cancelled()


def test_taking_and_releasing_cost_one_round_trip_each(postgres_url, monkeypatch):
    monkeypatch.setattr(leases, "_attend", lambda *_: None)  # The poll has its own clock.
    with Proxy(postgres_url, delay=0) as proxy, SessionMemory(proxy.url) as memory:
        assert is_free(memory.session("old", "ann"))
        for name in ("old", "new"):
            before = proxy.round_trips
            with memory.session(name, "ann").run():
                assert proxy.round_trips == before + 1
            assert proxy.round_trips == before + 2


async def test_the_lease_holds_while_the_event_loop_is_blocked(open_memory, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 4)
    memory = open_memory()
    agent = agent_of(memory, middleware=[])
    async with memory.session("t").arun() as run:
        time.sleep(4.5)
        assert not is_free(open_memory().session("t"))
        await agent.ainvoke(HI, run.config)

    assert texts(memory.session("t").transcript()) == ["Hi", "re: Hi"]


@pytest.mark.parametrize("minutes", [-10, 10])
def test_a_workers_clock_does_not_decide_when_a_lease_ends(open_memory, monkeypatch, minutes):
    def skew(patch, seconds):
        patch.setattr(time, "time", lambda real=time.time: real() + seconds)
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() + seconds * 10**9)

    with monkeypatch.context() as patch:
        skew(patch, 60 * minutes)
        with open_memory().session("t").run():
            skew(patch, -120 * minutes)
            assert not is_free(open_memory().session("t"))


async def test_a_stop_with_no_run_does_nothing(memory):
    session = memory.session("t")
    assert not await session.astop() and memory.sessions() == []
    with session.run() as first:
        assert await session.astop()

    assert first.stopped and not session.stop()
    assert not invoke(session, agent_of(memory), HI).stopped
    assert texts(session.transcript()) == ["Hi", "re: Hi"]


def test_changes_from_outside_the_run_are_refused(memory):
    (node,) = memory.session("t").append(HumanMessage("Hi", id="m"))
    session, outside = memory.session("t"), memory.session("t")
    changes = [
        lambda: outside.append("More"),
        lambda: outside.update(HumanMessage("Hello", id="m")),
        lambda: outside.checkout(node.id),
        lambda: memory.chat_history("t").add_user_message("More"),
        lambda: pool.submit(session.append, "More").result(),
    ]
    with session.run(), ThreadPoolExecutor() as pool:
        for change in changes:
            with pytest.raises(SessionBusyError, match="running"):
                change()
        outside.rename("A title is not the conversation")

    assert texts(session.transcript()) == ["Hi"]
    outside.append("More")


def test_the_block_and_the_runs_tools_may_change_the_session(memory):
    session = memory.session("t")
    session.append([HumanMessage("Typo"), AIMessage("What?")])

    def take_notes():
        memory.session("t").update(HumanMessage("Hello", id="m"))
        memory.session("log").append("The lease is not this session's.")

    agent = agent_of(memory, Streaming(replies=[calling("pay")]), [tool_that(take_notes)])
    with session.run() as run:
        session.checkout(None)
        agent.invoke({"messages": HumanMessage("Hi", id="m")}, run.config, durability="sync")

    assert texts(session.transcript()) == ["Hello", "", "pay done", "re: pay done"]
    assert len(memory.session("log").transcript()) == 1


@pytest.mark.parametrize("destroy", ["clear", "delete"])
def test_destroying_the_session_wins_over_its_run(open_memory, destroy):
    memory, other = open_memory(), open_memory().session("t")
    agent = agent_of(memory, Streaming(replies=[["Once", getattr(other, destroy), " upon"]]))
    with pytest.raises(SessionMemoryError, match="cleared"):
        stream(memory.session("t"), agent, HI)

    assert other.transcript() == [] and is_free(other)


@pytest.mark.parametrize("drive", [invoke, ainvoke])
def test_a_run_that_has_just_lost_its_lease_starts_no_tool(memory, drive, monkeypatch):
    monkeypatch.setattr(leases, "_attend", lambda *_: None)
    paid = threading.Event()

    def lose_then_call(_):
        memory.session("t").clear()
        return calling("pay")

    agent = agent_of(memory, Streaming(otherwise=lose_then_call), [tool_that(paid.set)])
    with pytest.raises(SessionMemoryError, match="cleared"):
        drive(memory.session("t"), agent, HI, durability="exit")
    assert not paid.is_set()


def test_an_erasure_wins_and_the_run_goes_on(memory):
    session = memory.session("t")
    session.append([HumanMessage("Code 48151", id="m"), AIMessage("Noted")])
    erase = lambda: memory.session("t").erase("m")  # noqa: E731
    stream(session, agent_of(memory, Streaming(replies=[["Once", erase, session.stop, "…"]])), HI)

    assert texts(session.transcript()) == ["[erased]", "Noted", "Hi", "Once"]


def test_a_config_is_useless_for_writing_after_its_block(memory):
    session, agent = memory.session("t"), agent_of(memory)
    config = invoke(session, agent, HI).config
    for write in (lambda: agent.invoke(HI, config), lambda: agent.update_state(config, HI)):
        with pytest.raises(SessionBusyError):
            write()

    assert texts(agent.get_state(config).values["messages"]) == ["Hi", "re: Hi"]


def test_a_copy_of_a_running_session_has_no_lease(memory):
    memory.session("t").append("Hi")
    with memory.session("t").run():
        memory.checkpointer.copy_thread("t", "copy")
        assert is_free(memory.session("t").fork("fork")) and is_free(memory.session("copy"))


def test_a_run_at_a_message_regenerates_or_edits(memory):
    session, agent = memory.session("t"), agent_of(memory, Streaming(replies=["A", "B", "B2"]))
    for question in ("One", "Two"):
        invoke(session, agent, {"messages": question})
    _, answer, question, _ = session.transcript()

    with session.run(at=question.id) as run:
        agent.invoke(None, run.config)
        agent.invoke({"messages": "Three"}, run.config)
    assert texts(session.transcript()) == ["One", "A", "Two", "B2", "Three", "re: Three"]
    with session.run(at=answer.id) as run:
        agent.invoke({"messages": "Too"}, run.config)
    assert texts(session.transcript()) == ["One", "A", "Too", "re: Too"]
    assert [node.message.text for node in session.branches(answer.id)] == ["Two", "Too"]


def test_a_run_that_cannot_start_leaves_the_session_free(memory):
    session = memory.session("t")
    question, _ = session.append([HumanMessage("Hi"), AIMessage("Hello")])
    for at in ("unknown", question.id):
        with pytest.raises(NotFoundError), session.run(at=at):
            pass
        assert is_free(session)


@pytest.mark.parametrize("bad", [{"if_busy": "queue"}, {"timeout": -1}, {"timeout": None}])
def test_bad_arguments_are_refused(bad):
    with (
        SessionMemory(":memory:") as memory,
        pytest.raises(InvalidInputError, match=next(iter(bad))),
    ):
        memory.session("t").run(**bad)


def test_another_user_can_neither_run_nor_stop_a_session(memory):
    stranger, entered = memory.session("t", "bob"), threading.Event()
    with memory.session("t", "ann").run() as run:
        with pytest.raises(OwnershipError), stranger.run(if_busy="interrupt"):
            entered.set()
        with pytest.raises(OwnershipError):
            stranger.stop()
    with pytest.raises(OwnershipError), stranger.run():
        entered.set()

    assert not run.stopped and not entered.is_set()

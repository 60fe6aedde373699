"""Sends that meet a busy or a changed session: their order, and `after`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from integration_tests.lists import sql
from integration_tests.running import Gate, Streaming, stream, tool_that, until
from integration_tests.scripted import agent_of, calling, texts
from langchain_session_memory import InvalidInputError, SessionBusyError
from langchain_session_memory.calls.pending import Pending
from langchain_session_memory.runs import lease


def waiting(url):
    return sql(url, "SELECT count(*) FROM sm_waiters")[0][0]


def line_up(pool, url, send, count):
    """Starts each send once the one before it is waiting."""
    sends = []
    for number in range(1, count + 1):
        sends.append(pool.submit(send, number))
        until(lambda: waiting(url) == len(sends))
    return sends


def test_sends_that_wait_are_served_in_the_order_of_their_arrival(open_memory, url):
    memories, served = [open_memory() for _ in range(3)], []

    def send(number):
        with memories[number % 3].session("t").run(if_busy="wait"):
            served.append(number)

    with ThreadPoolExecutor(8) as pool:
        with memories[0].session("t").run():
            sends = line_up(pool, url, send, 8)
        send(9)
        assert [sent.result() for sent in sends] == [None] * 8
    assert served == list(range(1, 10)) and waiting(url) == 0


def test_of_several_sends_that_interrupt_the_newest_is_answered(memory, url):
    model = Streaming(replies=[calling("pay")])
    agent, session = agent_of(memory, model, [tool_that(gate := Gate())]), memory.session("t")

    def send(number):
        with memory.session("t").run(if_busy="interrupt") as run:
            agent.invoke({"messages": f"q{number}"}, run.config)
        return run.stopped

    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(send, 0)
        gate.wait()
        sends = line_up(pool, url, send, 4)
        gate.opened.set()
        assert [sent.result() for sent in (first, *sends)] == [True] * 4 + [False]
    assert texts(session.transcript())[3:] == ["q1", "q2", "q3", "q4", "re: q4"]
    assert len(model.requests) == 2


async def test_a_send_that_gives_up_leaves_the_line(memory, url):
    async def send(timeout):
        async with memory.session("t").arun(if_busy="wait", timeout=timeout):
            pass

    async with memory.session("t").arun():
        with pytest.raises(SessionBusyError):
            await send(0.1)
        assert waiting(url) == 0
        task = asyncio.create_task(send(60))
        await asyncio.to_thread(until, lambda: waiting(url))
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await asyncio.to_thread(until, lambda: not waiting(url))


def test_a_send_that_died_in_line_holds_up_others_only_until_it_expires(memory, url, monkeypatch):
    session = memory.session("t")
    session.append("Hi")
    dead = lease.Lease(memory._trees, "t", None, Pending())
    monkeypatch.setattr(lease, "_LINE_SECONDS", 600)
    dead.wait(interrupts=False)
    with pytest.raises(SessionBusyError), session.run():
        pass

    sql(url, "UPDATE sm_waiters SET until = 1")
    with session.run():
        assert session.info().status == "running"
    session.delete()
    assert waiting(url) == 0


def test_a_stale_send_is_refused_before_anything_is_written(memory):
    agent, session = agent_of(memory), memory.session("t")
    with pytest.raises(SessionBusyError, match="has changed"), session.run(after="node:1:2"):
        pass
    assert session.info() is None

    with session.run(after="") as run:
        agent.invoke({"messages": "one"}, run.config)
    question, answer = session.nodes()
    version = session.wait_for_change()
    for stale in ("", question.id, "unknown"):
        with pytest.raises(SessionBusyError), session.run(after=stale, at=question.id):
            pass
    assert session.wait_for_change() == version

    with session.run(after=answer.id, at=question.id) as run:
        agent.invoke(None, run.config)
    assert len(session.branches(question.id)) == 2
    with pytest.raises(InvalidInputError, match="after"):
        session.run(after=answer)


def test_a_send_that_waited_is_stale_if_the_run_before_it_added_a_message(memory, url):
    session = memory.session("t")
    (seen,) = session.append("one")

    def send(_):
        with memory.session("t").run(if_busy="wait", after=seen.id):
            pytest.fail("It ran.")

    with ThreadPoolExecutor() as pool:
        with session.run():
            (sent,) = line_up(pool, url, send, 1)
            session.append("two")
        with pytest.raises(SessionBusyError, match="has changed"):
            sent.result()
    assert session.info().status == "idle"


def test_a_stale_send_interrupts_no_run(memory):
    session = memory.session("t")
    stream(session, agent_of(memory, Streaming()), {"messages": "one"})
    with session.run() as run, pytest.raises(SessionBusyError, match="has changed"):
        memory.session("t").run(if_busy="interrupt", after="").__enter__()
    assert not run.stopped


def test_the_answer_that_a_send_interrupts_does_not_make_it_stale(memory):
    agent = agent_of(memory, Streaming(replies=[["Hel", gate := Gate(), "lo"]]))
    session = memory.session("t")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(stream, session, agent, {"messages": "one"}, durability="sync")
        gate.wait()
        with memory.session("t").run(if_busy="interrupt", after=session.nodes()[-1].id) as run:
            agent.invoke({"messages": "two"}, run.config)
        gate.opened.set()
        assert first.result().stopped
    assert texts(session.transcript()) == ["one", "Hel", "two", "re: two"]

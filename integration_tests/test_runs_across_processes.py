"""Leases between worker processes, on each database and through PgBouncer."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import Command

from integration_tests.running import PATIENCE, Gate, Streaming, invoke, stream, tool_that
from integration_tests.scripted import agent_of, calling, texts
from integration_tests.test_processes import processes, run_all
from langchain_session_memory import SessionBusyError, SessionMemory
from langchain_session_memory.runs import lease
from langchain_session_memory.storage.tables import sessions

HI = {"messages": "Hi"}


@pytest.fixture(params=["sqlite", "postgres", "postgres through pgbouncer"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'memory.db'}"
    direct = request.getfixturevalue("migrated_postgres_url")
    return request.getfixturevalue("pgbouncer").url_for(direct) if " " in request.param else direct


@contextmanager
def worker(target, *args):
    process = processes.Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def send_five(url, name, barrier):
    memory = SessionMemory(url)
    agent, session = agent_of(memory), memory.session("t")
    questions = [{"messages": f"{name}.{n}"} for n in range(5)]

    def send(question):
        with session.run(if_busy="wait", timeout=200) as run:
            agent.invoke(question, run.config)

    async def asend(question):
        async with session.arun(if_busy="wait", timeout=200) as run:
            await agent.ainvoke(question, run.config)

    async def asend_all():
        await asyncio.gather(*map(asend, questions))

    barrier.wait()
    if name % 2:
        asyncio.run(asend_all())
    else:
        list(ThreadPoolExecutor(5).map(send, questions))


def test_twenty_sends_from_four_processes_make_one_branch_of_whole_turns(url, memory):
    barrier = processes.Barrier(4)
    run_all(send_five, [(url, name, barrier) for name in range(4)])

    said = texts(memory.session("t").transcript())
    assert sorted(said[::2]) == [f"{name}.{n}" for name in range(4) for n in range(5)]
    assert said[1::2] == [f"re: {question}" for question in said[::2]]


def careful_agent(memory, effect, replies=()):
    middleware = [HumanInTheLoopMiddleware({"pay": True}), memory.middleware()]
    return agent_of(memory, Streaming(replies=replies), [tool_that(effect)], middleware=middleware)


def approve(url, if_busy, barrier, paid):
    memory = SessionMemory(url)
    agent = careful_agent(memory, paid.release)
    barrier.wait()
    with suppress(SessionBusyError), memory.session("t").run(if_busy=if_busy) as run:
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), run.config)


@pytest.mark.parametrize("if_busy", ["reject", "wait"])
def test_a_double_resume_runs_its_tool_once(url, memory, if_busy):
    invoke(memory.session("t"), careful_agent(memory, None, [calling("pay")]), HI)
    barrier, paid = processes.Barrier(2), processes.Semaphore(0)
    run_all(approve, [(url, if_busy, barrier, paid)] * 2)

    assert [paid.acquire(False), paid.acquire(False)] == [True, False]
    assert texts(memory.session("t").transcript()) == ["Hi", "", "pay done", "re: pay done"]


def answer_slowly(url, gate):
    memory = SessionMemory(url)
    agent = agent_of(memory, Streaming(replies=[["Once", gate, " upon"]]))
    assert stream(memory.session("t"), agent, HI).stopped


async def test_a_stop_reaches_another_process_before_its_next_token(url, memory):
    gate = Gate(processes.Event)
    with worker(answer_slowly, url, gate) as holder:
        gate.wait()
        assert await memory.session("t").astop()
        gate.opened.set()
        assert exit_code(holder) == 0

    assert texts(memory.session("t").transcript()) == ["Hi", "Once"]


def hold_briefly(url, pipe):
    """Waits on a pipe: a process that is killed or paused could keep an event's lock."""
    lease.LEASE_SECONDS, memory = 4, SessionMemory(url)

    def call_when_told(_):
        pipe.send("holding")
        pipe.recv()
        return calling("pay")

    tools = [tool_that(lambda: os._exit(1))]
    agent = agent_of(memory, Streaming(otherwise=call_when_told), tools, middleware=[])
    with pytest.raises(SessionBusyError):
        invoke(memory.session("t"), agent, HI, durability="sync")


def test_a_killed_holder_frees_the_session(url, memory):
    here, there = processes.Pipe()
    with worker(hold_briefly, url, there):
        assert here.poll(PATIENCE)

    assert lease.LEASE_SECONDS + 1 < 30
    with memory.session("t").run(if_busy="wait") as run:
        agent_of(memory).invoke({"messages": "Again"}, run.config)
    assert texts(memory.session("t").transcript()) == ["Hi", "Again", "re: Again"]


def test_a_paused_holder_that_wakes_cannot_write_or_run_a_tool(url, memory):
    here, there = processes.Pipe()
    with worker(hold_briefly, url, there) as holder:
        assert here.poll(PATIENCE)

        def pause(tx):
            # While this has the write lock, the holder is not paused inside a write of its own.
            sessions.find(tx, "t", lock=True)
            os.kill(holder.pid, signal.SIGSTOP)

        memory._trees.database.write("t", pause)
        with memory.session("t").run(if_busy="wait") as run:
            agent_of(memory).invoke({"messages": "Again"}, run.config)
            here.send("go on")
            os.kill(holder.pid, signal.SIGCONT)
            assert exit_code(holder) == 0

    assert texts(memory.session("t").transcript()) == ["Hi", "Again", "re: Again"]
    assert len(memory.session("t").branches(memory.session("t").transcript()[0].id)) == 1

"""`wait_for_change`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import interrupt

from integration_tests.lists import sql
from integration_tests.running import PATIENCE, tool_that, until
from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import InvalidInputError, OwnershipError
from langchain_session_memory.runs import watching

FOREVER = 10 * PATIENCE


def test_the_version_changes_with_messages_head_title_and_status(open_memory, url):
    memory, watched = open_memory(), open_memory().session("t")
    session, run = memory.session("t"), memory.session("t").run()
    pausing = agent_of(
        memory, Scripted(replies=[calling("pay")]), [tool_that(lambda: interrupt(1))]
    )
    changes = [
        lambda: session.append([HumanMessage("one", id="q"), "two"]),
        lambda: session.update(HumanMessage("uno", id="q")),
        lambda: session.checkout("q"),
        lambda: session.rename("Title"),
        lambda: session.erase("q"),
        run.__enter__,
        lambda: run.__exit__(None, None, None),
        lambda: sql(url, f"UPDATE sm_sessions SET lease = 1, lease_until = {2**60}"),
        lambda: sql(url, "UPDATE sm_sessions SET lease_until = 1"),
        lambda: pausing.invoke({"messages": "Pay"}, thread()),
        session.clear,
        session.delete,
    ]
    with ThreadPoolExecutor(1) as pool:
        for change in changes:
            version = watched.wait_for_change()
            session.transcript()
            assert watched.wait_for_change(version, timeout=0) == version
            waiter = pool.submit(watched.wait_for_change, version, FOREVER)
            until(lambda: watching._rounds.held)
            change()
            assert waiter.result(PATIENCE) != version


async def test_many_watchers_hold_no_thread_and_only_those_concerned_wake(open_memory):
    memory, writer = open_memory(), open_memory()
    version = await memory.session("0").await_for_change()
    sessions = [memory.session(number) for number in range(300)]
    tasks = [asyncio.create_task(s.await_for_change(version, FOREVER)) for s in sessions]
    await asyncio.to_thread(until, lambda: len(watching._rounds.held) == len(tasks))
    await asyncio.to_thread(until, lambda: threading.active_count() < 30)

    await writer.session(7).aappend("Hello")
    done, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    assert done == {tasks[7]} and tasks[7].result() == await sessions[7].await_for_change()
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert not watching._rounds.held


def test_another_users_session_cannot_be_watched(memory):
    bens = memory.session("t", "ben")
    version = bens.wait_for_change()
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(bens.wait_for_change, version, FOREVER)
        until(lambda: watching._rounds.held)
        memory.session("t", "ada").append("Hello")
        with pytest.raises(OwnershipError):
            waiter.result(PATIENCE)


@pytest.mark.parametrize("given", [{"version": 1}, {"timeout": -1}, {"timeout": None}])
def test_a_wrong_argument_is_named(memory, given):
    with pytest.raises(InvalidInputError, match=next(iter(given))):
        memory.session("t").wait_for_change(**given)

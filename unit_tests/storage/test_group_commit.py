"""Writes that arrive together share a commit, and one that fails takes no other with it."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from langchain_session_memory import concurrency
from langchain_session_memory.errors import UnavailableError
from langchain_session_memory.storage import group_commit
from langchain_session_memory.storage.group_commit import CommitQueue


def queue_with_log(is_shared=True):
    """Each work returns its name. The log has the names of each batch that was committed."""
    batches = []

    def commit(works, is_brief):
        results = [work() for work in works]
        batches.append(sorted(results))
        return results

    return CommitQueue(commit, lambda: is_shared), batches


def fail(error):
    raise error


async def behind_a_commit(queue, *works):
    """The outcomes of works that all arrive while another is being committed."""
    begun, freed = threading.Event(), threading.Event()

    def first():
        begun.set()
        assert freed.wait(60)
        return works[0]()

    tasks = [asyncio.ensure_future(queue.arun("t", first))]
    assert await asyncio.to_thread(begun.wait, 60)
    tasks += [asyncio.ensure_future(queue.arun("t", work)) for work in works[1:]]
    await asyncio.sleep(0)
    freed.set()
    return await asyncio.gather(*tasks, return_exceptions=True)


def test_work_that_lingers_is_committed_with_the_next():
    queue, batches = queue_with_log()
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(queue.run, "t", lambda: "writes", 200)
        while not queue._waiting:
            time.sleep(0.001)

        assert queue.run("t", lambda: "checkpoint") == "checkpoint"
        assert early.result() == "writes"
    assert batches == [["checkpoint", "writes"]]


async def test_work_that_nothing_follows_is_committed_alone():
    queue, batches = queue_with_log()

    assert queue.run("t", lambda: "sync", 0.001) == "sync"
    assert await queue.arun("t", lambda: "async", 0.001) == "async"
    assert batches == [["sync"], ["async"]]


@pytest.mark.parametrize(
    ("is_shared", "expected"), [(True, [["a"], ["b", "c"]]), (False, [["a"], ["b"], ["c"]])]
)
async def test_what_arrives_during_a_commit_shares_the_next_if_it_may(is_shared, expected):
    queue, batches = queue_with_log(is_shared)

    assert await behind_a_commit(queue, lambda: "a", lambda: "b", lambda: "c") == ["a", "b", "c"]
    assert batches == expected
    assert not (queue._waiting or queue._leading)


async def test_work_that_fails_takes_no_other_of_its_batch_with_it():
    (queue, batches), error = queue_with_log(), ValueError()

    found = await behind_a_commit(queue, lambda: "a", lambda: "b", lambda: fail(error), lambda: "d")

    assert found == ["a", "b", error, "d"]
    assert batches == [["a"], ["b"], ["d"]]


async def test_all_that_wait_for_an_unavailable_database_give_up_together():
    (queue, batches), error = queue_with_log(), UnavailableError()

    assert await behind_a_commit(queue, lambda: fail(error), lambda: "b") == [error, error]
    assert await queue.arun("t", lambda: "c") == "c"
    assert batches == [["c"]]


async def test_a_write_whose_wait_is_cancelled_is_still_committed():
    (queue, _), committed = queue_with_log(), threading.Event()
    task = asyncio.ensure_future(queue.arun("t", lambda: committed.set() or "a", 200))
    await asyncio.sleep(0)

    task.cancel()

    assert await asyncio.to_thread(committed.wait, 60)


async def test_work_is_committed_when_the_process_can_start_no_thread(monkeypatch):
    queue, batches = queue_with_log()
    monkeypatch.setattr(group_commit, "committers", concurrency._Workers())
    with monkeypatch.context() as limit:
        limit.setattr(threading.Thread, "start", lambda _: fail(RuntimeError("no thread")))
        assert await queue.arun("t", lambda: "first") == "first"

    assert await queue.arun("t", lambda: "second") == "second"
    assert batches == [["first"], ["second"]]

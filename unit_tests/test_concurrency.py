import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from langchain_session_memory import concurrency
from langchain_session_memory.concurrency import in_worker, later, resolved, within


async def test_workers_that_wait_for_the_event_loop_leave_room_for_others():
    everyone = asyncio.Barrier(30)
    waits = (in_worker(lambda: resolved(everyone.wait())) for _ in range(30))
    assert sorted(await asyncio.wait_for(asyncio.gather(*waits), 60)) == list(range(30))


async def test_calls_that_block_every_worker_hold_up_no_other():
    freed = threading.Event()
    calls = [in_worker(lambda: freed.wait(60)) for _ in range(8 * concurrency._WORKERS)]
    blocked = asyncio.gather(*calls)
    await asyncio.sleep(0)
    assert await in_worker(lambda: "served") == "served"
    assert not blocked.done()
    freed.set()
    assert all(await blocked)


def test_calls_that_get_done_share_a_few_threads(monkeypatch):
    monkeypatch.setattr(concurrency, "_STALL_SECONDS", 60)
    workers, threads, done = concurrency._Workers(), set(), threading.Semaphore(0)
    for _ in range(500):
        workers.submit(
            lambda: (threads.add(threading.get_ident()), time.sleep(0.001), done.release())
        )
    assert all(done.acquire(timeout=60) for _ in range(500))
    assert len(threads) <= concurrency._WORKERS


async def test_a_session_whose_calls_were_given_up_leaves_workers_for_others():
    freed = threading.Event()
    for _ in range(2 * concurrency._WORKERS):
        call = asyncio.ensure_future(in_worker(lambda: freed.wait(120), session="locked"))
        await asyncio.sleep(0.001)
        call.cancel()
    assert await asyncio.wait_for(in_worker(lambda: "served", session="free"), 60) == "served"
    freed.set()
    assert await in_worker(lambda: "served", session="locked") == "served"


async def test_a_coroutine_for_which_all_workers_wait_gets_a_worker(monkeypatch):
    monkeypatch.setattr(concurrency, "_MOST_WORKERS", concurrency._WORKERS)
    everyone = asyncio.Barrier(concurrency._WORKERS)

    async def provider():
        await everyone.wait()
        return await in_worker(lambda: 1)

    calls = (in_worker(lambda: resolved(provider())) for _ in range(everyone.parties))
    assert sum(await asyncio.wait_for(asyncio.gather(*calls), 60)) == everyone.parties


def test_a_service_that_hangs_keeps_few_threads_and_holds_up_no_other():
    freed, started = threading.Event(), []
    for _ in range(2 * concurrency._MOST_HUNG):
        assert within(0, lambda: started.append(1) or freed.wait(60), "hung") is None
    assert within(60, lambda: 7, "healthy").result() == 7
    assert len(started) <= concurrency._MOST_HUNG
    freed.set()
    assert within(60, lambda: 7, "hung").result() == 7


def test_a_service_that_has_hung_for_long_is_tried_again_by_a_few_calls(monkeypatch):
    freed, started, most = threading.Event(), [], concurrency._MOST_HUNG

    def ask(seconds):
        return within(seconds, lambda: started.append(1) or freed.wait(60), "down")

    with monkeypatch.context() as patch:
        patch.setattr(concurrency, "_HUNG_SECONDS", 0)
        assert not any(ask(0) for _ in range(most))
    assert within(60, lambda: 7, "down").result() == 7
    with ThreadPoolExecutor(3 * most) as pool:
        assert not any(pool.map(ask, [0.5] * 3 * most))
    freed.set()
    assert most < len(started) <= 2 * most


def test_delayed_calls_share_one_thread_and_a_long_delay_holds_up_no_other():
    before, called = threading.active_count(), threading.Event()
    for _ in range(50):
        later(3600, called.clear)
    assert threading.active_count() <= before + 1
    later(0.01, called.set)
    assert called.wait(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_lock_is_free_in_the_child_of_a_fork():
    with (lock := concurrency.new_lock()):
        if not (child := os.fork()):
            os._exit(lock.locked())
        assert lock.locked()
    assert os.waitpid(child, 0)[1] == 0


def test_an_async_call_past_its_limit_is_cancelled_without_an_event_loop_too():
    ended = threading.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    assert within(0.05, lambda: resolved(hang())) is None
    assert ended.wait(60)


GIVES_UP = """
import asyncio, runpy, sys, threading
ours, started = runpy.run_path(sys.argv[1]), threading.Event()

async def main():
    hang = lambda: ours["within"](3600, lambda: started.set() or threading.Event().wait())
    task = asyncio.create_task(ours["in_worker"](hang))
    await asyncio.to_thread(started.wait)

asyncio.run(main())
"""


def test_the_process_exits_while_a_call_that_was_given_up_is_blocked():
    subprocess.run([sys.executable, "-c", GIVES_UP, concurrency.__file__], check=True, timeout=60)


GREENLETS = """
from gevent import monkey
monkey.patch_all()
import asyncio, contextvars, runpy, sys, gevent
ours, name, arrived = runpy.run_path(sys.argv[1]), contextvars.ContextVar("name"), []

async def meet():
    arrived.append(name.get())
    while len(arrived) < 12:
        await asyncio.sleep(0.01)
    return await asyncio.to_thread(name.get)

def call(number):
    name.set(number)
    return ours["resolved"](meet())

calls = [gevent.spawn(call, number) for number in range(12)]
assert [each.get() for each in calls] == list(range(12))
assert ours["within"](0.05, lambda: ours["resolved"](asyncio.Event().wait())) is None
while ours["_hung"]:
    gevent.sleep(0.01)
"""


def test_the_coroutines_of_several_greenlets_overlap_and_can_be_cancelled():
    subprocess.run([sys.executable, "-c", GREENLETS, concurrency.__file__], check=True, timeout=120)


def test_a_busy_process_keeps_few_workers_and_one_that_waits_gets_more(monkeypatch):
    clocks = {"monotonic": 0.0, "process_time": 0.0}
    fake = SimpleNamespace(sleep=time.sleep, **{name: partial(clocks.get, name) for name in clocks})
    monkeypatch.setattr(concurrency, "time", fake)
    workers = concurrency._Workers()

    clocks.update(monotonic=1, process_time=0.9)
    assert workers._size() == concurrency._FEW_WORKERS
    clocks.update(monotonic=2, process_time=1)
    assert workers._size() == concurrency._WORKERS


def test_workers_that_wait_do_not_count_while_others_get_done():
    workers, freed, started = concurrency._Workers(), threading.Event(), threading.Semaphore(0)
    try:
        for _ in range(4 * concurrency._WORKERS):
            workers.submit(lambda: time.sleep(0.01))
            workers.submit(lambda: (started.release(), freed.wait(60)))
        assert all(started.acquire(timeout=30) for _ in range(4 * concurrency._WORKERS))
    finally:
        freed.set()


def test_a_call_that_was_given_up_ends_before_the_process_does():
    program = """
import asyncio, threading, time
from langchain_session_memory.concurrency import in_worker

def write():
    began.set()
    time.sleep(0.5)
    print("stored")

async def main():
    task = asyncio.create_task(in_worker(write))
    await asyncio.to_thread(began.wait)
    task.cancel()

began = threading.Event()
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "stored\n"

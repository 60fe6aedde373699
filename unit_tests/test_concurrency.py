import asyncio
import os
import subprocess
import sys
import threading

import pytest

from langchain_session_memory import concurrency
from langchain_session_memory.concurrency import in_worker, resolved, within


async def test_workers_that_wait_for_the_event_loop_leave_room_for_others():
    everyone = asyncio.Barrier(30)
    waits = (in_worker(lambda: resolved(everyone.wait()), slow=False) for _ in range(30))
    assert sorted(await asyncio.wait_for(asyncio.gather(*waits), 60)) == list(range(30))


async def test_workers_that_are_blocked_without_saying_so_leave_room_for_others(monkeypatch):
    monkeypatch.setattr(concurrency, "_STALLED_SECONDS", 0.05)
    everyone = threading.Barrier(20, timeout=60)
    waits = (in_worker(everyone.wait, slow=False) for _ in range(20))
    assert sorted(await asyncio.gather(*waits)) == list(range(20))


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

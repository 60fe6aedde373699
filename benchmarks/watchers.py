"""What idle pages cost that wait for a change, and how soon one hears of it."""

import asyncio
import random
import statistics
import threading
import time

from benchmarks.harness import apart, databases, options, table
from langchain_session_memory import SessionMemory

SECONDS = 60
"""Twice the default timeout, so the cost of asking again is in the figure."""


async def watching(location, count):
    woken = asyncio.Queue()

    async def watch(session):
        version = await session.await_for_change()
        while True:
            woken.put_nowait(time.perf_counter())
            while version == (found := await session.await_for_change(version)):
                pass
            version = found

    async with SessionMemory(location) as memory, SessionMemory(location) as writer:
        names = [f"chat {number}" for number in range(count)]
        for name in names:
            await writer.session(name, "ada").aappend("Hello")
        tasks = [asyncio.create_task(watch(memory.session(name, "ada"))) for name in names]
        for _ in tasks:
            await woken.get()
        await asyncio.sleep(2)
        threads, start = threading.active_count(), time.process_time()
        await asyncio.sleep(SECONDS)
        cpu, delays = time.process_time() - start, []
        for name in random.Random(0).choices(names, k=20):
            await asyncio.sleep(random.random() / 2)
            await writer.session(name).aappend("More")
            written = time.perf_counter()
            delays.append(await woken.get() - written)
        for task in tasks:
            task.cancel()
    return [100 * cpu / SECONDS, threads, 1000 * statistics.median(delays), 1000 * max(delays)]


def row(location, count):
    return asyncio.run(watching(location, count))


def main():
    with databases() as kinds:
        counts = options.stored or [10, 1000]
        rows = [[name, n, *apart(row, new(), n)] for name, new in kinds.items() for n in counts]
    header = ["", "watchers", "% of a core", "threads", "median delay, ms", "longest, ms"]
    table("Idle watchers, each on a session of its own", header, rows)

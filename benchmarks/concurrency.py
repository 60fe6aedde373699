"""Turns per second with 50 async threads on PostgreSQL, in one worker process and in two."""

import asyncio
import multiprocessing
import time
from contextlib import asynccontextmanager

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.harness import apart, options, processes, table
from benchmarks.workload import Talker
from integration_tests.scripted import thread
from integration_tests.servers import Postgres
from langchain_session_memory import SessionMemory

THREADS, TURNS_EACH, WORKERS = 50, 20, (1, 2)


@asynccontextmanager
async def ours(url):
    async with SessionMemory(url) as memory:
        yield Talker(memory.checkpointer, memory=memory)


@asynccontextmanager
async def stock(url):
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, max_size=20, kwargs=settings, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        yield Talker(saver)


async def serve(contestant, url, names, turns, barrier):
    async def talk(name, turns):
        for _ in range(turns):
            await talker.agent.ainvoke({"messages": [talker.question()]}, thread(str(name)))

    async with contestant(url) as talker:
        await asyncio.gather(*(talk(f"warm-up {name}", 1) for name in names))
        if barrier:
            barrier.wait()
        start = time.time()
        await asyncio.gather(*(talk(name, turns) for name in names))
        talker.catch_up()
        return start, time.time()


def worker(*arguments):
    return asyncio.run(serve(*arguments))


def rate(contestant, url, workers, turns):
    """Each worker has its share of the threads. Indexing that was put off is counted."""
    # The official saver cannot create its tables from two processes at once.
    apart(worker, contestant, url, [], 0, None)
    with multiprocessing.Manager() as manager, processes(workers) as pool:
        barrier = manager.Barrier(workers)
        shares = (range(first, THREADS, workers) for first in range(workers))
        runs = [pool.submit(worker, contestant, url, names, turns, barrier) for names in shares]
        starts, ends = zip(*(run.result() for run in runs), strict=True)
    return THREADS * turns / (max(ends) - min(starts))


def main():
    contestants = {"this package": ours, "AsyncPostgresSaver with a pool": stock}
    turns = options.turns or TURNS_EACH
    with Postgres() as server:
        rows = [
            [name, *(rate(contestant, server.create_database(), n, turns) for n in WORKERS)]
            for name, contestant in contestants.items()
        ]
    title = f"Turns per second, {THREADS} async threads of {turns} turns, by worker processes"
    table(title, ["", *WORKERS], rows)

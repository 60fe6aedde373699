"""Turns a second with 50 async threads on PostgreSQL, and the threads that 200 runs take."""

import asyncio
import multiprocessing
import threading
import time
from contextlib import asynccontextmanager

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.harness import apart, databases, options, processes, table
from benchmarks.workload import LeasedTalker, Talker
from integration_tests.scripted import thread
from integration_tests.servers import Postgres
from langchain_session_memory import SessionMemory

THREADS, TURNS_EACH, WORKERS = 50, 20, (1, 2)
RUNS = 200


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


async def most_threads(url, leased):
    """The most threads that the process has while RUNS runs of three turns go on at once."""

    async def talk(name):
        for _ in range(3):
            question = {"messages": [talker.question()]}
            if leased:
                async with memory.session(name).arun() as run:
                    await talker.agent.ainvoke(question, run.config)
            else:
                await talker.agent.ainvoke(question, thread(name))

    def watch():
        while not over.wait(0.002):
            counts.append(threading.active_count() - 1)

    counts, over = [], threading.Event()
    async with SessionMemory(url) as memory:
        talker = LeasedTalker(memory) if leased else Talker(memory.checkpointer)
        threading.Thread(target=watch).start()
        try:
            await asyncio.gather(*(talk(f"{leased} {number}") for number in range(RUNS)))
        finally:
            over.set()
    return max(counts)


def count_threads(url, leased):
    return asyncio.run(most_threads(url, leased))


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
    with databases() as kinds:
        rows = [
            [kind, *(apart(count_threads, new(), leased) for leased in (False, True))]
            for kind, new in kinds.items()
        ]
    header = ["", "Checkpointer alone", "Middleware and lease"]
    table(f"The most threads, with {RUNS} async runs at once", header, rows)

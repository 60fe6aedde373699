"""Turns a second with 50 async threads on PostgreSQL, and the threads that 200 runs take."""

import asyncio
import multiprocessing
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.harness import apart, databases, options, processes, table
from benchmarks.workload import LeasedTalker, Talker
from integration_tests.scripted import thread
from integration_tests.servers import Postgres
from langchain_session_memory import SessionMemory

THREADS, TURNS_EACH, WORKERS = 50, 20, (1, 2)
ROUND = 4
"""The contestants take turns, so many turns of each thread at a time."""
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


CONTESTANTS = {"this package": ours, "AsyncPostgresSaver with a pool": stock}


async def serve(urls, names, rounds, barrier):
    """For each contestant, when each of its rounds began and ended."""

    async def talk(talker, name, turns):
        for _ in range(turns):
            await talker.agent.ainvoke({"messages": [talker.question()]}, thread(str(name)))

    async with AsyncExitStack() as stack:
        opening = zip(CONTESTANTS.values(), urls, strict=True)
        times = {await stack.enter_async_context(opened(url)): [] for opened, url in opening}
        await asyncio.gather(*(talk(t, f"warm-up {name}", 1) for t in times for name in names))
        for number in range(rounds):
            for talker in times:
                barrier.wait()
                start = time.time()
                await asyncio.gather(*(talk(talker, name, ROUND) for name in names))
                if number == rounds - 1:
                    talker.catch_up()
                times[talker].append((start, time.time()))
        return list(times.values())


def worker(*arguments):
    return asyncio.run(serve(*arguments))


def rates(server, workers, rounds):
    """Each worker has its share of the threads. Indexing that was put off is counted."""
    urls = [server.create_database() for _ in CONTESTANTS]
    # The official saver cannot create its tables from two processes at once.
    apart(worker, urls, [], 0, None)
    with multiprocessing.Manager() as manager, processes(workers) as pool:
        barrier = manager.Barrier(workers)
        shares = (range(first, THREADS, workers) for first in range(workers))
        runs = [pool.submit(worker, urls, names, rounds, barrier) for names in shares]
        for of_workers in zip(*(run.result() for run in runs), strict=True):
            spans = (zip(*one, strict=True) for one in zip(*of_workers, strict=True))
            yield THREADS * rounds * ROUND / sum(max(ends) - min(starts) for starts, ends in spans)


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
    rounds = max((options.turns or TURNS_EACH) // ROUND, 1)
    with Postgres() as server:
        columns = [list(rates(server, workers, rounds)) for workers in WORKERS]
    rows = list(zip(CONTESTANTS, *columns, strict=True))
    turns = rounds * ROUND
    title = f"Turns per second, {THREADS} async threads of {turns} turns, by worker processes"
    table(title, ["", *WORKERS], rows)
    with databases() as kinds:
        rows = [
            [kind, *(apart(count_threads, new(), leased) for leased in (False, True))]
            for kind, new in kinds.items()
        ]
    header = ["", "Checkpointer alone", "Middleware and lease"]
    table(f"The most threads, with {RUNS} async runs at once", header, rows)

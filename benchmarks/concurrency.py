"""Turns per second with 50 async threads on PostgreSQL."""

import asyncio
import time

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.harness import apart, table
from benchmarks.workload import Talker
from integration_tests.scripted import thread
from integration_tests.servers import Postgres
from langchain_session_memory import SessionMemory

THREADS, TURNS_EACH = 50, 20


async def rate(saver):
    talker = Talker(saver)

    async def talk(name, turns):
        for _ in range(turns):
            await talker.agent.ainvoke({"messages": [talker.question()]}, thread(str(name)))

    await asyncio.gather(*(talk(f"warm-up {n}", 1) for n in range(THREADS)))
    start = time.perf_counter()
    await asyncio.gather(*(talk(n, TURNS_EACH) for n in range(THREADS)))
    return THREADS * TURNS_EACH / (time.perf_counter() - start)


async def ours(url):
    async with SessionMemory(url) as memory:
        return await rate(memory.checkpointer)


async def stock(url):
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, max_size=20, kwargs=options, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        return await rate(saver)


def run(contestant, url):
    return asyncio.run(contestant(url))


def main():
    contestants = {"this package": ours, "AsyncPostgresSaver with a pool": stock}
    with Postgres() as server:
        rows = [[name, apart(run, c, server.create_database())] for name, c in contestants.items()]
    table(f"{THREADS} async threads of {TURNS_EACH} turns", ["", "turns per second"], rows)

"""What an ordinary turn may cost, in counts that a noisy machine does not move."""

import asyncio
import sqlite3
import sys
import threading
import traceback
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from sqlalchemy import event

import langchain_session_memory
from integration_tests.compacting import work
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import one_database
from langchain_session_memory import concurrency
from langchain_session_memory.runs import saving
from langchain_session_memory.storage import group_commit, wire

PACKAGE = str(Path(langchain_session_memory.__file__).parent)


def one_call_and_an_answer():
    return Scripted(otherwise=lambda sent: calling("work") if sent[-1].type == "human" else "Done")


class Recording(BaseCheckpointSaver):
    """Notes what a graph asks of its saver, so that a test can ask the same on one thread."""

    def __init__(self):
        super().__init__()
        self.checkpointer, self.calls = self, []

    def get_tuple(self, config):
        self.calls.append(("get_tuple", config))

    def put(self, config, checkpoint, metadata, new_versions):
        self.calls.append(("put", config, checkpoint, metadata, new_versions))
        return thread(config["configurable"]["thread_id"], checkpoint_id=checkpoint["id"])

    def put_writes(self, config, writes, task_id, task_path=""):
        self.calls.append(("put_writes", config, writes, task_id, task_path))


@pytest.fixture
def new_turn(memory, monkeypatch):
    """Saves a question, a tool call, its result and an answer, with no commit shared."""
    monkeypatch.setattr(saving, "_LINGER_SECONDS", 0)
    turns = []
    for name in ("warm-up", "counted"):
        agent = agent_of(saver := Recording(), one_call_and_an_answer(), [work], middleware=[])
        agent.invoke({"messages": [HumanMessage("Hi")]}, thread(name), durability="sync")
        turns.append(saver.calls)

    def save():
        for method, *arguments in turns.pop(0):
            getattr(memory.checkpointer, method)(*arguments)

    save()
    yield save
    assert len(memory.session("counted").transcript()) == 4


def test_a_put_reaches_its_own_logic_within_eight_frames(new_turn, monkeypatch):
    stacks, original = [], saving.save_checkpoint

    def save_checkpoint(*arguments, **options):
        stacks.append([f.name for f in traceback.extract_stack() if f.filename.startswith(PACKAGE)])
        original(*arguments, **options)

    monkeypatch.setattr(saving, "save_checkpoint", save_checkpoint)
    new_turn()

    assert len(stacks) == 5
    assert all(stack[0] == "put" and len(stack) <= 8 for stack in stacks), stacks


def test_a_turn_makes_few_calls_within_the_package(new_turn):
    calls = []

    def count(frame, kind, _):
        # Before Python 3.12, a comprehension is a call too.
        code = frame.f_code
        if kind == "call" and code.co_filename.startswith(PACKAGE) and code.co_name[0] != "<":
            calls.append(code.co_name)

    sys.setprofile(count)
    try:
        new_turn()
    finally:
        sys.setprofile(None)

    assert 500 < len(calls) <= 2000


@one_database
def test_a_turn_runs_few_statements_on_sqlite(memory, new_turn):
    statements = []

    @event.listens_for(memory._trees.database.engine, "checkout")
    def trace(connection: sqlite3.Connection, *_):
        connection.set_trace_callback(statements.append)

    new_turn()

    assert 20 < len(statements) <= 62


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_each_save_is_one_round_trip_on_postgres(new_turn, monkeypatch):
    trips, original = [], wire.Pipeline.run
    monkeypatch.setattr(wire.Pipeline, "run", lambda *a: trips.append(a[1]) or original(*a))

    new_turn()

    assert len(trips) == 2 + 5 + 4  # Loading and storing the new session, checkpoints, and writes.


async def test_many_async_runs_share_a_few_threads(memory, monkeypatch):
    # On a loaded machine a pool would take a slow moment for a stall, and grow.
    monkeypatch.setattr(concurrency, "_STALL_SECONDS", 60)
    monkeypatch.setattr(concurrency, "_workers", concurrency._Workers())
    monkeypatch.setattr(group_commit, "committers", concurrency._Workers())
    agent, before, counts = agent_of(memory), set(threading.enumerate()), []

    async def turn(name):
        async with memory.session(name).arun() as run:
            await agent.ainvoke({"messages": "Hi"}, run.config)
            counts.append(len(set(threading.enumerate()) - before))

    await asyncio.gather(*map(turn, range(100)))

    assert max(counts) <= 32

"""A lease outlives a time in which its holder cannot write, but not its holder."""

import gc
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from integration_tests.running import PATIENCE, Streaming, invoke, tool_that, until
from integration_tests.scripted import agent_of, calling, texts
from integration_tests.test_processes import processes
from integration_tests.test_runs_across_processes import exit_code, worker
from langchain_session_memory import SessionBusyError, SessionMemory
from langchain_session_memory.runs import lease

LEASE = 1.5


def answer_when_told(path, pipe):
    lease.LEASE_SECONDS, memory = LEASE, SessionMemory(path)

    def call_when_told(_):
        pipe.send("holding")
        pipe.recv()
        return calling("pay")

    model = Streaming(otherwise=call_when_told)
    paying = tool_that(lambda: (model.replies.append("Paid"), pipe.recv()))
    invoke(memory.session("t"), agent_of(memory, model, [paying]), {"messages": "Hi"})


def test_a_turn_survives_a_writer_that_holds_the_file_while_others_queue(tmp_path):
    path, (here, there) = tmp_path / "memory.db", processes.Pipe()
    with (
        SessionMemory(path) as memory,
        ThreadPoolExecutor() as pool,
        worker(answer_when_told, path, there) as holder,
    ):
        session, agent = memory.session("t"), agent_of(memory)

        def send():
            with session.run(if_busy="wait") as run:
                agent.invoke({"messages": "Again"}, run.config)

        assert here.poll(PATIENCE)
        with closing(sqlite3.connect(path, isolation_level=None, timeout=PATIENCE)) as other:
            other.execute("BEGIN IMMEDIATE")
            sending, appending = pool.submit(send), pool.submit(session.append, "From outside")
            time.sleep(LEASE + 0.5)
            here.send("call the tool")
        with pytest.raises(SessionBusyError):
            appending.result()
        here.send("end the tool")
        assert exit_code(holder) == 0
        sending.result()

        assert texts(session.transcript()) == ["Hi", "", "pay done", "Paid", "Again", "re: Again"]


@pytest.mark.parametrize("then", ["append", "run", "stop"])
def test_a_run_that_was_dropped_unfinished_keeps_nothing_alive(url, memory, monkeypatch, then):
    monkeypatch.setattr(lease, "LEASE_SECONDS", LEASE)
    dropped, before = SessionMemory(url), set(threading.enumerate())
    dropped.session("t").run().__enter__()
    keepers = [t for t in set(threading.enumerate()) - before if "_keep" in t.name]
    store = weakref.ref(dropped._trees)
    del dropped
    until(lambda: (gc.collect(), store() is None)[1], pause=0.3)
    until(lambda: keepers and not any(keeper.is_alive() for keeper in keepers))
    session = memory.session("t")
    until(lambda: session.info().status != "running")

    if then == "stop":
        assert not session.stop()
    if then == "run":
        with session.run():
            session.append("Hi")
    else:
        session.append("Hi")
    assert texts(session.transcript()) == ["Hi"]

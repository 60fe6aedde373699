"""Several processes, crashes and server restarts."""

import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import SessionBusyError, SessionMemory

# Children of a fresh server process: they start at once, and inherit none of the test's threads.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "integration_tests.preloaded"])


def write_turns(url, name, barrier):
    barrier.wait()
    with SessionMemory(url) as memory:
        agent = agent_of(memory)
        for turn in range(10):
            agent.invoke({"messages": f"{name} {turn}"}, thread(name))


def write_until_killed(url, life, acknowledge):
    agent = agent_of(SessionMemory(url))
    for turn in range(10_000):
        agent.invoke({"messages": f"{life} {turn}"}, thread())
        acknowledge.send(f"{life} {turn}")


def write_around_a_fork(url):
    memory = SessionMemory(url)
    agent = agent_of(memory)
    agent.invoke({"messages": "before"}, thread("parent"))
    child = os.fork()
    for _ in range(5):
        agent.invoke({"messages": "after"}, thread("parent" if child else "child"))
    if not child:
        memory.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    agent.invoke({"messages": "alone"}, thread("parent"))


def fork_beside_a_writer(url):
    memory, stop, acknowledged = SessionMemory(url), threading.Event(), []

    def write():
        while not stop.wait(0.002):
            acknowledged.extend(memory.session("parent").append("busy"))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        for _ in range(8):
            time.sleep(0.02)
            if not (child := os.fork()):
                try:
                    signal.alarm(60)
                    memory.session("child").append("forked")
                    memory.close()
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        stop.set()
    writer.result()
    assert len(SessionMemory(url).session("parent").transcript()) == len(acknowledged)


def run_all(target, arguments):
    started = [processes.Process(target=target, args=args) for args in arguments]
    for process in started:
        process.start()
    for process in started:
        process.join()
    assert [process.exitcode for process in started] == [0] * len(started)


@pytest.mark.unmigrated
def test_eight_processes_open_a_new_database_and_write_at_once(url, open_memory):
    barrier = processes.Barrier(8)
    run_all(write_turns, [(url, f"p{n}", barrier) for n in range(8)])

    assert [info.message_count for info in open_memory().sessions()] == [20] * 8


def test_a_killed_writer_loses_no_acknowledged_turn(url, memory):
    rng, acknowledged = random.Random(0), []
    for life in range(20):
        receive, send = processes.Pipe(duplex=False)
        writer = processes.Process(target=write_until_killed, args=(url, life, send))
        writer.start()
        send.close()
        acknowledged.append(receive.recv())
        time.sleep(rng.uniform(0, 0.08))
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        with receive, pytest.raises(EOFError):
            while True:
                acknowledged.append(receive.recv())

    state = agent_of(memory).invoke({"messages": "last"}, thread())
    said = texts(memory.session("t").transcript())
    assert said == texts(state["messages"])
    assert all(said[said.index(text) + 1] == f"re: {text}" for text in acknowledged)


def test_one_object_works_on_both_sides_of_a_fork(url, memory):
    run_all(write_around_a_fork, [(url,)])

    assert {s.id: s.message_count for s in memory.sessions()} == {"parent": 14, "child": 10}


def test_forks_beside_a_busy_thread_lose_no_write(url, memory):
    run_all(fork_beside_a_writer, [(url,)])

    assert texts(memory.session("child").transcript()) == ["forked"] * 8


def test_of_two_runs_at_once_on_one_thread_one_fails_and_both_turns_are_stored(open_memory):
    memory = open_memory()
    agent_of(memory).invoke({"messages": "start"}, thread())
    both_started = threading.Barrier(2, timeout=60)

    def answer(messages):
        both_started.wait()
        return f"re: {messages[-1].text}"

    def send(name):
        agent = agent_of(open_memory(), Scripted(otherwise=answer))
        with suppress(SessionBusyError):  # Neither run saves a step before both have started.
            agent.invoke({"messages": name}, thread(), durability="exit")
            return name

    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(send, ["left", "right"]))

    session, seen, todo = memory.session("t"), [], [None]
    assert texts(session.transcript()) == ["start", "re: start", winner, f"re: {winner}"]
    while todo:
        nodes = session.branches(todo.pop())
        seen += texts(node.message for node in nodes)
        todo += [node.id for node in nodes]
    assert sorted(seen) == ["left", "re: left", "re: right", "re: start", "right", "start"]


def test_a_postgres_restart_fails_no_turn(postgres, postgres_url):
    with SessionMemory(postgres_url) as memory:
        agent_of(memory).invoke({"messages": "one"}, thread())
        postgres.restart()
        thinking = Scripted(otherwise=lambda _: postgres.restart() or "restarted meanwhile")
        agent_of(memory, thinking).invoke({"messages": "two"}, thread(), durability="sync")

        said = texts(memory.session("t").transcript())
    assert said == ["one", "re: one", "two", "restarted meanwhile"]


def test_of_two_forks_that_race_for_one_id_one_is_refused(open_memory):
    sources = [open_memory().session(name) for name in "ab"]
    for source in sources:
        source.append([source.id] * 3)

    for attempt in range(5):
        with ThreadPoolExecutor(2) as pool:
            forks = [pool.submit(source.fork, attempt) for source in sources]
        (won,) = [fork.result() for fork in forks if not fork.exception()]
        assert texts(won.transcript()) in (["a"] * 3, ["b"] * 3)

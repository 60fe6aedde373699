"""Two workers on a PostgreSQL primary that is killed, and a standby that takes over."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from integration_tests.conftest import running
from integration_tests.scripted import Scripted, agent_of, texts, thread
from integration_tests.servers import HOST, Postgres, Standby
from langchain_session_memory import Block, SessionMemory, StorageError


@pytest.fixture
def primary():
    yield from running(Postgres())


@pytest.fixture
def standby(primary):
    yield from running(Standby(primary))


@pytest.fixture
def workers(primary, standby):
    """The standby is listed first, so a worker has to skip it until it is promoted."""
    url = f"postgresql://postgres@{HOST}:{standby.port},{HOST}:{primary.port}/postgres"
    with ExitStack() as stack:
        yield [stack.enter_context(SessionMemory(url, blocks=[Block("notes")])) for _ in range(3)]


def turns(*said):
    return [text for question in said for text in (question, f"re: {question}")]


def test_with_synchronous_replication_no_acknowledged_turn_is_lost(primary, standby, workers):
    standby.make_synchronous()
    agents = [agent_of(memory) for memory in workers[:2]]
    acknowledged, under_way = {"a": [], "b": []}, threading.Barrier(3, timeout=120)
    promoted = threading.Event()

    def talk(name):
        after = 0
        for turn in range(10_000):
            if turn == 3:
                under_way.wait()
            if (after := after + promoted.is_set()) > 3:
                return
            try:
                agents[turn % 2].invoke({"messages": f"{turn}"}, thread(name))
                acknowledged[name].append(f"{turn}")
            except StorageError:
                assert not after
                promoted.wait(120)

    with ThreadPoolExecutor(2) as pool:
        talks = [pool.submit(talk, name) for name in acknowledged]
        under_way.wait()
        primary.kill()
        standby.promote()
        promoted.set()
        [each.result() for each in talks]

    for name, questions in acknowledged.items():
        said = texts(workers[2].session(name).transcript())
        assert len(questions) >= 6
        assert [text for text in said if text.removeprefix("re: ") in questions] == turns(
            *questions
        )


def test_after_a_lagging_standby_no_cache_serves_a_lost_message(primary, standby, workers):
    stale, other, cold = workers
    model = Scripted()
    agent = agent_of(stale, model)
    agent.invoke({"messages": "kept"}, thread())
    standby.fall_behind()
    agent.invoke({"messages": "lost"}, thread())
    agent.invoke({"messages": "lost"}, thread("lost session"))
    stale.session("t").write_block("notes", "lost")
    assert len(stale.search("lost")) == 4
    primary.kill()
    standby.promote()

    # These get the numbers of the lost nodes and the key of the lost session.
    agent_of(other).invoke({"messages": "anew"}, thread())
    agent_of(other).invoke({"messages": "anew"}, thread("new session"))

    session = stale.session("t")
    assert texts(session.history()) == texts(session.transcript()) == turns("kept", "anew")
    assert texts(agent.get_state(thread()).values["messages"]) == turns("kept", "anew")
    assert texts(stale.session("new session").history()) == turns("anew")
    assert stale.session("lost session").history() == stale.search("lost") == []
    assert len(stale.search("anew")) == 4
    agent.invoke({"messages": "last"}, thread())
    assert "lost" not in str(texts(model.requests[-1]))
    # The lost message's text is stored again, although this worker has saved it once.
    agent.invoke({"messages": "lost"}, thread())
    assert texts(cold.session("t").transcript()) == turns("kept", "anew", "last", "lost")

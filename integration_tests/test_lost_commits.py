"""A write counts once, whether the connection is cut before its commit arrives or after."""

import pytest
from sqlalchemy import create_engine

from integration_tests.lists import get, put
from integration_tests.relay import Relay
from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import Block, SessionMemory, StorageError
from langchain_session_memory.storage.locations import parse_url


@pytest.mark.parametrize("lost", ["request", "answer"])
@pytest.mark.parametrize("own_engine", [False, True], ids=["url", "engine"])
def test_every_kind_of_write_counts_once(postgres_url, lost, own_engine):
    with Relay(postgres_url) as relay:
        engine = create_engine(parse_url(relay.url))
        memory = SessionMemory(engine if own_engine else relay.url, blocks=[Block("notes")])
        session, saver = memory.session("t"), memory.checkpointer
        first = session.append("one")[0]
        saved = put(saver, thread("graph"), ["a"])
        writes = [
            lambda: session.append("aside", parent=first.id),
            lambda: session.append("two", parent=first.id),
            lambda: session.write_block("notes", "Likes tea.", action="append"),
            lambda: session.write_block("notes", "tea, hot", action="edit", old="tea"),
            lambda: session.fork("fork"),
            lambda: saver.copy_thread("t", "copy"),
            lambda: put(saver, saved, ["a", "b"]),
        ]
        for write in writes:
            relay.loses = lost
            write()
            assert relay.loses is None
        memory.close()
        engine.dispose()

    with SessionMemory(postgres_url, blocks=[Block("notes")]) as cold:
        for name in ("t", "fork", "copy"):
            assert texts(cold.session(name).transcript()) == ["one", "two"]
            assert cold.session(name).read_block("notes") == "Likes tea, hot."
        assert len(cold.session("t").branches(first.id)) == 2
        assert get(cold.checkpointer, thread("graph")) == ["a", "b"]


def test_a_model_call_is_recorded_once(postgres_url):
    def answer(messages):
        relay.loses = "answer"
        return "Hello"

    with Relay(postgres_url) as relay, SessionMemory(relay.url) as memory:
        agent = agent_of(memory, Scripted(otherwise=answer))
        for _ in range(3):
            agent.invoke({"messages": "Hi"}, thread(), durability="exit")
            assert relay.loses is None
        assert len(memory.session("t").calls()) == 3


def test_a_write_is_not_repeated_after_a_restart_that_hides_its_outcome(postgres, postgres_url):
    with Relay(postgres_url) as relay, SessionMemory(relay.url, blocks=[Block("notes")]) as memory:
        session = memory.session("t")
        session.write_block("notes", "Tea.", action="append")
        relay.loses, relay.before_cut = "answer", postgres.restart
        with pytest.raises(StorageError, match="cannot tell"):
            session.write_block("notes", "Milk.", action="append")
        assert session.read_block("notes").count("Milk.") == 1

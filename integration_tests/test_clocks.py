"""Workers whose clocks differ. Checkpoint ids come from the clock."""

import time
from contextlib import contextmanager

import pytest
from langgraph.checkpoint.base import id as ids

from integration_tests.command import run
from integration_tests.scripted import agent_of, texts, thread
from integration_tests.test_graphs import deep
from integration_tests.test_resending import with_subgraph


@contextmanager
def five_minutes_ahead():
    true_time = time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: true_time() + 300 * 10**9)
        # LangGraph never lets one process's ids go back, so that memory is undone too.
        patch.setattr(ids, "_last_v6_timestamp", None)
        yield


def said(*questions):
    return [text for question in questions for text in (question, f"re: {question}")]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("build", [agent_of, deep, with_subgraph])
def test_turns_after_a_clock_that_was_ahead_are_current(memory, url, build, durability):
    graph, session = build(memory), memory.session("t")
    for first, second in (("a", "b"), ("c", "d")):
        with five_minutes_ahead():
            graph.invoke({"messages": first}, thread(), durability=durability)
        graph.invoke({"messages": second}, thread(), durability=durability)
    memory.prune_checkpoints(keep=3)
    state = graph.invoke({"messages": "e"}, thread(), durability=durability)

    assert texts(session.transcript()) == texts(state["messages"]) == said(*"abcde")
    assert run("check", "--db", url).ok


def test_the_history_is_in_the_order_in_which_it_happened(memory):
    agent, saver = agent_of(memory), memory.checkpointer
    with five_minutes_ahead():
        agent.invoke({"messages": "a"}, thread())
    agent.invoke({"messages": "b"}, thread())
    memory.session("t").append("c")
    saver.copy_thread("t", "copy")
    agent.invoke({"messages": "d"}, thread("copy"))

    for name in ("t", "copy"):
        history = list(saver.list(thread(name)))
        assert history[0] == saver.get_tuple(thread(name))
        assert [c.parent_config for c in history[:-1]] == [c.config for c in history[1:]]
        for index, newer in enumerate(history):
            older = saver.list(thread(name), before=newer.config, limit=2)
            assert list(older) == history[index + 1 : index + 3]


def test_an_older_answer_can_be_regenerated_after_a_clock_that_was_ahead(memory):
    agent, session = agent_of(memory), memory.session("t")
    agent.invoke({"messages": "a"}, thread())
    with five_minutes_ahead():
        agent.invoke({"messages": "b"}, thread())

    agent.invoke(None, session.config_at(session.transcript()[0].id))

    assert texts(session.transcript()) == said("a")

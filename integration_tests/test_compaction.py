"""Summaries of a session: their range, their reuse on branches, and erasure."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration_tests.compacting import (
    Summariser,
    answering,
    compacting,
    exchanges,
    folding_agent,
    labels,
    on_demand,
    padded,
    said,
    size,
    step,
    talk,
    view_of,
)
from integration_tests.scripted import agent_of, thread
from langchain_session_memory import CompactionError, Truncation, is_summary


def test_a_summary_stands_between_the_head_and_the_tail(open_memory):
    session = open_memory(**on_demand(tail_tokens=120)).session("t")
    nodes = session.append(exchanges(5))

    summary = session.compact()

    assert labels(session.history()) == ["q0", "a0", "summary 1", "q4", "a4"]
    assert labels(session.transcript()) == said(5)
    assert (summary.first_id, summary.last_id) == (nodes[2].id, nodes[7].id)
    assert (summary.text, summary.message_count) == ("summary 1", 6)
    assert session.summaries() == [summary]
    assert summary.message.type == "human"
    assert "not a new request" in summary.message.text


def test_compact_does_nothing_when_every_message_is_protected(open_memory):
    summariser = Summariser()
    session = open_memory(**on_demand(summariser)).session("t")
    assert session.compact() is None
    session.append(exchanges(2))
    assert session.compact() is None
    session.append(exchanges(2, 2))
    assert session.compact()
    assert session.compact() is None
    assert len(summariser.prompts) == 1


def test_after_a_restart_the_second_summary_updates_the_first(open_memory):
    first = open_memory(**on_demand(lambda prompt: "The ticket is OPS-17.")).session("t")
    first.append(exchanges(4))
    first.compact()

    summariser = Summariser()
    session = open_memory(**on_demand(summariser)).session("t")
    session.append(exchanges(3, 4))
    session.compact("Keep the ticket.")

    (prompt,) = summariser.prompts
    assert all(part in prompt for part in ("OPS-17", "Keep the ticket.", "q3 ", "a5 "))
    assert "q2 " not in prompt
    assert labels(session.history()) == ["q0", "a0", "summary 1", "q6", "a6"]


async def test_the_chat_history_compacts_as_it_grows(open_memory):
    memory = open_memory(**compacting())
    history = memory.chat_history("t")
    for number in range(10):
        history.add_messages(exchanges(1, 2 * number))
        await history.aadd_messages(exchanges(1, 2 * number + 1))
        assert size(history.messages) <= 400

    assert sum(map(is_summary, history.messages)) == 1
    assert labels(memory.session("t").transcript()) == said(20)


def test_append_measures_a_result_that_a_view_would_only_preview(open_memory):
    settings = compacting(tail_tokens=300)
    session = open_memory(**settings, truncation=Truncation(max_result_tokens=100)).session("t")
    session.append([*exchanges(1), "go", *step("s", padded("big", 2000)), *exchanges(1, 1)])

    assert size(session.history()) <= 400


def test_a_summary_applies_only_on_branches_that_hold_its_whole_range(open_memory):
    summariser = Summariser()
    session = open_memory(**on_demand(summariser)).session("t")
    session.append(exchanges(4))
    session.compact()

    session.append("inside", parent="a1")
    assert labels(session.history()) == [*said(2), "inside"]
    session.append("after", parent="a2")
    assert labels(session.history()) == ["q0", "a0", "summary 1", "after"]
    assert labels(session.fork("copy").history()) == labels(session.history())
    assert len(summariser.prompts) == 1


def test_regenerating_reuses_the_summary(open_memory):
    summariser, model = Summariser(), answering()
    memory = open_memory(**compacting(summariser))
    agent, session = agent_of(memory, model), memory.session("t")
    talk(agent, range(5))

    agent.invoke(None, session.config_at(session.transcript()[-2].id))

    assert len(summariser.prompts) == 1
    assert model.requests[-1] == model.requests[-2]
    assert any(map(is_summary, model.requests[-1]))


def test_two_compactions_at_once_store_one_summary(open_memory):
    both = threading.Barrier(2, timeout=30)
    settings = on_demand(lambda prompt: f"summary {both.wait()}")
    sessions = [open_memory(**settings).session("t") for _ in range(2)]
    sessions[0].append(exchanges(5))

    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda session: session.compact(), sessions)

    assert sessions[0].summaries() == [one] == [other]


def test_an_agent_runs_on_while_a_background_job_summarises(open_memory):
    model = answering()
    agent = folding_agent(open_memory(**on_demand()), model)
    talk(agent, range(4))

    def slow(prompt):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(talk, agent, [4]).result(30)
        return "summary"

    session = open_memory(**on_demand(slow)).session("t")
    session.compact()
    state = talk(agent, [5])

    assert labels(model.requests[-1]) == ["q0", "a0", "summary", "q3", "a3", "q4", "a4", "q5"]
    assert state["messages"] == session.history()
    assert labels(session.transcript()) == said(6)


def test_a_message_erased_during_the_summary_does_not_get_into_it(open_memory):
    def erasing(prompt):
        session.erase("q1")
        return "q1 was said"

    session = open_memory(**on_demand(erasing)).session("t")
    session.append(exchanges(4))

    with pytest.raises(CompactionError, match="erased"):
        session.compact()
    assert session.summaries() == []


@pytest.mark.parametrize("make", [agent_of, folding_agent])
@pytest.mark.parametrize("victim", [2, 8])
def test_after_erasing_a_summarised_message_the_agent_goes_on_without_it(open_memory, victim, make):
    summariser, model = Summariser(), answering()
    memory = open_memory(**on_demand(summariser))
    agent, session = make(memory, model), memory.session("t")
    for turns in (range(4), range(4, 7)):
        talk(agent, turns)
        session.compact()
    talk(agent, [7])
    expected = said(11)
    secret, expected[victim] = expected[victim], "[erased]"

    session.erase(session.transcript()[victim].id)
    talk(agent, [8, 9])
    shown = expected[:19] if victim == 2 else ["q0", "a0", "summary 1", *expected[6:19]]
    assert labels(model.requests[-1]) == shown

    session.compact()
    state = talk(agent, [10])
    assert f"{secret} " not in summariser.prompts[-1]
    folded = ["q0", "a0", "summary 3", "q9", "a9", "q10", "a10"]
    assert labels(model.requests[-1]) == folded[:-1]
    assert labels(state["messages"]) == (folded if make is folding_agent else expected)
    assert labels(session.transcript()) == expected


def test_a_summary_from_another_session_is_an_ordinary_message(open_memory):
    memory = open_memory(**on_demand())
    other = memory.session("other")
    other.append(exchanges(4))
    other.compact()

    assert labels(view_of(memory, other.history())) == labels(other.history())
    agent_of(memory, answering()).invoke({"messages": [*other.history(), "q4"]}, thread())
    talk(agent_of(memory, answering()), [5, 6])
    memory.session("t").compact()
    assert labels(memory.session("t").history())[-3:] == ["summary 2", "q6", "a6"]


def test_a_client_that_resends_the_whole_conversation_repeats_nothing(open_memory):
    memory, model = open_memory(**on_demand()), answering()
    agent, session = agent_of(memory, model), memory.session("t")
    talk(agent, range(5))
    session.compact()
    talk(agent, [5])

    for turn in (6, 7):
        agent.invoke({"messages": [*session.transcript(), padded(f"q{turn}")]}, thread())

    assert labels(session.transcript()) == said(8)
    assert labels(model.requests[-1]) == ["q0", "a0", "summary 1", *said(8)[8:-1]]


def test_a_branch_that_ends_in_a_summarised_question_still_asks_it(open_memory):
    memory, model = open_memory(**on_demand(tail_tokens=0)), answering()
    session = memory.session("t")
    session.append(exchanges(4)[:-1])
    assert session.compact().message_count == 3

    session.checkout("q2")
    agent_of(memory, model).invoke({"messages": []}, thread())

    assert labels(model.requests[-1]) == ["q0", "a0", "summary 1", "q2"]

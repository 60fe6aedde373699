"""What is kept of an answer whose provider fails halfway."""

import pytest
from langchain.agents.middleware import ModelRetryMiddleware, after_model

from integration_tests.running import Streaming, ainvoke, astream, invoke, stream
from integration_tests.scripted import agent_of, texts
from integration_tests.writing import one_database

HOW = {"messages": "How?"}


def drop():
    raise ConnectionError("reset")


def answers(session):
    return [node.message for node in session.branches(session.nodes()[0].id)]


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("drive", [stream, astream])
def test_streamed_text_is_kept_off_the_branch_and_the_run_resumes(memory, drive, durability):
    model, session = Streaming(replies=[["Boil ", "it", drop], "Fry it"]), memory.session("t")
    agent = agent_of(memory, model, name="cook")
    with pytest.raises(ConnectionError):
        drive(session, agent, HOW, durability=durability)
    (kept,) = answers(session)
    assert (kept.text, kept.name, kept.response_metadata["stopped"]) == ("Boil it", "cook", True)
    assert texts(session.transcript()) == ["How?"]

    drive(session, agent, None)
    assert texts(model.requests[-1]) == ["How?"]
    assert texts(session.transcript()) == ["How?", "Fry it"]
    assert texts(answers(session)) == ["Boil it", "Fry it"]


def test_a_regeneration_that_breaks_off_leaves_the_former_answer_current(memory):
    agent = agent_of(memory, Streaming(replies=["Fry it", ["Boil ", drop]]))
    stream(session := memory.session("t"), agent, HOW)
    with pytest.raises(ConnectionError), session.run(at=session.nodes()[0].id) as run:
        list(agent.stream(None, run.config, stream_mode="messages"))

    assert texts(session.transcript()) == ["How?", "Fry it"]
    assert texts(answers(session)) == ["Fry it", "Boil "]


@one_database
@pytest.mark.parametrize("drive", [invoke, ainvoke])
def test_text_that_nobody_saw_is_not_kept(memory, drive):
    model = Streaming(replies=[["Unchecked", drop]], streaming=True)
    with pytest.raises(ConnectionError):
        drive(session := memory.session("t"), agent_of(memory, model), HOW)
    assert answers(session) == []


@one_database
def test_a_failure_that_a_retry_mends_leaves_no_branch(memory):
    retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
    model = Streaming(replies=[["Boil ", drop], "Fry it"])
    agent = agent_of(memory, model, middleware=[retry, memory.middleware()])
    stream(session := memory.session("t"), agent, HOW)
    assert texts(answers(session)) == ["Fry it"]


@one_database
def test_a_guard_that_raises_is_no_failure_of_the_provider(memory):
    guard = after_model(lambda state, runtime: drop(), name="guard")
    agent = agent_of(memory, Streaming(replies=["Fry it"]), middleware=[guard])
    with pytest.raises(ConnectionError):
        stream(session := memory.session("t"), agent, HOW)
    assert not any(answer.response_metadata.get("stopped") for answer in answers(session))

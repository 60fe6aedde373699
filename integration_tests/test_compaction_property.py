"""Random tool-calling conversations under random settings."""

import random

import pytest
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from integration_tests.compacting import Summariser, padded, words
from integration_tests.scripted import Scripted, assert_whole_pairs, thread
from integration_tests.writing import one_database
from langchain_session_memory import Compaction, Truncation, is_summary


class CancelledError(Exception):
    pass


@tool
def produce(count: int) -> str:
    """Gives so many words, or ends the run."""
    if count < 0:
        raise CancelledError
    return padded("result", count)


def random_settings(rng, summariser):
    compaction = Compaction(
        summariser,
        after_tokens=rng.choice([1, 200, 600, 1500]),
        protect_head=rng.randrange(6),
        tail_tokens=rng.choice([0, 80, 300, 20_000]),
        min_tail_messages=rng.randrange(6),
        on_error=pytest.fail,
    )
    truncation = Truncation(rng.randrange(6), 40, 200, rng.choice([0, 300]), rng.choice([90, 900]))
    return {"compaction": compaction, "truncation": rng.choice([truncation, None])}


def random_answer(rng, may_cancel):
    text = padded(f"a{rng.random()}", rng.randrange(80))
    if rng.random() < 0.35:
        return AIMessage(text)
    if may_cancel and rng.random() < 0.1:
        counts = [-1]
    else:
        counts = [rng.choice([0, 20, 300]) for _ in range(rng.randint(1, 3))]
    calls = [
        {"name": "produce", "args": {"count": count}, "id": f"{rng.random():.9f}"}
        for count in counts
    ]
    return AIMessage(text, tool_calls=calls)


@one_database
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("either_state")
def test_views_are_valid_the_transcript_only_grows_and_compaction_ends(open_memory, seed):
    rng, summariser = random.Random(seed), Summariser()
    settings = random_settings(rng, summariser)
    durability = rng.choice(["sync", "async", "exit"])
    spoken, memory = [], None

    def answer(request):
        assert_whole_pairs(request)
        assert sum(map(is_summary, request)) <= 1
        assert [message.text for message in request].count(question.text) == 1
        reply = random_answer(rng, may_cancel=True)
        spoken.append(reply.text)
        return reply

    for turn in range(10):
        if memory is None or rng.random() < 0.2:
            memory = open_memory(**settings, token_counter=words, recall=None)
            session = memory.session("t")
            agent = create_agent(
                Scripted(otherwise=answer),
                [produce],
                checkpointer=memory.checkpointer,
                middleware=[memory.middleware()],
            )
        before = session.transcript()
        if before and rng.random() < 0.2:
            before = before[: rng.randrange(len(before)) + 1]
            session.checkout(before[-1].id)
        question = HumanMessage(padded(f"q{turn}", rng.randrange(80)))
        spoken[:] = [question.text]
        try:
            agent.invoke({"messages": [question]}, thread(), durability=durability)
        except CancelledError:
            assert session.transcript()[-1].tool_calls

        after = session.transcript()
        assert after[: len(before)] == before
        assert [m.text for m in after[len(before) :] if m.type != "tool"] == spoken
        if rng.random() < 0.3:
            assert any(session.compact() is None for _ in range(3))
            assert session.transcript() == after
        kept = [message for message in session.history() if not is_summary(message)]
        assert kept == [message for message in after if message in kept]


@one_database
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("either_state")
def test_under_another_checkpointer_every_message_is_in_the_state_or_saved(open_memory, seed):
    rng = random.Random(seed)
    memory = open_memory(**random_settings(rng, Summariser()), token_counter=words)
    spoken = []

    def answer(request):
        assert_whole_pairs(request)
        reply = random_answer(rng, may_cancel=False)
        spoken.append(reply.text)
        return reply

    model, middleware = Scripted(otherwise=answer), [memory.middleware()]
    agent = create_agent(model, [produce], checkpointer=InMemorySaver(), middleware=middleware)
    for turn in range(8):
        spoken.append(f"q{turn}")
        held = agent.invoke({"messages": f"q{turn}"}, thread())["messages"]

    saved = memory.session("t").transcript()
    rest = [message for message in held if message not in saved and not is_summary(message)]
    assert [message.text for message in saved + rest if message.type != "tool"] == spoken

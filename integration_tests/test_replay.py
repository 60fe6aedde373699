"""Real conversations, through `create_agent` with the checkpointer, middleware and compaction."""

import os
import re

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.prefix import SETTINGS, measure
from benchmarks.replaying import conversations, replay
from integration_tests.scripted import Scripted, agent_of, assert_whole_pairs, calling, thread
from integration_tests.writing import one_database
from langchain_session_memory import Compaction, SessionMemory, is_summary

counted = pytest.mark.skipif("TIKTOKEN_CACHE_DIR" not in os.environ, reason="needs the vocabulary")

COMPACTION = Compaction(lambda prompt: "What happened so far.", after_tokens=50_000)


def said(messages):
    return [message.model_dump(exclude={"id"}) for message in messages]


@one_database
def test_support_conversations_read_back_as_they_were_said(open_memory, data_dir):
    recorded = conversations(data_dir / "support.jsonl")
    memory = open_memory(compaction=COMPACTION)
    for number, messages in enumerate(recorded):
        replay(memory, number, messages, assert_whole_pairs)

    reopened = open_memory()
    assert len(recorded) == 100
    for number, messages in enumerate(recorded):
        assert said(reopened.session(number).transcript()) == said(messages)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_long_conversation_is_compacted_and_loses_nothing(open_memory, data_dir):
    (messages,) = conversations(data_dir / "coding.jsonl")
    replay(open_memory(compaction=COMPACTION), "long", messages, assert_whole_pairs)

    session = open_memory().session("long")
    assert said(session.transcript()) == said(messages)
    assert len(messages) == 899
    assert sum(map(is_summary, session.history())) == 1


@counted
def test_requests_extend_each_other_under_the_default_settings(data_dir):
    figures = measure(*conversations(data_dir / "coding.jsonl"))

    assert figures.extending >= 0.97 * figures.requests
    assert figures.largest <= 105_000
    assert not figures.broken


@counted
def test_a_small_threshold_holds_and_early_details_can_be_recalled(data_dir, tmp_path):
    (messages,) = conversations(data_dir / "coding.jsonl")
    # By chance the recording may pass the threshold only within turns. This question passes it.
    messages += [HumanMessage("word " * 14_000), AIMessage("Read.")]
    figures = measure(messages, tmp_path / "memory.db", **SETTINGS["small"])

    assert figures.largest <= 32_000
    assert figures.within_turns >= 3
    assert figures.between_turns >= 1
    assert not figures.broken

    early = next(m.text for m in messages[10:] if m.type == "human" and len(m.text) > 200)

    def recall(request):
        if request[-1].name == "search_history":
            return calling("read_message", id=re.search(r"node:[\d:]+", request[-1].text)[0])
        return "Found it."

    model = Scripted(replies=[calling("search_history", query=early[:150])], otherwise=recall)
    with SessionMemory(tmp_path / "memory.db") as memory:
        agent_of(memory, model).invoke({"messages": "What did I say?"}, thread("coding"))
    assert not any(early in message.text for message in model.requests[0])
    assert early in model.requests[-1][-1].text

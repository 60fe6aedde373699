"""Real conversations, through `create_agent` with the checkpointer, middleware and compaction."""

from benchmarks.replaying import conversations, replay
from integration_tests.scripted import assert_whole_pairs
from langchain_session_memory import Compaction, is_summary

COMPACTION = Compaction(lambda prompt: "What happened so far.", after_tokens=50_000)


def said(messages):
    return [message.model_dump(exclude={"id"}) for message in messages]


def test_support_conversations_read_back_as_they_were_said(open_memory, data_dir):
    recorded = conversations(data_dir / "support.jsonl")
    memory = open_memory(compaction=COMPACTION)
    for number, messages in enumerate(recorded):
        replay(memory, number, messages, assert_whole_pairs)

    reopened = open_memory()
    assert len(recorded) == 100
    for number, messages in enumerate(recorded):
        assert said(reopened.session(number).transcript()) == said(messages)


def test_a_long_conversation_is_compacted_and_loses_nothing(open_memory, data_dir):
    (messages,) = conversations(data_dir / "coding.jsonl")
    replay(open_memory(compaction=COMPACTION), "long", messages, assert_whole_pairs)

    session = open_memory().session("long")
    assert said(session.transcript()) == said(messages)
    assert len(messages) == 899
    assert sum(map(is_summary, session.history())) == 1

import logging

from langchain_session_memory.compaction.compactor import report


def test_compactions_are_logged_under_the_published_name(caplog):
    with caplog.at_level(logging.INFO, "langchain_session_memory.compaction"):
        report("start", "t", tokens_before=5)
    assert [r.name for r in caplog.records] == ["langchain_session_memory.compaction.events"]

"""Keeping the index up with what is saved: after the commit, in batches, and through failures."""

import logging
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.lists import sql
from integration_tests.running import until
from integration_tests.scripted import texts, thread
from langchain_session_memory import Block, DatabaseSearch, SessionMemory
from langchain_session_memory.search import searcher
from langchain_session_memory.search.index import SIZE, Segment
from langchain_session_memory.search.terms import terms


def found(session, query):
    return sorted(texts(hit.message for hit in session.search(query)))


def segments(url):
    return sorted(
        map(tuple, sql(url, 'SELECT shelf, "first", "last", stamp FROM sm_message_index'))
    )


def refuse_writes(url):
    """Makes the index fail as a full disk or a missing right would. Returns the way back."""
    if url.startswith("sqlite"):
        for event in ("INSERT", "DELETE"):
            abort = "BEGIN SELECT RAISE(ABORT, 'outage'); END"
            sql(url, f"CREATE TRIGGER on_{event} BEFORE {event} ON sm_message_index {abort}")
        return lambda: [sql(url, f"DROP TRIGGER on_{event}") for event in ("INSERT", "DELETE")]
    sql(
        url,
        "CREATE FUNCTION fail() RETURNS trigger AS 'BEGIN RAISE ''outage''; END' LANGUAGE plpgsql",
    )
    sql(url, "CREATE TRIGGER t BEFORE INSERT OR DELETE ON sm_message_index EXECUTE FUNCTION fail()")
    return lambda: sql(url, "DROP TRIGGER t ON sm_message_index")


def test_a_save_leaves_indexing_to_the_next_search_in_any_process(open_memory, url):
    open_memory().session("a", "ann").append("kettle one")
    open_memory().session("b", "bob").append("kettle two")
    assert segments(url) == []

    assert texts(hit.message for hit in open_memory().search("kettle", user_id="ann")) == [
        "kettle one"
    ]
    assert len(segments(url)) == 1


def test_sessions_that_nobody_searches_are_indexed_after_a_while(open_memory, url, monkeypatch):
    monkeypatch.setattr(searcher, "_WORDS_DELAY", 0.05)
    memory = open_memory()
    for name in "abc":
        memory.session(name).append("kettle")
    until(lambda: len(segments(url)) == 3)


def test_a_full_segment_is_indexed_at_once(memory, url):
    memory.session("t").append([f"kettle {n}" for n in range(SIZE)])
    until(lambda: [row[1:3] for row in segments(url)] == [(0, SIZE - 1), (SIZE, SIZE)])


def test_no_thread_waits_for_the_time_to_index(tmp_path):
    before = set(threading.enumerate())
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("kettle")
        assert not [t for t in set(threading.enumerate()) - before if "backlog" in t.name]
    assert len(segments(f"sqlite:///{tmp_path / 'm.db'}")) == 1


def test_a_revision_below_the_watermark_is_seen_by_a_process_with_a_warm_cache(open_memory):
    reader, writer = open_memory().session("t"), open_memory().session("t")
    writer.append([HumanMessage("apples", id="m"), *(f"filler {n}" for n in range(SIZE))])
    assert found(reader, "apples") == ["apples"]

    writer.update(HumanMessage("pears", id="m"))
    writer.append("more pears")
    assert (found(reader, "apples"), found(reader, "pears")) == ([], ["more pears", "pears"])


def test_a_node_that_was_hidden_when_it_was_indexed_is_found_once_it_is_visible(memory, url):
    session, meanwhile = memory.session("t"), []

    def say(state):
        return {"messages": [AIMessage("kettle")]}

    def look(state):
        until(lambda: len(sql(url, "SELECT 1 FROM sm_nodes")) == 2)
        meanwhile.extend([found(session, "kettle"), segments(url)[0][2]])

    inner = StateGraph(MessagesState).add_sequence([say, look]).add_edge(START, "say").compile()
    outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    outer.compile(memory.checkpointer).invoke({"messages": "Hi"}, thread(), durability="sync")

    assert meanwhile == [[], 2] and found(session, "kettle") == ["kettle"]


def test_a_replaced_entry_is_found_by_its_new_text_only(open_memory):
    session = open_memory(blocks=[Block("kb", provider=DatabaseSearch())]).session("t")
    tool = next(tool for tool in session.tools() if tool.name == "search_context")
    for old, new in (("plums", "apples"), ("apples", "pears")):
        session.write_block("kb", new, key="fruit")
        assert tool.invoke({"block": "kb", "query": new}) == f"[fruit]\n{new}"
        assert "No results" in tool.invoke({"block": "kb", "query": old})


def test_search_is_whole_while_the_index_cannot_be_written_and_it_then_catches_up(
    open_memory, url, caplog, monkeypatch
):
    monkeypatch.setattr(searcher, "_WORDS_DELAY", 0.05)
    session = open_memory().session("t")
    session.append("kettle one")
    until(lambda: segments(url))
    repair = refuse_writes(url)
    with caplog.at_level(logging.WARNING):
        session.append("kettle two")
        until(lambda: "will be tried again" in caplog.text)
        assert found(session, "kettle") == ["kettle one", "kettle two"]
    repair()
    until(lambda: segments(url)[0][2] == 2)


def test_a_revision_is_saved_while_the_index_fails_and_found_afterwards(memory, url):
    session = memory.session("t")
    session.append(HumanMessage("apples", id="m"))
    assert found(session, "apples") == ["apples"]
    repair = refuse_writes(url)
    session.update(HumanMessage("pears", id="m"))
    repair()
    assert (found(session, "apples"), found(session, "pears")) == ([], ["pears"])
    assert not sql(url, "SELECT 1 FROM sm_sessions WHERE unindexed")


@pytest.mark.parametrize("change", ["erase", "update", "clear", "delete"])
def test_text_that_changes_while_it_is_being_indexed_is_not_stored(
    open_memory, url, monkeypatch, change
):
    session, other = open_memory().session("t"), open_memory().session("t")
    session.append(HumanMessage("secret", id="m"))
    extended = Segment.extended

    def changing(*arguments):
        built = extended(*arguments)
        given = {"erase": ["m"], "update": [HumanMessage("other", id="m")]}.get(change, [])
        getattr(other, change)(*given)
        return built

    monkeypatch.setattr(Segment, "extended", changing)
    session.search("anything")
    assert segments(url) == []


def test_erasing_a_message_touches_only_its_own_segment_and_leaves_no_term(open_memory, url):
    memory = open_memory()
    memory.session("other").append("kettle")
    session = memory.session("t")
    session.append([HumanMessage("xylophone", id="m"), *(f"kettle {n}" for n in range(SIZE))])
    memory.close()
    (term,) = terms("xylophone")
    assert found(session, "xylophone") and len(before := segments(url)) == 3

    session.erase("m")
    assert segments(url) == [before[0], before[2]]
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        assert all(term not in file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    assert found(session, "xylophone") == [] and found(session, "0") == ["kettle 0"]


def test_a_read_only_database_can_be_searched_past_its_watermark(tmp_path):
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("kettle")
    with closing(sqlite3.connect(tmp_path / "m.db")) as connection, connection:
        connection.execute("DELETE FROM sm_message_index")
    with SessionMemory(f"sqlite:///file:{tmp_path / 'm.db'}?mode=ro&uri=true") as memory:
        assert found(memory.session("t"), "kettle") == ["kettle"]

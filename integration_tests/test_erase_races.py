"""Erasures and deletions that overlap with each other, with reads and with a crash; their cost."""

import threading
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from sqlalchemy import create_engine, event

from integration_tests.erasing import SECRET, assert_gone
from integration_tests.lists import sql
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import named, noting, one_database, turn
from langchain_session_memory import (
    Block,
    Compaction,
    DatabaseSearch,
    NotFoundError,
    SessionMemory,
)
from langchain_session_memory.storage.locations import parse_url

OPTIONS = {
    "recall": "user",
    "compaction": Compaction(lambda _: "A summary.", tail_tokens=1),
    "blocks": [
        Block("notes"),
        Block("facts", scope="user"),
        Block("manual", scope="user", provider=DatabaseSearch(), writable=False),
    ],
}
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


class Crash(BaseException):
    """Like the end of the process, it is not retried."""


@pytest.fixture
def memory(open_memory):
    return open_memory(**OPTIONS)


@pytest.fixture
def watched(url):
    """A second process, and `at(n, work, meanwhile)`, which counts the statements of its `work`.

    `meanwhile` is called just before the nth of them.
    """

    def at(n, work, meanwhile=None):
        numbers = count(1)

        def step(*_):
            if next(numbers) == n:
                meanwhile()

        event.listen(engine, "before_cursor_execute", step)
        try:
            work()
        finally:
            event.remove(engine, "before_cursor_execute", step)
        return next(numbers) - 1

    with ExitStack() as stack:
        stack.callback((engine := create_engine(parse_url(url))).dispose)
        other = stack.enter_context(SessionMemory(engine, **OPTIONS))
        other.sessions()
        yield other, at


def quoted(memory, user, *sources):
    """Makes these sessions, and returns one that quotes them all."""
    for name in sources:
        memory.session(name, user).append(f"door {SECRET}")
    turn(memory, calling("search_history", query="door"), config=thread(user, user_id=user))
    assert repr(memory.session(user).transcript()).count(SECRET) == len(sources)
    return memory.session(user)


def forget_quotes(url):
    """Make the sessions as they are after a migration from schema version 2."""
    sql(url, "DELETE FROM sm_quotes")
    sql(url, "UPDATE sm_sessions SET quotes_recorded = FALSE")


@on_postgres
def test_deleting_a_session_and_its_fork_at_once_leaves_no_quote(memory, watched, url):
    """Each of them could take the other for the one that still holds the message."""
    other, at = watched
    for n in count(1, 4):
        quoted(memory, f"u{n}", f"a{n}")
        rival = threading.Thread(target=memory.session(f"a{n}").fork(f"b{n}").delete)

        def race(rival=rival):
            rival.start()
            rival.join(0.3)  # It may be waiting for a lock.

        if at(n, other.session(f"a{n}").delete, race) < n:
            break
        rival.join()
        assert_gone(url)


@pytest.mark.parametrize("how", ["delete", "clear"])
def test_a_crash_never_parts_a_quote_from_its_source(memory, watched, how):
    def crash():
        raise Crash

    other, at = watched
    quoting, source = quoted(memory, "ann", "t"), memory.session("t")
    for n in count(1):
        with suppress(Crash):
            at(n, getattr(other.session("t"), how), crash)
        assert (SECRET in repr(quoting.transcript())) == bool(source.transcript())
        if not source.transcript():
            break
    assert n > 10


@one_database
@pytest.mark.parametrize("moved", ["t", "ann"])
@pytest.mark.parametrize("how", ["erase", "delete"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_quote_goes_after_a_session_was_given_to_another_user(memory, url, moved, how, is_old):
    quoted(memory, "ann", "t")
    if is_old:
        forget_quotes(url)
    memory.session(moved).set_owner("bob")
    source = memory.session("t")
    source.erase(containing=SECRET) if how == "erase" else source.delete()
    assert_gone(url)


@one_database
def test_a_stranger_who_asked_for_the_message_keeps_the_refusal(memory):
    (node,) = memory.session("t", "ann").append(SECRET)
    turn(memory, calling("read_message", id=node.id), config=thread("b", user_id="bob"))
    before = memory.session("b").transcript()
    memory.session("t").erase(node.id)
    assert memory.session("b").transcript() == before


def test_a_session_that_an_older_worker_made_is_read_once(memory, url):
    quoted(memory, "ann", "t")
    forget_quotes(url)
    memory.session("ann").fork("fork")

    memory.session("t").delete()

    assert_gone(url)
    assert sql(url, "SELECT id FROM sm_sessions WHERE NOT quotes_recorded") == []


def test_a_cleared_session_still_knows_what_was_erased(memory, open_memory, url):
    session, history = memory.session("t"), [HumanMessage(SECRET, id="m"), AIMessage("Stays.")]
    session.append(history)
    session.erase("m")
    session.clear()
    open_memory().session("t").append(history)
    assert texts(session.transcript()) == ["[erased]", "Stays."]
    assert_gone(url)


def use(session, tool, **args):
    return named(session)[tool].invoke(args)


READS = {
    "history": lambda memory, name: memory.session(name).history(),
    "nodes": lambda memory, name: memory.session(name).nodes(),
    "branches": lambda memory, name: memory.session(name).branches("m"),
    "config_at": lambda memory, name: memory.session(name).config_at("m"),
    "summaries": lambda memory, name: memory.session(name).summaries(),
    "calls": lambda memory, name: memory.session(name).calls(),
    "view": lambda memory, name: memory.session(name).view(),
    "block_history": lambda memory, name: memory.session(name).block_history("notes"),
    "search": lambda memory, name: memory.user(name).search("hello"),
    "export": lambda memory, name: memory.user(name).export("export.jsonl"),
    "get_state": lambda memory, name: agent_of(memory).get_state(thread(name)),
    "read_message": lambda memory, name: use(memory.session(name), "read_message", id="m"),
}


@on_postgres
@pytest.mark.parametrize("read", READS)
def test_no_read_crashes_when_its_session_goes_meanwhile(
    memory, watched, tmp_path, monkeypatch, read
):
    """On SQLite a read has a snapshot. It may say that what it was asked for is not there."""
    monkeypatch.chdir(tmp_path)
    other, at = watched
    for how in ("delete", "clear"):
        for n in count(1):
            config = thread(name := f"{how} {n}", user_id=name)
            turn(memory, noting("A note."), config=config, say=HumanMessage("hello", id="m"))
            memory.session(name).append(["a", AIMessage("b"), "c", AIMessage("d"), "e"])
            assert memory.session(name).compact()
            other.user(name).search("index")  # Or a search would write, and hold the session.
            with suppress(NotFoundError):
                if at(n, partial(READS[read], other, name), getattr(memory.session(name), how)) < n:
                    break
            assert memory.session(name).transcript() == [] and n < 80
        assert n > 2


@pytest.mark.parametrize(
    "destroy",
    [
        lambda session: session.delete(),
        lambda session: session.clear(),
        lambda session: session.erase(containing=SECRET),
        lambda session: session.erase_block("facts"),
        lambda session: session.erase_block("manual", "k"),
    ],
    ids=["delete", "clear", "erase", "block", "entry"],
)
def test_the_cost_does_not_grow_with_the_owners_other_sessions(memory, watched, destroy):
    (other, at), costs = watched, []
    for user, sessions in (("few", 2), ("many", 12)):
        memory.user(user).write_block("facts", SECRET)
        memory.user(user).write_block("manual", SECRET, key="k")
        quoted(memory, user, f"{user} source")
        for n in range(sessions):
            memory.session(f"{user} {n}", user).append("Hello")
        costs.append(at(0, partial(destroy, other.session(f"{user} source"))))
    assert costs[1] <= costs[0]


@one_database
def test_an_entry_is_erased_from_a_result_that_was_not_stored_yet(memory, url):
    def erase_after_the_search(request):
        if request[-1].text.startswith("[k]"):
            memory.user("ann").erase_block("manual", "k")
        return "done" if request[-1].type == "tool" else search

    search = calling("search_context", block="manual", query="door")
    memory.user("ann").write_block("manual", f"door {SECRET}", key="k")
    agent = agent_of(
        memory, Scripted(otherwise=erase_after_the_search), memory.tools(), middleware=[]
    )
    agent.invoke({"messages": "hi"}, thread(user_id="ann"), durability="exit")
    assert_gone(url)


@on_postgres
def test_a_first_prompt_does_not_keep_a_block_that_is_erased_meanwhile(memory, watched, url):
    other, at = watched
    for n in count(1):
        user = memory.user(f"u{n}")
        user.write_block("facts", SECRET)
        memory.session(user.id, user.id).append("Hello")
        rival = threading.Thread(target=user.erase_block, args=["facts"])

        def race(rival=rival):
            rival.start()
            rival.join(0.3)

        if at(n, other.session(user.id).freeze_system_prompt, race) < n:
            break
        rival.join()
        assert_gone(url)

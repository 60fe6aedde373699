"""Facts form by themselves: when, in which worker, and after a failure or a restart."""

import contextvars
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.command import sql
from integration_tests.learning import Extractor, about, ask, edit, extracting_model, said, tell
from integration_tests.running import Gate, until
from integration_tests.scripted import Scripted, thread
from integration_tests.writing import one_database
from langchain_session_memory import ProviderError, SessionMemory, StorageError


def drained(url):
    until(lambda: not sql(url, "SELECT 1 FROM sm_unread"), 0.05)


def test_messages_are_read_once_a_user_has_so_many_tokens_of_them(open_memory, url):
    extractor = Extractor()
    memory = open_memory(token_counter=len, **about(extractor, after_tokens=25))
    ask(memory, "a", "I like tea")
    ask(memory, "few", "I like rum", user="ben")
    ask(memory, "a", "I like jam")
    ask(memory, "b", "I like rye")

    until(lambda: len(said(memory)) == 3)
    assert [len(batch) for batch in extractor.batches] == [3, 1]
    assert said(memory, "ben") == []


def test_messages_are_read_once_the_user_is_idle(open_memory, url):
    memory = open_memory(**about(idle_seconds=0.3))
    ask(memory, "a", "I like tea")
    drained(url)
    assert said(memory) == ["Likes tea."]


@one_database
def test_a_chat_history_and_a_branch_that_returns_are_read_too(open_memory, url):
    memory = open_memory(**about(after_tokens=1))
    node = tell(open_memory(), "a", "I like tea")
    edit(open_memory(), "a", node, "Hello")
    memory.chat_history("b", "ada").add_user_message("I like jam")
    memory.session("a").switch(node.id)
    drained(url)
    assert said(memory) == ["Likes tea.", "Likes jam."]


@one_database
def test_old_and_imported_chats_wait_for_learn(open_memory, url):
    tell(open_memory(), "a", "I like tea")
    saver = InMemorySaver()
    create_agent(Scripted(), checkpointer=saver).invoke(
        {"messages": "I like rum"}, thread("imported", user_id="ada")
    )
    memory = open_memory(**about(after_tokens=1))
    memory.import_checkpoints(saver)
    tell(memory, "a", "I like jam")

    drained(url)
    assert (said(memory), memory.learn()) == (["Likes jam."], 2)


def test_a_new_process_catches_up_with_no_call_to_it(open_memory):
    first = open_memory(**about())
    tell(first, "a", "I like tea")
    first.close()
    open_memory(**about(idle_seconds=0))
    until(lambda: said(first) == ["Likes tea."], 0.05)


@one_database
def test_what_a_killed_worker_was_reading_is_read_by_the_next(open_memory, url):
    program = """
import os, sys
from integration_tests.learning import about, tell
from langchain_session_memory import SessionMemory
memory = SessionMemory(sys.argv[1], **about(lambda *_: os._exit(9)))
tell(memory, "a", "I like tea")
memory.learn()
"""
    assert subprocess.run([sys.executable, "-c", program, url], check=False).returncode == 9
    memory = open_memory(**about(idle_seconds=0))
    until(lambda: said(memory) == ["Likes tea."], 0.1)


def test_many_workers_pay_for_each_message_once(open_memory, url):
    extractor = Extractor()
    workers = [open_memory(**about(extractor, after_tokens=1)) for _ in range(4)]

    def work(number):
        for turn in range(5):
            tell(workers[number], f"chat {number}", f"I like thing{number}{turn}")
            workers[(number + 1) % 4].user("ada").learn()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    drained(url)
    assert len(extractor.read) == len(set(extractor.read)) == len(said(workers[0])) == 20


@one_database
def test_a_slow_call_keeps_its_lease_and_holds_up_no_turn_and_no_other_user(
    open_memory, url, monkeypatch
):
    monkeypatch.setattr("langchain_session_memory.facts.reader._RENEW_SECONDS", 0.05)
    gate, extractor = Gate(), Extractor()
    extractor.before = lambda: len(extractor.batches) > 1 or gate()
    memory = open_memory(**about(extractor, after_tokens=1))
    ask(memory, "a", "I like tea")
    gate.wait()
    lease = "SELECT lease_until FROM sm_learners WHERE user_id = 'ada'"
    taken = sql(url, lease)

    ask(memory, "a", "I like jam")
    ask(memory, "b", "I like rum", user="ben")
    until(lambda: said(memory, "ben") and sql(url, lease) > taken)
    gate.opened.set()

    drained(url)
    assert (said(memory), len(extractor.read)) == (["Likes tea.", "Likes jam."], 3)


def test_a_failure_is_reported_costs_no_turn_and_is_made_up_for(open_memory, url, caplog):
    memory = open_memory(**about(extracting_model(RuntimeError("No luck")), after_tokens=1))
    ask(memory, "a", "I like tea")
    drained(url)
    assert said(memory) == ["Likes tea."]
    assert (
        "The extractor failed on node:1:1 of session 'a'" in caplog.text
        and "No luck" in caplog.text
    )


@one_database
def test_a_message_that_the_extractor_cannot_take_holds_up_no_other(open_memory):
    extractor = Extractor()
    extractor.before = lambda: any("poison" in m.text for m in extractor.batches[-1]) and 1 / 0
    memory = open_memory(**about(extractor, after_tokens=1))
    memory.session("a", "ada").append(["I like tea", "poison", "I like jam"])
    until(lambda: extractor.batches)
    tell(memory, "a", "I like rum")
    until(lambda: len(said(memory)) == 3, 0.1)
    with pytest.raises(ProviderError, match="ZeroDivisionError"):
        memory.learn()


@one_database
def test_calling_learn_again_gets_past_any_number_of_bad_messages(open_memory):
    extractor = Extractor()
    extractor.before = lambda: any("poison" in m.text for m in extractor.batches[-1]) and 1 / 0
    memory = open_memory(**about(extractor))
    for number in range(7):
        tell(memory, f"chat {number}", "poison", user=f"user {number}")
    memory.session("a", "ada").append([*(f"poison {n}" for n in range(12)), "I like tea"])
    for _ in range(6):
        with pytest.raises(ProviderError):
            memory.learn()
    assert said(memory) == ["Likes tea."]


@one_database
def test_a_damaged_session_holds_up_no_other(open_memory, url):
    tell(open_memory(**about()), "a", "I like tea")
    sql(url, "UPDATE sm_blobs SET data = x'ff'")
    memory = open_memory(**about(after_tokens=1))
    tell(memory, "b", "I like jam")
    until(lambda: said(memory) == ["Likes jam."])
    tell(open_memory(), "c", "I like rum")
    with pytest.raises(StorageError, match="Session 'a' cannot be read"):
        memory.learn()
    assert len(said(memory)) == 2


@one_database
def test_learn_soon_gives_up_on_a_service_that_is_down(open_memory):
    model = Scripted(otherwise=lambda _: RuntimeError("Error code: 401"))
    memory = open_memory(**about(model))
    for number in range(10):
        tell(memory, f"chat {number}", "I like tea")
    with pytest.raises(ProviderError, match="401"):
        memory.learn()
    assert len(model.requests) == 1


@one_database
async def test_no_client_is_streamed_an_extraction(open_memory):
    memory = open_memory(**about(extracting_model()))
    graph = StateGraph(MessagesState)
    graph.add_node("learn", lambda _: {} if memory.learn() else 1 / 0).add_edge(START, "learn")
    tell(memory, "a", "I like tea")
    chunks = list(graph.compile().stream({"messages": []}, stream_mode="messages"))
    tell(memory, "a", "I like jam")
    events = [event async for event in graph.compile().astream_events({"messages": []})]
    assert chunks == [] and not [event for event in events if "chat_model" in event["event"]]


@one_database
def test_the_background_reads_in_the_context_of_the_write(open_memory):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []
    memory = open_memory(**about(Extractor(lambda: seen.append(tenant.get())), after_tokens=1))
    context = contextvars.Context()
    context.run(tenant.set, "acme")
    context.run(ask, memory, "a", "I like tea")
    assert until(lambda: seen) == ["acme"]


@one_database
def test_closing_keeps_the_answer_that_is_paid_for(open_memory):
    memory = open_memory(**about(Extractor(gate := Gate()), after_tokens=1))
    tell(memory, "a", "I like tea")
    gate.wait()
    threading.Timer(0.2, gate.opened.set).start()
    memory.close()
    assert said(open_memory()) == ["Likes tea."]


def test_a_memory_that_is_never_used_makes_no_file_and_is_freed(tmp_path, monkeypatch):
    looked = threading.Event()
    version = "langchain_session_memory.facts.learner.inventory.version"
    monkeypatch.setattr(version, lambda database: looked.set() or 0)
    memory = SessionMemory(tmp_path / "memory.db", **about())
    until(looked.is_set)
    alive = weakref.ref(memory._trees)
    del memory
    until(lambda: gc.collect() >= 0 and alive() is None)
    assert list(tmp_path.iterdir()) == []

"""`erase`, and what an encrypting serde hides."""

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from integration_tests.lists import stored_bytes
from integration_tests.scripted import (
    Scripted,
    agent_of,
    assert_whole_pairs,
    calling,
    texts,
    thread,
)
from langchain_session_memory import (
    Block,
    Compaction,
    DatabaseSkills,
    NotFoundError,
    SearchUnavailableError,
    StorageError,
    is_summary,
)
from langchain_session_memory.checkpoints import edits
from langchain_session_memory.erasure.finders import start_at_names
from langchain_session_memory.erasure.removers import erase
from langchain_session_memory.erasure.trail import Trail

SECRET = "hunter2xyzzy"
QUIET = {"otherwise": lambda _: "fine"}


@tool
def echo(text: str) -> str:
    """Repeat the text."""
    return text


def holding_the_secret(session):
    return [message.id for message in session.transcript() if SECRET in repr(message)]


def assert_gone(url, agent):
    assert SECRET.encode() not in stored_bytes(url)
    assert SECRET not in repr(list(agent.get_state_history(thread())))


@pytest.mark.parametrize(
    "form",
    [
        str,
        HumanMessage,
        lambda t: [{"role": "user", "content": t}],
        lambda t: [dumpd(HumanMessage(t))],
    ],
)
@pytest.mark.parametrize("kind", ["plain", "deep"])
def test_erased_text_leaves_every_table_and_the_thread_goes_on(open_memory, url, form, kind):
    memory, other = open_memory(), open_memory()
    model = Scripted(replies=[calling("echo", text=SECRET)], **QUIET)
    agent = agent_of(other, model, [echo])
    if kind == "deep":
        agent = create_deep_agent(model, [echo], checkpointer=other.checkpointer)
    agent.invoke({"messages": form(f"My password is {SECRET}")}, thread())
    agent.invoke({"messages": "keep this"}, thread())
    session = memory.session("t")
    ids = holding_the_secret(session)
    assert len(ids) == 3

    session.erase(ids)

    assert_gone(url, agent)
    assert session.search(SECRET) == [] and SECRET not in repr(memory.sessions())
    agent.invoke({"messages": "next"}, thread())
    assert SECRET not in repr(model.requests[-1])
    assert_whole_pairs(model.requests[-1])
    assert texts(session.transcript())[3:] == ["fine", "keep this", "fine", "next", "fine"]


def test_revisions_are_erased_and_an_equal_message_is_not(memory, url):
    session = memory.session("t")
    session.append([HumanMessage(SECRET, id="m"), HumanMessage("same", id="twin")])
    session.update(HumanMessage("same", id="m"))

    session.erase(["m"])

    assert SECRET.encode() not in stored_bytes(url)
    assert texts(session.transcript()) == ["[erased]", "same"]


def test_an_unknown_id_erases_nothing(memory):
    session = memory.session("t")
    session.append(HumanMessage("kept", id="m"))

    with pytest.raises(NotFoundError, match="typo"):
        session.erase(["m", "typo"])
    assert texts(session.transcript()) == ["kept"]


@pytest.mark.parametrize("summariser", ["ours", "langchain"])
def test_the_summaries_that_cover_a_message_go_with_it(open_memory, url, summariser):
    def gist(prompt):
        return f"knows {SECRET}" if SECRET in str(prompt) else "knows nothing"

    if summariser == "ours":
        compaction = Compaction(gist, after_tokens=100, tail_tokens=20, protect_head=0)
        memory, middleware = open_memory(compaction=compaction, recall=None), None
    else:
        limits = {"trigger": ("messages", 5), "keep": ("messages", 2)}
        memory, middleware = (
            open_memory(),
            [SummarizationMiddleware(Scripted(otherwise=gist), **limits)],
        )
    model, session = Scripted(**QUIET), memory.session("t")
    agent = agent_of(memory, model, middleware=middleware)
    for text in (SECRET, *["some more words " * 8] * 8):
        agent.invoke({"messages": text}, thread())
    assert f"knows {SECRET}" in repr(session.history())

    session.erase(holding_the_secret(session))

    assert_gone(url, agent)
    for _ in range(2):
        agent.invoke({"messages": "go on"}, thread())
    assert_gone(url, agent)
    assert len(session.transcript()) == 22
    assert summariser != "ours" or sum(map(is_summary, session.history())) == 1


def test_a_call_that_waits_for_approval_is_erased_from_the_request_too(memory, url):
    model = Scripted(replies=[calling("echo", text=SECRET)], **QUIET)
    agent = agent_of(memory, model, [echo], middleware=[HumanInTheLoopMiddleware({"echo": True})])
    agent.invoke({"messages": "go"}, thread())

    memory.session("t").erase(holding_the_secret(memory.session("t")))

    assert_gone(url, agent)
    agent.invoke(Command(resume={"decisions": [{"type": "reject"}]}), thread())
    assert_whole_pairs(model.requests[-1])


def test_interrupts_and_resume_values_lose_their_copies(memory, url):
    def review(state):
        return {"messages": HumanMessage(interrupt({"draft": state["messages"][-1]}))}

    graph = StateGraph(MessagesState).add_node(review).add_edge(START, "review")
    graph = graph.compile(checkpointer=memory.checkpointer)
    graph.invoke({"messages": f"draft {SECRET}"}, thread())
    graph.invoke(Command(resume=f"reply {SECRET}"), thread())

    memory.session("t").erase(holding_the_secret(memory.session("t")))

    assert_gone(url, graph)


def test_a_deep_agents_own_summary_goes_too(memory):
    model, summariser = (
        Scripted(**QUIET),
        Scripted(otherwise=lambda m: repr(m).count(SECRET) * SECRET or "nothing"),
    )
    limits = {"trigger": ("messages", 6), "keep": ("messages", 2)}
    theirs = DeepSummarization(summariser, backend=StateBackend(), **limits)
    agent = create_deep_agent(model, checkpointer=memory.checkpointer, middleware=[theirs])
    for text in (SECRET, "a", "b", "c"):
        agent.invoke({"messages": HumanMessage(text)}, thread())
    assert SECRET in repr(model.requests[-1]) and len(model.requests[-1]) < 6

    memory.session("t").erase(holding_the_secret(memory.session("t")))
    agent.invoke({"messages": "d"}, thread())

    assert SECRET not in repr(model.requests[-1])


def test_an_erasure_in_the_same_commit_as_the_message_reaches_the_cache(memory):
    store, session = memory._trees, memory.session("t")

    def both(tree):
        edits.append(tree, [HumanMessage(SECRET, id="m")], None)
        tree.bodies.flush()
        trail = Trail(tree)
        start_at_names(trail, ["m"])
        erase(trail)

    store.write("t", both)

    assert texts(session.transcript()) == texts(session.history()) == ["[erased]"]


def test_a_run_that_is_under_way_does_not_bring_the_text_back(memory, url):
    session = memory.session("t")
    session.append(HumanMessage(SECRET, id="m"))
    agent = agent_of(memory, Scripted(otherwise=lambda _: session.erase(["m"]) or "fine"))

    agent.invoke({"messages": "go"}, thread())

    assert_gone(url, agent)
    assert texts(session.transcript()) == ["[erased]", "go", "fine"]


def test_with_an_encrypting_serde_no_text_is_stored_in_the_clear(open_memory, url):
    def encrypted(key):
        return open_memory(
            serde=EncryptedSerializer.from_pycryptodome_aes(key=key * 16),
            blocks=[Block("notes"), Block("skills", provider=DatabaseSkills())],
            compaction=Compaction(lambda _: f"{SECRET} gist", protect_head=0, tail_tokens=0),
        )

    memory = encrypted(b"a")
    session = memory.session("t")
    session.write_block("notes", SECRET)
    session.write_block("skills", SECRET, key="k", description=SECRET)
    agent = agent_of(memory, Scripted(replies=[calling("echo", text=SECRET)]), [echo])
    for _ in range(2):
        agent.invoke({"messages": SECRET}, thread(note=SECRET))
    assert SECRET in session.compact().text

    assert SECRET.encode() not in stored_bytes(url)
    assert encrypted(b"a").sessions()[0].title == SECRET
    assert len(encrypted(b"a").session("t").transcript()) == 6
    with pytest.raises(SearchUnavailableError, match="encrypt"):
        session.search(SECRET)
    with pytest.raises(StorageError, match="key"):
        encrypted(b"b").session("t").transcript()


def test_what_a_subagent_was_told_goes_with_the_call(memory, url):
    task = calling("task", description=f"find {SECRET}", subagent_type="general-purpose")
    model = Scripted(
        replies=[task, AIMessage(f"{SECRET}?", tool_calls=calling("ls", path="/").tool_calls)],
        **QUIET,
    )
    agent = create_deep_agent(model, checkpointer=memory.checkpointer)
    agent.invoke({"messages": "go"}, thread())

    memory.session("t").erase(holding_the_secret(memory.session("t")))

    assert_gone(url, agent)
    assert texts(memory.session("t").transcript()) == ["go", "[erased]", "fine", "fine"]

"""`Session` and the chat history, on the tree that the graph uses too."""

import uuid

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from integration_tests.lists import all_rows, exact
from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import (
    InvalidInputError,
    NotFoundError,
    OwnershipError,
)


class Counted(MessagesState):
    turns: int


class Note(HumanMessage):
    mood: str = "calm"


def counting_graph(memory):
    def answer(state):
        if state["messages"][-1].text == "pause":
            interrupt("ok?")
        turns = state.get("turns", 0) + 1
        return {"messages": [AIMessage(f"answer {turns}")], "turns": turns}

    graph = StateGraph(Counted).add_node(answer).add_edge(START, "answer")
    return graph.compile(checkpointer=memory.checkpointer)


def test_reading_an_unknown_session_stores_nothing(memory):
    session = memory.session("t", "ada")

    assert session.history() == session.transcript() == session.branches(None) == []
    assert session.search("x") == session.summaries() == session.append([]) == []
    session.delete()
    assert memory.sessions() == []


def test_append_takes_every_form_and_keeps_every_field(open_memory):
    invalid = [{"name": "f", "args": "{", "id": "c", "error": "bad", "type": "invalid_tool_call"}]
    whole = [
        AIMessage("", id="a", invalid_tool_calls=invalid),
        ToolMessage("done", id="b", tool_call_id="c", artifact={"rows": [1]}, status="error"),
    ]
    session, mine = open_memory().session("t"), HumanMessage("mine", id=None)
    for given in ("plain", ("user", "pair"), {"role": "user", "content": "dict"}, mine):
        session.append(given)
    nodes = session.append([AIMessageChunk("chunk"), *whole])

    read = open_memory().session("t").transcript()
    assert texts(read[:5]) == ["plain", "pair", "dict", "mine", "chunk"]
    assert type(read[4]) is AIMessage
    assert exact(read[5:]) == exact(whole)
    assert all(message.id for message in read) and mine.id is None
    assert [node.parent_id for node in nodes[1:]] == [node.id for node in nodes[:-1]]


def test_a_subclass_reads_back_with_its_fields(open_memory):
    open_memory().session("t").append(Note("hi", mood="glad"))

    (read,) = open_memory().session("t").transcript()
    assert (type(read), read.mood) == (Note, "glad")


@pytest.mark.parametrize("bad", [42, None, {"content": "no role"}, HumanMessage("x", id="node:1")])
def test_a_bad_message_saves_none_of_its_batch(memory, bad):
    with pytest.raises(InvalidInputError):
        memory.session("t").append(["fine", bad])

    assert memory.session("t").transcript() == []


def test_sending_stored_messages_back_changes_nothing(memory, url):
    session = memory.session("t")
    nodes = session.append(["yes", AIMessage("sure?"), "yes"])
    before = all_rows(url)

    assert session.append(session.history()) == nodes
    assert all_rows(url) == before


def test_a_parent_with_children_gains_a_branch(memory):
    session = memory.session("t")
    question, first = session.append(["q", AIMessage("first")])
    (second,) = session.append(AIMessage("second"), parent=question.id)

    assert session.branches(question.message.id) == [first, second]
    assert texts(session.transcript()) == ["q", "second"]
    assert texts(session.history(first.id)) == ["q", "first"]
    session.checkout(first.id)
    assert texts(session.transcript()) == ["q", "first"]


def test_a_node_of_another_session_is_unknown(memory):
    (foreign,) = memory.session("other").append("theirs")
    session = memory.session("t")
    session.append("mine")

    for name in (foreign.id, foreign.message.id, "node:x", ""):
        with pytest.raises(NotFoundError):
            session.append("child", parent=name)


def test_the_transcript_pages_backwards(memory):
    session, said = memory.session("t"), [str(n) for n in range(700)]
    session.append(said)

    pages = [session.transcript(limit=300)]
    while pages[0]:
        pages.insert(0, session.transcript(limit=300, before=pages[0][0].id))

    assert list(map(len, pages)) == [0, 100, 300, 300]
    assert [text for page in pages for text in texts(page)] == said


async def test_the_graph_and_the_chat_history_share_one_conversation(memory):
    graph, history = counting_graph(memory), memory.chat_history("t")
    history.add_user_message("before any run")
    graph.invoke({"messages": "q"}, thread())
    await history.aadd_messages([AIMessage("from outside")])
    assert graph.get_state(thread()).metadata["source"] == "update"
    state = await graph.ainvoke({"messages": "again"}, thread())

    expected = ["before any run", "q", "answer 1", "from outside", "again", "answer 2"]
    assert texts(state["messages"]) == texts(await history.aget_messages()) == expected


def test_a_fork_keeps_ids_and_goes_its_own_way(memory):
    agent, session = agent_of(memory), memory.session("t", "ada")
    for text in ("apples", "pears"):
        agent.invoke({"messages": text}, thread(user_id="ada"))
    said = session.transcript()

    fork = session.fork("copy", at=said[1].id)
    with pytest.raises(InvalidInputError, match="already exists"):
        session.fork("copy")
    session.delete()
    agent.invoke({"messages": "plums"}, thread("copy"))

    assert exact(fork.transcript()[:2]) == exact(said[:2])
    assert texts(fork.transcript()[2:]) == ["plums", "re: plums"]
    assert fork.search("apples") and not fork.search("pears")
    assert [(s.id, s.user_id, s.title) for s in memory.sessions()] == [("copy", "ada", "apples")]


def test_clear_empties_the_session_for_other_processes_too(open_memory):
    memory, other = open_memory(), open_memory()
    agent = agent_of(other)
    agent.invoke({"messages": "old"}, thread())

    memory.session("t").clear()

    assert other.session("t").search("old") == []
    assert texts(agent.invoke({"messages": "new"}, thread())["messages"]) == ["new", "re: new"]
    assert memory.sessions()[0].title == "new"


def test_sessions_are_listed_newest_first_by_owner_and_in_pages(memory):
    for name, user in (("a", "ada"), ("b", None), ("c", "bob"), ("d", "ada")):
        memory.session(name, user).append([("system", "rules"), f"  About\n{name} "])
    memory.session("a").append("more")
    memory.session("d").rename("Chosen")

    def ids(**options):
        return "".join(info.id for info in memory.sessions(**options))

    first, second = memory.sessions(limit=2)
    assert (first.title, first.message_count, second.title) == ("About a", 3, "Chosen")
    assert (ids(), ids(user_id="ada"), ids(user_id=None)) == ("adcb", "ad", "b")
    assert ids(before=second) == ids(before="d") == ids(before=second.updated_at) == "cb"


def test_the_first_user_owns_a_session(memory):
    agent = agent_of(memory, Scripted())
    agent.invoke({"messages": "hi"}, thread(user_id="ada"))
    intruder = memory.session("t", "bob")

    for act in (intruder.transcript, intruder.delete, lambda: intruder.append("x")):
        with pytest.raises(OwnershipError):
            act()
    with pytest.raises(OwnershipError):
        agent.invoke({"messages": "let me in"}, thread(user_id="bob"))


@pytest.mark.parametrize("thread_id", [7, uuid.UUID(int=7), "ünï'; --"])
def test_a_session_is_named_by_its_thread_id_as_text(memory, thread_id):
    agent_of(memory).invoke({"messages": "hi"}, thread(thread_id))

    assert len(memory.session(str(thread_id)).transcript()) == 2
    assert memory.session(thread_id).id == memory.sessions()[0].id

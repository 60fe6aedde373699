"""An erasure reaches summaries of the message, and the files that a deep agent moved it to."""

import base64

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from integration_tests.erasing import (
    QUIET,
    SECRET,
    assert_gone,
    dump,
    erase_hits,
    gist,
    same_id,
    summarising_deep_agent,
)
from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database
from langchain_session_memory import Compaction


def test_a_summary_of_another_summarisers_summary_goes(open_memory, url):
    memory = open_memory(compaction=Compaction(gist, protect_head=0, tail_tokens=1))
    limits = {"trigger": ("messages", 5), "keep": ("messages", 2)}
    theirs = SummarizationMiddleware(Scripted(otherwise=gist), **limits)
    agent, session = agent_of(memory, Scripted(**QUIET), middleware=[theirs]), memory.session("t")
    for text in (SECRET, "a", "b"):
        agent.invoke({"messages": text}, thread())
    session.append([("user", "c"), ("ai", "d"), ("user", "e"), ("ai", "f")])
    assert SECRET in session.compact().text

    session.erase(session.transcript()[-1].id)
    assert len(session.summaries()) == 1
    erase_hits(session)

    assert_gone(url)
    assert session.summaries() == []


@one_database
def test_a_hand_written_summary_goes_and_the_system_prompt_stays(memory, url):
    def summarise(state):
        system, *old, last = state["messages"]
        new = [system, SystemMessage(gist(old)), last]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *new]}

    graph = StateGraph(MessagesState).add_node(summarise).add_edge(START, "summarise")
    graph = graph.compile(checkpointer=memory.checkpointer)
    said = [("system", "Be brief."), ("user", SECRET), ("ai", "a"), ("user", "b"), ("ai", "c")]
    graph.invoke({"messages": [*said, ("user", "d")]}, thread())
    session = memory.session("t")

    session.erase(session.transcript()[1].id)

    assert_gone(url)
    assert texts(graph.get_state(thread()).values["messages"]) == ["Be brief.", "[erased]", "d"]


def file_texts(agent):
    return [file["content"] for file in agent.get_state(thread()).values["files"].values()]


@pytest.mark.parametrize("call", [calling, same_id])
def test_a_result_that_moved_to_a_file_goes_and_the_next_one_stays(memory, url, call):
    replies = [call("dump", word=SECRET[::-1]), "done", call("dump", word="tpek"), "done"]
    agent = create_deep_agent(Scripted(replies=replies), [dump], checkpointer=memory.checkpointer)
    assert SECRET in repr(agent.invoke({"messages": "go"}, thread())["files"])
    agent.invoke({"messages": "again"}, thread())
    session = memory.session("t")

    session.erase(session.transcript()[2].id)

    assert_gone(url)
    assert "kept" in file_texts(agent)[-1]


@one_database
def test_what_was_read_back_from_such_a_file_goes_too(memory, url):
    read = calling("read_file", file_path="/large_tool_results/call_0", offset=5990, limit=20)
    model = Scripted(replies=[same_id("dump", word=SECRET[::-1]), read, "done"])
    agent = create_deep_agent(model, [dump], checkpointer=memory.checkpointer)
    messages = agent.invoke({"messages": "go"}, thread())["messages"]
    assert SECRET in messages[4].text

    memory.session("t").erase(messages[2].id)

    assert_gone(url)


@one_database
def test_a_large_question_that_moved_to_a_file_goes(memory, url):
    agent = create_deep_agent(Scripted(**QUIET), checkpointer=memory.checkpointer)
    agent.invoke({"messages": HumanMessage(f"{SECRET}\n" * 20_000, id="m")}, thread())
    assert SECRET in file_texts(agent)[0]

    memory.session("t").erase("m")

    assert_gone(url)


def test_a_deep_agents_history_file_loses_the_message_and_its_image(memory, url):
    image = base64.b64encode(b"a private picture").decode()
    content = [
        {"type": "text", "text": f"<{SECRET}> & more"},
        {"type": "image", "base64": image, "mime_type": "image/png"},
    ]
    model = Scripted(**QUIET)
    agent = summarising_deep_agent(memory, model)
    for message in (HumanMessage(content, id="m"), "stays", "b", "c", HumanMessage("d", id="d")):
        agent.invoke({"messages": message}, thread())
    assert SECRET in repr(file_texts(agent))

    memory.session("t").erase("m")

    assert_gone(url)
    assert not {image.encode(), b"a private picture"} & {*stored_bytes(url).split(b"|")}
    assert image not in repr(file_texts(agent)) and "private" not in repr(file_texts(agent))
    assert ">stays<" in repr(file_texts(agent))
    agent.invoke({"messages": "e"}, thread())
    assert SECRET not in repr(model.requests[-1])


@one_database
def test_a_deep_agents_summary_stays_when_a_later_message_is_erased(memory):
    agent = summarising_deep_agent(memory, Scripted(**QUIET))
    for text in (SECRET, "a", "b", "c"):
        agent.invoke({"messages": text}, thread())
    (later,) = memory.session("t").append("later")

    memory.session("t").erase(later.id)

    assert f"knows {SECRET}" in repr(agent.get_state(thread()).values)

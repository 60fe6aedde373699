"""`search_history` and `read_message`."""

import re

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from integration_tests.scripted import Scripted, calling, thread
from integration_tests.writing import named, one_database, results, turn
from langchain_session_memory import Compaction, OwnershipError


def search(session, query):
    return named(session)["search_history"].invoke(query)


def read(session, id, **more):
    return named(session)["read_message"].invoke({"id": id, **more})


def ids(found):
    return re.findall(r"^\[(.+?)\]", found, re.MULTILINE)


def test_a_model_finds_and_reads_what_was_compacted_away(open_memory):
    compaction = Compaction(lambda _: "gist", protect_head=0, tail_tokens=1, min_tail_messages=1)
    memory = open_memory(compaction=compaction)
    said = "The deployment is on Friday. " + "More. " * 100
    turn(memory, say=said)
    turn(memory)
    assert memory.session("t").compact()
    (found,) = results(turn(memory, calling("search_history", query="when do we deploy Friday?")))
    model = turn(memory, calling("read_message", id=ids(found.text)[0], offset=None))
    assert results(model)[-1].text == said
    assert said not in [message.text for message in model.requests[0]]


@pytest.mark.parametrize(("recall", "reached"), [("session", "a"), ("user", "ab")])
def test_the_tools_reach_only_their_scope(open_memory, recall, reached):
    memory = open_memory(recall=recall)
    owners = {"a": "alice", "b": "alice", "c": "bob", "d": None, "e": None}
    nodes = {s: memory.session(s, user).append(f"kettle {s}")[0].id for s, user in owners.items()}
    for session_id, expected in (("a", reached), ("d", "d")):
        session = memory.session(session_id)
        assert sorted(ids(search(session, "kettle"))) == sorted(nodes[s] for s in expected)
        assert [s for s in nodes if read(session, nodes[s]) == f"kettle {s}"] == list(expected)
    with pytest.raises(OwnershipError):
        named(memory)["search_history"].invoke("kettle", thread("a", user_id="bob"))


@pytest.mark.parametrize("asking", ["t", "other"])
def test_only_current_branches_and_latest_revisions_are_seen(open_memory, asking):
    memory = open_memory(recall="user")
    session = memory.session("t", "u")
    question, old = session.append([HumanMessage("kettle draft", id="q"), AIMessage("kettle old")])
    (new,) = session.append(AIMessage("kettle new"), parent="q")
    session.update(HumanMessage("kettle final", id="q"))

    session = memory.session(asking, "u")
    assert sorted(ids(search(session, "kettle"))) == [question.id, new.id]
    assert ids(search(session, "draft")) == []
    assert read(session, question.id) == "kettle final"
    assert "no message" in read(session, old.id)


@one_database
@pytest.mark.parametrize("recall", ["session", "user"])
def test_a_regenerating_run_does_not_see_the_answer_that_it_replaces(open_memory, recall):
    memory = open_memory(recall=recall)
    turn(memory, "kettle", config=thread(user_id="u"))
    question, answer = memory.session("t").transcript()
    calls = calling("search_history", query="kettle"), calling("read_message", id=answer.id)
    config = memory.session("t").config_at(question.id)
    found, page = results(turn(memory, *calls, config=config, say=None, durability="exit"))
    assert "No messages match" in found.text and page.status == "error"


def test_a_search_does_not_find_earlier_searches_or_their_results(memory):
    session = memory.session("t")
    (node,) = session.append("kettle")
    turn(memory, calling("search_history", query="kettle"), calling("read_message", id=node.id))
    asking = calling("search_history", query="kettle")
    nameless = ToolMessage(search(session, "kettle"), tool_call_id=asking.tool_calls[0]["id"])
    session.append([asking, nameless])
    assert ids(search(session, "kettle")) == [node.id]


@one_database
def test_hits_are_dated_and_can_be_bounded_by_date(memory):
    session = memory.session("t")
    (node,) = session.append(HumanMessage("The dentist is tomorrow.", name="Ann"))
    day = f"{node.created_at:%Y-%m-%d}"
    today, hit = search(session, {"query": "dentist", "since": day}).split("\n")
    assert today.startswith("Today is ") and hit.startswith(f"[{node.id}] {day} human (Ann): ")
    assert read(session, node.id) == "Ann: The dentist is tomorrow."
    assert "No messages" in search(session, {"query": "dentist", "until": day})
    assert "YYYY-MM-DD" in search(session, {"query": "dentist", "since": "last week"})
    assert "Swap" in search(session, {"query": "dentist", "since": day, "until": "2001-01-01"})


@one_database
def test_a_search_leaves_out_the_turn_that_is_asking(memory):
    turn(memory, say="The kettle is red.")
    asking = calling("search_history", query="kettle")
    (found,) = results(turn(memory, asking, say="Which colour is the kettle?", durability="sync"))
    assert ids(found.text) == ["node:1:1"]


@one_database
def test_results_are_bounded(memory):
    session = memory.session("t")
    session.append([f"{'filler ' * 1000} kettle {n}" for n in range(15)])
    found = search(session, "kettle")
    assert len(ids(found)) == found.count("kettle") == 10 and len(found) < 3000


@one_database
def test_a_long_message_is_read_page_by_page(memory):
    session, text = memory.session("t"), " ".join(map(str, range(4000)))
    session.append(HumanMessage(text, id="long"))
    pages = [read(session, "long")]
    while more := re.search(r"\n\[\d+ more .*offset=(\d+)\.\]$", pages[-1]):
        pages[-1:] = [pages[-1][: more.start()], read(session, "long", offset=int(more[1]))]
    assert len(pages) == 3 and "".join(pages) == text
    assert f"only {len(text)} characters" in read(session, "long", offset=len(text))
    assert "Correct the arguments" in read(session, "long", offset=-1)


@pytest.mark.parametrize("id", ["", "nothing", "node:", "node:1:99", f"node:{'9' * 30}:1", "a\x00"])
def test_an_unknown_id_is_a_refusal(open_memory, id):
    session = open_memory(recall="user").session("t", "u")
    session.append("hi")
    assert "There is no message" in read(session, id)


@one_database
async def test_the_tools_work_under_another_checkpointer(memory):
    replies = ["ok", calling("search_history", query="kettle"), calling("read_message", id="q")]
    model = Scripted(replies=replies)
    agent = create_agent(model, checkpointer=InMemorySaver(), middleware=[memory.middleware()])
    await agent.ainvoke({"messages": HumanMessage("The kettle is red", id="q")}, thread())
    await agent.ainvoke({"messages": "Which colour?"}, thread())
    found, page = results(model)
    assert found.text.endswith("human: The kettle is red") and page.text == "The kettle is red"

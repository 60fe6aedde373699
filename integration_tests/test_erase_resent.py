"""Erased text stays erased when a client sends it back in another form."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, convert_to_openai_messages
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted, agent_of, assert_whole_pairs, calling, thread
from integration_tests.writing import noting, one_database, turn
from langchain_session_memory import Block, Compaction, CompactionError

SECRET = "hunter2xyzzy"
CHAT = thread(user_id="ann")
NOTES = [Block("notes", scope="user")]
FORMS = {
    "with ids": lambda messages: convert_to_openai_messages(messages, include_id=True),
    "without ids": convert_to_openai_messages,
    "model_dump": lambda messages: [message.model_dump() for message in messages],
    "dumpd": dumpd,
}


def as_json(messages, form):
    return json.loads(json.dumps(FORMS[form](messages), sort_keys=True))


def writes():
    """A call that has the text, and one whose refusal quotes it."""
    refused = calling("set_context", block="notes", content="x", action="edit", old="absent")
    return [noting(SECRET).model_copy(update={"response_metadata": {"model_name": "m"}}), refused]


def forgetting(memory):
    @tool
    def forget():
        """Erases the notes."""
        memory.user("ann").erase_block("notes")

    return forget


def assert_gone(url, model):
    assert SECRET not in repr(model.requests[-1])
    assert_whole_pairs(model.requests[-1])
    assert SECRET.encode() not in stored_bytes(url)


@one_database
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("saver", ["ours", "another", "none"])
def test_a_resent_history_does_not_bring_a_block_back(open_memory, url, form, saver):
    memory, model = open_memory(blocks=NOTES), Scripted(replies=writes())
    savers = {"ours": memory.checkpointer, "another": InMemorySaver(), "none": None}
    agent = create_agent(model, checkpointer=savers[saver], middleware=[memory.middleware()])
    held = as_json(agent.invoke({"messages": "hi"}, CHAT)["messages"], form)
    assert repr(held).count(SECRET) == 2

    memory.user("ann").erase_block("notes")

    for _ in range(2):
        agent.invoke({"messages": [*held, "again"]}, CHAT)
        assert_gone(url, model)


@pytest.mark.parametrize("form", ["with ids", "without ids"])
def test_nor_does_an_append_by_another_process_or_to_a_fork(open_memory, url, form):
    memory = open_memory(blocks=NOTES)
    turn(memory, *writes(), config=CHAT)
    held = as_json(memory.session("t").transcript(), form)
    memory.user("ann").erase_block("notes")
    memory.session("t").fork("fork")

    for name in ("t", "fork"):
        open_memory(blocks=NOTES).session(name).append(held)
        assert_gone(url, turn(memory, config=thread(name)))


@one_database
def test_the_model_may_save_the_same_text_again(open_memory):
    memory = open_memory(blocks=NOTES)
    turn(memory, noting(SECRET), config=CHAT)
    memory.user("ann").erase_block("notes")

    model = turn(memory, noting(SECRET), config=CHAT)

    assert repr(model.requests[-1]).count(SECRET) == 1
    assert memory.user("ann").read_block("notes") == SECRET


@one_database
@pytest.mark.parametrize("saver", ["ours", "another"])
def test_what_a_run_had_not_saved_at_the_erasure_does_not_come_back(open_memory, url, saver):
    memory = open_memory(blocks=NOTES)
    model = Scripted(replies=[*writes(), calling("forget")])
    checkpointer = memory.checkpointer if saver == "ours" else InMemorySaver()
    agent = create_agent(
        model, [forgetting(memory)], checkpointer=checkpointer, middleware=[memory.middleware()]
    )
    held = agent.invoke({"messages": "hi"}, CHAT, durability="exit")["messages"]
    assert_gone(url, model)

    agent.invoke({"messages": [*as_json(held, "with ids"), "again"]}, CHAT)
    assert_gone(url, model)


@one_database
@pytest.mark.parametrize("form", ["with ids", "model_dump"])
def test_an_erased_message_is_known_by_its_id_and_its_text(memory, url, form):
    model = Scripted(replies=[calling("absent", code=SECRET), SECRET], otherwise=lambda _: "fine")
    agent, question = (
        agent_of(memory, model),
        HumanMessage(SECRET, additional_kwargs={"via": "web"}),
    )
    held = agent.invoke({"messages": question}, CHAT)["messages"]
    memory.session("t").erase([message.id for message in held])

    agent.invoke({"messages": [*as_json(held, form), "again"]}, CHAT)

    assert_gone(url, model)


@one_database
def test_the_summariser_of_a_run_that_is_under_way_is_not_sent_the_text(open_memory, url):
    prompts = []

    def gist(prompt):
        prompts.append(prompt)
        return "gist"

    compaction = Compaction(gist, after_tokens=3000, protect_head=0, tail_tokens=1)
    memory = open_memory(blocks=NOTES, compaction=compaction, truncation=None)
    later = [calling("absent", text="word " * 1500) for _ in range(3)]
    model = Scripted(replies=[noting(SECRET), calling("forget"), *later])
    agent_of(memory, model, [forgetting(memory)]).invoke(
        {"messages": "hi"}, CHAT, durability="exit"
    )

    assert "set_context" in prompts[0] and SECRET not in repr(prompts)
    assert_gone(url, model)


@one_database
def test_a_summary_in_several_calls_stops_at_an_erasure(open_memory):
    prompts = []

    def gist(prompt):
        prompts.append(prompt)
        memory.user("ann").erase_block("notes")
        return "gist"

    compaction = Compaction(gist, after_tokens=30_000, protect_head=0, tail_tokens=1)
    memory = open_memory(blocks=NOTES, compaction=compaction)
    plain = open_memory(blocks=NOTES)
    plain.session("t", "ann").append(["word " * 40_000, AIMessage("ok")])
    turn(plain, noting(SECRET), config=CHAT)
    turn(plain, config=CHAT)

    with pytest.raises(CompactionError, match="erased"):
        memory.session("t").compact()

    assert len(prompts) == 1 and SECRET not in prompts[0]

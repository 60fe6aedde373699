"""A run that began before an erasure still holds the text, and does not bring it back."""

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    after_model,
    wrap_tool_call,
)
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool

from integration_tests.erasing import (
    QUIET,
    SECRET,
    assert_gone,
    dump,
    gist,
    summarising_deep_agent,
    unlock,
)
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database


def forgetting(session, name="m"):
    @tool
    def forget() -> str:
        """Erase the message."""
        session.erase(name)
        return "forgotten"

    return forget


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_message_is_neither_stored_nor_sent_again(memory, url, durability):
    session, model = memory.session("t"), Scripted(replies=[calling("forget")], **QUIET)
    session.append(HumanMessage(SECRET, id="m"))

    agent = agent_of(memory, model, [forgetting(session)])
    agent.invoke({"messages": "go"}, thread(), durability=durability)

    assert_gone(url)
    assert SECRET not in repr(model.requests[-1])
    assert texts(session.transcript()) == ["[erased]", "go", "", "forgotten", "fine"]


def test_a_changed_copy_of_the_message_is_erased_and_a_later_correction_is_not(memory, url):
    session = memory.session("t")
    session.append(HumanMessage(SECRET, id="m"))

    @after_model
    def tag(state, runtime):
        session.erase("m")
        return {"messages": [state["messages"][0].model_copy(update={"name": "tagged"})]}

    agent_of(memory, Scripted(**QUIET), middleware=[tag]).invoke({"messages": "go"}, thread())
    assert_gone(url)

    session.update(HumanMessage("corrected", id="m"))
    agent_of(memory, Scripted(**QUIET)).invoke({"messages": "go"}, thread())
    assert session.transcript()[0].text == "corrected"


@one_database
@pytest.mark.parametrize("approvals", [{}, {"unlock": True}], ids=["fails", "pauses"])
def test_the_tasks_interrupts_and_errors_of_an_erased_call_are_erased(memory, url, approvals):
    @after_model
    def erase(state, runtime):
        memory.session("t").erase(state["messages"][-1].id)

    middleware = [HumanInTheLoopMiddleware(approvals), erase] if approvals else [erase]
    model = Scripted(replies=[calling("unlock", code=SECRET)])
    agent = agent_of(memory, model, [unlock], middleware=middleware)
    try:
        assert agent.invoke({"messages": "go"}, thread(), durability="sync")["__interrupt__"]
    except RuntimeError:
        assert not approvals

    assert SECRET[:9] not in repr(list(memory.checkpointer.list(None)))


@one_database
@pytest.mark.parametrize("asking", ["t", "other"])
def test_a_recall_result_that_was_on_its_way_is_erased(open_memory, url, asking):
    memory = open_memory(recall="user")
    memory.session("t", "ann").append(HumanMessage(f"door {SECRET}", id="m"))

    @wrap_tool_call
    def erase_meanwhile(request, handler):
        result = handler(request)
        assert SECRET in result.text
        memory.session("t").erase("m")
        return result

    model = Scripted(replies=[calling("search_history", query="door")], **QUIET)
    agent = agent_of(memory, model, middleware=[memory.middleware(), erase_meanwhile])
    agent.invoke({"messages": "go"}, thread(asking, user_id="ann"), durability="sync")

    assert_gone(url)
    assert SECRET not in repr(model.requests[-1])


@one_database
@pytest.mark.parametrize("summariser", ["langchain", "deep"])
def test_what_another_summariser_makes_of_the_text_is_erased(memory, url, summariser):
    session = memory.session("t")
    session.append([HumanMessage(SECRET, id="m"), ("ai", "a"), ("user", "b"), ("ai", "c")])

    def erase_and_go_on(messages):
        session.erase("m")
        model.otherwise = QUIET["otherwise"]
        return calling("ls", path="/")

    model = Scripted(otherwise=erase_and_go_on)
    agent = summarising_deep_agent(memory, model)
    if summariser == "langchain":
        limits = {"trigger": ("messages", 6), "keep": ("messages", 2)}
        theirs = SummarizationMiddleware(Scripted(otherwise=gist), **limits)
        agent = agent_of(memory, model, [dump], middleware=[theirs])
    agent.invoke({"messages": "go"}, thread())

    assert f"knows {SECRET}" in repr(model.requests[-1])
    assert_gone(url)


@one_database
def test_a_file_that_the_run_saves_again_is_erased(memory, url):
    steps = [calling("write_file", file_path=f"/{n}", content="x") for n in range(50)]
    model = Scripted(replies=[calling("dump", word=SECRET[::-1]), "done"], **QUIET)
    session = memory.session("t")
    create_deep_agent(model, [dump], checkpointer=memory.checkpointer).invoke(
        {"messages": "go"}, thread()
    )
    forget = forgetting(session, session.transcript()[2].id)
    model.replies = [*steps[:47], calling("forget"), *steps[47:]]

    create_deep_agent(model, [forget], checkpointer=memory.checkpointer).invoke(
        {"messages": "go"}, thread()
    )

    assert "_DeltaSnapshot(value={'/large" in repr(list(memory.checkpointer.list(None)))
    assert_gone(url)

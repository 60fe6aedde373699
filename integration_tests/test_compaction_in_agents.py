"""Compaction through the middleware."""

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware import SummarizationMiddleware
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.compacting import (
    Summariser,
    answering,
    compacting,
    exchanges,
    folding_agent,
    labels,
    on_demand,
    padded,
    said,
    size,
    talk,
    words,
    work,
    working,
)
from integration_tests.scripted import Scripted, agent_of, assert_whole_pairs, calling, thread
from integration_tests.writing import one_database
from langchain_session_memory import Block, Compaction, is_summary


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    async def run(agent, text):
        if request.param == "async":
            return await agent.ainvoke({"messages": text}, thread())
        return agent.invoke({"messages": text}, thread())

    return run


@one_database
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_state_is_folded_between_turns_and_the_transcript_stays_whole(open_memory, durability):
    model = answering()
    for turns in (range(6), range(6, 12)):
        memory = open_memory(**compacting())
        state = talk(folding_agent(memory, model), turns, durability=durability)

    assert max(map(size, model.requests)) <= 400
    assert sum(map(is_summary, state["messages"])) == 1
    assert state["messages"] == memory.session("t").history()
    assert labels(memory.session("t").transcript()) == said(12)


@one_database
async def test_a_long_turn_is_cut_inside_and_its_request_stays_verbatim(open_memory, invoke):
    summariser, model = Summariser(), working(60)
    memory = open_memory(**compacting(summariser, after_tokens=1000))
    memory.session("t").append(exchanges(2))

    await invoke(agent_of(memory, model, [work]), "Do it all.")

    assert 3 <= len(summariser.prompts) <= 8
    for request in model.requests:
        assert_whole_pairs(request)
        assert size(request) <= 1000
        assert [message.text for message in request].count("Do it all.") == 1
    assert len(memory.session("t").transcript()) == 4 + 1 + 120 + 1


@one_database
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_summary_from_inside_a_turn_serves_the_next_turn(open_memory, durability):
    summariser, model = Summariser(), working(6)
    memory = open_memory(**compacting(summariser))
    agent = folding_agent(memory, model, [work])
    talk(agent, [0], durability=durability)
    state = talk(agent, [1], durability=durability)

    assert len(summariser.prompts) == 1
    assert model.requests[-1][:-2] == model.requests[-2]
    assert any(map(is_summary, state["messages"]))
    assert len(memory.session("t").transcript()) == 16


@one_database
def test_a_protected_part_above_the_threshold_is_not_summarised_at_every_step(open_memory):
    summariser = Summariser()
    memory = open_memory(**compacting(summariser))
    agent_of(memory, working(30), [work]).invoke({"messages": padded("q", 1000)}, thread())

    assert 1 <= len(summariser.prompts) <= 3


@one_database
def test_the_default_tail_gives_way_to_a_small_threshold_and_a_chosen_one_holds(open_memory):
    for name, tail, compacts in [("default", {}, True), ("chosen", {"tail_tokens": 5000}, False)]:
        compaction = Compaction(Summariser(), after_tokens=600, **tail)
        memory = open_memory(compaction=compaction, token_counter=words)
        talk(agent_of(memory, answering()), range(8), thread(name))
        assert bool(memory.session(name).summaries()) is compacts


@one_database
@pytest.mark.parametrize("part", ["nothing", "tools", "system prompt", "blocks"])
def test_the_whole_request_counts_towards_the_threshold(open_memory, part):
    large = padded("large", 30_000)
    blocks = [Block("soul", provider=large)] if part == "blocks" else []
    memory = open_memory(**compacting(after_tokens=31_000), blocks=blocks)
    tools = [tool("large", description=large)(lambda: "")] if part == "tools" else []
    agent = agent_of(memory, None, tools, system_prompt=large if part == "system prompt" else None)

    agent.invoke({"messages": [*exchanges(40), "next"]}, thread())

    assert bool(memory.session("t").summaries()) is (part != "nothing")


@one_database
@pytest.mark.parametrize("error", [ContextOverflowError("no"), ValueError("prompt is too long")])
async def test_an_overflow_is_compacted_and_retried(open_memory, invoke, error):
    model = Scripted(replies=[error, "fits"])
    memory = open_memory(**on_demand(tail_tokens=20_000))
    memory.session("t").append(exchanges(10))

    state = await invoke(agent_of(memory, model), "next")

    assert state["messages"][-1].text == "fits"
    assert size(model.requests[1]) < size(model.requests[0]) / 2


@one_database
@pytest.mark.parametrize(
    ("error", "turns", "calls"),
    [(ContextOverflowError("no"), 10, 4), (ContextOverflowError("no"), 0, 1), (OSError(), 10, 1)],
    ids=["every rung", "nothing to compact", "another error"],
)
async def test_the_models_error_is_raised_when_a_retry_cannot_help(
    open_memory, invoke, error, turns, calls
):
    model = Scripted(otherwise=lambda messages: error)
    memory = open_memory(**on_demand())
    memory.session("t").append(exchanges(turns))

    with pytest.raises(type(error)):
        await invoke(agent_of(memory, model), "next")
    assert len(model.requests) == calls


@one_database
@pytest.mark.parametrize("saver", [InMemorySaver, lambda: None], ids=["another", "none"])
def test_without_our_checkpointer_the_originals_are_saved_before_folding(open_memory, saver):
    model, memory = answering(), open_memory(**compacting())
    agent = create_agent(model, checkpointer=saver(), middleware=[memory.middleware(fold_after=0)])
    held = []
    for number in range(12):
        given = [*([] if agent.checkpointer else held), HumanMessage(padded(f"q{number}"))]
        held = agent.invoke({"messages": given}, thread())["messages"]
        stored = labels(open_memory().session("t").transcript())
        assert stored == said(12)[: len(stored)]
        assert {*stored, *labels(held)} >= set(said(number + 1))

    assert sum(map(is_summary, held)) == 1
    assert max(map(size, model.requests)) <= 400


def test_under_another_checkpointer_an_edit_to_an_unsaved_message_is_counted(open_memory):
    memory, model = open_memory(**compacting(after_tokens=2000)), answering()
    agent = create_agent(model, checkpointer=InMemorySaver(), middleware=[memory.middleware()])
    state = talk(agent, range(12))
    assert labels(model.requests[-1]) == said(12)[:-1]

    agent.update_state(
        thread(), {"messages": [HumanMessage(padded("q2", 900), id=state["messages"][4].id)]}
    )
    talk(agent, [12])

    assert labels(model.requests[-1]) == ["q0", "a0", "summary 1", "a11", "q12"]


@one_database
def test_an_agent_that_is_a_subgraph_compacts_its_view_and_reuses_the_summary(open_memory):
    summariser, model = Summariser(), answering()
    memory = open_memory(**compacting(summariser))
    builder = StateGraph(MessagesState).add_edge(START, "agent")
    builder.add_node("agent", create_agent(model, middleware=[memory.middleware()]))

    state = talk(builder.compile(checkpointer=memory.checkpointer), range(12))

    assert max(map(size, model.requests)) <= 400
    assert len(summariser.prompts) <= 5
    assert labels(state["messages"]) == labels(memory.session("t").transcript()) == said(12)


@one_database
def test_a_subagents_summary_stays_out_of_the_conversation(open_memory):
    memory, inner = open_memory(**compacting()), working(20)
    subagent = create_agent(inner, [work], middleware=[memory.middleware()])

    @tool
    def delegate() -> str:
        """Asks the subagent."""
        return subagent.invoke({"messages": "subtask"})["messages"][-1].text

    outer = Scripted(replies=[calling("delegate"), "a0", "a1"])
    talk(agent_of(memory, outer, [delegate]), [0, 1])

    assert max(map(size, inner.requests)) <= 400
    assert all(request[0].text == "subtask" for request in inner.requests)
    session = memory.session("t")
    assert labels(session.history()) == ["q0", "", "done", "a0", "q1", "a1"]
    assert session.history() == session.transcript()


@one_database
def test_a_deep_agent_is_compacted(open_memory):
    model = answering()
    for turn in range(3):
        memory = open_memory(**on_demand())
        agent = create_deep_agent(
            model, checkpointer=memory.checkpointer, middleware=[memory.middleware(fold_after=0)]
        )
        state = talk(agent, range(3 * turn, 3 * turn + 3))
        assert state["messages"] == memory.session("t").history()
        memory.session("t").compact()

    assert labels(state["messages"]) == ["q0", "a0", "summary 1", *said(9)[10:]]
    assert labels(memory.session("t").transcript()) == said(9)


@one_database
@pytest.mark.usefixtures("either_state")
@pytest.mark.parametrize("appended", [[], ["extra"]])
def test_folding_does_not_shift_the_list_under_a_deep_agents_own_summary(open_memory, appended):
    memory, model = open_memory(**on_demand()), answering()
    theirs = SummarizationMiddleware(
        Scripted(), backend=StateBackend(), trigger=("messages", 12), keep=("messages", 3)
    )
    agent = create_deep_agent(
        model, checkpointer=memory.checkpointer, middleware=[theirs, memory.middleware()]
    )
    talk(agent, range(7))
    memory.session("t").compact()
    memory.session("t").append(appended)
    talk(agent, [7])

    expected = ["q6", "a6", *appended, "q7"]
    assert labels(model.requests[-1])[-len(expected) :] == expected


@one_database
def test_a_deep_agents_state_stays_bounded_though_its_own_summariser_comes_first(open_memory):
    memory, model = open_memory(**compacting()), answering()
    theirs = SummarizationMiddleware(
        Scripted(), backend=StateBackend(), trigger=("messages", 12), keep=("messages", 3)
    )
    middleware = [theirs, memory.middleware(fold_after=20)]
    agent = create_deep_agent(model, checkpointer=memory.checkpointer, middleware=middleware)
    talk(agent, [0])
    for number in range(1, 40):
        assert len(talk(agent, [number])["messages"]) <= 22
        assert labels(model.requests[-1])[-2:] == [f"a{number - 1}", f"q{number}"]
    assert labels(memory.session("t").transcript()) == said(40)

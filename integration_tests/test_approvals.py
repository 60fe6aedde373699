"""No rewind and no new message makes a tool run without its approval."""

import asyncio
from functools import partial

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from integration_tests.running import tool_that
from integration_tests.scripted import (
    Scripted,
    agent_of,
    assert_whole_pairs,
    calling,
    texts,
    thread,
)
from integration_tests.writing import one_database
from langchain_session_memory import NoCheckpointError, SessionBusyError, SessionMemory

APPROVAL = {"decisions": [{"type": "approve"}]}
APPROVE = Command(resume=APPROVAL)


@pytest.fixture
def lite(tmp_path):
    with SessionMemory(tmp_path / "memory.db") as memory:
        yield memory


def paying_model():
    def reply(messages):
        return calling("pay") if messages[-1].text.startswith("Pay") else "Done"

    return Scripted(otherwise=reply)


def reviewed(memory, model, pay):
    return agent_of(memory, model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])


def deep(memory, model, pay):
    options = {"checkpointer": memory.checkpointer, "middleware": [memory.middleware()]}
    return create_deep_agent(model, [pay], interrupt_on={"pay": True}, **options)


def asking_in_the_tool(memory, model, pay):
    return agent_of(memory, model, [tool_that(lambda: interrupt("Sure?") and pay.func())])


def hand_built(memory, model, pay):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("review", lambda _: interrupt("Sure?") and {}).add_node("log", lambda _: {})
    graph.add_node("tools", ToolNode([pay])).add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition, {"tools": "review", "__end__": "__end__"})
    return graph.add_edge("review", "log").add_edge("log", "tools").compile(memory.checkpointer)


def nested(memory, model, pay, checkpointer=True):
    middleware = [HumanInTheLoopMiddleware({"pay": True})]
    inner = create_agent(model, [pay], middleware=middleware, checkpointer=checkpointer)
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return graph.compile(memory.checkpointer)


FLAT = [reviewed, deep, asking_in_the_tool, hand_built]


def paused(memory, build, **options):
    paid, model = [], paying_model()
    graph = build(memory, model, tool_that(lambda: paid.append(1)))
    assert graph.invoke({"messages": "Pay"}, thread(), **options)["__interrupt__"]
    return graph, model, paid


def leased(graph, session, at):
    with session.run(at=at) as run:
        return graph.invoke(None, run.config)


def by_config(graph, session, at):
    return asyncio.run(graph.ainvoke(None, session.config_at(at)))


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("again", [leased, by_config])
@pytest.mark.parametrize("build", FLAT)
def test_running_again_from_an_approved_call_asks_again(lite, build, again, durability):
    (graph, _, paid), session = paused(lite, build, durability=durability), lite.session("t")
    graph.invoke(APPROVE, thread(), durability=durability)
    call = session.nodes()[1].id

    for count in (1, 2):
        assert again(graph, session, call)["__interrupt__"]
        assert len(paid) == count and session.info().status == "paused"
        graph.invoke(APPROVE, thread())
        assert len(paid) == count + 1
        assert texts(session.transcript()) == ["Pay", "", "pay done", "Done"]


@pytest.mark.parametrize("again", [leased, by_config])
@pytest.mark.parametrize("build", [*FLAT, nested, partial(nested, checkpointer=None)])
def test_regenerating_asks_again(lite, build, again):
    (graph, _, paid), session = paused(lite, build), lite.session("t")
    graph.invoke(APPROVE, thread())
    assert again(graph, session, session.nodes()[0].id)["__interrupt__"]
    assert paid == [1]
    graph.invoke(APPROVE, thread())
    assert paid == [1, 1] and texts(session.transcript()) == ["Pay", "", "pay done", "Done"]


@one_database
@pytest.mark.parametrize("build", FLAT)
def test_no_other_way_back_to_an_approved_call_runs_it(memory, build):
    (graph, _, paid), session = paused(memory, build), memory.session("t")
    graph.invoke(APPROVE, thread())
    _, call, result, _ = (node.id for node in session.nodes())

    session.fork("copy", at=call)
    graph.invoke(None, thread("copy"))
    for move in (session.checkout, session.switch):
        move(call)
        graph.invoke(None, thread())
    leased(graph, session, result)
    assert paid == [1] and texts(session.transcript()) == ["Pay", "", "pay done", "Done"]


def test_a_call_whose_question_was_pruned_is_not_run_again(lite):
    (graph, _, paid), session = paused(lite, hand_built), lite.session("t")
    graph.invoke(APPROVE, thread())
    lite.prune_checkpoints(keep=3)
    with pytest.raises(NoCheckpointError, match="without their approval"):
        leased(graph, session, session.nodes()[1].id)
    assert paid == [1]


@one_database
@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("build", [*FLAT, nested])
async def test_a_send_during_an_approval_says_that_the_call_was_not_run(memory, build, durability):
    graph, model, paid = paused(memory, build, durability=durability)
    await graph.ainvoke({"messages": "What for?"}, thread(), durability=durability)

    said = memory.session("t").transcript()
    for messages in (said, model.requests[-1]):
        assert_whole_pairs(messages)
        (result,) = [message for message in messages if message.type == "tool"]
        assert "was not run" in result.text and result.status == "error"
    with pytest.raises(SessionBusyError, match="not waiting"):
        graph.invoke(APPROVE, thread())
    assert not paid and memory.session("t").transcript() == said


@pytest.mark.parametrize("build", [reviewed, nested])
def test_a_late_approval_by_id_is_not_taken_for_that_of_a_newer_call(lite, build):
    graph, _, paid = paused(lite, build)
    (old,) = graph.get_state(thread()).interrupts
    (new,) = graph.invoke({"messages": "Pay the other"}, thread())["__interrupt__"]
    assert graph.invoke(Command(resume={old.id: APPROVAL}), thread())["__interrupt__"] == [new]
    assert not paid
    graph.invoke(Command(resume={new.id: APPROVAL}), thread())
    assert paid == [1]


@pytest.mark.parametrize("how", ["clear", "delete"])
def test_an_approval_for_a_session_that_has_gone_runs_nothing(lite, how):
    graph, model, paid = paused(lite, reviewed)
    getattr(lite.session("t"), how)()
    with pytest.raises(SessionBusyError, match="cleared or deleted"):
        graph.invoke(APPROVE, thread())
    assert not paid and len(model.requests) == 1 and lite.session("t").transcript() == []
    assert len(lite.sessions()) == (how == "clear")


def test_a_send_may_take_the_waiting_call_back(lite):
    graph, model, _ = paused(lite, reviewed)
    asking = lite.session("t").transcript()[-1]
    graph.invoke({"messages": [AIMessage("Never mind", id=asking.id), "Why?"]}, thread())
    assert texts(model.requests[-1]) == ["Pay", "Never mind", "Why?"]


def test_a_send_that_repeats_the_history_ends_the_pause(lite):
    graph, model, _ = paused(lite, reviewed)
    graph.invoke({"messages": [*lite.session("t").transcript(), "Why?"]}, thread())
    assert_whole_pairs(model.requests[-1])
    assert "was not run" in model.requests[-1][2].text


def test_an_input_with_no_message_leaves_the_call_to_the_graph(lite):
    class State(MessagesState):
        approved: bool

    graph = StateGraph(State).add_node("model", lambda _: {"messages": calling("pay")})
    graph.add_node("gate", lambda state: None if state.get("approved") else interrupt("Sure?"))
    graph.add_node("tools", ToolNode([tool_that(list)])).add_edge("gate", "tools")
    graph.add_conditional_edges(START, lambda state: "gate" if state.get("approved") else "model")
    graph = graph.add_edge("model", "gate").compile(lite.checkpointer)
    graph.invoke({"messages": "Pay"}, thread())
    graph.invoke({"approved": True}, thread())
    assert texts(lite.session("t").transcript()) == ["Pay", "", "pay done"]


def test_a_send_keeps_the_result_of_a_call_that_ran_beside_the_waiting_one(lite):
    @tool
    def pay() -> str:
        """Pay."""
        return interrupt("Sure?")

    both = AIMessage("", tool_calls=[*calling("look").tool_calls, *calling("pay").tool_calls])
    for name, build in [("a", create_agent), ("b", create_deep_agent)]:
        tools = [pay, tool_that(list, "look")]
        agent = build(Scripted(replies=[both]), tools, checkpointer=lite.checkpointer)
        agent.invoke({"messages": "Go"}, thread(name))
        said = agent.invoke({"messages": "Wait"}, thread(name))["messages"]
        assert_whole_pairs(said)
        assert said[2].text == "look done" and "was not run" in said[3].text
        assert texts(lite.session(name).transcript()) == texts(said)


def test_a_caller_may_answer_the_waiting_call_itself(lite):
    graph, model, _ = paused(lite, reviewed)
    (call,) = lite.session("t").transcript()[-1].tool_calls
    graph.invoke({"messages": [ToolMessage("Denied", tool_call_id=call["id"]), "Why?"]}, thread())
    assert texts(model.requests[-1]) == ["Pay", "", "Denied", "Why?"]


def test_a_paused_branch_does_not_bring_back_a_text_that_was_updated(lite):
    (graph, _, paid), session = paused(lite, reviewed), lite.session("t")
    question, call = session.nodes()
    session.checkout(question.id)
    session.update(HumanMessage("[hidden]", id=question.message.id))
    with pytest.raises(SessionBusyError, match="checkout"):
        session.switch(call.id)
    session.checkout(call.id)
    assert texts(graph.get_state(thread()).values["messages"]) == ["[hidden]", ""] and not paid


def test_an_answer_that_a_rival_beats_to_its_pause_does_not_approve_the_next(memory):
    def approving(name):
        return name, lambda _: paid.append((name, interrupt(name)))

    def rival_first(*arguments, **options):
        del trees.write
        graph.invoke(Command(resume="rival"), thread())
        return trees.write(*arguments, **options)

    paid, trees = [], memory.checkpointer.trees
    builder = StateGraph(MessagesState).add_sequence([approving("small"), approving("large")])
    graph = builder.add_edge(START, "small").compile(memory.checkpointer)
    graph.invoke({"messages": "Pay"}, thread())

    trees.write = rival_first
    with pytest.raises(SessionBusyError):
        graph.invoke(Command(resume="late"), thread())

    assert "large" not in dict(paid)
    assert [pause.value for pause in graph.get_state(thread()).interrupts] == ["large"]
